//! Sessions to servers: opened once, shared by many calls, and closed exactly once.
//!
//! - One task owns each session from dial to close. Callers only hold a [`Lease`], so a caller that
//!   is cancelled can neither leak a session nor interrupt its opening or closing.
//! - A session leaves the table by identity and not by key, so a late failure never evicts its
//!   replacement.
//! - A session's `Usage` changes only under the table's lock.

mod cool_off;
mod scope;
mod session;
#[cfg(test)]
mod tests;
mod upstream;
mod workspace;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

pub use self::cool_off::CoolOff;
pub use self::scope::{Scope, SessionKey};
use self::session::Session;
pub use self::session::{Lease, SessionInfo};
pub use self::upstream::{SessionEvent, Upstream, UpstreamEvent, UpstreamInputs};
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Failure, FailureCode};

/// How long a caller that timed out in the queue is told to wait before it tries again.
const QUEUE_RETRY_AFTER: Duration = Duration::from_secs(1);

/// A server as the pool sees it. This is a trait so that tests can use a server without a process.
pub trait Dial: Send + Sync + 'static {
    type Connection: Poolable;

    fn limits(&self) -> Limits;
    fn metrics(&self) -> &ServerMetrics;
    /// Fails if no session may be opened for this key just now.
    fn check(&self, session_key: &SessionKey) -> Result<(), Failure>;
    /// Opens a connection for this key.
    fn dial(
        self: Arc<Self>,
        session_key: SessionKey,
    ) -> impl Future<Output = Result<Self::Connection, Failure>> + Send;
    /// Called under the table's lock, when a session enters the table.
    fn session_added(&self) {}
    /// Called under the table's lock. There is no `reason` if the session never opened.
    fn session_removed(&self, reason: Option<Eviction>);
}

/// A connection as the pool sees it.
pub trait Poolable: Send + Sync + 'static {
    fn is_lost(&self) -> bool;
    /// Completes when the connection is lost.
    fn lost(&self) -> impl Future<Output = ()> + Send;
    /// Whether the server shows any sign of life within `timeout`.
    fn probe(&self, timeout: Duration) -> impl Future<Output = bool> + Send;
    fn close(&self) -> impl Future<Output = ()> + Send;
}

/// The limits that apply to each of a server's sessions.
#[derive(Clone, Copy)]
pub struct Limits {
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_calls: usize,
}

/// What a lease is for, which decides how it competes for the pool's capacity.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseKind {
    /// Counts toward the session's limit of concurrent calls.
    Call,
    /// Keeps the session busy without counting as a call.
    KeepOpen,
    /// Like `KeepOpen`, but fails when the pool is full instead of evicting a session or waiting.
    Optional,
}

