//! A session's connection, with the lists that this very session has given.
//!
//! Its tools are read before its first call, and again when it has announced a change, so a call is
//! always checked against the process that would run it. What it lists is passed on to its
//! instance for as long as a fresh session would list the same.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::Instance;
use crate::backend::{RequestOptions, ServerConnection};
use crate::catalog::lists::Lists;
use crate::catalog::offer::listing::{ListError, ListOutcome, ListPlan, Listing};
use crate::config::Pin;
use crate::pacer::Pacer;
use crate::pool::{KeySlot, SessionKey};
use crate::telemetry::metrics::Phase;
use crate::wire::{Era, Failure, FailureCode, ListKind};

/// A named user's remote session serves an instance for each of her tokens, and keeps the lists of
/// this many.
const MAX_READINGS: usize = 8;

/// Announcements that come within this time of each other count as one.
const BURST: Duration = Duration::from_millis(50);

/// Some servers add tools a moment after their handshake. They are given this long.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// The pause after a failed reading, during which the earlier lists stand.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Calls may add resources without a word, so a session that has been called is asked this often.
const RESOURCES_TTL: Duration = Duration::from_secs(60);

pub struct Session {
    connection: ServerConnection,
    lists: Arc<SessionLists>,
}

/// This part exists before the connection does, to hear its announcements.
pub(super) struct SessionLists {
    key: KeySlot,
    opened: Instant,
    state: Mutex<State>,
    announced: Notify,
    /// One for each kind of list, held while it is read.
    reading: [tokio::sync::Mutex<()>; 4],
}

struct State {
    was_called: bool,
    /// For each kind of list, how many changes the session has announced.
    announcements: [u64; 4],
    /// The kinds of list for which it has announced a change after a call.
    has_diverged: [bool; 4],
    /// The latest comes last.
    readings: Vec<Reading>,
    pacer: Pacer,
    /// Set while a reading waits for its turn.
    not_before: Option<Instant>,
}

/// The session's lists, as they were read for one instance.
struct Reading {
    instance: Arc<Instance>,
    lists: Arc<Lists>,
    server_ttl: Option<Duration>,
    /// For each kind of list that has been read: when, and at which [`State::version`].
    marks: [Option<(Instant, u64)>; 4],
}

impl State {
    /// Grows whenever the session's list of this kind may have changed.
    fn version(&self, instance: &Instance, kind: ListKind) -> u64 {
        self.announcements[kind as usize] + instance.changes_of(kind)
    }

    fn reading(&self, instance: &Instance) -> Option<&Reading> {
        self.readings
            .iter()
            .rfind(|it| it.instance.id == instance.id)
    }

    /// When the list was read, if nothing says that it has changed since.
    fn read_at(&self, instance: &Instance, kind: ListKind) -> Option<Instant> {
        let (at, version) = self.reading(instance)?.marks[kind as usize]?;
        (version == self.version(instance, kind)).then_some(at)
    }

    fn must_wait(&self) -> bool {
        self.not_before.is_some_and(|turn| Instant::now() < turn)
    }
}

impl SessionLists {
    pub fn new(key: KeySlot) -> Arc<Self> {
        Arc::new(Self {
            key,
            opened: Instant::now(),
            state: Mutex::new(State {
                was_called: false,
                announcements: [0; 4],
                has_diverged: [false; 4],
                readings: Vec::new(),
                pacer: Pacer::new(),
                not_before: None,
            }),
            announced: Notify::new(),
            reading: Default::default(),
        })
    }

    /// Takes a `list_changed`. The list is read again when it is next needed, or else shortly.
    pub fn on_announcement(&self, instance: &Instance, announced: ListKind) {
        let mut state = self.state.lock();
        for kind in ListKind::ALL {
            if kind.changed() == announced.changed() {
                state.announcements[kind as usize] += 1;
                state.has_diverged[kind as usize] |= state.was_called;
            }
        }
        if state.not_before.is_none() {
            let turn = Instant::now() + state.pacer.take_turn();
            state.not_before = Some(turn);
            self.in_background(instance, turn + BURST, async |session| {
                session.read_changes().await;
            });
        }
        self.announced.notify_waiters();
    }

