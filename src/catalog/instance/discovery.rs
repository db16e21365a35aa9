//! Keeps a base instance listed, whether or not any caller has a session with it.
//!
//! One task for each does the listing. However many reasons for one come up, there is one listing
//! at a time, and at most one more to follow.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, timeout_at};

use super::saved::{self, Saver};
use super::{Instance, InstanceKey, SessionRequest, Upstream};
use crate::backend::Launch;
use crate::catalog::lists::Lists;
use crate::config::{Pin, ServerConfig};
use crate::pool::{CoolOff, LeaseKind, SessionKey};
use crate::wire::{Failure, FailureCode, ListKind};

/// The least time between listings.
const SPACING: Duration = Duration::from_millis(50);

/// What a new base instance is served with until it has been asked.
#[derive(Clone)]
pub enum FirstLists {
    None,
    /// Those in the store, if they are for this very instance. It isn't started then.
    Saved,
    /// Those of the instance that it replaces.
    Inherited(Arc<Lists>),
}

pub struct Discovery {
    first_lists: parking_lot::Mutex<FirstLists>,
    restored: OnceCell<()>,
    status: watch::Sender<Status>,
    saver: Arc<Saver>,
}

struct Status {
    /// Since when a listing has been wanted, not counting one that is under way.
    wanted_since: Option<Instant>,
    /// Whether an operator wants it, so that it may close another session to make room.
    is_urgent: bool,
    is_listing: bool,
    /// Failed listings count too.
    listings_ended: u64,
    last_ended: Option<Instant>,
    /// Set while list requests are to wait for the next listing.
    awaited_since: Option<Instant>,
    /// For a server that connects, but can't list its tools.
    cool_off: CoolOff,
}

impl Discovery {
    /// Lifts the cool-off, and lists at once.
    pub fn list_now(&self) {
        self.status.send_modify(|status| {
            status.wanted_since = Some(Instant::now());
            status.is_urgent = true;
            status.cool_off.lift();
        });
    }

    pub fn failure(&self) -> Option<Failure> {
        self.status.borrow().cool_off.cause()
    }
}

impl Instance {
    /// Makes an entry's base instance, and starts to discover its lists if it can run.
    pub(in crate::catalog) fn base(
        key: InstanceKey,
        upstream: Arc<Upstream>,
        launch: Option<Arc<Launch>>,
        first_lists: FirstLists,
    ) -> Arc<Self> {
        let discovery = launch.is_some().then(|| Discovery {
            first_lists: first_lists.into(),
            restored: OnceCell::new(),
            status: watch::Sender::new(Status {
                wanted_since: Some(Instant::now()),
                is_urgent: false,
                is_listing: false,
                listings_ended: 0,
                last_ended: None,
                awaited_since: Some(Instant::now()),
                cool_off: CoolOff::default(),
            }),
            saver: Arc::default(),
        });
        let instance = Arc::new(Self {
            discovery,
            ..Self::new(key, upstream.clone(), launch)
        });
        if let Some(discovery) = &instance.discovery {
            let task = keep_listed(Arc::downgrade(&instance), discovery.status.subscribe());
            let task = upstream.retired.clone().run_until_cancelled_owned(task);
            upstream.context.services.spawn_vital("discovery", task);
        }
        instance
    }

    /// Takes an entry that was read again, and has the same connection as before. Returns the one
    /// that is in force, which is the earlier if the two are equal.
    pub(in crate::catalog) fn reconfigure(
        self: &Arc<Self>,
        config: Arc<ServerConfig>,
    ) -> Arc<ServerConfig> {
        let before = self.upstream.config.load_full();
        if before == config {
            return before;
        }
        self.upstream.config.store(config.clone());
        let is_newly_required = config.required && !before.required;
        let may_be_mended = self.failure().is_some() && config.entry_hash != before.entry_hash;
        if is_newly_required || may_be_mended {
            self.refresh();
        } else if self.is_partial() {
            self.list_soon();
        }
        let instance = self.clone();
        tokio::spawn(async move { instance.update_metrics().await });
        config
    }

