//! Views with lists that only one caller may see: its own sessions' resources, and the lists of
//! servers that answer only to its credentials. These views are cached briefly, and never saved.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use hashlink::LruCache;
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::listing::{ListError, ListPlan, Listing};
use super::offer::Offer;
use super::{Catalog, Server, Snapshot, View, lister, pins};
use crate::backend::RequestOptions;
use crate::caller::CallerId;
use crate::pool::{LeaseKind, SessionKey};
use crate::wire::{Era, Failure, ListKind};

const MAX_VIEWS: usize = 256;
const TTL: Duration = Duration::from_secs(60);
/// A view that lacks a server's lists is cached only long enough to serve one burst of requests.
const INCOMPLETE_TTL: Duration = Duration::from_secs(1);

/// The caller who asks for a list.
#[derive(Clone, Copy)]
pub struct ListRequester<'a> {
    pub id: &'a CallerId,
    pub era: Era,
    pub headers: &'a HeaderMap,
}

/// The cache of private views.
pub(super) struct Views(Mutex<LruCache<Key, Arc<Slot>>>);

/// The profile, and the sessions that the private lists came from.
type Key = (Arc<str>, Vec<SessionKey>);

/// A cache entry. Concurrent requests share it, so that the view is built only once.
struct Slot {
    /// The snapshot that the view is built from. A newer snapshot makes the entry stale.
    snapshot: Weak<Snapshot>,
    /// The view, and the time at which it expires.
    view: OnceCell<(Arc<View>, Instant)>,
}

impl Default for Views {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_VIEWS)))
    }
}

impl Views {
    /// The cached entry for `key`, or a new and empty one if that entry is missing or stale.
    fn slot(&self, key: Key, snapshot: &Arc<Snapshot>) -> Arc<Slot> {
        let mut views = self.0.lock();
        if let Some(slot) = views.get(&key)
            && slot.is_fresh(snapshot)
        {
            return slot.clone();
        }
        let slot = Arc::new(Slot {
            snapshot: Arc::downgrade(snapshot),
            view: OnceCell::new(),
        });
        views.insert(key, slot.clone());
        slot
    }
}

impl Slot {
    fn is_fresh(&self, snapshot: &Snapshot) -> bool {
        std::ptr::eq(self.snapshot.as_ptr(), snapshot)
            && self
                .view
                .get()
                .is_none_or(|(_, expires)| Instant::now() < *expires)
    }
}

impl Catalog {
    /// The profile's view, with the caller's own lists for each server whose list of `kind` may
    /// differ between callers.
    pub async fn view_for(&self, requester: ListRequester<'_>, kind: ListKind) -> Arc<View> {
        let snapshot = self.snapshot();
        let shared = snapshot.view(&requester.id.profile);
        let own_session_key = |server: &Arc<Server>| server.private_session_key(requester, kind);
        let session_keys: Vec<SessionKey> =
            shared.servers.iter().filter_map(own_session_key).collect();
        if session_keys.is_empty() {
            return shared;
        }
        let key = (requester.id.profile.clone(), session_keys);
        let slot = self.private.slot(key, &snapshot);
        let build = || async {
            let max_name_length = snapshot.settings.max_tool_name_length;
            let timeout = snapshot.settings.discovery_wait;
            let servers = join_all(shared.servers.iter().map(|server| async {
                let Some(session_key) = own_session_key(server) else {
                    return server.clone();
                };
                let listed = tokio::time::timeout(
                    timeout,
                    self.list_privately(server, &session_key, requester, max_name_length),
                )
                .await;
                let failure = match listed {
                    Ok(Ok(private_server)) => return private_server,
                    Ok(Err(failure)) => failure,
                    Err(_) => Failure::unavailable("it did not list in time"),
                };
                server.private_copy(None, Some(failure), Offer::default())
            }));
            let servers = servers.await;
            let is_incomplete = |server: &Arc<Server>| {
                server.private_failure.is_some()
                    || (own_session_key(server).is_some() && server.is_partial())
            };
            let ttl = if servers.iter().any(is_incomplete) {
                INCOMPLETE_TTL
            } else {
                TTL
            };
            let view = View::new(&servers, &shared.profile, max_name_length);
            (view, Instant::now() + ttl)
        };
        let (view, _) = Box::pin(slot.view.get_or_init(build)).await;
        view.clone()
    }

    /// Reads a server's lists over the caller's own session, and returns the server as that caller
    /// sees it.
    async fn list_privately(
        &self,
        server: &Server,
        session_key: &SessionKey,
        requester: ListRequester<'_>,
        max_name_length: usize,
    ) -> Result<Arc<Server>, Failure> {
        let (upstream, _) = server.session_key(requester.id, requester.era, requester.headers)?;
        let lease = self
            .pool
            .lease(upstream, session_key, LeaseKind::KeepOpen)
            .await?;
        let options = RequestOptions {
            forwarded: &session_key.credentials,
            ..RequestOptions::default()
        };
        let extras = server
            .discovery
            .as_ref()
            .map(|discovery| discovery.safe_extras(&server.config));
        let plan = ListPlan {
            extras: extras.unwrap_or_default(),
            before: None,
            are_tools_awaited: server.is_per_caller,
        };
        let read = lister::read(&lease, upstream, options, plan).await;
        let listing = Arc::new(read.map_err(ListError::into_failure)?.listing);
        let mut pins = server.pins.clone();
        if server.config.pin
            && server.is_per_caller
            && let Some(discovery) = &server.discovery
        {
            if pins.is_none() {
                pins = pins::load(&self.services.store.pins, &server.config, Some(&listing)).await;
                self.replace_server(upstream, |server, max_name_length| {
                    server.with_lists(server.listing.clone(), pins.clone(), max_name_length)
                });
            }
            if pins.as_ref().is_some_and(|pins| !pins.covers(&listing)) {
                *discovery.withheld.lock() = Some(listing.clone());
            }
        }
        let offer = Offer::new(&server.config, &listing, pins.as_deref(), max_name_length);
        Ok(server.private_copy(Some(listing), None, offer))
    }

    /// Drops the cached views that hold lists from this session. Called when a session outside the
    /// default scope announces a change.
    pub fn forget_private(&self, session_key: &SessionKey) {
        let views = &mut *self.private.0.lock();
        let stale: Vec<_> = views
            .iter()
            .map(|(key, _)| key)
            .filter(|(_, session_keys)| session_keys.contains(session_key))
            .cloned()
            .collect();
        for key in &stale {
            views.remove(key);
        }
    }
}

impl Server {
    /// The key of the session that supplies a caller's list of this kind. `None` if the caller gets
    /// the shared list.
    pub fn private_session_key(
        &self,
        requester: ListRequester<'_>,
        kind: ListKind,
    ) -> Option<SessionKey> {
        let may_differ =
            self.is_per_caller || (kind == ListKind::Resources && self.has_resources());
        if !may_differ {
            return None;
        }
        let (_, session_key) = self
            .session_key(requester.id, requester.era, requester.headers)
            .ok()?;
        let is_private = if self.is_per_caller {
            !session_key.credentials.is_empty()
        } else {
            !session_key.is_public()
        };
        is_private.then_some(session_key)
    }

    /// A copy of the server for one caller's private view.
    fn private_copy(
        &self,
        listing: Option<Arc<Listing>>,
        private_failure: Option<Failure>,
        offer: Offer,
    ) -> Arc<Self> {
        Arc::new(Self {
            listing,
            private_failure,
            offer: Arc::new(offer),
            ..self.clone()
        })
    }
}
