//! Notes in the store which calls have been detached, and not yet collected.
//!
//! Their results are only in memory. If a retry reaches the next process or another replica, the
//! note keeps it from running the tool a second time unawares.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::left::RESULT_TTL;
use crate::relay::idempotency::ImpliedKey;
use crate::relay::resets::STORE_WAIT;
use crate::store::{Store, Table};

/// A note stays behind only if its caller never returns.
const MAX_NOTES: u32 = 16_384;
const WRITES_PER_TRIM: u32 = 256;

pub struct DetachedCalls {
    table: Table,
    /// Random. This process knows of its own calls without their notes.
    process: u64,
}

/// This is the stored format.
#[derive(Serialize, Deserialize)]
struct Note {
    process: u64,
    began: SystemTime,
    expires: SystemTime,
}

impl DetachedCalls {
    pub fn new(store: &Store) -> Self {
        Self {
            table: store.detached.clone(),
            process: fastrand::u64(..),
        }
    }

    pub async fn mark(&self, key: &ImpliedKey, began: SystemTime) {
        let note = Note {
            process: self.process,
            began,
            expires: SystemTime::now() + RESULT_TTL,
        };
        let table = self.table.of(&key.owner);
        let _ = timeout(STORE_WAIT, table.put(&key.record_name(), &note)).await;
        if fastrand::u32(..WRITES_PER_TRIM) == 0 {
            tokio::spawn(async move { table.trim(MAX_NOTES).await });
        }
    }

    pub async fn unmark(&self, key: &ImpliedKey) {
        let table = self.table.of(&key.owner);
        let _ = timeout(STORE_WAIT, table.remove(&key.record_name())).await;
    }

    /// If another process has detached this call, returns when it began, and forgets it.
    pub async fn take_orphan(&self, key: &ImpliedKey) -> Option<SystemTime> {
        let table = self.table.of(&key.owner);
        let reading = timeout(STORE_WAIT, table.get::<Note>(&key.record_name())).await;
        let note = reading.ok()?.ok()??;
        if note.process == self.process {
            return None;
        }
        self.unmark(key).await;
        (SystemTime::now() < note.expires).then_some(note.began)
    }
}
