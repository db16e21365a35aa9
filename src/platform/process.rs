//! The one place that launches other programs, and ends them.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::confinement::{Confinement, Restraint};

/// The program that opens a URL in the user's browser.
pub const OPENER: &str = if cfg!(target_os = "macos") {
    "open"
} else {
    "xdg-open"
};

/// The wait after EOF, and again after SIGTERM. Both waits and the SIGKILL fit in five seconds.
const GRACE: Duration = Duration::from_secs(2);
/// Even a process whose place is needed gets this long to exit by itself.
const SHORTEST_GRACE: Duration = Duration::from_millis(100);
const KILL_WAIT: Duration = Duration::from_millis(250);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub type Stdin = pipe::Sender;
pub type Stdout = tokio::process::ChildStdout;
pub type Stderr = tokio::process::ChildStderr;

/// What to launch.
#[derive(Clone)]
pub struct LaunchSpec {
    pub program: PathBuf,
    pub args: Vec<String>,
    /// The process's whole environment. Of two variables with one name, the later wins.
    pub env: Vec<(OsString, OsString)>,
    pub cwd: Option<PathBuf>,
    pub confinement: Option<Confinement>,
}

impl LaunchSpec {
    /// The folders in the process's `PATH`.
    pub fn search_path(&self) -> impl Iterator<Item = PathBuf> {
        let variable = self.env.iter().rfind(|(name, _)| name == "PATH");
        variable
            .into_iter()
            .flat_map(|(_, value)| std::env::split_paths(value))
    }

    /// The file that would be run.
    pub fn find_program(&self) -> Option<PathBuf> {
        if self.program.components().count() > 1 {
            return Some(self.program.clone());
        }
        let mut candidates = self.search_path().map(|folder| folder.join(&self.program));
        candidates.find(|path| path.is_file())
    }
}

pub struct Pipes {
    pub stdin: Stdin,
    pub stdout: Stdout,
    pub stderr: Stderr,
}

/// A child and its descendants. Whatever is left of them is killed on drop.
pub struct Process {
    child: Child,
    /// `None` once the group is gone, because another process may then get its id.
    group: Option<Pid>,
}

/// Starts a program in a session and process group of its own. On Linux it also dies if the proxy is killed.
///
/// The kernel sends that signal when the spawning *thread* ends. So only the `Launcher`, whose
/// thread lasts, calls this.
pub(super) fn launch(spec: &LaunchSpec) -> io::Result<(Process, Pipes)> {
    let mut command = Command::new(&spec.program);
    command
        .args(&spec.args)
        .env_clear()
        .envs(spec.env.iter().cloned())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    if let Some(cwd) = &spec.cwd {
        command.current_dir(cwd);
    }
    let restraint = spec.confinement.as_ref().map(Restraint::new).transpose()?;
    detach_and_confine(&mut command, restraint);

    let mut child = command.spawn()?;
    let missing = io::ErrorKind::BrokenPipe;
    let stdin = child.stdin.take().ok_or(missing)?;
    let pipes = Pipes {
        stdin: Stdin::from_owned_fd(stdin.into_owned_fd()?)?,
        stdout: child.stdout.take().ok_or(missing)?,
        stderr: child.stderr.take().ok_or(missing)?,
    };
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    Ok((Process { child, group }, pipes))
}

