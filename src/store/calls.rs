//! The idempotency keys of calls that may have run, and their results.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::Vault;
use super::error::StoreError;
use super::key::{Owners, RecordKey, owner_text};
pub use super::traits::Claim;
use super::traits::{CallKey, CallRow};
use crate::caller::{Owner, UserData, Users};
use crate::config::Idempotency;
use crate::fairness::FairCache;
use crate::platform;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// After a suspend or a jump of the clock, a running call's row looks expired. Its process has this
/// many sweeps' time to renew it.
const SWEEPS_OF_GRACE: usize = 6;
/// How long a result waits in memory for a store that is out of reach.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);
const OUTAGE_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How many may wait to be released. A store that can only be read fails every claim.
const MAX_FAILED_CLAIMS: usize = 64;

pub struct Calls {
    vault: Vault,
    unstored: Mutex<Unstored>,
    /// For results, as the database has last told.
    room: AtomicU64,
    /// Set from a claim that has failed until one succeeds.
    write_error: Mutex<Option<StoreError>>,
    /// The size of all results when they were last measured, and of those that have come since.
    /// Measuring reads every row, so it is done only when this passes the limit.
    bytes_at_most: AtomicU64,
    overfull: Notify,
    failed_claims: Semaphore,
}

/// The calls that have ended while the store was down or full. Their retries are answered from here.
struct Unstored {
    /// With each one's owner and fingerprint.
    calls: HashMap<CallKey, (Owner, [u8; 32])>,
    /// In their stored form. One that has had to give way counts as dropped.
    results: FairCache<CallKey, Arc<[u8]>>,
}

impl Unstored {
    fn result(&mut self, key: &CallKey) -> Option<Arc<[u8]>> {
        let (owner, _) = self.calls.get(key)?;
        Some(self.results.get(owner, key).cloned().unwrap_or_default())
    }

    fn row(&mut self, key: &CallKey) -> Option<CallRow> {
        Some(CallRow {
            fingerprint: self.calls.get(key)?.1.into(),
            result: self.result(key).map(|result| result.to_vec()),
        })
    }

    fn remove(&mut self, key: &CallKey) {
        if let Some((owner, _)) = self.calls.remove(key) {
            self.results.remove(&owner, key);
        }
    }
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
pub struct ResultVersion(Arc<[u8]>);

impl Claim {
    /// Unless the call is finished or released, its key is taken for at least `lifetime`.
    pub fn new(
        key: CallKey,
        owner: &Owner,
        fingerprint: [u8; 32],
        follows: Option<ResultVersion>,
        lifetime: Duration,
    ) -> Self {
        Self {
            key,
            owner: owner_text(owner),
            fingerprint,
            expires_at: time_in(lifetime),
            renewed_to: None,
            follows: follows.map(|version| version.0),
        }
    }
}

impl Calls {
    pub(super) fn new(vault: Vault) -> Self {
        const UNKNOWN: u64 = u64::MAX / 2;
        Self {
            vault,
            unstored: Mutex::new(Unstored {
                calls: HashMap::new(),
                results: FairCache::new(0),
            }),
            room: AtomicU64::new(u64::MAX),
            write_error: Mutex::default(),
            bytes_at_most: AtomicU64::new(UNKNOWN),
            overfull: Notify::new(),
            failed_claims: Semaphore::new(MAX_FAILED_CLAIMS),
        }
    }

    /// Sets the room for the results that wait for the store. There is none until then.
    pub fn limit_unstored(&self, bytes: usize) {
        self.unstored.lock().results.capacity = bytes;
    }

