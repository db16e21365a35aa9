//! Reads typed values from nodes, and goes on after a problem so that one run reports them all.
//!
//! A section names each of its keys once, in [`Section::read`]. The check for unknown keys, the
//! "did you mean" hints and the JSON Schema are all derived from that one function.

use std::fmt::Display;

use serde_json::{Map, Value as Schema, json};

use super::node::{Node, normalize_key};
use super::problem::Problem;
use super::variables::Variables;
use crate::config::InvalidValue;

/// A type that can be read from a config node and described in JSON Schema.
pub trait Setting: Sized {
    fn read(node: &Node, context: &mut Context) -> Result<Self, InvalidValue>;
    fn schema() -> Schema;
}

/// An object with known keys.
pub trait Section: Sized {
    fn read(keys: &mut Keys) -> Self;
}

/// The state of reading one config: its variables and the problems found so far.
#[derive(Default)]
pub struct Context {
    pub variables: Variables,
    pub problems: Vec<Problem>,
    /// Whether every unknown key is an error, and not just one that looks misspelt.
    pub strict: bool,
    /// The keys that lead to the node being read. Each message starts with this path.
    path: Vec<String>,
}

impl Context {
    pub fn new(variables: Variables) -> Self {
        Self {
            variables,
            ..Self::default()
        }
    }

    /// Runs `work` with `key` appended to the path that messages start with.
    pub fn within<T>(&mut self, key: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(key.escape_debug().to_string());
        let result = work(self);
        self.path.pop();
        result
    }

    /// Reads the value of `key`. If the value is invalid, records an error and returns `None`.
    pub fn read<T: Setting>(&mut self, key: &str, node: &Node) -> Option<T> {
        self.within(key, |context| match T::read(node, context) {
            Ok(value) => Some(value),
            Err(message) => {
                context.error(node.at, message);
                None
            }
        })
    }

    pub fn error(&mut self, at: usize, message: impl Display) {
        self.report(at, message, true);
    }

    pub fn warn(&mut self, at: usize, message: impl Display) {
        self.report(at, message, false);
    }

    fn report(&mut self, at: usize, message: impl Display, is_error: bool) {
        let message = if self.path.is_empty() {
            message.to_string()
        } else {
            format!("{}: {message}", self.path.join("."))
        };
        self.problems.push(Problem {
            at,
            message,
            is_error,
        });
    }
}

/// Reads the keys of one section, and remembers which keys the section asked for.
pub struct Keys<'a> {
    node: &'a Node,
    pub context: &'a mut Context,
    known: Vec<&'static str>,
    /// Filled only while a schema is being made.
    properties: Option<Map<String, Schema>>,
}

