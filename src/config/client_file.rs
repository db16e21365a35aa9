//! A config file as `import` needs it: each entry as it is written.

use std::fmt;
use std::path::Path;

use serde_json::Value as Json;

use super::read::node::{Entry, Node, Value};
use super::read::problem::ConfigError;
use super::read::reader::Context;
use super::read::syntax;
use super::{Redactor, dialect};

/// The keys of an entry, with their values.
pub type Keys = serde_json::Map<String, Json>;

pub struct ClientFile {
    /// Decoded, and with plain line feeds.
    pub text: String,
    pub content: Json,
    pub entries: Vec<ClientEntry>,
    pub secrets: Redactor,
}

pub struct ClientEntry {
    /// The keys that lead to it, as they are spelt. The last is its name.
    pub location: Vec<String>,
    /// Set for an entry in one project's section of `~/.claude.json`.
    project: Option<String>,
    pub written: Keys,
}

impl ClientEntry {
    pub fn name(&self) -> &str {
        self.location.last().map_or("", |name| name.trim())
    }
}

impl fmt::Display for ClientEntry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.project {
            Some(project) => write!(formatter, "{} (in {project})", self.name()),
            None => formatter.write_str(self.name()),
        }
    }
}

impl ClientFile {
    /// `None` if the file is missing or broken.
    pub fn read(path: &Path) -> Option<Self> {
        Self::parse(path, &std::fs::read(path).ok()?).ok()
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, ConfigError> {
        let (text, root) = syntax::read(path, bytes)?;
        let (section, mut servers) =
            dialect::find_servers(dialect::File { path, root: &root }, &mut Context::default());
        // In a file of general settings, a top-level `url` or `command` is about something else.
        if section.is_empty() && !path.to_string_lossy().ends_with("mcp.json") {
            servers.clear();
        }
        let read = |entry: &Entry, project: Option<&str>| {
            Some(ClientEntry {
                location: locate(&root, entry)?,
                project: project.map(String::from),
                written: entry.node.to_json().as_object()?.clone(),
            })
        };
        let mut entries: Vec<_> = servers
            .iter()
            .filter_map(|entry| read(entry, None))
            .collect();
        for project in root.get("projects").map(Node::entries).unwrap_or_default() {
            let servers = project
                .node
                .get("mcpServers")
                .map(Node::entries)
                .unwrap_or_default();
            entries.extend(
                servers
                    .iter()
                    .filter_map(|entry| read(entry, Some(&project.key))),
            );
        }
        let mut secrets = Redactor::default();
        gather_secrets(&root, false, &mut secrets);
        Ok(Self {
            text,
            content: root.to_json(),
            entries,
            secrets,
        })
    }
}

fn locate(node: &Node, wanted: &Entry) -> Option<Vec<String>> {
    node.entries().iter().find_map(|entry| {
        let mut keys = if entry.at == wanted.at {
            Vec::new()
        } else {
            locate(&entry.node, wanted)?
        };
        keys.insert(0, entry.key.clone());
        Some(keys)
    })
}

/// Finds what may be a secret anywhere in the file, since a diff may show any of its lines.
fn gather_secrets(node: &Node, is_secret: bool, secrets: &mut Redactor) {
    const SECRET_KEYS: [&str; 4] = ["env", "environment", "headers", "http_headers"];
    match &node.value {
        Value::Text(text) if is_secret => secrets.add(text),
        Value::Text(text) => secrets.add_arguments([text.as_str()]),
        Value::List(items) => {
            secrets.add_arguments(items.iter().filter_map(Node::text));
            items
                .iter()
                .filter(|item| item.is_table())
                .for_each(|item| gather_secrets(item, is_secret, secrets));
        }
        Value::Table(entries) => {
            for entry in entries {
                let names_a_secret =
                    entry.node.text().is_some() && super::read::secret::names_a_secret(&entry.key);
                let is_secret =
                    is_secret || names_a_secret || SECRET_KEYS.iter().any(|key| entry.is(key));
                gather_secrets(&entry.node, is_secret, secrets);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