    /// Runs `work` at this time, if the session is still open. It holds no lease, so a server that
    /// keeps announcing doesn't keep its session from being idle.
    fn in_background<F: Future<Output = ()> + Send>(
        &self,
        instance: &Instance,
        time: Instant,
        work: impl FnOnce(Arc<Session>) -> F + Send + 'static,
    ) {
        let (pool, key) = (instance.upstream.context.pool.clone(), self.key.clone());
        tokio::spawn(async move {
            sleep_until(time).await;
            if let Some(session) = key.get().and_then(|key| pool.connection(key)) {
                work(session).await;
            }
        });
    }
}

impl Session {
    pub(super) fn new(connection: ServerConnection, lists: Arc<SessionLists>) -> Self {
        Self { connection, lists }
    }

    pub(in crate::catalog) fn on_announcement(&self, instance: &Instance, kind: ListKind) {
        self.lists.on_announcement(instance, kind);
    }

    pub fn was_called(&self) -> bool {
        self.lists.state.lock().was_called
    }

    /// Call it before sending anything on a caller's behalf.
    pub fn mark_called(&self) {
        self.lists.state.lock().was_called = true;
    }

    /// What the session has last listed for this instance.
    pub(in crate::catalog) fn lists_for(&self, instance: &Instance) -> Option<Arc<Lists>> {
        Some(self.lists.state.lock().reading(instance)?.lists.clone())
    }

    /// The lists with the tools that the session has now. It is asked only if they may have changed.
    pub(in crate::catalog) async fn tools_for(
        &self,
        instance: &Arc<Instance>,
    ) -> Result<Arc<Lists>, Failure> {
        let is_pinned = || instance.upstream.config.load().pin != Pin::Off;
        {
            let state = self.lists.state.lock();
            // A server that announces without end must not have every call pay for a listing.
            if let Some(reading) = state.reading(instance)
                && (state.read_at(instance, ListKind::Tools).is_some()
                    || (state.must_wait() && !is_pinned()))
            {
                return Ok(reading.lists.clone());
            }
        }
        let read = Box::pin(self.read(instance, &[ListKind::Tools], None)).await;
        match (read, self.lists_for(instance)) {
            (Ok(()), Some(lists)) => Ok(lists),
            (Err(_), Some(earlier)) if !is_pinned() && !self.is_lost() => Ok(earlier),
            (Err(failure), _) => Err(failure),
            (Ok(()), None) => Err(Failure::unavailable("it has not listed its tools yet")),
        }
    }

    /// Gives a session that has only just opened a moment to announce more tools. Returns whether
    /// it may have.
    pub(in crate::catalog) async fn settle(&self, instance: &Instance) -> bool {
        let announced = self.lists.announced.notified();
        let Some(read_at) = self.lists.state.lock().read_at(instance, ListKind::Tools) else {
            return true;
        };
        let wait = SETTLING_TIME.saturating_sub(read_at.elapsed());
        let may_add = self.negotiated.features.list_changes && !self.was_called();
        may_add && timeout(wait, announced).await.is_ok()
    }

    /// Brings a list up to date for a client that asks for it. One that is merely old is read
    /// behind the reply, and the reading outlasts a client that stops waiting.
    pub(in crate::catalog) async fn update(
        self: Arc<Self>,
        instance: &Arc<Instance>,
        kind: ListKind,
    ) {
        let is_awaited = {
            let state = self.lists.state.lock();
            let server_ttl = state.reading(instance).and_then(|it| it.server_ttl);
            match state.read_at(instance, kind).map(|at| at.elapsed()) {
                _ if state.must_wait() => return,
                None => true,
                Some(age)
                    if kind == ListKind::Resources && state.was_called && age > RESOURCES_TTL =>
                {
                    true
                }
                Some(age) if age > instance.list_ttl(server_ttl, true) => false,
                Some(_) => return,
            }
        };
        if !is_awaited && self.lists.reading[kind as usize].try_lock().is_err() {
            return;
        }
        // Each request would otherwise leave a task behind while the server is slow.
        drop(self.lists.reading[kind as usize].lock().await);
        let (instance, since) = (instance.clone(), Instant::now() - BURST);
        let reading = tokio::spawn(async move {
            let _ = self.read(&instance, &[kind], Some(since)).await;
        });
        if is_awaited {
            let _ = reading.await;
        }
    }

