//! The one task that changes which servers run. It acts on a changed file, a changed store, SIGHUP
//! and the admin API.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::MissedTickBehavior;

use super::{AppError, Proxy, Setup, descriptors};
use crate::auth::Tokens;
use crate::catalog::{SavedLists, Server};
use crate::config::{Config, Origin, ServerConfig};
use crate::ops::ReconcileRequest;
use crate::platform::signals::ReloadSignal;
use crate::store::StoreRevision;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Reloader {
    setup: Setup,
    proxy: Proxy,
    /// Where MCP is served, if anywhere.
    address: Option<SocketAddr>,
    /// The store's revision when it was last read in full.
    store_revision: Option<StoreRevision>,
}

impl Reloader {
    /// Starts the configured servers, with the lists that an earlier run has saved.
    pub async fn start(mut setup: Setup, proxy: Proxy, address: Option<SocketAddr>) -> Self {
        let store_revision = setup.store.coordinator.revision().await.ok();
        report_problems(&mut setup.config, address);
        let settings = setup.config.settings.clone();
        let servers = setup.servers().await;
        proxy
            .catalog
            .reconcile(settings, &servers, SavedLists::Use)
            .await;
        let has_profiles = proxy.catalog.load_profiles().await.is_ok();
        Self {
            setup,
            proxy,
            address,
            store_revision: store_revision.filter(|_| has_profiles),
        }
    }

