//! The sandbox of a stdio server: its private folders, and what it is granted.

mod grants;
mod program;
mod scratch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use arc_swap::ArcSwap;
use hashlink::LruCache;
use parking_lot::Mutex;

pub use self::grants::Protected;
use self::grants::{GrantError, Grants};
use self::scratch::{Scratch, ScratchFolder};
use crate::caller::{Owner, Users};
use crate::config::Sandbox;
use crate::platform::confinement::{self, Confinement};
use crate::platform::process::LaunchSpec;

/// How many users' caches are kept for one server, beside those that are in use.
const MAX_CACHES: usize = 64;

/// The folders in the cache, by the variables that lead to them.
const CACHE_VARIABLES: [(&str, &str); 4] = [
    ("XDG_CACHE_HOME", "xdg"),
    ("npm_config_cache", "npm"),
    ("UV_CACHE_DIR", "uv"),
    ("UV_PYTHON_INSTALL_DIR", "python"),
];

/// What all sandboxes share.
#[derive(Default)]
pub struct Sandboxes {
    pub protected: ArcSwap<Protected>,
    scratch: Scratch,
}

/// One server's package caches. A process can change what the next one runs from its cache, so
/// each user has her own.
pub struct Caches(Mutex<LruCache<Owner, Arc<ScratchFolder>>>);

/// The folders of one sandboxed process. They are removed when nothing uses them any more.
pub struct PrivateFolders {
    own: ScratchFolder,
    cache: Arc<ScratchFolder>,
}

/// What a process is to be confined for.
pub struct Occupant<'a> {
    pub sandbox: &'a Sandbox,
    pub folders: &'a PrivateFolders,
    pub workspace: Option<&'a Path>,
    /// The arguments that the operator has written, with nothing of a caller's in them.
    pub fixed_args: Vec<&'a str>,
}

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("can't make its sandbox's folders: {0}")]
    Folders(#[from] io::Error),
    #[error("sandbox: {0}")]
    Grant(#[from] GrantError),
}

impl Default for Caches {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CACHES)))
    }
}

impl Caches {
    pub fn forget(&self, users: &Users) {
        self.0.lock().retain(|owner, _| !users.include(owner));
    }
}

/// These functions block on the file system.
impl Sandboxes {
    /// A process that is nobody's yet gets a cache to itself.
    pub fn private_folders(
        &self,
        caches: &Caches,
        owner: Option<&Owner>,
    ) -> Result<PrivateFolders, SandboxError> {
        let mut caches = caches.0.lock();
        let cache = match owner.and_then(|owner| caches.get(owner)) {
            Some(cache) => cache.clone(),
            None => Arc::new(self.scratch.create()?),
        };
        if let Some(owner) = owner {
            caches.insert(owner.clone(), cache.clone());
        }
        let folders = PrivateFolders {
            own: self.scratch.create()?,
            cache,
        };
        for (_, folder) in folders.variables() {
            std::fs::create_dir_all(folder)?;
        }
        std::fs::create_dir(folders.temp())?;
        Ok(folders)
    }

    /// Decides what the process of `spec` may reach.
    pub fn confine(
        &self,
        spec: &LaunchSpec,
        occupant: &Occupant,
    ) -> Result<Confinement, SandboxError> {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            let unenforced = confinement::unenforced().join(", and ");
            if !unenforced.is_empty() {
                tracing::warn!("on this kernel, a sandboxed server can still {unenforced}");
            }
        });

        let Occupant {
            sandbox, folders, ..
        } = occupant;
        let mut grants = Grants::new(&self.protected.load(), &self.scratch.root()?);
        grants
            .write
            .extend([folders.own.path().into(), folders.cache.path().into()]);
        if let Some(workspace) = occupant.workspace {
            grants.allow_workspace(workspace)?;
        }
        if let Some(cwd) = &spec.cwd {
            grants.allow_working_folder(cwd)?;
        }
        grants.allow_configured(sandbox)?;
        grants.allow_system();
        for path in program::paths(spec, &occupant.fixed_args) {
            grants.allow_reading(&path, program::installation);
        }
        Ok(Confinement {
            read: grants.read,
            write: grants.write,
            ports: sandbox.ports.clone(),
            max_memory_bytes: sandbox.max_memory_bytes,
        })
    }

    /// Removes every private folder. Call it when all processes have ended.
    pub fn clean_up(&self) {
        self.scratch.remove();
    }
}

impl PrivateFolders {
    pub fn home(&self) -> PathBuf {
        self.own.path().join("home")
    }

    pub fn temp(&self) -> PathBuf {
        self.own.path().join("tmp")
    }

    /// The variables that lead a program to its home and its caches.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let caches = CACHE_VARIABLES.map(|(name, folder)| (name, self.cache.path().join(folder)));
        caches.into_iter().chain([("HOME", self.home())])
    }
}
