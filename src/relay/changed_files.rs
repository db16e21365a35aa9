//! Finds the files that a call has made or changed, since a server may call one just "shot.png".

use std::collections::VecDeque;
use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::platform::files;
use crate::wire::Json;

const MAX_ENTRIES_WALKED: usize = 20_000;
const MAX_FILES_NAMED: usize = 20;
/// A notice is not paged, so it must stay short.
const MAX_PATH_BYTES: usize = 512;
/// These hold what programs keep for themselves.
const SKIPPED_FOLDERS: [&str; 5] = [".git", ".mcp", ".venv", "__pycache__", "node_modules"];
const MAX_RECENT_CHANGES: usize = 1024;

/// One change to a file: its inode, and the time that the change has given it.
type Change = (u64, SystemTime);

/// The changes that have been found within the current tick of the file clock. By their times
/// alone, they would also count for a call that begins in this tick.
#[derive(Default)]
pub struct RecentChanges(Mutex<Vec<Change>>);

/// What tells a call's changes from earlier ones.
#[derive(Clone)]
pub struct Baseline {
    tick: SystemTime,
    earlier: Vec<Change>,
}

/// Paths relative to the workspace.
pub struct ChangedFiles(Vec<PathBuf>);

impl RecentChanges {
    /// Take it just before a call is sent.
    pub fn baseline(&self) -> Baseline {
        let tick = files::now();
        let mut recent = self.0.lock();
        recent.retain(|(_, time)| *time >= tick);
        let earlier = recent.clone();
        Baseline { tick, earlier }
    }

    /// Walks the workspace level by level, so that one large folder can't hide the files above it.
    pub fn find(&self, workspace: &Path, baseline: &Baseline) -> ChangedFiles {
        let mut changed = Vec::new();
        let mut folders = VecDeque::from([PathBuf::new()]);
        let mut entries_left = MAX_ENTRIES_WALKED;
        while entries_left > 0
            && let Some(folder) = folders.pop_front()
        {
            let entries = fs::read_dir(workspace.join(&folder)).into_iter().flatten();
            for entry in entries.flatten().take(entries_left) {
                entries_left -= 1;
                let Ok(kind) = entry.file_type() else {
                    continue;
                };
                if kind.is_dir() && !is_skipped(&entry) {
                    folders.push_back(folder.join(entry.file_name()));
                } else if kind.is_file()
                    && let Some(change) = baseline.change_of(&entry)
                {
                    self.remember(change);
                    changed.push(folder.join(entry.file_name()));
                }
            }
        }
        changed.sort_by_cached_key(|path| (path.components().count(), path.clone()));
        ChangedFiles(changed)
    }

    fn remember(&self, change: Change) {
        let mut recent = self.0.lock();
        if recent.len() == MAX_RECENT_CHANGES {
            recent.clear();
        }
        recent.push(change);
    }
}

impl Baseline {
    fn change_of(&self, file: &DirEntry) -> Option<Change> {
        let metadata = file.metadata().ok()?;
        let change = (files::inode(&metadata), files::changed_at(&metadata)?);
        (change.1 >= self.tick && !self.earlier.contains(&change)).then_some(change)
    }
}

impl ChangedFiles {
    /// The text of the notice, or `None` if no file has changed. Each path is quoted, so that a
    /// file's name can't pass for the proxy's own words.
    pub fn describe(&self, mount_as: &str) -> Option<String> {
        let paths = self.0.iter().filter_map(|path| path.to_str());
        let mut named: Vec<String> = paths
            .filter(|path| path.len() <= MAX_PATH_BYTES)
            .take(MAX_FILES_NAMED)
            .map(|path| Json::of(&format!("{mount_as}/{path}")).text().into())
            .collect();
        if named.len() < self.0.len() {
            named.push(format!("and {} more", self.0.len() - named.len()));
        }
        (!named.is_empty()).then(|| {
            format!(
                "Files made or changed during this call: {}.",
                named.join(", ")
            )
        })
    }
}

fn is_skipped(folder: &DirEntry) -> bool {
    let name = folder.file_name();
    SKIPPED_FOLDERS.iter().any(|skipped| name == *skipped)
}
