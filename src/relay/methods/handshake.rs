//! `initialize`, `server/discover` and `logging/setLevel`, which the proxy answers by itself.

use std::time::Duration;

use serde_json::{Value, json};

use crate::catalog::View;
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::wire::{self, Era, Json, Object, Reply, Revision, RpcError, meta};

/// A client reads the servers' instructions only once, so they are worth a wait. It is short, so
/// that the client doesn't take it for a failed start.
const INSTRUCTIONS_WAIT: Duration = Duration::from_secs(2);

pub async fn describe_proxy(request: &RequestContext, params: &Object) -> Reply {
    let view = match request.caller.longest_wait(params) {
        Some(budget) => request.view_within(budget).await,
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
    Reply::Result(result)
}

/// A reload may add any kind of server, so nearly every capability is declared from the start.
fn capabilities(revision: Revision, view: &View) -> Value {
    let mut capabilities = json!({
        "tools": {"listChanged": true},
        "prompts": {"listChanged": true},
        "resources": {"listChanged": true, "subscribe": true},
        "completions": {},
        "logging": {},
        "extensions": {meta::APPS_EXTENSION: {}},
    });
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
