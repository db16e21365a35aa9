//! Answers "which server, session, lists and credentials does this caller get?" for a request.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::binding::{Binding, Requester};
use super::entry::Entry;
use super::server::Server;
use super::snapshot::{Chosen, Snapshot};
use super::view::{Route, View};
use crate::telemetry::record::Stage;
use crate::wire::{Failure, Json, ListKind};

/// A request's bindings to some of a snapshot's servers.
pub struct Bindings<'a> {
    snapshot: &'a Snapshot,
    requester: Requester<'a>,
    /// Each with its server's position in the snapshot.
    bindings: Vec<(usize, Result<Binding, Failure>)>,
}

/// Why a name leads nowhere.
pub enum RouteError {
    Unknown,
    /// The name has the prefix of a server that is disabled.
    Disabled(Arc<Server>),
    /// The name could belong to a server that has no list, for this reason.
    Unlisted(Arc<Server>, Failure),
}

impl Snapshot {
    /// Finds where a tool's or a prompt's name leads for this caller. A name that isn't known yet
    /// waits for the listings that could bring it.
    ///
    /// A caller may be shown a tool and yet have no binding to its server, as before she signs in.
    pub async fn bind(
        &self,
        requester: Requester<'_>,
        kind: ListKind,
        name: &str,
        on_wait: impl Fn(Option<Stage>),
    ) -> Result<(Route, Result<Binding, Failure>), RouteError> {
        let could_own = |entry: &Entry| self.has_own_names || entry.could_own(name);
        let bindings = self.bind_those(requester, could_own).await;
        let route = match bindings.find(kind, name).await {
            Some(route) if bindings.is_settled(&route) => route,
            _ => {
                on_wait(Some(Stage::List));
                let found = Box::pin(bindings.find_after_listings(kind, name)).await;
                on_wait(None);
                found?
            }
        };
        let binding = bindings.take(route.server.name());
        Ok((route, binding))
    }

    /// Binds a request that needs the lists of all the servers.
    pub async fn bind_all<'a>(&'a self, requester: Requester<'a>) -> Bindings<'a> {
        self.bind_those(requester, |_| true).await
    }

    /// Binds a request whose server is known.
    pub async fn bind_to(
        &self,
        requester: Requester<'_>,
        entry: &Arc<Entry>,
    ) -> Result<Binding, Failure> {
        Binding::new(entry, requester, self.holds.profile.as_ref()).await
    }

    /// The binding by which a caller may reach even what the proxy doesn't know of. She must be served
    /// one server alone and whole, on a session that is her client's own.
    pub async fn bind_direct(&self, requester: Requester<'_>) -> Option<Binding> {
        let entry = self.entries.first().filter(|_| self.has_own_names)?;
        if entry.config.is_restricted() || self.profile.restricts(&entry.prefix) {
            return None;
        }
        let binding = self.bind_to(requester, entry).await.ok()?;
        binding.session.key.scope.client.and(Some(binding))
    }

    async fn bind_those<'a>(
        &'a self,
        requester: Requester<'a>,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Bindings<'a> {
        let mut bindings = Vec::with_capacity(1);
        for (position, entry) in self.entries.iter().enumerate() {
            if is_wanted(entry) {
                bindings.push((position, self.bind_to(requester, entry).await));
            }
        }
        Bindings {
            snapshot: self,
            requester,
            bindings,
        }
    }
}

