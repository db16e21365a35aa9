//! The lists of tools, prompts, resources and templates, which are answered from the catalog.

use crate::catalog::RouteError;
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::wire::{ListKind, Object, Reply, RpcError};

pub async fn list(
    request: &RequestContext,
    kind: ListKind,
    params: &Object,
) -> Result<Reply, RequestError> {
    if params
        .str("cursor")
        .is_some_and(|cursor| !cursor.is_empty())
    {
        let message = "The cursor is not valid: every list has just one page.";
        return Err(RpcError::invalid_params(message).into());
    }
    let caller = &request.caller;
    let bindings = request.bind_all().await;
    if caller.waits_for_its_server()
        && let Err(RouteError::Unlisted(server, failure)) = Box::pin(bindings.await_startup()).await
    {
        return Err(RequestError::failed(server.name(), failure));
    }
    let view = bindings
        .view_for_listing(kind, caller.longest_wait(params))
        .await;
    let shown_tools = &request.relay.shown_tools;
    match kind {
        ListKind::Tools if view.profile.search => {
            let listed = view.routes(kind).filter(|route| view.lists_directly(route));
            shown_tools.told(&caller.id, listed.map(|route| &*route.item));
        }
        ListKind::Tools => shown_tools.listed(&caller.id, &view),
        _ => {}
    }
    let list = view.list(kind, caller.era(), caller.tool_filter.as_deref());
    Ok(Reply::Result(Object::default().with(kind.key(), list)))
}
