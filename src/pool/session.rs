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

pub(super) struct Session<D: Dial> {
    pub server: Arc<D>,
    pub session_key: SessionKey,
    pub usage: Mutex<Usage>,
    /// Signalled when a lease ends.
    pub vacancy: Notify,
    /// It takes no new leases.
    pub evicted: CancellationToken,
    /// It doesn't wait for its leases either.
    pub aborted: CancellationToken,
    connection: SetOnce<Result<Arc<D::Connection>, Failure>>,
    is_suspect: AtomicBool,
    nudged: Notify,
    created: Instant,
}

pub(super) struct Usage {
    pub leases: usize,
    pub calls: usize,
    pub last_used: Instant,
    pub is_listed: bool,
}

pub struct SessionInfo<D: Dial> {
    pub server: Arc<D>,
    pub session_key: SessionKey,
    /// `None` while it opens.
    pub connection: Option<Arc<D::Connection>>,
    pub calls: usize,
    pub age: Duration,
    /// `None` while it is busy.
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
                is_listed: true,
            }),
            vacancy: Notify::new(),
            evicted: aborted.child_token(),
            aborted,
            connection: SetOnce::new(),
            is_suspect: AtomicBool::new(false),
            nudged: Notify::new(),
            created: Instant::now(),
        })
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

    /// Has the session's task take another look.
    pub fn nudge(&self) {
        self.nudged.notify_one();
    }

    pub async fn vacancy(&self) {
        self.evicted
            .run_until_cancelled(self.vacancy.notified())
            .await;
    }

    pub fn info(&self) -> SessionInfo<D> {
        let idle = self.idle_since().map(|since| since.elapsed());
        let (server, session_key, connection) = (
            self.server.clone(),
            self.session_key.clone(),
            self.open_connection().cloned(),
        );
        SessionInfo {
            server,
            session_key,
            connection,
            calls: self.usage.lock().calls,
            age: self.created.elapsed(),
            idle,
        }
    }

    pub async fn live(self: Arc<Self>, pool: Arc<Pool<D>>) {
        let closed = || Failure::unavailable("its session was closed while it opened");
        let dialed = self
            .evicted
            .run_until_cancelled(Box::pin(self.server.clone().dial(self.session_key.clone())))
            .await;
        let connection = match dialed.unwrap_or_else(|| Err(closed())) {
            Ok(connection) => Arc::new(connection),
            Err(failure) => {
                pool.remove(&mut pool.table.lock(), &self, None);
                return drop(self.connection.set(Err(failure)));
            }
        };
        let _ = self.connection.set(if self.evicted.is_cancelled() {
            Err(closed())
        } else {
            Ok(connection.clone())
        });

        let reason = tokio::select! {
            () = self.evicted.cancelled() => None,
            () = connection.lost() => Some(Eviction::Disconnected),
            () = self.tend(&pool, &connection) => None,
        };
        pool.remove(&mut pool.table.lock(), &self, reason);
        while self.idle_since().is_none()
            && self
                .aborted
                .run_until_cancelled(self.nudged.notified())
                .await
                .is_some()
        {}
        connection.close().await;
    }

    /// Returns once it has evicted the session as idle or unresponsive.
    async fn tend(&self, pool: &Pool<D>, connection: &D::Connection) {
        loop {
            let limits = self.server.limits();
            let is_silent = self.is_suspect.swap(false, Ordering::Relaxed)
                && !Box::pin(connection.probe(limits.connect_timeout)).await;
            // Decided under the table's lock, so no call can begin in between.
            let idle_until = {
                let table = &mut *pool.table.lock();
                let idle_until =
                    self.idle_since().unwrap_or_else(Instant::now) + limits.idle_timeout;
                let is_unresponsive = is_silent && self.usage.lock().calls == 0;
                if is_unresponsive || idle_until <= Instant::now() {
                    pool.remove(
                        table,
                        self,
                        Some(if is_unresponsive {
                            Eviction::Unresponsive
                        } else {
                            Eviction::Idle
                        }),
                    );
                    return;
                }
                idle_until
            };
            tokio::select! {
                () = sleep_until(idle_until) => {}
                () = self.nudged.notified() => {}
            }
        }
    }
}

/// Keeps a session busy until it is dropped.
pub struct Lease<D: Dial = Upstream> {
    connection: Arc<D::Connection>,
    hold: Hold<D>,
}

struct Hold<D: Dial> {
    pool: Arc<Pool<D>>,
    session: Arc<Session<D>>,
    kind: LeaseKind,
}

impl<D: Dial> Lease<D> {
    pub(super) async fn when_open(
        pool: Arc<Pool<D>>,
        session: Arc<Session<D>>,
        kind: LeaseKind,
    ) -> Result<Self, Failure> {
        let hold = Hold {
            pool,
            session,
            kind,
        };
        let connection = hold.session.connection.wait().await.clone()?;
        Ok(Self { connection, hold })
    }

    /// A request timed out, so the session is to be probed.
    pub fn suspect(&self) {
        self.hold.session.is_suspect.store(true, Ordering::Relaxed);
        self.hold.session.nudge();
    }

    /// A standing lease must end when this completes, or the session would never close.
    pub async fn evicted(&self) {
        self.hold.session.evicted.cancelled().await;
    }
}

impl<D: Dial> Deref for Lease<D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        &self.connection
    }
}

impl<D: Dial> Drop for Hold<D> {
    fn drop(&mut self) {
        self.pool.release(&self.session, self.kind);
    }
}
