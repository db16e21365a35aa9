//! The one task that changes which servers run. It acts on a changed file, a changed store, SIGHUP,
//! the admin API and new windows.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::MissedTickBehavior;

use super::window_reading::WindowReading;
use super::{AppError, Proxy, Setup, descriptors};
use crate::catalog::{Demand, SavedLists};
use crate::config::{Config, Origin, ServerConfig, Sources};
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
    /// The file's servers and those from the admin API, as they were last applied.
    entries: Vec<Arc<ServerConfig>>,
    /// Set in the background proxy, which reads the file's servers only for each window.
    is_for_windows: bool,
    /// Each window has at most one reading under way, which bounds this.
    readings: mpsc::UnboundedSender<WindowReading>,
    finished_readings: mpsc::UnboundedReceiver<WindowReading>,
}

/// Asks the reloader to read a new window's entries.
pub struct Arrival {
    pub demand: Arc<Demand>,
    pub done: oneshot::Sender<()>,
}

/// What asks the reloader to act, beside the files and the store.
pub struct ReloadTriggers {
    pub requests: mpsc::Receiver<ReconcileRequest>,
    pub arrivals: Option<mpsc::Receiver<Arrival>>,
    pub signal: ReloadSignal,
}

impl Reloader {
    /// Starts the configured servers, with the lists that an earlier run has saved.
    pub async fn start(
        mut setup: Setup,
        proxy: Proxy,
        address: Option<SocketAddr>,
        is_for_windows: bool,
    ) -> Self {
        let store_revision = setup.store.coordinator.revision().await.ok();
        report_problems(&mut setup.config, address, is_for_windows);
        let (readings, finished_readings) = mpsc::unbounded_channel();
        let mut reloader = Self {
            readings,
            finished_readings,
            entries: setup.servers().await,
            setup,
            proxy,
            address,
            store_revision,
            is_for_windows,
        };
        let (catalog, servers) = (&reloader.proxy.catalog, reloader.own_servers());
        catalog.start(&servers, SavedLists::Use).await;
        reloader.load_profiles().await;
        reloader
    }

