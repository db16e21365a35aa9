//! Which copy of this program the clients are to start.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::{ImportError, at};
use crate::platform::files::real_path;

/// The folders from which `uvx` and `pipx run` start a program, and which they may empty.
const CACHE_NAMES: [&str; 3] = [".cache", "Caches", "archive-v0"];
const CACHE_VARIABLES: [&str; 2] = ["XDG_CACHE_HOME", "UV_CACHE_DIR"];

pub struct Program {
    running: PathBuf,
    /// The path by which it was started, or that of a copy if it runs from a cache.
    pub lasting: PathBuf,
}

impl Program {
    pub fn new(running: PathBuf) -> Self {
        let lasting = data_folder().filter(|_| is_in_cache(&real_path(&running)));
        let name = env!("CARGO_PKG_NAME");
        Self {
            lasting: lasting.map_or(running.clone(), |folder| {
                folder.join(name).join("bin").join(name)
            }),
            running,
        }
    }

    pub fn needs_installing(&self) -> bool {
        self.lasting != self.running
    }

    /// The copy takes its place in one step, since a client may be starting the old one just then.
    pub fn install(&self) -> Result<(), ImportError> {
        let copy = || -> io::Result<()> {
            let staged = self.lasting.with_extension("new");
            fs::create_dir_all(self.lasting.parent().unwrap_or(&self.lasting))?;
            fs::copy(&self.running, &staged)?;
            fs::rename(staged, &self.lasting)
        };
        copy().map_err(at(&self.lasting))
    }
}

fn is_in_cache(program: &Path) -> bool {
    let mut named = CACHE_VARIABLES
        .iter()
        .filter_map(|name| Path::new(&std::env::var_os(name)?).canonicalize().ok());
    named.any(|cache| program.starts_with(cache))
        || program
            .iter()
            .any(|part| CACHE_NAMES.iter().any(|name| part == *name))
}

fn data_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_DATA_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(".local/share")))
}
