//! A change to one file: which keys of which entries, and the bytes that come of it.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use similar::TextDiff;

use super::document::{self, KeyChange};
use super::{ImportError, at};
use crate::config::{ClientFile, Keys, Redactor, is_toml};
use crate::platform::files;

/// The keys of one entry that change. This is a part of the journal's format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Edit {
    pub location: Vec<String>,
    /// `None` if the whole entry is new.
    pub before: Option<Keys>,
    pub after: Keys,
}

pub struct FileChange {
    pub path: PathBuf,
    /// `None` stands for no file.
    pub(super) before: Option<Vec<u8>>,
    pub(super) after: Option<Vec<u8>>,
    pub(super) edits: Vec<Edit>,
    /// Such a file gets secrets, so it is made private.
    pub(super) is_proxy_config: bool,
}

/// What has become of an edited entry.
pub enum Found {
    /// With the entry's location as it is now, since the entry may have been renamed.
    AsImported(Edit),
    AsBefore,
    Edited,
    Nowhere,
}

impl Edit {
    pub fn find_in(&self, content: &Value) -> Found {
        let Some((name, section)) = self.location.split_last() else {
            return Found::Nowhere;
        };
        let entries = section
            .iter()
            .try_fold(content, |parent, key| parent.get(key));
        let Some(entries) = entries.and_then(Value::as_object) else {
            return Found::Nowhere;
        };
        let has = |entry: &Value, keys: &Keys| {
            keys.iter()
                .all(|(key, value)| entry.get(key) == Some(value))
        };
        // An entry that is to go as a whole must have gained nothing either.
        let is_as_imported = |entry: &Value| match self.before {
            Some(_) => has(entry, &self.after),
            None => entry.as_object() == Some(&self.after),
        };
        let found_as = |name: &String| {
            Found::AsImported(Self {
                location: [section, std::slice::from_ref(name)].concat(),
                ..self.clone()
            })
        };
        match entries.get(name) {
            Some(entry) if is_as_imported(entry) => found_as(name),
            Some(entry) if self.before.as_ref().is_some_and(|keys| has(entry, keys)) => {
                Found::AsBefore
            }
            Some(_) => Found::Edited,
            // Only its `attach` command can tell a renamed entry from any other.
            None => entries
                .iter()
                .find(|(_, entry)| self.names_command() && is_as_imported(entry))
                .map_or(Found::Nowhere, |(name, _)| found_as(name)),
        }
    }

    fn names_command(&self) -> bool {
        self.before.is_some()
            && ["command", "transport"]
                .iter()
                .any(|key| self.after.contains_key(*key))
    }

    fn forward(&self) -> KeyChange<'_> {
        KeyChange {
            location: &self.location,
            remove: self
                .before
                .iter()
                .flat_map(Keys::keys)
                .filter(|key| !self.after.contains_key(*key))
                .collect(),
            set: Some(&self.after),
        }
    }

    pub fn backward(&self) -> KeyChange<'_> {
        let was_there = |key: &&String| {
            self.before
                .as_ref()
                .is_some_and(|before| before.contains_key(*key))
        };
        KeyChange {
            location: &self.location,
            remove: self.after.keys().filter(|key| !was_there(key)).collect(),
            set: self.before.as_ref(),
        }
    }
}

impl FileChange {
    pub(super) fn editing(
        path: &Path,
        before: Option<Vec<u8>>,
        edits: Vec<Edit>,
    ) -> Result<Self, ImportError> {
        let changes: Vec<_> = edits.iter().map(Edit::forward).collect();
        Ok(Self {
            path: path.into(),
            after: Some(apply(
                path,
                before.as_deref().unwrap_or_default(),
                &changes,
            )?),
            before,
            edits,
            is_proxy_config: false,
        })
    }

    /// A unified diff, with whatever may be a secret masked.
    pub fn diff(&self) -> String {
        let mut secrets = Redactor::default();
        let [before, after] = [&self.before, &self.after].map(|bytes| {
            let file = bytes
                .as_ref()
                .and_then(|bytes| ClientFile::parse(&self.path, bytes).ok());
            file.map_or_else(String::new, |file| {
                secrets.extend([file.secrets]);
                file.text
            })
        });
        let path = self.path.display().to_string();
        let diff = TextDiff::from_lines(&before, &after);
        let hunks = diff.unified_diff().context_radius(1).to_string();
        format!("--- {path}\n+++ {path}\n{}", secrets.redact(&hunks))
    }

    /// Replaces the file in one step, unless someone else has changed it meanwhile.
    pub(super) fn make(&self) -> Result<(), ImportError> {
        let path = &self.path;
        if read_if_present(path)? != self.before {
            return Err(ImportError::Changed(path.clone()));
        }
        let made = match &self.after {
            None => std::fs::remove_file(path),
            Some(content) if self.is_proxy_config => write_private(path, content),
            Some(content) => files::replace(path, content),
        };
        made.map_err(at(path))
    }
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, ImportError> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(at(path)),
    }
}

/// Finds out beforehand, so that one such file doesn't stop the work halfway.
pub fn check_writable(path: &Path) -> Result<(), ImportError> {
    match files::can_replace(path) {
        true => Ok(()),
        false => Err(ImportError::ReadOnly(path.into())),
    }
}

pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    files::create_private_folder(path.parent().unwrap_or(path))?;
    files::replace_private(path, content)
}

/// Returns the bytes of the file after the changes, saved in the way in which it was before.
pub fn apply(path: &Path, bytes: &[u8], changes: &[KeyChange]) -> Result<Vec<u8>, ImportError> {
    let (mut text, mut expected) = match bytes.trim_ascii() {
        b"" => (
            document::blank(is_toml(path)).into(),
            Value::Object(Keys::new()),
        ),
        _ => ClientFile::parse(path, bytes).map(|file| (file.text, file.content))?,
    };
    let uneditable = || ImportError::Uneditable(path.into());
    for change in changes {
        text = document::edit(&text, is_toml(path), change).ok_or_else(uneditable)?;
        change.apply_to(&mut expected).ok_or_else(uneditable)?;
    }
    // Someone's settings are at stake, so the result must mean just what was intended.
    let edited = encode_like(bytes, &text);
    match ClientFile::parse(path, &edited) {
        Ok(file) if file.content == expected => Ok(edited),
        _ => Err(uneditable()),
    }
}

/// Gives `text` the line endings, the byte order mark and the encoding of `original`.
fn encode_like(original: &[u8], text: &str) -> Vec<u8> {
    let text = match original.contains(&b'\r') {
        true => text.replace('\n', "\r\n"),
        false => text.into(),
    };
    let with_mark = format!("\u{feff}{text}");
    match original {
        [0xFF, 0xFE, ..] => with_mark
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        [0xFE, 0xFF, ..] => with_mark
            .encode_utf16()
            .flat_map(u16::to_be_bytes)
            .collect(),
        [0xEF, 0xBB, 0xBF, ..] => with_mark.into(),
        _ => text.into(),
    }
}
