//! A change to one file, and the bytes that come of it.

use std::io;
use std::path::{Path, PathBuf};

use similar::TextDiff;

use super::document::{self, KeyChange};
use super::{ImportError, at};
use crate::config::{ClientFile, Redactor, is_toml};
use crate::platform::files;

pub struct FileChange {
    pub path: PathBuf,
    pub(super) before: Vec<u8>,
    /// `None` removes the file.
    pub(super) after: Option<Vec<u8>>,
}

impl FileChange {
    /// Fails if the file can't be replaced, so that one such file doesn't stop the work halfway.
    pub(super) fn new(
        path: &Path,
        before: Vec<u8>,
        after: Option<Vec<u8>>,
    ) -> Result<Self, ImportError> {
        let path = PathBuf::from(path);
        if !files::can_replace(&path) {
            return Err(ImportError::ReadOnly(path));
        }
        Ok(Self {
            path,
            before,
            after,
        })
    }

    /// A unified diff, with whatever may be a secret masked.
    pub fn diff(&self) -> String {
        let mut secrets = Redactor::default();
        let [before, after] = [Some(&self.before), self.after.as_ref()].map(|bytes| {
            let file = bytes.and_then(|bytes| ClientFile::parse(&self.path, bytes).ok());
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
        if read_if_present(path)?.as_ref() != Some(&self.before) {
            return Err(ImportError::Changed(path.clone()));
        }
        let made = match &self.after {
            None => std::fs::remove_file(path),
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

/// Returns the bytes of the file after the changes, saved in the way in which it was before.
pub fn apply(path: &Path, bytes: &[u8], changes: &[KeyChange]) -> Result<Vec<u8>, ImportError> {
    let file = ClientFile::parse(path, bytes)?;
    let (mut text, mut expected) = (file.text, file.content);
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
