//! A session's connection, with the lists that this very session has given.
//!
//! Its tools are read before its first call, and again when it has announced a change, so a call is
//! always checked against the process that would run it.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{Instance, Lists};
use crate::backend::ServerConnection;
use crate::config::Pin;
use crate::pacer::Pacer;
use crate::scope::{KeySlot, SessionKey};
use crate::wire::{Failure, ListKind};

/// A named user's remote session serves an instance for each of her tokens, and keeps the lists of
/// this many.
const MAX_READINGS: usize = 8;

/// Announcements that come within this time of each other count as one.
const BURST: Duration = Duration::from_millis(50);

/// Some servers add tools a moment after their handshake. They are given this long.
pub(super) const SETTLING_TIME: Duration = Duration::from_secs(1);

/// Calls may add resources without a word, so a session is asked again after this long.
const RESOURCES_TTL: Duration = Duration::from_secs(60);

pub struct Session {
    connection: ServerConnection,
    key: KeySlot,
    pub(super) opened: Instant,
    pub(super) state: Mutex<State>,
    /// One for each kind of list, held while it is read.
    pub(super) reading: [tokio::sync::Mutex<()>; 4],
    announced: Notify,
}

pub(super) struct State {
    pub was_called: bool,
    pub kinds: [KindState; 4],
    /// By the instance's id.
    pub readings: LruCache<u64, Reading>,
    is_follow_up_due: bool,
}

/// What there is to know of one kind of list, apart from its items.
#[derive(Default)]
pub(super) struct KindState {
    pub announcements: u64,
    /// Whether a change has been announced after a call, which may have caused it.
    pub has_diverged: bool,
    /// A server that announces without end must not be asked without end.
    pacer: Pacer,
}

/// The session's lists, as they were read for one instance.
pub(super) struct Reading {
    pub instance: Arc<Instance>,
    pub lists: Arc<Lists>,
    pub server_ttl: Option<Duration>,
    /// When each list was read, and after how many announcements and changes.
    pub marks: [Option<(Instant, u64)>; 4],
}

impl Session {
    pub(super) fn new(connection: ServerConnection, key: KeySlot, opened: Instant) -> Arc<Self> {
        Arc::new(Self {
            connection,
            key,
            opened,
            state: Mutex::new(State {
                was_called: false,
                kinds: Default::default(),
                readings: LruCache::new(MAX_READINGS),
                is_follow_up_due: false,
            }),
            reading: Default::default(),
            announced: Notify::new(),
        })
    }

    pub(super) fn key(&self) -> Option<&SessionKey> {
        self.key.get()
    }

    pub fn was_called(&self) -> bool {
        self.state.lock().was_called
    }

    /// Call it before sending anything on a caller's behalf.
    pub fn mark_called(&self) {
        self.state.lock().was_called = true;
    }

    /// What the session has last listed for this instance.
    pub(in crate::catalog) fn lists_for(&self, instance: &Instance) -> Option<Arc<Lists>> {
        Some(self.state.lock().readings.peek(&instance.id)?.lists.clone())
    }

    /// When a list was read, if nothing says that it has changed since.
    pub(super) fn read_at(&self, instance: &Instance, kind: ListKind) -> Option<Instant> {
        let state = self.state.lock();
        let (at, version) = state.readings.peek(&instance.id)?.marks[kind]?;
        let announcements = state.kinds[kind].announcements;
        (version == announcements + instance.changes_of(kind)).then_some(at)
    }

    fn may_read(&self, kind: ListKind) -> bool {
        self.state.lock().kinds[kind].pacer.try_take_turn()
    }

    /// Takes a `list_changed`. The list is read again when it is next needed, or else shortly.
    pub fn on_announcement(self: &Arc<Self>, announced: ListKind) {
        let state = &mut *self.state.lock();
        for (kind, of_kind) in ListKind::ALL.iter().zip(&mut state.kinds) {
            if kind.changed() == announced.changed() {
                of_kind.announcements += 1;
                of_kind.has_diverged |= state.was_called;
            }
        }
        if !std::mem::replace(&mut state.is_follow_up_due, true) {
            tokio::spawn(follow_up(Arc::downgrade(self)));
        }
        self.announced.notify_waiters();
    }

