//! The shim's side of [`Delegate`](super::Delegate): it starts the processes that the proxy orders,
//! and is their parent. It needs no runtime.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::orders::{Order, Report};
use crate::platform::local_socket::{self, BlockingStream, encode_line};

/// The proxy ends a process within this time.
const CHILDREN_WAIT: Duration = Duration::from_secs(5);

pub struct Parent {
    /// Whether the shim stands in for the process, which then has all its variables and its stderr.
    is_stand_in: bool,
    /// Each child's thread holds a read lock.
    children: RwLock<()>,
}

impl Parent {
    pub fn new(is_stand_in: bool) -> Arc<Self> {
        Arc::new(Self {
            is_stand_in,
            children: RwLock::default(),
        })
    }

    /// Takes one proxy's orders on a thread, until that proxy has gone.
    pub fn take_orders(self: &Arc<Self>, orders: BlockingStream) -> io::Result<()> {
        let parent = self.clone();
        let taking = move || {
            while let Ok((_, descriptors)) = local_socket::receive_descriptors(&orders) {
                let parent = parent.clone();
                let _ = thread::Builder::new().spawn(move || parent.run(descriptors));
            }
        };
        thread::Builder::new().spawn(taking).map(drop)
    }

    /// A client takes the shim's end for its server's, and may kill whatever is left then.
    pub fn wait_for_children(&self) {
        drop(self.children.try_write_for(CHILDREN_WAIT));
    }

    /// Follows one process from its order to its end.
    fn run(&self, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let _running = self.children.read();
        let [stdin, stdout, stderr, lifeline] = descriptors
            .try_into()
            .map_err(|_| io::ErrorKind::InvalidData)?;
        let lifeline = BlockingStream::from(lifeline);
        // If the proxy has gone, the end of the lifeline shows that too.
        let report = |report| drop(encode_line(&report).map(|it| (&lifeline).write_all(&it)));
        let mut from_proxy = BufReader::new(&lifeline);
        let mut order = String::new();
        from_proxy.read_line(&mut order)?;

        let child = match self.start(serde_json::from_str(&order)?, [stdin, stdout, stderr]) {
            Ok(child) => child,
            Err(error) => {
                let errno = error.raw_os_error();
                report(Report::Failed { errno });
                return Err(error);
            }
        };
        report(Report::Started { pid: child.id() });
        let (pid, child) = (Pid::from_child(&child), Mutex::new(child));
        let report_exit = || {
            // It is reaped only under the lock, so that it is never killed after that.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
            if let Ok(status) = child.lock().wait() {
                let wait_status = status.into_raw();
                report(Report::Exited { wait_status });
            }
        };
        thread::scope(|scope| {
            if thread::Builder::new()
                .spawn_scoped(scope, report_exit)
                .is_ok()
            {
                if self.is_stand_in {
                    let _ = io::copy(&mut from_proxy, &mut io::stderr());
                }
                let _ = io::copy(&mut from_proxy, &mut io::sink());
            }
            child.lock().kill()
        })
    }

    fn start(&self, order: Order, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<Child> {
        let mut command = Command::new(order.program);
        if !self.is_stand_in {
            command.env_clear();
        }
        if let Some(cwd) = order.cwd {
            command.current_dir(cwd);
        }
        // With a hook, the program is started by `execvp`, which has `sh` run a script with no `#!`.
        // SAFETY: the hook does nothing.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(|| Ok(()))
        };
        command.args(order.args).envs(order.env);
        command.stdin(stdin).stdout(stdout).stderr(stderr).spawn()
    }
}
