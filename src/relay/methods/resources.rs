//! `resources/read`, and how a URI finds its server.

use std::sync::Arc;

use rmcp::model::ErrorData;
use serde_json::json;

use crate::catalog::{Binding, Server, View};
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, clipped, text_param};
use crate::relay::forward;
use crate::relay::rewrite::{LinkRewriter, Mount, Sighting};
use crate::wire::{ListKind, Object, Reply, RpcError};

/// Where a URI leads.
pub struct Located {
    server: Arc<Server>,
    pub binding: Binding,
    /// The URI as that server knows it.
    pub own_uri: String,
    view: Arc<View>,
}

pub async fn read(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let uri = text_param(&params, "uri")?;
    let found = locate(request, &uri).await?;
    let mount = Mount::new(request, &found.binding);
    let server_path = mount.and_then(|mount| mount.server_path(&found.own_uri));
    let own_uri = server_path.unwrap_or(found.own_uri);
    let is_renamed = own_uri != uri;
    if is_renamed {
        params.set("uri", own_uri.as_str());
    }

    let mut reply = forward::send_plain(request, &found.binding, params).await?;

    let links = LinkRewriter::new(request, &found.server, &found.view);
    if let Reply::Result(result) = &mut reply
        && (is_renamed || links.has_several_servers())
    {
        result.edit_each("contents", |content| {
            if content.str("uri").is_some_and(|given| given != own_uri) {
                return links.rewrite_uri(content);
            }
            // The resource that was asked for comes back under the URI that it was asked by.
            if is_renamed {
                content.set("uri", uri.as_str());
            }
            is_renamed
        });
    }
    Ok(reply)
}

/// The evidence counts in this order: the caller's lists and templates, a link in an earlier result,
/// and there being only one server with resources.
pub async fn locate(request: &RequestContext, uri: &str) -> Result<Located, RequestError> {
    let bindings = request.bind_all().await;
    bindings.prepare_handshake(None).await;
    let mut view = bindings.view().await;
    for kind in [ListKind::Templates, ListKind::Resources] {
        if view.lacks_resource_lists()
            || (view.locate(uri).is_none() && only_server_with_resources(&view).is_none())
        {
            view = bindings.view_for_listing(kind, None).await;
        }
    }
    let remembered = request.relay.seen_links.find(&request.caller.id, uri);
    let seen = |wanted: Sighting| {
        let (sighting, name) = remembered.as_ref()?;
        let server = view.with_resources().find(|server| server.name() == name)?;
        (*sighting == wanted).then_some((server, uri))
    };
    let (server, own_uri) = seen(Sighting::BeforeLists)
        .map(|found| view.locate_alias(uri).unwrap_or(found))
        .or_else(|| view.locate(uri))
        .or_else(|| seen(Sighting::AfterLists))
        .or_else(|| Some((only_server_with_resources(&view)?, uri)))
        .ok_or_else(|| not_found(uri))?;
    let binding = bindings.take(server.name());
    Ok(Located {
        binding: binding.map_err(|failure| RequestError::failed(server.name(), failure))?,
        server: server.clone(),
        own_uri: own_uri.into(),
        view: view.clone(),
    })
}

fn only_server_with_resources(view: &View) -> Option<&Arc<Server>> {
    let mut servers = view.with_resources();
    let first = servers.next()?;
    servers.next().is_none().then_some(first)
}

fn not_found(uri: &str) -> RpcError {
    let message = format!("Resource not found: {}", clipped(uri));
    ErrorData::resource_not_found(message, Some(json!({"uri": uri}))).into()
}
