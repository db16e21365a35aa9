//! Installs the package that an `npx` or `uvx` command would fetch, so that its program can be run
//! directly.
//!
//! A *recipe* is what such a command asks for. Each install of it makes a [`Tree`], whose code
//! never changes afterwards. A recipe's trees are in one folder, whose *record* says which is
//! current and which is the *candidate* to follow it. The folder is the only truth, so proxies and
//! commands can share it.
//!
//! A candidate becomes current by passing its *trial*: the handshake and the listing of the next
//! session, which falls back to the current tree if they fail.

mod installer;
mod npm;
mod own_files;
mod package;
mod package_dir;
mod recipe;
mod record;
mod tree;
mod uv;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::package::is_dir_name;
pub use self::package::{Check, InstallStatus, Package, PackageInputs, Plan, Trial};
pub use self::package_dir::InterimRun;
use self::package_dir::PackageDir;
pub use self::tree::Tree;
use crate::services::Services;

const MAX_INSTALLING: usize = 4;
/// A proxy that starts after a long pause must have asked for its packages before any expires.
const FIRST_SWEEP_DELAY: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// What the packages of one proxy share.
pub struct Installs {
    /// `None` if there is nowhere to install, so that every command runs as it is.
    folder: Option<PathBuf>,
    services: Arc<Services>,
    /// By the path of their record.
    dirs: Mutex<HashMap<PathBuf, Weak<PackageDir>>>,
    installing: Semaphore,
    /// Checks that nobody waits for run one at a time.
    in_background: Semaphore,
    next_sweep: Mutex<Instant>,
}

impl Installs {
    pub fn new(folder: Option<PathBuf>, services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self {
            folder,
            services,
            dirs: Mutex::default(),
            installing: Semaphore::new(MAX_INSTALLING),
            in_background: Semaphore::new(1),
            next_sweep: Mutex::new(Instant::now() + FIRST_SWEEP_DELAY),
        })
    }

    fn dir(&self, name: &str, is_locked: bool) -> Option<Arc<PackageDir>> {
        let new = PackageDir::new(self.folder.as_ref()?.join(name), is_locked);
        let mut dirs = self.dirs.lock();
        dirs.retain(|_, dir| dir.strong_count() > 0);
        let known = dirs.entry(new.record_path()).or_default();
        let dir = known.upgrade().unwrap_or_else(|| Arc::new(new));
        *known = Arc::downgrade(&dir);
        Some(dir)
    }

    pub fn sweep_if_due(self: &Arc<Self>) {
        let mut next_sweep = self.next_sweep.lock();
        if *next_sweep <= Instant::now() {
            *next_sweep = Instant::now() + SWEEP_INTERVAL;
            let installs = self.clone();
            tokio::task::spawn_blocking(move || installs.sweep());
        }
    }

    /// Removes the trees that nothing names or runs. This blocks.
    pub fn sweep(&self) {
        let dirs = self.folder.iter().flat_map(std::fs::read_dir).flatten();
        // The folder may have been chosen badly, and hold other things too.
        for entry in dirs.flatten().filter(|it| is_dir_name(&it.file_name())) {
            let dir = PackageDir::new(entry.path(), false);
            // A server that runs for weeks in one session doesn't look at its record.
            let is_wanted = self.dirs.lock().contains_key(&dir.record_path());
            let _ = dir.sweep(is_wanted);
        }
    }
}

/// Runs work that waits for the file system.
async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
