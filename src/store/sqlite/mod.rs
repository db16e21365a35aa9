//! The store as one SQLite file, shared by every proxy that uses the same state folder.
//!
//! Each row belongs to one *state*, so proxies with different configs never see each other's servers.

mod backup;
mod calls;
mod changes;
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
use rusqlite::types::FromSql;
use rusqlite::{Connection, Params};
use sha2::{Digest, Sha256};

pub use self::calls::ExportedCall;
pub use self::file::StateFile;
use self::worker::Worker;
use super::error::StoreError;
use super::key::{Owners, RecordKey, RecordKind};
use super::traits::{Coordinator, LockGuard, RecordStore, Write};
use crate::platform::files::{LockFile, volume_use};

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

    /// What the file could grow to on its disk.
    async fn largest_file_size(&self) -> Option<u64> {
        let path = self.folder.join(file::NAME);
        let measure = move || Some(path.metadata().ok()?.len() + volume_use(&path)?.free_bytes);
        tokio::task::spawn_blocking(measure).await.ok()?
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

    /// Runs a statement in the next group of writes, and returns how many rows it has changed.
    async fn write(
        &self,
        sql: &'static str,
        values: impl Params + Send + 'static,
    ) -> Result<usize, StoreError> {
        self.worker()?
            .write_in_group(move |connection| connection.prepare_cached(sql)?.execute(values))
            .await
    }

    /// Runs a query whose rows have one column.
    async fn column<T: FromSql + Send + 'static>(
        &self,
        sql: &'static str,
        values: impl Params + Send + 'static,
    ) -> Result<Vec<T>, StoreError> {
        self.query(move |connection, _| {
            let mut statement = connection.prepare_cached(sql)?;
            statement.query_map(values, |row| row.get(0))?.collect()
        })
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

    async fn names(&self, kind: RecordKind, owner: &str) -> Result<Vec<String>, StoreError> {
        const SQL: &str =
            "SELECT name FROM records WHERE state = ? AND kind = ? AND owner = ? ORDER BY name";
        let kind: &str = kind.into();
        let values = (self.state.clone(), kind, owner.to_owned());
        self.column(SQL, values).await
    }

    async fn owners(
        &self,
        kind: RecordKind,
        among: Owners,
        limit: u32,
    ) -> Result<Vec<String>, StoreError> {
        const SQL: &str = "SELECT DISTINCT owner FROM records
            WHERE state = ? AND kind = ? AND owner BETWEEN ? AND ? ORDER BY owner LIMIT ?";
        let kind: &str = kind.into();
        let values = (self.state.clone(), kind, among.first, among.last, limit);
        self.column(SQL, values).await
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
        let state = self.state.clone();
        let swap = move |transaction: &Connection| {
            let is_as_expected = rows::select(transaction, &state, &key)? == expected;
            if is_as_expected {
                rows::upsert(transaction, &state, &key, &value)?;
            }
            Ok(is_as_expected)
        };
        self.worker()?.write_in_group(swap).await
    }

    async fn remove(
        &self,
        kind: RecordKind,
        owners: Owners,
        name: Option<&str>,
    ) -> Result<usize, StoreError> {
        let name = name.map(String::from);
        self.query(move |connection, state| {
            rows::delete(connection, state, kind, &owners, name.as_deref())
        })
        .await
    }

    async fn write_many(&self, kind: RecordKind, writes: Vec<Write>) -> Result<(), StoreError> {
        let state = self.state.clone();
        let write = move |transaction: &Connection| {
            for Write { owner, name, value } in writes {
                rows::delete(
                    transaction,
                    &state,
                    kind,
                    &Owners::only(&owner),
                    Some(&name),
                )?;
                if let Some(value) = value {
                    let key = RecordKey { kind, owner, name };
                    rows::upsert(transaction, &state, &key, &value)?;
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

    fn remove_copies(&self) {
        backup::remove_all(&self.folder.join(file::NAME));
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
