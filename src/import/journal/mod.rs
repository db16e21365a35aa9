//! Makes an import's changes, and keeps what it takes to undo them.
//!
//! The journal is written before any other file, and each file is replaced in one step. So an import
//! that is cut short at any moment can be run again, or undone.

mod moved;
mod patch;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::moved::Moved;
use self::patch::Patch;
use super::change::{self, FileChange, read_if_present};
use super::{ImportError, Plan, at, wrap};
use crate::config::ClientFile;
use crate::platform::files::{self, real_path};

pub struct Journal {
    path: PathBuf,
    /// The oldest comes first.
    records: Vec<Record>,
    /// Keeps other imports waiting, since they may change the same files.
    _lock: File,
}

/// One change to one file. This is the stored format.
#[derive(Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Record {
    Wrapped {
        path: PathBuf,
        digest_after: String,
        undo: Patch,
    },
    Moved(Moved),
}

/// What undoing would do.
#[derive(Default)]
pub struct Undoing {
    pub plan: Plan,
    /// The files whose records are then done with.
    settled: Vec<PathBuf>,
}

impl Journal {
    /// Each of the proxy's configs has its own. `on_wait` is called if another import is running.
    pub fn open(
        state_folder: &Path,
        config: &Path,
        on_wait: impl FnOnce(),
    ) -> Result<Self, ImportError> {
        let folder = state_folder.join("imports");
        let lock = lock(&folder, on_wait).map_err(at(&folder))?;
        let name = &digest(config.as_os_str().as_encoded_bytes())[..16];
        let path = folder.join(format!("{name}.json"));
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
            _lock: lock,
        })
    }

    pub fn has_moved_servers(&self) -> bool {
        self.records.iter().any(Record::has_moved_servers)
    }

    pub fn import(mut self, plan: &Plan) -> Result<(), ImportError> {
        for change in &plan.changes {
            let after = change.after.as_deref().unwrap_or_default();
            self.records.push(Record::Wrapped {
                path: change.path.clone(),
                digest_after: digest(after),
                undo: Patch::between(after, &change.before),
            });
        }
        self.save()?;
        plan.changes.iter().try_for_each(FileChange::make)
    }

    /// Works out how to undo the imports of `files`, or with none, all of them.
    pub fn plan_undo(&self, files: &[PathBuf]) -> Result<Undoing, ImportError> {
        let (configs, of_clients): (Vec<_>, _) =
            self.records.iter().partition(|it| it.is_of_proxy_config());
        let real_paths = |records: &[&Record]| -> BTreeSet<_> {
            records.iter().map(|it| real_path(it.path())).collect()
        };
        let chosen = match files {
            [] => real_paths(&of_clients),
            named => named.iter().map(|path| real_path(path)).collect(),
        };
        let mut undoing = Undoing::default();
        for path in chosen {
            // One client's broken file must not keep the others from being put back.
            if let Err(error) = self.undo_file(path, &mut undoing) {
                undoing.plan.notes.push(format!("Skipped {error}"));
            }
        }
        // The proxy keeps the servers that were moved to it for as long as any client may name them.
        let mut moved = of_clients.iter().filter(|it| it.has_moved_servers());
        let are_clients_settled = moved.all(|it| undoing.settles(it));
        for path in real_paths(&configs) {
            if are_clients_settled {
                self.undo_file(path, &mut undoing)?;
            } else {
                let path = path.display();
                let note = format!("{path} keeps its servers, since a client may still name them.");
                undoing.plan.notes.push(note);
            }
        }
        Ok(undoing)
    }

    /// Undoes every change to one file, the newest first.
    fn undo_file(&self, path: PathBuf, undoing: &mut Undoing) -> Result<(), ImportError> {
        let is_of_file = |record: &&Record| real_path(record.path()) == path;
        let records: Vec<_> = self.records.iter().rev().filter(is_of_file).collect();
        let Some(current) = read_if_present(&path)? else {
            if !records.iter().any(|it| it.is_of_proxy_config()) {
                let gone = path.display();
                let note = format!("{gone} is gone. If it has moved, its entries still attach.");
                undoing.plan.notes.push(note);
            }
            if !records.iter().any(|it| it.has_moved_servers()) {
                undoing.settled.push(path);
            }
            return Ok(());
        };
        let mut content = Some(current.clone());
        if records.is_empty() {
            content = Some(unwrap_all(&path, current.clone())?);
        }
        let mut notes = Vec::new();
        for record in records {
            let undone = content.map(|bytes| record.undo(bytes, &mut notes));
            content = undone.transpose()?.flatten();
        }
        if content.as_ref() != Some(&current) {
            let change = FileChange::new(&path, current, content)?;
            undoing.plan.changes.push(change);
        }
        if notes.is_empty() {
            undoing.settled.push(path);
        }
        undoing.plan.notes.append(&mut notes);
        Ok(())
    }

    pub fn undo(mut self, undoing: &Undoing) -> Result<(), ImportError> {
        // A path that is removed has no real path any more.
        self.records.retain(|record| !undoing.settles(record));
        undoing.plan.changes.iter().try_for_each(FileChange::make)?;
        self.save()
    }

    fn save(&self) -> Result<(), ImportError> {
        let saved = match self.records.is_empty() {
            true if !self.path.exists() => Ok(()),
            true => std::fs::remove_file(&self.path),
            false => serde_json::to_vec(&self.records)
                .map_err(io::Error::from)
                .and_then(|bytes| files::replace_private(&self.path, &bytes)),
        };
        saved.map_err(at(&self.path))
    }
}

impl Undoing {
    fn settles(&self, record: &Record) -> bool {
        self.settled.contains(&real_path(record.path()))
    }
}

impl Record {
    fn path(&self) -> &Path {
        let (Self::Wrapped { path, .. } | Self::Moved(Moved { path, .. })) = self;
        path
    }

    fn is_of_proxy_config(&self) -> bool {
        matches!(self, Self::Moved(moved) if moved.is_proxy_config)
    }

    /// Whether the proxy's config has the only copy of some of the file's servers.
    fn has_moved_servers(&self) -> bool {
        matches!(self, Self::Moved(moved) if !moved.is_proxy_config)
    }

    /// Returns the file without this change. `notes` gets a line for each entry that must be left.
    fn undo(
        &self,
        current: Vec<u8>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Vec<u8>>, ImportError> {
        match self {
            Self::Moved(moved) => moved.undo(current, notes),
            Self::Wrapped {
                path,
                digest_after,
                undo,
            } => match undo.apply(&current) {
                Some(before) if digest(&current) == *digest_after => Ok(Some(before)),
                _ => unwrap_all(path, current).map(Some),
            },
        }
    }
}

/// A wrapped entry holds all that it was, so this needs no record.
fn unwrap_all(path: &Path, content: Vec<u8>) -> Result<Vec<u8>, ImportError> {
    match &wrap::unwrap_all(&ClientFile::parse(path, &content)?)[..] {
        [] => Ok(content),
        changes => change::apply(path, &content, changes),
    }
}

fn lock(folder: &Path, on_wait: impl FnOnce()) -> io::Result<File> {
    files::create_private_folder(folder)?;
    let file = files::open_private(&folder.join("lock"))?;
    if file.try_lock().is_err() {
        on_wait();
        file.lock()?;
    }
    Ok(file)
}

fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
