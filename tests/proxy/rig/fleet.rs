//! Replicas of the proxy on one PostgreSQL.

use futures_util::future::join_all;

use super::*;

pub struct Fleet {
    pub rig: Rig,
    pub database: TestPostgres,
    pub puppet: Puppet,
}

impl Fleet {
    /// The config has the puppet as `s`. `None` if PostgreSQL is not installed.
    pub async fn new(entry: Value, sidecar: Value) -> Option<Self> {
        let database = TestPostgres::start()?;
        let mut rig = Rig::new();
        rig.env.push(("MCP_SIDECAR_STORE", database.url()));
        let puppet = rig.puppet(json!({})).await;
        rig.configure(json!({"s": puppet.entry_with(entry)}), sidecar);
        Some(Self {
            rig,
            database,
            puppet,
        })
    }

    pub async fn plain() -> Option<Self> {
        Self::new(json!({}), json!({})).await
    }

    pub async fn start<const N: usize>(&self) -> [Proxy; N] {
        let replicas = join_all((0..N).map(|_| self.rig.start())).await;
        for replica in &replicas {
            replica.until_metric("replicas", N as f64).await;
        }
        replicas.try_into().ok().unwrap()
    }
}

/// The `_meta` of a call with this idempotency key.
pub fn key(name: &str) -> Value {
    json!({"mcp-sidecar/idempotencyKey": name})
}
