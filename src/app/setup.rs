//! What every command starts from: the config and the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::AppError;
use crate::config::{Config, ServerConfig, Sources};
use crate::platform;
use crate::sandbox::Protected;
use crate::store::{Store, StoreError};
use crate::telemetry::traces::Tracer;

const SHORTEST_SAFE_KEY: usize = 16;

pub struct Setup {
    /// The path of the config file.
    pub path: PathBuf,
    pub config: Config,
    /// The files that the config was read from, which are watched for changes.
    pub sources: Sources,
    pub state_folder: Option<PathBuf>,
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

    /// What sandboxed servers must be kept from.
    pub(super) fn protected(&self) -> Protected {
        let settings = &self.config.settings;
        let audit_log = settings.audit_log.iter().filter(|path| path.is_absolute());
        let own = [&self.path]
            .into_iter()
            .chain(&self.state_folder)
            .chain(audit_log);
        Protected {
            paths: own.chain(&self.sources.secret_paths).cloned().collect(),
            workspace_root: settings
                .workspaces
                .as_ref()
                .map(|workspaces| workspaces.layout.root.clone()),
        }
    }

    pub(super) fn has_server_in_file(&self, name: &str) -> bool {
        self.config.servers.iter().any(|server| server.name == name)
    }

    /// The key comes from the environment or else from the store, so that what it has signed is
    /// still good after a restart. Without either, it lasts only as long as the process.
    pub(super) async fn signing_key(&self) -> [u8; 32] {
        if let Some(given) = key_from_environment("MCP_SIDECAR_SESSION_KEY") {
            return Sha256::digest(given).into();
        }
        let fresh = platform::random::<32>();
        let keep_existing =
            |stored: Option<String>| Ok::<_, ()>(stored.unwrap_or_else(|| hex::encode(fresh)));
        let stored = self.store.keys.update("session-key", keep_existing).await;
        let key = stored
            .ok()
            .and_then(|stored| hex::decode(stored.ok()?).ok());
        Sha256::digest(key.unwrap_or(fresh.into())).into()
    }
}

/// Opens the state of the config at `path`.
///
/// Without the key to an encrypted state, the proxy would serve as if its pins, profiles and secrets
/// had been deleted. So that is an error, though a store that is merely missing is not.
pub fn open_store(folder: Option<&Path>, path: &Path) -> Result<Store, AppError> {
    let state_key = key_from_environment("MCP_SIDECAR_STATE_KEY");
    let store = Store::open(folder, path, state_key.as_deref());
    match store.error().filter(StoreError::is_about_key) {
        Some(error) => Err(AppError::StateKey(error)),
        None => Ok(store),
    }
}

fn key_from_environment(variable: &str) -> Option<String> {
    let given = std::env::var(variable).ok()?;
    let key = Some(given.trim()).filter(|key| !key.is_empty())?;
    if key.len() < SHORTEST_SAFE_KEY {
        tracing::warn!(
            "{variable} is short enough to be guessed; use 32 random characters or more"
        );
    }
    Some(key.into())
}
