//! The statements on the table `changes`.

use async_trait::async_trait;

use super::Sqlite;
use crate::store::error::StoreError;
use crate::store::key::RecordKey;
use crate::store::traits::{ChangeStore, Revision};

#[async_trait]
impl ChangeStore for Sqlite {
    async fn latest_revision(&self) -> Result<Revision, StoreError> {
        const SQL: &str = "SELECT coalesce(max(revision), 0) FROM changes WHERE state = ?";
        self.query(|connection, state| connection.query_row(SQL, [state], |row| row.get(0)))
            .await
    }

    async fn changes_after(
        &self,
        revision: Revision,
        limit: u32,
    ) -> Result<Vec<(Revision, RecordKey)>, StoreError> {
        const SQL: &str = "SELECT revision, kind, owner, name FROM changes
            WHERE state = ? AND revision > ? ORDER BY revision LIMIT ?";
        self.query(move |connection, state| {
            let mut changes = Vec::new();
            let mut statement = connection.prepare_cached(SQL)?;
            for row in statement.query_map((state, revision, limit), |row| row.try_into())? {
                let (revision, kind, owner, name): (_, String, _, _) = row?;
                let key = kind.parse().map(|kind| RecordKey { kind, owner, name });
                changes.extend(key.map(|key| (revision, key)));
            }
            Ok(changes)
        })
        .await
    }

    async fn log_change(&self, key: RecordKey) -> Result<(), StoreError> {
        const SQL: &str = "INSERT INTO log_change VALUES (?, ?, ?, ?)";
        let kind: &str = key.kind.into();
        let values = (self.state.clone(), kind, key.owner, key.name);
        self.write(SQL, values).await.map(drop)
    }

    async fn remove_changes_before(&self, revision: Revision) -> Result<(), StoreError> {
        const ANY: &str = "SELECT 1 FROM changes WHERE revision < ?";
        const DELETE: &str = "DELETE FROM changes WHERE revision < ?";
        // Looking first spares most proxies the write lock.
        let any = self.query(move |connection, _| connection.prepare(ANY)?.exists([revision]));
        if any.await? {
            self.write(DELETE, [revision]).await?;
        }
        Ok(())
    }
}
