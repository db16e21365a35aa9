//! Typed access to the records of one kind.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::StoreError;
use super::traits::{RecordKind, RecordStore};

/// One record for each server. The module that owns the records chooses their type.
#[derive(Clone)]
pub struct Table {
    records: Arc<dyn RecordStore>,
    kind: RecordKind,
}

impl Table {
    pub(super) fn new(records: Arc<dyn RecordStore>, kind: RecordKind) -> Self {
        Self { records, kind }
    }

    fn name(&self) -> &'static str {
        self.kind.into()
    }

    pub async fn get<T: DeserializeOwned>(&self, server: &str) -> Result<Option<T>, StoreError> {
        let text = self.records.get(self.kind, server).await?;
        Ok(text.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Returns every record with its server's name, oldest first. An unreadable one is skipped, so
    /// that it doesn't cost the others.
    pub async fn all<T: DeserializeOwned>(&self) -> Result<Vec<(String, T)>, StoreError> {
        let mut records = Vec::new();
        for (server, text) in self.records.all(self.kind).await? {
            match serde_json::from_str(&text) {
                Ok(record) => records.push((server, record)),
                Err(_) => {
                    let table = self.name();
                    tracing::warn!(server, "its record in the stored {table} is unreadable");
                }
            }
        }
        Ok(records)
    }

    pub async fn put(&self, server: &str, record: &impl Serialize) -> Result<(), StoreError> {
        let text = serde_json::to_string(record)?;
        self.records.put(self.kind, server, text).await
    }

    /// Replaces a record with what `decide` makes of it. If `decide` refuses, nothing changes.
    ///
    /// If another writer gets in between, `decide` is called again with the newer record.
    pub async fn update<T: Serialize + DeserializeOwned, E>(
        &self,
        server: &str,
        decide: impl Fn(Option<T>) -> Result<T, E>,
    ) -> Result<Result<T, E>, StoreError> {
        loop {
            let old_text = self.records.get(self.kind, server).await?;
            let old = old_text.as_deref().map(serde_json::from_str).transpose()?;
            let new = match decide(old) {
                Ok(new) => new,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let new_text = serde_json::to_string(&new)?;
            if old_text.as_ref() == Some(&new_text) {
                return Ok(Ok(new));
            }
            let swap = self
                .records
                .compare_and_swap(self.kind, server, old_text, new_text);
            if swap.await? {
                return Ok(Ok(new));
            }
        }
    }

    /// Returns whether there was such a record.
    pub async fn remove(&self, server: &str) -> Result<bool, StoreError> {
        self.records.remove(self.kind, server).await
    }

    /// Removes a record that nothing needs any more. A failure is only logged.
    pub async fn forget(&self, server: &str) {
        if let Err(error) = self.remove(server).await {
            tracing::warn!(server, "can't drop its stored {}: {error}", self.name());
        }
    }
}
