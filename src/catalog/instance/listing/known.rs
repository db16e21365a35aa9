//! What is known of an instance's lists, and what makes them change.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::catalog::instance::launch::program_stamp::{self, ProgramStamp};
use crate::catalog::instance::{Instance, Lists};
use crate::catalog::served::listing::ListOutcome;
use crate::config::Pin;
use crate::telemetry::metrics::Eviction;
use crate::wire::ListKind;

/// A `ttlMs` of 0 must not turn every `tools/list` into a listing.
const SHORTEST_TTL: Duration = Duration::from_secs(1);

/// List requests have the program's files looked at no more often than this.
const PROGRAM_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Known {
    /// A caller's lists are kept by the cache, which bounds them.
    lists: Weak<Lists>,
    /// A base instance keeps its own.
    _kept: Option<Arc<Lists>>,
    /// Whether they differ from those of its stand-in, which then can't serve for them again.
    pub is_distinct: bool,
    /// When all the lists were last read.
    pub listed_at: Option<SystemTime>,
    /// The `ttlMs` that the server gave them.
    pub server_ttl: Option<Duration>,
    /// Set if the lists are to be read again before anyone is shown them.
    pub is_outdated: bool,
    /// For each kind of list, how often it may have changed in sessions that didn't say so.
    pub changes: [u64; 4],
    /// A session that opened before this may run an older version of the server.
    pub valid_from: Option<Instant>,
    /// The program's files, and when they are to be looked at again.
    pub program: Option<(ProgramStamp, Instant)>,
}

impl Known {
    pub fn set_lists(&mut self, lists: &Arc<Lists>, is_kept: bool) {
        self.lists = Arc::downgrade(lists);
        self._kept = is_kept.then(|| lists.clone());
    }

    pub fn is_older_than(&self, limit: Duration) -> bool {
        let age = self.listed_at.and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > limit)
    }
}

impl Instance {
    pub(in crate::catalog) fn own_lists(&self) -> Option<Arc<Lists>> {
        self.known.lock().lists.upgrade()
    }

    /// The instance whose lists a caller of this one is served while she has no session.
    pub(in crate::catalog) fn source(self: &Arc<Self>) -> &Arc<Self> {
        let stand_in = self.stand_in.as_ref();
        let is_distinct = || self.own_lists().is_some() && self.known.lock().is_distinct;
        stand_in
            .filter(|_| !self.has_good_lists() && !is_distinct())
            .unwrap_or(self)
    }

    pub(in crate::catalog) fn lists(self: &Arc<Self>) -> Option<Arc<Lists>> {
        self.source().own_lists().or_else(|| self.own_lists())
    }

    /// Whether its lists may be shown without reading them first. Those of a base instance are
    /// refreshed behind the reply, however old they are.
    pub(in crate::catalog) fn has_good_lists(&self) -> bool {
        let known = self.known.lock();
        let is_too_old = || known.is_older_than(self.config().catalog_ttl);
        known.lists.upgrade().is_some() && !known.is_outdated && (self.is_base() || !is_too_old())
    }

    /// How long lists are good for, if the server has given them this `ttlMs`.
    pub(in crate::catalog::instance) fn list_ttl(&self, server_ttl: Option<Duration>) -> Duration {
        let configured = self.config().catalog_ttl;
        server_ttl.map_or(configured, |ttl| ttl.max(SHORTEST_TTL).min(configured))
    }

    pub(in crate::catalog::instance) fn changes_of(&self, kind: ListKind) -> u64 {
        self.known.lock().changes[kind]
    }

    /// What `before` becomes with the lists of `outcome` that are taken.
    pub(in crate::catalog::instance) fn lists_after(
        self: &Arc<Self>,
        before: Option<&Arc<Lists>>,
        outcome: &ListOutcome,
        is_taken: [bool; 4],
    ) -> Arc<Lists> {
        let listing = outcome.applied_to(before.map(|it| &*it.listing), is_taken);
        let mut similar = before.cloned().into_iter().chain(self.lists());
        let cache = &self.upstream.context.lists;
        let equal = similar.find(|lists| *lists.listing == listing);
        equal.unwrap_or_else(|| cache.intern(&self.scope.owner(), self.upstream.id, listing))
    }

