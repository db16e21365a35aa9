//! Some files have the workspace's real path in them, as a Python environment's scripts do. A result
//! that may quote one is left as it is, or the file would be written back with another path.

use std::io::Read;
use std::path::PathBuf;

use super::prefix::{self, Prefix};
use crate::platform::files;

/// For all of a call's files together.
const MAX_BYTES_READ: u64 = 32 << 20;

/// Whether the text of one of these files would be changed by `prefixes`.
pub fn any_mentions(paths: Vec<PathBuf>, prefixes: &[Prefix]) -> bool {
    let mut bytes_left = MAX_BYTES_READ;
    let mut files = paths.iter().filter_map(|path| files::open_regular(path));
    files.any(|file| {
        let mut content = Vec::new();
        let _ = file.take(bytes_left).read_to_end(&mut content);
        bytes_left -= content.len() as u64;
        prefix::replace_in_text(prefixes, &String::from_utf8_lossy(&content)).is_some()
    })
}
