//! What holds for a server in all its instances, and outlasts any change to its entry.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::served::LeftOut;
use super::served::listing::Listing;
use super::served::pins::Pins;
use crate::config::{Pin, ServerConfig};
use crate::pool::PauseGate;
use crate::store::Table;
use crate::telemetry::metrics::ServerMetrics;

/// How many of a server's faulty items are considered for a warning in the log.
const MAX_REPORTED_FAULTS: usize = 50;

pub struct Controls {
    pub(super) id: u64,
    pub metrics: Arc<ServerMetrics>,
    pub pause: Arc<PauseGate>,
    /// How many sessions the server has in the pool, open or opening.
    pub(super) sessions: AtomicUsize,
    /// Wakes the listeners of all who are served the server.
    pub(super) changed: watch::Sender<()>,
    /// `None` until a list needs them, and while the store is unavailable. Storing any value has
    /// every list checked again.
    pub(super) pins: ArcSwap<Option<Pins>>,
    /// The latest lists with unapproved tools that only some callers have.
    pub(super) unapproved: Mutex<Option<Arc<Listing>>>,
    /// Held while any of its lists are written to the store.
    pub(super) saving: tokio::sync::Mutex<()>,
    reported_faults: Mutex<Vec<LeftOut>>,
}

impl Controls {
    pub(super) fn new(metrics: Arc<ServerMetrics>, changed: watch::Sender<()>) -> Arc<Self> {
        Arc::new(Self {
            id: super::next_id(),
            metrics,
            pause: Arc::default(),
            sessions: AtomicUsize::new(0),
            changed,
            pins: ArcSwap::default(),
            unapproved: Mutex::default(),
            saving: Default::default(),
            reported_faults: Mutex::default(),
        })
    }

    /// The pins that `listing` is to be checked against. If the store has none, the server is being
    /// seen for the first time, and these tools become its pins.
    pub(super) async fn pins_for(
        &self,
        table: &Table,
        config: &ServerConfig,
        listing: &Listing,
    ) -> Arc<Option<Pins>> {
        let known = self.pins.load_full();
        if config.pin == Pin::Stored && known.is_none() {
            let keep_existing =
                |pins: Option<Pins>| Ok::<_, ()>(pins.unwrap_or_else(|| Pins::of(listing)));
            if let Ok(Ok(pins)) = table.update(&config.state_name(), keep_existing).await {
                self.pins.compare_and_swap(&known, Arc::new(Some(pins)));
            }
        }
        self.pins.load_full()
    }

    /// Logs the items that are left out for a fault, unless the last list had the same fault.
    pub(super) fn report(&self, left_out: &[LeftOut]) {
        let faults = left_out.iter().filter(|item| item.is_fault);
        let faults: Vec<_> = faults.take(MAX_REPORTED_FAULTS).cloned().collect();
        let mut reported = self.reported_faults.lock();
        for fault in faults.iter().filter(|fault| !reported.contains(fault)) {
            fault.report(&self.metrics.name);
        }
        *reported = faults;
    }
}
