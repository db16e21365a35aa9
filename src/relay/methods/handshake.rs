//! `initialize`, `server/discover` and `logging/setLevel`, which the proxy answers by itself.

use std::time::Duration;

use futures_util::future::OptionFuture;
use rmcp::model::{JsonObject, ServerCapabilities};
use serde_json::json;
use tokio::time::timeout;

use super::introduction::Introduction;
use super::unknown;
use crate::catalog::{Bindings, RouteError, Snapshot, View};
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::wire::{Era, Object, Reply, Revision, RpcError, meta};

/// A client reads the servers' instructions only once, so they are worth a wait. It is short, so
/// that the client doesn't take it for a failed start.
const INSTRUCTIONS_WAIT: Duration = Duration::from_secs(2);

pub async fn answer(request: &RequestContext, params: &Object) -> Result<Reply, RequestError> {
    let bindings = request.bind_all().await;
    let revision = request.caller.revision;
    if request.snapshot.has_own_names {
        if let Some(server) = introduce_server(request, &bindings).await? {
            return Ok(server.reply(revision));
        }
    } else if let Some(limit) = request.caller.longest_wait(params) {
        bindings.prepare_handshake(Some(limit)).await;
    } else {
        let _ = timeout(INSTRUCTIONS_WAIT, bindings.prepare_handshake(None)).await;
    }
    let view = bindings.view().await;
    let capabilities = Object::of(&capabilities(revision, &request.snapshot, &view));
    Ok(Introduction::of_proxy(capabilities, view.instructions()).reply(revision))
}

/// A server that is served alone is itself. `None` if it can't be asked for this caller.
async fn introduce_server(
    request: &RequestContext,
    bindings: &Bindings<'_>,
) -> Result<Option<Introduction>, RequestError> {
    // A client that is turned away goes on in the legacy era, in which such a server has all its
    // features.
    let caller = &request.caller;
    let is_probe = caller.waits_for_its_server() && caller.era() == Era::Modern;
    let prober = caller.hello.as_ref().filter(|_| is_probe);
    let handshake = tokio::select! {
        biased;
        handshake = bindings.own_handshake() => handshake,
        Some(()) = OptionFuture::from(prober.map(|it| it.legacy_revision_wanted())) => {
            return Err(unknown::not_found());
        }
    };
    let handshake = match handshake {
        Ok(Some(handshake)) => handshake,
        Err(RouteError::Unlisted(server, failure)) => {
            return Err(RequestError::failed(server.name(), failure));
        }
        _ => return Ok(None),
    };
    let mut server = Introduction::of_server(&handshake);
    if is_probe && server.era == Era::Legacy {
        return Err(unknown::not_found());
    }
    let is_direct = caller.bind_direct(&request.snapshot).await.is_some();
    server.fit(&*bindings.view().await, caller.era(), is_direct);
    Ok(Some(server))
}

/// A reload may add any kind of server to a merged view, so nearly every capability is declared
/// from the start.
fn capabilities(revision: Revision, snapshot: &Snapshot, view: &View) -> ServerCapabilities {
    let mut capabilities = ServerCapabilities::builder()
        .enable_completions()
        .enable_prompts()
        .enable_resources()
        .enable_tools()
        .enable_tool_list_changed()
        .enable_prompts_list_changed()
        .enable_resources_list_changed()
        .enable_resources_subscribe()
        .build();
    capabilities.logging = Some(JsonObject::new());
    let extensions = capabilities.extensions.get_or_insert_default();
    extensions.insert(meta::APPS_EXTENSION.into(), JsonObject::new());
    if revision.era() == Era::Modern {
        extensions.insert(meta::TASKS_EXTENSION.into(), JsonObject::new());
    } else if revision == Revision::Nov2025 && has_legacy_tasks(snapshot, view) {
        // rmcp has no type for that revision's tasks.
        let tasks = json!({"cancel": {}, "requests": {"tools": {"call": {}}}});
        capabilities.extra.insert("tasks".into(), tasks);
    }
    capabilities
}

fn has_legacy_tasks(snapshot: &Snapshot, view: &View) -> bool {
    let mut servers = view.servers.iter().zip(&snapshot.entries);
    servers.any(|(server, entry)| server.features().tasks && entry.era() == Some(Era::Legacy))
}

pub fn set_log_level(request: &RequestContext, params: &Object) -> Result<Reply, RequestError> {
    let level = params
        .decode("level")
        .ok_or_else(|| RpcError::invalid_params("The log level is not known."))?;
    if let Some(client) = &request.caller.client {
        client.set_log_level(level);
    }
    Ok(Reply::empty())
}
