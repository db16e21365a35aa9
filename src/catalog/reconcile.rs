//! Brings the running servers in line with a new set of entries.

use std::sync::Arc;

use super::discovery::{self, Discovery, Remembered};
use super::listing::Listing;
use super::pins::{self, Pins};
use super::{Catalog, Server, Snapshot};
use crate::config::{ServerConfig, Settings};
use crate::pool::Upstream;
use crate::telemetry::metrics::Eviction;

/// Whether lists saved by an earlier run may stand in for asking the servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SavedLists {
    LeaseKind,
    Ignore,
}

/// What the store has for one entry.
struct Stored {
    listing: Option<(Arc<Listing>, Remembered)>,
    pins: Option<Arc<Pins>>,
}

impl Catalog {
    /// Waits for no listing, and leaves alone each server whose connection is unchanged. Calls must not overlap.
    pub async fn reconcile(
        self: &Arc<Self>,
        settings: Arc<Settings>,
        configs: &[Arc<ServerConfig>],
        saved: SavedLists,
    ) {
        let listings = if saved == SavedLists::LeaseKind {
            discovery::saved_listings(self.store()).await
        } else {
            Default::default()
        };
        let mut stored = Vec::new();
        for config in configs {
            let listing = listings
                .get(&config.name)
                .and_then(|saved| saved.fitting(config));
            let known = self
                .snapshot()
                .server(&config.name)
                .and_then(|server| server.list_kept_under(config));
            let known = known
                .as_deref()
                .or(listing.as_ref().map(|(listing, _)| &**listing));
            let pins = if config.pin {
                pins::load(self.store(), config, known).await
            } else {
                None
            };
            stored.push(Stored { listing, pins });
        }

        let _writing = self.writing.lock();
        let old = self.snapshot();
        self.memory()
            .resize(settings.max_message_bytes, settings.max_bytes_in_flight);
        let servers = configs
            .iter()
            .zip(stored)
            .map(|(config, stored)| self.successor(&old, &settings, config, stored));
        let new = Snapshot::new(settings.clone(), servers.collect());
        self.pool
            .configure(settings.max_sessions, settings.queue_timeout);
        self.publish(new.clone());

        for upstream in old.servers.iter().filter_map(|server| server.upstream()) {
            if !new
                .server(upstream.name())
                .and_then(|it| it.upstream())
                .is_some_and(|it| Arc::ptr_eq(it, upstream))
            {
                upstream.retired.cancel();
                self.pool
                    .evict(Eviction::Config, |it, _| std::ptr::eq(it, &**upstream));
            }
        }
        self.metrics
            .retain_servers(|name| new.server(name).is_some());
    }

    /// The server for an entry, with all that it can keep from the snapshot before.
    fn successor(
        self: &Arc<Self>,
        old: &Snapshot,
        settings: &Settings,
        config: &Arc<ServerConfig>,
        stored: Stored,
    ) -> Arc<Server> {
        let (before, metrics) = (old.server(&config.name), self.metrics.server(&config.name));
        let (saved, remembered) = stored.listing.unzip();
        let listing = before
            .and_then(|before| before.list_kept_under(config))
            .or(saved);
        let discovery = config.connection().map(|connection| {
            match before.and_then(|before| before.discovery.clone()) {
                Some(discovery) if discovery.upstream.connector.connection == *connection => {
                    discovery.reconfigure(config);
                    discovery
                }
                _ => {
                    let upstream =
                        Upstream::new(config.clone(), connection, metrics.clone(), &self.inputs);
                    Discovery::start(
                        self,
                        upstream,
                        settings.discovery_wait,
                        remembered,
                        listing.is_some(),
                    )
                }
            }
        });

        let (pins, name_length) = (
            stored.pins.or_else(|| before?.pins.clone()),
            settings.max_tool_name_length,
        );
        if let Some(before) = before {
            let is_same = before.config.serves_like(config)
                && old.settings.max_tool_name_length == name_length;
            if is_same && before.pins == pins {
                return before.under(config.clone());
            }
            // What another process has approved may be newer than the list here.
            if let Some(discovery) = discovery
                .as_ref()
                .filter(|_| before.pins.is_some() && before.pins != pins)
            {
                discovery.upstream.want_listing();
            }
        }
        let server = Server::new(
            config.clone(),
            metrics,
            discovery,
            listing,
            pins,
            name_length,
        );
        server.report_left_out(before);
        if let Some(upstream) = server.upstream().filter(|_| server.is_partial()) {
            upstream.want_listing();
        }
        server
    }
}
