//! The store as one SQLite file, shared by every proxy that uses the same state folder.
//!
//! Each row belongs to one *state*, so proxies with different configs never see each other's servers.

mod backup;
mod calls;
mod file;
mod migrations;
mod orphans;
mod rows;
#[cfg(test)]
mod tests;
mod worker;

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use rusqlite::{Connection, TransactionBehavior};
use sha2::{Digest, Sha256};

pub use self::calls::ExportedCall;
pub use self::file::StateFile;
use self::worker::Worker;
use super::error::StoreError;
use super::key::{RecordKey, RecordKind};
use super::traits::{Change, Coordinator, LockGuard, RecordStore, StoreRevision};
use crate::platform::files::LockFile;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct Sqlite {
    worker: Result<Worker, StoreError>,
    folder: PathBuf,
    state: String,
}

impl Sqlite {
    pub fn open(file: StateFile) -> Self {
        Self {
            folder: file.folder.clone(),
            state: file.state.clone(),
            worker: Worker::start(file),
        }
    }

    /// Whether a state folder has a database.
    pub fn exists_in(folder: &Path) -> bool {
        folder.join(file::NAME).exists()
    }

    /// Every record of the state as it is stored, oldest first.
    pub async fn export_records(&self) -> Result<Vec<(RecordKey, Vec<u8>)>, StoreError> {
        self.query(|connection, state| rows::select_all(connection, state))
            .await
    }

    /// A database that lasts only as long as the process.
    pub fn in_memory() -> Self {
        Self {
            worker: Worker::in_memory(),
            folder: PathBuf::new(),
            state: String::new(),
        }
    }

    /// Whether there is no file, and none could be made.
    pub fn is_absent(&self) -> bool {
        self.worker.is_err() && (self.folder == Path::new("") || !Self::exists_in(&self.folder))
    }

    pub fn unavailable(error: StoreError) -> Self {
        Self {
            worker: Err(error),
            folder: PathBuf::new(),
            state: String::new(),
        }
    }

    fn worker(&self) -> Result<&Worker, StoreError> {
        self.worker.as_ref().map_err(StoreError::clone)
    }

    /// Runs a query on the store's thread. It is given the state's name.
    async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let state = self.state.clone();
        self.worker()?
            .run(move |connection| query(connection, &state))
            .await
    }
}

#[async_trait]
impl RecordStore for Sqlite {
    async fn get(&self, key: RecordKey) -> Result<Option<Vec<u8>>, StoreError> {
        self.query(move |connection, state| rows::select(connection, state, &key))
            .await
    }

    async fn all(
        &self,
        kind: RecordKind,
        owner: &str,
    ) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        const SQL: &str = "SELECT name, value FROM records WHERE state = ? AND kind = ? AND owner = ? ORDER BY id";
        let owner = owner.to_owned();
        self.query(move |connection, state| {
            let mut statement = connection.prepare(SQL)?;
            let rows = statement.query_map([state, kind.into(), &owner], |row| row.try_into())?;
            rows.collect()
        })
        .await
    }

    async fn put(&self, key: RecordKey, value: Vec<u8>) -> Result<(), StoreError> {
        self.query(move |connection, state| rows::upsert(connection, state, &key, &value))
            .await
    }

    async fn compare_and_swap(
        &self,
        key: RecordKey,
        expected: Option<Vec<u8>>,
        value: Vec<u8>,
    ) -> Result<bool, StoreError> {
        self.query(move |connection, state| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if rows::select(&transaction, state, &key)? != expected {
                return Ok(false);
            }
            rows::upsert(&transaction, state, &key, &value)?;
            transaction.commit()?;
            Ok(true)
        })
        .await
    }

    async fn remove(
        &self,
        kind: RecordKind,
        owner: Option<&str>,
        name: Option<&str>,
    ) -> Result<usize, StoreError> {
        let owner = owner.map(String::from);
        let name = name.map(String::from);
        self.query(move |connection, state| {
            rows::delete(connection, state, kind, owner.as_deref(), name.as_deref())
        })
        .await
    }

    async fn write_many(&self, kind: RecordKind, changes: Vec<Change>) -> Result<(), StoreError> {
        let state = self.state.clone();
        let write = move |transaction: &Connection| {
            for Change { owner, name, value } in changes {
                rows::delete(transaction, &state, kind, Some(&owner), Some(&name))?;
                if let Some(value) = value {
                    rows::upsert(
                        transaction,
                        &state,
                        &RecordKey { kind, owner, name },
                        &value,
                    )?;
                }
            }
            Ok(())
        };
        self.worker()?.write_in_group(write).await
    }

    async fn trim(&self, kind: RecordKind, kept: u32) -> Result<(), StoreError> {
        self.query(move |connection, state| rows::trim(connection, state, kind, kept))
            .await
    }
}

#[async_trait]
impl Coordinator for Sqlite {
    fn open_error(&self) -> Option<StoreError> {
        self.worker().map_or_else(Some, Worker::open_error)
    }

    async fn revision(&self) -> Result<StoreRevision, StoreError> {
        let version = self
            .worker()?
            .run(|connection| connection.pragma_query_value(None, "data_version", |row| row.get(0)))
            .await?;
        Ok(StoreRevision {
            catalog: version,
            pins: version,
            credentials: version,
        })
    }

    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError> {
        self.worker()?;
        let digest = Sha256::digest(format!("{}\0{}", self.state, key.identity()));
        let path = self
            .folder
            .join(format!("{}.lock", hex::encode(&digest[..16])));
        // Polled, because a blocking wait could not be cancelled.
        loop {
            if let Some(lock) = LockFile::try_acquire(&path)? {
                return Ok(Box::new(lock));
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }
}
