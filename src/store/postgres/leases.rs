//! The leases by which replicas know of each other, and the homes that each lease holds.
//!
//! A lease ends only when its row is removed. So leases that ran out while the database was down
//! can be renewed, and their homes stand. All times are the database's.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use tokio_postgres::Row;

use super::{Parameters, Postgres};
use crate::store::error::StoreError;
use crate::store::key::RecordKey;

/// How long a replica's lease lasts unless it is renewed.
pub const LEASE_TIME: Duration = Duration::from_secs(5);
/// How long a home is kept after it was last asked for.
pub const HOME_TIME: Duration = Duration::from_secs(30 * 60);

/// It is random, so that no lease in a copy of the database has the number of one in the original.
pub type LeaseId = i64;

/// What replicas know of each other.
#[derive(Clone, PartialEq)]
pub struct Member {
    pub id: String,
    /// A host and a port.
    pub address: String,
    pub uses_tls: bool,
    /// Whoever knows this can pass requests to the replica.
    pub secret: String,
    pub is_draining: bool,
}

/// A replica's lease, as the database shows it.
pub struct Lease {
    pub id: LeaseId,
    pub member: Member,
    pub expires_at: SystemTime,
}

/// The leases of the replicas that share a state and can reach each other.
#[derive(Clone)]
pub struct Leases {
    database: Arc<Postgres>,
    network: String,
}

impl Leases {
    pub(in crate::store) fn new(database: Arc<Postgres>) -> Self {
        Self {
            database,
            network: String::new(),
        }
    }

    /// The leases of replicas whose addresses mean something only on the network of this name.
    pub fn within_network(self, network: String) -> Self {
        Self { network, ..self }
    }

    pub fn was_down_within(&self, time: Duration) -> bool {
        let failed_at = *self.database.failed_at.lock();
        failed_at.is_some_and(|at| at.elapsed() < time)
    }

    async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>, StoreError> {
        self.database.query_promptly(sql, parameters).await
    }

    fn stored_secret(&self, member: &Member) -> Result<Vec<u8>, StoreError> {
        let (key, secret) = (RecordKey::of_replica(&member.id), member.secret.clone());
        Ok(self.database.cipher.encode(&key, secret.into())?)
    }

