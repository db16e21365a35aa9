//! Keeps the views in which some of the lists are a caller's own.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::View;
use super::section::SharedSections;
use crate::caller::Owner;
use crate::catalog::Server;
use crate::catalog::instance::{MAX_CACHED_BYTES, size_in_memory};
use crate::fairness::SharedCache;

const VIEW_TTL: Duration = Duration::from_secs(60);
/// A new view may be carried over from one of so many that its owner has used last.
const MAX_CANDIDATES: usize = 8;

/// What all snapshots share.
pub struct ViewCache {
    own: Mutex<SharedCache<ViewKey, OwnView>>,
    pub sections: SharedSections,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ViewKey {
    snapshot: u64,
    servers: Vec<u64>,
}

struct OwnView {
    view: Arc<View>,
    snapshot: u64,
    expires: Instant,
}

impl ViewCache {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            own: Mutex::new(SharedCache::new(MAX_CACHED_BYTES)),
            sections: SharedSections::default(),
        })
    }

    /// A snapshot's `shared` view, with a caller's `own` servers at their positions.
    pub fn own_view<'a>(
        &self,
        snapshot: u64,
        shared: &Arc<View>,
        own: impl Iterator<Item = (usize, &'a Arc<Server>)> + Clone,
        owner: impl FnOnce() -> Owner,
    ) -> Arc<View> {
        let servers = shared.servers.iter().map(|server| server.id).collect();
        let mut key = ViewKey { snapshot, servers };
        for (position, server) in own.clone() {
            key.servers[position] = server.id;
        }
        if let Some(cached) = self.own.lock().get(&key) {
            return cached.view.clone();
        }

        let owner = owner();
        let servers = shared.servers_with(own.clone());
        let nearest = self.nearest(&key, shared, &owner);
        // It is charged only for its own lists, but a joined one would hold the shared servers' too.
        let view = nearest.with_servers(&servers, &self.sections);
        let view = Arc::new(view.keeping_no_lists());
        let size = own.map(|(_, server)| size_in_memory(server.listing.as_deref()));
        let cached = OwnView {
            view: view.clone(),
            snapshot,
            expires: Instant::now() + VIEW_TTL,
        };
        self.own.lock().insert(&owner, key, cached, size.sum());
        view
    }

    /// The view that has most of the key's servers, and so leaves the fewest sections to be built.
    fn nearest(&self, key: &ViewKey, shared: &Arc<View>, owner: &Owner) -> Arc<View> {
        let own = self.own.lock();
        let recent = own.values_of(owner).rev().take(MAX_CANDIDATES);
        let candidates = recent.filter(|it| it.snapshot == key.snapshot);
        let in_common = |view: &&Arc<View>| {
            let pairs = view.servers.iter().zip(&key.servers);
            pairs.filter(|(server, id)| server.id == **id).count()
        };
        let views = candidates.map(|it| &it.view).chain([shared]);
        views.max_by_key(in_common).unwrap_or(shared).clone()
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        self.own.lock().retain(|cached| now < cached.expires);
        self.sections.sweep();
    }
}