    /// Takes some lists from a session that was opened at `opened`.
    pub(in crate::catalog::instance) fn publish(
        self: &Arc<Self>,
        outcome: &ListOutcome,
        opened: Instant,
        is_taken: [bool; 4],
    ) {
        let _publishing = self.publishing.lock();
        let before = self.lists();
        let has_tools = is_taken[ListKind::Tools] && outcome.lists[ListKind::Tools].is_some();
        if !has_tools && !self.has_good_lists() {
            return;
        }
        let lists = self.lists_after(before.as_ref(), outcome, is_taken);
        let stand_in = self.stand_in.as_ref().and_then(|it| it.own_lists());
        let mut known = self.known.lock();
        known.is_distinct = stand_in.is_some_and(|it| it.listing != lists.listing);
        let was_outdated = std::mem::take(&mut known.is_outdated);
        known.set_lists(&lists, self.is_base());
        known.server_ttl = outcome.ttl.or(known.server_ttl);
        let old = before.as_ref().map(|it| &it.listing);
        let has_changed = |kind| old.is_some_and(|old| old.of(kind) != lists.listing.of(kind));
        if has_changed(ListKind::Tools) {
            known.valid_from = known.valid_from.max(Some(opened));
        }
        // A remote server changes under all its sessions at once, but a process doesn't.
        if self.connection().remote().is_some() {
            for kind in ListKind::ALL {
                known.changes[kind] += u64::from(has_changed(kind));
            }
        }
        drop(known);
        if was_outdated || before.is_none_or(|old| !Arc::ptr_eq(&old, &lists)) {
            if self.is_base() {
                let tools = lists.listing.tools.len();
                tracing::info!(server = self.name(), tools, "listed");
                self.saver.save_in_background(self, true);
            }
            self.upstream.announce_to(self.key.owner.as_ref());
        }
    }

    /// Checks lists that one of its sessions has given, for what operators are shown of them.
    pub(in crate::catalog) async fn follow_up(&self, lists: &Arc<Lists>) {
        let config = self.upstream.config.load_full();
        let controls = &self.upstream.controls;
        let server = self.serve(lists, &config).await;
        let is_instances = |own: Arc<Lists>| own.listing.tools == lists.listing.tools;
        let is_everyones = self.is_base() && self.own_lists().is_some_and(is_instances);
        if is_everyones {
            server.is_everyones.store(true, Ordering::Relaxed);
            // A tool's counters last as long as the server lists it, even if it is filtered out.
            // Those with the empty name are for calls to tools that aren't listed.
            let listed: HashSet<&str> = server.own_names().chain([""]).collect();
            controls.metrics.retain_tools(|name| listed.contains(name));
            controls.metrics.tools.set(server.served.tools.len() as i64);
        }
        let is_private = !is_everyones || self.upstream.is_for_windows;
        let pins = controls.pins.load();
        let is_unapproved = || pins.iter().any(|pins| !pins.covers(&lists.listing));
        if config.pin == Pin::Stored && is_private && is_unapproved() {
            *controls.unapproved.lock() = Some(lists.listing.clone());
        }
    }

    /// Has the program's files looked at for the next handshake or list.
    pub(in crate::catalog) fn distrust_program(&self) {
        if let Some((_, due)) = &mut self.known.lock().program {
            *due = Instant::now();
        }
    }

    /// Like [`Self::check_program`], unless that has only just been done, or never.
    pub(in crate::catalog) async fn check_program_if_due(&self) {
        let program = self.known.lock().program;
        if program.is_some_and(|(_, due)| due <= Instant::now()) {
            self.check_program().await;
        }
    }

    /// Notices that the server's program or script has changed. The sessions that have been called
    /// go on with the old one, and keep their lists, unless they hold no state.
    pub(in crate::catalog::instance) async fn check_program(&self) {
        let Some(command) = self.launch.as_ref().and_then(|launch| launch.command()) else {
            return;
        };
        let stamp = program_stamp::of(command).await;
        {
            let mut known = self.known.lock();
            let before = known
                .program
                .replace((stamp, Instant::now() + PROGRAM_CHECK_INTERVAL));
            if before.is_none_or(|(before, _)| before == stamp) {
                return;
            }
            known.valid_from = Some(Instant::now());
            known.is_outdated = true;
        }
        self.lift_cool_offs();
        self.upstream.context.pool.evict(Eviction::Config, |it| {
            let is_unused = it.connection.as_ref().is_some_and(|it| !it.was_called());
            let is_fresh = it.idle.is_some() && is_unused;
            // A process that is starting has the new program already.
            let is_stateless = self.connection().is_stateless && it.connection.is_some();
            it.server.id == self.id && (is_fresh || is_stateless)
        });
    }
}
