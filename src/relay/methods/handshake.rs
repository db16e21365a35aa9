//! `initialize`, `server/discover` and `logging/setLevel`, which the proxy answers by itself.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;

use crate::catalog::{RouteError, Snapshot, View};
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::wire::{self, Era, Json, Object, Reply, Revision, RpcError, meta};

/// A client reads the servers' instructions only once, so they are worth a wait. It is short, so
/// that the client doesn't take it for a failed start.
const INSTRUCTIONS_WAIT: Duration = Duration::from_secs(2);

pub async fn describe_proxy(
    request: &RequestContext,
    params: &Object,
) -> Result<Reply, RequestError> {
    let bindings = request.bind_all().await;
    match request.caller.longest_wait(params) {
        Some(limit) => bindings.prepare_handshake(Some(limit)).await,
        // The handshake takes as long, and fails in the same cases, as it would with the server itself.
        None if request.snapshot.has_own_names => {
            if let Err(RouteError::Unlisted(server, mut failure)) = bindings.await_startup().await {
                // The client would have shown the server's stderr, had it started the server itself.
                if request.caller.id.window.is_some() {
                    failure.cause += "; see `mcp-sidecar logs`";
                }
                return Err(RequestError::failed(server.name(), failure));
            }
        }
        None => drop(timeout(INSTRUCTIONS_WAIT, bindings.prepare_handshake(None)).await),
    }
    let view = bindings.view().await;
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
    result.set(
        "capabilities",
        Json::of(&capabilities(revision, &request.snapshot, &view)),
    );
    if let Some(instructions) = view.instructions() {
        result.set("instructions", instructions.as_str());
    }
    Ok(Reply::Result(result))
}

/// A reload may add any kind of server to a merged view, so nearly every capability is declared
/// from the start.
fn capabilities(revision: Revision, snapshot: &Snapshot, view: &View) -> Value {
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
    } else if revision == Revision::Nov2025 && has_legacy_tasks(snapshot, view) {
        capabilities["tasks"] = json!({"cancel": {}, "requests": {"tools": {"call": {}}}});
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
