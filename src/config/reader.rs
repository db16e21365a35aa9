//! Reads typed values from nodes, and goes on after a problem so that one run reports them all.
//!
//! A section names each of its keys once, in [`Section::read`]. The check for unknown keys, the "did you mean"
//! and the JSON Schema all follow from that.

use serde_json::{Map, Value as Schema, json};

use super::node::{Node, Value, fold};
use super::problem::Problem;
use super::variables::Variables;

pub trait Setting: Sized {
    /// The error is a phrase that says what was expected. It must not repeat a value that could be a secret.
    fn read(node: &Node, context: &mut Context) -> Result<Self, String>;
    fn schema() -> Schema;
}

/// An object with known keys.
pub trait Section: Sized {
    fn read(keys: &mut Keys) -> Self;
}

#[derive(Default)]
pub struct Context {
    pub variables: Variables,
    pub problems: Vec<Problem>,
    /// Whether every unknown key is an error, and not just one that looks misspelt.
    pub strict: bool,
    path: Vec<String>,
}

impl Context {
    pub fn new(variables: Variables) -> Self {
        Self {
            variables,
            ..Self::default()
        }
    }

    pub fn within<T>(&mut self, key: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(key.escape_debug().to_string());
        let result = work(self);
        self.path.pop();
        result
    }

    pub fn read<T: Setting>(&mut self, key: &str, node: &Node) -> Option<T> {
        self.within(key, |context| {
            T::read(node, context)
                .map_err(|message| context.error(node.at, message))
                .ok()
        })
    }

    pub fn error(&mut self, at: usize, message: impl AsRef<str>) {
        self.report(at, message.as_ref(), true);
    }

    pub fn warn(&mut self, at: usize, message: impl AsRef<str>) {
        self.report(at, message.as_ref(), false);
    }

    fn report(&mut self, at: usize, message: &str, is_error: bool) {
        let message = if self.path.is_empty() {
            message.into()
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

pub struct Keys<'a> {
    node: &'a Node,
    pub context: &'a mut Context,
    known: Vec<&'static str>,
    /// Filled only while a schema is being made.
    properties: Option<Map<String, Schema>>,
}

impl Keys<'_> {
    /// `None` if the key is absent, null or invalid.
    pub fn get<T: Setting>(&mut self, key: &'static str, meaning: &str) -> Option<T> {
        self.known.push(key);
        if let Some(properties) = &mut self.properties {
            properties.entry(key).or_insert(T::schema())["description"] = meaning.into();
        }
        let mut given = self
            .node
            .entries()
            .iter()
            .filter(|entry| entry.is(key) && !entry.node.is_null());
        let entry = given.next()?;
        if let Some(again) = given.next() {
            self.context
                .error(again.at, format!("`{key}` is given twice; keep one"));
        }
        self.context.read(key, &entry.node)
    }

    pub fn has(&self, key: &str) -> bool {
        self.node.get(key).is_some()
    }

    pub fn require<T: Setting>(&mut self, key: &'static str, meaning: &str) -> Option<T> {
        if !self.has(key) {
            self.error(key, format!("`{key}` is missing"));
        }
        self.get(key, meaning)
    }

    /// Another client's key. It is translated away from a file's entries, but a misspelling of it is recognized.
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

    /// Reports at the key's value, or else at the section.
    pub fn error(&mut self, key: &str, message: impl AsRef<str>) {
        self.context
            .error(self.node.get(key).unwrap_or(self.node).at, message);
    }

    fn report_unknown(&mut self) {
        for entry in self
            .node
            .entries()
            .iter()
            .filter(|entry| !self.known.iter().any(|key| entry.is(key)))
        {
            let unknown = format!("unknown key `{}`", entry.key.escape_debug());
            match closest(&entry.key, &self.known) {
                Some(key) => self
                    .context
                    .error(entry.at, format!("{unknown}; did you mean `{key}`?")),
                None if self.context.strict => self
                    .context
                    .error(entry.at, format!("{unknown}; remove it")),
                None if looks_like_a_filter(&entry.key) => {
                    self.context.error(
                        entry.at,
                        format!("{unknown}; filter tools with `allowTools` or `denyTools`"),
                    );
                }
                None => self.context.warn(entry.at, format!("{unknown} is ignored")),
            }
        }
    }
}

impl<T: Section> Setting for T {
    fn read(node: &Node, context: &mut Context) -> Result<Self, String> {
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
        let (node, context) = (
            &Node {
                at: 0,
                value: Value::Null,
            },
            &mut Context::default(),
        );
        let mut keys = Keys {
            node,
            context,
            known: Vec::new(),
            properties: Some(Map::new()),
        };
        T::read(&mut keys);
        json!({"type": "object", "properties": keys.properties, "additionalProperties": false})
    }
}

pub fn expected(what: &str, node: &Node) -> String {
    format!("expected {what}, but this is {}", node.kind())
}

/// The known word that `word` is likely a slip for.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = fold(word);
    let distances = known
        .iter()
        .map(|&key| (strsim::damerau_levenshtein(&word, &fold(key)), key));
    let near = distances.filter(|(distance, key)| *distance <= if key.len() > 5 { 2 } else { 1 });
    near.min_by_key(|(distance, _)| *distance)
        .map(|(_, key)| key)
}

/// Ignoring a restriction would expose what the user meant to hide.
fn looks_like_a_filter(key: &str) -> bool {
    let key = fold(key);
    let verbs = "allow black block deny denied disable enable exclude filter forbid hid ignore include only restrict white";
    let is_about_tools = key.contains("tool") || key.contains("list");
    verbs.split(' ').any(|verb| {
        if is_about_tools {
            key.contains(verb)
        } else {
            key.strip_prefix(verb).is_some_and(|rest| rest.len() <= 2)
        }
    })
}
