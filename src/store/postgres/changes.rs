//! The statements on the table of changes.

use async_trait::async_trait;

use super::Postgres;
use crate::store::error::StoreError;
use crate::store::key::RecordKey;
use crate::store::traits::{ChangeStore, Revision};

#[async_trait]
impl ChangeStore for Postgres {
    async fn latest_revision(&self) -> Result<Revision, StoreError> {
        const SQL: &str =
            "SELECT revision FROM mcp_sidecar_changes WHERE state = $1 ORDER BY 1 DESC LIMIT 1";
        Ok(self.column(SQL, &[&self.state]).await?.pop().unwrap_or(0))
    }

    async fn changes_after(
        &self,
        revision: Revision,
        limit: u32,
    ) -> Result<Vec<(Revision, RecordKey)>, StoreError> {
        const SQL: &str = "SELECT revision, kind, owner, name FROM mcp_sidecar_changes
            WHERE state = $1 AND revision > $2 ORDER BY revision LIMIT $3";
        let (mut changes, limit) = (Vec::new(), i64::from(limit));
        for row in self
            .query_promptly(SQL, &[&self.state, &revision, &limit])
            .await?
        {
            let (owner, name) = (row.try_get(2)?, row.try_get(3)?);
            if let Ok(kind) = row.try_get::<_, &str>(1)?.parse() {
                changes.push((row.try_get(0)?, RecordKey { kind, owner, name }));
            }
        }
        Ok(changes)
    }

    async fn log_change(&self, key: RecordKey) -> Result<(), StoreError> {
        const SQL: &str = "SELECT mcp_sidecar_log_change($1, $2, $3, $4)";
        let kind: &str = key.kind.into();
        self.query(SQL, &[&self.state, &kind, &key.owner, &key.name])
            .await
            .map(drop)
    }

    async fn remove_changes_before(&self, revision: Revision) -> Result<(), StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_changes WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM mcp_sidecar_changes WHERE revision < $1 FOR UPDATE SKIP LOCKED))";
        self.query(SQL, &[&revision]).await.map(drop)
    }
}
