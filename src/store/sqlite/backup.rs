//! The copy of the file that is kept before a migration, which can't be reversed.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::migrations::MIGRATIONS;
use crate::store::error::Cause;

fn path_of(file: &Path, format: u32) -> PathBuf {
    file.with_added_extension(format!("format-{format}"))
}

/// Copies what is committed in `file`, whose format is `format`, and returns the copy's path.
pub fn create(file: &Path, format: u32) -> Result<PathBuf, Cause> {
    let staged = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    // Closing the file after a plain copy would release this process's locks on it.
    let staged_path = staged.path().as_os_str().as_encoded_bytes();
    Connection::open(file)?.execute("VACUUM INTO CAST(? AS TEXT)", [staged_path])?;
    staged.as_file().sync_all()?;
    let path = path_of(file, format);
    staged.persist(&path).map_err(|error| error.error)?;
    Ok(path)
}

/// For when a state is given a key, since the copies of older formats have its secrets without it.
pub fn remove_all(file: &Path) {
    for path in (1..MIGRATIONS.len() as u32).map(|format| path_of(file, format)) {
        if fs::remove_file(&path).is_ok() {
            tracing::warn!("removed {path:?}, which had the secrets that are now under a new key");
        }
    }
}
