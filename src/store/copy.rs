//! Copies a state out of SQLite, into a store with the same state key.

use std::path::Path;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::calls::time_in;
use super::cipher::Cipher;
use super::key::{RecordKey, RecordKind};
use super::sqlite::{ExportedCall, Sqlite, StateFile};
use super::traits::Coordinator;
use super::{StateKeys, Store, StoreError};

/// A state in SQLite that has something in it.
pub struct SourceState {
    database: Sqlite,
    records: Vec<(RecordKey, Vec<u8>)>,
}

pub struct Copied {
    pub records: usize,
    pub idempotency_keys: usize,
}

impl SourceState {
    /// `None` if the folder has no such state.
    pub async fn open(
        folder: &Path,
        state: &str,
        keys: Option<&StateKeys>,
    ) -> Result<Option<Self>, StoreError> {
        if !may_exist(folder, state).await? {
            return Ok(None);
        }
        let database = Sqlite::open(StateFile::new(folder, state, Cipher::new(keys)));
        if let Some(error) = database.open_error() {
            return Err(error);
        }
        let mut records = database.export_records().await?;
        if !has_content(&database, &records).await? {
            return Ok(None);
        }
        let check = RecordKey::state_key_check().identity();
        records.retain(|(key, _)| key.identity() != check);
        Ok(Some(Self { database, records }))
    }

    /// Names the records that the target has with another value. Saved lists, vectors, used
    /// sessions and the session key don't count, since any proxy that has started makes its own.
    pub async fn conflicts_with(&self, target: &Store) -> Result<Vec<String>, StoreError> {
        let mut conflicts = Vec::new();
        for (key, value) in &self.records {
            if matches!(
                key.kind,
                RecordKind::Listings
                    | RecordKind::Vectors
                    | RecordKind::Sessions
                    | RecordKind::Detached
                    | RecordKind::Keys
            ) {
                continue;
            }
            let Some(existing) = target.vault.database.get(key.clone()).await? else {
                continue;
            };
            if target.vault.cipher.decode(key, &existing)?
                != target.vault.cipher.decode(key, value)?
            {
                conflicts.push(format!("{} {:?}", <&str>::from(key.kind), key.name));
            }
        }
        Ok(conflicts)
    }

    /// The source stays as it is, and a copy that was cut short can be run again.
    pub async fn copy_to(self, target: &Store) -> Result<Copied, StoreError> {
        let mut copied = Copied {
            records: self.records.len(),
            idempotency_keys: 0,
        };
        for (key, value) in self.records {
            target.vault.database.put(key, value).await?;
        }
        let now = time_in(Duration::ZERO);
        let mut last_id = 0;
        loop {
            let page = self.database.export_calls(last_id, now).await?;
            let Some(last) = page.last() else {
                return Ok(copied);
            };
            last_id = last.id;
            copied.idempotency_keys += page.len();
            try_join_all(page.into_iter().map(|row| copy_call(row, target, now))).await?;
        }
    }
}

/// A key that the target already has is left alone, because its call may be running there.
async fn copy_call(row: ExportedCall, target: &Store, now: i64) -> Result<(), StoreError> {
    let ExportedCall { claim, result, .. } = row;
    if target.vault.database.claim(&claim, now).await? && result.is_some() {
        target
            .vault
            .database
            .update(&claim, result.map(Into::into), claim.expires_at)
            .await?;
    }
    Ok(())
}

/// Looks without the state key, since opening a new state with a key binds the state to it. A
/// state that can't be opened that way may be an encrypted one.
async fn may_exist(folder: &Path, state: &str) -> Result<bool, StoreError> {
    if !Sqlite::exists_in(folder) {
        return Ok(false);
    }
    let database = Sqlite::open(StateFile::new(folder, state, Cipher::default()));
    if database.open_error().is_some() {
        return Ok(true);
    }
    has_content(&database, &database.export_records().await?).await
}

/// The session key doesn't count, since a migration gives one to whatever state is being opened.
async fn has_content(
    database: &Sqlite,
    records: &[(RecordKey, Vec<u8>)],
) -> Result<bool, StoreError> {
    let calls = database.export_calls(0, time_in(Duration::ZERO)).await?;
    Ok(!calls.is_empty() || records.iter().any(|(key, _)| key.kind != RecordKind::Keys))
}
