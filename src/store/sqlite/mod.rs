//! The store as one SQLite file, shared by every proxy that uses the same state folder.
//!
//! Rows are keyed by the config file's path, so proxies with different files never see each
//! other's servers.

mod file;
#[cfg(test)]
mod tests;
mod worker;

use std::fs::TryLockError;
use std::path::{Path, PathBuf};

use std::time::Duration;

use async_trait::async_trait;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use sha2::{Digest, Sha256};

use self::worker::Worker;
use super::error::StoreError;
use super::traits::{Coordinator, LockGuard, RecordKind, RecordStore, SecretStore};
use crate::platform::files;

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

pub struct Sqlite {
    worker: Result<Worker, StoreError>,
    folder: PathBuf,
    /// The path of the config file whose rows these are.
    config: String,
}

/// A row's config, kind and server.
type RowKey<'a> = (&'a str, &'a str, &'a str);

impl Sqlite {
    pub fn open(folder: &Path, config: &Path) -> Self {
        let worker = Worker::start(folder);
        Self {
            worker,
            folder: folder.into(),
            config: config_key(config),
        }
    }

    pub fn unavailable(error: StoreError) -> Self {
        Self {
            worker: Err(error),
            folder: PathBuf::new(),
            config: String::new(),
        }
    }

    fn worker(&self) -> Result<&Worker, StoreError> {
        self.worker.as_ref().map_err(StoreError::clone)
    }

    /// Runs a query about one row on the store's thread.
    async fn with_row<T: Send + 'static>(
        &self,
        kind: RecordKind,
        server: &str,
        query: impl FnOnce(&mut Connection, RowKey) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let config = self.config.clone();
        let server = server.to_owned();
        self.worker()?
            .run(move |connection| query(connection, (&config, kind.into(), &server)))
            .await
    }
}

#[async_trait]
impl RecordStore for Sqlite {
    async fn get(&self, kind: RecordKind, server: &str) -> Result<Option<String>, StoreError> {
        self.with_row(kind, server, |connection, key| select(connection, key))
            .await
    }

    async fn all(&self, kind: RecordKind) -> Result<Vec<(String, String)>, StoreError> {
        const SQL: &str =
            "SELECT server, value FROM records WHERE config = ? AND shelf = ? ORDER BY id";
        let config = self.config.clone();
        let query = move |connection: &mut Connection| {
            let mut statement = connection.prepare(SQL)?;
            let rows = statement.query_map([&*config, kind.into()], |row| row.try_into())?;
            rows.collect()
        };
        self.worker()?.run(query).await
    }

    async fn put(&self, kind: RecordKind, server: &str, text: String) -> Result<(), StoreError> {
        self.with_row(kind, server, move |connection, key| {
            upsert(connection, key, &text)
        })
        .await
    }

    async fn compare_and_swap(
        &self,
        kind: RecordKind,
        server: &str,
        expected: Option<String>,
        text: String,
    ) -> Result<bool, StoreError> {
        self.with_row(kind, server, move |connection, key| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if select(&transaction, key)? != expected {
                return Ok(false);
            }
            upsert(&transaction, key, &text)?;
            transaction.commit()?;
            Ok(true)
        })
        .await
    }

    async fn remove(&self, kind: RecordKind, server: &str) -> Result<bool, StoreError> {
        const SQL: &str = "DELETE FROM records WHERE config = ? AND shelf = ? AND server = ?";
        let removed = self.with_row(kind, server, |connection, key| connection.execute(SQL, key));
        Ok(removed.await? > 0)
    }
}

#[async_trait]
impl SecretStore for Sqlite {
    async fn get_or_insert(
        &self,
        name: &'static str,
        candidate: Vec<u8>,
    ) -> Result<Vec<u8>, StoreError> {
        const INSERT: &str = "INSERT OR IGNORE INTO secrets VALUES (?, ?)";
        const SELECT: &str = "SELECT value FROM secrets WHERE name = ?";
        let query = move |connection: &mut Connection| {
            let select = || connection.query_row(SELECT, [name], |row| row.get(0));
            // Reading first spares the start a wait for another process's write.
            if let Some(secret) = select().optional()? {
                return Ok(secret);
            }
            connection.execute(INSERT, (name, candidate))?;
            select()
        };
        self.worker()?.run(query).await
    }
}

#[async_trait]
impl Coordinator for Sqlite {
    fn open_error(&self) -> Option<StoreError> {
        self.worker().map_or_else(Some, Worker::open_error)
    }

    async fn revision(&self) -> Result<i64, StoreError> {
        self.worker()?
            .run(|connection| connection.pragma_query_value(None, "data_version", |row| row.get(0)))
            .await
    }

    async fn lock(&self, server: &str) -> Result<LockGuard, StoreError> {
        self.worker()?;
        let digest = Sha256::digest(format!("{}\0{server}", self.config));
        let name = format!("{}.lock", hex::encode(&digest[..8]));
        let file = files::open_private(&self.folder.join(name))?;
        // Polled, because a blocking wait could not be cancelled.
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Box::new(file)),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }
}

/// Only the folder is made canonical, because the file of a mounted ConfigMap is a symlink whose
/// target changes with every edit.
fn config_key(config: &Path) -> String {
    let absolute = std::path::absolute(config).unwrap_or(config.into());
    let folder = absolute.parent().and_then(|path| path.canonicalize().ok());
    match folder.zip(absolute.file_name()) {
        Some((folder, name)) => folder.join(name).display().to_string(),
        None => absolute.display().to_string(),
    }
}

fn select(connection: &Connection, key: RowKey) -> rusqlite::Result<Option<String>> {
    const SQL: &str = "SELECT value FROM records WHERE config = ? AND shelf = ? AND server = ?";
    connection.query_row(SQL, key, |row| row.get(0)).optional()
}

fn upsert(connection: &Connection, key: RowKey, text: &str) -> rusqlite::Result<()> {
    const SQL: &str = "INSERT INTO records (config, shelf, server, value) VALUES (?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET value = excluded.value WHERE value != excluded.value";
    let (config, kind, server) = key;
    connection.execute(SQL, [config, kind, server, text])?;
    Ok(())
}
