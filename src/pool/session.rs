//! One pooled connection's life.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::workload::Workload;
use super::{Dial, Pool, Poolable, SessionEnd, SessionTrace};
use crate::caller::Owner;
use crate::scope::{KeySlot, Scope, SessionKey};
use crate::telemetry::id::SessionId;
use crate::telemetry::metrics::Eviction;
use crate::telemetry::record::Stage;
use crate::wire::Failure;

/// A server may have any time to start, but one that has started must show life sooner. A tool that
/// blocks, and that has been cancelled, gets this long to finish its work.
const LONGEST_PROBE: Duration = Duration::from_secs(300);

/// The state that a session's task shares with the pool and with the session's leases.
pub(super) struct Session<D: Dial> {
    pub id: SessionId,
    pub server: Arc<D>,
    key: KeySlot,
    pub usage: Mutex<Usage>,
    /// Stays empty unless it is a stateless server's process.
    pub workload: Mutex<Workload>,
    pub trace: SessionTrace,
    /// Cancelled when the session stops taking new leases.
    pub evicted: CancellationToken,
    /// Cancelled when the session must close without waiting for its leases. This also cancels
    /// `evicted`.
    pub aborted: CancellationToken,
    /// What the dial is doing.
    dial_stage: watch::Sender<Stage>,
    /// The result of the dial, once it has ended.
    connection: SetOnce<Result<Arc<D::Connection>, Failure>>,
    /// Set when a request was given up, so that the task checks whether the server is alive.
    needs_probe: AtomicBool,
    woken: Notify,
    created: Instant,
}