/// In a mere group of its own, a child that touches the proxy's terminal is stopped, as `bash -i` is.
fn detach_and_confine(command: &mut Command, mut restraint: Option<Restraint>) {
    let proxy = process::getpid();
    let before_exec = move || {
        process::setsid()?;
        if let Some(restraint) = restraint.take() {
            restraint.apply()?;
        }
        #[cfg(target_os = "linux")]
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The proxy may have died before the request took effect.
        if process::getppid() == Some(proxy) {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: between fork and exec the closure only makes system calls, and it neither allocates
    // nor locks.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(before_exec)
    };
}

/// Starts a program that the proxy neither talks to nor waits for, such as a browser.
pub fn launch_detached(program: &str, args: impl IntoIterator<Item = String>) -> io::Result<()> {
    let mut child = std::process::Command::new(program)
        .args(args)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    // Some commands have no async runtime, so a thread reaps it.
    std::thread::Builder::new().spawn(move || child.wait())?;
    Ok(())
}

/// Runs a program to its end, and returns whether it succeeded. It gets no input, and its output
/// is dropped.
pub fn succeeds(program: &str, args: &[&OsStr], folder: &Path) -> io::Result<bool> {
    let mut command = std::process::Command::new(program);
    command
        .args(args)
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(command.status()?.success())
}

/// Runs a program that starts a daemon, and returns the stdout that the daemon inherits from it.
pub fn run_launcher(
    program: &Path,
    args: &[OsString],
    stderr: File,
) -> io::Result<impl io::Read + use<>> {
    let mut command = std::process::Command::new(program);
    let mut launcher = command
        .args(args)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(stderr)
        .spawn()?;
    launcher.wait()?;
    launcher
        .stdout
        .take()
        .ok_or(io::ErrorKind::BrokenPipe.into())
}

/// Starts a program that outlives this process. Once this process has ended, the program is
/// nobody's child, so a client that kills its whole tree of processes doesn't find it.
pub fn launch_daemon(program: &Path, args: &[OsString], folder: &Path) -> io::Result<()> {
    std::process::Command::new(program)
        .args(args)
        .current_dir(folder)
        .spawn()?;
    Ok(())
}

/// Leaves the terminal and the process group of whoever has started this process.
pub fn start_own_session() {
    let _ = process::setsid();
}

/// Ends a process at once.
pub fn kill(pid: u32) {
    if let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw) {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}

impl Process {
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// Waits for the child itself to exit. This is cancel safe.
    pub async fn exited(&mut self) {
        let _ = self.child.wait().await;
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Ends the whole group: first by waiting, then with SIGTERM, and last with SIGKILL.
    ///
    /// Close its stdin first, since that is what asks a server to exit. When `hurry` completes,
    /// the waiting is cut short.
    pub async fn shut_down(mut self, hurry: impl Future) {
        let politely = async {
            let _ = timeout(GRACE, self.exited()).await;
            self.signal_group(Signal::TERM);
            let _ = timeout(GRACE, self.group_exited()).await;
        };
        let hurried = async { tokio::join!(hurry, tokio::time::sleep(SHORTEST_GRACE)) };
        tokio::select! {
            () = politely => {}
            _ = hurried => {}
        }
        self.kill_group();
        let _ = timeout(KILL_WAIT, self.child.kill()).await;
    }

    async fn group_exited(&mut self) {
        self.exited().await;
        while let Some(group) = self.group {
            match process::test_kill_process_group(group) {
                Ok(()) => tokio::time::sleep(EXIT_POLL_INTERVAL).await,
                Err(_) => self.group = None,
            }
        }
    }

    fn signal_group(&mut self, signal: Signal) {
        if let Some(group) = self.group
            && process::kill_process_group(group, signal).is_err()
        {
            self.group = None;
        }
    }

    fn kill_group(&mut self) {
        self.signal_group(Signal::KILL);
        self.group = None;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_group();
    }
}

/// Lets a pipe take a large message without waking both ends for every 64 KiB. Keep the permit for
/// as long as the pipe is open.
///
/// Only a few pipes get this, because past 64 MiB in all, Linux shrinks every new pipe of the user.
pub fn widen_pipe(pipe: impl AsFd) -> Option<SemaphorePermit<'static>> {
    static WIDE_PIPES: Semaphore = Semaphore::const_new(8);
    let permit = WIDE_PIPES.try_acquire().ok()?;
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20);
    #[cfg(not(target_os = "linux"))]
    let _ = pipe;
    Some(permit)
}