    pub async fn find(&self, key: CallKey) -> Result<Option<StoredCall>, StoreError> {
        let mut row = self.unstored.lock().row(&key);
        if row.is_none() {
            row = self
                .vault
                .database
                .find(key, time_in(Duration::ZERO))
                .await?;
        }
        let Some(row) = row else { return Ok(None) };
        let end = match row.result {
            None => StoredEnd::Open,
            Some(stored) if stored.is_empty() => StoredEnd::Dropped,
            Some(stored) => StoredEnd::Result(StoredResult {
                bytes: self
                    .vault
                    .cipher
                    .decode(&RecordKey::of_call(&key), &stored)?,
                version: ResultVersion(stored.into()),
            }),
        };
        Ok(Some(StoredCall {
            fingerprint: row.fingerprint,
            end,
        }))
    }

    /// Notes that a call is about to be sent, and returns whether it may be.
    pub async fn claim(&self, claim: &Claim) -> Result<bool, StoreError> {
        let now = time_in(Duration::ZERO);
        let claimed = self.vault.database.claim(claim, now).await;
        *self.write_error.lock() = claimed.as_ref().err().cloned();
        claimed
    }

    /// A store that is full or read-only can be read as ever, and yet no keyed call can run.
    pub fn write_error(&self) -> Option<StoreError> {
        self.write_error.lock().clone()
    }

    /// Finds out whether a store that has failed takes writes again, if no call does.
    async fn try_writing(&self) {
        let nobody = Owner {
            tenant: None,
            user: "".into(),
        };
        let claim = Claim::new(platform::random(), &nobody, [0; 32], None, Duration::ZERO);
        if self.claim(&claim).await.is_ok() {
            let _ = self.vault.database.release(&claim).await;
        }
    }

    /// Renews a claim whenever the clock says that it has expired. Run it beside the call.
    pub async fn keep_renewed(&self, claim: &mut Claim, lifetime: Duration) -> Infallible {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            if claim.expires_at > time_in(Duration::ZERO) {
                continue;
            }
            let later = *claim.renewed_to.get_or_insert(time_in(lifetime));
            if self.vault.database.update(claim, None, later).await.is_ok() {
                claim.expires_at = later;
                claim.renewed_to = None;
            }
        }
    }

    /// Stores a call's result, which must start as JSON does. Returns false if the key's row has
    /// since been ended or claimed anew.
    ///
    /// After an error the result waits in memory, and [`Self::finish_later`] must follow.
    pub async fn finish(
        &self,
        claim: &Claim,
        owner: &Owner,
        result: Vec<u8>,
        settings: Idempotency,
    ) -> Result<bool, StoreError> {
        let record = RecordKey::of_call(&claim.key);
        let fits = result.len() as u64 <= self.max_bytes(settings);
        let encoded = fits.then(|| self.vault.cipher.encode(&record, result).ok());
        let stored: Arc<[u8]> = encoded.flatten().unwrap_or_default().into();
        let written = self.write_result(claim, stored.clone(), settings).await;
        if written.is_err() {
            let Unstored { calls, results } = &mut *self.unstored.lock();
            calls.insert(claim.key, (owner.clone(), claim.fingerprint));
            let size = stored.len();
            if size <= results.capacity {
                results.insert(owner, claim.key, stored, size);
            }
        }
        written
    }

    /// Waits a while for a store that is restarting, to write what [`Self::finish`] couldn't.
    pub async fn finish_later(
        &self,
        claim: &Claim,
        settings: Idempotency,
    ) -> Result<bool, StoreError> {
        let write = || {
            let stored = self.unstored.lock().result(&claim.key);
            self.write_result(claim, stored.unwrap_or_default(), settings)
        };
        let written = despite_outage(LONGEST_OUTAGE, write).await;
        self.unstored.lock().remove(&claim.key);
        written
    }

    async fn write_result(
        &self,
        claim: &Claim,
        stored: Arc<[u8]>,
        settings: Idempotency,
    ) -> Result<bool, StoreError> {
        let (size, expires_at) = (stored.len() as u64, time_in(settings.ttl));
        let writing = self
            .vault
            .database
            .update(claim, Some(stored.clone()), expires_at);
        let is_written = writing.await?;
        let record = RecordKey::of_call(&claim.key);
        self.vault.keep_up_with_rekey(record, &stored).await;
        if self.bytes_at_most.fetch_add(size, Ordering::Relaxed) + size > self.max_bytes(settings) {
            self.overfull.notify_one();
        }
        Ok(is_written)
    }