    /// Reads again the lists that have changed since they were read.
    pub(in crate::catalog) async fn read_changes(&self) {
        let (instance, kinds) = {
            let mut state = self.lists.state.lock();
            if state.must_wait() {
                return;
            }
            state.not_before = None;
            let Some(Reading {
                instance, marks, ..
            }) = state.readings.last()
            else {
                return;
            };
            let is_followed = |&kind: &ListKind| {
                marks[kind as usize].is_some() || state.announcements[kind as usize] > 0
            };
            let kinds: Vec<_> = ListKind::ALL.into_iter().filter(is_followed).collect();
            (instance.clone(), kinds)
        };
        if self.read(&instance, &kinds, None).await.is_err() && self.is_for_listing(&instance) {
            instance.list_soon();
        }
    }

    /// Reads those of `kinds` that may have changed, or that haven't been read `since`.
    pub(in crate::catalog) async fn read(
        &self,
        instance: &Arc<Instance>,
        kinds: &[ListKind],
        since: Option<Instant>,
    ) -> Result<(), Failure> {
        let upstream = &instance.upstream;
        let config = upstream.config.load_full();
        let is_for_listing = self.is_for_listing(instance);
        let mut plan = ListPlan {
            kinds: Vec::new(),
            are_tools_awaited: instance.own_lists().is_none(),
        };
        let (mut guards, mut versions) = (Vec::new(), [0; 4]);
        let is_wanted = |kind: &ListKind| {
            let is_allowed = || upstream.list_backoffs.lock().allows(*kind, is_for_listing);
            match *kind {
                // The other lists are kept beside the tools.
                ListKind::Tools => kinds.contains(kind) || self.lists_for(instance).is_none(),
                other => kinds.contains(kind) && config.exposes(other) && is_allowed(),
            }
        };
        for kind in ListKind::ALL.into_iter().filter(is_wanted) {
            let is_due = |state: &State| {
                let read_at = state.read_at(instance, kind);
                read_at.is_none_or(|at| since.is_some_and(|since| at < since))
            };
            if !is_due(&self.lists.state.lock()) {
                continue;
            }
            let guard = self.lists.reading[kind as usize].lock().await;
            let state = self.lists.state.lock();
            if is_due(&state) {
                versions[kind as usize] = state.version(instance, kind);
                plan.kinds.push(kind);
                guards.push(guard);
            }
        }
        if plan.kinds.is_empty() {
            return Ok(());
        }

        let began = Instant::now();
        let outcome = self.ask(instance, &plan).await.inspect_err(|_| {
            let mut state = self.lists.state.lock();
            state.not_before = state.not_before.max(Some(Instant::now() + RETRY_DELAY));
        })?;
        if is_for_listing {
            let failed: Vec<_> = outcome.failed.iter().map(|(kind, _)| *kind).collect();
            let mut backoffs = upstream.list_backoffs.lock();
            backoffs.record(&plan.kinds, &failed, self.is_lost());
        }
        self.keep(instance, &outcome, began, versions).await;
        Ok(())
    }

