//! What outlives the process: one SQLite file, shared by every proxy that uses the same state folder.
//!
//! Rows are keyed by the config file's path, so proxies with different files never see each other's servers.
//! Each write is a transaction in SQLite's default journal mode, which is on disk before it returns.

use std::fs::{DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

const FILE_NAME: &str = "state.db";

/// Entry N takes the file from version N to N + 1. Released entries never change; add one instead.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE secrets (name TEXT PRIMARY KEY, value BLOB NOT NULL) STRICT;
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        config TEXT NOT NULL,
        shelf TEXT NOT NULL,
        server TEXT NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (config, shelf, server)
    ) STRICT;
"];

/// The kinds of record. Each server has at most one of each, as JSON.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    /// Entries added through the admin API.
    Servers,
    Listings,
    Pins,
    Tokens,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the state store is unavailable: {0}")]
pub struct StoreError(String);

impl<E: Into<Cause>> From<E> for StoreError {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    /// serde's own message could quote a token.
    #[error("a record is not in the expected format")]
    Format(#[from] serde_json::Error),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

#[derive(Clone)]
pub struct Store(Result<Arc<Database>, StoreError>);

struct Database {
    connection: Mutex<Connection>,
    folder: PathBuf,
    config: String,
}

impl Store {
    /// Never fails: a store that can't be opened refuses each use, with the reason.
    pub fn open(folder: Option<&Path>, config: &Path) -> Self {
        let Some(folder) = folder else {
            return Self(Err(StoreError(
                "there is no home folder; give --state-dir".into(),
            )));
        };
        // Only the folder is made canonical: the target of a mounted ConfigMap's symlink changes with every edit.
        let absolute = std::path::absolute(config).unwrap_or(config.into());
        let canonical = absolute
            .parent()
            .zip(absolute.file_name())
            .and_then(|(folder, name)| Some(folder.canonicalize().ok()?.join(name)));
        let config = canonical.unwrap_or(absolute).display().to_string();
        let database = |connection| {
            Arc::new(Database {
                connection: Mutex::new(connection),
                folder: folder.into(),
                config,
            })
        };
        let locate = |StoreError(cause)| {
            StoreError(format!("{}: {cause}", folder.join(FILE_NAME).display()))
        };
        Self(connect(folder, MIGRATIONS).map(database).map_err(locate))
    }

    /// A store that keeps nothing, for trying an entry out.
    pub fn none() -> Self {
        Self(Err(StoreError("it is not used here".into())))
    }

    pub fn error(&self) -> Option<&StoreError> {
        self.0.as_ref().err()
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &str) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let database = self.0.clone()?;
        tokio::task::spawn_blocking(move || work(&mut database.connection.lock(), &database.config))
            .await?
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: RecordKind,
        server: &str,
    ) -> Result<Option<T>, StoreError> {
        let server = server.to_owned();
        let text = self
            .run(move |connection, config| select(connection, (config, kind.into(), &server)))
            .await?;
        Ok(text.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Every readable record on a shelf by server name, oldest first.
    pub async fn all<T: DeserializeOwned>(
        &self,
        kind: RecordKind,
    ) -> Result<Vec<(String, T)>, StoreError> {
        let rows: Vec<(String, String)> = self
            .run(move |connection, config| {
                let mut query = connection.prepare(
                    "SELECT server, value FROM records WHERE config = ? AND shelf = ? ORDER BY id",
                )?;
                let rows = query.query_map([config, kind.into()], |row| row.try_into())?;
                Ok(rows.collect::<Result<_, _>>()?)
            })
            .await?;
        let read = |(server, text): (String, String)| {
            let skip = |_: &_| {
                tracing::warn!(
                    server,
                    "its record in the stored {} is unreadable",
                    <&str>::from(kind)
                )
            };
            let value = serde_json::from_str(&text).inspect_err(skip).ok()?;
            Some((server, value))
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }

    pub async fn put(
        &self,
        kind: RecordKind,
        server: &str,
        value: &impl Serialize,
    ) -> Result<(), StoreError> {
        let (server, text) = (server.to_owned(), serde_json::to_string(value)?);
        self.run(move |connection, config| {
            upsert(connection, (config, kind.into(), &server), &text)
        })
        .await
    }

    /// Reads, decides and writes in one transaction, which other processes wait for. Nothing changes on an error.
    pub async fn update<T, E>(
        &self,
        kind: RecordKind,
        server: &str,
        decide: impl FnOnce(Option<T>) -> Result<T, E> + Send + 'static,
    ) -> Result<Result<T, E>, StoreError>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        let server = server.to_owned();
        self.run(move |connection, config| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let key = (config, kind.into(), server.as_str());
            let decision = decide(
                select(&transaction, key)?
                    .as_deref()
                    .map(serde_json::from_str)
                    .transpose()?,
            );
            if let Ok(value) = &decision {
                upsert(&transaction, key, &serde_json::to_string(value)?)?;
                transaction.commit()?;
            }
            Ok(decision)
        })
        .await
    }

    /// Whether there was such a record.
    pub async fn remove(&self, kind: RecordKind, server: &str) -> Result<bool, StoreError> {
        let server = server.to_owned();
        let delete = "DELETE FROM records WHERE config = ? AND shelf = ? AND server = ?";
        self.run(move |connection, config| {
            Ok(connection.execute(delete, [config, kind.into(), &server])? > 0)
        })
        .await
    }

    /// The secret of this name that the first process to ask brought along.
    pub async fn shared_secret(
        &self,
        name: &'static str,
        candidate: Vec<u8>,
    ) -> Result<Vec<u8>, StoreError> {
        self.run(move |connection, _| {
            connection.execute(
                "INSERT OR IGNORE INTO secrets VALUES (?, ?)",
                (name, candidate),
            )?;
            Ok(
                connection.query_row(
                    "SELECT value FROM secrets WHERE name = ?",
                    [name],
                    |row| row.get(0),
                )?,
            )
        })
        .await
    }

    /// A number that changes whenever another process writes.
    pub async fn revision(&self) -> Result<i64, StoreError> {
        self.run(|connection, _| {
            Ok(connection.pragma_query_value(None, "data_version", |row| row.get(0))?)
        })
        .await
    }

    /// Waits for a lock on one server that holds across processes, until the file is dropped or the process dies.
    pub async fn lock(&self, server: &str) -> Result<File, StoreError> {
        let database = self.0.clone()?;
        let digest = Sha256::digest(format!("{}\0{server}", database.config));
        let file = private_file(
            &database
                .folder
                .join(format!("{}.lock", hex::encode(&digest[..8]))),
        )?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(25)).await
                }
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }
}

