//! The statements on the table `calls`. Its writes are committed in groups.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::{Connection, OptionalExtension};
use sha2::{Digest, Sha256};

use super::Sqlite;
use crate::store::cipher::Cipher;
use crate::store::error::{Cause, StoreError};
use crate::store::key::{Owners, RecordKey};
use crate::store::traits::{CallKey, CallRow, CallStore, Claim};

/// The column `key` starts with this much of a digest of the state's name. That keeps states apart
/// without a long path in each entry of the index.
const STATE_DIGEST_BYTES: usize = 8;

/// A larger result is written by itself. If it doesn't fit on the disk, it takes no group with it.
const MAX_GROUPED_BYTES: usize = 64 << 10;
/// Removed results are overwritten, and calls wait meanwhile. So only about this much goes at a time.
const BYTES_REMOVED_AT_ONCE: u32 = 4 << 20;
const MAX_BYTES_IN_MEMORY: u64 = 64 << 20;

pub struct ExportedCall {
    pub id: i64,
    pub claim: Claim,
    pub result: Option<Vec<u8>>,
}

impl Sqlite {
    fn row_key(&self, key: CallKey) -> Vec<u8> {
        [key_prefix(&self.state), key.into()].concat()
    }

    /// A page of the state's rows that have not expired. `after` is the last id of the page before.
    pub async fn export_calls(
        &self,
        after: i64,
        now: i64,
    ) -> Result<Vec<ExportedCall>, StoreError> {
        const SQL: &str =
            "SELECT id, substr(key, -32), owner, fingerprint, expires_at, result FROM calls
            WHERE state = ? AND id > ? AND (expires_at > ? OR result IS NULL) ORDER BY id LIMIT 32";
        let read = |row: &rusqlite::Row| {
            Ok(ExportedCall {
                id: row.get(0)?,
                claim: Claim {
                    key: row.get(1)?,
                    owner: row.get(2)?,
                    fingerprint: row.get(3)?,
                    expires_at: row.get(4)?,
                    renewed_to: None,
                    follows: None,
                },
                result: row.get(5)?,
            })
        };
        self.query(move |connection, state| {
            connection
                .prepare_cached(SQL)?
                .query_map((state, after, now), read)?
                .collect()
        })
        .await
    }
}

#[async_trait]
impl CallStore for Sqlite {
    async fn find(&self, key: CallKey, now: i64) -> Result<Option<CallRow>, StoreError> {
        const SQL: &str = "SELECT fingerprint, result FROM calls WHERE key = ? AND (expires_at > ? OR result IS NULL)";
        let key = self.row_key(key);
        let row = |row: &rusqlite::Row| {
            Ok(CallRow {
                fingerprint: row.get(0)?,
                result: row.get(1)?,
            })
        };
        self.worker()?
            .run(move |connection| {
                connection
                    .prepare_cached(SQL)?
                    .query_row((key, now), row)
                    .optional()
            })
            .await
    }

    async fn claim(&self, claim: &Claim, now: i64) -> Result<bool, StoreError> {
        const SQL: &str = "INSERT INTO calls (state, key, owner, fingerprint, expires_at) VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (key) DO UPDATE SET fingerprint = ?4, expires_at = ?5, result = NULL
            WHERE (expires_at <= ?6 AND result IS NOT NULL) OR result = ?7";
        let values = (
            self.state.clone(),
            self.row_key(claim.key),
            claim.owner.clone(),
            claim.fingerprint,
            claim.expires_at,
            now,
            claim.follows.clone(),
        );
        Ok(self.write(SQL, values).await? > 0)
    }

    async fn update(
        &self,
        claim: &Claim,
        result: Option<Arc<[u8]>>,
        expires_at: i64,
    ) -> Result<bool, StoreError> {
        const SQL: &str = "INSERT INTO calls (state, key, owner, fingerprint, expires_at, result) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
            ON CONFLICT (key) DO UPDATE SET expires_at = ?5, result = ?6
            WHERE result IS NULL AND expires_at IN (?7, ?8)";
        let is_large = result
            .as_ref()
            .is_some_and(|it| it.len() > MAX_GROUPED_BYTES);
        let values = (
            self.state.clone(),
            self.row_key(claim.key),
            claim.owner.clone(),
            claim.fingerprint,
            expires_at,
            result,
            claim.expires_at,
            claim.renewed_to,
        );
        let changed = match is_large {
            true => (self.query(move |connection, _| connection.execute(SQL, values))).await?,
            false => self.write(SQL, values).await?,
        };
        Ok(changed > 0)
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        const SQL: &str =
            "DELETE FROM calls WHERE key = ? AND result IS NULL AND expires_at IN (?, ?)";
        let values = (self.row_key(claim.key), claim.expires_at, claim.renewed_to);
        self.write(SQL, values).await.map(drop)
    }