    /// Waits until the instance has the lists that it begins with.
    pub(in crate::catalog) async fn restored(&self) {
        if let Some(discovery) = self
            .discovery
            .as_ref()
            .filter(|it| !it.restored.initialized())
        {
            Box::pin(discovery.restored.get_or_init(|| self.restore(discovery))).await;
        }
    }

    async fn restore(&self, discovery: &Discovery) {
        self.check_program().await;
        let first_lists = discovery.first_lists.lock().clone();
        let (lists, listed_at) = match first_lists {
            FirstLists::None => return,
            FirstLists::Inherited(lists) => (lists, None),
            FirstLists::Saved => match saved::load(self).await {
                Some((listing, listed_at)) => (Lists::new(listing), Some(listed_at)),
                None => return,
            },
        };
        {
            let mut known = self.known.lock();
            known.set_lists(&lists, true);
            known.listed_at = listed_at;
        }
        self.update_metrics().await;
        *discovery.first_lists.lock() = FirstLists::None;
        let is_enough =
            listed_at.is_some() && !self.upstream.config.load().required && !self.is_partial();
        discovery.status.send_modify(|status| {
            status.awaited_since = None;
            status
                .wanted_since
                .take_if(|_| is_enough && !status.is_urgent);
        });
        self.upstream.announce_to(None);
    }

    /// Whether this is a key under which the instance is listed for everyone.
    pub(super) fn is_listed_in(&self, key: &SessionKey) -> bool {
        let is_default = key.scope == self.upstream.default_scope && self.project().is_none();
        !key.scope.has_callers() || (is_default && self.is_base())
    }

    /// The instance is listed in the default scope's session, unless that has gone its own way.
    /// Windows have no use for that session, and so none is kept for them.
    fn listing_request(self: &Arc<Self>) -> Option<(SessionRequest, bool)> {
        let scope = &self.upstream.default_scope;
        let default = self.own_request(scope.clone())?;
        let open = self.upstream.context.pool.connection(&default.key);
        let is_beside_default = open.is_some_and(|it| !it.speaks_for(self, ListKind::Tools));
        if is_beside_default || self.project().is_some() {
            return Some((
                self.own_request(scope.without_callers())?,
                is_beside_default,
            ));
        }
        Some((default, false))
    }

    /// The cool-offs that keep a session for listing from being opened.
    fn listing_cool_offs(&self) -> Vec<CoolOff> {
        let scope = &self.upstream.default_scope;
        let keys = [scope.clone(), scope.without_callers()].map(|it| self.session_key(it));
        let health = self.health.lock();
        let cool_offs = keys.iter().flat_map(|key| health.cool_offs(Some(key)));
        cool_offs.cloned().collect()
    }

    pub(super) fn connect_failure(&self) -> Option<Failure> {
        self.listing_cool_offs().iter().find_map(CoolOff::cause)
    }

    fn cool_off_remaining(&self, discovery: &Discovery) -> Option<Duration> {
        let mut cool_offs = self.listing_cool_offs();
        cool_offs.push(discovery.status.borrow().cool_off.clone());
        cool_offs.iter().filter_map(CoolOff::remaining).max()
    }

    /// Whether only callers' workspaces have what the server needs to start.
    pub(in crate::catalog) fn needs_a_workspace(&self) -> bool {
        self.upstream.starts_in_workspaces.load(Ordering::Relaxed) && self.own_lists().is_none()
    }

    /// Has the task look again at when it may list, since a cool-off has ended.
    pub(super) fn wake_discovery(&self) {
        if let Some(discovery) = &self.discovery {
            discovery
                .status
                .send_if_modified(|it| it.wanted_since.is_some());
        }
    }

    pub fn list_soon(&self) {
        if let Some(discovery) = &self.discovery {
            discovery
                .status
                .send_modify(|it| it.wanted_since = Some(Instant::now()));
        }
    }

