//! Finds the state that a config has left behind when it was renamed or moved.
//!
//! A state is named by its config's path. Without this, a renamed config would start with no pins,
//! and serve tools that nobody has approved.

use std::path::Path;
use std::sync::Arc;

use rusqlite::Connection;
use serde::Deserialize;

use super::calls;
use crate::config::ServerConfig;
use crate::store::cipher::Cipher;
use crate::store::error::Cause;
use crate::store::key::{RecordKey, RecordKind};

/// How a record of lists or tokens says which connection it was made for.
#[derive(Deserialize)]
struct MadeFor {
    #[serde(alias = "terms")]
    connection: String,
}

/// The state that a new `state` is to take over: one whose own config is gone, and that has records
/// of one of `servers`.
pub fn find(
    database: &Connection,
    state: &str,
    servers: &[Arc<ServerConfig>],
    cipher: &Cipher,
) -> Result<Option<String>, Cause> {
    const IS_IN_USE: &str = "SELECT 1 FROM records WHERE state = ? AND kind != 'keys'";
    if servers.is_empty() || database.prepare(IS_IN_USE)?.exists([state])? {
        return Ok(None);
    }
    let mut orphans = Vec::new();
    let mut states = database.prepare("SELECT DISTINCT state FROM records")?;
    for other in states.query_map([], |row| row.get::<_, String>(0))? {
        let other = other?;
        if is_gone(other.as_ref()) && has_any_of(database, &other, state, servers, cipher)? {
            orphans.push(other);
        }
    }
    // It is not worth stopping for states that hold only what any proxy can make again.
    if orphans.len() > 1 {
        orphans.retain(|orphan| has_more_than_lists(database, orphan).unwrap_or(true));
    }
    match orphans.len() {
        0 | 1 => Ok(orphans.pop()),
        _ => Err(Cause::SeveralOrphans(orphans)),
    }
}

pub fn adopt(transaction: &Connection, orphan: &str, state: &str) -> rusqlite::Result<()> {
    transaction.execute("DELETE FROM records WHERE state = ?", [state])?;
    transaction.execute(
        "UPDATE records SET state = ? WHERE state = ?",
        [state, orphan],
    )?;
    calls::rename_state(transaction, orphan, state)
}

/// A config that came through a pipe has a path that only its own process can see.
fn is_gone(config: &Path) -> bool {
    let is_pipe = ["/dev/fd", "/proc"].iter().any(|it| config.starts_with(it));
    config.is_absolute() && !is_pipe && matches!(config.try_exists(), Ok(false))
}

/// The folder that has moved, if a config was at `old` and is at `new`: its old and its new path.
fn moved_folder<'a>(old: &'a Path, new: &'a Path) -> Option<(&'a Path, &'a Path)> {
    let mut folders = old.ancestors().zip(new.ancestors()).skip(1);
    folders.find(|(old, new)| old.file_name() != new.file_name())
}

fn has_any_of(
    database: &Connection,
    state: &str,
    new_state: &str,
    servers: &[Arc<ServerConfig>],
    cipher: &Cipher,
) -> rusqlite::Result<bool> {
    const SQL: &str = "SELECT owner, value FROM records WHERE state = ? AND kind = ? AND name = ?";
    let mut select = database.prepare(SQL)?;
    let moved = moved_folder(state.as_ref(), new_state.as_ref());
    for server in servers {
        let before_move = moved.and_then(|(old, new)| server.fingerprint_before_move(old, new));
        let oauth_digest = || server.connection()?.remote()?.oauth_digest();
        let name = server.state_name();
        for (kind, digest) in [
            (RecordKind::Listings, server.fingerprint()),
            (RecordKind::Listings, before_move),
            (RecordKind::Tokens, oauth_digest()),
        ] {
            for row in select.query_map([state, kind.into(), &name], |row| row.try_into())? {
                let (owner, value): (String, Vec<u8>) = row?;
                let name = name.clone();
                let value = cipher.decode(&RecordKey { kind, owner, name }, &value);
                let made_for = serde_json::from_slice::<MadeFor>(&value.unwrap_or_default());
                if made_for.is_ok_and(|it| Some(it.connection) == digest) {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

fn has_more_than_lists(database: &Connection, state: &str) -> rusqlite::Result<bool> {
    const SQL: &str =
        "SELECT 1 FROM records WHERE state = ?1 AND kind NOT IN ('listings', 'vectors', 'sessions', 'detached', 'keys')
        UNION ALL SELECT 1 FROM calls WHERE state = ?1";
    database.prepare(SQL)?.exists([state])
}
