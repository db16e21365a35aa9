//! `prompts/get`.

use crate::catalog::{Binding, Route};
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, text_param};
use crate::relay::rewrite::LinkRewriter;
use crate::relay::{forward, route};
use crate::wire::{ListKind, Object, Reply};

pub async fn get(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let (route, binding) = find(request, &text_param(&params, "name")?).await?;
    if let Some(span) = &request.span {
        span.name(&request.method, &route.item.name);
    }
    params.set("name", route.item.own_name.as_str());
    let mut reply = forward::send_plain(request, &binding, params).await?;
    if let Reply::Result(result) = &mut reply
        && route.server.has_resources()
    {
        let view = request.view().await;
        let links = LinkRewriter::new(request, &route.server, &view);
        if links.has_several_servers() {
            result.edit_each("messages", |message| {
                let content = message.object_mut("content");
                content.is_some_and(|block| links.rewrite_block(block))
            });
        }
    }
    Ok(reply)
}

pub async fn find(request: &RequestContext, name: &str) -> Result<(Route, Binding), RequestError> {
    let found = route::find(request, ListKind::Prompts, name).await;
    let (route, binding) = found.map_err(|error| route::explain(error, ListKind::Prompts, name))?;
    let binding = binding.map_err(|failure| RequestError::failed(route.server.name(), failure))?;
    Ok((route, binding))
}
