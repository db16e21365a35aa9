//! The duties of PID 1, for when the proxy is a container's first process.

use std::io;
use std::process::{Command, ExitCode};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};

pub fn is_init() -> bool {
    process::getpid().is_init()
}

/// Runs the same command line as a child, passes signals on to it, and reaps orphans.
///
/// Reaping takes a process of its own, because waiting for any child would steal the exit statuses
/// of the proxy's servers.
pub async fn run() -> io::Result<ExitCode> {
    let mut exits = signal(SignalKind::child())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let child = Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .spawn()?;
    let proxy = Pid::from_child(&child);
    loop {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == proxy {
                return Ok(exit_code(status));
            }
        }
        let received = tokio::select! {
            _ = exits.recv() => continue,
            _ = hangups.recv() => Signal::HUP,
            _ = terminations.recv() => Signal::TERM,
            _ = interrupts.recv() => Signal::INT,
        };
        let _ = process::kill_process(proxy, received);
    }
}

/// As in a shell, death by a signal is 128 plus the signal's number.
fn exit_code(status: WaitStatus) -> ExitCode {
    let by_signal = status.terminating_signal().map(|signal| 128 + signal);
    let code = status.exit_status().or(by_signal).unwrap_or(1);
    ExitCode::from(code as u8)
}
