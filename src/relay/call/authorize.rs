//! A step of a call: the checks that may refuse it before anything is sent.
//!
//! To add a check, write a function that fails with `Failure::not_sent`, and call it from
//! [`authorize`]. A retry of an idempotent call doesn't come here.

use super::tool_call::CallKind;
use crate::backend::ForwardedHeaders;
use crate::catalog::{Binding, Route};
use crate::config::{HookPoint, Settings};
use crate::policy::hooks::HookRequest;
use crate::relay::context::RequestContext;
use crate::wire::{Failure, Json, Object, meta};

/// A call that has been bound to its server. The hooks may change its params and headers.
pub struct BoundCall {
    pub route: Route,
    pub binding: Binding,
    /// The shape of the tool's definition as the caller has been shown it.
    pub shown: u64,
    pub params: Object,
    pub headers: ForwardedHeaders,
    pub kind: CallKind,
}

impl BoundCall {
    pub fn arguments(&self) -> Json {
        self.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT)
    }
}

pub async fn authorize(request: &RequestContext, call: &mut BoundCall) -> Result<(), Failure> {
    check_read_only(&call.route, call.kind)?;
    check_rate(request)?;
    let settings = &request.snapshot.settings;
    if !settings.hooks.is_empty() {
        Box::pin(consult_hooks(request, settings, call)).await?;
    }
    Ok(())
}

fn check_read_only(route: &Route, kind: CallKind) -> Result<(), Failure> {
    if kind == CallKind::WrappedReadOnly && !route.is_read_only() {
        let cause = "this tool is not marked read-only, so it runs only through call_tool";
        return Err(Failure::denied(cause));
    }
    Ok(())
}

pub fn check_rate(request: &RequestContext) -> Result<(), Failure> {
    let caller = &request.caller.id;
    let rates = &request.relay.rates;
    match request.snapshot.profile.rate_limit {
        Some(limit) => rates.admit(&caller.profile, caller.owner(), limit),
        None => Ok(()),
    }
}

/// Asks the hooks in their order. Each sees the arguments as the one before has left them.
async fn consult_hooks(
    request: &RequestContext,
    settings: &Settings,
    call: &mut BoundCall,
) -> Result<(), Failure> {
    let caller = &request.caller.id;
    for (number, hook) in settings.hooks.iter().enumerate() {
        if !hook.applies(HookPoint::Call, |tools| call.route.matches(tools)) {
            continue;
        }
        let Route { server, item } = &call.route;
        let tool = Some(item.own_name.as_str());
        let hook_request = HookRequest::new(caller, server.name(), tool, call.arguments()).showing(
            hook,
            &request.caller.headers,
            call.params.get(meta::META).as_ref(),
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
