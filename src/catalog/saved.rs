//! The lists that are kept in the store, so that a new process can serve them without starting
//! any server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::listing::Listing;
use crate::backend::{Connector, KnownProtocol};
use crate::caller::Owner;
use crate::config::ServerConfig;
use crate::services::Services;
use crate::store::Table;

/// This is the stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedListing {
    /// A fingerprint of how the server was reached. The lists are void if that has changed.
    connection: String,
    /// Seconds since the Unix epoch.
    listed_at: u64,
    #[serde(rename = "speaks")]
    protocol: KnownProtocol,
    listing: Arc<Listing>,
}

/// What a saved listing tells beside the lists.
pub struct SavedMetadata {
    pub protocol: KnownProtocol,
    pub listed_at: SystemTime,
}

impl SavedListing {
    fn if_valid_for(&self, config: &ServerConfig) -> Option<(Arc<Listing>, SavedMetadata)> {
        if config.fingerprint()? != self.connection {
            return None;
        }
        let since_epoch = Duration::from_secs(self.listed_at);
        let metadata = SavedMetadata {
            protocol: self.protocol,
            listed_at: SystemTime::UNIX_EPOCH.checked_add(since_epoch)?,
        };
        Some((self.listing.clone(), metadata))
    }
}

/// The variants of a server share a few records, so that rotating a token doesn't pile them up.
fn table_for(listings: &Table, config: &ServerConfig) -> Table {
    const RECORDS_PER_SERVER: u8 = 32;
    if config.window.is_none() {
        return listings.clone();
    }
    let number = config.premises.digest()[0] % RECORDS_PER_SERVER;
    listings.of(&Owner {
        tenant: None,
        user: format!("windows-{number}").into(),
    })
}

/// A server's saved lists, if it has any that are still valid.
pub async fn load(
    listings: &Table,
    config: &ServerConfig,
) -> Option<(Arc<Listing>, SavedMetadata)> {
    let saved: SavedListing = table_for(listings, config)
        .get(&config.state_name())
        .await
        .ok()??;
    saved.if_valid_for(config)
}

/// Saves one server's lists. While the store is slow, only the newest lists wait for it.
#[derive(Default)]
pub struct Saver {
    newest: Mutex<Option<SavedListing>>,
    writing: tokio::sync::Mutex<()>,
}

impl Saver {
    /// No client waits for the disk, but the proxy's shutdown does.
    pub fn save_in_background(
        self: &Arc<Self>,
        services: &Services,
        config: &ServerConfig,
        connector: &Connector,
        listing: Arc<Listing>,
        listed_at: SystemTime,
    ) {
        if services.store.error().is_some() {
            return;
        }
        let since_epoch = listed_at.duration_since(SystemTime::UNIX_EPOCH);
        let saved = SavedListing {
            connection: config.fingerprint().unwrap_or_default(),
            listed_at: since_epoch.unwrap_or_default().as_secs(),
            protocol: *connector.known_protocol.lock(),
            listing,
        };
        if self.newest.lock().replace(saved).is_none() {
            let listings = table_for(&services.store.listings, config);
            services
                .tasks
                .spawn(self.clone().write(listings, connector.state_name.clone()));
        }
    }

    async fn write(self: Arc<Self>, listings: Table, server: String) {
        let _writing = self.writing.lock().await;
        let Some(saved) = self.newest.lock().take() else {
            return;
        };
        if let Err(error) = listings.put(&server, &saved).await {
            tracing::warn!(server, "can't save its lists: {error}");
        }
    }
}
