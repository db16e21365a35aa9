//! A server's process while it runs, and how it is ended.

use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{self, Pid, Signal};
use tokio::time::{sleep, timeout};

use super::delegate::DelegatedChild;
use crate::platform::usage::{ProcessTable, is_running};

/// The wait after EOF, and again after SIGTERM. Both waits and the SIGKILL fit in five seconds.
const GRACE: Duration = Duration::from_secs(2);
/// Even a process whose place is needed gets this long to exit by itself.
const SHORTEST_GRACE: Duration = Duration::from_millis(100);
const KILL_WAIT: Duration = Duration::from_millis(250);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A child and its descendants. Whatever is left of them is killed on drop.
pub struct Process {
    child: Child,
    family: Family,
}

enum Child {
    Own(tokio::process::Child),
    Delegated(DelegatedChild),
}

/// The processes that end with the child. Each is dropped once it is gone, because another process
/// may then get its id.
enum Family {
    Group(Option<Pid>),
    /// A delegated child is in its client's group, so they are named one by one.
    Members(Vec<Pid>),
}

impl Process {
    /// `child` must lead a process group.
    pub(super) fn own(child: tokio::process::Child) -> Self {
        Self {
            family: Family::Group(child.id().and_then(to_pid)),
            child: Child::Own(child),
        }
    }

    pub(super) fn delegated(child: DelegatedChild) -> Self {
        Self {
            family: Family::Members(Vec::new()),
            child: Child::Delegated(child),
        }
    }

    pub fn id(&self) -> Option<u32> {
        match &self.child {
            Child::Own(child) => child.id(),
            Child::Delegated(child) => child.id,
        }
    }

    /// Waits for the child itself to exit. This is cancel safe.
    pub async fn exited(&mut self) {
        match &mut self.child {
            Child::Own(child) => drop(child.wait().await),
            Child::Delegated(child) => {
                child.exited_or_orphaned().await;
                while child.id.is_some_and(is_running) {
                    sleep(EXIT_POLL_INTERVAL).await;
                }
                child.id = None;
            }
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        match &mut self.child {
            Child::Own(child) => child.try_wait().ok().flatten(),
            Child::Delegated(child) => child.status,
        }
    }

    /// Ends the whole family: first by closing the child's stdin, then with SIGTERM, and last with
    /// SIGKILL. When `hurry` completes, the waiting is cut short.
    pub async fn shut_down(mut self, close_stdin: impl FnOnce(), hurry: impl Future) {
        // Once the child has exited, nothing tells which processes were its descendants.
        if let (Family::Members(_), Some(id)) = (&self.family, self.id()) {
            let members = tokio::task::spawn_blocking(move || descendants_in_group(id)).await;
            self.family = Family::Members(members.unwrap_or_default());
        }
        close_stdin();
        let politely = async {
            let _ = timeout(GRACE, self.exited()).await;
            self.family.signal(Some(Signal::TERM));
            let _ = timeout(GRACE, self.family_exited()).await;
        };
        let hurried = async { tokio::join!(hurry, sleep(SHORTEST_GRACE)) };
        tokio::select! {
            () = politely => {}
            _ = hurried => {}
        }
        self.family.kill();
        if let Child::Own(child) = &mut self.child {
            let _ = child.start_kill();
        }
        let _ = timeout(KILL_WAIT, self.exited()).await;
    }

    async fn family_exited(&mut self) {
        self.exited().await;
        while self.family.signal(None) {
            sleep(EXIT_POLL_INTERVAL).await;
        }
    }
}

impl Family {
    /// Returns whether any process was there to get the signal. `None` only finds that out.
    fn signal(&mut self, signal: Option<Signal>) -> bool {
        match self {
            Self::Group(group) => {
                *group = group.filter(|&group| match signal {
                    Some(signal) => process::kill_process_group(group, signal).is_ok(),
                    None => process::test_kill_process_group(group).is_ok(),
                });
                group.is_some()
            }
            Self::Members(members) => {
                members.retain(|&member| match signal {
                    Some(signal) => process::kill_process(member, signal).is_ok(),
                    None => is_running(member.as_raw_nonzero().get().unsigned_abs()),
                });
                !members.is_empty()
            }
        }
    }

    fn kill(&mut self) {
        self.signal(Some(Signal::KILL));
        *self = Self::Group(None);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.family.kill();
    }
}

/// A descendant that has left the group, as the user's browser does, is meant to outlive the server.
fn descendants_in_group(root: u32) -> Vec<Pid> {
    let group_of = |pid| process::getpgid(Some(pid)).ok();
    let group = to_pid(root).and_then(group_of);
    let descendants = ProcessTable::read().family_of(root).into_iter();
    let pids = descendants.filter_map(to_pid);
    pids.filter(|&pid| group_of(pid) == group).collect()
}

/// Ends a process at once.
pub fn kill(pid: u32) {
    if let Some(pid) = to_pid(pid) {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}

fn to_pid(id: u32) -> Option<Pid> {
    Pid::from_raw(id.try_into().ok()?)
}
