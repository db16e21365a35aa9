//! Opens the SQLite file, and brings its format up to date.

use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, TransactionBehavior};

use crate::platform::files;
use crate::store::error::Cause;

pub const NAME: &str = "state.db";

/// How long a query waits while another process has the file locked.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Entry N takes the file from version N to N + 1. Never change a released entry: add one instead.
///
/// The column `shelf` holds a `RecordKind`.
pub const MIGRATIONS: &[&str] = &["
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

/// The journal mode is SQLite's default, in which each write is on disk before it returns.
pub fn connect(
    folder: &Path,
    migrations: &[&str],
    lock_wait: Duration,
) -> Result<Connection, Cause> {
    let path = folder.join(NAME);
    files::create_private_folder(folder)?;
    files::open_private(&path)?;
    let mut connection = Connection::open(&path)?;
    connection.busy_timeout(lock_wait)?;
    // Dropped tokens must not linger in free pages.
    connection.execute_batch("PRAGMA secure_delete = ON")?;
    // Lists are read once, so a large cache would only take memory.
    connection.execute_batch("PRAGMA cache_size = -128")?;
    migrate(&mut connection, migrations)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    // A restored backup may have come with a wider mode.
    let _ = files::make_private(&path);
    Ok(connection)
}

/// Runs in one transaction, so a failed migration leaves the file as it was.
fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<(), Cause> {
    let health: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if health != "ok" {
        return Err(Cause::Corrupt);
    }
    // A file that is up to date needs no write lock, which another process may be holding.
    if version(connection)? as usize == migrations.len() {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version = version(&transaction)?;
    let pending = migrations
        .get(version as usize..)
        .ok_or(Cause::NewerFormat(version))?;
    for (migration, reached) in pending.iter().zip(version + 1..) {
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
    }
    Ok(transaction.commit()?)
}

fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}
