//! Finds the files that a call has made or changed, since a server may call one just "shot.png".

use std::collections::VecDeque;
use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::platform::files;
use crate::wire::Json;

const MAX_ENTRIES_WALKED: usize = 20_000;
const MAX_FILES_NAMED: usize = 20;
/// A notice is not paged, so it must stay short.
const MAX_PATH_BYTES: usize = 512;
/// These hold what programs keep for themselves.
const SKIPPED_FOLDERS: [&str; 5] = [".git", ".mcp", ".venv", "__pycache__", "node_modules"];

/// Paths relative to the workspace.
pub struct ChangedFiles(Vec<PathBuf>);

impl ChangedFiles {
    /// Walks the workspace level by level, so that one large folder can't hide the files above it.
    pub fn find(workspace: &Path, since: SystemTime) -> Self {
        let mut changed = Vec::new();
        let mut folders = VecDeque::from([PathBuf::new()]);
        let mut entries_left = MAX_ENTRIES_WALKED;
        while entries_left > 0
            && let Some(folder) = folders.pop_front()
        {
            let entries = fs::read_dir(workspace.join(&folder)).into_iter().flatten();
            for entry in entries.flatten().take(entries_left) {
                entries_left -= 1;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() && !is_skipped(&entry) => {
                        folders.push_back(folder.join(entry.file_name()));
                    }
                    Ok(kind) if kind.is_file() && has_changed(&entry, since) => {
                        changed.push(folder.join(entry.file_name()));
                    }
                    _ => {}
                }
            }
        }
        changed.sort_by_cached_key(|path| (path.components().count(), path.clone()));
        Self(changed)
    }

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

fn has_changed(file: &DirEntry, since: SystemTime) -> bool {
    let metadata = file.metadata();
    metadata.is_ok_and(|metadata| files::changed_at(&metadata) >= Some(since))
}
