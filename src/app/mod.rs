//! Wires the parts together, keeps them in line with the config, and takes them down in order.

mod reloader;
mod serve;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

pub use self::serve::{Serve, ServeError};
use crate::backend::BackendServices;
use crate::catalog::Catalog;
use crate::config::{Config, ServerConfig, Settings, Sources};
use crate::platform;
use crate::relay::Relay;
use crate::store::{RecordKind, Store, StoreError};
use crate::telemetry::audit::AuditLog;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::traces::Tracer;

/// What every command starts from.
pub struct Setup {
    pub path: PathBuf,
    pub config: Config,
    pub sources: Sources,
    pub store: Store,
    pub tracer: Option<Arc<Tracer>>,
}

impl Setup {
    /// The file's servers, then those added through the admin API.
    pub async fn servers(&self) -> Vec<Arc<ServerConfig>> {
        all_servers(&self.config, &self.store)
            .await
            .unwrap_or_else(|_| self.config.servers.clone())
    }

    /// A relay with no servers yet. `has_sole_client` says that it will never have more than one client.
    pub async fn start(&self, has_sole_client: bool) -> Result<Arc<Relay>, String> {
        if let Some(error) = self.store.error() {
            tracing::warn!("{error}; lists, sign-ins, pins and added servers can't be kept");
        }
        let (settings, metrics) = (self.config.settings.clone(), Arc::new(Metrics::new()));
        let audit = open_audit_log(&settings, &metrics)?;
        let services = BackendServices::new(Arc::default(), self.store.clone());
        let (catalog, events) = Catalog::new(settings, metrics, services, has_sole_client);
        let relay = Relay::start(
            catalog,
            events,
            self.tracer.clone(),
            self.signing_key().await,
        );
        relay.audit.store(audit);
        Ok(relay)
    }

    async fn signing_key(&self) -> [u8; 32] {
        const VARIABLE: &str = "MCP_SIDECAR_SESSION_KEY";
        let key = match std::env::var(VARIABLE)
            .ok()
            .filter(|key| !key.trim().is_empty())
        {
            Some(key) => key.trim().into(),
            None => {
                let fresh = platform::random::<32>().to_vec();
                self.store
                    .shared_secret("session-key", fresh.clone())
                    .await
                    .unwrap_or(fresh)
            }
        };
        if key.len() < 16 {
            tracing::warn!(
                "{VARIABLE} is short enough to be guessed; use 32 random characters or more"
            );
        }
        Sha256::digest(key).into()
    }
}

/// Ends every session and process, and writes out the audit log.
pub async fn shut_down(relay: &Relay) {
    relay.draining.cancel();
    relay.catalog.shut_down().await;
    if let Some(audit) = &*relay.audit.load() {
        audit.flush();
    }
}

async fn all_servers(config: &Config, store: &Store) -> Result<Vec<Arc<ServerConfig>>, StoreError> {
    let mut servers = config.servers.clone();
    let added = if store.error().is_none() {
        store.all(RecordKind::Servers).await?
    } else {
        Vec::new()
    };
    for (name, entry) in added {
        if config.servers.iter().any(|server| server.name == name) {
            tracing::warn!(
                server = name,
                "the config file's entry hides the one from the admin API"
            )
        } else {
            let (server, refusal) = ServerConfig::from_api(&name, &entry, &config.settings);
            if let Some(why) = refusal {
                tracing::error!(
                    server = name,
                    "its entry from the admin API is invalid now: {why}"
                );
            }
            servers.push(Arc::new(server));
        }
    }
    Ok(servers)
}

fn open_audit_log(settings: &Settings, metrics: &Metrics) -> Result<Option<Arc<AuditLog>>, String> {
    let open = |path: &Path| {
        let opened = AuditLog::open(path, metrics.audit_dropped.clone());
        opened
            .map(Arc::new)
            .map_err(|error| format!("sidecar.auditLog: can't open {}: {error}", path.display()))
    };
    settings.audit_log.as_deref().map(open).transpose()
}
