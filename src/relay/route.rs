//! Binds a request to the server that a tool's or a prompt's listed name leads to.

use std::sync::Arc;

use super::context::RequestContext;
use super::error::{RequestError, clipped};
use crate::catalog::{Binding, Item, Route, RouteError, Snapshot};
use crate::config::Hook;
use crate::wire::{Failure, ListKind, RpcError};

/// An item that the caller is shown, and how she reaches its server, if she can.
pub type Found = (Route, Result<Binding, Failure>);

pub async fn find(
    request: &RequestContext,
    kind: ListKind,
    name: &str,
) -> Result<Found, RouteError> {
    let found = find_in(&request.snapshot, request, kind, name).await;
    if let Err(RouteError::Unlisted(..)) = found {
        // The request may have waited for a server that has been given a new entry meanwhile.
        let latest = request.relay.catalog.snapshot_for(&request.caller.id);
        if !Arc::ptr_eq(&latest, &request.snapshot) {
            return Box::pin(find_in(&latest, request, kind, name)).await;
        }
    }
    found
}

/// Binds a call anew after it has waited for a person or a pause, and under the latest config.
/// `None` if the call's checks no longer hold for the tool.
pub async fn find_successor(request: &RequestContext, earlier: &Route) -> Option<(Route, Binding)> {
    let latest = request.relay.catalog.snapshot_for(&request.caller.id);
    let found = find_in(&latest, request, ListKind::Tools, &earlier.item.name).await;
    let (route, binding) = found.ok()?;
    let has_same_hooks = hooks_on(&route, &latest).eq(hooks_on(earlier, &request.snapshot));
    let binding = binding.ok()?;
    (route.may_stand_in_for(earlier) && has_same_hooks).then_some((route, binding))
}

fn hooks_on<'a>(route: &Route, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a Hook> {
    let hooks = snapshot.settings.hooks.iter();
    hooks.filter(|hook| hook.tools.as_ref().is_none_or(|tools| route.matches(tools)))
}

async fn find_in(
    snapshot: &Snapshot,
    request: &RequestContext,
    kind: ListKind,
    name: &str,
) -> Result<Found, RouteError> {
    let (requester, on_wait) = (request.caller.requester(), |it| request.enter_stage(it));
    let (route, binding) = match snapshot.bind(requester, kind, name, on_wait).await {
        Err(RouteError::Unknown) => return Box::pin(unlisted(snapshot, request, name)).await,
        bound => bound?,
    };
    if kind == ListKind::Tools && !request.caller.may_see_tool(&route) {
        return Err(RouteError::Unknown);
    }
    Ok((route, binding))
}

/// A server may take names that it doesn't list, as an App's page calls them.
async fn unlisted(
    snapshot: &Snapshot,
    request: &RequestContext,
    name: &str,
) -> Result<Found, RouteError> {
    let binding = request.caller.bind_direct(snapshot).await;
    let binding = binding.ok_or(RouteError::Unknown)?;
    let server = binding.server().await;
    let item = Arc::new(Item::unlisted(&server.config, name));
    Ok((Route { server, item }, Ok(binding)))
}

pub fn explain(error: RouteError, kind: ListKind, name: &str) -> RequestError {
    let what = match kind {
        ListKind::Tools => "tool",
        _ => "prompt",
    };
    let name = clipped(name);
    let message = match error {
        RouteError::Unknown => format!("Unknown {what}: {name}"),
        RouteError::Disabled(server) => {
            let server = server.name();
            format!("The {what} {name} is disabled, with its server {server:?}.")
        }
        RouteError::Unlisted(server, failure) => {
            return RequestError::failed(server.name(), failure);
        }
    };
    RpcError::invalid_params(message).into()
}
