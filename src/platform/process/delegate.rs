//! Has a window's shim start a process, which so inherits all that it would have from its client.
//! The proxy holds its pipes, as it does those of its own children.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe};
use tokio_util::io::InspectReader;

use super::orders::{Order, Report};
use super::{LaunchSpec, Pipes};
use crate::platform::local_socket::{self, BlockingStream, Stream, encode_line};
use crate::platform::usage;

/// The proxy's end of a shim's socket for orders.
pub struct Delegate {
    orders: Stream,
    /// `None` if the shim is in another PID namespace, whose ids mean nothing here.
    pid: Option<u32>,
    /// Whether a child of the proxy's would have the shim's umask, and be as confined as the shim is.
    /// A window that differs shares no process, so `--share` is no way out of a client's sandbox.
    pub is_like_proxy: bool,
    /// macOS may discard a socket that is closed while it is being passed.
    _shims_end: BlockingStream,
}

pub struct DelegatedChild {
    /// `None` once it has exited, and if it is in another PID namespace.
    pub(super) id: Option<u32>,
    pub(super) status: Option<ExitStatus>,
    reports: Lines<BufReader<OwnedReadHalf>>,
    _lifeline: Arc<OwnedWriteHalf>,
}

impl Delegate {
    /// Passes a socket for orders to the shim at the other end of `stream`, which says that it has
    /// the id `pid`.
    pub async fn appoint(stream: &Stream, pid: u32) -> io::Result<Self> {
        let (orders, shims_end) = local_socket::pair()?;
        local_socket::send_descriptors(stream, &[shims_end.as_fd()]).await?;
        let shares_pids = local_socket::peer_pid(stream) == Some(pid);
        Ok(Self {
            orders,
            pid: shares_pids.then_some(pid),
            is_like_proxy: shares_pids && restrictions(pid) == restrictions(std::process::id()),
            _shims_end: shims_end,
        })
    }

    /// As after Ctrl-Z. It starts nothing until it is continued.
    pub fn is_suspended(&self) -> bool {
        self.pid.is_some_and(usage::is_suspended)
    }

    pub(super) async fn start(&self, spec: &LaunchSpec) -> io::Result<(DelegatedChild, Pipes)> {
        let (childs_stdin, stdin) = io::pipe()?;
        let (stdout, childs_stdout) = io::pipe()?;
        let (stderr, childs_stderr) = io::pipe()?;
        let (lifeline, shims_end) = local_socket::pair()?;
        let passed: [OwnedFd; 4] = [
            childs_stdin.into(),
            childs_stdout.into(),
            childs_stderr.into(),
            shims_end.into(),
        ];
        local_socket::send_descriptors(&self.orders, &passed.each_ref().map(AsFd::as_fd)).await?;
        let (reports, mut lifeline) = lifeline.into_split();
        lifeline.write_all(&encode_line(&order_for(spec))?).await?;
        let mut reports = BufReader::new(reports).lines();
        let pid = match next_report(&mut reports).await {
            Some(Report::Started { pid }) => pid,
            Some(Report::Failed { errno: Some(errno) }) => {
                return Err(io::Error::from_raw_os_error(errno));
            }
            _ => return Err(io::Error::other("its window did not start it")),
        };

        let lifeline = Arc::new(lifeline);
        let copy = Arc::downgrade(&lifeline);
        // What a client doesn't read of it is dropped, and holds nothing up.
        let copy_to_shim = move |bytes: &[u8]| drop(copy.upgrade().map(|it| it.try_write(bytes)));
        let stderr = pipe::Receiver::from_owned_fd(stderr.into())?;
        let pipes = Pipes {
            stdin: pipe::Sender::from_owned_fd(stdin.into())?,
            stdout: pipe::Receiver::from_owned_fd(stdout.into())?,
            stderr: Box::new(InspectReader::new(stderr, copy_to_shim)),
        };
        let child = DelegatedChild {
            id: self.pid.and(Some(pid)),
            status: None,
            reports,
            _lifeline: lifeline,
        };
        Ok((child, pipes))
    }
}

impl DelegatedChild {
    /// Waits until it has exited, or its shim has. This is cancel safe.
    pub(super) async fn exited_or_orphaned(&mut self) {
        if self.status.is_none()
            && let Some(Report::Exited { wait_status }) = next_report(&mut self.reports).await
        {
            (self.id, self.status) = (None, Some(ExitStatus::from_raw(wait_status)));
        }
    }
}

/// Every sandbox that needs no privilege sets `NoNewPrivs`. Without `/proc`, nothing is known.
fn restrictions(pid: u32) -> Vec<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let keys = ["Umask:", "NoNewPrivs:", "Seccomp"];
    let is_restriction = |line: &&str| keys.iter().any(|key| line.starts_with(key));
    let restrictions = status.lines().filter(is_restriction);
    restrictions.map(String::from).collect()
}

fn order_for(spec: &LaunchSpec) -> Order {
    let variables = spec.env.iter();
    let as_text = variables.map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()));
    Order {
        program: spec.program.clone(),
        args: spec.args.clone(),
        env: Vec::from_iter(as_text.map(|(name, value)| (name.into(), value.into()))),
        cwd: spec.cwd.clone(),
    }
}

async fn next_report(reports: &mut Lines<BufReader<OwnedReadHalf>>) -> Option<Report> {
    serde_json::from_str(&reports.next_line().await.ok()??).ok()
}
