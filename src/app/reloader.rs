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
use crate::catalog::{SavedLists, WindowSpec};
use crate::config::{Config, Origin, ServerConfig, Sources};
use crate::ops::ReconcileRequest;
use crate::platform::signals::ReloadSignal;
use crate::store::{Change, ChangeReader, StoreError};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Reloader {
    setup: Setup,
    proxy: Proxy,
    /// Where MCP is served, if anywhere.
    address: Option<SocketAddr>,
    changes: ChangeReader,
    /// Set when a change could not be taken up, so that all that is shared is read again.
    is_behind: bool,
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
    pub spec: Arc<WindowSpec>,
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
        // What changes from here on is in the log, whether or not the start sees it too.
        let mut changes = setup.store.change_reader();
        let _ = changes.next().await;
        let added = setup.added_servers().await;
        let is_behind = added.is_err() || proxy.catalog.load_pauses().await.is_err();
        let mut entries = setup.config.servers.clone();
        entries.extend(added.unwrap_or_default());
        report_problems(&mut setup.config, address, is_for_windows);
        let (readings, finished_readings) = mpsc::unbounded_channel();
        let mut reloader = Self {
            readings,
            finished_readings,
            entries,
            setup,
            proxy,
            address,
            changes,
            is_behind,
            is_for_windows,
        };
        let (catalog, servers) = (&reloader.proxy.catalog, reloader.own_servers());
        catalog.start(&servers, SavedLists::Use).await;
        reloader.load_profiles().await;
        reloader.show_warnings().await;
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
                    let _ = self.check_store().await;
                }
            }
        }
    }

    async fn on_arrival(&mut self, arrival: Arrival) {
        // The window may have been set up a moment ago, by the same edit as its server.
        self.check_files().await;
        self.read_for(arrival.spec, Some(arrival.done), Sources::default());
    }

    fn read_for(&self, spec: Arc<WindowSpec>, done: Option<oneshot::Sender<()>>, sources: Sources) {
        WindowReading::start(
            spec,
            done,
            sources,
            &self.setup.config,
            self.readings.clone(),
        );
    }

    fn on_reading(&mut self, reading: WindowReading) {
        let WindowReading { spec, done, .. } = reading;
        let for_next_reading = reading.sources.for_reload();
        if !Arc::ptr_eq(&reading.entries, &self.setup.config.entries) {
            return self.read_for(spec, done, for_next_reading);
        }
        *spec.sources.lock() = Some(for_next_reading);
        self.setup.sources.absorb(reading.sources);
        self.protect_files();
        for server in &reading.servers {
            if let Some(error) = server.error() {
                tracing::error!(server = server.name, "its entry is invalid: {error}");
            }
        }
        let catalog = &self.proxy.catalog;
        catalog.configure_window(spec.window.id, reading.servers);
        match done {
            Some(done) => drop(done.send(())),
            None => catalog.retire_unused_by_windows(),
        }
    }

    async fn on_request(&mut self, request: ReconcileRequest) {
        match request {
            ReconcileRequest::File(done) => drop(done.send(self.reload().await.map_err(Box::from))),
            ReconcileRequest::Store(done) => drop(done.send(self.check_store().await)),
        }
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

    /// Takes up all that has changed in the store, whichever process has changed it.
    async fn check_store(&mut self) -> Result<(), StoreError> {
        let followed = self.follow_changes().await;
        self.is_behind |= followed.is_err();
        let store = &self.setup.store;
        let error = followed.clone().err().or(store.error());
        let error = error.or_else(|| store.calls.write_error());
        let services = &self.proxy.services;
        services.metrics.store_up.set(error.is_none().into());
        *services.store_error.lock() = error.map(|error| error.to_string());
        followed
    }

    async fn follow_changes(&mut self) -> Result<(), StoreError> {
        loop {
            let changes = self.changes.next().await?;
            if changes.is_empty() {
                break;
            }
            for change in changes {
                self.is_behind |= self.take_up(change).await.is_err();
            }
        }
        if self.setup.store.error().is_some() {
            return Ok(());
        }
        if self.proxy.relay.sealer.is_provisional() {
            self.load_signing_key().await;
        }
        if std::mem::take(&mut self.is_behind) {
            self.load_all_shared().await?;
        }
        Ok(())
    }

    async fn take_up(&mut self, change: Change) -> Result<(), StoreError> {
        let Proxy {
            catalog,
            services,
            relay,
            ..
        } = &self.proxy;
        match change {
            Change::Everything => {
                services.user_secrets.forget_all();
                services.user_tokens.forget_all();
                self.is_behind = true;
            }
            Change::Servers => self.apply().await,
            Change::Profile(name) => catalog.load_profile(&name).await?,
            Change::Pins(server) => catalog.reload_pins(Some(&server)).await,
            Change::Pauses => catalog.load_pauses().await?,
            Change::Keys => self.load_signing_key().await,
            Change::Tokens(Some(owner), server) => services.user_tokens.reload(&owner, &server),
            Change::Tokens(None, server) => catalog.reload_shared_tokens(Some(&server)),
            Change::Secret(owner, name) => catalog.reload_secret(owner, &name).await,
            Change::Forgotten(users) => relay.forget(&users),
        }
        Ok(())
    }

    /// Reads all that is no one user's.
    async fn load_all_shared(&mut self) -> Result<(), StoreError> {
        let catalog = self.proxy.catalog.clone();
        catalog.load_pauses().await?;
        self.load_signing_key().await;
        self.apply().await;
        catalog.reload_pins(None).await;
        catalog.reload_shared_tokens(None);
        catalog.load_profiles().await
    }

    async fn load_signing_key(&self) {
        if let Some(key) = self.setup.signing_key().await {
            self.proxy.relay.sealer.set_key(key);
        }
    }

    async fn load_profiles(&mut self) {
        self.is_behind |= self.proxy.catalog.load_profiles().await.is_err();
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
            for spec in self.proxy.catalog.demands() {
                // A reading that is under way finds out by itself that it is out of date.
                let sources = spec.sources.lock().take();
                if let Some(sources) = sources {
                    self.read_for(spec, None, sources);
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
                self.is_behind = true;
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
        self.show_warnings().await;
    }

    async fn show_warnings(&self) {
        let warnings = self.setup.warnings().await;
        *self.proxy.services.config_warnings.lock() = warnings;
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