    /// This runs for each client's list request, so it wakes the task only if there is a need.
    pub(in crate::catalog) fn list_if_stale(&self) {
        let Some(discovery) = &self.discovery else {
            return;
        };
        let has_session = self.upstream.controls.sessions.load(Ordering::Relaxed) > 0;
        let (is_outdated, is_old) = {
            let known = self.known.lock();
            let ttl = self.list_ttl(known.server_ttl, has_session);
            (known.is_outdated, known.is_older_than(ttl))
        };
        let is_stale = is_outdated || is_old || self.upstream.list_backoffs.lock().is_due();
        if is_stale && self.cool_off_remaining(discovery).is_none() {
            discovery.status.send_if_modified(|status| {
                let now = Instant::now();
                if is_outdated {
                    status.awaited_since.get_or_insert(now);
                }
                !status.is_listing && status.wanted_since.replace(now).is_none()
            });
        }
    }

    /// Whether a listing is still to be waited for by those who wait no longer than `patience`.
    pub(in crate::catalog) fn is_awaited(&self, patience: Duration) -> bool {
        self.awaited_since()
            .is_some_and(|since| since.elapsed() < patience)
    }

    fn awaited_since(&self) -> Option<Instant> {
        self.discovery.as_ref()?.status.borrow().awaited_since
    }

    /// Waits for the listing that list requests wait for. `patience` counts from when that was
    /// first awaited, so a slow server costs its callers only one wait.
    pub async fn awaited_listing(&self, patience: Option<Duration>) {
        self.restored().await;
        let Some(since) = self.awaited_since() else {
            return;
        };
        let ended = self.wait_until(|status| status.awaited_since.is_none());
        match patience {
            Some(patience) => drop(timeout_at(since + patience, ended).await),
            None => ended.await,
        }
    }

    /// Waits for the listings that are under way or about to begin, but not through a cool-off.
    pub(in crate::catalog) async fn pending_listings(&self) {
        self.restored().await;
        let Some(discovery) = &self.discovery else {
            return;
        };
        if self.cool_off_remaining(discovery).is_none() {
            let last = {
                let status = discovery.status.borrow();
                let pending = [status.is_listing, status.wanted_since.is_some()];
                status.listings_ended + pending.map(u64::from).iter().sum::<u64>()
            };
            self.wait_until(|status| status.listings_ended >= last)
                .await;
        }
    }

    /// Also returns if a reload replaces the server.
    async fn wait_until(&self, is_reached: impl FnMut(&Status) -> bool) {
        if let Some(discovery) = &self.discovery {
            let mut status = discovery.status.subscribe();
            let reached = async { drop(status.wait_for(is_reached).await) };
            self.upstream.retired.run_until_cancelled(reached).await;
        }
    }

    /// When the next listing is due, if one is.
    fn next_listing(&self, discovery: &Discovery) -> Option<Instant> {
        let cooled_off = Instant::now() + self.cool_off_remaining(discovery).unwrap_or_default();
        let retry = self.upstream.list_backoffs.lock().next_try();
        let status = discovery.status.borrow();
        let spaced = status
            .last_ended
            .filter(|_| !status.is_urgent)
            .map(|it| it + SPACING);
        let due = status.wanted_since.or(retry)?;
        Some(due.max(cooled_off).max(spaced.unwrap_or(due)))
    }

