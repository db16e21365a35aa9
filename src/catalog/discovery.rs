//! One task for each server reads its lists: once, however many ask, and again when there is reason to.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::list_backoff::ListBackoffs;
use super::listing::{ListError, ListOutcome, ListPlan, Listing};
use super::{Catalog, Server, pins};
use crate::backend::{KnownProtocol, RequestOptions};
use crate::config::ServerConfig;
use crate::pool::{CoolOff, Lease, LeaseKind, Upstream};
use crate::store::{RecordKind, Store};
use crate::telemetry::metrics::Phase;
use crate::wire::{Failure, FailureCode};

/// The pause between listings grows within these bounds while a server keeps announcing changes.
const SPACING: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];
/// A `ttlMs` of 0 must not turn every `tools/list` into a listing.
const SHORTEST_TTL: Duration = Duration::from_secs(1);

pub struct Discovery {
    pub upstream: Arc<Upstream>,
    /// Until then, lists wait for this server's first answer.
    pub awaited_until: Instant,
    /// A server that a reload adds must not make the proxy unready.
    pub is_from_the_start: bool,
    pub freshness: Mutex<Freshness>,
    /// What a caller was last listed, if this pinned server lists only to callers and some of it was withheld.
    pub withheld: Mutex<Option<Arc<Listing>>>,
    /// The last of `upstream.listings_wanted` that has been dealt with, for better or worse.
    done: watch::Sender<u64>,
    hurry: Notify,
}

#[derive(Default)]
pub struct Freshness {
    pub listed_at: Option<SystemTime>,
    pub cool_off: CoolOff,
    pub list_backoffs: ListBackoffs,
    server_ttl: Option<Duration>,
    /// An operator asked, so the next listing may close another session to make room.
    is_demanded: bool,
}

impl Freshness {
    fn is_older_than(&self, limit: Duration) -> bool {
        self.listed_at
            .is_some_and(|time| time.elapsed().is_ok_and(|age| age > limit))
    }
}

enum Next {
    Rest,
    /// After the cool-off, and without a client asking.
    Retry,
    /// For the lists that failed beside the tools.
    RetryAt(Instant),
}

/// The stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedListing {
    connection: String,
    listed_at: u64,
    speaks: KnownProtocol,
    listing: Arc<Listing>,
}

/// What a saved listing tells beside the lists.
pub struct SavedMetadata(KnownProtocol, SystemTime);

impl SavedListing {
    pub fn if_valid_for(&self, config: &ServerConfig) -> Option<(Arc<Listing>, SavedMetadata)> {
        let listed_at = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.listed_at))?;
        (config.connection()?.fingerprint() == self.connection)
            .then(|| (self.listing.clone(), SavedMetadata(self.speaks, listed_at)))
    }
}

pub async fn saved_listings(store: &Store) -> HashMap<String, SavedListing> {
    store
        .all(RecordKind::Listings)
        .await
        .unwrap_or_default()
        .into_iter()
        .collect()
}

impl Discovery {
    pub fn start(
        catalog: &Arc<Catalog>,
        upstream: Arc<Upstream>,
        wait: Duration,
        saved: Option<SavedMetadata>,
        has_list: bool,
    ) -> Arc<Self> {
        let mut freshness = Freshness::default();
        if saved.is_none() || upstream.config.load().required {
            upstream.want_listing();
        }
        if let Some(SavedMetadata(speaks, listed_at)) = saved {
            *upstream.connector.known_protocol.lock() = speaks;
            freshness.listed_at = Some(listed_at);
        }
        let awaited_until = Instant::now() + if has_list { Duration::ZERO } else { wait };
        let (retired, freshness) = (upstream.retired.clone(), Mutex::new(freshness));
        let is_from_the_start = catalog.snapshot().is_blank;
        let discovery = Arc::new(Self {
            is_from_the_start,
            upstream,
            awaited_until,
            freshness,
            done: watch::Sender::new(0),
            hurry: Notify::new(),
            withheld: Mutex::default(),
        });
        tokio::spawn(retired.run_until_cancelled_owned(discovery.clone().run(catalog.clone())));
        discovery
    }

    /// The entry was read again, with the same connection.
    pub fn reconfigure(&self, config: &Arc<ServerConfig>) {
        let before = self.upstream.config.swap(config.clone());
        let is_newly_required = config.required && !before.required;
        if is_newly_required || (self.failure().is_some() && config.entry_hash != before.entry_hash)
        {
            self.demand();
        }
    }

    pub fn is_awaited(&self) -> bool {
        *self.done.borrow() == 0 && Instant::now() < self.awaited_until
    }

