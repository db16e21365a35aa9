//! The lists of tools, prompts, resources and templates, which are answered from the catalog.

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
    let view = request
        .view_for_listing(kind, caller.longest_wait(params))
        .await;
    if kind == ListKind::Resources {
        let seen_links = &request.relay.seen_links;
        seen_links.remember_list(&caller.id, &view, &request.shared_view());
    }
    let list = view.list(kind, caller.era(), caller.tool_filter.as_deref());
    Ok(Reply::Result(Object::default().with(kind.key(), list)))
}
