//! Views with lists that only one caller may see: its own sessions' resources, and the lists of
//! servers that answer only to its credentials. These views are cached briefly, and never saved.

use std::sync::Arc;

use futures_util::future::join_all;

use super::listing::{ListError, ListPlan, Listing};
use super::offer::Offer;
use super::private_cache::{PrivateView, Substitute};
use super::{Catalog, Requester, Server, View, lister, pins};
use crate::backend::RequestOptions;

use crate::pool::{LeaseKind, SessionKey};
use crate::wire::{Failure, ListKind};

impl Catalog {
    /// The profile's view, with the caller's own lists for each server whose list of `kind` may
    /// differ between callers.
    pub async fn view_for(&self, requester: Requester<'_>, kind: ListKind) -> Arc<View> {
        let snapshot = self.snapshot();
        let shared = snapshot.view(&requester.id.profile);
        let own_session_key = |server: &Arc<Server>| server.private_session_key(requester, kind);
        let session_keys: Vec<SessionKey> =
            shared.servers.iter().filter_map(own_session_key).collect();
        if session_keys.is_empty() {
            return shared;
        }
        let key = (requester.id.profile.clone(), session_keys);
        let owner = requester.id.owner();
        let slot = self.private.slot(&owner, &key, &shared);
        let substitute = async |server: &Arc<Server>| {
            let session_key = own_session_key(server)?;
            let listing = self.list_privately(
                server,
                &session_key,
                requester,
                snapshot.settings.max_tool_name_length,
            );
            let listed = tokio::time::timeout(snapshot.settings.discovery_wait, listing).await;
            let listed =
                listed.unwrap_or_else(|_| Err(Failure::unavailable("it did not list in time")));
            Some(Substitute {
                shared: server.clone(),
                own: listed.unwrap_or_else(|failure| {
                    server.private_copy(None, Some(failure), Offer::default())
                }),
            })
        };
        let build = || async {
            let substitutes = join_all(shared.servers.iter().map(substitute)).await;
            let view = PrivateView::new(&shared, substitutes.into_iter().flatten().collect());
            self.private.weigh(&owner, &key, &slot, &view);
            view
        };
        let view = Box::pin(slot.get_or_init(build)).await;
        view.over(&shared)
    }

    /// Reads a server's lists over the caller's own session, and returns the server as that caller
    /// sees it.
    async fn list_privately(
        &self,
        server: &Arc<Server>,
        session_key: &SessionKey,
        requester: Requester<'_>,
        max_name_length: usize,
    ) -> Result<Arc<Server>, Failure> {
        let (upstream, _) = server.session_key(requester)?;
        // Without its tools a caller could do nothing, but a list of resources is only a look.
        let kind = if server.is_per_caller {
            LeaseKind::KeepOpen
        } else {
            LeaseKind::OwnList
        };
        let lease = self.pool.lease(upstream, session_key, kind).await?;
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
        Ok(self.private.server_with(server, listing, |listing| {
            let offer = Offer::new(&server.config, &listing, pins.as_deref(), max_name_length);
            server.private_copy(Some(listing), None, offer)
        }))
    }

    /// Drops the cached views that hold lists from this session. Called when a session outside the
    /// default scope announces a change.
    pub fn forget_private(&self, session_key: &SessionKey) {
        self.private.forget(session_key);
    }

    pub fn sweep_private_views(&self) {
        self.private.sweep();
    }
}

impl Server {
    /// The key of the session that supplies a caller's list of this kind. `None` if the caller gets
    /// the shared list.
    pub fn private_session_key(
        &self,
        requester: Requester<'_>,
        kind: ListKind,
    ) -> Option<SessionKey> {
        let may_differ =
            self.is_per_caller || (kind == ListKind::Resources && self.has_resources());
        if !may_differ {
            return None;
        }
        let (_, session_key) = self.session_key(requester).ok()?;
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
