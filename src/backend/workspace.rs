//! The folder in which a scope's stdio sessions run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::caller::Users;
use crate::config::WorkspaceLayout;
use crate::platform::files;

/// A scope's folder, and those in it that a stdio server's process uses. They need not exist yet.
#[derive(Clone, Debug)]
pub struct Workspace {
    pub folder: PathBuf,
    pub cwd: PathBuf,
    pub temp: PathBuf,
    root: PathBuf,
}

impl Workspace {
    pub fn new(layout: &WorkspaceLayout, folder: PathBuf) -> Self {
        Self {
            cwd: folder.components().chain(layout.cwd.components()).collect(),
            temp: folder.join(".mcp/tmp"),
            root: layout.root.clone(),
            folder,
        }
    }

    /// Creates the workspace and the folders in it, as far as they are missing.
    pub(super) async fn create(&self) -> io::Result<()> {
        let own = self.clone();
        let create = move || {
            create_as_spelled(&own.root, &own.folder)?;
            refuse_links(&own.folder, &own.cwd)?;
            refuse_links(&own.folder, &own.temp)?;
            fs::create_dir_all(&own.cwd)?;
            fs::create_dir_all(own.temp.parent().unwrap_or(&own.folder))?;
            files::create_private_folder(&own.temp)
        };
        tokio::task::spawn_blocking(create).await?
    }
}

/// Removes all the workspaces of these users.
pub async fn remove_workspaces(layout: WorkspaceLayout, users: Users) -> io::Result<()> {
    let remove = move || {
        let (start, names) = layout.way_to(&users);
        let mut found = Vec::from_iter(existing(start)?);
        for name in names {
            let mut below = Vec::new();
            for folder in found {
                match &name {
                    Some(name) => below.extend(existing(folder.join(name))?),
                    None => below.extend(threads_folders(&folder)?),
                }
            }
            found = below;
        }
        found.iter().try_for_each(|it| files::remove_tree(it))
    };
    tokio::task::spawn_blocking(remove).await?
}

/// On a volume that ignores letter case, the folder that a name leads to may be somebody else's.
fn existing(folder: PathBuf) -> io::Result<Option<PathBuf>> {
    let is_there = folder.try_exists()? && files::is_spelled_as_on_disk(&folder)?;
    Ok(is_there.then_some(folder))
}

fn threads_folders(parent: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() && !WorkspaceLayout::is_a_tenants(&entry.file_name()) {
            folders.push(entry.path());
        }
    }
    Ok(folders)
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