    pub async fn run(
        mut self,
        mut requests: mpsc::Receiver<ReconcileRequest>,
        mut signal: ReloadSignal,
    ) {
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(request) = requests.recv() => self.on_request(request).await,
                () = signal.next() => self.on_signal().await,
                _ = checks.tick() => {
                    self.check_files().await;
                    self.check_store().await;
                }
            }
        }
    }

    async fn on_request(&mut self, request: ReconcileRequest) {
        let result = if request.reread_file {
            self.reload().await
        } else {
            self.apply().await;
            Ok(())
        };
        let _ = request.done.send(result.map_err(Box::from));
    }

    async fn on_signal(&mut self) {
        // A rotated audit log is let go of even if the config file is broken just now.
        if let Err(error) = self.proxy.open_audit_log(&self.setup.config.settings) {
            tracing::error!("{error}");
        }
        let _ = self.reload().await;
    }

    async fn check_files(&mut self) {
        let sources = self.setup.sources.clone();
        if let Ok(true) = spawn_blocking(move || sources.have_changed()).await {
            let _ = self.reload().await;
        }
    }

    /// Notices that another process has changed a server, a profile, pins, secrets or a sign-in.
    async fn check_store(&mut self) {
        let Ok(revision) = self.setup.store.coordinator.revision().await else {
            return;
        };
        let known = self.store_revision.replace(revision);
        let has_changed = |part: fn(StoreRevision) -> i64| known.map(part) != Some(part(revision));
        let have_pins_changed = has_changed(|revision| revision.pins);
        if have_pins_changed || has_changed(|revision| revision.catalog) {
            self.apply().await;
            if self.proxy.catalog.load_profiles().await.is_err() {
                self.store_revision = None;
            }
        }
        if have_pins_changed {
            self.proxy.catalog.reconfigure_profiles().await;
        }
        if has_changed(|revision| revision.credentials) {
            self.reload_credentials().await;
        }
    }

    async fn reload_credentials(&self) {
        self.proxy.services.user_secrets.forget_all_cached();
        self.proxy.services.user_tokens.forget_all_cached();
        // If the store was unavailable at the start, the proxy has been signing with a key of its own.
        if let Some(key) = self.setup.signing_key().await {
            self.proxy.relay.sealer.set_key(key);
        }
        for server in self.proxy.catalog.running_servers() {
            let Some(tokens) = tokens_of(&server).cloned() else {
                continue;
            };
            // This gets a task of its own, because it waits for any renewal that is under way.
            tokio::spawn(async move {
                if tokens.reload_from_store().await {
                    server.refresh().await;
                }
            });
        }
    }

    /// After any error, the last good config goes on serving.
    async fn reload(&mut self) -> Result<(), AppError> {
        let adopted = self.adopt_file().await;
        self.proxy.services.metrics.reloaded(adopted.is_ok());
        adopted.inspect_err(|error| tracing::error!("the config was not reloaded: {error}"))?;
        tracing::info!("reloaded the config");
        self.apply().await;
        Ok(())
    }

    async fn adopt_file(&mut self) -> Result<(), AppError> {
        let mut config = self.read_file().await?;
        descriptors::fit_limits(&mut config);
        let old = &self.setup.config.settings;
        let new = &config.settings;
        if let Some(address) = self.address {
            new.check_exposure(address)?;
        }
        if new.audit_log != old.audit_log {
            self.proxy.open_audit_log(new)?;
        }
        if new.listen != old.listen
            || new.ops_listen != old.ops_listen
            || new.workers != old.workers
            || new.store != old.store
            || new.state_name != old.state_name
        {
            tracing::warn!(
                "changes to listen, opsListen, workers, store and stateName take effect at the next start"
            );
        }
        for server in &mut config.servers {
            self.keep_if_only_a_file_is_missing(server);
        }
        report_problems(&mut config, self.address);
        self.setup.config = config;
        let sandboxes = &self.proxy.services.sandboxes;
        sandboxes.protected.store(Arc::new(self.setup.protected()));
        Ok(())
    }

    async fn read_file(&mut self) -> Result<Config, AppError> {
        let path = self.setup.path.clone();
        let mut sources = self.setup.sources.for_reload();
        let loading = spawn_blocking(move || (Config::load(&path, &mut sources), sources));
        let (config, sources) = loading.await.map_err(io::Error::from)?;
        // Even a broken config's files are watched, so that the fix is noticed.
        self.setup.sources = sources;
        Ok(config?)
    }

    /// A secret's file may be gone for a moment while it is rotated. That must not stop its server.
    fn keep_if_only_a_file_is_missing(&self, server: &mut Arc<ServerConfig>) {
        let mut old_servers = self.setup.config.servers.iter();
        if server.has_unusable_file
            && let Some(old) = old_servers.find(|old| old.name == server.name)
            && old.entry_hash == server.entry_hash
            && old.connection().is_some()
        {
            tracing::warn!(
                server = server.name,
                "it goes on as it was, until the file that it needs is back"
            );
            *server = old.clone();
        }
    }

    /// Brings the catalog in line with the config and the store.
    async fn apply(&mut self) {
        let catalog = &self.proxy.catalog;
        let before = catalog.snapshot();
        let mut servers = self.setup.config.servers.clone();
        match self.setup.added_servers().await {
            Ok(added) => servers.extend(added),
            Err(error) => {
                // The servers from the API stay as they are, and the next check reads them again.
                tracing::warn!("{error}");
                self.store_revision = None;
                let running = before.servers.iter().map(|server| server.config.clone());
                servers.extend(running.filter(|config| {
                    config.origin == Origin::Api && !self.setup.has_server_in_file(&config.name)
                }));
            }
        }
        let settings = self.setup.config.settings.clone();
        catalog
            .reconcile(settings, &servers, SavedLists::Ignore)
            .await;
        let old_servers: Vec<_> = before
            .servers
            .iter()
            .map(|server| server.config.clone())
            .collect();
        catalog.forget_obsolete_state(&old_servers, &servers).await;
        if !Arc::ptr_eq(&before.settings, &self.setup.config.settings) {
            catalog.reconfigure_profiles().await;
        }
    }
}

fn tokens_of(server: &Server) -> Option<&Arc<Tokens>> {
    server.upstream()?.connector.tokens.as_ref()
}

/// Logs what is wrong with a config, after dropping any server that is the proxy itself.
fn report_problems(config: &mut Config, own_address: Option<SocketAddr>) {
    if let Some(address) = own_address {
        config.skip_servers_at(address);
    }
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    for error in &config.errors {
        tracing::error!("a server's entry is invalid: {error}");
    }
}
