//! The tasks that a connection has begun.

use super::ServerConnection;
use crate::wire::{Failure, FailureCode};

/// Where a task was begun.
pub struct TaskAddress {
    /// The task's id on its server.
    pub own_id: String,
    /// See [`ServerConnection::task_home`].
    pub home: Option<u64>,
}

impl ServerConnection {
    /// Stands for this connection in the ids of its tasks. A sessionless server needs none.
    pub fn task_home(&self) -> Option<u64> {
        (!self.is_sessionless()).then_some(self.id)
    }

    /// A server may keep its tasks beyond their session, so another session may be asked. But it
    /// may also count from 1 in each, and the same id then means someone else's task.
    pub fn check_task(&self, task: &TaskAddress) -> Result<(), Failure> {
        if task.home == self.task_home() || !self.rpc.router.may_have_begun(&task.own_id) {
            return Ok(());
        }
        let cause = "the session that had this task is gone, and the task with it";
        Err(Failure::not_sent(FailureCode::SessionReset, cause))
    }

    /// Completes when the server has said that a task has ended, or it is no longer followed.
    pub fn task_ended(&self, task: String) -> impl Future<Output = ()> + use<> {
        let running = self.rpc.router.watch_task(task);
        async move {
            if let Some(mut running) = running {
                let _ = running.changed().await;
            }
        }
    }
}
