//! One pooled connection's life.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Dial, Pool, Poolable, SessionEnd};
use crate::caller::Owner;
use crate::scope::{KeySlot, Scope, SessionKey};
use crate::telemetry::id::SessionId;
use crate::telemetry::metrics::Eviction;
use crate::wire::Failure;

/// The state that a session's task shares with the pool and with the session's leases.
pub(super) struct Session<D: Dial> {
    pub id: SessionId,
    pub server: Arc<D>,
    key: KeySlot,
    pub usage: Mutex<Usage>,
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
    /// Whether the session is past `maxLifetime`, and so goes when it next has no call.
    pub has_expired: bool,
}

/// A session's state at one moment, for reports.
pub struct SessionInfo<D: Dial> {
    pub id: SessionId,
    pub server: Arc<D>,
    /// `None` for a warm session.
    pub key: Option<SessionKey>,
    /// `None` while the session is opening.
    pub connection: Option<Arc<D::Connection>>,
    pub calls: usize,
    pub age: Duration,
    /// `None` while the session is busy.
    pub idle: Option<Duration>,
}

impl<D: Dial> SessionInfo<D> {
    pub fn scope(&self) -> Option<&Scope> {
        Some(&self.key.as_ref()?.scope)
    }

    pub fn is_of(&self, owner: &Owner) -> bool {
        self.scope().is_some_and(|scope| scope.owner() == *owner)
    }
}

impl<D: Dial> Session<D> {
    pub fn new(server: Arc<D>, key: KeySlot, aborted: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            id: SessionId::random(),
            server,
            key,
            usage: Mutex::new(Usage {
                leases: 0,
                calls: 0,
                last_used: Instant::now(),
                is_in_table: true,
                has_expired: false,
            }),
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
        let scope = self.key().map(|key| &key.scope);
        let server = &self.server.metrics().name;
        tracing::debug_span!(parent: None, "session", server, tenant = scope.and_then(Scope::tenant), user = scope.map(Scope::user), thread = scope.map(Scope::thread))
    }

    /// `None` while the session is warm.
    pub fn key(&self) -> Option<&SessionKey> {
        self.key.get()
    }

    /// Gives a warm session to a scope.
    pub fn assign(&self, key: &SessionKey) {
        self.key.get_or_init(|| key.clone());
    }

    pub fn owner(&self) -> Owner {
        self.key()
            .map_or_else(|| Scope::default().owner(), |key| key.scope.owner())
    }

    /// Waits for the result of the dial.
    pub async fn connection(&self) -> Result<Arc<D::Connection>, Failure> {
        self.connection.wait().await.clone()
    }

    pub fn is_open(&self) -> bool {
        self.live_connection().is_some()
    }

    pub fn live_connection(&self) -> Option<&Arc<D::Connection>> {
        self.open_connection().filter(|it| !it.is_lost())
    }

    fn open_connection(&self) -> Option<&Arc<D::Connection>> {
        self.connection.get()?.as_ref().ok()
    }

    pub fn is_lost(&self) -> bool {
        self.open_connection().is_some_and(|it| it.is_lost())
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let usage = self.usage.lock();
        (usage.leases == 0).then_some(usage.last_used)
    }

    /// Wakes the session's task, so that it checks its limits, leases and probe flag again.
    pub fn wake(&self) {
        self.woken.notify_one();
    }

    pub fn request_probe(&self) {
        self.needs_probe.store(true, Ordering::Relaxed);
        self.wake();
    }

    /// Tells the server that the session has left the table.
    pub fn report_removal(&self, reason: Option<Eviction>) {
        let metrics = self.server.metrics();
        metrics.sessions.dec();
        let connection = self.open_connection();
        let end = reason.map(|reason| {
            metrics.evicted(reason);
            SessionEnd {
                reason,
                age: self.created.elapsed(),
                pid: connection.and_then(|it| it.pid()),
                has_answered_a_call: connection.is_some_and(|it| it.has_answered_a_call()),
            }
        });
        self.server.session_removed(self.key(), end);
    }

