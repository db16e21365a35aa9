//! Typed access to the records of one kind.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Vault;
use super::error::{Cause, StoreError};
use super::key::{Owners, RecordKey, RecordKind, owner_text};
use super::traits::{LockGuard, Write};
use crate::caller::Owner;

/// Records by name. The module that owns the records chooses their type.
#[derive(Clone)]
pub struct Table {
    pub(super) vault: Vault,
    pub(super) kind: RecordKind,
    pub(super) owner: String,
}

impl Table {
    /// One user's records of this kind.
    pub fn of(&self, owner: &Owner) -> Self {
        Self {
            owner: owner_text(owner),
            ..self.clone()
        }
    }

    fn key(&self, name: &str) -> RecordKey {
        RecordKey {
            kind: self.kind,
            owner: self.owner.clone(),
            name: name.into(),
        }
    }

    fn decode<T: DeserializeOwned>(&self, name: &str, stored: &[u8]) -> Result<T, Cause> {
        Ok(serde_json::from_slice(
            &self.vault.cipher.decode(&self.key(name), stored)?,
        )?)
    }

    /// Why the store could not be opened, if it could not.
    pub fn error(&self) -> Option<StoreError> {
        self.vault.database.open_error()
    }

    /// Whether the state has been moved to a key that this process lacks. Unlike an outage, that
    /// won't pass, so what it keeps in memory meanwhile will never be stored.
    pub async fn is_locked_out(&self) -> bool {
        let cipher = &self.vault.cipher;
        cipher.has_key() && self.vault.follow_key().await.is_err() && cipher.is_locked_out()
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, StoreError> {
        let stored = self.vault.database.get(self.key(name)).await?;
        Ok(stored
            .map(|stored| self.decode(name, &stored))
            .transpose()?)
    }

    /// Returns every record with its name, oldest first. An unreadable one is skipped, so that it
    /// doesn't cost the others.
    pub async fn all<T: DeserializeOwned>(&self) -> Result<Vec<(String, T)>, StoreError> {
        let mut records = Vec::new();
        for (name, stored) in self.vault.database.all(self.kind, &self.owner).await? {
            match self.decode(&name, &stored) {
                Ok(record) => records.push((name, record)),
                Err(_) => {
                    // If the state is now under a key that this process lacks, its records must not
                    // pass for deleted.
                    self.vault.follow_key().await?;
                    let table: &str = self.kind.into();
                    tracing::warn!(name, "its record in the stored {table} is unreadable");
                }
            }
        }
        Ok(records)
    }

    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.vault.database.names(self.kind, &self.owner).await
    }

    pub async fn put(&self, name: &str, record: &impl Serialize) -> Result<(), StoreError> {
        let (key, vault) = (self.key(name), &self.vault);
        let value = vault.cipher.encode(&key, serde_json::to_vec(record)?)?;
        vault.database.put(key.clone(), value.clone()).await?;
        vault.keep_up_with_rekey(key, &value).await;
        Ok(())
    }

    /// Writes or removes many users' records at once. They must be of a kind that isn't encrypted.
    pub async fn write_many<T: Serialize>(
        &self,
        records: impl Iterator<Item = (&Owner, &str, Option<T>)>,
    ) -> Result<(), StoreError> {
        debug_assert!(!self.kind.is_sensitive());
        let mut writes = Vec::new();
        for (owner, name, record) in records {
            writes.push(Write {
                owner: owner_text(owner),
                name: name.into(),
                value: record.as_ref().map(serde_json::to_vec).transpose()?,
            });
        }
        self.vault.database.write_many(self.kind, writes).await
    }

    /// Removes all but `kept` of all users' records. Whoever has the most loses their oldest.
    pub async fn trim(&self, kept: u32) -> Result<(), StoreError> {
        self.vault.database.trim(self.kind, kept).await
    }

    /// Replaces a record with what `decide` makes of it. If `decide` refuses, nothing changes.
    ///
    /// If another writer gets in between, `decide` is called again with the newer record.
    pub async fn update<T: Serialize + DeserializeOwned, E>(
        &self,
        name: &str,
        decide: impl Fn(Option<T>) -> Result<T, E>,
    ) -> Result<Result<T, E>, StoreError> {
        let key = self.key(name);
        loop {
            let stored = self.vault.database.get(key.clone()).await?;
            let old_json = stored
                .as_ref()
                .map(|stored| self.vault.cipher.decode(&key, stored))
                .transpose()?;
            let old = old_json
                .as_deref()
                .map(serde_json::from_slice)
                .transpose()?;
            let new = match decide(old) {
                Ok(new) => new,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let new_json = serde_json::to_vec(&new)?;
            if old_json.as_ref() == Some(&new_json) {
                return Ok(Ok(new));
            }
            let Vault { database, cipher } = &self.vault;
            let value = cipher.encode(&key, new_json)?;
            let swapping = database.compare_and_swap(key.clone(), stored, value.clone());
            if swapping.await? {
                self.vault.keep_up_with_rekey(key, &value).await;
                return Ok(Ok(new));
            }
        }
    }

    /// Returns whether there was such a record.
    pub async fn remove(&self, name: &str) -> Result<bool, StoreError> {
        let owners = Owners::only(&self.owner);
        let removed = self.vault.database.remove(self.kind, owners, Some(name));
        Ok(removed.await? > 0)
    }

    /// Removes a record that nothing needs any more, and each user's record of that name. A failure
    /// is only logged.
    pub async fn forget(&self, name: &str) {
        let database = &self.vault.database;
        if let Err(error) = database.remove(self.kind, Owners::all(), Some(name)).await {
            let table: &str = self.kind.into();
            tracing::warn!(name, "can't drop its stored {table}: {error}");
        }
    }

    /// Waits for a lock on one record that holds across processes. Only other takers of the lock
    /// are kept out.
    pub async fn lock(&self, name: &str) -> Result<LockGuard, StoreError> {
        self.vault.database.lock(self.key(name)).await
    }
}
