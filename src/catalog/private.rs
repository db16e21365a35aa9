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

use super::listing::{Listing, Plan, Unlisted};
use super::offer::Offer;
use super::{Catalog, Server, Snapshot, View, discovery, pins};
use crate::link::{Behalf, CallerId};
use crate::pool::{Seat, Use};
use crate::wire::{Era, Failure, ListKind};

const MAX_VIEWS: usize = 256;
const TTL: Duration = Duration::from_secs(60);
/// A view that lacks a server serves the requests that come in one go, and no more.
const INCOMPLETE_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub id: &'a CallerId,
    pub era: Era,
    pub headers: &'a HeaderMap,
}

pub(super) struct Views(Mutex<LruCache<Key, Arc<Slot>>>);

/// The profile, and the sessions that the private lists came from.
type Key = (Arc<str>, Vec<Seat>);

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
    pub async fn view_for(&self, asker: Asker<'_>, kind: ListKind) -> Arc<View> {
        let snapshot = self.snapshot();
        let shared = snapshot.view(&asker.id.profile);
        let own_seat = |server: &Arc<Server>| server.private_seat(asker, kind);
        let seats: Vec<Seat> = shared.servers.iter().filter_map(own_seat).collect();
        if seats.is_empty() {
            return shared;
        }
        let slot = {
            let (views, key) = (
                &mut *self.private.0.lock(),
                (asker.id.profile.clone(), seats),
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
            let (limit, patience) = (
                snapshot.settings.max_tool_name_length,
                snapshot.settings.discovery_wait,
            );
            let servers = join_all(shared.servers.iter().map(|server| async {
                let Some(seat) = own_seat(server) else {
                    return server.clone();
                };
                let listed = tokio::time::timeout(
                    patience,
                    self.list_privately(server, &seat, asker, limit),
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
                it.private_failure.is_some() || (own_seat(it).is_some() && it.is_partial())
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
        seat: &Seat,
        asker: Asker<'_>,
        limit: usize,
    ) -> Result<Arc<Server>, Failure> {
        let (upstream, _) = server.seat(asker.id, asker.era, asker.headers)?;
        let lease = self.pool.lease(upstream, seat, Use::Standing).await?;
        let behalf = Behalf {
            forwarded: &seat.credentials,
            ..Behalf::default()
        };
        let extras = server
            .source
            .as_ref()
            .map(|it| it.freshness.lock().setbacks.safe_to_try(&server.config));
        let plan = Plan {
            extras: extras.unwrap_or_default(),
            before: None,
            are_tools_awaited: server.is_per_caller,
        };
        let read = discovery::read(&lease, upstream, behalf, plan).await;
        let (listing, mut pins) = (
            Arc::new(read.map_err(Unlisted::into_failure)?.listing),
            server.pins.clone(),
        );
        if let Some(source) = server
            .source
            .as_ref()
            .filter(|_| server.config.pin && server.is_per_caller)
        {
            if pins.is_none() {
                pins = pins::load(self.store(), &server.config, Some(&listing)).await;
                self.amend(source, |server, limit| {
                    server.with(server.listing.clone(), pins.clone(), limit)
                });
            }
            if pins.as_ref().is_some_and(|pins| !pins.cover(&listing)) {
                *source.withheld.lock() = Some(listing.clone());
            }
        }
        let offer = Offer::new(&server.config, &listing, pins.as_deref(), limit);
        Ok(server.privately(Some(listing), None, offer))
    }

    /// A session that isn't the default scope's has announced a change.
    pub fn forget_private(&self, seat: &Seat) {
        let views = &mut *self.private.0.lock();
        let stale: Vec<_> = views
            .iter()
            .map(|(key, _)| key)
            .filter(|(_, seats)| seats.contains(seat))
            .cloned()
            .collect();
        stale.iter().for_each(|key| drop(views.remove(key)));
    }
}

impl Server {
    /// The session from which a caller's list of this kind comes, if that isn't the shared list.
    pub fn private_seat(&self, asker: Asker<'_>, kind: ListKind) -> Option<Seat> {
        let may_differ =
            self.is_per_caller || (kind == ListKind::Resources && self.has_resources());
        let (_, seat) =
            may_differ.then(|| self.seat(asker.id, asker.era, asker.headers).ok())??;
        let is_private = if self.is_per_caller {
            !seat.credentials.is_empty()
        } else {
            !seat.is_public()
        };
        is_private.then_some(seat)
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
