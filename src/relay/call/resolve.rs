//! A step of a call: find the server that the tool's name leads to.

use super::record::CallRecorder;
use super::tool_call::{CallKind, ToolCall};
use crate::catalog::Route;
use crate::relay::client::Caller;
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, RequestError, clipped};
use crate::relay::route::{self, RouteError};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Era, ListKind, Object, RpcError};

/// A name that leads nowhere is not an error yet, because a retry gets its stored result even if
/// the tool is no longer listed.
pub enum Resolution {
    Found(Route),
    NotFound(RouteError),
}

pub async fn resolve(
    request: &RequestContext,
    call: &ToolCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Resolution, RpcError> {
    let route = match route::find(request, ListKind::Tools, &call.name).await {
        Ok(route) => route,
        Err(error) => return Ok(Resolution::NotFound(error)),
    };
    tracing::debug!(server = route.server.name(), "resolved");
    recorder.set_target(route.target());
    if call.kind == CallKind::Direct {
        check_param_headers(&request.caller, &route, &call.params)?;
    }
    Ok(Resolution::Found(route))
}

impl Resolution {
    pub fn into_route(
        self,
        request: &RequestContext,
        call: &ToolCall,
        recorder: &mut CallRecorder<'_>,
    ) -> Result<Route, CallError> {
        let error = match self {
            Self::Found(route) => return Ok(route),
            Self::NotFound(error) => error,
        };
        let metrics = &request.relay.services.metrics;
        match &error {
            RouteError::Unlisted(server, _) => recorder.set_unlisted_target(server, &call.name),
            _ => metrics.rejected(Rejection::UnknownTool),
        }
        if call.is_wrapped() && matches!(error, RouteError::Unknown) {
            let name = clipped(&call.name);
            let message =
                format!("Unknown tool: {name}. Give a name exactly as search_tools returns it.");
            return Err(RpcError::invalid_params(message).into());
        }
        match error.into_request_error(ListKind::Tools, &call.name) {
            RequestError::Invalid(error) => Err(error.into()),
            RequestError::Failed { failure, .. } => Err(failure.into()),
        }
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