    /// Sends the requests, within `connectTimeout`. A failure has its secrets masked.
    async fn ask(&self, instance: &Instance, plan: &ListPlan) -> Result<ListOutcome, Failure> {
        let upstream = &instance.upstream;
        let access = instance.access();
        let options = RequestOptions {
            access: access.as_ref(),
            ..RequestOptions::default()
        };
        let timeout = upstream.config.load().connect_timeout;
        let outcome = plan.read(self, options, timeout).await.map_err(|error| {
            if matches!(&error, ListError::Failed(it) if it.code == FailureCode::ToolTimeout) {
                upstream.controls.metrics.timed_out(Phase::List);
            }
            let error = error.map_cause(|cause| self.redact(options, cause));
            error.into_failure()
        })?;
        for (kind, failure) in &outcome.failed {
            let cause = self.redact(options, &failure.cause);
            tracing::warn!(
                server = instance.name(),
                "can't list its {}: {cause}",
                kind.key()
            );
        }
        Ok(outcome)
    }

    /// Keeps what has been read, passes it on to the instance, and wakes those who see a change.
    async fn keep(
        &self,
        instance: &Arc<Instance>,
        outcome: &ListOutcome,
        began: Instant,
        mut versions: [u64; 4],
    ) {
        let upstream = &instance.upstream;
        let owner = self
            .key()
            .map_or_else(|| upstream.default_scope.owner(), |it| it.scope.owner());
        let speaks_for_instance = ListKind::ALL.map(|kind| self.speaks_for(instance, kind));
        let intern = |listing: Listing, similar: [Option<&Arc<Lists>>; 2]| {
            let equal = similar
                .into_iter()
                .flatten()
                .find(|it| *it.listing == listing);
            let cache = &upstream.context.lists;
            equal
                .cloned()
                .unwrap_or_else(|| cache.intern(&owner, upstream.id, listing))
        };
        let (shown, lists, published) = {
            let mut state = self.lists.state.lock();
            let instances = instance.lists();
            let position = state
                .readings
                .iter()
                .position(|it| it.instance.id == instance.id);
            let earlier = position.map(|position| state.readings.remove(position));
            let shown = earlier
                .as_ref()
                .map(|it| it.lists.clone())
                .or(instances.clone());
            let before = shown.as_ref().map(|lists| &*lists.listing);
            let listing = outcome.applied_to(before, &self.negotiated, |_| true);
            let lists = intern(listing, [instances.as_ref(), shown.as_ref()]);

            let before = instances.as_ref().map(|lists| &*lists.listing);
            let is_new = earlier.is_none() && !self.is_for_listing(instance);
            let may_be_early = is_new && before.is_some_and(|it| lacks_tools(&lists.listing, it));
            let is_taken = |kind| speaks_for_instance[kind as usize] && !may_be_early;
            let mut kinds = outcome.lists.iter().map(|(kind, _)| *kind);
            let mut published = None;
            if kinds.any(is_taken) && (before.is_some() || is_taken(ListKind::Tools)) {
                let listing = outcome.applied_to(before, &self.negotiated, is_taken);
                let lists = intern(listing, [Some(&lists), instances.as_ref()]);
                let was_outdated = instance.known.lock().is_outdated;
                let changed = self.publish(instance, &lists, outcome, is_taken);
                versions = std::array::from_fn(|kind| versions[kind] + u64::from(changed[kind]));
                published =
                    Some(was_outdated || instances.is_none_or(|old| !Arc::ptr_eq(&old, &lists)));
            }
            let lacks_extras = instance.is_base() && !instance.known.lock().is_complete;
            if may_be_early || (earlier.is_none() && lacks_extras && published.is_some()) {
                self.read_all_when_settled(instance);
            }

            let mut reading = earlier.unwrap_or_else(|| Reading {
                instance: instance.clone(),
                lists: lists.clone(),
                server_ttl: None,
                marks: [None; 4],
            });
            reading.lists = lists.clone();
            reading.server_ttl = outcome
                .ttl_ms
                .map(Duration::from_millis)
                .or(reading.server_ttl);
            for (kind, _) in &outcome.lists {
                reading.marks[*kind as usize] = Some((began, versions[*kind as usize]));
            }
            if state.readings.len() == MAX_READINGS {
                state.readings.remove(0);
            }
            state.readings.push(reading);
            (shown, lists, published)
        };

        if let Some(is_changed) = published {
            instance.after_listing(is_changed).await;
        }
        if shown.is_none_or(|shown| !Arc::ptr_eq(&shown, &lists)) {
            upstream.announce_to(Some(&owner));
        }
        instance.note_if_unapproved(&lists).await;
    }

