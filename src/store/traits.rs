//! What the proxy needs of a database, with one trait for each purpose.

use async_trait::async_trait;

use super::error::StoreError;
use super::key::{RecordKey, RecordKind};

/// Keeps small values. A write is on disk before it returns.
#[async_trait]
pub trait RecordStore: Send + Sync {
    async fn get(&self, key: RecordKey) -> Result<Option<Vec<u8>>, StoreError>;

    /// Returns the name and value of each of an owner's records of one kind, oldest first.
    async fn all(
        &self,
        kind: RecordKind,
        owner: &str,
    ) -> Result<Vec<(String, Vec<u8>)>, StoreError>;

    async fn put(&self, key: RecordKey, value: Vec<u8>) -> Result<(), StoreError>;

    /// Writes `value` only if the record is still `expected`, and returns whether it was.
    async fn compare_and_swap(
        &self,
        key: RecordKey,
        expected: Option<Vec<u8>>,
        value: Vec<u8>,
    ) -> Result<bool, StoreError>;

    /// Removes the records of one kind that have this owner and this name, and returns how many
    /// there were. `None` matches any.
    async fn remove(
        &self,
        kind: RecordKind,
        owner: Option<&str>,
        name: Option<&str>,
    ) -> Result<usize, StoreError>;

    /// Makes many changes with one wait for the disk. Other processes are not told of them.
    async fn write_many(&self, kind: RecordKind, changes: Vec<Change>) -> Result<(), StoreError>;

    /// Removes all but `kept` of the records of one kind. Whoever has the most loses their oldest.
    async fn trim(&self, kind: RecordKind, kept: u32) -> Result<(), StoreError>;
}

/// A record that is written as if it were new, or without a value removed.
pub struct Change {
    pub owner: String,
    pub name: String,
    pub value: Option<Vec<u8>>,
}

/// A digest of an idempotency key and of whom it belongs to.
pub type CallKey = [u8; 32];

/// The row of an idempotency key.
pub struct CallRow {
    pub fingerprint: Vec<u8>,
    /// `None` from when the call may be sent until it has ended. Empty if the result was dropped.
    pub result: Option<Vec<u8>>,
}

/// One attempt's hold on an idempotency key.
#[derive(Clone)]
pub struct Claim {
    pub key: CallKey,
    pub owner: String,
    pub fingerprint: [u8; 32],
    /// This also tells the claim's row from that of another claim of the key.
    pub expires_at: i64,
    /// A later expiry, which the row may or may not have been given.
    pub renewed_to: Option<i64>,
    /// For a later round of a call, the stored result of the round before.
    pub follows: Option<Vec<u8>>,
}

/// Keeps idempotency keys. A write is on disk before it returns. Times are milliseconds since the
/// Unix epoch.
///
/// A row with no result is *open*. It counts until it is removed, since its call may be running
/// whatever the clock says. Any other row counts as absent once it has expired.
#[async_trait]
pub trait CallStore: Send + Sync {
    async fn find(&self, key: CallKey, now: i64) -> Result<Option<CallRow>, StoreError>;

    /// Gives the key an open row, if it has no row or the one that the claim follows. Returns
    /// whether it did. Of all who try at once, only one does.
    async fn claim(&self, claim: &Claim, now: i64) -> Result<bool, StoreError>;

    /// Writes the claim's row, if that is still open or has been removed. Returns whether it did.
    async fn update(
        &self,
        claim: &Claim,
        result: Option<Vec<u8>>,
        expires_at: i64,
    ) -> Result<bool, StoreError>;

    /// Removes the claim's row, if that is still open.
    async fn release(&self, claim: &Claim) -> Result<(), StoreError>;

    /// Removes some of the rows that have expired by `now`, or if they are open by `earlier`.
    /// Returns how many.
    async fn remove_expired(&self, now: i64, earlier: i64) -> Result<usize, StoreError>;

    /// How many bytes of results each owner has.
    async fn result_sizes(&self) -> Result<Vec<u64>, StoreError>;

    /// Drops all but the newest `bytes` of one owner's results, or of each owner's. The rows stay.
    async fn trim_results(&self, owner: Option<String>, bytes: u64) -> Result<(), StoreError>;
}

/// Numbers that change whenever another process has written such records, and perhaps more often.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct StoreRevision {
    /// Servers and profiles.
    pub catalog: i64,
    pub pins: i64,
    /// Tokens, secrets and the session key.
    pub credentials: i64,
}

/// Lets the processes that share a store keep out of each other's way.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// Why this process could not open the store, if it could not.
    fn open_error(&self) -> Option<StoreError>;

    async fn revision(&self) -> Result<StoreRevision, StoreError>;

    /// Waits for a lock on one record that holds across processes.
    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError>;
}

/// The lock is released when this is dropped, or when the process dies.
pub type LockGuard = Box<dyn Send + Sync>;

/// All that a database provides.
pub trait Database: RecordStore + CallStore + Coordinator {}

impl<T: RecordStore + CallStore + Coordinator> Database for T {}
