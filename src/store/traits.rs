//! What the proxy needs of a database, with one trait for each purpose.

use std::sync::Arc;

use async_trait::async_trait;

use super::error::StoreError;
use super::key::{Owners, RecordKey, RecordKind};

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

    /// The names of an owner's records of one kind, in order.
    async fn names(&self, kind: RecordKind, owner: &str) -> Result<Vec<String>, StoreError>;

    /// The first `limit` of these owners who have a record of this kind, in order.
    async fn owners(
        &self,
        kind: RecordKind,
        among: Owners,
        limit: u32,
    ) -> Result<Vec<String>, StoreError>;

    async fn put(&self, key: RecordKey, value: Vec<u8>) -> Result<(), StoreError>;

    /// Writes `value` only if the record is still `expected`, and returns whether it was.
    async fn compare_and_swap(
        &self,
        key: RecordKey,
        expected: Option<Vec<u8>>,
        value: Vec<u8>,
    ) -> Result<bool, StoreError>;

    /// Removes the records of one kind that have one of these owners and this name, and returns
    /// how many there were. `None` matches any name.
    async fn remove(
        &self,
        kind: RecordKind,
        owners: Owners,
        name: Option<&str>,
    ) -> Result<usize, StoreError>;

    /// Makes many writes with one wait for the disk.
    async fn write_many(&self, kind: RecordKind, writes: Vec<Write>) -> Result<(), StoreError>;

    /// Removes all but `kept` of the records of one kind. Whoever has the most loses their oldest.
    async fn trim(&self, kind: RecordKind, kept: u32) -> Result<(), StoreError>;
}

/// A record that is written as if it were new, or without a value removed.
pub struct Write {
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
    pub follows: Option<Arc<[u8]>>,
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
        result: Option<Arc<[u8]>>,
        expires_at: i64,
    ) -> Result<bool, StoreError>;

    /// Removes the claim's row, if that is still open.
    async fn release(&self, claim: &Claim) -> Result<(), StoreError>;

    /// Removes some of the rows that have expired by `now`, or if they are open by `earlier`.
    /// Returns how many.
    async fn remove_expired(&self, now: i64, earlier: i64) -> Result<usize, StoreError>;

    /// How many bytes of results each owner has.
    async fn result_sizes(&self) -> Result<Vec<u64>, StoreError>;

    /// Drops all but the newest `bytes` of each of these owners' results. The rows stay.
    async fn trim_results(&self, owners: Owners, bytes: u64) -> Result<(), StoreError>;

    /// Ends these owners' open rows as if their results had been dropped.
    async fn close_open(&self, owners: Owners) -> Result<(), StoreError>;

    /// How many bytes of results it has room for, if it knows of a bound.
    async fn room(&self) -> Option<u64> {
        None
    }

    /// The first `limit` keys after this one that have a result, in order.
    async fn keys_after(&self, after: CallKey, limit: u32) -> Result<Vec<CallKey>, StoreError>;

    /// Writes `result` only if the key's result is still `expected`, and returns whether it was.
    async fn swap_result(
        &self,
        key: CallKey,
        expected: &[u8],
        result: Vec<u8>,
    ) -> Result<bool, StoreError>;
}

/// When a change was made, in microseconds since the Unix epoch. The changes of one state are
/// committed in the order of their revisions, and no two have the same.
pub type Revision = i64;

/// Says which records have been written or removed, by any process. The database's own triggers
/// keep it, with one row for each record's latest change. Lists, vectors, used sessions and detached
/// calls are left out, since no process has to follow those.
#[async_trait]
pub trait ChangeStore: Send + Sync {
    /// Zero if the log is empty.
    async fn latest_revision(&self) -> Result<Revision, StoreError>;

    /// The first `limit` changes after this revision, oldest first.
    async fn changes_after(
        &self,
        revision: Revision,
        limit: u32,
    ) -> Result<Vec<(Revision, RecordKey)>, StoreError>;

    /// Logs a change that has no record.
    async fn log_change(&self, key: RecordKey) -> Result<(), StoreError>;

    /// This takes other states' changes too, since their proxies may never run again.
    async fn remove_changes_before(&self, revision: Revision) -> Result<(), StoreError>;
}

/// Lets the processes that share a store keep out of each other's way.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// Why this process could not open the store, if it could not.
    fn open_error(&self) -> Option<StoreError>;

    /// Removes any copies that the store has kept of itself, which have its secrets as they were.
    fn remove_copies(&self) {}

    /// Waits for a lock on one record that holds across processes.
    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError>;
}

/// The lock is released when this is dropped, or when the process dies. In PostgreSQL, a process
/// that hangs loses it too.
pub type LockGuard = Box<dyn Send + Sync>;

/// All that a database provides.
pub trait Database: RecordStore + CallStore + ChangeStore + Coordinator {}

impl<T: RecordStore + CallStore + ChangeStore + Coordinator> Database for T {}
