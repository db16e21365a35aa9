//! Programs that aren't servers: a browser, git, and the background proxy.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process;

/// The program that opens a URL in the user's browser.
pub const OPENER: &str = if cfg!(target_os = "macos") {
    "open"
} else {
    "xdg-open"
};

/// The files that a shell could mean by `program`, the likeliest first.
pub fn find_on_path(program: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = match program.as_ref().components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
        _ => vec![PathBuf::new()],
    };
    let candidates = folders.into_iter().map(move |it| it.join(&program));
    candidates.filter(|path| path.is_file())
}

/// Turns this process into another program. Returns only if that fails.
pub fn exec(program: &OsStr, args: &[OsString]) -> io::Error {
    std::process::Command::new(program).args(args).exec()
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
    withheld_variables: impl Iterator<Item = OsString>,
    stderr: File,
) -> io::Result<std::process::ChildStdout> {
    let mut command = std::process::Command::new(program);
    for name in withheld_variables {
        command.env_remove(name);
    }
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
