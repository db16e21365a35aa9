//! Finds the entries that would mean something else to their client if they were wrapped.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::clients::{self, Client, Source};
use crate::config::{ClientEntry, ClientFile};

/// VS Code's keys that would apply to `attach`, and not to the server.
const PROCESS_KEYS: [&str; 2] = ["dev", "sandboxEnabled"];

/// Each message completes the sentence "It stays, because …".
#[derive(Clone, Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("it is remote, or has no command of its own")]
    NoCommand,
    #[error("its client must start it itself, for `{0}`")]
    WatchedByClient(&'static str),
    #[error("its client may split its `command` into words; put the arguments in `args`")]
    SeveralWords,
    #[error("{} names it by its command", .0.display())]
    Policy(PathBuf),
    #[error("{} overrides only one of its `command` and `args`", .0.display())]
    Overridden(PathBuf),
}

/// What other files say about the clients' entries.
pub struct Obstacles(Vec<Rule>);

struct Rule {
    client: &'static str,
    subject: Subject,
    obstacle: Obstacle,
}

/// Which entries a rule is about.
enum Subject {
    Name(String),
    Command(Vec<Value>),
}

impl Obstacles {
    pub fn find<'a>(sources: impl Iterator<Item = &'a Source> + Clone) -> Self {
        let projects: BTreeSet<_> = sources.clone().flat_map(Source::projects).collect();
        let mut rules = Vec::new();
        for (client, path) in clients::policy_files(&projects) {
            let mut subjects = Vec::new();
            if let Some(file) = ClientFile::read(&path) {
                gather_commands("", &file.content, &mut subjects);
            }
            rules.extend(subjects.into_iter().map(|subject| Rule {
                client: client.name,
                subject,
                obstacle: Obstacle::Policy(path.clone()),
            }));
        }
        let layers = sources.filter(|it| it.client.merges_entries);
        for layer in layers.clone().filter(|it| it.project.is_some()) {
            let others = layers.clone().filter(|other| other.path != layer.path);
            let known: Vec<_> = others.flat_map(entries_of).collect();
            let overrides = entries_of(layer).into_iter().filter(|entry| {
                entry.written.contains_key("command") != entry.written.contains_key("args")
                    && known.iter().any(|other| other.name() == entry.name())
            });
            rules.extend(overrides.map(|entry| Rule {
                client: layer.client.name,
                subject: Subject::Name(entry.name().into()),
                obstacle: Obstacle::Overridden(layer.path.clone()),
            }));
        }
        Self(rules)
    }

    /// `words` are the entry's own program and arguments.
    pub fn to_wrapping(
        &self,
        client: &Client,
        entry: &ClientEntry,
        words: &[Value],
    ) -> Option<Obstacle> {
        let is_set = |key: &&str| entry.written.get(*key).is_some_and(|it| *it != false);
        if let Some(key) = PROCESS_KEYS.into_iter().find(is_set) {
            return Some(Obstacle::WatchedByClient(key));
        }
        let program = words.first()?.as_str()?;
        if program.contains(char::is_whitespace) && !Path::new(program).is_file() {
            return Some(Obstacle::SeveralWords);
        }
        // A file in an unusual place may be any client's.
        let is_clients = |rule: &&Rule| rule.client == client.name || !client.is_known();
        let mut rules = self.0.iter().filter(is_clients);
        let rule = rules.find(|rule| rule.subject.covers(entry.name(), words))?;
        Some(rule.obstacle.clone())
    }
}

impl Subject {
    fn covers(&self, name: &str, words: &[Value]) -> bool {
        // The client compares them once it has expanded their variables.
        let has_variable = |word: &Value| word.as_str().is_some_and(|it| it.contains("${"));
        let may_be_equal = |(a, b): (&Value, &Value)| a == b || has_variable(a) || has_variable(b);
        match self {
            Self::Name(named) => named == name,
            Self::Command(named) => {
                named.len() == words.len() && named.iter().zip(words).all(may_be_equal)
            }
        }
    }
}

fn entries_of(source: &Source) -> Vec<ClientEntry> {
    ClientFile::read(&source.path).map_or(Vec::new(), |file| file.entries)
}

/// Codex ties a server's name to an `identity`. The other clients list `serverCommand`s.
fn gather_commands(key: &str, policy: &Value, subjects: &mut Vec<Subject>) {
    match policy {
        Value::Array(words) if key == "serverCommand" => {
            subjects.push(Subject::Command(words.clone()));
        }
        Value::Array(items) => items
            .iter()
            .for_each(|it| gather_commands("", it, subjects)),
        _ if !policy["identity"]["command"].is_null() => subjects.push(Subject::Name(key.into())),
        Value::Object(members) => {
            for (key, member) in members {
                gather_commands(key, member, subjects);
            }
        }
        _ => {}
    }
}
