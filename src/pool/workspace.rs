//! The folder in which a scope's stdio sessions run.

use std::{fs, io};

use super::Scope;
use crate::backend::Workspace;
use crate::config::WorkspaceLayout;
use crate::platform::files;

/// The paths of a scope's workspace, which need not exist yet.
pub fn locate(layout: &WorkspaceLayout, scope: &Scope) -> Workspace {
    let folder = layout.folder(scope.tenant(), scope.user(), scope.thread());
    Workspace {
        temp: folder.join(".mcp/tmp"),
        folder,
    }
}

/// Creates the workspace's folder and the temporary folder inside it.
pub async fn create(workspace: &Workspace) -> io::Result<()> {
    let Workspace { folder, temp } = workspace.clone();
    let create = move || -> io::Result<()> {
        // The agent may write here, and a link of its making would lead the proxy anywhere.
        let mut own_folders = temp.ancestors().take_while(|path| *path != folder);
        if own_folders.any(|path| path.is_symlink()) {
            return Err(io::Error::other(
                "`.mcp/tmp` in it is behind a symbolic link",
            ));
        }
        fs::create_dir_all(temp.parent().unwrap_or(&folder))?;
        files::create_private_folder(&temp)
    };
    tokio::task::spawn_blocking(create).await?
}
