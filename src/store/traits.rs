//! What the proxy needs of a database, with one trait for each purpose.

use async_trait::async_trait;

use super::error::StoreError;

/// Each server has at most one record of each kind. The names are part of the stored format.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    Servers,
    Listings,
    Pins,
    Tokens,
}

/// Keeps JSON text about servers. A write is on disk before it returns.
#[async_trait]
pub trait RecordStore: Send + Sync {
    async fn get(&self, kind: RecordKind, server: &str) -> Result<Option<String>, StoreError>;

    /// Returns each record of a kind with its server's name, oldest first.
    async fn all(&self, kind: RecordKind) -> Result<Vec<(String, String)>, StoreError>;

    async fn put(&self, kind: RecordKind, server: &str, text: String) -> Result<(), StoreError>;

    /// Writes `text` only if the record is still `expected`, and returns whether it was.
    async fn compare_and_swap(
        &self,
        kind: RecordKind,
        server: &str,
        expected: Option<String>,
        text: String,
    ) -> Result<bool, StoreError>;

    /// Returns whether there was such a record.
    async fn remove(&self, kind: RecordKind, server: &str) -> Result<bool, StoreError>;
}

/// Keeps the secrets that every process using this store must agree on.
#[async_trait]
pub trait SecretStore: Send + Sync {
    /// Returns the secret of this name. If there is none yet, `candidate` becomes it.
    async fn get_or_insert(
        &self,
        name: &'static str,
        candidate: Vec<u8>,
    ) -> Result<Vec<u8>, StoreError>;
}

/// Lets the processes that share a store keep out of each other's way.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// Why this process could not open the store, if it could not.
    fn open_error(&self) -> Option<StoreError>;

    /// Returns a number that changes whenever another process writes.
    async fn revision(&self) -> Result<i64, StoreError>;

    /// Waits for a lock on one server that holds across processes.
    async fn lock(&self, server: &str) -> Result<LockGuard, StoreError>;
}

/// The lock is released when this is dropped, or when the process dies.
pub type LockGuard = Box<dyn Send + Sync>;