    async fn list_for_everyone(self: &Arc<Self>, discovery: &Discovery) {
        let (mut since, mut is_urgent) = (Instant::now(), false);
        discovery.status.send_modify(|status| {
            since = status.wanted_since.take().unwrap_or(since);
            is_urgent = std::mem::take(&mut status.is_urgent);
            status.is_listing = true;
        });
        if is_urgent {
            *self.upstream.list_backoffs.lock() = Default::default();
        }
        let Some((request, is_beside_default)) = self.listing_request() else {
            return;
        };
        let config = self.upstream.config.load_full();
        let is_needed = config.required || self.own_lists().is_none();
        let is_overdue =
            !self.has_good_lists() || self.known.lock().is_older_than(config.catalog_ttl);
        // Room is never made for a second session, since the default scope's own might have to go.
        let kind = match (is_needed || is_urgent || is_overdue) && !is_beside_default {
            true => LeaseKind::KeepOpen,
            false => LeaseKind::Optional,
        };
        let listed = self.list_all(&request, kind.clone(), since).await;

        let is_unreachable = self
            .listing_cool_offs()
            .iter()
            .any(|it| it.remaining().is_some());
        let is_needed = is_needed && !self.needs_a_workspace();
        discovery.status.send_modify(|status| {
            let is_to_be_retried = match listed {
                Ok(()) => {
                    status.cool_off = CoolOff::default();
                    false
                }
                Err(it)
                    if it.code == FailureCode::Overloaded && (!is_needed || is_beside_default) =>
                {
                    false
                }
                // The lists that it has are served, and the next call finds out if it is back.
                Err(_) if is_unreachable => is_needed,
                Err(failure) => {
                    tracing::warn!(server = self.name(), "can't list: {failure}");
                    self.upstream.unauthorized.record(&failure);
                    status.cool_off.fail(failure);
                    true
                }
            };
            if status.is_urgent {
                status.cool_off.lift();
            }
            if is_to_be_retried {
                status.wanted_since = Some(Instant::now());
            }
            status.is_listing = false;
            status.listings_ended += 1;
            status.last_ended = Some(Instant::now());
            status.awaited_since = None;
        });
    }

    /// Follows up a session's passing on its lists to this instance.
    pub(super) async fn after_listing(&self, is_changed: bool) {
        if let Some(discovery) = &self.discovery
            && let Some(lists) = self.own_lists()
        {
            if is_changed {
                let tools = lists.listing.tools.len();
                tracing::info!(server = self.name(), tools, "listed");
                self.update_metrics().await;
            }
            discovery
                .saver
                .save_in_background(self, &lists.listing, is_changed);
        }
        if is_changed {
            self.upstream.announce_to(self.key.owner.as_ref());
        }
    }

    pub(in crate::catalog) async fn update_metrics(&self) {
        let Some(lists) = self.own_lists().filter(|_| self.is_base()) else {
            return;
        };
        let server = self.serve(&lists, &self.upstream.config.load_full()).await;
        let metrics = &self.upstream.controls.metrics;
        // A tool's counters last as long as the server lists the tool, even if it is filtered out.
        // The counters with the empty name are for calls to tools that aren't listed.
        let listed: HashSet<&str> = server.own_names().chain([""]).collect();
        metrics.retain_tools(|name| listed.contains(name));
        metrics.tools.set(server.offer.tools.len() as i64);
    }

    /// Lets an operator approve tools that are in no list but some callers' own.
    pub(super) async fn note_if_unapproved(&self, lists: &Arc<Lists>) {
        let config = self.upstream.config.load_full();
        let is_everyones = |own: Arc<Lists>| own.listing.tools == lists.listing.tools;
        if config.pin != Pin::Stored
            || (self.is_base()
                && !self.upstream.is_for_windows
                && self.own_lists().is_some_and(is_everyones))
        {
            return;
        }
        let controls = &self.upstream.controls;
        let table = &self.upstream.context.services.store.pins;
        let pins = controls.pins_for(table, &config, &lists.listing).await;
        if pins.iter().any(|pins| !pins.covers(&lists.listing)) {
            *controls.unapproved.lock() = Some(lists.listing.clone());
        }
    }
}

/// Ends with the instance. It keeps that alive only while it lists it, so a window that leaves
/// meanwhile still gets the lists saved.
async fn keep_listed(instance: Weak<Instance>, mut status: watch::Receiver<Status>) -> Option<()> {
    instance.upgrade()?.restored().await;
    loop {
        status.mark_unchanged();
        let due = {
            let instance = instance.upgrade()?;
            let discovery = instance.discovery.as_ref()?;
            match instance.next_listing(discovery) {
                Some(due) if due <= Instant::now() => {
                    Box::pin(instance.list_for_everyone(discovery)).await;
                    continue;
                }
                due => due,
            }
        };
        match due {
            Some(due) => timeout_at(due, status.changed()).await.unwrap_or(Ok(())),
            None => status.changed().await,
        }
        .ok()?;
    }
}
