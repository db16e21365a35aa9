//! Where the background proxy of one user and config keeps its socket and its log.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::platform::{files, local_socket};

/// When the log has grown past this, it takes the place of the one before.
const MAX_LOG_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Place {
    pub folder: PathBuf,
}

/// Holds the places of all of this user's background proxies.
pub fn runtime_folder() -> PathBuf {
    let given = std::env::var_os("MCP_SIDECAR_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    given.map_or_else(local_socket::default_folder, PathBuf::from)
}

impl Place {
    /// `config` is the one name that all paths of the config file have.
    pub fn of(config: &str) -> io::Result<Self> {
        let folder = runtime_folder().join(hex::encode(&Sha256::digest(config)[..8]));
        let place = Self { folder };
        place.create().map(|()| place)
    }

    pub fn create(&self) -> io::Result<()> {
        let root = self.folder.parent().unwrap_or(&self.folder);
        let made = local_socket::claim_folder(root)
            .and_then(|()| files::create_private_folder(&self.folder));
        made.map_err(|error| io::Error::other(format!("{}: {error}", root.display())))
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join("socket")
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    /// An older kernel lets a sandboxed server connect to any socket, but not read this file.
    pub fn token_file(&self) -> PathBuf {
        self.folder.join("token")
    }

    /// Waits until nobody else is starting a proxy. The turn lasts until the file is closed.
    pub fn wait_for_turn_to_start(&self) -> io::Result<File> {
        let file = files::open_private(&self.folder.join("starting"))?;
        file.lock()?;
        Ok(file)
    }

    /// Makes this process the place's proxy, until the file is closed. `None` if it has another.
    pub fn occupy(&self) -> io::Result<Option<File>> {
        let file = files::open_private(&self.folder.join("running"))?;
        Ok(file.try_lock().is_ok().then_some(file))
    }

    /// The log is copied and emptied, because it stays open as the proxy's stderr.
    pub fn rotate_log(&self) -> io::Result<()> {
        let log = self.log();
        if log.metadata()?.len() > MAX_LOG_BYTES {
            fs::copy(&log, log.with_extension("old"))?;
            empty(&log)?;
        }
        Ok(())
    }
}

fn empty(file: &Path) -> io::Result<()> {
    files::open_private(file)?.set_len(0)
}
