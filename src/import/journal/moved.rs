//! Undoes an import of the journal's first format, which moved servers into the proxy's config.

use std::io;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::digest;
use crate::config::{ClientFile, Keys};
use crate::import::command_line::CommandLine;
use crate::import::document::KeyChange;
use crate::import::{ImportError, at, change};

/// One change to one file. This is the stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moved {
    pub path: PathBuf,
    pub is_proxy_config: bool,
    /// In Base64. `None` if there was no such file.
    before: Option<String>,
    digest_after: String,
    edits: Vec<Edit>,
}

/// The keys of one entry that were changed.
#[derive(Serialize, Deserialize)]
struct Edit {
    location: Vec<String>,
    /// `None` if the whole entry was new.
    before: Option<Keys>,
    after: Keys,
}

/// What has become of an edited entry.
enum Found<'a> {
    /// With its name as it is now.
    AsImported(&'a String),
    AsBefore,
    Edited,
    Nowhere,
}

impl Moved {
    /// Returns the file without this change. `notes` gets a line for each entry that must be left.
    pub fn undo(
        &self,
        current: Vec<u8>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Vec<u8>>, ImportError> {
        if digest(&current) == self.digest_after {
            let before = self.before.as_ref().map(|it| BASE64_STANDARD.decode(it));
            let unreadable = |error| at(&self.path)(io::Error::other(error));
            return before.transpose().map_err(unreadable);
        }
        let content = ClientFile::parse(&self.path, &current)?.content;
        let mut changes = Vec::new();
        for edit in &self.edits {
            let name = edit.location.last().map_or("", String::as_str);
            let path = self.path.display();
            match (edit.find_in(&content), self.is_proxy_config) {
                (Found::AsImported(name), _) => changes.push(edit.backward(name)),
                (Found::AsBefore, _) | (Found::Nowhere, true) => {}
                (Found::Nowhere, false) => notes.push(format!("{path}: {name} is no longer there.")),
                (Found::Edited, false) => notes.push(format!(
                    "{path}: {name} stays, because it has been edited since the import. Take that edit back, and run this again."
                )),
                (Found::Edited, true) => notes.push(format!(
                    "{path}: {name} stays, because it has been edited since the import. The clients get their old entries back, without that edit."
                )),
            }
        }
        match changes.is_empty() {
            true => Ok(Some(current)),
            false => change::apply(&self.path, &current, &changes).map(Some),
        }
    }
}

impl Edit {
    fn find_in<'a>(&self, content: &'a Value) -> Found<'a> {
        let Some((name, section)) = self.location.split_last() else {
            return Found::Nowhere;
        };
        let entries = section.iter().try_fold(content, Value::get);
        let Some(entries) = entries.and_then(Value::as_object) else {
            return Found::Nowhere;
        };
        let is_as_imported = |entry: &Value| match self.before {
            Some(_) => has(entry, &self.after) || self.attaches_alike(entry),
            // An entry that is to go as a whole must have gained nothing either.
            None => entry.as_object() == Some(&self.after),
        };
        match entries.get_key_value(name) {
            Some((name, entry)) if is_as_imported(entry) => Found::AsImported(name),
            Some((_, entry)) if self.before.iter().any(|keys| has(entry, keys)) => Found::AsBefore,
            Some(_) => Found::Edited,
            None => {
                let renamed = entries.iter().find(|(_, it)| self.attaches_alike(it));
                renamed.map_or(Found::Nowhere, |(name, _)| Found::AsImported(name))
            }
        }
    }

    /// Whether an entry is this one, though it may have been renamed or had its program mended.
    fn attaches_alike(&self, entry: &Value) -> bool {
        let imported = CommandLine::of(&self.after).filter(CommandLine::attaches);
        let lines = imported.zip(entry.as_object().and_then(CommandLine::of));
        let mut variables = self.after.clone();
        variables.retain(|key, _| key.starts_with("env"));
        lines.is_some_and(|(imported, now)| imported.words[1..] == now.words[1..])
            && has(entry, &variables)
    }

    fn backward(&self, name: &str) -> KeyChange {
        let section = &self.location[..self.location.len() - 1];
        let is_new = |key: &&String| !self.before.iter().any(|it| it.contains_key(*key));
        KeyChange {
            location: [section, &[name.into()]].concat(),
            remove: self.after.keys().filter(is_new).cloned().collect(),
            set: self.before.clone(),
        }
    }
}

fn has(entry: &Value, keys: &Keys) -> bool {
    keys.iter().all(|(key, it)| entry.get(key) == Some(it))
}
