//! A step of a call: the checks that may refuse it before anything is sent.
//!
//! To add a check, write a function that fails with `Failure::not_sent`, and call it from
//! [`authorize`]. A retry of an idempotent call doesn't come here.

use super::tool_call::{CallKind, ToolCall};
use crate::backend::ForwardedHeaders;
use crate::catalog::Route;
use crate::config::{HookPoint, Settings};
use crate::policy::hooks::HookRequest;
use crate::relay::context::RequestContext;
use crate::wire::{Failure, FailureCode, Json, Object};

/// A call that has passed every check, as the hooks have left it.
pub struct AuthorizedCall {
    pub route: Route,
    pub params: Object,
    pub headers: ForwardedHeaders,
    /// Whether it came through `call_tool` or its read-only twin.
    pub is_wrapped: bool,
}

impl AuthorizedCall {
    pub fn arguments(&self) -> Json {
        self.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT)
    }
}

pub async fn authorize(
    request: &RequestContext,
    route: Route,
    call: ToolCall,
) -> Result<AuthorizedCall, Failure> {
    check_read_only(&route, call.kind)?;
    let settings = request.relay.settings();
    let mut call = AuthorizedCall {
        headers: route.server.forwarded_headers(&request.caller.headers),
        route,
        is_wrapped: call.is_wrapped(),
        params: call.params,
    };
    check_rate(request)?;
    if !settings.hooks.is_empty() {
        Box::pin(consult_hooks(request, &settings, &mut call)).await?;
    }
    Ok(call)
}

fn check_read_only(route: &Route, kind: CallKind) -> Result<(), Failure> {
    if kind == CallKind::WrappedReadOnly && !route.is_read_only() {
        let cause = "this tool is not marked read-only, so it runs only through call_tool";
        return Err(Failure::not_sent(FailureCode::Denied, cause));
    }
    Ok(())
}

fn check_rate(request: &RequestContext) -> Result<(), Failure> {
    let caller = &request.caller.id;
    let rates = &request.relay.rates;
    match request.shared_view().profile.rate_limit {
        Some(limit) => rates.admit(&caller.profile, caller.owner(), limit),
        None => Ok(()),
    }
}

/// Asks the hooks in their order. Each sees the arguments as the one before has left them.
async fn consult_hooks(
    request: &RequestContext,
    settings: &Settings,
    call: &mut AuthorizedCall,
) -> Result<(), Failure> {
    let caller = &request.caller.id;
    for (number, hook) in settings.hooks.iter().enumerate() {
        if !hook.applies(HookPoint::Call, |tools| call.route.matches(tools)) {
            continue;
        }
        let Route { server, item } = &call.route;
        let hook_request = HookRequest::new(
            caller,
            server.name(),
            Some(&item.own_name),
            call.arguments(),
        );
        let response = request.consult_hook(hook, number, &hook_request).await?;
        tracing::debug!(hook = number, "the hook allowed the call");
        if let Some(arguments) = response.arguments {
            call.params.set("arguments", arguments);
        }
        for (header, value) in response.headers {
            call.headers.retain(|(other, _)| other.name != header.name);
            call.headers.push((header, value));
        }
    }
    Ok(())
}