    /// The number of the listing that is under way, if one is.
    pub fn pending(&self) -> Option<u64> {
        let (wanted, done) = (*self.upstream.listings_wanted.borrow(), *self.done.borrow());
        (wanted > done && self.backoff().is_none()).then_some(wanted)
    }

    /// Completes when that listing has ended, or the server is no longer this one.
    pub async fn listed(&self, number: u64) {
        let mut done = self.done.subscribe();
        self.upstream
            .retired
            .run_until_cancelled(async { done.wait_for(|&done| done >= number).await.is_ok() })
            .await;
    }

    /// Lifts the cool-off and lists now.
    pub fn demand(&self) -> u64 {
        self.upstream.cool_off.lock().lift();
        let mut freshness = self.freshness.lock();
        freshness.cool_off.lift();
        (freshness.is_demanded, freshness.list_backoffs) = (true, ListBackoffs::default());
        self.hurry.notify_one();
        self.upstream.want_listing()
    }

    /// Has a list that is too old refreshed in the background.
    pub fn refresh_if_stale(&self, config: &ServerConfig) {
        let is_stale = {
            let freshness = self.freshness.lock();
            let server_ttl = freshness
                .server_ttl
                .filter(|_| self.upstream.metrics.sessions.get() > 0);
            let ttl = server_ttl.map_or(config.catalog_ttl, |ttl| {
                ttl.max(SHORTEST_TTL).min(config.catalog_ttl)
            });
            freshness.is_older_than(ttl) || freshness.list_backoffs.is_due()
        };
        if is_stale && self.pending().is_none() && self.backoff().is_none() {
            self.upstream.want_listing();
        }
    }

    /// Why the last connect or listing failed, if it did.
    pub fn failure(&self) -> Option<Failure> {
        let connecting = self.upstream.cool_off.lock().cause();
        connecting.or_else(|| self.freshness.lock().cool_off.cause())
    }

    fn backoff(&self) -> Option<Duration> {
        let connecting = self.upstream.cool_off.lock().remaining();
        connecting.max(self.freshness.lock().cool_off.remaining())
    }

    fn server(&self, catalog: &Catalog) -> Option<Arc<Server>> {
        // The snapshot that this source belongs to may be just about to be published.
        let _writing = catalog.writing.lock();
        catalog.snapshot().server(self.upstream.name()).cloned()
    }

    async fn run(self: Arc<Self>, catalog: Arc<Catalog>) {
        let mut wanted = self.upstream.listings_wanted.subscribe();
        let (mut spacing, mut last_ended) = (Duration::ZERO, Instant::now());
        loop {
            let done = *self.done.borrow();
            let _ = wanted.wait_for(|&wanted| wanted > done).await;
            let quiet = last_ended.elapsed();
            spacing = if done == 0 || quiet > spacing + SPACING[0] {
                Duration::ZERO
            } else {
                (spacing * 2).clamp(SPACING[0], SPACING[1])
            };
            let _ = timeout(spacing, self.hurry.notified()).await;
            while let Some(delay) = self.backoff() {
                tokio::select! {
                    () = sleep(delay) => {}
                    () = self.hurry.notified() => {}
                    // A session has opened after all.
                    _ = wanted.changed() => {}
                }
            }

            let number = *wanted.borrow_and_update();
            let Some(server) = self.server(&catalog) else {
                return;
            };
            let next = Box::pin(self.list(&catalog, &server)).await;
            if let Next::Retry = next {
                self.upstream.want_listing();
            }
            self.done.send_replace(number);
            last_ended = Instant::now();
            if let Next::RetryAt(time) = next
                && timeout_at(time, wanted.wait_for(|&wanted| wanted > number))
                    .await
                    .is_err()
            {
                self.upstream.want_listing();
            }
        }
    }

