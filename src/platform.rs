//! Everything that depends on the operating system.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use rustix::fs::{self, Mode, OFlags};
use rustix::net::sockopt;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Opens a URL in the user's browser.
pub const OPENER: &str = if cfg!(target_os = "macos") {
    "open"
} else {
    "xdg-open"
};

/// Gives a child a process group of its own and, on Linux, ends it when the proxy dies.
///
/// The kernel sends that signal when the spawning *thread* ends, so spawn from the runtime's own threads
/// and never from its blocking pool.
pub fn confine(command: &mut std::process::Command) {
    command.process_group(0);
    #[cfg(target_os = "linux")]
    {
        let proxy = process::getpid();
        let die_with_proxy = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(proxy) {
                Ok(())
            } else {
                Err(io::ErrorKind::Interrupted.into())
            }
        };
        // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(die_with_proxy)
        };
    }
}

/// A confined child and its descendants. Whatever is left of them is killed on drop.
pub struct ProcessGroup(Option<Pid>);

impl ProcessGroup {
    pub fn led_by(pid: Option<u32>) -> Self {
        Self(pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)))
    }

    pub fn terminate(&mut self) {
        self.0 = self
            .0
            .filter(|&group| process::kill_process_group(group, Signal::TERM).is_ok());
    }

    /// Once the group is gone its id is forgotten, since another process may get it.
    pub fn is_alive(&mut self) -> bool {
        self.0 = self
            .0
            .filter(|&group| process::test_kill_process_group(group).is_ok());
        self.0.is_some()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
    }
}

/// Has the kernel drop a client that has vanished or stopped reading. Best effort.
pub fn tune_client_socket(socket: &tokio::net::TcpStream, stall_limit: Duration) {
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(socket, true);
    #[cfg(target_os = "linux")]
    let _ = sockopt::set_tcp_user_timeout(socket, stall_limit.as_millis() as u32);
    #[cfg(not(target_os = "linux"))]
    let _ = stall_limit;
}

/// Lets a pipe take a large message without waking both ends for every 64 KiB. Keep the permit while it is open.
///
/// Only a few pipes get this: past 64 MiB in all, Linux shrinks every new pipe of the same user.
pub fn widen_pipe(pipe: impl AsFd) -> Option<SemaphorePermit<'static>> {
    static WIDE_PIPES: Semaphore = Semaphore::const_new(8);
    let permit = WIDE_PIPES.try_acquire().ok()?;
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20);
    #[cfg(not(target_os = "linux"))]
    let _ = pipe;
    Some(permit)
}

/// The usual soft limit of 1024 descriptors is less than a full pool needs.
pub fn raise_descriptor_limit() {
    // Children inherit the limit, and some loop over every descriptor that it allows.
    const ENOUGH: u64 = 65_536;
    let limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < ENOUGH) {
        let current = Some(limit.maximum.map_or(ENOUGH, |maximum| maximum.min(ENOUGH)));
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

/// SIGTERM and SIGINT. Once this exists, they no longer end the process by themselves.
pub struct StopSignals([tokio::signal::unix::Signal; 2]);

impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Stdin and stdout. Pipes and sockets are polled directly, which saves two thread switches for each message.
pub fn standard_streams() -> (
    Box<dyn AsyncRead + Send + Unpin>,
    Box<dyn AsyncWrite + Send + Unpin>,
) {
    let socket = |stream: BorrowedFd| {
        let socket = std::os::unix::net::UnixStream::from(stream.try_clone_to_owned()?);
        socket
            .local_addr()
            .and_then(|_| socket.set_nonblocking(true))
            .and_then(|()| UnixStream::from_std(socket))
    };
    let (stdin, stdout) = (io::stdin(), io::stdout());
    (
        match (
            stdin
                .as_fd()
                .try_clone_to_owned()
                .and_then(pipe::Receiver::from_owned_fd),
            socket(stdin.as_fd()),
        ) {
            (Ok(pipe), _) => Box::new(pipe),
            (_, Ok(socket)) => Box::new(socket),
            _ => Box::new(tokio::io::stdin()),
        },
        match (
            stdout
                .as_fd()
                .try_clone_to_owned()
                .and_then(pipe::Sender::from_owned_fd),
            socket(stdout.as_fd()),
        ) {
            (Ok(pipe), _) => Box::new(pipe),
            (_, Ok(socket)) => Box::new(socket),
            _ => Box::new(tokio::io::stdout()),
        },
    )
}

/// Puts back on drop what [`standard_streams`] changes: the next command of a script may inherit the same pipes.
pub struct StreamModes([rustix::io::Result<OFlags>; 2]);

impl StreamModes {
    pub fn save() -> Self {
        Self([fs::fcntl_getfl(io::stdin()), fs::fcntl_getfl(io::stdout())])
    }
}

impl Drop for StreamModes {
    fn drop(&mut self) {
        let [stdin, stdout] = self.0;
        let _ = stdin.and_then(|mode| fs::fcntl_setfl(io::stdin(), mode));
        let _ = stdout.and_then(|mode| fs::fcntl_setfl(io::stdout(), mode));
    }
}

/// Creates the file for its owner alone. A named pipe that nobody reads is an error, where `File` would wait.
pub fn open_to_append(path: &Path) -> io::Result<File> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let file = fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system has a source of randomness");
    bytes
}

pub fn is_init() -> bool {
    process::getpid().is_init()
}

/// As PID 1, runs the same command line as a child, passes signals on and reaps orphans.
///
/// That takes a process of its own: waiting for any child would steal the exit statuses of the proxy's.
pub async fn run_as_init() -> io::Result<ExitCode> {
    let (mut exits, mut hangups) = (signal(SignalKind::child())?, signal(SignalKind::hangup())?);
    let (mut terms, mut interrupts) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let child = std::process::Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .spawn()?;
    let proxy = Pid::from_child(&child);
    loop {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == proxy {
                let code = status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(ExitCode::from(code.unwrap_or(1) as u8));
            }
        }
        let passed_on = tokio::select! {
            _ = exits.recv() => continue,
            _ = hangups.recv() => Signal::HUP,
            _ = terms.recv() => Signal::TERM,
            _ = interrupts.recv() => Signal::INT,
        };
        let _ = process::kill_process(proxy, passed_on);
    }
}
