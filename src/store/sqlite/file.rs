//! Opens the SQLite file, brings its format up to date, adopts an orphan, and encrypts a state that
//! has been given a key.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, TransactionBehavior};

use super::{backup, calls, orphans, rows};
use crate::config::ServerConfig;
use crate::platform::files;
use crate::store::cipher::Cipher;
use crate::store::error::Cause;
use crate::store::key::RecordKey;

pub const NAME: &str = "state.db";

/// How long a query waits while another process has the file locked.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// One state in the file of a state folder.
#[derive(Default)]
pub struct StateFile {
    pub folder: PathBuf,
    pub state: String,
    pub cipher: Cipher,
    /// A new state takes over the [orphan](orphans) that has records of one of these servers.
    pub servers: Vec<Arc<ServerConfig>>,
}

impl StateFile {
    pub fn new(folder: &Path, state: &str, cipher: Cipher) -> Self {
        Self {
            folder: folder.into(),
            state: state.into(),
            cipher,
            servers: Vec::new(),
        }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(NAME)
    }

    /// Each of the connection's writes is on disk before it returns.
    pub fn connect(&self, migrations: &[&str], lock_wait: Duration) -> Result<Connection, Cause> {
        let path = self.path();
        files::create_private_folder(&self.folder)?;
        files::open_private(&path)?;
        let mut connection = Connection::open(&path)?;
        connection.busy_timeout(lock_wait)?;
        // By default a commit removes the journal, and a power cut can bring that back and undo the
        // commit. A truncation is synced. On macOS, only `fullfsync` gets past the drive's cache.
        connection.execute_batch(
            "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
        )?;
        // Dropped tokens must not linger in free pages, or reach a temporary file.
        connection.execute_batch("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY")?;
        // Lists are read once, so a large cache would only take memory.
        connection.execute_batch("PRAGMA cache_size = -128")?;
        // A group of writes may outgrow the cache, and each spill waits for the disk. So it spills
        // only beyond this many pages, which bounds the memory of any transaction.
        connection.execute_batch("PRAGMA cache_spill = 2048")?;
        self.upgrade(&mut connection, migrations)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A restored backup may have come with a wider mode.
        let _ = files::make_private(&path);
        Ok(connection)
    }

    /// A database of the same format that is in no file.
    pub fn connect_in_memory(&self, migrations: &[&str]) -> Result<Connection, Cause> {
        let connection = Connection::open_in_memory()?;
        self.migrate(&connection, migrations)?;
        Ok(connection)
    }

    /// Runs in one transaction, so any failure leaves the file as it was.
    fn upgrade(&self, connection: &mut Connection, migrations: &[&str]) -> Result<(), Cause> {
        let health: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if health != "ok" {
            return Err(Cause::Corrupt);
        }
        // A file that is up to date needs no write lock, which another process may be holding.
        if version(connection)? as usize == migrations.len()
            && self.find_orphan(connection)?.is_none()
            && !self.needs_encrypting(connection)?
        {
            return Ok(());
        }
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let old_format = version(&transaction)?;
        self.migrate(&transaction, migrations)?;
        let format = version(&transaction)?;
        let orphan = self.find_orphan(&transaction)?;
        if let Some(orphan) = &orphan {
            orphans::adopt(&transaction, orphan, &self.state)?;
        }
        let is_encrypting = self.needs_encrypting(&transaction)? && self.encrypt(&transaction)?;
        if (1..format).contains(&old_format) {
            self.back_up(old_format, is_encrypting)?;
        }
        transaction.commit()?;

        if let Some(orphan) = orphan {
            tracing::warn!("this config has taken over the state of {orphan:?}, which is gone");
        }
        if is_encrypting {
            backup::remove_all(&self.path());
        }
        Ok(())
    }

    fn find_orphan(&self, connection: &Connection) -> Result<Option<String>, Cause> {
        orphans::find(connection, &self.state, &self.servers, &self.cipher)
    }

    /// Call it before the migration is committed.
    fn back_up(&self, old_format: u32, is_encrypting: bool) -> Result<(), Cause> {
        if is_encrypting {
            tracing::warn!(
                "upgrading the state with no copy of the old file, whose secrets are not encrypted"
            );
        } else {
            let copy = backup::create(&self.path(), old_format)?;
            tracing::warn!("upgrading the state; the old file is kept as {copy:?}");
        }
        Ok(())
    }

    fn migrate(&self, transaction: &Connection, migrations: &[&str]) -> Result<(), Cause> {
        let version = version(transaction)?;
        let pending = migrations
            .get(version as usize..)
            .ok_or(Cause::NewerFormat(version))?;
        transaction.execute(
            "CREATE TEMP TABLE opening AS SELECT ? AS state",
            [&self.state],
        )?;
        for (migration, reached) in pending.iter().zip(version + 1..) {
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", reached)?;
        }
        Ok(transaction.execute_batch("DROP TABLE opening")?)
    }

    /// Fails if the state is already encrypted, and not under this process's key.
    fn needs_encrypting(&self, connection: &Connection) -> Result<bool, Cause> {
        let check = RecordKey::state_key_check();
        match rows::select(connection, &self.state, &check)? {
            Some(value) => self.cipher.follow(&value).map(|()| false),
            None => Ok(self.cipher.has_key()),
        }
    }

    /// Returns whether the state had any records yet.
    fn encrypt(&self, transaction: &Connection) -> Result<bool, Cause> {
        let mut records = rows::select_all(transaction, &self.state)?;
        let had_records = !records.is_empty();
        records.push((RecordKey::state_key_check(), b"true".into()));
        for (key, value) in records {
            if self.cipher.would_encrypt(&key, &value) {
                rows::upsert(
                    transaction,
                    &self.state,
                    &key,
                    &self.cipher.encode(&key, value)?,
                )?;
            }
        }
        calls::encrypt_results(transaction, &self.state, &self.cipher)?;
        Ok(had_records)
    }
}

fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}
