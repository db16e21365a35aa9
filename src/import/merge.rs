//! The proxy's config, as it takes in the servers that move.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::ImportError;
use super::change::{Edit, FileChange, read_if_present};
use super::clients::Source;
use super::entry::{Movable, TIMEOUT_KEYS};
use crate::config::{ClientFile, Keys};

/// What a server's command line has in it if windows would get in each other's way by sharing it.
const BETTER_UNSHARED: [(&[&str], &str); 3] = [
    (
        &[
            "playwright",
            "puppeteer",
            "selenium",
            "browser",
            "chrome",
            "firefox",
        ],
        "they would drive one browser",
    ),
    (
        &["desktop-commander", "terminal", "tmux", "iterm", "shell"],
        "they would type in one terminal",
    ),
    (
        &["sequential-thinking", "sequentialthinking"],
        "they would share one train of thought",
    ),
];

pub struct ProxyConfig {
    path: PathBuf,
    /// `None` if there is no such file yet.
    bytes: Option<Vec<u8>>,
    /// The keys that lead to its servers.
    section: Vec<String>,
    before: Servers,
    pub servers: Servers,
}

/// Entries by name, in the order of the file.
#[derive(Clone, Default)]
pub struct Servers(Vec<(String, Keys)>);

impl ProxyConfig {
    pub fn read(path: &Path) -> Result<Self, ImportError> {
        let bytes = read_if_present(path)?;
        let content = bytes
            .as_deref()
            .filter(|bytes| !bytes.trim_ascii().is_empty());
        let file = content
            .map(|bytes| ClientFile::parse(path, bytes))
            .transpose()?;
        let mut section = vec!["mcpServers".to_owned()];
        let mut servers = Servers::default();
        for entry in file
            .into_iter()
            .flat_map(|file| file.entries)
            .filter(|entry| entry.project.is_none())
        {
            section = entry.location;
            servers
                .0
                .extend(section.pop().map(|name| (name, entry.written)));
        }
        Ok(Self {
            path: path.into(),
            bytes,
            section,
            before: servers.clone(),
            servers,
        })
    }

    /// Has one project's windows share each program that has no `isolation` yet. Returns a note for
    /// each that is better left out.
    pub fn share(&mut self) -> Vec<String> {
        let mut notes = Vec::new();
        for (name, keys) in &mut self.servers.0 {
            if !keys.contains_key("command") || keys.contains_key("isolation") {
                continue;
            }
            let words = json!([name, keys.get("command"), keys.get("args")])
                .to_string()
                .to_lowercase();
            match BETTER_UNSHARED
                .iter()
                .find(|(signs, _)| signs.iter().any(|sign| words.contains(sign)))
            {
                Some((_, reason)) => notes.push(format!(
                    "{name} is not shared among windows, because {reason}."
                )),
                None => drop(keys.insert("isolation".into(), "project".into())),
            }
        }
        notes
    }

    pub fn into_change(self) -> Result<Option<FileChange>, ImportError> {
        let edit_of = |(name, keys): &(String, Keys)| {
            let old = self.before.get(name);
            let differing = |keys: &Keys, other: Option<&Keys>| -> Keys {
                let pairs = keys.clone().into_iter();
                pairs
                    .filter(|(key, value)| other.and_then(|other| other.get(key)) != Some(value))
                    .collect()
            };
            (old != Some(keys)).then(|| Edit {
                location: [&self.section[..], std::slice::from_ref(name)].concat(),
                before: old.map(|old| differing(old, Some(keys))),
                after: differing(keys, old),
            })
        };
        let edits: Vec<Edit> = self.servers.0.iter().filter_map(edit_of).collect();
        if edits.is_empty() {
            return Ok(None);
        }
        let mut change = FileChange::editing(&self.path, self.bytes, edits)?;
        change.is_proxy_config = true;
        Ok(Some(change))
    }
}

impl Servers {
    fn get(&self, name: &str) -> Option<&Keys> {
        self.0
            .iter()
            .find(|(taken, _)| taken == name)
            .map(|(_, keys)| keys)
    }

    /// Adds a server, or merges it with an equal one. Returns its name in the proxy's config.
    pub fn add(&mut self, name: &str, movable: &Movable, source: &Source) -> String {
        let mut keys = movable.for_proxy.clone();
        keys.extend(movable.project.map(|project| {
            (
                "projects".into(),
                json!([project.to_string_lossy().replace("${", "$${")]),
            )
        }));
        if let Some((name, equal)) = self
            .0
            .iter_mut()
            .find(|(_, other)| identity(other) == identity(&keys))
        {
            merge(equal, &keys);
            return name.clone();
        }
        let origin = movable
            .project
            .and_then(Path::file_name)
            .map(|folder| folder.to_string_lossy());
        let origin = origin
            .unwrap_or(source.client.name.into())
            .to_lowercase()
            .replace(' ', "-");
        let numbered = (2..).map(|number| format!("{name}-{origin}-{number}"));
        let mut candidates = [name.to_owned(), format!("{name}-{origin}")]
            .into_iter()
            .chain(numbered);
        let name = candidates
            .find(|name| self.get(name).is_none())
            .expect("there is no end to the numbers");
        self.0.push((name.clone(), keys));
        name
    }
}

/// The keys in which equal servers agree.
fn identity(keys: &Keys) -> Keys {
    let mut keys = keys.clone();
    keys.retain(|key, value| match key.as_str() {
        // Such a server runs in the config's folder, and not in the window's.
        "isolation" => value == "shared",
        key => !TIMEOUT_KEYS.contains(&key) && key != "projects",
    });
    keys
}

/// Makes an entry do for another client or project too.
fn merge(entry: &mut Keys, new: &Keys) {
    for key in TIMEOUT_KEYS {
        let duration = |keys: &Keys| keys.get(key).and_then(read_duration);
        if duration(new) > duration(entry) {
            entry.insert(key.into(), new[key].clone());
        }
    }
    match (
        entry.get_mut("projects").and_then(Value::as_array_mut),
        new.get("projects"),
    ) {
        (Some(projects), Some(more)) if !projects.contains(&more[0]) => {
            projects.push(more[0].clone())
        }
        (Some(_), None) => drop(entry.shift_remove("projects")),
        _ => {}
    }
}

fn read_duration(value: &Value) -> Option<Duration> {
    match value.as_f64() {
        Some(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        None => humantime::parse_duration(value.as_str()?).ok(),
    }
}
