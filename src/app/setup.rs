//! What every command starts from: the config and the store.

use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::config::{Config, ServerConfig, Sources};
use crate::platform;
use crate::store::{Store, StoreError};
use crate::telemetry::traces::Tracer;

const KEY_VARIABLE: &str = "MCP_SIDECAR_SESSION_KEY";
const SHORTEST_SAFE_KEY: usize = 16;

pub struct Setup {
    /// The path of the config file.
    pub path: PathBuf,
    pub config: Config,
    /// The files that the config was read from, which are watched for changes.
    pub sources: Sources,
    pub store: Store,
    pub tracer: Option<Arc<Tracer>>,
}

impl Setup {
    /// The file's servers, followed by those from the admin API if the store can be read.
    pub async fn servers(&self) -> Vec<Arc<ServerConfig>> {
        let added = self.added_servers().await.unwrap_or_default();
        self.config.servers.iter().cloned().chain(added).collect()
    }

    /// The servers that were added through the admin API, unless the file has one of the same name.
    pub(super) async fn added_servers(&self) -> Result<Vec<Arc<ServerConfig>>, StoreError> {
        let mut servers = Vec::new();
        if self.store.error().is_some() {
            return Ok(servers);
        }
        for (name, entry) in self.store.servers.all().await? {
            if self.has_server_in_file(&name) {
                tracing::warn!(
                    server = name,
                    "the config file's entry hides the one from the admin API"
                );
                continue;
            }
            let (server, error) = ServerConfig::from_api(&name, &entry, &self.config.settings);
            if let Some(error) = error {
                tracing::error!(
                    server = name,
                    "its entry from the admin API is invalid now: {error}"
                );
            }
            servers.push(Arc::new(server));
        }
        Ok(servers)
    }

    pub(super) fn has_server_in_file(&self, name: &str) -> bool {
        self.config.servers.iter().any(|server| server.name == name)
    }

    /// The key comes from the environment or else from the store, so that what it has signed is
    /// still good after a restart. Without either, it lasts only as long as the process.
    pub(super) async fn signing_key(&self) -> [u8; 32] {
        let given = std::env::var(KEY_VARIABLE).unwrap_or_default();
        let key = if given.trim().is_empty() {
            let fresh = platform::random::<32>().to_vec();
            let stored = self
                .store
                .secrets
                .get_or_insert("session-key", fresh.clone());
            stored.await.unwrap_or(fresh)
        } else {
            given.trim().into()
        };
        if key.len() < SHORTEST_SAFE_KEY {
            tracing::warn!(
                "{KEY_VARIABLE} is short enough to be guessed; use 32 random characters or more"
            );
        }
        Sha256::digest(key).into()
    }
}
