//! The files that a config was made from, and whether they have changed since.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const MAX_FILE_BYTES: u64 = 8 << 20;

/// A record of everything that was read while a config was loaded.
#[derive(Clone, Default)]
pub struct Sources {
    /// Each file with the SHA-256 of its content, or `None` if the file couldn't be read.
    files: Vec<(PathBuf, Option<[u8; 32]>)>,
    /// The content of each pipe. A pipe gives its content once, and a second read would block.
    pipes: Vec<(PathBuf, Vec<u8>)>,
    /// How many times a file couldn't be read, or had content of no use.
    unusable: usize,
    /// The files and folders that hold secrets.
    pub secret_paths: Vec<PathBuf>,
    /// Set in the background proxy. A server's pipe may never be answered, so only the windows that
    /// are served that server wait for it.
    pub(in crate::config) is_for_windows: bool,
}

impl Sources {
    pub fn for_windows() -> Self {
        Self {
            is_for_windows: true,
            ..Self::default()
        }
    }

    /// The starting state for the next load, which reads files again but reuses pipes' content.
    pub fn for_reload(&self) -> Self {
        Self {
            pipes: self.pipes.clone(),
            is_for_windows: self.is_for_windows,
            ..Self::default()
        }
    }

    /// Adds what another load has read.
    pub fn absorb(&mut self, other: Self) {
        for file in other.files {
            if !self.files.contains(&file) {
                self.files.push(file);
            }
        }
        self.secret_paths.extend(other.secret_paths);
        self.secret_paths.sort();
        self.secret_paths.dedup();
    }

    /// Reads a file or pipe, and records it even if the read fails.
    pub(in crate::config) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        if let Some((_, content)) = self.pipes.iter().find(|(pipe, _)| pipe == path) {
            return Ok(content.clone());
        }
        let content = read_bounded(path);
        self.unusable += usize::from(content.is_err());
        match &content {
            Ok(content) if !path.is_file() => self.pipes.push((path.into(), content.clone())),
            _ => self.files.push((path.into(), digest(&content))),
        }
        content
    }

    pub(in crate::config) fn note_unusable(&mut self) {
        self.unusable += 1;
    }

    pub(in crate::config) fn unusable(&self) -> usize {
        self.unusable
    }

    /// Reads each file again, and returns whether any differs from what was loaded. Contents are
    /// compared, so that a swapped link or a rotated secret is noticed whatever its times say.
    pub fn have_changed(&self) -> bool {
        // A pipe that has taken a file's place would block.
        let now = |path: &Path| path.is_file().then(|| digest(&read_bounded(path)))?;
        self.files.iter().any(|(path, seen)| now(path) != *seen)
    }
}

fn digest(content: &io::Result<Vec<u8>>) -> Option<[u8; 32]> {
    let bytes = content.as_ref().ok()?;
    Some(Sha256::digest(bytes).into())
}

pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    if length as u64 > MAX_FILE_BYTES {
        let max_mib = MAX_FILE_BYTES >> 20;
        return Err(io::Error::other(format!(
            "the file is larger than {max_mib} MiB"
        )));
    }
    Ok(bytes)
}
