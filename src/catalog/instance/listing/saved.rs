//! The lists that are kept in the store, so that a new process can serve them without starting
//! any server.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::backend::KnownProtocol;
use crate::caller::Owner;
use crate::catalog::controls::Controls;
use crate::catalog::instance::{Instance, Lists};
use crate::catalog::served::listing::Listing;
use crate::store::{StoreError, Table};

/// Unchanged lists are saved at most this often, so that a short `ttlMs` doesn't wear the disk.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// Of the instances that windows have made of one server, the lists of this many are kept.
const MAX_WINDOW_RECORDS: usize = 256;

/// The record that names those instances, with the one that was saved last at its end.
const INDEX: &str = "windows";

/// This is the stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedListing {
    /// A fingerprint of the entry's connection, by which a renamed config finds its state.
    connection: String,
    /// Stands for the instance and its program. The lists are void for any other.
    instance: String,
    /// Seconds since the Unix epoch.
    listed_at: u64,
    #[serde(rename = "speaks")]
    protocol: KnownProtocol,
    listing: Arc<Listing>,
}

/// Where one instance's lists are saved.
struct Place {
    listings: Table,
    server: String,
    /// Set for an instance of windows, since a server has many of those.
    record: Option<String>,
}

impl Place {
    fn of(instance: &Instance) -> Self {
        let upstream = &instance.upstream;
        Self {
            listings: upstream.context.services.store.listings.clone(),
            server: upstream.config.load().state_name(),
            record: (upstream.is_for_windows).then(|| format!("{:x}", instance.key.entry)),
        }
    }

    fn table(&self, record: Option<&str>) -> Table {
        let owner = |record: &str| Owner {
            tenant: None,
            user: record.into(),
        };
        record.map_or_else(|| self.listings.clone(), |it| self.listings.of(&owner(it)))
    }

    async fn write(&self, saved: &SavedListing) -> Result<(), StoreError> {
        if let Some(record) = &self.record {
            let oldest = Mutex::new(None);
            let move_to_end = |records: Option<Vec<String>>| {
                let mut records = records.unwrap_or_default();
                records.retain(|other| other != record);
                records.push(record.clone());
                *oldest.lock() = (records.len() > MAX_WINDOW_RECORDS).then(|| records.remove(0));
                Ok::<_, ()>(records)
            };
            let index = self.table(Some(INDEX));
            let _ = index.update(&self.server, move_to_end).await?;
            if let Some(oldest) = oldest.into_inner() {
                self.table(Some(&oldest)).remove(&self.server).await?;
            }
        }
        let table = self.table(self.record.as_deref());
        table.put(&self.server, saved).await
    }
}

fn identity(instance: &Instance) -> String {
    let program = instance.known.lock().program.map_or(0, |(stamp, _)| stamp);
    format!("{:x}-{program:x}", instance.key.entry)
}

/// An instance's saved lists and when they were read, if it has any that are still valid.
pub async fn load(instance: &Instance) -> Option<(Arc<Lists>, Option<SystemTime>)> {
    // Another window may have listed it a moment ago.
    drop(instance.upstream.controls.saving.lock().await);
    let place = Place::of(instance);
    let table = place.table(place.record.as_deref());
    let saved: SavedListing = table.get(&place.server).await.ok()??;
    if saved.instance != identity(instance) {
        return None;
    }
    *instance.upstream.connector.known_protocol.lock() = saved.protocol;
    let listed_at = UNIX_EPOCH.checked_add(Duration::from_secs(saved.listed_at));
    Some((Lists::new(saved.listing), listed_at))
}

/// Saves one instance's lists. While the store is slow, only the newest lists wait for it.
#[derive(Default)]
pub struct Saver {
    newest: Mutex<Option<SavedListing>>,
    saved_at: Mutex<Option<Instant>>,
}

impl Saver {
    /// No client waits for the disk, but the proxy's shutdown does.
    pub fn save_in_background(self: &Arc<Self>, instance: &Instance, is_changed: bool) {
        let upstream = &instance.upstream;
        let services = &upstream.context.services;
        let saved_at = *self.saved_at.lock();
        let is_due = is_changed || saved_at.is_none_or(|at| at.elapsed() > SAVE_INTERVAL);
        let is_possible = services.store.error().is_none() && !upstream.retired.is_cancelled();
        let Some(lists) = instance.own_lists().filter(|_| is_due && is_possible) else {
            return;
        };
        *self.saved_at.lock() = Some(Instant::now());
        let saved = SavedListing {
            connection: upstream.config.load().fingerprint().unwrap_or_default(),
            instance: identity(instance),
            listed_at: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            protocol: *upstream.connector.known_protocol.lock(),
            listing: lists.listing.clone(),
        };
        if self.newest.lock().replace(saved).is_none() {
            let place = Place::of(instance);
            services
                .tasks
                .spawn(self.clone().write(place, upstream.controls.clone()));
        }
    }

    async fn write(self: Arc<Self>, place: Place, controls: Arc<Controls>) {
        let _saving = controls.saving.lock().await;
        let Some(saved) = self.newest.lock().take() else {
            return;
        };
        if let Err(error) = place.write(&saved).await {
            tracing::warn!(server = place.server, "can't save its lists: {error}");
        }
    }
}
