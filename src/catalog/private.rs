//! Lists that only one caller may see: its own sessions' resources, and all the lists of a server
//! that is reached with its values or credentials. They are cached, and never saved.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::listing::{ListPlan, Listing};
use super::offer::Offer;
use super::private_cache::{CachedList, ListKey, Substitute};
use super::private_changes::PrivateChange;
use super::{Catalog, Server, SessionRequest, View, lister, pins};
use crate::backend::RequestOptions;
use crate::caller::{Owner, UserData};
use crate::config::Pin;
use crate::pool::{LeaseKind, SessionKey, WindowSession};
use crate::wire::{Failure, ListKind};

/// For a list that belongs to one session.
const SESSION_LIST_TTL: Duration = Duration::from_secs(60);
/// A failed or partial listing is cached only long enough to serve one burst of requests.
const INCOMPLETE_TTL: Duration = Duration::from_secs(1);

impl Catalog {
    /// `shared`, with the caller's own lists for each of `servers` whose list of `kind` may differ
    /// between callers. A server that takes longer than `wait` to list is left out.
    pub async fn private_view(
        self: &Arc<Self>,
        requester: SessionRequest<'_>,
        shared: &Arc<View>,
        servers: &[Arc<Server>],
        kind: ListKind,
        wait: Duration,
    ) -> Arc<View> {
        let substitute = async |server: &Arc<Server>| {
            let listed = tokio::time::timeout(wait, self.own_lists(server, requester, kind)).await;
            let listed =
                listed.unwrap_or_else(|_| Err(Failure::unavailable("it did not list in time")));
            let own = listed.unwrap_or_else(|failure| self.unlisted_copy(server, failure));
            (!Arc::ptr_eq(&own, server)).then(|| Substitute {
                shared: server.clone(),
                own,
            })
        };
        let differing = servers
            .iter()
            .filter(|server| server.may_differ_for(requester, kind));
        let substitutes: Vec<_> = join_all(differing.map(substitute))
            .await
            .into_iter()
            .flatten()
            .collect();
        if substitutes.is_empty() {
            return shared.clone();
        }
        self.private
            .view(&requester.id.owner(), shared, &substitutes)
    }

    /// Returns the server as one caller sees it.
    async fn own_lists(
        self: &Arc<Self>,
        server: &Arc<Server>,
        requester: SessionRequest<'_>,
        kind: ListKind,
    ) -> Result<Arc<Server>, Failure> {
        let (_, session_key) = server.session_key(requester).await?;
        let Some(list_key) = server.list_key(&session_key, kind) else {
            return Ok(server.clone());
        };
        let ttl = match list_key.session {
            Some(_) => SESSION_LIST_TTL,
            None => server.config.catalog_ttl,
        };
        let owner = requester.id.owner();
        let mut slot = self.private.slot(&owner, list_key).lock_owned().await;
        if let Some(own) = slot.as_ref().and_then(|cached| cached.if_fresh(server)) {
            return Ok(own);
        }

        // The listing outlasts a caller who stops waiting, and who is then told that it has come.
        let (sender, listed) = oneshot::channel();
        let catalog = self.clone();
        let server = server.clone();
        tokio::spawn(async move {
            let own = catalog.list_privately(&owner, &server, &session_key).await;
            let own = own.unwrap_or_else(|failure| catalog.unlisted_copy(&server, failure));
            let is_whole = own.is_listed() && !own.is_partial();
            *slot = Some(CachedList::new(
                &server,
                &own,
                if is_whole { ttl } else { INCOMPLETE_TTL },
            ));
            if sender.send(own).is_err() && is_whole {
                catalog
                    .private_changes
                    .send(PrivateChange::Session(session_key, kind));
            }
        });
        listed
            .await
            .or(Err(Failure::unavailable("the proxy is shutting down")))
    }

