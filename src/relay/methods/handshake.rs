//! `initialize`, `server/discover` and `logging/setLevel`, which the proxy answers by itself.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::catalog::View;
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::wire::{self, Era, Failure, Json, Object, Reply, Revision, RpcError, meta};

/// A client reads the servers' instructions only once, so they are worth a wait. It is short, so
/// that the client doesn't take it for a failed start.
const INSTRUCTIONS_WAIT: Duration = Duration::from_secs(2);

pub async fn describe_proxy(
    request: &RequestContext,
    params: &Object,
) -> Result<Reply, RequestError> {
    let view = match request.caller.longest_wait(params) {
        Some(budget) => request.view_within(budget).await,
        None if request.caller.id.only_server.is_some() => only_server_when_listed(request).await?,
        None => request.discovered_view(INSTRUCTIONS_WAIT).await,
    };
    let revision = request.caller.revision;
    let identity = Json::of(&wire::identity());
    let mut result = match revision.era() {
        Era::Modern => {
            let metadata = Object::default().with(meta::SERVER_INFO, identity);
            Object::default()
                .with("supportedVersions", Json::of(&Revision::supported()))
                .with(meta::META, metadata)
        }
        Era::Legacy => Object::default()
            .with("protocolVersion", revision.as_str())
            .with("serverInfo", identity),
    };
    result.set("capabilities", Json::of(&capabilities(revision, &view)));
    if let Some(instructions) = view.instructions() {
        result.set("instructions", instructions.as_str());
    }
    Ok(Reply::Result(result))
}

/// The handshake takes as long, and fails in the same cases, as it would with the server itself.
async fn only_server_when_listed(request: &RequestContext) -> Result<Arc<View>, RequestError> {
    let view = request.shared_view();
    if let Some(server) = view.servers.first().filter(|server| !server.is_listed()) {
        server.wait_for_pending_listing().await;
        let requester = request.caller.session_request();
        request
            .relay
            .catalog
            .list_in_own_workspace(&view.servers, requester)
            .await;
    }
    let view = request.shared_view();
    match view.servers.first() {
        Some(server) if !server.is_listed() && server.config.is_enabled() => {
            let mut failure = server
                .failure()
                .unwrap_or_else(|| Failure::unavailable("it has not listed its tools yet"));
            // The client would have shown the server's stderr, had it started the server itself.
            if request.caller.id.window.is_some() {
                failure.cause += "; see `mcp-sidecar logs`";
            }
            Err(RequestError::failed(server, failure))
        }
        _ => Ok(view),
    }
}

/// A reload may add any kind of server to a merged view, so nearly every capability is declared
/// from the start.
fn capabilities(revision: Revision, view: &View) -> Value {
    let mut capabilities = json!({
        "tools": {"listChanged": true},
        "prompts": {"listChanged": true},
        "resources": {"listChanged": true, "subscribe": true},
        "completions": {},
        "logging": {},
        "extensions": {meta::APPS_EXTENSION: {}},
    });
    if let [server] = &view.servers[..]
        && view.has_own_names
        && server.is_listed()
        && !server.is_per_caller
        && let Some(declared) = capabilities.as_object_mut()
    {
        declared.retain(|name, _| match name.as_str() {
            "prompts" => server.features().prompts,
            "resources" => server.has_resources(),
            _ => true,
        });
    }
    if revision.era() == Era::Modern {
        capabilities["extensions"][meta::TASKS_EXTENSION] = json!({});
    } else if revision == Revision::Nov2025 && has_legacy_tasks(view) {
        capabilities["tasks"] = json!({"cancel": {}, "requests": {"tools": {"call": {}}}});
    }
    capabilities
}

fn has_legacy_tasks(view: &View) -> bool {
    let mut servers = view.servers.iter();
    servers.any(|server| server.features().tasks && server.era() == Some(Era::Legacy))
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
