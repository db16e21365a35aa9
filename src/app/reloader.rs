//! The one task that changes which servers run: on a changed file, a changed store, SIGHUP or an API call.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::{Setup, all_servers, open_audit_log};
use crate::catalog::{SavedLists, Server};
use crate::config::{Config, EntryStatus, ServerConfig};
use crate::ops::ReconcileRequest;
use crate::relay::Relay;
use crate::store::RecordKind;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Reloader {
    pub setup: Setup,
    pub relay: Arc<Relay>,
    /// Where MCP is served, if anywhere.
    pub address: Option<SocketAddr>,
    pub store_revision: Option<i64>,
}

impl Reloader {
    pub async fn start(&mut self) {
        self.store_revision = self.setup.store.revision().await.ok();
        vet(&mut self.setup.config, self.address);
        let servers = self.setup.servers().await;
        self.relay
            .catalog
            .reconcile(
                self.setup.config.settings.clone(),
                &servers,
                SavedLists::Use,
            )
            .await;
    }

    pub async fn run(
        mut self,
        mut requests: mpsc::Receiver<ReconcileRequest>,
        mut hangups: Signal,
    ) {
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(ReconcileRequest { reread_file, done }) = requests.recv() => {
                    let _ = done.send(if reread_file { self.reload().await } else { self.apply().await });
                }
                _ = hangups.recv() => {
                    // A rotated log is let go of even if the file is broken just now.
                    match open_audit_log(&self.setup.config.settings, &self.relay.metrics) {
                        Ok(audit) => self.relay.audit.store(audit),
                        Err(error) => tracing::error!("{error}"),
                    }
                    let _ = self.reload().await;
                }
                _ = checks.tick() => self.check().await,
            }
        }
    }

    async fn check(&mut self) {
        let sources = self.setup.sources.clone();
        if tokio::task::spawn_blocking(move || sources.have_changed())
            .await
            .unwrap_or(false)
        {
            let _ = self.reload().await;
        }
        // Another process has added a server, approved its tools or signed in to it.
        let revision = self.setup.store.revision().await.ok();
        if revision.is_some() && std::mem::replace(&mut self.store_revision, revision) != revision {
            let _ = self.apply().await;
            for server in self.relay.catalog.snapshot().servers.clone() {
                let Some(tokens) = server
                    .upstream()
                    .and_then(|upstream| upstream.connector.tokens.clone())
                else {
                    continue;
                };
                // Spawned, since it waits for any renewal under way.
                tokio::spawn(async move {
                    if tokens.reload_from_store().await {
                        server.refresh().await;
                    }
                });
            }
        }
    }

    /// On any error the last good config goes on serving.
    async fn reload(&mut self) -> Result<(), String> {
        let adopted = self.adopt_file().await;
        self.relay.metrics.reloaded(adopted.is_ok());
        adopted.inspect_err(|error| tracing::error!("the config was not reloaded: {error}"))?;
        tracing::info!("reloaded the config");
        self.apply().await
    }

    async fn adopt_file(&mut self) -> Result<(), String> {
        let (path, mut sources) = (self.setup.path.clone(), self.setup.sources.for_reload());
        let load =
            tokio::task::spawn_blocking(move || (Config::load(&path, &mut sources), sources));
        let (config, sources) = load.await.map_err(|error| error.to_string())?;
        self.setup.sources = sources;
        let mut config = config.map_err(|error| error.to_string())?;
        let (old, new) = (&self.setup.config.settings, &config.settings);
        self.address
            .map(|address| new.check_exposure(address))
            .transpose()?;
        if new.audit_log != old.audit_log {
            self.relay
                .audit
                .store(open_audit_log(new, &self.relay.metrics)?);
        }
        if (new.listen, new.ops_listen, new.workers) != (old.listen, old.ops_listen, old.workers) {
            tracing::warn!(
                "changes to listen, opsListen and workers take effect at the next start"
            );
        }
        // A secret's file may be gone for a moment while it is rotated.
        for server in config
            .servers
            .iter_mut()
            .filter(|server| server.has_unreadable_file)
        {
            let is_same = |old: &&Arc<ServerConfig>| {
                old.name == server.name && old.entry_hash == server.entry_hash
            };
            if let Some(old) = self
                .setup
                .config
                .servers
                .iter()
                .find(is_same)
                .filter(|old| old.connection().is_some())
            {
                tracing::warn!(
                    server = server.name,
                    "it goes on as it was, until the file that it needs is back"
                );
                *server = old.clone();
            }
        }
        vet(&mut config, self.address);
        self.setup.config = config;
        Ok(())
    }

    async fn apply(&mut self) -> Result<(), String> {
        let (Setup { config, store, .. }, catalog) = (&self.setup, &self.relay.catalog);
        let before = catalog.snapshot();
        let servers = all_servers(config, store).await.unwrap_or_else(|error| {
            // The servers from the API stay as they are, and the next check reads them again.
            tracing::warn!("{error}");
            self.store_revision = None;
            let added = before.servers.iter().map(|server| server.config.clone());
            let added = added.filter(|it| {
                it.origin == crate::config::Origin::Api
                    && config.servers.iter().all(|own| own.name != it.name)
            });
            config.servers.iter().cloned().chain(added).collect()
        });
        catalog
            .reconcile(config.settings.clone(), &servers, SavedLists::Ignore)
            .await;

        let after = catalog.snapshot();
        let terms = |server: &Server| {
            Some(
                server
                    .upstream()?
                    .connector
                    .tokens
                    .as_ref()?
                    .settings_digest(),
            )
        };
        for old in &before.servers {
            match after.server(old.name()) {
                None => {
                    catalog
                        .forget(old.name(), &[RecordKind::Tokens, RecordKind::Listings])
                        .await
                }
                // An entry that is disabled or broken for the moment keeps its sign-in.
                Some(new)
                    if matches!(new.config.status, EntryStatus::Enabled(_))
                        && terms(old).is_some()
                        && terms(old) != terms(new) =>
                {
                    catalog.forget(old.name(), &[RecordKind::Tokens]).await;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

fn vet(config: &mut Config, own_address: Option<SocketAddr>) {
    if let Some(address) = own_address {
        config.skip_servers_at(address);
    }
    config
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    config
        .errors
        .iter()
        .for_each(|error| tracing::error!("a server's entry is invalid: {error}"));
}
