//! `resources/read`, and how a URI finds its server.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::ErrorData;
use serde_json::json;

use crate::catalog::{Server, View};
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, clipped, text_param};
use crate::relay::forward;
use crate::relay::rewrite::{LinkRewriter, Mount, Sighting};
use crate::wire::{ListKind, Object, Reply, RpcError};

pub async fn read(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let uri = text_param(&params, "uri")?;
    let (server, mut own_uri) = locate(request, &uri).await?;
    if let Some(mount) = Mount::new(request, &server)
        && let Some(path) = mount.server_path(&own_uri)
    {
        own_uri = path;
    }
    let is_renamed = own_uri != uri;
    if is_renamed {
        params.set("uri", own_uri.as_str());
    }

    let mut reply = forward::send_plain(request, &server, params).await?;

    let links = LinkRewriter::new(request, &server);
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

/// Returns the server that a URI belongs to, and the URI as that server knows it.
///
/// The evidence counts in this order: the caller's private list, the shared lists and templates, a
/// link in an earlier result, and there being only one server with resources.
pub async fn locate(
    request: &RequestContext,
    uri: &str,
) -> Result<(Arc<Server>, String), RpcError> {
    let mut view = request.discovered_view(Duration::MAX).await;
    if view.has_placeholders() || view.locate(uri).is_none() {
        view = request.private_view(ListKind::Templates).await;
    }
    let remembered = request.relay.seen_links.find(&request.caller.id, uri);
    let seen = |wanted: Sighting| {
        let (sighting, name) = remembered.as_ref()?;
        let server = view.with_resources().find(|server| server.name() == name)?;
        (*sighting == wanted).then_some((server, uri))
    };
    let (server, own_uri) = seen(Sighting::InOwnList)
        .map(|found| view.locate_alias(uri).unwrap_or(found))
        .or_else(|| view.locate(uri))
        .or_else(|| seen(Sighting::InResult))
        .or_else(|| Some((only_server_with_resources(&view)?, uri)))
        .ok_or_else(|| not_found(uri))?;
    Ok((server.clone(), own_uri.into()))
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
