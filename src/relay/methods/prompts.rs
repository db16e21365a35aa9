//! `prompts/get`.

use crate::catalog::Route;
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, text_param};
use crate::relay::rewrite::LinkRewriter;
use crate::relay::{forward, route};
use crate::wire::{ListKind, Object, Reply};

pub async fn get(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let route = find(request, &text_param(&params, "name")?).await?;
    if let Some(span) = &request.span {
        span.name(&request.method, &route.item.name);
    }
    params.set("name", route.item.own_name.as_str());
    let mut reply = forward::send_plain(request, &route.server, params).await?;
    if let Reply::Result(result) = &mut reply
        && let Some(links) = LinkRewriter::if_needed(request, &route.server)
    {
        result.edit_each("messages", |message| {
            let content = message.object_mut("content");
            content.is_some_and(|block| links.rewrite_block(block))
        });
    }
    Ok(reply)
}

pub async fn find(request: &RequestContext, name: &str) -> Result<Route, RequestError> {
    let route = route::find(request, ListKind::Prompts, name).await;
    route.map_err(|error| error.into_request_error(ListKind::Prompts, name))
}