    /// The lists with the tools that the session has now. It is asked only if that isn't known.
    pub(in crate::catalog) async fn tools_for(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
    ) -> Result<Arc<Lists>, Failure> {
        let is_pinned = || instance.config().pin != Pin::Off;
        let is_current = self.read_at(instance, ListKind::Tools).is_some();
        // This makes it the instance whose token later announcements are followed up with.
        let earlier = (self.state.lock().readings.get(&instance.id)).map(|it| it.lists.clone());
        if let Some(lists) = &earlier
            && (is_current || !(is_pinned() || self.may_read(ListKind::Tools)))
        {
            return Ok(lists.clone());
        }
        let read = Box::pin(self.read(instance, &[ListKind::Tools], None)).await;
        if earlier.is_none() || is_pinned() || self.is_lost() {
            read?;
        }
        self.lists_for(instance).ok_or_else(Failure::unlisted)
    }

    /// Gives a session that has only just opened a moment to announce more tools.
    pub(in crate::catalog) async fn settle(&self, instance: &Instance) {
        let announced = self.announced.notified();
        if let Some(read_at) = self.read_at(instance, ListKind::Tools)
            && self.negotiated.features.list_changes
            && !self.was_called()
        {
            let _ = timeout(SETTLING_TIME.saturating_sub(read_at.elapsed()), announced).await;
        }
    }

    /// Brings a list up to date for a client that asks for it. One that is merely old is read
    /// behind the reply, and the reading outlasts a client that stops waiting.
    pub(in crate::catalog) async fn update(
        self: Arc<Self>,
        instance: Arc<Instance>,
        kind: ListKind,
    ) {
        let server_ttl = || self.state.lock().readings.peek(&instance.id)?.server_ttl;
        let age = self.read_at(&instance, kind).map(|at| at.elapsed());
        let is_awaited = age.is_none_or(|age| kind == ListKind::Resources && age > RESOURCES_TTL);
        let is_old = age.is_some_and(|age| age > instance.list_ttl(server_ttl()));
        if (is_awaited || is_old) && self.may_read(kind) {
            let since = age.map(|_| Instant::now());
            let reading = tokio::spawn(async move { self.read(&instance, &[kind], since).await });
            if is_awaited {
                let _ = reading.await;
            }
        }
    }

    /// Reads again the lists that have changed since they were read.
    pub(in crate::catalog) async fn read_changes(self: Arc<Self>) {
        if let Some((instance, kinds)) = self.followed_lists()
            && self.read(&instance, &kinds, None).await.is_err()
            && self.is_for_listing(&instance)
        {
            instance.list_soon();
        }
    }

    /// Takes a turn for each list that is to be read again, and returns how long to wait for them.
    fn take_turns(&self) -> Option<Duration> {
        let (instance, mut kinds) = self.followed_lists()?;
        kinds.retain(|&kind| self.read_at(&instance, kind).is_none());
        let take_turn = |kind: ListKind| self.state.lock().kinds[kind].pacer.take_turn();
        kinds.into_iter().map(take_turn).max()
    }

    /// The instance that it has served last, and the lists that were read for it or announced.
    fn followed_lists(&self) -> Option<(Arc<Instance>, Vec<ListKind>)> {
        let state = self.state.lock();
        let (_, latest) = state.readings.iter().next_back()?;
        let mut kinds = ListKind::ALL.to_vec();
        kinds.retain(|&kind| latest.marks[kind].is_some() || state.kinds[kind].announcements > 0);
        Some((latest.instance.clone(), kinds))
    }

    /// Its callers are served the instance's lists from now on, which may be others.
    pub(super) fn announce_end(&self) {
        for (_, reading) in &self.state.lock().readings {
            let lists = reading.instance.lists();
            if !lists.is_some_and(|it| Arc::ptr_eq(&it, &reading.lists)) {
                self.announce_change(&reading.instance);
            }
        }
    }

    pub(super) fn announce_change(&self, instance: &Instance) {
        let owner = self.key().map(|key| key.scope.owner());
        instance.upstream.announce_to(owner.as_ref());
    }
}

/// It holds no lease, so a server that keeps announcing doesn't keep its session from being idle.
async fn follow_up(session: Weak<Session>) -> Option<()> {
    sleep(BURST).await;
    let wait = session.upgrade()?.take_turns();
    sleep(wait.unwrap_or_default()).await;
    let session = session.upgrade()?;
    session.state.lock().is_follow_up_due = false;
    session.read_changes().await;
    None
}

impl Deref for Session {
    type Target = ServerConnection;

    fn deref(&self) -> &ServerConnection {
        &self.connection
    }
}
