//! An entry's program and arguments, in whichever form its client writes them.

use std::path::Path;

use serde_json::Value;

use super::document::KeyChange;
use crate::config::Keys;

const ATTACH: &str = "attach";
const END_OF_OPTIONS: &str = "--";

pub struct CommandLine {
    /// The program, and then its arguments. A client may take a number for one.
    pub words: Vec<Value>,
    /// The key of the entry's part that holds the command, if the entry doesn't itself.
    nested_in: Option<&'static str>,
    /// `None` if `command` is a list of all the words.
    program_key: Option<&'static str>,
}

impl CommandLine {
    /// `None` unless the entry starts a program.
    pub fn of(entry: &Keys) -> Option<Self> {
        let part = |key| entry.get(key).and_then(Value::as_object);
        // These two are Cline's and Zed's.
        let (holder, nested_in, program_key) = match (part("transport"), part("command")) {
            (Some(transport), _) => (transport, Some("transport"), "command"),
            (None, Some(command)) => (command, Some("command"), "path"),
            (None, None) => (entry, None, "command"),
        };
        let program = holder.get(program_key)?;
        let arguments = holder.get("args").filter(|it| !it.is_null());
        let (words, program_key) = match (program, arguments) {
            (Value::Array(words), None) => (words.clone(), None),
            (_, None) => (vec![program.clone()], Some(program_key)),
            (_, Some(arguments)) => {
                let words = [program].into_iter().chain(arguments.as_array()?);
                (words.cloned().collect(), Some(program_key))
            }
        };
        words.first()?.is_string().then_some(Self {
            words,
            nested_in,
            program_key,
        })
    }

    pub fn program(&self) -> &Path {
        self.words[0].as_str().unwrap_or_default().as_ref()
    }

    /// Whether it runs this program, also by way of a launcher such as `uvx`.
    pub fn runs_proxy(&self, own_path: &Path) -> bool {
        let mut words = self.words.iter().filter_map(Value::as_str).map(Path::new);
        let is_proxy = |word: &Path| word == own_path || word.ends_with(env!("CARGO_PKG_NAME"));
        words.any(is_proxy) && self.words.iter().any(|it| it == ATTACH || it == "--stdio")
    }

    pub fn attaches(&self) -> bool {
        self.words.get(1).is_some_and(|word| word == ATTACH)
    }

    /// The command that it stands in for, if it is `attach -- COMMAND`.
    pub fn wrapped(&self) -> Option<&[Value]> {
        let end = self.words.iter().position(|word| word == END_OF_OPTIONS)?;
        let wrapped = &self.words[end + 1..];
        (self.attaches() && !wrapped.is_empty()).then_some(wrapped)
    }

    /// The words that have `program` attach with these options, in place of this command.
    pub fn wrapped_in(&self, program: Value, options: Vec<String>) -> Vec<Value> {
        let mut words = vec![program, ATTACH.into()];
        words.extend(options.into_iter().map(Value::from));
        words.push(END_OF_OPTIONS.into());
        words.extend_from_slice(&self.words);
        words
    }

    /// The change that gives the entry at `location` other words.
    pub fn change_to(&self, location: &[String], words: &[Value]) -> KeyChange {
        let (mut set, mut remove) = (Keys::new(), Vec::new());
        match (self.program_key, words) {
            (Some(key), [program]) => {
                set.insert(key.into(), program.clone());
                remove.push("args".into());
            }
            (Some(key), [program, arguments @ ..]) => {
                set.insert(key.into(), program.clone());
                set.insert("args".into(), arguments.into());
            }
            _ => drop(set.insert("command".into(), words.into())),
        }
        let nested_in = self.nested_in.map(String::from);
        KeyChange {
            location: location.iter().cloned().chain(nested_in).collect(),
            remove,
            set: Some(set),
        }
    }
}
