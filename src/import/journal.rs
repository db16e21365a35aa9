//! Makes an import's changes, and keeps what it takes to undo them.
//!
//! The journal is written before any other file, and each file is replaced in one step. So an import
//! that is cut short at any moment can be run again, or undone.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::change::{self, Edit, FileChange, Found, read_if_present, write_private};
use super::{ImportError, Plan, at};
use crate::config::ClientFile;
use crate::platform::files::real_path;

pub struct Journal {
    path: PathBuf,
    /// The oldest comes first.
    records: Vec<Record>,
}

/// One change to one file. This is the stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    path: PathBuf,
    is_proxy_config: bool,
    /// In Base64. `None` if there was no such file.
    before: Option<String>,
    digest_after: String,
    edits: Vec<Edit>,
}

/// What undoing would do.
#[derive(Default)]
pub struct Undoing {
    pub plan: Plan,
    /// The files whose records are then done with.
    settled: Vec<PathBuf>,
}

impl Journal {
    /// Each of the proxy's configs has its own. It holds secrets, as the files did.
    pub fn open(state_folder: &Path, config: &Path) -> Result<Self, ImportError> {
        let name = &digest(config.as_os_str().as_encoded_bytes())[..16];
        let path = state_folder.join("imports").join(format!("{name}.json"));
        let unreadable = |_| {
            at(&path)(io::Error::other(
                "it is not a journal of imports; move it away",
            ))
        };
        let records = read_if_present(&path)?
            .map(|bytes| serde_json::from_slice(&bytes).map_err(unreadable))
            .transpose()?;
        Ok(Self {
            records: records.unwrap_or_default(),
            path,
        })
    }

    pub fn import(mut self, plan: &Plan) -> Result<(), ImportError> {
        self.records.extend(plan.changes.iter().map(|change| {
            Record {
                path: change.path.clone(),
                is_proxy_config: change.is_proxy_config,
                before: change
                    .before
                    .as_ref()
                    .map(|bytes| BASE64_STANDARD.encode(bytes)),
                digest_after: digest(change.after.as_deref().unwrap_or_default()),
                edits: change.edits.clone(),
            }
        }));
        self.save()?;
        plan.changes.iter().try_for_each(FileChange::make)
    }

    /// Works out how to undo the imports of `files`, or with none, all of them.
    pub fn plan_undo(&self, files: &[PathBuf]) -> Result<Undoing, ImportError> {
        let is_chosen = |path: &Path| {
            files.is_empty() || files.iter().any(|file| real_path(file) == real_path(path))
        };
        let files_of = |is_proxy_config| -> BTreeSet<&PathBuf> {
            let records = self
                .records
                .iter()
                .filter(|record| record.is_proxy_config == is_proxy_config);
            records.map(|record| &record.path).collect()
        };
        let mut undoing = Undoing::default();
        for path in files_of(false).into_iter().filter(|path| is_chosen(path)) {
            // One client's broken file must not keep the others from being put back.
            if let Err(error) = self.undo_file(path, false, &mut undoing) {
                undoing.plan.notes.push(format!("Skipped {error}"));
            }
        }
        // The proxy keeps its servers for as long as any client may name them.
        let are_clients_settled = undoing.settled.len() == files_of(false).len();
        for path in files_of(true) {
            if are_clients_settled {
                self.undo_file(path, true, &mut undoing)?;
            } else {
                let note = format!(
                    "{} keeps its servers, since a client may still name them.",
                    path.display()
                );
                undoing.plan.notes.push(note);
            }
        }
        Ok(undoing)
    }

    /// Undoes every change to one file, the newest first.
    fn undo_file(
        &self,
        path: &PathBuf,
        is_proxy_config: bool,
        undoing: &mut Undoing,
    ) -> Result<(), ImportError> {
        let current = read_if_present(path)?;
        let mut content = current.clone();
        let mut notes = Vec::new();
        if current.is_none() && !is_proxy_config {
            notes.push(format!(
                "{} is gone. If it has moved, its entries still attach.",
                path.display()
            ));
        }
        for record in self
            .records
            .iter()
            .rev()
            .filter(|other| other.path == *path)
        {
            content = content
                .map(|bytes| record.undo(bytes, &mut notes))
                .transpose()?
                .flatten();
        }
        if content != current {
            change::check_writable(path)?;
        }
        if notes.is_empty() {
            undoing.settled.push(path.clone());
        }
        undoing.plan.notes.append(&mut notes);
        if content != current {
            undoing.plan.changes.push(FileChange {
                path: path.clone(),
                before: current,
                after: content,
                edits: Vec::new(),
                is_proxy_config,
            });
        }
        Ok(())
    }

    pub fn undo(mut self, undoing: &Undoing) -> Result<(), ImportError> {
        undoing.plan.changes.iter().try_for_each(FileChange::make)?;
        self.records
            .retain(|record| !undoing.settled.contains(&record.path));
        self.save()
    }

    fn save(&self) -> Result<(), ImportError> {
        let saved = match self.records.is_empty() {
            true if !self.path.exists() => Ok(()),
            true => std::fs::remove_file(&self.path),
            false => serde_json::to_vec(&self.records)
                .map_err(io::Error::from)
                .and_then(|bytes| write_private(&self.path, &bytes)),
        };
        saved.map_err(at(&self.path))
    }
}

impl Record {
    /// Returns the file without this change. `notes` gets a line for each entry that must be left.
    fn undo(
        &self,
        current: Vec<u8>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Vec<u8>>, ImportError> {
        if digest(&current) == self.digest_after {
            let before = self
                .before
                .as_ref()
                .map(|text| BASE64_STANDARD.decode(text))
                .transpose();
            return before.map_err(|error| at(&self.path)(io::Error::other(error)));
        }
        let content = ClientFile::parse(&self.path, &current)?.content;
        let mut found = Vec::new();
        for edit in &self.edits {
            let name = edit.location.last().map_or("", String::as_str);
            let path = self.path.display();
            match (edit.find_in(&content), self.is_proxy_config) {
                (Found::AsImported(edit), _) => found.push(edit),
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
        let changes: Vec<_> = found.iter().map(Edit::backward).collect();
        match changes.is_empty() {
            true => Ok(Some(current)),
            false => change::apply(&self.path, &current, &changes).map(Some),
        }
    }
}

fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
