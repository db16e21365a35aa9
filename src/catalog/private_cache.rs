//! The cache of callers' private lists, and of the views that are made from them.
//!
//! Most users of a server have equal lists. So a user's entry only points to a list, and each
//! distinct list and view is kept once. All three parts are bounded in bytes.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::listing::Listing;
use super::{Server, View};
use crate::backend::ValuesDigest;
use crate::caller::Owner;
use crate::fairness::{FairCache, SharedCache};
use crate::pool::SessionKey;
use crate::wire::ListKind;

/// For the lists, and again for the views, which mostly point to the same memory.
const MAX_BYTES: usize = 32 << 20;
const MAX_SLOTS: usize = 20_000;

/// Roughly what a list or a view takes without its items, and what an item takes beside its text.
const ENTRY_OVERHEAD: usize = 4096;
const ITEM_OVERHEAD: usize = 512;

const VIEW_TTL: Duration = Duration::from_secs(60);

/// What one of a user's private lists depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ListKey {
    pub upstream: u64,
    /// Set if the entry is filled in for each caller.
    pub values: Option<ValuesDigest>,
    /// `None` if all sessions with those values have the same list.
    pub session: Option<SessionKey>,
}

/// It is locked while its list is read, so that concurrent requests read it only once.
pub type Slot = Arc<tokio::sync::Mutex<Option<CachedList>>>;

/// A server as one caller sees it.
pub struct CachedList {
    /// The shared server that it stands in for.
    shared: Weak<Server>,
    own: Weak<Server>,
    /// A server with no lists is small, and is kept by this entry alone.
    _if_unlisted: Option<Arc<Server>>,
    expires: Instant,
}

impl CachedList {
    pub fn new(shared: &Arc<Server>, own: &Arc<Server>, ttl: Duration) -> Self {
        Self {
            shared: Arc::downgrade(shared),
            own: Arc::downgrade(own),
            _if_unlisted: (!own.is_listed()).then(|| own.clone()),
            expires: Instant::now() + ttl,
        }
    }

    pub fn if_fresh(&self, shared: &Arc<Server>) -> Option<Arc<Server>> {
        let is_fresh = Instant::now() < self.expires && self.shared.as_ptr() == Arc::as_ptr(shared);
        self.own.upgrade().filter(|_| is_fresh)
    }
}

/// A server as some callers see it, and the shared server that it stands in for.
pub struct Substitute {
    pub shared: Arc<Server>,
    pub own: Arc<Server>,
}

/// The addresses of a shared view and of its substitutes. The entry keeps them from being reused.
type ViewKey = (usize, Vec<usize>);

struct CachedView {
    _shared: Weak<View>,
    view: Arc<View>,
    expires: Instant,
}

pub struct PrivateCache {
    slots: Mutex<FairCache<ListKey, Slot>>,
    /// By a hash of the lists.
    lists: Mutex<SharedCache<u64, Substitute>>,
    views: Mutex<SharedCache<ViewKey, CachedView>>,
    hasher: RandomState,
}

impl PrivateCache {
    pub fn new() -> Self {
        Self {
            slots: Mutex::new(FairCache::new(MAX_SLOTS)),
            lists: Mutex::new(SharedCache::new(MAX_BYTES)),
            views: Mutex::new(SharedCache::new(MAX_BYTES)),
            hasher: RandomState::new(),
        }
    }

    pub fn slot(&self, owner: &Owner, key: ListKey) -> Slot {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(owner, &key) {
            return slot.clone();
        }
        let slot = Slot::default();
        slots.insert(owner, key, slot.clone(), 1);
        slot
    }

    /// Returns the server that has this listing: the shared one, another caller's, or a new one.
    pub fn server_with(
        &self,
        owner: &Owner,
        shared: &Arc<Server>,
        listing: Arc<Listing>,
        offers_sign_in: bool,
        build: impl FnOnce(Arc<Listing>) -> Arc<Server>,
    ) -> Arc<Server> {
        let has_listing = |server: &Arc<Server>| server.listing.as_ref() == Some(&listing);
        if has_listing(shared) && !offers_sign_in {
            return shared.clone();
        }
        let lists = ListKind::ALL.map(|kind| listing.of(kind));
        let hash = self.hasher.hash_one((
            address(shared),
            lists,
            &listing.instructions,
            listing.unread.len(),
            offers_sign_in,
        ));
        if let Some(other) = self.lists.lock().get(&hash)
            && has_listing(&other.own)
        {
            return other.own.clone();
        }
        let own = build(listing);
        let substitute = Substitute {
            shared: shared.clone(),
            own: own.clone(),
        };
        self.lists
            .lock()
            .insert(owner, hash, substitute, size(&own));
        own
    }

    /// `shared` with the caller's own lists in it.
    pub fn view(&self, owner: &Owner, shared: &Arc<View>, substitutes: &[Substitute]) -> Arc<View> {
        let own_servers = substitutes.iter().map(|substitute| &substitute.own);
        let key = (address(shared), own_servers.clone().map(address).collect());
        if let Some(cached) = self.views.lock().get(&key) {
            return cached.view.clone();
        }
        let substitute_for = |server: &Arc<Server>| {
            let found = substitutes
                .iter()
                .find(|substitute| Arc::ptr_eq(&substitute.shared, server));
            found.map_or(server, |substitute| &substitute.own).clone()
        };
        let servers: Vec<_> = shared.servers.iter().map(substitute_for).collect();
        let view = shared.with_servers(&servers);
        let cached = CachedView {
            _shared: Arc::downgrade(shared),
            view: view.clone(),
            expires: Instant::now() + VIEW_TTL,
        };
        self.views.lock().insert(
            owner,
            key,
            cached,
            own_servers.map(|server| size(server)).sum(),
        );
        view
    }

    /// Drops the chosen lists of one user, or with no `owner` of every user.
    pub fn forget(&self, owner: Option<&Owner>, is_chosen: impl Fn(&ListKey) -> bool) {
        let mut slots = self.slots.lock();
        match owner {
            Some(owner) => slots.retain_of(owner, |key, _| !is_chosen(key)),
            None => slots.retain(|key, _| !is_chosen(key)),
        }
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        let is_live =
            |cached: &CachedList| now < cached.expires && cached.shared.strong_count() > 0;
        self.slots.lock().retain(|_, slot| {
            Arc::strong_count(slot) > 1
                || slot
                    .try_lock()
                    .is_ok_and(|cached| cached.as_ref().is_some_and(is_live))
        });
        self.views.lock().retain(|cached| now < cached.expires);
        self.lists
            .lock()
            .retain(|list| Arc::weak_count(&list.own) > 0);
    }
}

fn address<T>(value: &Arc<T>) -> usize {
    Arc::as_ptr(value).addr()
}

fn size(server: &Server) -> usize {
    let lists = server
        .listing
        .iter()
        .flat_map(|listing| ListKind::ALL.map(|kind| listing.of(kind)));
    // An item's text is held as it was listed, as it is served, and in the joined list.
    let items = lists
        .flatten()
        .map(|item| 3 * item.text().len() + ITEM_OVERHEAD);
    ENTRY_OVERHEAD + items.sum::<usize>()
}
