//! Unix sockets, and the folder that keeps them to one user.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::files;

/// A connection for a client, which needs no runtime.
pub type BlockingStream = std::os::unix::net::UnixStream;
pub type Listener = tokio::net::UnixListener;
pub type Stream = tokio::net::UnixStream;

/// This user's folder for sockets. Clients pass on different variables, so it depends on none of
/// the usual ones. It is also short, as a socket's path must be.
pub fn default_folder() -> PathBuf {
    format!(
        "/tmp/{}-{}",
        env!("CARGO_PKG_NAME"),
        rustix::process::geteuid().as_raw()
    )
    .into()
}

/// Makes the folder if need be. Another user may have made it first, to listen in.
pub fn claim_folder(path: &Path) -> io::Result<()> {
    files::create_private_folder(path)?;
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() && files::is_own(&metadata) && metadata.permissions().mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other(
        "it must be a folder of your own with the mode 0700; or name another in MCP_SIDECAR_RUNTIME_DIR",
    ))
}