    /// Takes a new lease in place of the replica's last. That of a replica which has died at the
    /// same address ends too.
    pub async fn take(&self, member: &Member) -> Result<LeaseId, StoreError> {
        const SQL: &str = "WITH ended AS (
                DELETE FROM mcp_sidecar_replicas WHERE state = $1 AND network = $2
                AND (id = $3 OR (address = $4 AND NOT is_draining AND NOT $7))
            )
            INSERT INTO mcp_sidecar_replicas (state, network, id, address, uses_tls, secret, is_draining, expires_at, lease)
            OVERRIDING SYSTEM VALUE VALUES ($1, $2, $3, $4, $5, $6, $7, now() + make_interval(secs => $8), $9)";
        let lease = LeaseId::from_ne_bytes(crate::platform::random());
        let parameters: Parameters = &[
            &self.database.state,
            &self.network,
            &member.id,
            &member.address,
            &member.uses_tls,
            &self.stored_secret(member)?,
            &member.is_draining,
            &LEASE_TIME.as_secs_f64(),
            &lease,
        ];
        self.query(SQL, parameters).await.map(|_| lease)
    }

    /// Returns false if the lease has ended. The secret is written anew, in case the state has been
    /// moved to another key.
    pub async fn renew(&self, lease: LeaseId, member: &Member) -> Result<bool, StoreError> {
        const SQL: &str = "UPDATE mcp_sidecar_replicas SET expires_at = now() + make_interval(secs => $2), uses_tls = $3, secret = $4
            WHERE lease = $1 RETURNING 1";
        let (time, secret) = (LEASE_TIME.as_secs_f64(), self.stored_secret(member)?);
        let parameters: Parameters = &[&lease, &time, &member.uses_tls, &secret];
        Ok(!self.query(SQL, parameters).await?.is_empty())
    }

    pub async fn end(&self, lease: LeaseId) -> Result<(), StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_replicas WHERE lease = $1";
        self.query(SQL, &[&lease]).await.map(drop)
    }

    /// Ends the leases that have not been renewed in time, and returns how many. Those of other
    /// networks, where no replica may be left to do it, go much later.
    pub async fn end_expired(&self) -> Result<usize, StoreError> {
        const SQL: &str = "DELETE FROM mcp_sidecar_replicas WHERE state = $1
            AND expires_at < now() - CASE WHEN network = $2 THEN interval '0' ELSE interval '1 hour' END
            RETURNING 1";
        let parameters: Parameters = &[&self.database.state, &self.network];
        Ok(self.query(SQL, parameters).await?.len())
    }

    /// A replica whose secret this process has no key to is left out.
    pub async fn all(&self) -> Result<Vec<Lease>, StoreError> {
        const SQL: &str =
            "SELECT lease, id, address, uses_tls, secret, is_draining, expires_at FROM mcp_sidecar_replicas
            WHERE state = $1 AND network = $2 ORDER BY lease";
        let mut leases = Vec::new();
        for row in self
            .query(SQL, &[&self.database.state, &self.network])
            .await?
        {
            let id: String = row.try_get("id")?;
            let secret = self
                .database
                .cipher
                .decode(&RecordKey::of_replica(&id), row.try_get("secret")?);
            let Ok(secret) = secret else { continue };
            let member = Member {
                id,
                address: row.try_get("address")?,
                uses_tls: row.try_get("uses_tls")?,
                secret: String::from_utf8_lossy(&secret).into(),
                is_draining: row.try_get("is_draining")?,
            };
            leases.push(Lease {
                id: row.try_get("lease")?,
                member,
                expires_at: row.try_get("expires_at")?,
            });
        }
        Ok(leases)
    }

    /// Returns the lease that holds a home, and renews the home. A free one goes to `lease`, unless
    /// that has ended or its replica drains.
    pub async fn claim_home(
        &self,
        home: &str,
        lease: Option<LeaseId>,
    ) -> Result<Option<LeaseId>, StoreError> {
        const SQL: &str = "WITH claimed AS (
                INSERT INTO mcp_sidecar_homes (key, lease, expires_at)
                SELECT $1, lease, now() + make_interval(secs => $3) FROM mcp_sidecar_replicas WHERE lease = $2 AND NOT is_draining
                ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at RETURNING lease
            )
            SELECT coalesce((SELECT lease FROM claimed), (SELECT lease FROM mcp_sidecar_homes WHERE key = $1))";
        let rows = self
            .database
            .query(
                SQL,
                &[&self.home_key(home), &lease, &HOME_TIME.as_secs_f64()],
            )
            .await?;
        Ok(rows
            .first()
            .map(|row| row.try_get(0))
            .transpose()?
            .flatten())
    }

    /// Renews those of `homes` that `lease` holds, and frees all that have expired.
    pub async fn maintain_homes(&self, lease: LeaseId, homes: &[String]) -> Result<(), StoreError> {
        const RENEW: &str = "UPDATE mcp_sidecar_homes SET expires_at = now() + make_interval(secs => $3) WHERE lease = $1 AND key = ANY($2)";
        const FREE: &str = "DELETE FROM mcp_sidecar_homes WHERE key IN
            (SELECT key FROM mcp_sidecar_homes WHERE expires_at < now() FOR UPDATE SKIP LOCKED)";
        let keys: Vec<_> = homes.iter().map(|home| self.home_key(home)).collect();
        self.database
            .query(RENEW, &[&lease, &keys, &HOME_TIME.as_secs_f64()])
            .await?;
        self.database.query(FREE, &[]).await?;
        Ok(())
    }

    fn home_key(&self, home: &str) -> Vec<u8> {
        Sha256::digest(format!("{}\0{}\0{home}", self.database.state, self.network)).to_vec()
    }
}
