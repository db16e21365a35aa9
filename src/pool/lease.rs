//! The right to use a session for a while.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::{CallEvent, Dial, LeaseKind, Pool, Session, SessionId, SessionTrace};
use crate::telemetry::record::Stage;
use crate::wire::Failure;

/// Keeps a session busy until it is dropped, and derefs to its connection.
///
/// A lease is not exclusive: MCP requests have ids, so many calls share a session. It counts against
/// the limits on calls, and keeps the session from being closed as idle. The session can still be
/// lost, as when its process dies, and the holder then asks for another.
pub struct Lease<D: Dial> {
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
        on_wait: impl Fn(Stage),
    ) -> Result<Self, Failure> {
        let guard = LeaseGuard {
            pool,
            session,
            kind,
        };
        if !guard.session.is_open() {
            Box::pin(guard.session.follow_dial(on_wait)).await;
        }
        let connection = guard.session.connection().await?;
        Ok(Self { connection, guard })
    }

    pub fn session_id(&self) -> SessionId {
        self.guard.session.id
    }

    pub fn trace(&self) -> &SessionTrace {
        &self.guard.session.trace
    }

    /// Reports how the call is going, from which the pool learns what a stateless server can take.
    pub fn report(&self, event: CallEvent) {
        let LeaseGuard { session, kind, .. } = &self.guard;
        if let (Some(concurrency), LeaseKind::Call(call)) = (session.server.concurrency(), kind) {
            session.workload.lock().follow(call, event, concurrency);
        }
    }

    /// Keeps the session busy until the task has `ended`, for at most its `ttl`.
    pub fn hold_for_task(&self, ttl: Duration, ended: impl Future + Send + 'static) {
        let LeaseGuard { pool, session, .. } = &self.guard;
        pool.change(|table| table.count_lease(session, &LeaseKind::Task));
        session.workload.lock().keep_for(ttl);
        let guard = LeaseGuard {
            pool: pool.clone(),
            session: session.clone(),
            kind: LeaseKind::Task,
        };
        tokio::spawn(async move {
            let running = tokio::time::timeout(ttl, ended);
            guard.session.evicted.run_until_cancelled(running).await;
            drop(guard);
        });
    }

    /// Reports that a request timed out or was given up, which has the session probed.
    pub fn request_probe(&self) {
        self.guard.session.request_probe();
    }

    /// Completes when the session is evicted. The holder of a long-lived lease must then drop it,
    /// or the session would never close.
    pub async fn evicted(&self) {
        self.guard.session.evicted.cancelled().await;
    }
}

impl<D: Dial> Deref for Lease<D> {
    type Target = Arc<D::Connection>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl<D: Dial> Drop for LeaseGuard<D> {
    fn drop(&mut self) {
        self.pool
            .change(|table| table.release(&self.session, &self.kind));
    }
}
