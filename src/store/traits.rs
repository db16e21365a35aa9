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
}

/// Lets the processes that share a store keep out of each other's way.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// Why this process could not open the store, if it could not.
    fn open_error(&self) -> Option<StoreError>;

    /// Returns a number that changes whenever another process writes.
    async fn revision(&self) -> Result<i64, StoreError>;

    /// Waits for a lock on one record that holds across processes.
    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError>;
}

/// The lock is released when this is dropped, or when the process dies.
pub type LockGuard = Box<dyn Send + Sync>;
