//! The idempotency keys of calls that may have run, and their results.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::Instant;

use super::cipher::Cipher;
use super::error::StoreError;
use super::key::{RecordKey, owner_text};
use super::traits::{CallKey, CallStore, NewCall};
use crate::caller::Owner;
use crate::config::Idempotency;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
const OUTAGE_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Without a file, results are kept in memory, which has less room.
const MAX_BYTES_IN_MEMORY: u64 = 64 << 20;

pub struct Calls {
    rows: Arc<dyn CallStore>,
    cipher: Cipher,
    is_in_memory: bool,
    /// The size of all results when they were last measured, and of those that have come since.
    /// Measuring reads every row, so it is done only when this passes the limit.
    bytes_at_most: AtomicU64,
    overfull: Notify,
}

/// What is stored for a key.
pub struct StoredCall {
    pub fingerprint: Vec<u8>,
    pub end: StoredEnd,
}

pub enum StoredEnd {
    /// The call is under way in some process, or was when that process died.
    Open,
    Dropped,
    Result(StoredResult),
}

pub struct StoredResult {
    pub bytes: Vec<u8>,
    pub version: ResultVersion,
}

/// A result in the form in which it is stored, by which a later round replaces just that one.
#[derive(Clone)]
pub struct ResultVersion(Vec<u8>);

impl Calls {
    pub(super) fn new(rows: Arc<dyn CallStore>, cipher: Cipher, is_in_memory: bool) -> Self {
        const UNKNOWN: u64 = u64::MAX / 2;
        Self {
            rows,
            cipher,
            is_in_memory,
            bytes_at_most: AtomicU64::new(UNKNOWN),
            overfull: Notify::new(),
        }
    }

    pub async fn find(&self, key: CallKey) -> Result<Option<StoredCall>, StoreError> {
        let Some(row) = self.rows.find(key, time_in(Duration::ZERO)).await? else {
            return Ok(None);
        };
        let end = match row.result {
            None => StoredEnd::Open,
            Some(stored) if stored.is_empty() => StoredEnd::Dropped,
            Some(stored) => StoredEnd::Result(StoredResult {
                bytes: self.cipher.decode(&RecordKey::of_call(&key), &stored)?,
                version: ResultVersion(stored),
            }),
        };
        Ok(Some(StoredCall {
            fingerprint: row.fingerprint,
            end,
        }))
    }

    /// Notes that a call is about to be sent, and returns whether it may be. Unless the call is
    /// finished or released, the key is taken for `lifetime`.
    pub async fn claim(
        &self,
        key: CallKey,
        owner: &Owner,
        fingerprint: [u8; 32],
        follows: Option<ResultVersion>,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        let call = NewCall {
            key,
            owner: owner_text(owner),
            fingerprint,
            expires_at: time_in(lifetime),
            follows: follows.map(|version| version.0),
        };
        self.rows.claim(call, time_in(Duration::ZERO)).await
    }

    /// `result` must start as JSON does.
    pub async fn finish(
        &self,
        key: CallKey,
        result: Vec<u8>,
        settings: Idempotency,
    ) -> Result<(), StoreError> {
        let max_bytes = self.max_bytes(settings);
        let stored = match result.len() as u64 <= max_bytes {
            true => self.cipher.encode(&RecordKey::of_call(&key), result),
            false => Vec::new(),
        };
        let size = stored.len() as u64;
        self.rows.finish(key, stored, time_in(settings.ttl)).await?;
        if self.bytes_at_most.fetch_add(size, Ordering::Relaxed) + size > max_bytes {
            self.overfull.notify_one();
        }
        Ok(())
    }

    /// Like [`Self::finish`], but waits a while for a store that is restarting. No new call is claimed
    /// meanwhile, so the results that wait are few.
    pub async fn finish_despite_outage(
        &self,
        key: CallKey,
        result: Vec<u8>,
        settings: Idempotency,
    ) -> Result<(), StoreError> {
        let deadline = Instant::now() + LONGEST_OUTAGE;
        loop {
            match self.finish(key, result.clone(), settings).await {
                Err(_) if Instant::now() < deadline => {
                    tokio::time::sleep(OUTAGE_RETRY_INTERVAL).await
                }
                finished => return finished,
            }
        }
    }

    /// Undoes the claim of a call that was not sent.
    pub async fn release(
        &self,
        key: CallKey,
        follows: Option<ResultVersion>,
        settings: Idempotency,
    ) -> Result<(), StoreError> {
        match follows {
            Some(ResultVersion(stored)) => {
                self.rows.finish(key, stored, time_in(settings.ttl)).await
            }
            None => self.rows.release(key).await,
        }
    }

    /// Her keys stay, so that none of her calls can run twice.
    pub async fn forget_results(&self, owner: &Owner) -> Result<(), StoreError> {
        self.rows.trim_results(Some(owner_text(owner)), 0).await
    }

    /// Removes expired keys, and keeps the results within their room, for ever.
    pub async fn maintain(&self, settings: impl Fn() -> Idempotency) {
        loop {
            let _ = tokio::time::timeout(SWEEP_INTERVAL, self.overfull.notified()).await;
            if let Err(error) = self.sweep(self.max_bytes(settings())).await {
                tracing::debug!("can't sweep the idempotency keys: {error}");
            }
        }
    }

    fn max_bytes(&self, settings: Idempotency) -> u64 {
        match self.is_in_memory {
            true => settings.max_bytes.min(MAX_BYTES_IN_MEMORY),
            false => settings.max_bytes,
        }
    }

    pub(super) async fn sweep(&self, max_bytes: u64) -> Result<(), StoreError> {
        let now = time_in(Duration::ZERO);
        while self.rows.remove_expired(now).await? > 0 {}

        let estimate = self.bytes_at_most.load(Ordering::Relaxed);
        if estimate <= max_bytes {
            return Ok(());
        }
        // Leaving a quarter free puts the next measuring off.
        let target = max_bytes - max_bytes / 4;
        let sizes = self.rows.result_sizes().await?;
        let mut total: u64 = sizes.iter().sum();
        if total > target {
            self.rows
                .trim_results(None, fair_share(sizes, target))
                .await?;
            total = target;
        }
        self.bytes_at_most.fetch_add(total, Ordering::Relaxed);
        self.bytes_at_most.fetch_sub(estimate, Ordering::Relaxed);
        Ok(())
    }
}

/// The most that any owner may keep for all to fit in `room`. Whoever has less loses nothing.
fn fair_share(mut sizes: Vec<u64>, mut room: u64) -> u64 {
    sizes.sort_unstable();
    for (index, &size) in sizes.iter().enumerate() {
        let share = room / (sizes.len() - index) as u64;
        if size > share {
            return share;
        }
        room -= size;
    }
    sizes.last().copied().unwrap_or(0)
}

/// The time after `delay`, in milliseconds since the Unix epoch.
pub(super) fn time_in(delay: Duration) -> i64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (now + delay).as_millis() as i64
}
