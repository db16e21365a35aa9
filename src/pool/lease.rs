//! The right to use a session for a while.

use std::ops::Deref;
use std::sync::Arc;

use super::{Dial, Pool, Session, SessionId};
use crate::caller::Owner;
use crate::wire::Failure;

/// What a lease is for, which decides how it competes for the pool's capacity.
#[derive(Clone, PartialEq, Eq)]
pub enum LeaseKind {
    /// Counts toward the session's limit of concurrent calls, and toward this user's.
    Call(Owner),
    /// Keeps the session busy without counting as a call.
    KeepOpen,
    /// For a refresh that nobody waits for. It neither waits for room nor evicts any session.
    Optional,
}

impl LeaseKind {
    pub(super) fn may_wait(&self) -> bool {
        matches!(self, Self::Call(_) | Self::KeepOpen)
    }
}

/// Keeps a session busy until it is dropped.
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
    ) -> Result<Self, Failure> {
        let guard = LeaseGuard {
            pool,
            session,
            kind,
        };
        let connection = guard.session.connection().await?;
        Ok(Self { connection, guard })
    }

    pub fn session_id(&self) -> SessionId {
        self.guard.session.id
    }

    /// Reports that a request timed out, which has the session probed.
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