    pub fn info(&self) -> SessionInfo<D> {
        let idle = self.idle_since().map(|since| since.elapsed());
        SessionInfo {
            id: self.id,
            server: self.server.clone(),
            key: self.key().cloned(),
            connection: self.open_connection().cloned(),
            calls: self.usage.lock().calls,
            age: self.created.elapsed(),
            idle,
        }
    }

    /// The session's task: dials, serves until the session is evicted or lost, waits for the
    /// remaining leases, and closes the connection.
    pub async fn run(self: Arc<Self>, pool: Arc<Pool<D>>, launch: Option<D::Launch>) {
        let closed = || Failure::unavailable("its session was closed while it opened");
        let dialing = Box::pin(self.dial(&pool, launch));
        let dialed = self.evicted.run_until_cancelled(dialing).await;
        let connection = match dialed.unwrap_or_else(|| Err(closed())) {
            Ok(connection) => connection,
            Err(failure) => {
                pool.change(|table| table.remove(&self, None));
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
        pool.change(|table| table.remove(&self, reason));
        // Let the remaining leases end, unless the session is aborted.
        while self.idle_since().is_none() && !self.aborted.is_cancelled() {
            let woken = self.woken.notified();
            self.aborted.run_until_cancelled(woken).await;
        }
        pool.wait_for_own_round().await;
        connection.close().await;
    }

    /// Opens the connection. A process first waits for its turn to start.
    async fn dial(
        &self,
        pool: &Pool<D>,
        launch: Option<D::Launch>,
    ) -> Result<Arc<D::Connection>, Failure> {
        let dial = || self.server.clone().dial(self.key.clone(), launch);
        if !self.server.starts_processes() {
            return dial().await;
        }
        let mut next_turn = pool.starts.enter(self.owner());
        if let Ok(turn) = next_turn.try_recv() {
            return turn.run(dial()).await;
        }
        let waiting = self.server.metrics().enter_queue();
        let turn = next_turn.await.expect("the pool outlives its sessions");
        drop(waiting);
        // A start that has failed meanwhile shows that this one would too.
        self.server.check(self.key())?;
        turn.run(dial()).await
    }

    /// Watches the session until it is unresponsive, idle for too long or too old. Then it evicts
    /// the session, whose calls in flight still get their time.
    async fn monitor(&self, pool: &Pool<D>, connection: &D::Connection) {
        loop {
            let timeout = self.server.limits().connect_timeout;
            if self.needs_probe.swap(false, Ordering::Relaxed)
                && !Box::pin(connection.probe(timeout)).await
            {
                return pool.change(|table| table.remove(self, Some(Eviction::Unresponsive)));
            }
            // The table stays locked from the check to the eviction, so no call can begin between.
            let checked = pool.change(|table| {
                self.check_age()
                    .inspect_err(|&reason| table.remove(self, Some(reason)))
            });
            let Ok(next_check) = checked else { return };
            tokio::select! {
                () = sleep_until(next_check) => {}
                () = self.woken.notified() => {}
            }
        }
    }

    /// Returns when to check again, or else why the session must go now.
    fn check_age(&self) -> Result<Instant, Eviction> {
        let limits = self.server.limits();
        let now = Instant::now();
        let mut usage = self.usage.lock();
        let expiry = limits.max_lifetime.map(|lifetime| self.created + lifetime);
        usage.has_expired = expiry.is_some_and(|expiry| expiry <= now);
        // A subscription would keep it for ever, and moves to the next session by itself.
        if usage.has_expired && usage.calls == 0 {
            return Err(Eviction::Lifetime);
        }
        // A warm session is meant to wait unused.
        let is_idle = usage.leases == 0 && self.key().is_some();
        let idle_until =
            if is_idle { usage.last_used } else { now } + self.server.idle_timeout(self.key());
        if idle_until <= now {
            return Err(Eviction::Idle);
        }
        Ok(match expiry {
            Some(expiry) if expiry > now => expiry.min(idle_until),
            _ => idle_until,
        })
    }
}
