//! Views with lists that only one caller may see: its own sessions' resources, and the lists of servers that
//! answer only to its credentials. They are kept briefly, and never saved.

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
use super::{Catalog, Server, Snapshot, View, discovery, pins};
use crate::backend::{CallerId, RequestOptions};
use crate::pool::{LeaseKind, SessionKey};
use crate::wire::{Era, Failure, ListKind};

const MAX_VIEWS: usize = 256;
const TTL: Duration = Duration::from_secs(60);
/// A view that lacks a server serves the requests that come in one go, and no more.
const INCOMPLETE_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct ListRequester<'a> {
    pub id: &'a CallerId,
    pub era: Era,
    pub headers: &'a HeaderMap,
}

pub(super) struct Views(Mutex<LruCache<Key, Arc<Slot>>>);

/// The profile, and the sessions that the private lists came from.
type Key = (Arc<str>, Vec<SessionKey>);

struct Slot {
    snapshot: Weak<Snapshot>,
    view: OnceCell<(Arc<View>, Instant)>,
}

impl Default for Views {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_VIEWS)))
    }
}

impl Catalog {
    /// The profile's view with the caller's own lists in it, where they bear on `kind`.
    pub async fn view_for(&self, requester: ListRequester<'_>, kind: ListKind) -> Arc<View> {
        let snapshot = self.snapshot();
        let shared = snapshot.view(&requester.id.profile);
        let own_session_key = |server: &Arc<Server>| server.private_session_key(requester, kind);
        let session_keys: Vec<SessionKey> =
            shared.servers.iter().filter_map(own_session_key).collect();
        if session_keys.is_empty() {
            return shared;
        }
        let slot = {
            let (views, key) = (
                &mut *self.private.0.lock(),
                (requester.id.profile.clone(), session_keys),
            );
            let is_fresh = |slot: &&Arc<Slot>| {
                std::ptr::eq(slot.snapshot.as_ptr(), &*snapshot)
                    && slot
                        .view
                        .get()
                        .is_none_or(|(_, until)| Instant::now() < *until)
            };
            views
                .get(&key)
                .filter(is_fresh)
                .cloned()
                .unwrap_or_else(|| {
                    let slot = Arc::new(Slot {
                        snapshot: Arc::downgrade(&snapshot),
                        view: OnceCell::new(),
                    });
                    views.insert(key, slot.clone());
                    slot
                })
        };
        let build = || async {
            let (limit, timeout) = (
                snapshot.settings.max_tool_name_length,
                snapshot.settings.discovery_wait,
            );
            let servers = join_all(shared.servers.iter().map(|server| async {
                let Some(session_key) = own_session_key(server) else {
                    return server.clone();
                };
                let listed = tokio::time::timeout(
                    timeout,
                    self.list_privately(server, &session_key, requester, limit),
                )
                .await;
                let listed =
                    listed.unwrap_or_else(|_| Err(Failure::unavailable("it did not list in time")));
                listed.unwrap_or_else(|failure| {
                    server.privately(None, Some(failure), Offer::default())
                })
            }));
            let servers = servers.await;
            let is_incomplete = |it: &Arc<Server>| {
                it.private_failure.is_some() || (own_session_key(it).is_some() && it.is_partial())
            };
            let ttl = if servers.iter().any(is_incomplete) {
                INCOMPLETE_TTL
            } else {
                TTL
            };
            (
                View::new(&servers, &shared.profile, limit),
                Instant::now() + ttl,
            )
        };
        Box::pin(slot.view.get_or_init(build)).await.0.clone()
    }

    async fn list_privately(
        &self,
        server: &Server,
        session_key: &SessionKey,
        requester: ListRequester<'_>,
        limit: usize,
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
        let extras = server.discovery.as_ref().map(|it| {
            it.freshness
                .lock()
                .list_backoffs
                .safe_to_try(&server.config)
        });
        let plan = ListPlan {
            extras: extras.unwrap_or_default(),
            before: None,
            are_tools_awaited: server.is_per_caller,
        };
        let read = discovery::read(&lease, upstream, options, plan).await;
        let (listing, mut pins) = (
            Arc::new(read.map_err(ListError::into_failure)?.listing),
            server.pins.clone(),
        );
        if let Some(discovery) = server
            .discovery
            .as_ref()
            .filter(|_| server.config.pin && server.is_per_caller)
        {
            if pins.is_none() {
                pins = pins::load(self.store(), &server.config, Some(&listing)).await;
                self.replace_server(discovery, |server, limit| {
                    server.with(server.listing.clone(), pins.clone(), limit)
                });
            }
            if pins.as_ref().is_some_and(|pins| !pins.cover(&listing)) {
                *discovery.withheld.lock() = Some(listing.clone());
            }
        }
        let offer = Offer::new(&server.config, &listing, pins.as_deref(), limit);
        Ok(server.privately(Some(listing), None, offer))
    }

    /// A session that isn't the default scope's has announced a change.
    pub fn forget_private(&self, session_key: &SessionKey) {
        let views = &mut *self.private.0.lock();
        let stale: Vec<_> = views
            .iter()
            .map(|(key, _)| key)
            .filter(|(_, session_keys)| session_keys.contains(session_key))
            .cloned()
            .collect();
        stale.iter().for_each(|key| drop(views.remove(key)));
    }
}

impl Server {
    /// The session from which a caller's list of this kind comes, if that isn't the shared list.
    pub fn private_session_key(
        &self,
        requester: ListRequester<'_>,
        kind: ListKind,
    ) -> Option<SessionKey> {
        let may_differ =
            self.is_per_caller || (kind == ListKind::Resources && self.has_resources());
        let (_, session_key) = may_differ.then(|| {
            self.session_key(requester.id, requester.era, requester.headers)
                .ok()
        })??;
        let is_private = if self.is_per_caller {
            !session_key.credentials.is_empty()
        } else {
            !session_key.is_public()
        };
        is_private.then_some(session_key)
    }

    fn privately(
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
