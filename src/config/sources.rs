//! The files that a config was made from, and whether they have changed since.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

const MAX_FILE_BYTES: u64 = 8 << 20;

#[derive(Clone, Default)]
pub struct Sources {
    /// Each with the SHA-256 of what was read, if it could be.
    files: Vec<(PathBuf, Option<[u8; 32]>)>,
    /// A pipe gives its content once, and reading it again would block.
    pipes: Vec<(PathBuf, Vec<u8>)>,
}

impl Sources {
    /// Where the next load starts from.
    pub fn for_reload(&self) -> Self {
        Self {
            files: Vec::new(),
            pipes: self.pipes.clone(),
        }
    }

    pub(super) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        if let Some((_, content)) = self.pipes.iter().find(|(pipe, _)| pipe == path) {
            return Ok(content.clone());
        }
        let content = read_bounded(path);
        match &content {
            Ok(content) if !path.is_file() => self.pipes.push((path.into(), content.clone())),
            _ => self.files.push((path.into(), digest(&content))),
        }
        content
    }

    pub(super) fn unreadable(&self) -> usize {
        self.files
            .iter()
            .filter(|(_, digest)| digest.is_none())
            .count()
    }

    pub fn have_changed(&self) -> bool {
        self.files
            .iter()
            .any(|(path, seen)| digest(&read_bounded(path)) != *seen)
    }
}

fn digest(content: &io::Result<Vec<u8>>) -> Option<[u8; 32]> {
    content
        .as_ref()
        .ok()
        .map(|bytes| Sha256::digest(bytes).into())
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)? as u64
    {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other(format!(
            "the file is larger than {} MiB",
            MAX_FILE_BYTES >> 20
        ))),
    }
}