    /// Makes `lists` the instance's. Returns which kinds of them have changed.
    fn publish(
        &self,
        instance: &Instance,
        lists: &Arc<Lists>,
        outcome: &ListOutcome,
        is_taken: impl Fn(ListKind) -> bool,
    ) -> [bool; 4] {
        let mut known = instance.known.lock();
        let before = known.lists();
        let changed = ListKind::ALL.map(|kind| {
            let differs = |old: &Arc<Lists>| old.listing.of(kind) != lists.listing.of(kind);
            before.as_ref().is_some_and(differs)
        });
        known.changes = std::array::from_fn(|kind| known.changes[kind] + u64::from(changed[kind]));
        known.set_lists(lists, instance.is_base());
        if changed[ListKind::Tools as usize] {
            known.valid_from = known.valid_from.max(self.lists.opened);
            known.is_complete = false;
        }
        let has_read = |kind| is_taken(kind) && outcome.lists.iter().any(|it| it.0 == kind);
        if has_read(ListKind::Tools) {
            known.listed_at = Some(SystemTime::now());
            known.server_ttl = outcome.ttl_ms.map(Duration::from_millis);
            known.is_outdated = false;
        }
        known.is_complete |= outcome.lists.len() + outcome.failed.len() > 1;
        changed
    }

    fn read_all_when_settled(&self, instance: &Arc<Instance>) {
        let (own, since) = (instance.clone(), Instant::now());
        self.lists
            .in_background(instance, since + SETTLING_TIME, async move |session| {
                let _ = session.read(&own, &ListKind::ALL, Some(since)).await;
            });
    }

    /// Its callers are served the instance's lists from now on, which may be others.
    pub(super) fn announce_end(&self) {
        for Reading {
            instance, lists, ..
        } in &self.lists.state.lock().readings
        {
            if !instance.lists().is_some_and(|it| Arc::ptr_eq(&it, lists)) {
                let owner = self.key().map(|key| key.scope.owner());
                instance.upstream.announce_to(owner.as_ref());
            }
        }
    }

    fn key(&self) -> Option<&SessionKey> {
        self.lists.key.get()
    }

    fn is_for_listing(&self, instance: &Instance) -> bool {
        self.key().is_some_and(|key| instance.is_listed_in(key))
    }

    /// Whether any fresh session of the instance would list the same as this one does.
    pub(super) fn speaks_for(&self, instance: &Instance, kind: ListKind) -> bool {
        let connection = &instance.upstream.connector.connection;
        let is_for_listing = self.is_for_listing(instance);
        let is_shared = is_for_listing && instance.upstream.is_shared();
        let is_stateless = self.era() == Era::Modern && connection.remote().is_some();
        let has_own_state = !is_shared && !is_stateless && {
            let state = self.lists.state.lock();
            state.has_diverged[kind as usize] || (kind == ListKind::Resources && state.was_called)
        };
        // Strangers have a base instance in common, so nothing of one caller's may come into it:
        // no client's roots, no sandbox's home and no resources.
        let is_personal =
            connection.is_sandboxed() || self.key().is_some_and(|key| key.capabilities.is_some());
        let may_leak =
            kind == ListKind::Resources || (is_personal && !instance.upstream.is_for_windows);
        let is_current = self.lists.opened >= instance.known.lock().valid_from;
        is_current && !has_own_state && (is_for_listing || !instance.is_base() || !may_leak)
    }
}

/// Whether `listing` has only some of the tools of `other`.
fn lacks_tools(listing: &Listing, other: &Listing) -> bool {
    let known: foldhash::HashSet<_> = other.tools.iter().collect();
    listing.tools.len() < other.tools.len() && listing.tools.iter().all(|it| known.contains(it))
}

impl Deref for Session {
    type Target = ServerConnection;

    fn deref(&self) -> &ServerConnection {
        &self.connection
    }
}