    /// Releases a claim that has failed, since its row may have been written all the same.
    pub async fn release_failed(&self, claim: &Claim, settings: Idempotency) {
        if let Ok(_permit) = self.failed_claims.try_acquire() {
            let _ = self.release(claim, settings).await;
        }
    }

    /// Undoes the claim of a call that was not sent. The key is blocked until then, so this
    /// outwaits an outage for as long as the claim would last.
    pub async fn release(&self, claim: &Claim, settings: Idempotency) -> Result<(), StoreError> {
        let write = || async {
            match claim.follows.clone() {
                None => self.vault.database.release(claim).await,
                Some(earlier) => self.write_result(claim, earlier, settings).await.map(drop),
            }
        };
        let time_left = u64::try_from(claim.expires_at - time_in(Duration::ZERO));
        despite_outage(Duration::from_millis(time_left.unwrap_or(0)), write).await
    }

    /// Removes expired keys, and keeps the results within their room, for ever.
    pub async fn maintain(&self, settings: impl Fn() -> Idempotency) {
        // When the latest sweeps began, oldest first. Unlike a span of time, they can't be skipped.
        let mut sweeps = VecDeque::from([0; SWEEPS_OF_GRACE]);
        let mut last_counted = Instant::now();
        loop {
            let room = self.vault.database.room().await;
            self.room.store(room.unwrap_or(u64::MAX), Ordering::Relaxed);
            let _ = tokio::time::timeout(SWEEP_INTERVAL, self.overfull.notified()).await;
            if self.write_error().is_some() {
                self.try_writing().await;
            }
            let began = time_in(Duration::ZERO);
            if let Err(error) = self.sweep(sweeps[0], self.max_bytes(settings())).await {
                tracing::debug!("can't sweep the idempotency keys: {error}");
            } else if last_counted.elapsed() >= SWEEP_INTERVAL {
                sweeps.pop_front();
                sweeps.push_back(began);
                last_counted = Instant::now();
            }
        }
    }

    fn max_bytes(&self, settings: Idempotency) -> u64 {
        settings.max_bytes.min(self.room.load(Ordering::Relaxed))
    }

    /// An open row goes only if it had expired by `earlier`.
    pub(super) async fn sweep(&self, earlier: i64, max_bytes: u64) -> Result<(), StoreError> {
        let now = time_in(Duration::ZERO);
        while self.vault.database.remove_expired(now, earlier).await? > 0 {}

        let estimate = self.bytes_at_most.load(Ordering::Relaxed);
        if estimate <= max_bytes {
            return Ok(());
        }
        // Leaving a quarter free puts the next measuring off.
        let target = max_bytes - max_bytes / 4;
        let sizes = self.vault.database.result_sizes().await?;
        let mut total: u64 = sizes.iter().sum();
        if total > target {
            self.vault
                .database
                .trim_results(Owners::all(), fair_share(sizes, target))
                .await?;
            total = target;
        }
        self.bytes_at_most.fetch_add(total, Ordering::Relaxed);
        self.bytes_at_most.fetch_sub(estimate, Ordering::Relaxed);
        Ok(())
    }
}

impl UserData for Calls {
    fn forget(&self, users: &Users) {
        self.unstored.lock().results.forget(users);
    }
}

/// Repeats a write until it succeeds or `patience` has run out. A claim's writes touch only its own
/// row, so one that went through unnoticed can be repeated.
async fn despite_outage<T, Write: Future<Output = Result<T, StoreError>>>(
    patience: Duration,
    write: impl Fn() -> Write,
) -> Result<T, StoreError> {
    let began = Instant::now();
    loop {
        match write().await {
            Err(_) if began.elapsed() < patience => tokio::time::sleep(OUTAGE_RETRY_INTERVAL).await,
            written => return written,
        }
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
