//! The handle of the task that keeps one server's lists up to date.
//!
//! The task, in `discovery_task.rs`, owns all the state. Others send it a [`Command`], or read the
//! [`Status`] that it publishes.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use super::list_backoff::ListBackoffs;
use super::listing::Listing;
use super::saved::Saver;
use crate::config::ServerConfig;
use crate::pool::{CoolOff, Upstream};
use crate::wire::{Failure, ListKind};

/// A `ttlMs` of 0 must not turn every `tools/list` into a listing.
const SHORTEST_TTL: Duration = Duration::from_secs(1);

pub struct Discovery {
    pub upstream: Arc<Upstream>,
    pub began: Instant,
    /// Until then, clients' list requests wait for this server's first answer.
    pub awaited_until: Instant,
    /// False for a server that a reload has added, which must not make the proxy unready.
    pub delays_readiness: bool,
    /// For a pinned server that lists only to callers, the last listing with unapproved tools.
    pub withheld: Mutex<Option<Arc<Listing>>>,
    pub saver: Arc<Saver>,
    /// The task takes each command at once, whatever else it is doing, so this queue stays short.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) status: watch::Receiver<Status>,
}

pub enum Command {
    /// List again soon.
    RefreshSoon,
    /// List again if the lists have grown old.
    RefreshIfStale,
    /// List at once, whatever has failed before. An operator is waiting.
    RefreshNow,
    /// Answer with what `Status::listings_ended` will be when the wanted listings are over.
    CountPending(oneshot::Sender<u64>),
}

/// How a server's listings have gone.
#[derive(Default)]
pub struct Status {
    /// Failed listings count too.
    pub listings_ended: u64,
    pub listed_at: Option<SystemTime>,
    /// The `ttlMs` that the server gave its lists.
    pub server_ttl: Option<Duration>,
    /// For a server that connects, but can't list its tools.
    pub cool_off: CoolOff,
    pub list_backoffs: ListBackoffs,
}

impl Status {
    pub fn is_older_than(&self, limit: Duration) -> bool {
        let age = self.listed_at.and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > limit)
    }

    pub fn is_stale(&self, upstream: &Upstream) -> bool {
        let configured = upstream.config.load().catalog_ttl;
        let ttl = match self.server_ttl {
            // The server's own wish is not worth opening a session for.
            Some(ttl) if upstream.session_count() > 0 => ttl.max(SHORTEST_TTL).min(configured),
            _ => configured,
        };
        self.is_older_than(ttl) || self.list_backoffs.is_due()
    }
}

impl Discovery {
    /// Takes an entry that was read again, and has the same connection as before.
    pub fn reconfigure(&self, config: &Arc<ServerConfig>) {
        let before = self.upstream.config.swap(config.clone());
        let is_newly_required = config.required && !before.required;
        let may_be_mended = self.failure().is_some() && config.entry_hash != before.entry_hash;
        if is_newly_required || may_be_mended {
            self.refresh_now();
        }
    }

    pub fn refresh_soon(&self) {
        self.send(Command::RefreshSoon);
    }

    /// This runs for each client's list request, so it wakes the task only if there is a need.
    pub fn refresh_if_stale(&self) {
        if self.status.borrow().is_stale(&self.upstream) {
            self.send(Command::RefreshIfStale);
        }
    }

    /// Lifts every cool-off, and lists at once.
    pub fn refresh_now(&self) {
        self.upstream.lift_cool_off();
        self.send(Command::RefreshNow);
    }

    /// Whether clients' list requests should still wait for this server's first answer.
    pub fn is_awaited(&self) -> bool {
        self.status.borrow().listings_ended == 0 && Instant::now() < self.awaited_until
    }

    pub async fn first_listing(&self) {
        self.listings_ended(1).await;
    }

    /// Waits for the listings that are under way or about to begin, but not through a cool-off.
    pub async fn pending_listings(&self) {
        let (sender, count) = oneshot::channel();
        self.send(Command::CountPending(sender));
        if let Ok(count) = count.await {
            self.listings_ended(count).await;
        }
    }

    /// Also returns if the task ends, because a reload has replaced the server.
    async fn listings_ended(&self, count: u64) {
        let mut status = self.status.clone();
        let _ = status
            .wait_for(|status| status.listings_ended >= count)
            .await;
    }

    /// Why the last connect or listing failed, if it did.
    pub fn failure(&self) -> Option<Failure> {
        let connect_failure = self.upstream.connect_failure();
        connect_failure.or_else(|| self.status.borrow().cool_off.cause())
    }

    /// The lists beside the tools that a caller's own session may be asked for.
    pub fn safe_extras(&self, config: &ServerConfig) -> Vec<ListKind> {
        self.status.borrow().list_backoffs.safe_to_try(config)
    }

    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }
}