type Key<'a> = (&'a str, &'a str, &'a str);

fn select(connection: &Connection, key: Key) -> Result<Option<String>, StoreError> {
    let query = "SELECT value FROM records WHERE config = ? AND shelf = ? AND server = ?";
    Ok(connection
        .query_row(query, key, |row| row.get(0))
        .optional()?)
}

fn upsert(
    connection: &Connection,
    (config, kind, server): Key,
    value: &str,
) -> Result<(), StoreError> {
    let statement = "INSERT INTO records (config, shelf, server, value) VALUES (?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET value = excluded.value WHERE value != excluded.value";
    Ok(connection
        .execute(statement, [config, kind, server, value])
        .map(drop)?)
}

fn private_file(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

fn connect(folder: &Path, migrations: &[&str]) -> Result<Connection, StoreError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    private_file(&folder.join(FILE_NAME))?;
    let mut connection = Connection::open(folder.join(FILE_NAME))?;
    connection.busy_timeout(Duration::from_secs(10))?;
    // Dropped tokens must not linger in free pages. Lists are read once, so a large cache buys nothing.
    connection.execute_batch("PRAGMA secure_delete = ON; PRAGMA cache_size = -128;")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if transaction.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? != "ok" {
        return Err(StoreError(
            "the file is corrupt; move it away to start afresh".into(),
        ));
    }
    let version: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let Some(pending) = migrations.get(version as usize..) else {
        return Err(StoreError(format!(
            "its format ({version}) is from a newer mcp-sidecar; upgrade to use it"
        )));
    };
    for (migration, reached) in pending.iter().zip(version + 1..) {
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
    }
    transaction.commit()?;
    // A restored backup may have come with a wider mode.
    let _ = std::fs::set_permissions(folder.join(FILE_NAME), Permissions::from_mode(0o600));
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_migration_keeps_the_records_and_an_older_release_then_leaves_the_file_alone() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Store::open(Some(folder.path()), "/a.json".as_ref());
        open().put(RecordKind::Servers, "s", &7).await.unwrap();

        let later = [MIGRATIONS, &["ALTER TABLE records ADD COLUMN note TEXT"]].concat();
        let connection = connect(folder.path(), &later).unwrap();
        assert_eq!(
            select(&connection, ("/a.json", "servers", "s"))
                .unwrap()
                .as_deref(),
            Some("7")
        );

        let before = std::fs::read(folder.path().join(FILE_NAME)).unwrap();
        assert!(open().error().unwrap().to_string().contains("newer"));
        assert_eq!(
            std::fs::read(folder.path().join(FILE_NAME)).unwrap(),
            before
        );
    }

    #[tokio::test]
    async fn records_belong_to_one_config_and_keep_their_order_when_edited() {
        let folder = tempfile::tempdir().unwrap();
        let [one, other] =
            ["/a.json", "/b.json"].map(|config| Store::open(Some(folder.path()), config.as_ref()));
        for (server, value) in [("z", 1), ("a", 2), ("z", 3)] {
            one.put(RecordKind::Servers, server, &value).await.unwrap();
        }
        one.put(RecordKind::Servers, "unreadable", &"no number")
            .await
            .unwrap();
        assert_eq!(
            one.all::<u8>(RecordKind::Servers).await.unwrap(),
            [("z".into(), 3), ("a".into(), 2)]
        );
        assert_eq!(other.all::<u8>(RecordKind::Servers).await.unwrap(), []);
    }
}
