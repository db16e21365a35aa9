//! What a session is wanted for.

use std::sync::Arc;

use crate::caller::Owner;
use crate::scope::Scope;
use crate::telemetry::id::Id;

/// What a lease is for, which decides how it competes for the pool's capacity.
#[derive(Clone)]
pub enum LeaseKind {
    /// Counts toward the limits on concurrent calls.
    Call(Call),
    /// Keeps the session from being replaced, since only that knows the task.
    Task,
    /// Keeps the session busy without counting as a call.
    KeepOpen,
    /// For a refresh that nobody waits for. It neither waits for room nor evicts any session.
    Optional,
}

/// A request that a caller waits for.
#[derive(Clone)]
pub struct Call {
    pub(super) id: Id,
    pub owner: Owner,
    /// Stands for the tool, or else for the method.
    pub tool: u64,
    /// Stands for the caller, whom a server's question must find.
    pub caller: u64,
    /// Whether its server could put a question to its caller that doesn't name the call.
    pub may_be_asked: bool,
    /// Set if scopes share a sessionless connection. Each has its own `maxConcurrentCalls`.
    pub scope: Option<Arc<Scope>>,
    /// Stands for the `requestState` of the round before, which one process alone may understand.
    pub continues: Option<u64>,
}

impl Call {
    pub fn new(owner: Owner) -> Self {
        Self {
            id: Id::random(),
            owner,
            tool: 0,
            caller: 0,
            may_be_asked: false,
            scope: None,
            continues: None,
        }
    }
}

impl LeaseKind {
    pub(super) fn may_wait(&self) -> bool {
        matches!(self, Self::Call(_) | Self::KeepOpen)
    }
}
