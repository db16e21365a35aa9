//! Brings the running servers in line with a new set of entries.

use std::sync::Arc;
use std::time::Duration;

use super::listing::Listing;
use super::pins::{self, Pins};
use super::saved::{self, SavedMetadata};
use super::server::{find, find_variant};
use super::{Catalog, Server, Snapshot, discovery_task};
use crate::config::{Pin, ServerConfig, Settings};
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
pub(super) struct Stored {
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
        let stored = self
            .load_stored(&self.snapshot().servers, configs, saved)
            .await;

        let _writing = self.writing.lock();
        let old = self.snapshot();
        self.services.memory.resize(
            settings.max_message_bytes,
            settings.max_bytes_in_flight,
            settings.per_user.max_bytes_in_flight,
        );
        let servers = self.successors(&old.servers, &old.settings, configs, &settings, stored);
        let new = Snapshot::new(settings.clone(), servers);
        self.publish(new.clone());

        self.services.processes.fit(Some(settings.max_sessions));
        self.hand_over(&old.servers, &new.servers);
        self.services
            .metrics
            .retain_servers(|name| new.server(name).is_some());
    }

    /// Ends what `old` servers have running that `new` ones don't carry on, and tells the pool.
    pub(super) fn hand_over(&self, old: &[Arc<Server>], new: &[Arc<Server>]) {
        for server in old {
            let successor = find_variant(new, &server.config);
            if let Some(upstream) = server.upstream()
                && !successor.is_some_and(|successor| successor.has_upstream(upstream))
            {
                upstream.retired.cancel();
                self.pool.evict(Eviction::Config, |session| {
                    Arc::ptr_eq(&session.server, upstream)
                });
            }
            if find(new, server.name()).is_none() {
                server.pause.resume();
            }
        }
        let upstreams: Vec<_> = new
            .iter()
            .filter_map(|server| server.upstream())
            .cloned()
            .collect();
        self.pool
            .configure(PoolLimits::from(&*self.settings()), &upstreams);
    }

    /// Drops what is stored for removed servers, and the tokens of changed OAuth settings.
    pub async fn forget_obsolete_state(
        &self,
        before: &[Arc<ServerConfig>],
        after: &[Arc<ServerConfig>],
    ) {
        let store = &self.services.store;
        let oauth_digest = |config: &ServerConfig| config.connection()?.remote()?.oauth_digest();
        for old in before {
            let name = old.state_name();
            let Some(new) = after.iter().find(|new| new.name == old.name) else {
                store.tokens.forget(&name).await;
                store.listings.forget(&name).await;
                store.vectors.forget(&name).await;
                // A server of the file may be back in a moment, and must not be trusted anew then.
                if old.profile.is_some() {
                    store.pins.forget(&name).await;
                }
                continue;
            };
            // An entry that is disabled or broken for the moment keeps its sign-ins.
            if new.connection().is_some()
                && oauth_digest(old).is_some()
                && oauth_digest(old) != oauth_digest(new)
            {
                store.tokens.forget(&name).await;
            }
        }
    }

    /// Loads the saved listing and the pins of each entry, in the order of `configs`.
    pub(super) async fn load_stored(
        &self,
        running: &[Arc<Server>],
        configs: &[Arc<ServerConfig>],
        saved: SavedLists,
    ) -> Vec<Stored> {
        let store = &self.services.store;
        let mut stored = Vec::new();
        for config in configs {
            let current =
                find_variant(running, config).and_then(|server| server.reusable_listing(config));
            let listing = match saved {
                SavedLists::Use if current.is_none() => saved::load(&store.listings, config).await,
                SavedLists::Use | SavedLists::Ignore => None,
            };
            let known = current
                .as_deref()
                .or(listing.as_ref().map(|(listing, _)| &**listing));
            let pins = if config.pin == Pin::Stored {
                pins::load(&store.pins, config, known).await
            } else {
                None
            };
            stored.push(Stored { listing, pins });
        }
        stored
    }

    /// Builds a server for each entry, and reuses what it can of the `old` ones.
    pub(super) fn successors(
        self: &Arc<Self>,
        old: &[Arc<Server>],
        old_settings: &Settings,
        configs: &[Arc<ServerConfig>],
        settings: &Settings,
        stored: Vec<Stored>,
    ) -> Vec<Arc<Server>> {
        let successor = |(config, stored): (&Arc<ServerConfig>, _)| {
            self.successor(old, old_settings, settings, config, stored)
        };
        configs.iter().zip(stored).map(successor).collect()
    }

    fn successor(
        self: &Arc<Self>,
        old: &[Arc<Server>],
        old_settings: &Settings,
        settings: &Settings,
        config: &Arc<ServerConfig>,
        stored: Stored,
    ) -> Arc<Server> {
        let before = find_variant(old, config);
        let metrics = match config.profile {
            Some(_) => self.services.metrics.server_of_profile(&config.name),
            None => self.services.metrics.server(&config.name),
        };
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
                    let (upstream, events) = Upstream::new(
                        config.clone(),
                        connection,
                        metrics.clone(),
                        &self.upstream_inputs,
                    );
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
                && old_settings.max_tool_name_length == max_name_length;
            if is_same && before.pins == pins {
                return before.with_config(config.clone());
            }
            // Another process changed the pins, and may have approved a newer list than this one.
            if before.pins.is_some()
                && before.pins != pins
                && let Some(discovery) = &discovery
            {
                discovery.refresh_soon();
            }
        }
        let server = Server::new(
            config.clone(),
            metrics,
            // A pause holds for every variant of the server.
            find(old, &config.name)
                .map(|other| other.pause.clone())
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
            discovery.refresh_soon();
        }
        server
    }
}