    async fn list(&self, catalog: &Catalog, server: &Server) -> Next {
        let (upstream, config) = (&self.upstream, &server.config);
        let began = Instant::now();
        let (is_demanded, is_overdue, extras) = {
            let freshness = &mut *self.freshness.lock();
            let is_overdue = freshness.is_older_than(config.catalog_ttl);
            (
                std::mem::take(&mut freshness.is_demanded),
                is_overdue,
                freshness.list_backoffs.worth_trying(config),
            )
        };
        let is_needed = is_demanded || server.listing.is_none() || config.required;
        let purpose = if is_needed || is_overdue {
            LeaseKind::KeepOpen
        } else {
            LeaseKind::Optional
        };
        upstream.is_verified.store(true, Ordering::Relaxed);
        let plan = ListPlan {
            extras,
            before: server.listing.as_deref(),
            are_tools_awaited: server.listing.is_none(),
        };
        let read = match catalog
            .pool
            .lease(upstream, &upstream.default_session_key(), purpose)
            .await
        {
            Ok(lease) => read(&lease, upstream, RequestOptions::default(), plan).await,
            Err(Failure {
                code: FailureCode::Overloaded,
                ..
            }) if !is_needed => {
                upstream.is_verified.store(false, Ordering::Relaxed);
                return Next::Rest;
            }
            Err(failure) => Err(ListError::Failed(failure)),
        };
        let ListOutcome {
            listing,
            ttl_ms,
            failed,
            is_session_lost,
        } = match read {
            Ok(reading) => reading,
            Err(error) => return self.failed(catalog, server, error),
        };

        let (listing, now) = (Arc::new(listing), SystemTime::now());
        let is_new = server.listing.as_ref() != Some(&listing);
        let pins = if config.pin && server.pins.is_none() {
            pins::load(catalog.store(), config, Some(&listing)).await
        } else {
            None
        };
        let (saved_at, next_try) = {
            let freshness = &mut *self.freshness.lock();
            (freshness.cool_off, freshness.server_ttl) =
                (CoolOff::default(), ttl_ms.map(Duration::from_millis));
            freshness.list_backoffs.record(
                began,
                failed.iter().map(|(kind, _)| *kind),
                is_session_lost,
            );
            (
                freshness.listed_at.replace(now),
                freshness.list_backoffs.next_try(),
            )
        };
        if is_new || pins.is_some() {
            tracing::info!(
                server = upstream.name(),
                tools = listing.tools.len(),
                "listed"
            );
            catalog.replace_server(self, |server, limit| {
                server.with_lists(Some(listing.clone()), pins.or(server.pins.clone()), limit)
            });
        }
        // A short `ttlMs` must not turn into a stream of writes.
        let is_worth_saving = is_new
            || saved_at.is_none_or(|time| {
                time.elapsed()
                    .is_ok_and(|age| age > Duration::from_secs(60))
            });
        if is_worth_saving && !listing.is_per_caller(config) && catalog.store().error().is_none() {
            self.save(catalog, listing, now);
        }
        next_try.map_or(Next::Rest, Next::RetryAt)
    }

    fn failed(&self, catalog: &Catalog, server: &Server, error: ListError) -> Next {
        let (upstream, config) = (&self.upstream, &server.config);
        upstream.is_verified.store(false, Ordering::Relaxed);
        // Callers may have better luck with credentials of their own. A list that there already is stands.
        if error.wants_credentials()
            && !config.forward_headers.is_empty()
            && server.listing.is_none()
        {
            catalog.replace_server(self, |server, limit| {
                server.with_lists(Some(Arc::default()), server.pins.clone(), limit)
            });
        }
        if upstream.cool_off.lock().remaining().is_some() {
            // It can't be reached. If it has a list of its own, the next call finds out whether it is back.
            return if self.freshness.lock().listed_at.is_none() || config.required {
                Next::Retry
            } else {
                Next::Rest
            };
        }
        let failure = error.into_failure();
        let failure = Failure {
            cause: upstream.connector.redact(&failure.cause),
            ..failure
        };
        tracing::warn!(server = upstream.name(), "can't list: {failure}");
        self.freshness.lock().cool_off.fail(failure);
        Next::Retry
    }

    /// In the background, so that no client waits for the disk.
    fn save(&self, catalog: &Catalog, listing: Arc<Listing>, now: SystemTime) {
        let (store, connector) = (catalog.store().clone(), self.upstream.connector.clone());
        let listed_at = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let saved = SavedListing {
            connection: connector.connection.fingerprint(),
            listed_at,
            speaks: *connector.known_protocol.lock(),
            listing,
        };
        catalog.inputs.services.tasks.spawn(async move {
            if let Err(error) = store
                .put(RecordKind::Listings, &connector.name, &saved)
                .await
            {
                tracing::warn!(server = connector.name, "can't save its lists: {error}");
            }
        });
    }
}

/// Reads a session's lists within `connectTimeout`.
pub(super) async fn read(
    lease: &Lease,
    upstream: &Upstream,
    options: RequestOptions<'_>,
    plan: ListPlan<'_>,
) -> Result<ListOutcome, ListError> {
    let read = plan
        .read(lease, options, upstream.config.load().connect_timeout)
        .await;
    if let Err(ListError::Failed(Failure {
        code: FailureCode::ToolTimeout,
        ..
    })) = read
    {
        upstream.metrics.timed_out(Phase::List);
        lease.request_probe();
    }
    for (kind, failure) in read.iter().flat_map(|reading| &reading.failed) {
        let cause = upstream.connector.redact(&failure.cause);
        tracing::warn!(
            server = upstream.name(),
            "can't list its {}: {cause}",
            kind.key()
        );
    }
    read
}
