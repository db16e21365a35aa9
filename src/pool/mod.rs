//! Sessions to servers: opened once, shared by many calls, and closed exactly once.
//!
//! - One task owns each session from dial to close. Callers only hold a [`Lease`], so a caller that is
//!   cancelled can neither leak a session nor interrupt its opening or closing.
//! - A session leaves the table by identity and not by key, so a late failure never evicts its replacement.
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

pub use self::cool_off::CoolOff;
pub use self::scope::{Scope, SessionKey};
use self::session::Session;
pub use self::session::{Lease, SessionInfo};
pub use self::upstream::{SessionEvent, Upstream, UpstreamInputs};
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Failure, FailureCode};

/// A server as the pool sees it. Tests put one here that needs no process.
pub trait Dial: Send + Sync + 'static {
    type Connection: Poolable;

    fn limits(&self) -> Limits;
    fn metrics(&self) -> &ServerMetrics;
    /// Why no session may be opened now, if so.
    fn check(&self, session_key: &SessionKey) -> Result<(), Failure>;
    fn dial(
        self: Arc<Self>,
        session_key: SessionKey,
    ) -> impl Future<Output = Result<Self::Connection, Failure>> + Send;
    fn evicted(&self, reason: Eviction);
}

pub trait Poolable: Send + Sync + 'static {
    fn is_lost(&self) -> bool;
    fn lost(&self) -> impl Future<Output = ()> + Send;
    /// Whether the server shows any sign of life within `timeout`.
    fn probe(&self, timeout: Duration) -> impl Future<Output = bool> + Send;
    fn close(&self) -> impl Future<Output = ()> + Send;
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_calls: usize,
}

/// What a lease is for, which decides how it competes for room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseKind {
    Call,
    /// Keeps the session busy without counting as a call.
    KeepOpen,
    /// The same, but not worth closing another session for.
    Optional,
}

pub struct Pool<D: Dial = Upstream> {
    table: Mutex<Table<D>>,
    /// Signalled when a session becomes idle or leaves.
    has_room: Notify,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

struct Table<D: Dial> {
    sessions: HashMap<SessionKey, Arc<Session<D>>>,
    /// How many of them have a lease, so that a full pool is known without a scan.
    busy: usize,
    max_sessions: usize,
    queue_timeout: Duration,
}

enum Checkout<D: Dial> {
    Granted(Arc<Session<D>>),
    SessionFull(Arc<Session<D>>),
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
            has_room: Notify::new(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Also has every session read its server's limits again.
    pub fn configure(&self, max_sessions: usize, queue_timeout: Duration) {
        let mut table = self.table.lock();
        (table.max_sessions, table.queue_timeout) = (max_sessions, queue_timeout);
        while table.sessions.len() > max_sessions && self.evict_least_recent(&mut table) {}
        table.sessions.values().for_each(|session| session.nudge());
        self.has_room.notify_waiters();
    }

    /// The seat's session, opened if need be. Cancel safe, and every failure is `not_sent`.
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

    async fn queue(
        self: &Arc<Self>,
        server: &Arc<D>,
        session_key: &SessionKey,
        kind: LeaseKind,
    ) -> Result<Arc<Session<D>>, Failure> {
        let timeout = self.table.lock().queue_timeout;
        let deadline = Instant::now() + timeout;
        loop {
            let has_room = self.has_room.notified();
            let (waited, limit) = match self.check_out(server, session_key, kind)? {
                Checkout::Granted(session) => return Ok(session),
                Checkout::PoolFull if kind == LeaseKind::Optional => {
                    return Err(Failure::not_sent(
                        FailureCode::Overloaded,
                        "the pool is full",
                    ));
                }
                Checkout::PoolFull => (
                    tokio::time::timeout_at(deadline, has_room).await,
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
                    .retry_after(Duration::from_secs(1)));
            }
        }
    }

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
                self.tasks.spawn(session.clone().live(self.clone()));
                session
            }
        };
        let mut usage = session.usage.lock();
        if kind == LeaseKind::Call && usage.calls >= server.limits().max_calls {
            return Ok(Checkout::SessionFull(session.clone()));
        }
        table.busy += usize::from(usage.leases == 0);
        usage.leases += 1;
        usage.calls += usize::from(kind == LeaseKind::Call);
        Ok(Checkout::Granted(session.clone()))
    }

    fn release(&self, session: &Session<D>, kind: LeaseKind) {
        let (mut table, mut usage) = (self.table.lock(), session.usage.lock());
        usage.leases -= 1;
        usage.calls -= usize::from(kind == LeaseKind::Call);
        usage.last_used = Instant::now();
        session.vacancy.notify_one();
        match (usage.leases, usage.is_listed) {
            (0, true) => {
                table.busy -= 1;
                self.has_room.notify_waiters();
            }
            (0, false) => session.nudge(),
            _ => {}
        }
    }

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
        victim.is_some_and(|victim| self.remove(table, &victim, Some(Eviction::Capacity)))
    }

    /// Takes a session out of the table, once. Its own task closes it when its calls have finished.
    fn remove(&self, table: &mut Table<D>, session: &Session<D>, reason: Option<Eviction>) -> bool {
        let mut usage = session.usage.lock();
        if !std::mem::take(&mut usage.is_listed) {
            return false;
        }
        table.sessions.remove(&session.session_key);
        table.busy -= usize::from(usage.leases > 0);
        session.server.metrics().sessions.dec();
        if let Some(reason) = reason {
            session.server.metrics().evicted(reason);
            session.server.evicted(reason);
        }
        session.evicted.cancel();
        self.has_room.notify_waiters();
        true
    }

    /// Evicts the chosen sessions and counts them. On request that is at once; otherwise their calls finish first.
    pub fn evict(&self, reason: Eviction, choose: impl Fn(&D, &SessionKey) -> bool) -> usize {
        let table = &mut *self.table.lock();
        let chosen: Vec<_> = table
            .sessions
            .values()
            .filter(|it| choose(&it.server, &it.session_key))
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
