//! What the pool needs to know of servers and their connections.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Concurrency;
use crate::scope::{KeySlot, Scope, SessionKey};
use crate::telemetry::id::SessionId;
use crate::telemetry::metrics::{Eviction, ServerMetrics};
use crate::wire::Failure;

/// An instance of a server, as the pool sees it.
pub trait Dial: Send + Sync + 'static {
    type Connection: Poolable;
    /// What a new session is started with.
    type Launch: Clone + Send + Sync;

    fn id(&self) -> u64;

    /// The instances of one server have this in common, and count together under its `maxSessions`.
    fn server_id(&self) -> u64 {
        self.id()
    }

    fn limits(&self) -> ServerLimits;

    /// How long the session with this key may go unused.
    fn idle_timeout(&self, _: Option<&SessionKey>, _: Option<&Self::Connection>) -> Duration {
        self.limits().idle_timeout
    }

    fn metrics(&self) -> &ServerMetrics;
    /// Whether each session is a process.
    fn starts_processes(&self) -> bool;

    /// Whether its starts count under `maxStarting`.
    fn takes_turns_to_start(&self) -> bool {
        self.starts_processes()
    }

    /// Whether all users share one session.
    fn is_shared(&self) -> bool;

    /// Set if its processes hold no state. A key may then have several, and any serves any call.
    fn concurrency(&self) -> Option<&Concurrency> {
        None
    }

    /// How long its last session took to open.
    fn start_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether a connection for this key is expected to be [sessionless](Poolable::is_sessionless).
    fn is_sessionless(&self, _: &SessionKey) -> bool {
        false
    }

    /// Whether everyone's lists are read from this session. It counts under no user's limit.
    fn serves_everyone(&self, _: &SessionKey) -> bool {
        false
    }

    /// Whether the server has been replaced or removed.
    fn is_retired(&self) -> bool {
        false
    }

    /// Fails if no session may be opened just now for this key, or without one as a warm session.
    fn check(&self, session_key: Option<&SessionKey>) -> Result<(), Failure>;
    /// Opens a connection for this key. A warm session has no `launch`.
    fn dial(
        self: Arc<Self>,
        session_key: KeySlot,
        launch: Option<Self::Launch>,
    ) -> impl Future<Output = Result<Arc<Self::Connection>, Failure>> + Send;
    /// Called under the table's lock, when a session enters the table.
    fn session_added(&self) {}
    /// Called under the table's lock. There is no `end` if the session failed to open.
    fn session_removed(self: &Arc<Self>, session_key: Option<&SessionKey>, end: Option<SessionEnd>);
}

/// A connection as the pool sees it.
pub trait Poolable: Send + Sync + 'static {
    /// `None` unless the server is a process.
    fn pid(&self) -> Option<u32> {
        None
    }

    /// Whether the server keeps nothing for this connection, which so takes no place in the pool.
    fn is_sessionless(&self) -> bool {
        false
    }

    /// Stands for the connection in the ids of its tasks.
    fn task_home(&self) -> Option<u64> {
        None
    }

    /// Whether the server may still be working on a task, or on a call that was given up.
    fn has_unfinished_work(&self) -> bool {
        false
    }

    /// Drops what a sessionless connection keeps for the chosen ones among its scopes.
    fn forget_scopes(&self, _: &dyn Fn(&Scope) -> bool) {}

    fn is_lost(&self) -> bool;
    fn has_answered_a_call(&self) -> bool;
    /// Completes when the connection is lost.
    fn lost(&self) -> impl Future<Output = ()> + Send;
    /// Whether the server shows any sign of life within `timeout`.
    fn probe(&self, timeout: Duration) -> impl Future<Output = bool> + Send;
    fn close(&self) -> impl Future<Output = ()> + Send;
}

/// How one server's sessions are pooled.
#[derive(Clone, Copy)]
pub struct ServerLimits {
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_lifetime: Option<Duration>,
    /// For each session.
    pub max_calls: usize,
    pub max_sessions: Option<usize>,
    /// For each session.
    pub max_memory: Option<u64>,
    pub warm: usize,
    /// Whether a session's state is worth keeping other users waiting for.
    pub is_state_precious: bool,
}

/// How a session that had opened left the pool.
pub struct SessionEnd {
    pub reason: Eviction,
    pub age: Duration,
    pub pid: Option<u32>,
    pub has_answered_a_call: bool,
}

/// Says why a session has left the pool, once it has. It doesn't keep the session alive.
#[derive(Clone)]
pub struct SessionTrace {
    pub id: SessionId,
    pub(super) end: Arc<OnceLock<Eviction>>,
}

impl SessionTrace {
    pub fn end(&self) -> Option<Eviction> {
        self.end.get().copied()
    }
}