/// How a session is being used. It changes only under the lock of the pool's table.
pub(super) struct Usage {
    pub leases: usize,
    /// How many of the leases are for calls.
    pub calls: usize,
    /// How many of the leases are for tasks.
    pub tasks: usize,
    pub last_used: Instant,
    pub is_in_table: bool,
    /// Whether it counts under the limits on sessions, as all but sessionless connections do.
    pub takes_place: bool,
    /// Set if the session is too old or too large, and so goes as soon as no work needs it.
    pub is_due: Option<Eviction>,
    /// Its processes' PSS. `None` until they have been measured.
    pub memory: Option<u64>,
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
    pub memory: Option<u64>,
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
        let id = SessionId::random();
        let takes_place = !key.get().is_some_and(|key| server.is_sessionless(key));
        Arc::new(Self {
            id,
            server,
            key,
            usage: Mutex::new(Usage {
                leases: 0,
                calls: 0,
                tasks: 0,
                last_used: Instant::now(),
                is_in_table: false,
                takes_place,
                is_due: None,
                memory: None,
            }),
            workload: Mutex::default(),
            trace: SessionTrace {
                id,
                end: Arc::default(),
            },
            evicted: aborted.child_token(),
            aborted,
            dial_stage: watch::Sender::new(Stage::Connect),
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

    /// Waits until the dial has ended, and tells `on_wait` of each stage that it is in.
    pub async fn follow_dial(&self, on_wait: impl Fn(Stage)) {
        let mut stage = self.dial_stage.subscribe();
        loop {
            on_wait(*stage.borrow_and_update());
            tokio::select! {
                biased;
                _ = stage.changed() => {}
                _ = self.connection.wait() => return,
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.live_connection().is_some()
    }

    pub fn live_connection(&self) -> Option<&Arc<D::Connection>> {
        self.open_connection().filter(|it| !it.is_lost())
    }

    pub fn pid(&self) -> Option<u32> {
        self.open_connection()?.pid()
    }

    pub fn has_answered_a_call(&self) -> bool {
        self.open_connection()
            .is_some_and(|it| it.has_answered_a_call())
    }

    pub fn is_stateless_process(&self) -> bool {
        self.server.concurrency().is_some()
    }

    pub fn takes_place(&self) -> bool {
        self.usage.lock().takes_place
    }

    /// Why it must be replaced now, if it must. A stateless process finishes its calls beside its
    /// successor. A subscription would keep it for ever, and moves on by itself.
    pub fn must_go(&self) -> Option<Eviction> {
        let usage = self.usage.lock();
        let is_needed = usage.tasks > 0 || (usage.calls > 0 && !self.is_stateless_process());
        usage.is_due.filter(|_| !is_needed)
    }

    pub fn set_memory(&self, bytes: Option<u64>) {
        let before = std::mem::replace(&mut self.usage.lock().memory, bytes);
        let growth = bytes.unwrap_or(0) as i64 - before.unwrap_or(0) as i64;
        self.server.metrics().memory.add(growth);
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
        let end = reason.map(|reason| {
            let _ = self.trace.end.set(reason);
            self.server.metrics().evicted(reason);
            SessionEnd {
                reason,
                age: self.created.elapsed(),
                pid: self.pid(),
                has_answered_a_call: self.has_answered_a_call(),
            }
        });
        self.server.session_removed(self.key(), end);
    }

    pub fn info(&self) -> SessionInfo<D> {
        let idle = self.idle_since().map(|since| since.elapsed());
        let usage = self.usage.lock();
        SessionInfo {
            id: self.id,
            server: self.server.clone(),
            key: self.key().cloned(),
            connection: self.open_connection().cloned(),
            calls: usage.calls,
            memory: usage.memory,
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
        pool.change(|table| table.opened(&self, &connection));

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
        pool.pace().await;
        connection.close().await;
        pool.change(|table| table.closed(&self));
    }

    /// Opens the connection. A process first waits for its turn to start.
    async fn dial(
        &self,
        pool: &Pool<D>,
        launch: Option<D::Launch>,
    ) -> Result<Arc<D::Connection>, Failure> {
        let dial = || self.server.clone().dial(self.key.clone(), launch);
        if !self.server.takes_turns_to_start() {
            return dial().await;
        }
        let mut next_permit = pool.starts.enter(self.owner());
        if let Ok(permit) = next_permit.try_recv() {
            return permit.run(dial()).await;
        }
        let waiting = self.server.metrics().enter_queue();
        self.dial_stage.send_replace(Stage::StartQueue);
        let permit = next_permit.await.expect("the pool outlives its sessions");
        self.dial_stage.send_replace(Stage::Connect);
        drop(waiting);
        // A start that has failed meanwhile shows that this one would too.
        self.server.check(self.key())?;
        permit.run(dial()).await
    }

    /// Watches the session until it is unresponsive, idle for too long or too old. Then it evicts
    /// the session, whose calls in flight still get their time.
    async fn monitor(&self, pool: &Pool<D>, connection: &D::Connection) {
        loop {
            let timeout = self.server.limits().connect_timeout.min(LONGEST_PROBE);
            if self.needs_probe.swap(false, Ordering::Relaxed) {
                if !Box::pin(connection.probe(timeout)).await {
                    return pool.change(|table| table.remove(self, Some(Eviction::Unresponsive)));
                }
                self.workload.lock().is_suspect = false;
            }
            // The table stays locked from the check to the eviction, so no call can begin between.
            let checked = pool.change(|table| {
                self.check_age(table.idle_timeout(self))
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
    fn check_age(&self, idle_timeout: IdleTimeout) -> Result<Instant, Eviction> {
        let now = Instant::now();
        let lifetime = self.server.limits().max_lifetime;
        let expiry = lifetime.map(|lifetime| self.created + lifetime);
        {
            // A reload may have given it more time.
            let is_due = &mut self.usage.lock().is_due;
            is_due.take_if(|reason| *reason == Eviction::Lifetime);
            *is_due = is_due.or(expiry.filter(|&it| it <= now).map(|_| Eviction::Lifetime));
        }
        if let Some(reason) = self.must_go() {
            return Err(reason);
        }
        let idle_until = match idle_timeout {
            IdleTimeout::After(timeout) => self.idle_since().unwrap_or(now) + timeout,
            IdleTimeout::NotFor(time) => now + time,
        };
        if idle_until <= now {
            return Err(Eviction::Idle);
        }
        Ok(match expiry {
            Some(expiry) if expiry > now => expiry.min(idle_until),
            _ => idle_until,
        })
    }
}

/// When an unused session is closed.
pub(super) enum IdleTimeout {
    After(Duration),
    /// It is meant to wait unused. That is to be checked again after this long.
    NotFor(Duration),
}
