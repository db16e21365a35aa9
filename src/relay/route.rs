//! Finds the server that a tool's or a prompt's listed name leads to.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};

use super::context::RequestContext;
use super::error::{RequestError, clipped};
use crate::catalog::{Route, Server, View};
use crate::wire::{Failure, ListKind, RpcError};

/// Why a name leads nowhere.
pub enum RouteError {
    Unknown,
    /// The name has the prefix of a server that is disabled.
    Disabled(Arc<Server>),
    /// The name could belong to a server that has no list, for this reason.
    Unlisted(Arc<Server>, Failure),
}

impl RouteError {
    pub fn into_request_error(self, kind: ListKind, name: &str) -> RequestError {
        let what = match kind {
            ListKind::Tools => "tool",
            _ => "prompt",
        };
        let name = clipped(name);
        let message = match self {
            Self::Unknown => format!("Unknown {what}: {name}"),
            Self::Disabled(server) => {
                let server = server.name();
                format!("The {what} {name} is disabled, with its server {server:?}.")
            }
            Self::Unlisted(server, failure) => return RequestError::failed(&server, failure),
        };
        RpcError::invalid_params(message).into()
    }
}

/// A name that isn't known yet waits for the listings that could bring it.
pub async fn find(
    request: &RequestContext,
    kind: ListKind,
    name: &str,
) -> Result<Route, RouteError> {
    let view = request.shared_view();
    let mut route = match view.find(kind, name) {
        Some(route) if is_settled(route, &view) => route.clone(),
        _ => Box::pin(find_after_listings(request, kind, name, &view)).await?,
    };
    if request.caller.id.window.is_some() && kind == ListKind::Tools && goes_by_hints(&route, &view)
    {
        route = Box::pin(find_in_own_lists(request, kind, name)).await?;
    }
    if kind == ListKind::Tools && !request.caller.may_see_tool(&route) {
        return Err(RouteError::Unknown);
    }
    Ok(route)
}

/// Finds a tool anew after its call has waited. `None` if the call's checks no longer hold for it.
pub async fn find_successor(request: &RequestContext, earlier: &Route) -> Option<Route> {
    let found = find(request, ListKind::Tools, &earlier.item.name).await;
    found.ok().filter(|route| route.may_stand_in_for(earlier))
}

/// A window's process may have another version of the tool than the shared list has. Where hints
/// decide whether a call may run, they must be those of the process that would run it.
fn goes_by_hints(route: &Route, view: &View) -> bool {
    route.server.config.confirmation.is_some()
        || view.profile.read_only
        || view.profile.read_only_calls
}

/// An unprefixed name may yet go to a server that is still starting.
fn is_settled(route: &Route, view: &View) -> bool {
    route.server.config.prefix.is_some() || !view.servers.iter().any(|server| server.is_awaited())
}

async fn find_after_listings(
    request: &RequestContext,
    kind: ListKind,
    name: &str,
    view: &View,
) -> Result<Route, RouteError> {
    let find_shared = || request.shared_view().find(kind, name).cloned();
    let candidates = possible_owners(view, name);
    let mut listings: FuturesUnordered<_> = candidates
        .iter()
        .filter(|server| !server.config.is_per_caller())
        .map(|server| server.wait_for_pending_listing())
        .collect();
    while find_shared().is_none() && listings.next().await.is_some() {}
    let catalog = &request.relay.catalog;
    let requester = request.caller.session_request();
    if find_shared().is_none() {
        catalog
            .list_in_own_workspace(&possible_owners(&request.shared_view(), name), requester)
            .await;
    }

    if let Some(route) = find_shared() {
        if route.server.config.prefix.is_some() {
            return Ok(route);
        }
        // Of unprefixed servers, the first in the file wins, and not the quickest to start.
        let earlier: Vec<_> = candidates
            .iter()
            .take_while(|server| server.name() != route.server.name())
            .cloned()
            .collect();
        catalog.first_discovery(&earlier, Duration::MAX).await;
        return Ok(find_shared().unwrap_or(route));
    }

    find_in_own_lists(request, kind, name).await
}

/// Only the servers that could have the name are asked, and a call can wait for them to start.
async fn find_in_own_lists(
    request: &RequestContext,
    kind: ListKind,
    name: &str,
) -> Result<Route, RouteError> {
    let catalog = &request.relay.catalog;
    let requester = request.caller.session_request();
    let shared = request.shared_view();
    let candidates = possible_owners(&shared, name);
    let view = catalog
        .private_view(requester, &shared, &candidates, kind, Duration::MAX)
        .await;
    match view.find(kind, name) {
        Some(route) => Ok(route.clone()),
        None => Err(explain_missing(&view, name)),
    }
}

fn possible_owners(view: &View, name: &str) -> Vec<Arc<Server>> {
    let owners = view
        .servers
        .iter()
        .filter(|server| view.has_own_names || server.could_own(name));
    owners.cloned().collect()
}

fn explain_missing(view: &View, name: &str) -> RouteError {
    // The longest prefix that fits is the likeliest. An unprefixed server is blamed only if none fits.
    let likelihood = |server: &Arc<Server>| {
        let prefix_length = server.config.prefix.as_ref().map(String::len);
        let lacks_list = !server.is_listed() && server.config.is_enabled();
        (prefix_length, lacks_list)
    };
    let likeliest = possible_owners(view, name)
        .into_iter()
        .max_by_key(likelihood);
    match likeliest.filter(|server| !server.is_listed()) {
        Some(server) if server.config.is_enabled() => {
            let not_yet = || Failure::unavailable("it has not listed its tools yet");
            let failure = server.failure().unwrap_or_else(not_yet);
            RouteError::Unlisted(server, failure)
        }
        Some(server) if server.config.prefix.is_some() => RouteError::Disabled(server),
        _ => RouteError::Unknown,
    }
}
