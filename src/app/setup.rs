//! What every command starts from: the config and the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::AppError;
use crate::config::{Config, ServerConfig, Settings, Sources, StoreUrl};
use crate::sandbox::Protected;
use crate::store::{Location, StateKeys, Store, StoreError};
use crate::telemetry::traces::Tracer;
use crate::{background, platform};

const SHORTEST_SAFE_KEY: usize = 16;

pub struct Setup {
    /// The path of the config file.
    pub path: PathBuf,
    pub config: Config,
    /// The files that the config was read from, which are watched for changes.
    pub sources: Sources,
    pub state_folder: Option<PathBuf>,
    pub install_folder: Option<PathBuf>,
    pub state_location: StateLocation,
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

    /// The file's own warnings, and what it hides of that which was added through the admin API.
    pub(super) async fn warnings(&self) -> Vec<String> {
        let mut servers = self.store.servers.names().await.unwrap_or_default();
        servers.retain(|name| self.has_server_in_file(name));
        let mut profiles = self.store.profiles.names().await.unwrap_or_default();
        profiles.retain(|name| self.config.settings.profiles.contains_key(&**name));
        let mut warnings = self.config.warnings.clone();
        for (kind, names) in [("server", servers), ("profile", profiles)] {
            warnings.extend(names.iter().map(|name| {
                format!("the config file's {kind} {name:?} hides the one from the admin API")
            }));
        }
        warnings
    }

    /// What sandboxed servers must be kept from.
    pub(super) fn protected(&self) -> Protected {
        let settings = &self.config.settings;
        let audit_log = settings.audit_log.iter().filter(|path| path.is_absolute());
        let store_identity = self.state_location.url.iter().flat_map(|url| &url.identity);
        let sockets = background::runtime_folder();
        let own = [&self.path, &sockets]
            .into_iter()
            .chain(&self.state_folder)
            .chain(&self.install_folder)
            .chain(store_identity.map(|(_, key)| key))
            .chain(audit_log);
        let workspaces = settings.workspaces.as_ref();
        Protected {
            paths: own.chain(&self.sources.secret_paths).cloned().collect(),
            workspace_root: workspaces.map(|workspaces| workspaces.layout.root.clone()),
        }
    }

    pub(super) fn has_server_in_file(&self, name: &str) -> bool {
        self.config.servers.iter().any(|server| server.name == name)
    }

    /// The key comes from the environment or else from the store, so that what it has signed is
    /// still good after a restart, and on every replica. `None` while the store is unavailable.
    pub(super) async fn signing_key(&self) -> Option<[u8; 32]> {
        if let Some(given) = key_from_environment("MCP_SIDECAR_SESSION_KEY") {
            return Some(Sha256::digest(given).into());
        }
        let fresh = platform::random::<32>();
        let keep_existing =
            |stored: Option<String>| Ok::<_, ()>(stored.unwrap_or_else(|| hex::encode(fresh)));
        let stored = self.store.keys.update("session-key", keep_existing).await;
        let key = hex::decode(stored.ok()?.ok()?).ok()?;
        Some(Sha256::digest(key).into())
    }
}

/// Where a config's state is kept, and under what name. The environment comes before the config.
#[derive(PartialEq)]
pub struct StateLocation {
    pub url: Option<StoreUrl>,
    pub name: String,
    is_named_by_path: bool,
}

impl StateLocation {
    pub fn of(path: &Path, settings: &Settings) -> Result<Self, AppError> {
        let url = match from_environment("MCP_SIDECAR_STORE") {
            Some(text) => Some(StoreUrl::parse(&text).map_err(AppError::StoreUrl)?),
            None => settings.store.clone(),
        };
        let name = from_environment("MCP_SIDECAR_STATE_NAME").or(settings.state_name.clone());
        Ok(Self {
            url,
            is_named_by_path: name.is_none(),
            name: name.unwrap_or_else(|| default_state_name(path)),
        })
    }

    /// Without the key to an encrypted state, the proxy would serve as if its pins, profiles and
    /// secrets had been deleted. So that is an error, though a store that is merely missing is not.
    ///
    /// `servers` are those by which a renamed config finds its old state.
    pub async fn open(
        &self,
        folder: Option<&Path>,
        servers: &[Arc<ServerConfig>],
    ) -> Result<Store, AppError> {
        let keys = state_keys();
        let location = match &self.url {
            Some(url) => Location::Postgres(url),
            None if self.is_named_by_path => Location::Folder(folder, servers),
            None => Location::Folder(folder, &[]),
        };
        let store = Store::open(location, &self.name, keys.as_ref()).await;
        match store.error().filter(StoreError::needs_operator) {
            Some(error) => Err(AppError::State(error)),
            None if store.error().is_none() && store.lacks_previous_key().await => {
                Err(AppError::State(StoreError::UnfinishedRekey))
            }
            None => Ok(store),
        }
    }
}

/// The config's path. Only the folder is made canonical, because the file of a mounted ConfigMap is
/// a symlink whose target changes with every edit. Folders that don't exist yet stay as they are.
pub fn default_state_name(config: &Path) -> String {
    let absolute = std::path::absolute(config).unwrap_or(config.into());
    let resolve = |folder: &Path| {
        let rest = absolute.strip_prefix(folder).ok()?;
        Some(folder.canonicalize().ok()?.join(rest))
    };
    let resolved = absolute.ancestors().skip(1).find_map(resolve);
    resolved.unwrap_or(absolute).display().to_string()
}

pub fn state_keys() -> Option<StateKeys> {
    Some(StateKeys {
        current: key_from_environment("MCP_SIDECAR_STATE_KEY")?,
        previous: from_environment("MCP_SIDECAR_PREVIOUS_STATE_KEY"),
    })
}

pub(super) fn from_environment(variable: &str) -> Option<String> {
    let given = std::env::var(variable).ok()?;
    Some(given.trim().to_owned()).filter(|text| !text.is_empty())
}

fn key_from_environment(variable: &str) -> Option<String> {
    let key = from_environment(variable)?;
    if key.len() < SHORTEST_SAFE_KEY {
        tracing::warn!(
            "{variable} is short enough to be guessed; use 32 random characters or more"
        );
    }
    Some(key)
}