    pub async fn run(mut self, mut triggers: ReloadTriggers) {
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(request) = triggers.requests.recv() => self.on_request(request).await,
                Some(arrival) = async { triggers.arrivals.as_mut()?.recv().await } => self.on_arrival(arrival).await,
                Some(reading) = self.finished_readings.recv() => self.on_reading(reading),
                () = triggers.signal.next() => self.on_signal().await,
                _ = checks.tick() => {
                    self.check_files().await;
                    self.check_store().await;
                }
            }
        }
    }

    async fn on_arrival(&mut self, arrival: Arrival) {
        // The window may have been set up a moment ago, by the same edit as its server.
        self.check_files().await;
        self.read_for(arrival.demand, Some(arrival.done), Sources::default());
    }

    fn read_for(&self, demand: Arc<Demand>, done: Option<oneshot::Sender<()>>, sources: Sources) {
        WindowReading::start(
            demand,
            done,
            sources,
            &self.setup.config,
            self.readings.clone(),
        );
    }

    fn on_reading(&mut self, reading: WindowReading) {
        let WindowReading { demand, done, .. } = reading;
        let for_next_reading = reading.sources.for_reload();
        if !Arc::ptr_eq(&reading.entries, &self.setup.config.entries) {
            return self.read_for(demand, done, for_next_reading);
        }
        *demand.sources.lock() = Some(for_next_reading);
        self.setup.sources.absorb(reading.sources);
        self.protect_files();
        for server in &reading.servers {
            if let Some(error) = server.error() {
                tracing::error!(server = server.name, "its entry is invalid: {error}");
            }
        }
        let catalog = &self.proxy.catalog;
        catalog.configure_window(demand.window.id, reading.servers);
        match done {
            Some(done) => drop(done.send(())),
            None => catalog.retire_unused_by_windows(),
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
        let revision = self.setup.store.coordinator.revision().await;
        let services = &self.proxy.services;
        services.metrics.store_up.set(revision.is_ok().into());
        *services.store_error.lock() = revision.as_ref().err().map(ToString::to_string);
        let Ok(revision) = revision else {
            return;
        };
        let known = self.store_revision.replace(revision);
        let has_changed = |part: fn(StoreRevision) -> i64| known.map(part) != Some(part(revision));
        if has_changed(|revision| revision.catalog) {
            self.apply().await;
            self.load_profiles().await;
        }
        if has_changed(|revision| revision.pins) {
            self.proxy.catalog.reload_pins().await;
        }
        let have_credentials_changed = has_changed(|revision| revision.credentials);
        if have_credentials_changed {
            self.reload_credentials();
        }
        let sealer = &self.proxy.relay.sealer;
        if (have_credentials_changed || sealer.is_provisional())
            && let Some(key) = self.setup.signing_key().await
        {
            sealer.set_key(key);
        }
    }

    /// After a failure, the next check of the store reads them again.
    async fn load_profiles(&mut self) {
        if self.proxy.catalog.load_profiles().await.is_err() {
            self.store_revision = None;
        }
    }

    fn reload_credentials(&self) {
        self.proxy.services.user_secrets.forget_all_cached();
        self.proxy.services.user_tokens.forget_all_cached();
        for instance in self.proxy.catalog.base_instances() {
            let Some(tokens) = instance.upstream.connector.tokens.clone() else {
                continue;
            };
            let catalog = self.proxy.catalog.clone();
            // This gets a task of its own, because it waits for any renewal that is under way.
            tokio::spawn(async move {
                if tokens.reload_from_store().await {
                    catalog.begin_refresh(&instance.upstream.controls);
                }
            });
        }
    }

    /// After any error, the last good config goes on serving.
    async fn reload(&mut self) -> Result<(), AppError> {
        let adopted = self.adopt_file().await;
        let services = &self.proxy.services;
        services.metrics.reloaded(adopted.is_ok());
        *services.config_error.lock() = adopted.as_ref().err().map(AppError::to_string);
        adopted.inspect_err(|error| tracing::error!("the config was not reloaded: {error}"))?;
        tracing::info!("reloaded the config");
        let old_settings = self.proxy.catalog.settings();
        self.apply().await;
        if self.is_for_windows {
            for demand in self.proxy.catalog.demands() {
                // A reading that is under way finds out by itself that it is out of date.
                let sources = demand.sources.lock().take();
                if let Some(sources) = sources {
                    self.read_for(demand, None, sources);
                }
            }
            self.proxy.catalog.retire_unused_by_windows();
        }
        // A profile that has left the file may have hidden an added one.
        let profiles = &self.setup.config.settings.profiles;
        let mut old_names = old_settings.profiles.keys();
        if old_names.any(|name| !profiles.contains_key(name)) {
            self.load_profiles().await;
        }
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
        report_problems(&mut config, self.address, self.is_for_windows);
        self.setup.config = config;
        self.protect_files();
        Ok(())
    }

    fn protect_files(&self) {
        let sandboxes = &self.proxy.services.sandboxes;
        sandboxes.protected.store(Arc::new(self.setup.protected()));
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
        let mut entries = self.setup.config.servers.clone();
        match self.setup.added_servers().await {
            Ok(added) => entries.extend(added),
            Err(error) => {
                // The servers from the API stay as they are, and the next check reads them again.
                tracing::warn!("{error}");
                self.store_revision = None;
                let is_kept = |entry: &&Arc<ServerConfig>| {
                    entry.origin == Origin::Api && !self.setup.has_server_in_file(&entry.name)
                };
                entries.extend(self.entries.iter().filter(is_kept).cloned());
            }
        }
        let old_entries = std::mem::replace(&mut self.entries, entries);
        let catalog = &self.proxy.catalog;
        let settings = self.setup.config.settings.clone();
        catalog.reconcile(settings, &self.own_servers(), SavedLists::Ignore);
        catalog
            .forget_obsolete_state(&old_entries, &self.entries)
            .await;
    }

    /// The servers that are run as the proxy itself has read them.
    fn own_servers(&self) -> Vec<Arc<ServerConfig>> {
        let is_own = |it: &&Arc<ServerConfig>| !self.is_for_windows || it.origin == Origin::Api;
        self.entries.iter().filter(is_own).cloned().collect()
    }
}

/// Logs what is wrong with a config, after dropping any server that is the proxy itself.
fn report_problems(config: &mut Config, own_address: Option<SocketAddr>, is_for_windows: bool) {
    if let Some(address) = own_address {
        config.skip_servers_at(address);
    }
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    // Whether an entry is valid for a window depends on the variables of that window.
    for error in config.errors.iter().filter(|_| !is_for_windows) {
        tracing::error!("a server's entry is invalid: {error}");
    }
}
