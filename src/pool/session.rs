//! One pooled connection's life, and the leases on it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Dial, LeaseKind, Pool, Poolable, SessionKey, Upstream};
use crate::telemetry::metrics::Eviction;
use crate::wire::Failure;

/// The state that a session's task shares with the pool and with the session's leases.
pub(super) struct Session<D: Dial> {
    pub server: Arc<D>,
    pub session_key: SessionKey,
    pub usage: Mutex<Usage>,
    /// Signalled when a lease ends.
    pub vacancy: Notify,
    /// Cancelled when the session stops taking new leases.
    pub evicted: CancellationToken,
    /// Cancelled when the session must close without waiting for its leases. This also cancels
    /// `evicted`.
    pub aborted: CancellationToken,
    /// The result of the dial, once it has ended.
    connection: SetOnce<Result<Arc<D::Connection>, Failure>>,
    /// Set when a request has timed out, so that the task checks whether the server is alive.
    needs_probe: AtomicBool,
    woken: Notify,
    created: Instant,
}

/// How a session is being used. It changes only under the lock of the pool's table.
pub(super) struct Usage {
    pub leases: usize,
    /// How many of the leases are for calls.
    pub calls: usize,
    pub last_used: Instant,
    pub is_in_table: bool,
}

/// A session's state at one moment, for reports.
pub struct SessionInfo<D: Dial> {
    pub server: Arc<D>,
    pub session_key: SessionKey,
    /// `None` while the session is opening.
    pub connection: Option<Arc<D::Connection>>,
    pub calls: usize,
    pub age: Duration,
    /// `None` while the session is busy.
    pub idle: Option<Duration>,
}

impl<D: Dial> Session<D> {
    pub fn new(server: Arc<D>, session_key: SessionKey, aborted: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            server,
            session_key,
            usage: Mutex::new(Usage {
                leases: 0,
                calls: 0,
                last_used: Instant::now(),
                is_in_table: true,
            }),
            vacancy: Notify::new(),
            evicted: aborted.child_token(),
            aborted,
            connection: SetOnce::new(),
            needs_probe: AtomicBool::new(false),
            woken: Notify::new(),
            created: Instant::now(),
        })
    }

    /// The span has no parent, because a session outlives the call that opened it.
    pub fn log_span(&self) -> tracing::Span {
        let scope = &self.session_key.scope;
        let server = &self.server.metrics().name;
        tracing::debug_span!(parent: None, "session", server, user = scope.user(), thread = scope.thread())
    }

    fn open_connection(&self) -> Option<&Arc<D::Connection>> {
        self.connection.get()?.as_ref().ok()
    }

    pub fn is_lost(&self) -> bool {
        self.open_connection()
            .is_some_and(|connection| connection.is_lost())
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let usage = self.usage.lock();
        (usage.leases == 0).then_some(usage.last_used)
    }

    /// Wakes the session's task, so that it checks its limits, leases and probe flag again.
    pub fn wake(&self) {
        self.woken.notify_one();
    }

    /// Waits until a lease ends or the session is evicted.
    pub async fn vacancy(&self) {
        self.evicted
            .run_until_cancelled(self.vacancy.notified())
            .await;
    }

    pub fn info(&self) -> SessionInfo<D> {
        let idle = self.idle_since().map(|since| since.elapsed());
        SessionInfo {
            server: self.server.clone(),
            session_key: self.session_key.clone(),
            connection: self.open_connection().cloned(),
            calls: self.usage.lock().calls,
            age: self.created.elapsed(),
            idle,
        }
    }

    /// The session's task: dials, serves until the session is evicted or lost, waits for the
    /// remaining leases, and closes the connection.
    pub async fn run(self: Arc<Self>, pool: Arc<Pool<D>>) {
        let closed = || Failure::unavailable("its session was closed while it opened");
        let dialed = self
            .evicted
            .run_until_cancelled(Box::pin(self.server.clone().dial(self.session_key.clone())))
            .await;
        let connection = match dialed.unwrap_or_else(|| Err(closed())) {
            Ok(connection) => Arc::new(connection),
            Err(failure) => {
                pool.remove(&mut pool.table.lock(), &self, None);
                let _ = self.connection.set(Err(failure));
                return;
            }
        };
        if self.evicted.is_cancelled() {
            let _ = self.connection.set(Err(closed()));
        } else {
            let _ = self.connection.set(Ok(connection.clone()));
        }

        let reason = tokio::select! {
            () = self.evicted.cancelled() => None,
            () = connection.lost() => Some(Eviction::Disconnected),
            () = self.monitor(&pool, &connection) => None,
        };
        pool.remove(&mut pool.table.lock(), &self, reason);
        // Let the remaining leases end, unless the session is aborted.
        while self.idle_since().is_none() {
            let woken = self
                .aborted
                .run_until_cancelled(self.woken.notified())
                .await;
            if woken.is_none() {
                break;
            }
        }
        connection.close().await;
    }

    /// Watches the session until it is unresponsive or has been idle too long, then evicts it and
    /// returns.
    async fn monitor(&self, pool: &Pool<D>, connection: &D::Connection) {
        loop {
            let limits = self.server.limits();
            let has_probe_failed = self.needs_probe.swap(false, Ordering::Relaxed)
                && !Box::pin(connection.probe(limits.connect_timeout)).await;
            // The table stays locked from the check to the eviction, so no call can begin between.
            let idle_until = {
                let table = &mut *pool.table.lock();
                let idle_until =
                    self.idle_since().unwrap_or_else(Instant::now) + limits.idle_timeout;
                let is_unresponsive = has_probe_failed && self.usage.lock().calls == 0;
                if is_unresponsive {
                    pool.remove(table, self, Some(Eviction::Unresponsive));
                    return;
                }
                if idle_until <= Instant::now() {
                    pool.remove(table, self, Some(Eviction::Idle));
                    return;
                }
                idle_until
            };
            tokio::select! {
                () = sleep_until(idle_until) => {}
                () = self.woken.notified() => {}
            }
        }
    }
}

/// Keeps a session busy until it is dropped.
pub struct Lease<D: Dial = Upstream> {
    connection: Arc<D::Connection>,
    guard: LeaseGuard<D>,
}

/// Releases a lease when dropped. The guard exists before the connection is open, so a caller that
/// is cancelled while it waits still releases its lease.
struct LeaseGuard<D: Dial> {
    pool: Arc<Pool<D>>,
    session: Arc<Session<D>>,
    kind: LeaseKind,
}

impl<D: Dial> Lease<D> {
    /// Takes over a lease that the pool has counted, and waits for the session's connection.
    pub(super) async fn when_open(
        pool: Arc<Pool<D>>,
        session: Arc<Session<D>>,
        kind: LeaseKind,
    ) -> Result<Self, Failure> {
        let guard = LeaseGuard {
            pool,
            session,
            kind,
        };
        let connection = guard.session.connection.wait().await.clone()?;
        Ok(Self { connection, guard })
    }

    /// Reports that a request timed out, which has the session probed.
    pub fn request_probe(&self) {
        self.guard
            .session
            .needs_probe
            .store(true, Ordering::Relaxed);
        self.guard.session.wake();
    }

    /// Completes when the session is evicted. The holder of a long-lived lease must then drop it,
    /// or the session would never close.
    pub async fn evicted(&self) {
        self.guard.session.evicted.cancelled().await;
    }
}

impl<D: Dial> Deref for Lease<D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        &self.connection
    }
}

impl<D: Dial> Drop for LeaseGuard<D> {
    fn drop(&mut self) {
        self.pool.release(&self.session, self.kind);
    }
}