    /// This takes other states' rows too, since their proxies may never run again.
    async fn remove_expired(&self, now: i64, earlier: i64) -> Result<usize, StoreError> {
        const ANY: &str = "SELECT 1 FROM calls WHERE expires_at <= ?";
        const DELETE: &str = "WITH expired AS (
                SELECT id, coalesce(length(result), 0) AS size FROM calls
                WHERE expires_at <= ? AND (typeof(result) = 'blob' OR expires_at <= ?) LIMIT 500
            ), totals AS (SELECT id, sum(size) OVER (ORDER BY id) - size AS before FROM expired)
            DELETE FROM calls WHERE id IN (SELECT id FROM totals WHERE before < ?)";
        // Looking first spares an idle proxy the write lock.
        let any = self.query(move |connection, _| connection.prepare_cached(ANY)?.exists([now]));
        match any.await? {
            true => {
                self.write(DELETE, (now, earlier, BYTES_REMOVED_AT_ONCE))
                    .await
            }
            false => Ok(0),
        }
    }

    async fn result_sizes(&self) -> Result<Vec<u64>, StoreError> {
        // Grouping in SQL would sort every row in memory.
        const SQL: &str =
            "SELECT owner, length(result) FROM calls WHERE state = ? AND length(result) > 0";
        self.query(|connection, state| {
            let mut sizes = HashMap::<String, u64>::new();
            for row in connection
                .prepare(SQL)?
                .query_map([state], |row| row.try_into())?
            {
                let (owner, size): (String, u32) = row?;
                *sizes.entry(owner).or_default() += u64::from(size);
            }
            Ok(sizes.into_values().collect())
        })
        .await
    }

    async fn trim_results(&self, owners: Owners, bytes: u64) -> Result<(), StoreError> {
        const NEWEST_FIRST: &str = "SELECT id, owner, length(result) FROM calls
            WHERE state = ? AND owner BETWEEN ? AND ? AND length(result) > 0 ORDER BY id DESC";
        const DROP: &str = "UPDATE calls SET result = x'' WHERE id = ? AND length(result) > 0";
        /// What a result counts as at the least, since dropping it rewrites a page.
        const PAGE_BYTES: u32 = 4096;

        let find_surplus = move |connection: &mut Connection, state: &str| {
            let mut newer = HashMap::<String, u64>::new();
            let mut groups = Vec::new();
            let mut last_group_bytes = BYTES_REMOVED_AT_ONCE;
            for row in connection
                .prepare(NEWEST_FIRST)?
                .query_map((state, owners.first, owners.last), |row| row.try_into())?
            {
                let (id, owner, size): (i64, String, u32) = row?;
                let total = newer.entry(owner).or_default();
                *total += u64::from(size);
                if *total <= bytes {
                    continue;
                }
                if last_group_bytes >= BYTES_REMOVED_AT_ONCE {
                    groups.push(Vec::new());
                    last_group_bytes = 0;
                }
                groups.last_mut().into_iter().for_each(|ids| ids.push(id));
                last_group_bytes += size.max(PAGE_BYTES);
            }
            Ok(groups)
        };
        for ids in self.query(find_surplus).await? {
            let drop_all = move |connection: &Connection| {
                let mut statement = connection.prepare_cached(DROP)?;
                ids.into_iter()
                    .try_for_each(|id| statement.execute([id]).map(drop))
            };
            self.worker()?.write_in_group(drop_all).await?;
        }
        Ok(())
    }

    async fn close_open(&self, owners: Owners) -> Result<(), StoreError> {
        const SQL: &str = "UPDATE calls SET result = x''
            WHERE state = ? AND owner BETWEEN ? AND ? AND typeof(result) = 'null'";
        let values = (self.state.clone(), owners.first, owners.last);
        self.write(SQL, values).await.map(drop)
    }

    /// A quarter of what the file could grow to. One more result may come on top, and dropping
    /// results takes their size again in the journal. On a full disk nothing can even be removed.
    async fn room(&self) -> Option<u64> {
        if self.folder == Path::new("") {
            return Some(MAX_BYTES_IN_MEMORY);
        }
        Some(self.largest_file_size().await? / 4)
    }

    async fn keys_after(&self, after: CallKey, limit: u32) -> Result<Vec<CallKey>, StoreError> {
        const SQL: &str = "SELECT substr(key, -32) FROM calls
            WHERE key > ? AND key <= ? AND length(result) > 0 ORDER BY key LIMIT ?";
        let values = (self.row_key(after), self.row_key([u8::MAX; 32]), limit);
        self.column(SQL, values).await
    }

    async fn swap_result(
        &self,
        key: CallKey,
        expected: &[u8],
        result: Vec<u8>,
    ) -> Result<bool, StoreError> {
        const SQL: &str = "UPDATE calls SET result = ? WHERE key = ? AND result = ?";
        let values = (result, self.row_key(key), expected.to_vec());
        Ok(self.write(SQL, values).await? > 0)
    }
}

fn key_prefix(state: &str) -> Vec<u8> {
    Sha256::digest(state)[..STATE_DIGEST_BYTES].into()
}

pub fn rename_state(transaction: &Connection, from: &str, to: &str) -> rusqlite::Result<()> {
    const SQL: &str = "UPDATE OR IGNORE calls SET state = ?, key = unhex(hex(?) || hex(substr(key, -32))) WHERE state = ?";
    transaction
        .execute(SQL, (to, key_prefix(to), from))
        .map(drop)
}

/// Encrypts the results that were stored before the state had a key.
pub fn encrypt_results(
    transaction: &Connection,
    state: &str,
    cipher: &Cipher,
) -> Result<(), Cause> {
    let mut select = transaction
        .prepare("SELECT id, key, result FROM calls WHERE state = ? AND length(result) > 0")?;
    let mut update = transaction.prepare("UPDATE calls SET result = ? WHERE id = ?")?;
    for row in select.query_map([state], |row| row.try_into())? {
        let (id, key, result): (i64, Vec<u8>, Vec<u8>) = row?;
        let record = RecordKey::of_call(key.get(STATE_DIGEST_BYTES..).unwrap_or_default());
        if cipher.would_encrypt(&record, &result) {
            update.execute((cipher.encode(&record, result)?, id))?;
        }
    }
    Ok(())
}
