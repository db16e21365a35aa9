//! The folder with one recipe's trees and records. Its functions block.
//!
//! The locks are on the folders themselves, so that a read-only folder has them too:
//!
//! - The folder's own is held for a moment, while its records are read or changed.
//! - That of `trees` is held by whoever installs.
//! - A tree's is shared by all who build or run it.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::own_files;
use super::recipe::{Recipe, read_json};
use super::record::{Record, TreeRecord};
use super::tree::Tree;
use crate::platform::{files, random};

const TREES: &str = "trees";
const LATEST: &str = "latest.json";
/// The record of the entries that update only when told to. It never expires.
const LOCKED: &str = "locked.json";

const DAY: Duration = Duration::from_secs(24 * 3600);
const EXPIRY: Duration = DAY.saturating_mul(30);

pub struct PackageDir {
    folder: PathBuf,
    pub is_locked: bool,
    /// As it was last read or written.
    pub record: Mutex<Record>,
    /// The installer's last line, while this process installs or waits for another that does.
    pub progress: Mutex<Option<String>>,
    /// Why nothing could be written, which so can't be in the record.
    pub fault: Mutex<Option<String>>,
    /// Held during an install.
    pub install_lock: tokio::sync::Mutex<()>,
    pub is_check_scheduled: AtomicBool,
    /// Set if a user waits for the next trial, which may then take longer.
    pub is_trial_awaited: AtomicBool,
    /// All sessions of a tree share one descriptor.
    tree_locks: Mutex<HashMap<String, Weak<File>>>,
    interim_run: Mutex<Weak<InterimRun>>,
}

/// Shared by the processes that run the launcher because the first of them found no tree.
pub struct InterimRun;

/// The trees that a record names.
#[derive(Default)]
pub struct Trees {
    pub current: Option<Arc<Tree>>,
    pub candidate: Option<Arc<Tree>>,
}

/// An empty folder for a tree. It is swept away unless a record comes to name it.
pub struct NewTree {
    pub id: String,
    pub folder: PathBuf,
    _lock: Arc<File>,
}

impl PackageDir {
    pub fn new(folder: PathBuf, is_locked: bool) -> Self {
        Self {
            folder,
            is_locked,
            record: Mutex::default(),
            progress: Mutex::default(),
            fault: Mutex::default(),
            install_lock: Default::default(),
            is_check_scheduled: false.into(),
            is_trial_awaited: false.into(),
            tree_locks: Mutex::default(),
            interim_run: Mutex::default(),
        }
    }

    pub fn record_path(&self) -> PathBuf {
        (self.folder).join(if self.is_locked { LOCKED } else { LATEST })
    }

    fn tree_folder(&self, id: &str) -> PathBuf {
        self.folder.join(TREES).join(id)
    }

    pub fn is_read_only(&self) -> bool {
        self.folder.exists() && !files::can_replace(&self.record_path())
    }

    fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(folder)
    }

    /// Reads the record. Its trees can't be removed while they are held.
    pub fn open(&self, recipe: &Arc<Recipe>) -> io::Result<Trees> {
        let _lock = self
            .lock()
            .inspect_err(|_| *self.record.lock() = Record::default())?;
        let record = self.read(recipe);
        let hold = |record: TreeRecord| {
            Some(Arc::new(Tree {
                recipe: recipe.clone(),
                folder: self.tree_folder(&record.id),
                _lock: self.hold(&record.id).ok()?,
                record,
            }))
        };
        *self.record.lock() = record.clone();
        // A read-only folder needs neither, since nothing updates or removes its trees.
        if self.is_locked && !self.record_path().exists() {
            let _ = self.write(&record);
        } else if age(&self.record_path()) > Some(DAY) {
            let _ = self.mark_used();
        }
        Ok(Trees {
            current: record.current.and_then(hold),
            candidate: record.candidate.and_then(hold),
        })
    }

    pub fn has_interim_run(&self) -> bool {
        self.interim_run.lock().upgrade().is_some()
    }

    pub fn join_interim_run(&self) -> Arc<InterimRun> {
        let mut latest = self.interim_run.lock();
        let run = latest.upgrade().unwrap_or_else(|| Arc::new(InterimRun));
        *latest = Arc::downgrade(&run);
        run
    }

    /// Gives the candidate the files that the server has written in the current tree, and returns
    /// when. `None` if a process could still write more, so that the candidate must wait.
    pub fn hand_over(&self, recipe: &Recipe) -> io::Result<Option<SystemTime>> {
        let _lock = self.lock()?;
        let (record, now) = (self.read(recipe), SystemTime::now());
        if let Some((current, candidate)) = record.current.zip(record.candidate) {
            let [from, to] = [current, candidate].map(|tree| self.tree_folder(&tree.id));
            if own_files::in_tree(&from).next().is_some() {
                let Some(_idle) = try_lock(&from)? else {
                    return Ok(None);
                };
                own_files::carry(&from, &to, now)?;
            }
        }
        Ok(Some(now))
    }

    /// Leaves out the trees that can't run any more.
    fn read(&self, recipe: &Recipe) -> Record {
        // An entry that has just been locked keeps the tree that it had.
        let inherited = || {
            let latest: Record = read_json(&self.folder.join(LATEST))?;
            Some(Record {
                current: latest.current,
                ..Record::default()
            })
        };
        let record = read_json(&self.record_path()).or_else(inherited);
        let mut record = record.unwrap_or_default();
        for place in [&mut record.current, &mut record.candidate] {
            let bin = |tree: &TreeRecord| self.tree_folder(&tree.id).join(&tree.contents.bin);
            place.take_if(|tree| !recipe.manager.is_intact(&bin(tree)));
        }
        record
    }

    fn write(&self, record: &Record) -> io::Result<()> {
        files::replace_public(&self.record_path(), &serde_json::to_vec_pretty(record)?)
    }

    fn mark_used(&self) -> io::Result<()> {
        File::open(self.record_path())?.set_modified(SystemTime::now())
    }

    pub fn change(&self, recipe: &Recipe, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let _lock = self.lock()?;
        let mut record = self.read(recipe);
        change(&mut record);
        self.write(&record)?;
        *self.record.lock() = record;
        Ok(())
    }

    fn hold(&self, id: &str) -> io::Result<Arc<File>> {
        let mut locks = self.tree_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        if let Some(lock) = locks.get(id).and_then(Weak::upgrade) {
            return Ok(lock);
        }
        let lock = Arc::new(File::open(self.tree_folder(id))?);
        lock.lock_shared()?;
        locks.insert(id.into(), Arc::downgrade(&lock));
        Ok(lock)
    }

    /// `None` while another process installs.
    pub fn try_lock_for_install(&self) -> io::Result<Option<File>> {
        let trees = self.folder.join(TREES);
        fs::create_dir_all(&trees)?;
        try_lock(&trees)
    }

    /// A tree is built where it stays, since a Python script names its interpreter by its full path.
    pub fn new_tree(&self) -> io::Result<NewTree> {
        let _lock = self.lock()?;
        let id = hex::encode(random::<4>());
        let folder = self.tree_folder(&id);
        fs::create_dir(&folder)?;
        Ok(NewTree {
            _lock: self.hold(&id)?,
            id,
            folder,
        })
    }

    /// Removes the trees that no record names and nobody holds. Unless the package `is_wanted`, a
    /// record that has long been unused goes first.
    pub fn sweep(&self, is_wanted: bool) -> io::Result<()> {
        let trees = fs::read_dir(self.folder.join(TREES))?;
        let lock = self.lock()?;
        let latest = self.folder.join(LATEST);
        let has_data = |tree: &TreeRecord| own_files::has_only_copy(&self.tree_folder(&tree.id));
        let has_expired = !is_wanted
            && age(&latest) > Some(EXPIRY)
            && read_json::<Record>(&latest).is_none_or(|it| !it.trees().any(has_data));
        if has_expired {
            fs::remove_file(latest)?;
        }
        let records = [LATEST, LOCKED].map(|name| read_json::<Record>(&self.folder.join(name)));
        let named = || records.iter().flatten().flat_map(Record::trees);
        let unused: Vec<_> = (trees.flatten())
            .filter(|entry| named().all(|tree| entry.file_name() != *tree.id))
            .filter_map(|entry| Some((try_lock(&entry.path()).ok()??, entry.path())))
            .collect();
        drop(lock);
        for (_lock, folder) in unused {
            if own_files::has_only_copy(&folder) {
                tracing::debug!(?folder, "an old install is kept for its server's files");
            } else {
                files::remove_tree(&folder)?;
            }
        }
        if has_expired {
            fs::remove_dir(self.folder.join(TREES))?;
            fs::remove_dir(&self.folder)?;
        }
        Ok(())
    }
}

fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    let folder = File::open(folder)?;
    match folder.try_lock() {
        Ok(()) => Ok(Some(folder)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn age(file: &Path) -> Option<Duration> {
    file.metadata().ok()?.modified().ok()?.elapsed().ok()
}