impl Keys<'_> {
    /// Reads a key, which the schema describes with `description`. Returns `None` if the key is
    /// absent, null or invalid.
    pub fn get<T: Setting>(&mut self, key: &'static str, description: &str) -> Option<T> {
        self.known.push(key);
        if let Some(properties) = &mut self.properties {
            let property = properties.entry(key).or_insert(T::schema());
            property["description"] = description.into();
        }
        let mut given = self
            .node
            .entries()
            .iter()
            .filter(|entry| entry.is(key) && !entry.node.is_null());
        let entry = given.next()?;
        if let Some(duplicate) = given.next() {
            self.context
                .error(duplicate.at, format!("`{key}` is given twice; keep one"));
        }
        self.context.read(key, &entry.node)
    }

    pub fn has(&self, key: &str) -> bool {
        self.node.get(key).is_some()
    }

    /// Like [`Self::get`], but a missing key is an error.
    pub fn require<T: Setting>(&mut self, key: &'static str, description: &str) -> Option<T> {
        if !self.has(key) {
            self.error(key, format!("`{key}` is missing"));
        }
        self.get(key, description)
    }

    /// Declares another client's name for the key `native`, so that a misspelling of that name is
    /// recognized. A file's own entries are translated before they are read, so the foreign name is
    /// an error wherever it still appears.
    pub fn translated(&mut self, foreign: &'static str, native: &str) {
        self.known.push(foreign);
        if self.has(foreign) {
            self.error(
                foreign,
                format!(
                    "`{foreign}` is read only in a config file's own entries; use `{native}` here"
                ),
            );
        }
    }

    /// Reports an error at the key's value, or at the section if the key is absent.
    pub fn error(&mut self, key: &str, message: impl Display) {
        let at = self.node.get(key).unwrap_or(self.node).at;
        self.context.error(at, message);
    }

    pub fn warn(&mut self, key: &str, message: impl Display) {
        let at = self.node.get(key).unwrap_or(self.node).at;
        self.context.warn(at, message);
    }

    /// Reports each key that the section did not ask for.
    fn report_unknown(&mut self) {
        for entry in self.node.entries() {
            if self.known.iter().any(|key| entry.is(key)) {
                continue;
            }
            let unknown = format!("unknown key `{}`", entry.key.escape_debug());
            if let Some(key) = closest(&entry.key, &self.known) {
                let message = format!("{unknown}; did you mean `{key}`?");
                match !self.context.strict && restricts_nothing(key) {
                    true => self.context.warn(entry.at, message),
                    false => self.context.error(entry.at, message),
                }
            } else if self.context.strict {
                let message = format!("{unknown}; remove it");
                self.context.error(entry.at, message);
            } else if looks_like_a_filter(&entry.key) {
                let message = format!("{unknown}; filter tools with `allowTools` or `denyTools`");
                self.context.error(entry.at, message);
            } else {
                self.context.warn(entry.at, format!("{unknown} is ignored"));
            }
        }
    }
}

impl<T: Section> Setting for T {
    fn read(node: &Node, context: &mut Context) -> Result<Self, InvalidValue> {
        if !node.is_table() {
            return Err(expected("an object", node));
        }
        let mut keys = Keys {
            node,
            context,
            known: Vec::new(),
            properties: None,
        };
        let section = T::read(&mut keys);
        keys.report_unknown();
        Ok(section)
    }

    fn schema() -> Schema {
        // Reading from an empty node makes the section declare each of its keys.
        let empty = Node::table(Vec::new());
        let mut context = Context::default();
        let mut keys = Keys {
            node: &empty,
            context: &mut context,
            known: Vec::new(),
            properties: Some(Map::new()),
        };
        T::read(&mut keys);
        json!({"type": "object", "properties": keys.properties, "additionalProperties": false})
    }
}

/// The error for a node of the wrong kind.
pub fn expected(what: &str, node: &Node) -> InvalidValue {
    format!("expected {what}, but this is {}", node.kind()).into()
}

/// The known word of which `word` is most likely a misspelling.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = normalize_key(word);
    let distances = known
        .iter()
        .map(|&key| (strsim::damerau_levenshtein(&word, &normalize_key(key)), key));
    distances
        .filter(|(distance, key)| *distance <= max_typos(key))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, key)| key)
}

/// How many edits away from `key` a word may be and still count as a misspelling of it.
fn max_typos(key: &str) -> usize {
    const MAX_SHORT_KEY_LENGTH: usize = 5;
    if key.len() > MAX_SHORT_KEY_LENGTH {
        2
    } else {
        1
    }
}

/// Whether a server is no more exposed without this key, so that a misspelling needn't cost the server.
fn restricts_nothing(key: &str) -> bool {
    let key = normalize_key(key);
    ["timeout", "ttl", "description", "displayname"]
        .iter()
        .any(|word| key.contains(word))
}

/// Whether an unknown key seems meant to restrict tools. Such a key is an error, because ignoring
/// it would expose what the user meant to hide.
fn looks_like_a_filter(key: &str) -> bool {
    // Allows for an ending such as the "ed" of "blocked".
    const MAX_SUFFIX_LENGTH: usize = 2;
    let key = normalize_key(key);
    let verbs = "allow black block deny denied disable enable exclude filter forbid hid ignore include only restrict white";
    let is_about_tools = key.contains("tool") || key.contains("list");
    verbs.split(' ').any(|verb| {
        if is_about_tools {
            key.contains(verb)
        } else {
            key.strip_prefix(verb)
                .is_some_and(|rest| rest.len() <= MAX_SUFFIX_LENGTH)
        }
    })
}
