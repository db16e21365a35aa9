//! Folders that last no longer than the proxy, all inside one of its own in the temporary folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;

use crate::platform::files::{self, LockFile};
use crate::platform::random;

const PREFIX: &str = "mcp-sidecar-sandboxes-";
/// The file whose lock shows that a root's proxy is alive.
const LOCK_NAME: &str = "lock";

/// The root is made on first use.
#[derive(Default)]
pub struct Scratch(Mutex<Option<(PathBuf, LockFile)>>);

/// It is removed in the background when it is dropped.
pub struct ScratchFolder(PathBuf);

impl Scratch {
    pub fn root(&self) -> io::Result<PathBuf> {
        let mut current = self.0.lock();
        // A cleaner of the temporary folder may have removed it.
        if let Some((root, _)) = current.as_ref().filter(|(root, _)| is_own_folder(root)) {
            return Ok(root.clone());
        }
        let temp = std::env::temp_dir().canonicalize()?;
        let shared_temp = temp.clone();
        tokio::task::spawn_blocking(move || remove_abandoned_roots(&shared_temp));
        // It gets its name only once it is locked, so that no other proxy takes it for abandoned.
        let name = format!("{PREFIX}{}", random_name());
        let (staged, root) = (temp.join(format!(".{name}")), temp.join(name));
        files::create_private_folder(&staged)?;
        let lock =
            LockFile::try_acquire(&staged.join(LOCK_NAME))?.ok_or(io::ErrorKind::ResourceBusy)?;
        fs::rename(staged, &root)?;
        *current = Some((root.clone(), lock));
        Ok(root)
    }

    pub fn create(&self) -> io::Result<ScratchFolder> {
        let path = self.root()?.join(random_name());
        fs::create_dir(&path)?;
        Ok(ScratchFolder(path))
    }

    pub fn remove(&self) {
        if let Some((root, _lock)) = self.0.lock().take() {
            let _ = files::remove_tree(&root);
        }
    }
}

/// A proxy that was killed has left its root behind.
fn remove_abandoned_roots(temp: &Path) {
    for entry in fs::read_dir(temp).into_iter().flatten().flatten() {
        let root = entry.path();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_own_folder(&root)
            && let Ok(Some(_lock)) = LockFile::try_acquire(&root.join(LOCK_NAME))
        {
            let _ = files::remove_tree(&root);
        }
    }
}

fn is_own_folder(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir() && files::is_own(&metadata))
}

fn random_name() -> String {
    hex::encode(random::<8>())
}

impl ScratchFolder {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || files::remove_tree(&path));
        }
    }
}
