//! The statements on the table of idempotency keys.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Parameters, Postgres};
use crate::store::error::StoreError;
use crate::store::key::Owners;
use crate::store::traits::{CallKey, CallRow, CallStore, Claim};

#[async_trait]
impl CallStore for Postgres {
    async fn find(&self, key: CallKey, now: i64) -> Result<Option<CallRow>, StoreError> {
        const SQL: &str = "SELECT fingerprint, result FROM mcp_sidecar_calls
            WHERE state = $1 AND key = $2 AND (expires_at > $3 OR result IS NULL)";
        let rows = self
            .query(SQL, &[&self.state, &key.as_slice(), &now])
            .await?;
        let Some(row) = rows.first() else {
            return Ok(None);
        };
        Ok(Some(CallRow {
            fingerprint: row.try_get(0)?,
            result: row.try_get(1)?,
        }))
    }

    async fn claim(&self, claim: &Claim, now: i64) -> Result<bool, StoreError> {
        const SQL: &str = "INSERT INTO mcp_sidecar_calls AS old (state, key, owner, fingerprint, expires_at) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (key, state) DO UPDATE SET fingerprint = $4, expires_at = $5, result = NULL
            WHERE (old.expires_at <= $6 AND old.result IS NOT NULL) OR old.result = $7 RETURNING 1";
        let values: Parameters = &[
            &self.state,
            &claim.key.as_slice(),
            &claim.owner,
            &claim.fingerprint.as_slice(),
            &claim.expires_at,
            &now,
            &claim.follows.as_deref(),
        ];
        Ok(!self.query(SQL, values).await?.is_empty())
    }

    async fn update(
        &self,
        claim: &Claim,
        result: Option<Arc<[u8]>>,
        expires_at: i64,
    ) -> Result<bool, StoreError> {
        const SQL: &str = "INSERT INTO mcp_sidecar_calls AS old (state, key, owner, fingerprint, expires_at, result) VALUES ($1, $2, $3, $4, $5, $6)
            ON CONFLICT (key, state) DO UPDATE SET expires_at = $5, result = $6
            WHERE old.result IS NULL AND old.expires_at IN ($7, $8) RETURNING 1";
        let values: Parameters = &[
            &self.state,
            &claim.key.as_slice(),
            &claim.owner,
            &claim.fingerprint.as_slice(),
            &expires_at,
            &result.as_deref(),
            &claim.expires_at,
            &claim.renewed_to,
        ];
        Ok(!self.query(SQL, values).await?.is_empty())
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_calls
            WHERE state = $1 AND key = $2 AND result IS NULL AND expires_at IN ($3, $4)";
        let key = claim.key.as_slice();
        let values: Parameters = &[&self.state, &key, &claim.expires_at, &claim.renewed_to];
        self.query(SQL, values).await.map(drop)
    }

    /// This takes other states' rows too, since their proxies may never run again.
    async fn remove_expired(&self, now: i64, earlier: i64) -> Result<usize, StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_calls WHERE (key, state) IN
            (SELECT key, state FROM mcp_sidecar_calls WHERE expires_at <= $1 AND (result IS NOT NULL OR expires_at <= $2)
                ORDER BY expires_at LIMIT 500 FOR UPDATE SKIP LOCKED)
            RETURNING 1";
        Ok(self.query(SQL, &[&now, &earlier]).await?.len())
    }

    async fn result_sizes(&self) -> Result<Vec<u64>, StoreError> {
        const SQL: &str = "SELECT sum(length(result)) FROM mcp_sidecar_calls WHERE state = $1 AND length(result) > 0 GROUP BY owner";
        let rows = self.query(SQL, &[&self.state]).await?;
        rows.iter()
            .map(|row| Ok(row.try_get::<_, i64>(0)?.unsigned_abs()))
            .collect()
    }

    /// A row whose next round has begun meanwhile has no result, and must stay so.
    async fn trim_results(&self, owners: Owners, bytes: u64) -> Result<(), StoreError> {
        const SQL: &str = r#"WITH totals AS (
                SELECT key, sum(length(result)) OVER (PARTITION BY owner ORDER BY id DESC) AS total
                FROM mcp_sidecar_calls WHERE state = $1 AND owner COLLATE "C" BETWEEN $2 AND $3 AND length(result) > 0
            )
            UPDATE mcp_sidecar_calls SET result = '' WHERE state = $1 AND length(result) > 0
            AND key IN (SELECT key FROM totals WHERE total > $4)"#;
        let bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
        let values: Parameters = &[&self.state, &owners.first, &owners.last, &bytes];
        self.query(SQL, values).await.map(drop)
    }

    async fn close_open(&self, owners: Owners) -> Result<(), StoreError> {
        const SQL: &str = r#"UPDATE mcp_sidecar_calls SET result = ''
            WHERE state = $1 AND owner COLLATE "C" BETWEEN $2 AND $3 AND result IS NULL"#;
        let values: Parameters = &[&self.state, &owners.first, &owners.last];
        self.query(SQL, values).await.map(drop)
    }

    async fn keys_after(&self, after: CallKey, limit: u32) -> Result<Vec<CallKey>, StoreError> {
        const SQL: &str = "SELECT key FROM mcp_sidecar_calls
            WHERE state = $1 AND key > $2 AND length(result) > 0 ORDER BY key LIMIT $3";
        let values: Parameters = &[&self.state, &after.as_slice(), &i64::from(limit)];
        let keys: Vec<Vec<u8>> = self.column(SQL, values).await?;
        Ok(keys.into_iter().flat_map(CallKey::try_from).collect())
    }

    async fn swap_result(
        &self,
        key: CallKey,
        expected: &[u8],
        result: Vec<u8>,
    ) -> Result<bool, StoreError> {
        const SQL: &str = "UPDATE mcp_sidecar_calls SET result = $4
            WHERE state = $1 AND key = $2 AND result = $3 RETURNING 1";
        let values: Parameters = &[&self.state, &key.as_slice(), &expected, &result];
        Ok(!self.query(SQL, values).await?.is_empty())
    }
}
