//! A config file as a tree that remembers where each part was written.

use std::hash::{Hash, Hasher};

/// A value and its place in the file.
#[derive(Clone, Debug)]
pub struct Node {
    /// The byte offset in the file.
    pub at: usize,
    pub value: Value,
}

/// A JSON or TOML value.
#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Bool(bool),
    /// A number is kept as it was written, so that `1.10` in `env` stays `1.10`.
    Number(String),
    Text(String),
    List(Vec<Node>),
    Table(Vec<Entry>),
}

/// A key of a table, with its value.
#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    /// The byte offset of the key in the file.
    pub at: usize,
    pub node: Node,
}

/// Normalizes a key or keyword by dropping letter case and separators, so that `allow_tools`
/// matches `allowTools`.
pub fn normalize_key(word: &str) -> String {
    word.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|letter| letter.to_ascii_lowercase())
        .collect()
}

impl Entry {
    pub fn new(key: &str, at: usize, value: Value) -> Self {
        Self {
            key: key.into(),
            at,
            node: Node { at, value },
        }
    }

    /// Whether the entry has this key, ignoring letter case and separators.
    pub fn is(&self, key: &str) -> bool {
        normalize_key(&self.key) == normalize_key(key)
    }
}

impl Node {
    /// A table that has no place in a file.
    pub fn table(entries: Vec<Entry>) -> Self {
        let value = Value::Table(entries);
        Self { at: 0, value }
    }

    /// The entries of a table. Any other value has none.
    pub fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Table(entries) => entries,
            _ => &[],
        }
    }

    /// The items of a list. Any other value has none.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The value as a boolean, which may also be written as a string.
    pub fn flag(&self) -> Option<bool> {
        match &self.value {
            Value::Bool(flag) => Some(*flag),
            Value::Text(text) => text.trim().to_lowercase().parse().ok(),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_table(&self) -> bool {
        matches!(self.value, Value::Table(_))
    }

    /// Looks up a key, ignoring letter case and separators. A null value counts as absent.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries()
            .iter()
            .find(|entry| entry.is(key) && !entry.node.is_null())
            .map(|entry| &entry.node)
    }

    pub fn get_nested(&self, path: &[&str]) -> Option<&Node> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    pub fn to_json(&self) -> serde_json::Value {
        let member = |entry: &Entry| (entry.key.clone(), entry.node.to_json());
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Bool(flag) => (*flag).into(),
            Value::Number(number) => number.parse().unwrap_or_default(),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Table(entries) => entries.iter().map(member).collect(),
        }
    }

    /// The name of the value's type, for error messages.
    pub fn kind(&self) -> &'static str {
        match self.value {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "a number",
            Value::Text(_) => "a string",
            Value::List(_) => "a list",
            Value::Table(_) => "an object",
        }
    }
}

/// Hashes only the content, so that moving a node within the file doesn't change its hash.
impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.value {
            Value::Null => {}
            Value::Bool(flag) => flag.hash(state),
            Value::Number(text) | Value::Text(text) => text.hash(state),
            Value::List(items) => items.hash(state),
            Value::Table(entries) => {
                for entry in entries {
                    entry.key.hash(state);
                    entry.node.hash(state);
                }
            }
        }
    }
}

impl From<&serde_json::Value> for Node {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let entry = |(key, json): (&String, &Json)| Entry {
            key: key.clone(),
            at: 0,
            node: json.into(),
        };
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(flag) => Value::Bool(*flag),
            Json::Number(number) => Value::Number(number.to_string()),
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => Value::List(items.iter().map(Node::from).collect()),
            Json::Object(entries) => Value::Table(entries.iter().map(entry).collect()),
        };
        Self { at: 0, value }
    }
}
