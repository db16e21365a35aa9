//! The folder in which a scope's stdio sessions run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Scope;
use crate::backend::Workspace;
use crate::config::WorkspaceLayout;
use crate::platform::files;

/// The paths of a scope's workspace, which need not exist yet.
pub fn locate(layout: &WorkspaceLayout, scope: &Scope) -> Workspace {
    let folder = layout.folder(scope.tenant(), scope.user(), scope.thread());
    Workspace {
        cwd: folder.components().chain(layout.cwd.components()).collect(),
        temp: folder.join(".mcp/tmp"),
        folder,
    }
}

/// Creates a scope's workspace and the folders in it, as far as they are missing.
pub async fn create(layout: &WorkspaceLayout, scope: &Scope) -> io::Result<Workspace> {
    let root = layout.root.clone();
    let workspace = locate(layout, scope);
    let create = move || {
        let Workspace { folder, cwd, temp } = &workspace;
        create_as_spelled(&root, folder)?;
        refuse_links(folder, cwd)?;
        refuse_links(folder, temp)?;
        fs::create_dir_all(cwd)?;
        fs::create_dir_all(temp.parent().unwrap_or(folder))?;
        files::create_private_folder(temp)?;
        Ok(workspace)
    };
    tokio::task::spawn_blocking(create).await?
}

/// On a volume that ignores letter case, `Ann` would otherwise get the folder of `ann`.
fn create_as_spelled(root: &Path, folder: &Path) -> io::Result<()> {
    let mut path = PathBuf::from(root);
    for name in folder.strip_prefix(root).map_err(io::Error::other)? {
        path.push(name);
        fs::create_dir_all(&path)?;
        if !files::is_spelled_as_on_disk(&path)? {
            return Err(io::Error::other(format!(
                "its volume ignores letter case, and has a folder that differs from {name:?} only in that"
            )));
        }
    }
    Ok(())
}

/// The agent may write in its workspace, and a link of its making would lead the proxy anywhere.
fn refuse_links(workspace: &Path, inner: &Path) -> io::Result<()> {
    let mut own_folders = inner.ancestors().take_while(|path| *path != workspace);
    match own_folders.find(|path| path.is_symlink()) {
        Some(link) => Err(io::Error::other(format!(
            "{:?} in it is a symbolic link",
            link.strip_prefix(workspace).unwrap_or(link)
        ))),
        None => Ok(()),
    }
}