    /// Reads a server's lists over the caller's own session.
    async fn list_privately(
        self: &Arc<Self>,
        owner: &Owner,
        server: &Arc<Server>,
        session_key: &SessionKey,
    ) -> Result<Arc<Server>, Failure> {
        let discovery = server
            .discovery
            .as_ref()
            .ok_or_else(|| Failure::unavailable("it is not enabled"))?;
        let upstream = &discovery.upstream;
        // Without its tools a caller could do nothing, but a list of resources is only a look.
        let kind = if server.is_per_caller {
            LeaseKind::KeepOpen
        } else {
            LeaseKind::OwnList
        };
        let lease = self.pool.lease(upstream, session_key, kind).await?;
        let options = RequestOptions {
            entry: session_key.entry.as_ref(),
            forwarded: &session_key.credentials,
            ..RequestOptions::default()
        };
        let plan = ListPlan {
            extras: discovery.safe_extras(&server.config),
            before: None,
            are_tools_awaited: server.is_per_caller,
        };
        let read = lister::read(&lease, upstream, options, plan).await;
        let listing = Arc::new(read.map_err(|error| error.into_failure())?.listing);

        let mut pins = server.pins.clone();
        if server.config.pin == Pin::Stored && server.is_per_caller {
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
        let max_name_length = self.settings().max_tool_name_length;
        // A server may list its tools to a user, and yet want more scopes for one of them.
        let tokens = session_key
            .entry
            .as_ref()
            .and_then(|entry| entry.tokens.as_ref());
        let offers_sign_in = tokens.is_some_and(|tokens| tokens.was_refused());
        let (catalog, owner, server) = (self.clone(), owner.clone(), server.clone());
        let find_or_build = move |listing| {
            let build = |listing: Arc<Listing>| {
                let mut offer =
                    Offer::new(&server.config, &listing, pins.as_deref(), max_name_length);
                if offers_sign_in {
                    offer = offer.with_sign_in(&server.config, max_name_length);
                }
                server.private_copy(Some(listing), None, offer)
            };
            catalog
                .private
                .server_with(&owner, &server, listing, offers_sign_in, build)
        };
        let own = listing.offload(find_or_build).await;
        own.map_err(|error| Failure::unavailable(format!("its lists can't be checked: {error}")))
    }

    /// The server as a caller sees it for whom it can't be listed.
    fn unlisted_copy(&self, server: &Server, failure: Failure) -> Arc<Server> {
        let mut offer = Offer::default();
        if failure.wants_sign_in {
            offer = offer.with_sign_in(&server.config, self.settings().max_tool_name_length);
        }
        server.private_copy(None, Some(failure), offer)
    }

    /// Drops the cached lists that a change has outdated, and tells the callers who listen.
    pub fn announce(&self, change: PrivateChange) {
        match &change {
            PrivateChange::Session(session, _) => {
                let owner = Some(session.scope.owner()).filter(Owner::is_named);
                self.private
                    .forget(owner.as_ref(), |list| match &list.session {
                        Some(source) => source == session,
                        None => list.upstream == session.upstream,
                    });
            }
            PrivateChange::Credentials(owner) => self
                .private
                .forget(Some(owner), |list| list.values.is_some()),
        }
        self.private_changes.send(change);
    }
}

impl UserData for Catalog {
    fn forget(&self, owner: &Owner) {
        for server in self.running_servers() {
            if let Some(upstream) = server.upstream() {
                upstream.connector.sandbox_caches.forget(owner);
            }
        }
        self.private.forget(Some(owner), |_| true);
        self.private_changes
            .send(PrivateChange::Credentials(owner.clone()));
    }

    fn sweep(&self) {
        self.private.sweep();
        self.private_changes.sweep();
    }
}

impl Server {
    fn may_differ_for(&self, requester: SessionRequest<'_>, kind: ListKind) -> bool {
        let are_resources = kind == ListKind::Resources && self.has_resources();
        if self.is_per_caller || requester.id.window.is_none() {
            return self.is_per_caller || are_resources;
        }
        // A list is not worth starting a window's server for.
        let session = self.upstream().and_then(|upstream| {
            upstream
                .window_sessions
                .get(&self.session_key_with(upstream, requester, None))
        });
        session.is_some_and(|session| are_resources || session == WindowSession::Changed)
    }

    /// What the list of this kind depends on, for a caller with this session. `None` if that caller
    /// gets the shared list.
    fn list_key(&self, session: &SessionKey, kind: ListKind) -> Option<ListKey> {
        let is_private = if self.is_per_caller {
            session.is_personal()
        } else {
            !session.is_public
        };
        // A user's threads share her tools, so that a new thread starts no process just to list them.
        let is_of_session = session.entry.is_none() || kind == ListKind::Resources;
        is_private.then(|| ListKey {
            upstream: session.upstream,
            values: session.entry.as_ref().map(|entry| entry.list_digest),
            session: is_of_session.then(|| session.clone()),
        })
    }

    /// Whether a change in that session's list of this kind bears on the caller's own list.
    pub fn is_listed_from(
        &self,
        session: &SessionKey,
        requester: SessionRequest<'_>,
        kind: ListKind,
    ) -> bool {
        let Some(upstream) = self
            .upstream()
            .filter(|upstream| upstream.id == session.upstream)
        else {
            return false;
        };
        let own_session = self.session_key_with(upstream, requester, session.entry.clone());
        let own_list = self.list_key(&own_session, kind);
        own_list.is_some()
            && own_list == self.list_key(session, kind)
            && self.may_differ_for(requester, kind)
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
            is_private_copy: true,
            offer: Arc::new(offer),
            ..self.clone()
        })
    }
}
