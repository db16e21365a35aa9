//! Unix sockets, and the folder that keeps them to one user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use tokio::io::Interest;

use super::files;

/// Room for the most descriptors that are passed at once.
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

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

/// What is said on these sockets is a line of JSON.
pub fn encode_line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Two connected sockets: one for this process, and one to pass to a client.
pub fn pair() -> io::Result<(Stream, BlockingStream)> {
    let (own, other) = BlockingStream::pair()?;
    own.set_nonblocking(true)?;
    Ok((Stream::from_std(own)?, other))
}

/// `None` if the process at the other end is outside this one's PID namespace.
pub fn peer_pid(stream: &Stream) -> Option<u32> {
    let pid = stream.peer_cred().ok()?.pid()?;
    pid.try_into().ok().filter(|&pid| pid != 0)
}

/// Descriptors need a byte to travel with. It is a space, which a line of JSON may begin with.
pub async fn send_descriptors(stream: &Stream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        let byte = [IoSlice::new(b" ")];
        Ok(sendmsg(stream, &byte, &mut ancillary, SendFlags::empty())?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(drop)
}

/// Reads one byte, and the descriptors that have come with it.
pub fn receive_descriptors(stream: &BlockingStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut byte = [0];
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut buffers = [IoSliceMut::new(&mut byte)];
    if retry_on_intr(|| recvmsg(stream, &mut buffers, &mut ancillary, flags))?.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            descriptors.extend(passed);
        }
    }
    // macOS has no flag for this.
    for descriptor in &descriptors {
        fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
    }
    Ok((byte[0], descriptors))
}
