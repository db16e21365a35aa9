//! The cache of callers' private views. It is bounded in bytes, and equal lists are kept once.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::listing::Listing;
use super::{Server, View};
use crate::caller::Owner;
use crate::fairness::FairCache;
use crate::pool::SessionKey;
use crate::wire::ListKind;

const MAX_BYTES: usize = 32 << 20;

/// Roughly what an entry takes without its lists, and what an item takes beside its text.
const ENTRY_OVERHEAD: usize = 4096;
const ITEM_OVERHEAD: usize = 512;

const TTL: Duration = Duration::from_secs(60);

/// A view that lacks a server's lists is cached only long enough to serve one burst of requests.
const INCOMPLETE_TTL: Duration = Duration::from_secs(1);

/// The profile, and the sessions that the private lists came from.
pub type Key = (Arc<str>, Vec<SessionKey>);

/// Concurrent requests share a slot, so that the lists are read only once.
pub type Slot = Arc<OnceCell<PrivateView>>;

/// A server as one caller sees it, and the shared server that it stands in for.
pub struct Substitute {
    pub shared: Arc<Server>,
    pub own: Arc<Server>,
}

struct WeakSubstitute {
    shared: Weak<Server>,
    own: Weak<Server>,
}

pub struct PrivateView {
    substitutes: Vec<Substitute>,
    expires: Instant,
    view: Mutex<Arc<View>>,
}

impl PrivateView {
    pub fn new(shared: &Arc<View>, substitutes: Vec<Substitute>) -> Self {
        let is_incomplete = |substitute: &Substitute| {
            substitute.own.private_failure.is_some() || substitute.own.is_partial()
        };
        let ttl = if substitutes.iter().any(is_incomplete) {
            INCOMPLETE_TTL
        } else {
            TTL
        };
        Self {
            substitutes,
            expires: Instant::now() + ttl,
            view: Mutex::new(shared.clone()),
        }
    }

    /// `shared` with the caller's own lists in it.
    pub fn over(&self, shared: &View) -> Arc<View> {
        // A reload came while the lists were being read, so they belong with the view of that time.
        let before = self.view.lock().clone();
        let shared = if Arc::ptr_eq(&before.profile, &shared.profile) {
            shared
        } else {
            &before
        };
        let substitute_for = |server: &Arc<Server>| {
            let mut substitutes = self.substitutes.iter();
            let found = substitutes.find(|substitute| Arc::ptr_eq(&substitute.shared, server));
            found.map_or(server, |substitute| &substitute.own).clone()
        };
        let servers: Vec<_> = shared.servers.iter().map(substitute_for).collect();
        let mut view = self.view.lock();
        *view = view.with_servers(&servers);
        view.clone()
    }

    /// A change in any other server leaves the view usable.
    fn is_fresh(&self, shared: &View) -> bool {
        let is_current = |substitute: &Substitute| {
            shared
                .servers
                .iter()
                .any(|server| Arc::ptr_eq(server, &substitute.shared))
        };
        Instant::now() < self.expires && self.substitutes.iter().all(is_current)
    }

    /// Lists that several callers share count for each, so that the bound holds whoever leaves.
    fn size(&self) -> usize {
        let own = self
            .substitutes
            .iter()
            .filter(|substitute| !Arc::ptr_eq(&substitute.own, &substitute.shared));
        let listings = own.filter_map(|substitute| substitute.own.listing.as_ref());
        let items = listings
            .flat_map(|listing| ListKind::ALL.map(|kind| listing.of(kind)))
            .flatten();
        // An item's text is held as it was listed, as it is served, and in the joined list.
        ENTRY_OVERHEAD
            + items
                .map(|item| 3 * item.text().len() + ITEM_OVERHEAD)
                .sum::<usize>()
    }
}

pub struct PrivateCache {
    views: Mutex<FairCache<Key, Slot>>,
    /// The substitutes that are in use, by a hash of their lists.
    equals: Mutex<HashMap<u64, WeakSubstitute>>,
    hasher: RandomState,
}

impl PrivateCache {
    pub fn new() -> Self {
        Self {
            views: Mutex::new(FairCache::new(MAX_BYTES)),
            equals: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    /// The slot for `key`. It is a new and empty one if the old one is missing or stale.
    pub fn slot(&self, owner: &Owner, key: &Key, shared: &View) -> Slot {
        let mut views = self.views.lock();
        if let Some(slot) = views.get(owner, key)
            && slot.get().is_none_or(|view| view.is_fresh(shared))
        {
            return slot.clone();
        }
        let slot = Slot::default();
        views.insert(owner, key.clone(), slot.clone(), ENTRY_OVERHEAD);
        slot
    }

    /// Counts the lists that are about to fill a slot, unless the slot has been dropped meanwhile.
    pub fn weigh(&self, owner: &Owner, key: &Key, slot: &Slot, view: &PrivateView) {
        let mut views = self.views.lock();
        if views
            .get(owner, key)
            .is_some_and(|cached| Arc::ptr_eq(cached, slot))
        {
            views.insert(owner, key.clone(), slot.clone(), view.size());
        }
    }

    /// Returns the server that has this listing: the shared one, another caller's, or a new one.
    pub fn server_with(
        &self,
        shared: &Arc<Server>,
        listing: Arc<Listing>,
        build: impl FnOnce(Arc<Listing>) -> Arc<Server>,
    ) -> Arc<Server> {
        let has_listing = |server: &Arc<Server>| server.listing.as_ref() == Some(&listing);
        if has_listing(shared) {
            return shared.clone();
        }
        let lists = ListKind::ALL.map(|kind| listing.of(kind));
        let hash = self.hasher.hash_one((shared.name(), lists));
        if let Some(other) = self.equals.lock().get(&hash)
            && other.shared.as_ptr() == Arc::as_ptr(shared)
            && let Some(other) = other.own.upgrade().filter(has_listing)
        {
            return other;
        }
        let server = build(listing);
        let entry = WeakSubstitute {
            shared: Arc::downgrade(shared),
            own: Arc::downgrade(&server),
        };
        self.equals.lock().insert(hash, entry);
        server
    }

    pub fn forget(&self, session_key: &SessionKey) {
        self.views
            .lock()
            .retain(|(_, session_keys), _| !session_keys.contains(session_key));
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        self.views.lock().retain(|_, slot| match slot.get() {
            Some(view) => now < view.expires,
            None => Arc::strong_count(slot) > 1,
        });
        self.equals
            .lock()
            .retain(|_, substitute| substitute.own.strong_count() > 0);
    }
}
