//! The proxy's own stdin and stdout.
//!
//! Pipes and sockets are polled directly. tokio's own `stdin` and `stdout` go through another
//! thread, which costs two thread switches for each message.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, OFlags};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

pub fn stdin() -> Box<dyn AsyncRead + Send + Unpin> {
    let stdin = io::stdin();
    let descriptor = stdin.as_fd().try_clone_to_owned();
    if let Ok(pipe) = descriptor.and_then(pipe::Receiver::from_owned_fd) {
        return Box::new(pipe);
    }
    match as_socket(stdin.as_fd()) {
        Ok(socket) => Box::new(socket),
        Err(_) => Box::new(tokio::io::stdin()),
    }
}

pub fn stdout() -> Box<dyn AsyncWrite + Send + Unpin> {
    let stdout = io::stdout();
    let descriptor = stdout.as_fd().try_clone_to_owned();
    if let Ok(pipe) = descriptor.and_then(pipe::Sender::from_owned_fd) {
        return Box::new(pipe);
    }
    match as_socket(stdout.as_fd()) {
        Ok(socket) => Box::new(socket),
        Err(_) => Box::new(tokio::io::stdout()),
    }
}

fn as_socket(descriptor: BorrowedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(descriptor.try_clone_to_owned()?);
    // This fails for anything that is not a socket.
    socket.local_addr()?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// Makes stdin and stdout blocking again on drop, because the next command of a script may inherit
/// the same pipes.
pub struct SavedModes {
    stdin: rustix::io::Result<OFlags>,
    stdout: rustix::io::Result<OFlags>,
}

impl SavedModes {
    pub fn save() -> Self {
        Self {
            stdin: fs::fcntl_getfl(io::stdin()),
            stdout: fs::fcntl_getfl(io::stdout()),
        }
    }
}

impl Drop for SavedModes {
    fn drop(&mut self) {
        if let Ok(mode) = self.stdin {
            let _ = fs::fcntl_setfl(io::stdin(), mode);
        }
        if let Ok(mode) = self.stdout {
            let _ = fs::fcntl_setfl(io::stdout(), mode);
        }
    }
}

/// Has all that this process writes to its stderr go to `file`.
pub fn redirect_stderr(file: &std::fs::File) -> io::Result<()> {
    Ok(rustix::stdio::dup2_stderr(file)?)
}
