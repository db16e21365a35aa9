//! Locks that hold across machines, as advisory locks of the control connection.
//!
//! They are polled for and not waited for, so that any number of them share that one connection.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::Postgres;
use crate::store::error::StoreError;
use crate::store::key::RecordKey;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The lock is released when this is dropped, or when the connection ends.
pub struct AdvisoryLock {
    id: i64,
    client: Arc<Client>,
    taken_here: Arc<Mutex<HashSet<i64>>>,
    may_be_held: bool,
}

pub async fn acquire(database: &Postgres, key: &RecordKey) -> Result<AdvisoryLock, StoreError> {
    let digest = Sha256::digest(format!("{}\0{}", database.state, key.identity()));
    let id = i64::from_be_bytes(std::array::from_fn(|index| digest[index]));
    loop {
        if let Some(lock) = try_acquire(database, id).await? {
            return Ok(lock);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn try_acquire(database: &Postgres, id: i64) -> Result<Option<AdvisoryLock>, StoreError> {
    let client = database.control_connection()?;
    // PostgreSQL would grant a lock again to the connection that has it.
    if !database.locks.lock().insert(id) {
        return Ok(None);
    }
    // The guard is made first, so that a lock is released even if nobody waits for the answer.
    let mut lock = AdvisoryLock {
        id,
        client,
        taken_here: database.locks.clone(),
        may_be_held: true,
    };
    let answer = lock
        .client
        .query_typed_one("SELECT pg_try_advisory_lock($1)", &[(&id, Type::INT8)])
        .await?;
    lock.may_be_held = answer.try_get(0)?;
    Ok(lock.may_be_held.then_some(lock))
}

impl Drop for AdvisoryLock {
    fn drop(&mut self) {
        let (id, may_be_held) = (self.id, self.may_be_held);
        let (client, taken_here) = (self.client.clone(), self.taken_here.clone());
        tokio::spawn(async move {
            if may_be_held {
                let _ = client
                    .query_typed("SELECT pg_advisory_unlock($1)", &[(&id, Type::INT8)])
                    .await;
            }
            taken_here.lock().remove(&id);
        });
    }
}
