//! Tells when a local server's program or script has been edited or replaced, or its package updated.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::digest;
use crate::backend::Command;

/// Only these mark an argument as a script. Any other file may be data, which changes all the time.
const SCRIPT_EXTENSIONS: [&str; 14] = [
    "py", "pyz", "js", "mjs", "cjs", "ts", "mts", "sh", "rb", "php", "pl", "go", "jar", "dll",
];

/// A digest of those files' real paths, sizes and times, and of the installed versions.
pub type ProgramStamp = u128;

pub async fn of(command: &Arc<Command>) -> ProgramStamp {
    let tree = match &command.package {
        Some(package) => package.current(command.cwd.as_deref()).await,
        None => None,
    };
    let command = command.clone();
    let reading = tokio::task::spawn_blocking(move || {
        let files = code_files(&command);
        let descriptions: Vec<_> = files.iter().filter_map(|path| describe(path)).collect();
        let versions = tree.as_ref().map(|tree| tree.digest().as_bytes());
        digest(descriptions.iter().map(String::as_bytes).chain(versions))
    });
    reading.await.unwrap_or_default()
}

fn code_files(command: &Command) -> Vec<PathBuf> {
    let cwd = command.cwd.clone().unwrap_or_default();
    let program = command.spec(None).find_program();
    let mut files: Vec<_> = program.iter().map(|path| cwd.join(path)).collect();
    let mut folders = vec![cwd.clone()];
    for arg in &command.args {
        let extension = Path::new(arg).extension().unwrap_or_default();
        if SCRIPT_EXTENSIONS.iter().any(|known| extension == *known) {
            files.extend(folders.iter().map(|folder| folder.join(arg)));
        } else if cwd.join(arg).is_dir() {
            // As in `uv --directory FOLDER run server.py`.
            folders.push(cwd.join(arg));
        }
    }
    files
}

fn describe(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let metadata = path.metadata().ok().filter(|it| it.is_file())?;
    let (size, modified) = (metadata.len(), metadata.modified().ok()?);
    let modified = modified.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(format!("{} {size} {}", path.display(), modified.as_nanos()))
}
