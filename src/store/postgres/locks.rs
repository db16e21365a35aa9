//! Locks that hold across machines. Each is a row that its holder keeps renewing, so a process that
//! hangs loses its locks as it loses its lease.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::leases::LEASE_TIME;
use super::{Parameters, Postgres};
use crate::store::error::{Cause, StoreError};
use crate::store::key::RecordKey;
use crate::store::traits::LockGuard;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);

struct Lock {
    database: Arc<Postgres>,
    key: Vec<u8>,
    /// Tells this attempt's row from any other's.
    holder: i64,
}

pub async fn acquire(database: Arc<Postgres>, key: &RecordKey) -> Result<LockGuard, StoreError> {
    let lock = Lock {
        key: Sha256::digest(format!("{}\0{}", database.state, key.identity())).to_vec(),
        holder: i64::from_ne_bytes(crate::platform::random()),
        database,
    };
    let (guard, dropped) = oneshot::channel::<()>();
    let (sender, acquired) = oneshot::channel();
    // In a task of its own, so that the lock is released even if nobody waits for it any more.
    tokio::spawn(lock.hold(sender, dropped));
    acquired.await.or(Err(Cause::ThreadEnded))??;
    Ok(Box::new(guard))
}

impl Lock {
    async fn hold(
        self,
        acquired: oneshot::Sender<Result<(), StoreError>>,
        mut dropped: oneshot::Receiver<()>,
    ) {
        let mut taken = self.take().await;
        while matches!(taken, Ok(false)) && !acquired.is_closed() {
            sleep(POLL_INTERVAL).await;
            taken = self.take().await;
        }
        let _ = acquired.send(taken.map(drop));
        while timeout(RENEW_INTERVAL, &mut dropped).await.is_err() {
            let _ = self.take().await;
        }
        self.release().await;
    }

    /// Takes the lock if it is free, and renews it if it is held already.
    async fn take(&self) -> Result<bool, StoreError> {
        const SQL: &str = "INSERT INTO mcp_sidecar_locks AS old VALUES ($1, $2, now() + make_interval(secs => $3))
            ON CONFLICT (key) DO UPDATE SET holder = $2, expires_at = excluded.expires_at
            WHERE old.holder = $2 OR old.expires_at < now() RETURNING 1";
        let values: Parameters = &[&self.key, &self.holder, &LEASE_TIME.as_secs_f64()];
        Ok(!self.database.query(SQL, values).await?.is_empty())
    }

    /// This also removes the rows that dead processes have left.
    async fn release(&self) {
        const SQL: &str = "DELETE FROM mcp_sidecar_locks
            WHERE (key = $1 AND holder = $2) OR expires_at < now() - interval '1 hour'";
        let _ = self.database.query(SQL, &[&self.key, &self.holder]).await;
    }
}
