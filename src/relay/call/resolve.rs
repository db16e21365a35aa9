//! A step of a call: bind it to the server that the tool's name leads to.

use super::authorize::BoundCall;
use super::record::CallRecorder;
use super::tool_call::{CallKind, ToolCall};
use crate::catalog::{Route, RouteError};
use crate::relay::client::Caller;
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, RequestError, clipped};
use crate::relay::route::{self, Found};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Era, ListKind, Object, RpcError};

/// A name that leads nowhere is not an error yet, because a retry gets its stored result even if
/// the tool is no longer listed.
pub type Resolution = Result<Found, RouteError>;

pub async fn resolve(
    request: &RequestContext,
    call: &ToolCall,
    recorder: &mut CallRecorder,
) -> Result<Resolution, RpcError> {
    let mut resolution = route::find(request, ListKind::Tools, &call.name).await;
    // A client keeps such a tool from its model, but can't see into a wrapped call.
    if call.is_wrapped()
        && !request.caller.is_trial
        && matches!(&resolution, Ok((route, _)) if route.item.app.is_for_pages_only)
    {
        resolution = Err(RouteError::Unknown);
    }
    if let Ok((route, _)) = &resolution {
        tracing::debug!(server = route.server.name(), "resolved");
        match route.item.is_unlisted {
            true => recorder.set_unlisted_target(&route.server, &call.name),
            false => recorder.set_target(route.target()),
        }
        if call.kind == CallKind::Direct {
            check_param_headers(&request.caller, route, &call.params)?;
        }
    }
    Ok(resolution)
}

/// It is boxed, since each later step's future would hold a copy of it.
pub fn into_bound_call(
    request: &RequestContext,
    call: ToolCall,
    resolution: Resolution,
    recorder: &mut CallRecorder,
) -> Result<Box<BoundCall>, CallError> {
    let (route, binding) = resolution.map_err(|error| refuse(request, &call, error, recorder))?;
    let binding = binding?;
    let (caller, listed) = (&request.caller, route.item.signature);
    let shown = request.relay.shown_tools.shape_of(&caller.id, listed);
    Ok(Box::new(BoundCall {
        shown: shown.unwrap_or(listed.shape),
        headers: binding.forwarded_headers(&caller.headers),
        route,
        binding,
        params: call.params,
        kind: call.kind,
    }))
}

fn refuse(
    request: &RequestContext,
    call: &ToolCall,
    error: RouteError,
    recorder: &mut CallRecorder,
) -> CallError {
    let metrics = &request.relay.services.metrics;
    match &error {
        RouteError::Unlisted(server, _) => recorder.set_unlisted_target(server, &call.name),
        _ => metrics.rejected(Rejection::UnknownTool),
    }
    if call.is_wrapped() && matches!(error, RouteError::Unknown) {
        let name = clipped(&call.name);
        let message =
            format!("Unknown tool: {name}. Give a name exactly as search_tools returns it.");
        return RpcError::invalid_params(message).into();
    }
    match route::explain(error, ListKind::Tools, &call.name) {
        RequestError::Invalid(error) => error.into(),
        RequestError::Failed { failure, .. } => failure.into(),
    }
}

/// A modern HTTP client's `Mcp-Param-*` headers must say what its arguments say, because a gateway
/// in front may have acted on the headers alone.
fn check_param_headers(caller: &Caller, route: &Route, params: &Object) -> Result<(), RpcError> {
    let is_modern_over_http = caller.era() == Era::Modern && caller.client.is_none();
    if !is_modern_over_http {
        return Ok(());
    }
    for header in route.item.header_params.iter() {
        if !header.matches_arguments(params, &caller.headers) {
            return Err(RpcError::header_mismatch(header.name.as_str()));
        }
    }
    Ok(())
}
