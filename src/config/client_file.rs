//! A config file as `import` needs it: each entry as it is written and in the native shape, with no
//! variable resolved.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::dialect::{self, Dialect, File};
use super::node::{Entry, Node, Value};
use super::problem::{ConfigError, Problem};
use super::reader::Context;
use super::{Redactor, native_key, syntax};

/// The keys of an entry, with their values.
pub type Keys = serde_json::Map<String, Json>;

pub struct ClientFile {
    /// Decoded, and with plain line feeds.
    pub text: String,
    pub content: Json,
    pub entries: Vec<ClientEntry>,
    /// Whether its client expands `$NAME` in the middle of a string.
    pub has_inline_variables: bool,
    pub secrets: Redactor,
}

pub struct ClientEntry {
    /// The keys that lead to it, as they are spelt. The last is its name.
    pub location: Vec<String>,
    /// Set for an entry in one project's section of `~/.claude.json`.
    pub project: Option<PathBuf>,
    pub written: Keys,
    /// A key that the proxy doesn't know is kept as it is.
    pub native: Result<Keys, UnreadableEntry>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum UnreadableEntry {
    #[error("it belongs to an editor extension")]
    OfExtension,
    #[error("{}", .0.message)]
    Invalid(Problem),
}

impl ClientEntry {
    pub fn name(&self) -> &str {
        self.location.last().map_or("", |name| name.trim())
    }
}

impl ClientFile {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, ConfigError> {
        let (text, root) = syntax::read(path, bytes)?;
        let (section, mut servers) = dialect::find_servers(&root, &mut Context::default());
        // In a file of general settings, a top-level `url` or `command` is about something else.
        if section.is_empty() && !path.to_string_lossy().ends_with("mcp.json") {
            servers.clear();
        }
        let file = File { path, root: &root };
        let dialect = Dialect::detect(file, section, &servers);
        let read = |entry: &Entry, project: Option<&str>| {
            Some(ClientEntry {
                location: locate(&root, entry)?,
                project: project.map(PathBuf::from),
                written: entry.node.to_json().as_object()?.clone(),
                native: translate(dialect, entry, file),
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
            has_inline_variables: dialect.has_inline_variables(),
            secrets,
        })
    }
}

fn translate(dialect: Dialect, entry: &Entry, file: File) -> Result<Keys, UnreadableEntry> {
    let mut context = Context::default();
    let native = dialect
        .translate(entry, file, &mut context)
        .ok_or(UnreadableEntry::OfExtension)?;
    if let Some(problem) = context.problems.iter().find(|problem| problem.is_error) {
        return Err(UnreadableEntry::Invalid(problem.clone()));
    }
    let convert = |entry: &Entry| {
        let value = match entry.is("args") || entry.is("env") {
            true => with_numbers_as_text(&entry.node),
            false => entry.node.to_json(),
        };
        (native_key(&entry.key).unwrap_or(entry.key.clone()), value)
    };
    Ok(native.node.entries().iter().map(convert).collect())
}

/// A program gets `1.10` as it is written.
fn with_numbers_as_text(node: &Node) -> Json {
    match &node.value {
        Value::Number(number) => number.as_str().into(),
        Value::List(items) => items.iter().map(with_numbers_as_text).collect(),
        Value::Table(entries) => entries
            .iter()
            .map(|entry| (entry.key.clone(), with_numbers_as_text(&entry.node)))
            .collect(),
        _ => node.to_json(),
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
                    entry.node.text().is_some() && super::secret::names_a_secret(&entry.key);
                let is_secret =
                    is_secret || names_a_secret || SECRET_KEYS.iter().any(|key| entry.is(key));
                gather_secrets(&entry.node, is_secret, secrets);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
