//! Brings the running servers in line with a new set of entries.

use std::sync::Arc;
use std::time::Duration;

use super::listing::Listing;
use super::pins::{self, Pins};
use super::saved::{self, SavedMetadata};
use super::{Catalog, Server, Snapshot, discovery_task};
use crate::config::{ServerConfig, Settings};
use crate::pool::{PoolLimits, Upstream};
use crate::telemetry::metrics::Eviction;

/// Whether lists saved by an earlier run may stand in for asking the servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SavedLists {
    /// Serve the saved lists.
    Use,
    /// Ask the servers.
    Ignore,
}

/// What the store has for one entry.
struct Stored {
    listing: Option<(Arc<Listing>, SavedMetadata)>,
    pins: Option<Arc<Pins>>,
}

impl Catalog {
    /// Publishes a snapshot with a server for each of `configs`. A server whose connection is
    /// unchanged keeps running, and no listing is waited for. Calls must not overlap.
    pub async fn reconcile(
        self: &Arc<Self>,
        settings: Arc<Settings>,
        configs: &[Arc<ServerConfig>],
        saved: SavedLists,
    ) {
        let stored = self.load_stored(configs, saved).await;

        let _writing = self.writing.lock();
        let old = self.snapshot();
        self.services.memory.resize(
            settings.max_message_bytes,
            settings.max_bytes_in_flight,
            settings.per_user.max_bytes_in_flight,
        );
        let servers = configs
            .iter()
            .zip(stored)
            .map(|(config, stored)| self.successor(&old, &settings, config, stored));
        let new = Snapshot::new(settings.clone(), servers.collect());

        self.publish(new.clone());

        for upstream in old.servers.iter().filter_map(|server| server.upstream()) {
            let is_kept = new
                .server(upstream.name())
                .is_some_and(|server| server.has_upstream(upstream));
            if !is_kept {
                upstream.retired.cancel();
                self.pool.evict(Eviction::Config, |session| {
                    Arc::ptr_eq(&session.server, upstream)
                });
            }
        }
        for removed in old
            .servers
            .iter()
            .filter(|server| new.server(server.name()).is_none())
        {
            removed.pause.resume();
        }
        let upstreams = new.servers.iter().filter_map(|server| server.upstream());
        let upstreams: Vec<_> = upstreams.cloned().collect();
        self.services.processes.fit(Some(settings.max_sessions));
        self.pool
            .configure(PoolLimits::from(&*settings), &upstreams);
        self.services
            .metrics
            .retain_servers(|name| new.server(name).is_some());
    }

    /// Loads the saved listing and the pins of each entry, in the order of `configs`.
    async fn load_stored(&self, configs: &[Arc<ServerConfig>], saved: SavedLists) -> Vec<Stored> {
        let listings = if saved == SavedLists::Use {
            saved::load_all(&self.services.store.listings).await
        } else {
            Default::default()
        };
        let mut stored = Vec::new();
        for config in configs {
            let listing = listings
                .get(&config.name)
                .and_then(|saved| saved.if_valid_for(config));
            let current = self
                .snapshot()
                .server(&config.name)
                .and_then(|server| server.reusable_listing(config));
            let known = current
                .as_deref()
                .or(listing.as_ref().map(|(listing, _)| &**listing));
            let pins = if config.pin {
                pins::load(&self.services.store.pins, config, known).await
            } else {
                None
            };
            stored.push(Stored { listing, pins });
        }
        stored
    }

    /// Builds the server for an entry, and reuses what it can from the previous snapshot.
    fn successor(
        self: &Arc<Self>,
        old: &Snapshot,
        settings: &Settings,
        config: &Arc<ServerConfig>,
        stored: Stored,
    ) -> Arc<Server> {
        let before = old.server(&config.name);
        let metrics = self.services.metrics.server(&config.name);
        let (saved, saved_metadata) = stored.listing.unzip();
        let listing = before
            .and_then(|before| before.reusable_listing(config))
            .or(saved)
            // An empty list stands in for those that only callers have.
            .or_else(|| config.is_per_caller().then(Arc::default));
        let discovery = config.connection().map(|connection| {
            match before.and_then(|before| before.discovery.clone()) {
                Some(discovery) if discovery.upstream.connector.connection == *connection => {
                    discovery.reconfigure(config);
                    discovery
                }
                _ => {
                    let (upstream, events) =
                        Upstream::new(config.clone(), connection, &self.upstream_inputs);
                    let wait = match listing {
                        Some(_) => Duration::ZERO,
                        None => settings.discovery_wait,
                    };
                    discovery_task::spawn(self, upstream, events, wait, saved_metadata)
                }
            }
        });

        let pins = stored.pins.or_else(|| before?.pins.clone());
        let max_name_length = settings.max_tool_name_length;
        if let Some(before) = before {
            let is_same = before.config.serves_same_lists(config)
                && old.settings.max_tool_name_length == max_name_length;
            if is_same && before.pins == pins {
                return before.with_config(config.clone());
            }
            // Another process changed the pins, and may have approved a newer list than this one.
            if before.pins.is_some()
                && before.pins != pins
                && let Some(discovery) = &discovery
            {
                discovery.refresh();
            }
        }
        let server = Server::new(
            config.clone(),
            metrics,
            before
                .map(|before| before.pause.clone())
                .unwrap_or_default(),
            discovery,
            listing,
            pins,
            max_name_length,
        );
        server.report_left_out(before);
        if let Some(discovery) = &server.discovery
            && server.is_partial()
        {
            discovery.refresh();
        }
        server
    }
}