impl Bindings<'_> {
    /// The lists that are true for the caller, as far as they are known. This starts nothing.
    pub async fn view(&self) -> Arc<View> {
        let mut chosen = Vec::with_capacity(self.bindings.len());
        for (position, binding) in &self.bindings {
            chosen.push(self.choose(*position, binding).await);
        }
        self.snapshot
            .view_with(&chosen, || self.requester.id.owner())
    }

    async fn choose(&self, position: usize, binding: &Result<Binding, Failure>) -> Chosen {
        let entry = &self.snapshot.entries[position];
        let base = entry.instance();
        if let Some(base) = base {
            base.restored().await;
        }
        let (server, is_shared) = match binding.as_ref().map(|it| (it, it.lists())) {
            Ok((binding, Some(lists))) => {
                let shared = base.and_then(|base| base.own_lists());
                let server = binding.instance().serve(&lists, &entry.config).await;
                (server, shared.is_some_and(|it| Arc::ptr_eq(&it, &lists)))
            }
            Ok((binding, None)) => {
                let wants_sign_in = binding.failure().is_some_and(|it| it.wants_sign_in);
                (entry.unlisted(wants_sign_in), false)
            }
            Err(failure) if failure.wants_sign_in => (entry.unlisted(true), false),
            Err(_) => (Box::pin(entry.server()).await, true),
        };
        Chosen {
            position,
            server,
            is_shared,
        }
    }

    /// The binding to the server of this name.
    pub fn take(self, server: &str) -> Result<Binding, Failure> {
        let entries = &self.snapshot.entries;
        let mut bindings = self.bindings.into_iter();
        let found = bindings.find(|(position, _)| entries[*position].name() == server);
        found.ok_or_else(Failure::disabled)?.1
    }

    fn bound(&self) -> impl Iterator<Item = &Binding> {
        self.bindings.iter().flat_map(|(_, binding)| binding)
    }

    /// `limit` is for a client that gives up sooner than the proxy does.
    fn patience(&self, limit: Option<Duration>) -> Duration {
        let wait = self.snapshot.settings.discovery_wait;
        limit.map_or(wait, |limit| limit.min(wait))
    }

    /// Waits for the servers that have only just been started or edited.
    pub async fn prepare_handshake(&self, limit: Option<Duration>) {
        let patience = self.patience(limit);
        join_all(self.bound().map(|it| it.prepare_handshake(patience))).await;
        self.await_unbound(patience).await;
    }

    /// A caller who may not use a server is still shown its lists, unless it is a template.
    async fn await_unbound(&self, patience: Duration) {
        let unbound = self.bindings.iter().filter(|(_, binding)| binding.is_err());
        let bases = unbound.flat_map(|(position, _)| self.snapshot.entries[*position].instance());
        let bases = bases.filter(|base| !base.connection().is_template);
        join_all(bases.map(|base| base.await_lists(None, patience))).await;
    }

    /// The view to answer a list or a search from. Lists that are merely old are refreshed behind it.
    pub async fn view_for_listing(&self, kind: ListKind, limit: Option<Duration>) -> Arc<View> {
        let patience = self.patience(limit);
        join_all(self.bound().map(|it| it.prepare_list(kind, patience))).await;
        self.await_unbound(patience).await;
        self.view().await
    }

    /// Waits for as long as the servers take to start, and returns why one that needs nothing of
    /// the caller's has no lists.
    pub async fn await_startup(&self) -> Result<(), RouteError> {
        self.prepare_handshake(None).await;
        let is_unlisted = |it: &&Binding| it.lists().is_none() && !it.entry.config.is_template();
        let unlisted = self.bound().filter(is_unlisted);
        join_all(unlisted.map(|it| it.await_more(ListKind::Tools))).await;
        match self.explain_missing().await {
            RouteError::Unlisted(server, failure) if !server.config.is_template() => {
                Err(RouteError::Unlisted(server, failure))
            }
            _ => Ok(()),
        }
    }

    /// The answer to the handshake of the one server that the caller is served. It takes as long, and
    /// fails in the same cases, as it would with the server itself. `None` if it can't be had for her.
    pub async fn own_handshake(&self) -> Result<Option<Json>, RouteError> {
        let binding = self.bound().next();
        let startable = binding.filter(|it| !it.entry.config.is_template());
        // Any other caller's session would be one more beside that in which the server is listed.
        if startable.is_none() || self.requester.id.window.is_none() {
            self.await_startup().await?;
        }
        match startable {
            None => Ok(binding.and_then(Binding::known_handshake)),
            Some(binding) => match binding.handshake().await {
                Ok(handshake) => Ok(Some(handshake)),
                Err(failure) => Err(RouteError::Unlisted(binding.server().await, failure)),
            },
        }
    }

    async fn find(&self, kind: ListKind, name: &str) -> Option<Route> {
        self.view().await.find(kind, name).cloned()
    }

    /// Of unprefixed servers the first in the file wins a name, and not the quickest to start.
    fn is_settled(&self, route: &Route) -> bool {
        let server = route.server.name();
        let mut earlier = self.bound().take_while(|it| it.entry.name() != server);
        route.server.config.prefix.is_some()
            || !earlier.any(|it| it.instance().source().is_awaited(self.patience(None)))
    }

    async fn find_after_listings(&self, kind: ListKind, name: &str) -> Result<Route, RouteError> {
        let listings = self.bound().map(|it| Either::Left(it.await_more(kind)));
        // An earlier server is waited for only until a list request would have gone on without it.
        let patience = self.patience(None);
        let deadlines = self.bound().map(|it| it.prepare_handshake(patience));
        let mut waits: FuturesUnordered<_> = listings.chain(deadlines.map(Either::Right)).collect();
        let mut found = None;
        while waits.next().await.is_some() {
            found = self.find(kind, name).await;
            if found.as_ref().is_some_and(|route| self.is_settled(route)) {
                break;
            }
        }
        match found {
            Some(route) => Ok(route),
            None => Err(self.explain_missing().await),
        }
    }

    async fn explain_missing(&self) -> RouteError {
        let view = self.view().await;
        let is_missing = |server: &Server| !server.is_listed() && server.config.is_enabled();
        // The longest prefix that fits is the likeliest, and an unprefixed server the least.
        let likelihood = |(position, _): &&(usize, _)| {
            let server = &view.servers[*position];
            let prefix_length = server.config.prefix.as_ref().map(String::len);
            (prefix_length, is_missing(server))
        };
        let Some((position, binding)) = self.bindings.iter().max_by_key(likelihood) else {
            return RouteError::Unknown;
        };
        let server = view.servers[*position].clone();
        if is_missing(&server) {
            let failure = binding.as_ref().map(Binding::failure);
            let failure = failure.unwrap_or_else(|failure| Some(failure.clone()));
            RouteError::Unlisted(server, failure.unwrap_or_else(Failure::unlisted))
        } else if !server.is_listed() && server.config.prefix.is_some() {
            RouteError::Disabled(server)
        } else {
            RouteError::Unknown
        }
    }
}
