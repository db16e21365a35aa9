//! The statements on the table of records.

use async_trait::async_trait;

use super::{Parameters, Postgres};
use crate::store::error::StoreError;
use crate::store::key::{Owners, RecordKey, RecordKind};
use crate::store::traits::{RecordStore, Write};

impl Postgres {
    /// Runs a write in which `$1` is the state, `$2` is the kind, and `more` follow. Returns how
    /// many rows it changed.
    async fn write(
        &self,
        statement: &str,
        kind: RecordKind,
        more: Parameters<'_>,
    ) -> Result<usize, StoreError> {
        let kind: &str = kind.into();
        let before: Parameters = &[&self.state, &kind];
        let sql = format!("{statement} RETURNING 1");
        Ok(self.query(&sql, &[before, more].concat()).await?.len())
    }
}

#[async_trait]
impl RecordStore for Postgres {
    async fn get(&self, key: RecordKey) -> Result<Option<Vec<u8>>, StoreError> {
        const SQL: &str = "SELECT value FROM mcp_sidecar_records WHERE state = $1 AND kind = $2 AND owner = $3 AND name = $4";
        let kind: &str = key.kind.into();
        let values: Parameters = &[&self.state, &kind, &key.owner, &key.name];
        Ok(self.column(SQL, values).await?.pop())
    }

    async fn all(
        &self,
        kind: RecordKind,
        owner: &str,
    ) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        const SQL: &str = "SELECT name, value FROM mcp_sidecar_records WHERE state = $1 AND kind = $2 AND owner = $3 ORDER BY id";
        let kind: &str = kind.into();
        let rows = self.query(SQL, &[&self.state, &kind, &owner]).await?;
        rows.iter()
            .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
            .collect()
    }

    async fn names(&self, kind: RecordKind, owner: &str) -> Result<Vec<String>, StoreError> {
        const SQL: &str = r#"SELECT name FROM mcp_sidecar_records
            WHERE state = $1 AND kind = $2 AND owner = $3 ORDER BY name COLLATE "C""#;
        let kind: &str = kind.into();
        self.column(SQL, &[&self.state, &kind, &owner]).await
    }

    async fn owners(
        &self,
        kind: RecordKind,
        among: Owners,
        limit: u32,
    ) -> Result<Vec<String>, StoreError> {
        const SQL: &str = "SELECT DISTINCT owner FROM mcp_sidecar_records
            WHERE state = $1 AND kind = $2 AND owner BETWEEN $3 AND $4 ORDER BY owner LIMIT $5";
        let (kind, limit): (&str, i64) = (kind.into(), limit.into());
        let values: Parameters = &[&self.state, &kind, &among.first, &among.last, &limit];
        self.column(SQL, values).await
    }

    async fn put(&self, key: RecordKey, value: Vec<u8>) -> Result<(), StoreError> {
        const SQL: &str = "INSERT INTO mcp_sidecar_records AS old (state, kind, owner, name, value) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (state, kind, owner, name) DO UPDATE SET value = $5 WHERE old.value != $5";
        self.write(SQL, key.kind, &[&key.owner, &key.name, &value])
            .await?;
        Ok(())
    }

    async fn compare_and_swap(
        &self,
        key: RecordKey,
        expected: Option<Vec<u8>>,
        value: Vec<u8>,
    ) -> Result<bool, StoreError> {
        const INSERT: &str = "INSERT INTO mcp_sidecar_records (state, kind, owner, name, value) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT DO NOTHING";
        const UPDATE: &str = "UPDATE mcp_sidecar_records SET value = $5
            WHERE state = $1 AND kind = $2 AND owner = $3 AND name = $4 AND value = $6";
        let changed = match expected {
            None => {
                self.write(INSERT, key.kind, &[&key.owner, &key.name, &value])
                    .await?
            }
            Some(expected) => {
                self.write(
                    UPDATE,
                    key.kind,
                    &[&key.owner, &key.name, &value, &expected],
                )
                .await?
            }
        };
        Ok(changed > 0)
    }

    async fn remove(
        &self,
        kind: RecordKind,
        owners: Owners,
        name: Option<&str>,
    ) -> Result<usize, StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_records WHERE state = $1 AND kind = $2
            AND owner BETWEEN $3 AND $4 AND ($5 IS NULL OR name = $5)";
        self.write(SQL, kind, &[&owners.first, &owners.last, &name])
            .await
    }

    async fn write_many(&self, kind: RecordKind, writes: Vec<Write>) -> Result<(), StoreError> {
        const SQL: &str = "WITH changes AS (SELECT * FROM unnest($3::text[], $4::text[], $5::bytea[]) AS c (owner, name, value)),
            removed AS (DELETE FROM mcp_sidecar_records WHERE state = $1 AND kind = $2
                AND (owner, name) IN (SELECT owner, name FROM changes WHERE value IS NULL))
            INSERT INTO mcp_sidecar_records (state, kind, owner, name, value)
            SELECT $1, $2, owner, name, value FROM changes WHERE value IS NOT NULL ORDER BY owner, name
            ON CONFLICT (state, kind, owner, name) DO UPDATE SET value = excluded.value, id = DEFAULT";
        let columns = writes.into_iter().map(|it| (it.owner, it.name, it.value));
        let (owners, names, values): (Vec<_>, Vec<_>, Vec<_>) = columns.collect();
        let kind: &str = kind.into();
        self.query(SQL, &[&self.state, &kind, &owners, &names, &values])
            .await
            .map(drop)
    }

    async fn trim(&self, kind: RecordKind, kept: u32) -> Result<(), StoreError> {
        const SQL: &str =
            "DELETE FROM mcp_sidecar_records WHERE state = $1 AND kind = $2 AND id IN (
            SELECT id FROM mcp_sidecar_records WHERE state = $1 AND kind = $2
            ORDER BY row_number() OVER (PARTITION BY owner ORDER BY id DESC), id DESC OFFSET $3)";
        let kind: &str = kind.into();
        self.query(SQL, &[&self.state, &kind, &i64::from(kept)])
            .await
            .map(drop)
    }
}
