//! The folder in which a scope's stdio sessions run.

use std::path::Path;
use std::{fs, io};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::Scope;
use crate::backend::Workspace;
use crate::platform::files;

/// The paths of a scope's workspace, which need not exist yet.
pub fn locate(root: &Path, scope: &Scope) -> Workspace {
    let folder = root
        .join(folder_name(scope.user()))
        .join(folder_name(scope.thread()));
    Workspace {
        temp: folder.join(".mcp/tmp"),
        folder,
    }
}

/// Creates the workspace's folder and the temporary folder inside it.
pub async fn create(workspace: &Workspace) -> io::Result<()> {
    let temp = workspace.temp.clone();
    let create = move || -> io::Result<()> {
        fs::create_dir_all(&temp)?;
        files::make_private(&temp)
    };
    tokio::task::spawn_blocking(create).await?
}

/// Encodes a user's or thread's name as a folder name. The encoding is part of the stored format: a
/// change would cut users off from their folders.
fn folder_name(name: &str) -> String {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    const MAX_LENGTH: usize = 255;
    const KEPT_LENGTH: usize = 64;
    let encoded = utf8_percent_encode(name, ENCODED).to_string();
    if encoded.len() <= MAX_LENGTH {
        return encoded;
    }
    // No encoded name contains `~`, so a shortened name can't collide with one.
    let hash = hex::encode(Sha256::digest(name));
    format!("{}~{hash}", &encoded[..KEPT_LENGTH])
}

#[cfg(test)]
mod tests {
    use super::folder_name;

    #[test]
    fn names_neither_escape_nor_collide() {
        let names = ["a_b-1", "..", "a/b", "a%2Fb", "é"].map(folder_name);
        assert_eq!(names, ["a_b-1", "%2E%2E", "a%2Fb", "a%252Fb", "%C3%A9"]);
        let long = [folder_name(&"é".repeat(50)), folder_name(&"é".repeat(51))];
        assert!(long[0] != long[1] && long[0].len() == 129);
    }
}
