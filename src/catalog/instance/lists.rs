//! A set of lists as a server gave it, and what is served of it.
//!
//! Most sessions and users of a server have equal lists, so each distinct set is kept once.

use std::hash::BuildHasher;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::Upstream;
use crate::caller::Owner;
use crate::catalog::served::ServedLists;
use crate::catalog::served::listing::Listing;
use crate::catalog::served::pins::Pins;
use crate::catalog::server::Server;
use crate::config::ServerConfig;
use crate::fairness::SharedCache;

pub const MAX_CACHED_BYTES: usize = 32 << 20;

/// Checking a definition takes microseconds, so a longer list would hold up a thread's calls.
const MAX_INLINE_ITEMS: usize = 100;

/// Roughly what a set of lists takes without its items, and what an item takes beside its text.
const LISTS_OVERHEAD: usize = 4096;
const ITEM_OVERHEAD: usize = 512;

pub struct Lists {
    pub listing: Arc<Listing>,
    /// Without and with the tool for signing in.
    checked: [ArcSwapOption<Checked>; 2],
    /// Lets those who need these lists at the same time check them only once.
    checking: tokio::sync::Mutex<()>,
}

struct Checked {
    server: Arc<Server>,
    pins: Arc<Option<Pins>>,
}

impl Lists {
    pub fn new(listing: Arc<Listing>) -> Arc<Self> {
        Arc::new(Self {
            listing,
            checked: Default::default(),
            checking: Default::default(),
        })
    }

    /// The server with these lists, after its filters, renames and pins.
    ///
    /// They are checked again when they are next needed after any of those has changed. So a reload
    /// or an approval reaches every instance and session without visiting them.
    pub async fn serve(
        &self,
        upstream: &Upstream,
        config: &Arc<ServerConfig>,
        offers_sign_in: bool,
    ) -> Arc<Server> {
        let slot = &self.checked[usize::from(offers_sign_in)];
        let already_checked = || {
            let checked = slot.load();
            let Checked { server, pins } = &**checked.as_ref()?;
            let is_current = Arc::ptr_eq(&server.config, config)
                && Arc::ptr_eq(pins, &upstream.controls.pins.load());
            is_current.then(|| server.clone())
        };
        if let Some(server) = already_checked() {
            return server;
        }
        let _checking = Box::pin(self.checking.lock()).await;
        if let Some(server) = already_checked() {
            return server;
        }
        let checked = Arc::new(Box::pin(self.check(upstream, config, offers_sign_in)).await);
        slot.store(Some(checked.clone()));
        checked.server.clone()
    }

    async fn check(
        &self,
        upstream: &Upstream,
        config: &Arc<ServerConfig>,
        offers_sign_in: bool,
    ) -> Checked {
        let (controls, store) = (&upstream.controls, &upstream.context.services.store);
        let listing = &self.listing;
        let pins = controls.pins_for(&store.pins, config, listing).await;
        let make_offer = {
            let (config, listing, pins) = (config.clone(), listing.clone(), pins.clone());
            move || ServedLists::new(&config, &listing, Option::as_ref(&pins))
        };
        let mut served = match listing.items().nth(MAX_INLINE_ITEMS) {
            None => make_offer(),
            Some(_) => spawn_blocking(make_offer).await.unwrap_or_default(),
        };
        if offers_sign_in {
            served = served.with_sign_in(config);
        }
        controls.report(&served.left_out);
        let server = Server::new(config, controls, Some(listing.clone()), served);
        Checked { server, pins }
    }
}

/// Finds equal lists, and keeps those of callers' instances, which only point to them.
pub struct ListCache {
    lists: Mutex<SharedCache<(u64, u64), Arc<Lists>>>,
    hasher: RandomState,
}

impl ListCache {
    pub fn new() -> Self {
        Self {
            lists: Mutex::new(SharedCache::new(MAX_CACHED_BYTES)),
            hasher: RandomState::default(),
        }
    }

    /// Only lists with the same `upstream` are shared.
    pub fn intern(&self, owner: &Owner, upstream: u64, listing: Listing) -> Arc<Lists> {
        let items: Vec<_> = listing.items().collect();
        let hash = self.hasher.hash_one((items, &listing.instructions));
        let key = (upstream, hash);
        let known = self.lists.lock().get(&key).cloned();
        if let Some(known) = known.filter(|known| *known.listing == listing) {
            return known;
        }
        let size = size_in_memory(Some(&listing));
        let lists = Lists::new(Arc::new(listing));
        self.lists.lock().insert(owner, key, lists.clone(), size);
        lists
    }

    /// Drops the lists that no instance points to.
    pub fn sweep(&self) {
        self.lists.lock().retain(|lists| Arc::weak_count(lists) > 0);
    }
}

pub fn size_in_memory(listing: Option<&Listing>) -> usize {
    // An item's text is held as it was listed, and as it is served in each era.
    let items = listing.into_iter().flat_map(Listing::items);
    let sizes = items.map(|item| 3 * item.text().len() + ITEM_OVERHEAD);
    LISTS_OVERHEAD + sizes.sum::<usize>()
}