/// The sessions of all servers, with at most one for each [`SessionKey`].
pub struct Pool<D: Dial = Upstream> {
    table: Mutex<Table<D>>,
    /// Signalled when a session becomes idle or leaves the table.
    capacity_freed: Notify,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

/// The pool's mutable state, all under one lock.
struct Table<D: Dial> {
    sessions: HashMap<SessionKey, Arc<Session<D>>>,
    /// How many sessions have a lease, so that a full pool is recognized without a scan.
    busy: usize,
    max_sessions: usize,
    queue_timeout: Duration,
}

/// The result of one attempt to lease a session without waiting.
enum Checkout<D: Dial> {
    Granted(Arc<Session<D>>),
    /// The session already has as many calls as its server allows.
    SessionFull(Arc<Session<D>>),
    /// A new session is needed, but the pool has no capacity for it.
    PoolFull,
}

impl<D: Dial> Pool<D> {
    pub fn new(max_sessions: usize, queue_timeout: Duration) -> Arc<Self> {
        let table = Mutex::new(Table {
            sessions: HashMap::new(),
            busy: 0,
            max_sessions,
            queue_timeout,
        });
        Arc::new(Self {
            table,
            capacity_freed: Notify::new(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Applies new pool limits, and has every session read its server's limits again.
    pub fn configure(&self, max_sessions: usize, queue_timeout: Duration) {
        let mut table = self.table.lock();
        table.max_sessions = max_sessions;
        table.queue_timeout = queue_timeout;
        while table.sessions.len() > max_sessions {
            if !self.evict_least_recent(&mut table) {
                break;
            }
        }
        for session in table.sessions.values() {
            session.wake();
        }
        self.capacity_freed.notify_waiters();
    }

    /// Leases the session for `session_key`, and opens it if need be. This is cancel safe, and
    /// every failure is `not_sent`.
    pub async fn lease(
        self: &Arc<Self>,
        server: &Arc<D>,
        session_key: &SessionKey,
        kind: LeaseKind,
    ) -> Result<Lease<D>, Failure> {
        let session = match self.check_out(server, session_key, kind)? {
            Checkout::Granted(session) => session,
            _ => Box::pin(self.queue(server, session_key, kind)).await?,
        };
        Lease::when_open(self.clone(), session, kind).await
    }

    /// Retries the checkout whenever capacity frees up, until the queue timeout has passed.
    async fn queue(
        self: &Arc<Self>,
        server: &Arc<D>,
        session_key: &SessionKey,
        kind: LeaseKind,
    ) -> Result<Arc<Session<D>>, Failure> {
        let timeout = self.table.lock().queue_timeout;
        let deadline = Instant::now() + timeout;
        loop {
            // Subscribe before the attempt, so that no signal in between is missed.
            let capacity_freed = self.capacity_freed.notified();
            let (waited, limit) = match self.check_out(server, session_key, kind)? {
                Checkout::Granted(session) => return Ok(session),
                Checkout::PoolFull if kind == LeaseKind::Optional => {
                    return Err(Failure::not_sent(
                        FailureCode::Overloaded,
                        "the pool is full",
                    ));
                }
                Checkout::PoolFull => (
                    tokio::time::timeout_at(deadline, capacity_freed).await,
                    "maxSessions",
                ),
                Checkout::SessionFull(full) => (
                    tokio::time::timeout_at(deadline, full.vacancy()).await,
                    "maxConcurrentCalls",
                ),
            };
            if waited.is_err() {
                server.metrics().timed_out(Phase::Queue);
                let cause = format!(
                    "there was no room under {limit} within {}",
                    humantime::format_duration(timeout)
                );
                return Err(Failure::not_sent(FailureCode::Overloaded, cause)
                    .retry_after(QUEUE_RETRY_AFTER));
            }
        }
    }

    /// Tries to count a new lease on the key's session, and starts that session if there is none.
    fn check_out(
        self: &Arc<Self>,
        server: &Arc<D>,
        session_key: &SessionKey,
        kind: LeaseKind,
    ) -> Result<Checkout<D>, Failure> {
        let table = &mut *self.table.lock();
        let session = match table.sessions.get(session_key).cloned() {
            Some(session) if !session.is_lost() => session,
            lost => {
                if let Some(session) = lost {
                    self.remove(table, &session, Some(Eviction::Disconnected));
                }
                if self.shutdown.is_cancelled() {
                    return Err(Failure::unavailable("the proxy is shutting down"));
                }
                server.check(session_key)?;
                while table.sessions.len() >= table.max_sessions {
                    if kind == LeaseKind::Optional || !self.evict_least_recent(table) {
                        return Ok(Checkout::PoolFull);
                    }
                }
                let session = Session::new(
                    server.clone(),
                    session_key.clone(),
                    self.shutdown.child_token(),
                );
                table.sessions.insert(session_key.clone(), session.clone());
                server.metrics().sessions.inc();
                server.session_added();
                let span = session.log_span();
                self.tasks
                    .spawn(session.clone().run(self.clone()).instrument(span));
                session
            }
        };
        let mut usage = session.usage.lock();
        if kind == LeaseKind::Call && usage.calls >= server.limits().max_calls {
            return Ok(Checkout::SessionFull(session.clone()));
        }
        if usage.leases == 0 {
            table.busy += 1;
        }
        usage.leases += 1;
        if kind == LeaseKind::Call {
            usage.calls += 1;
        }
        Ok(Checkout::Granted(session.clone()))
    }

    /// Ends a lease, and wakes whoever was waiting for that.
    fn release(&self, session: &Session<D>, kind: LeaseKind) {
        let mut table = self.table.lock();
        let mut usage = session.usage.lock();
        usage.leases -= 1;
        if kind == LeaseKind::Call {
            usage.calls -= 1;
        }
        usage.last_used = Instant::now();
        session.vacancy.notify_one();
        if usage.leases > 0 {
            return;
        }
        if usage.is_in_table {
            table.busy -= 1;
            self.capacity_freed.notify_waiters();
        } else {
            // The session was evicted, and its task is waiting for the last lease to end.
            session.wake();
        }
    }

    /// Evicts the session that has been idle the longest. Returns false if none is idle.
    fn evict_least_recent(&self, table: &mut Table<D>) -> bool {
        if table.busy == table.sessions.len() {
            return false;
        }
        let idle = table
            .sessions
            .values()
            .filter_map(|session| Some((session.idle_since()?, session)));
        let victim = idle
            .min_by_key(|(since, _)| *since)
            .map(|(_, session)| session.clone());
        let Some(victim) = victim else {
            return false;
        };
        self.remove(table, &victim, Some(Eviction::Capacity))
    }

    /// Takes a session out of the table, or returns false if it is already out. The session's own
    /// task closes it when its calls have finished.
    fn remove(&self, table: &mut Table<D>, session: &Session<D>, reason: Option<Eviction>) -> bool {
        let mut usage = session.usage.lock();
        if !usage.is_in_table {
            return false;
        }
        usage.is_in_table = false;
        table.sessions.remove(&session.session_key);
        if usage.leases > 0 {
            table.busy -= 1;
        }
        session.server.metrics().sessions.dec();
        if let Some(reason) = reason {
            session.server.metrics().evicted(reason);
        }
        session.server.session_removed(reason);
        session.evicted.cancel();
        self.capacity_freed.notify_waiters();
        true
    }

    /// Evicts the chosen sessions and returns how many there were. With [`Eviction::Requested`]
    /// they close at once. For any other reason, their calls finish first.
    pub fn evict(&self, reason: Eviction, choose: impl Fn(&D, &SessionKey) -> bool) -> usize {
        let table = &mut *self.table.lock();
        let chosen: Vec<_> = table
            .sessions
            .values()
            .filter(|session| choose(&session.server, &session.session_key))
            .cloned()
            .collect();
        for session in &chosen {
            self.remove(table, session, Some(reason));
            if reason == Eviction::Requested {
                session.aborted.cancel();
            }
        }
        chosen.len()
    }

    pub fn sessions(&self) -> Vec<SessionInfo<D>> {
        self.table
            .lock()
            .sessions
            .values()
            .map(|session| session.info())
            .collect()
    }

    /// Closes every session at once, and waits until they are gone.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
