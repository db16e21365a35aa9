//! The fourth step of a call: the checks that may refuse it before anything is sent.
//!
//! To add a check, write a function that fails with `Failure::not_sent`, and call it from
//! [`authorize`]. A retry of an idempotent call doesn't come here.

use crate::backend::ForwardedHeaders;
use crate::catalog::Route;
use crate::config::Settings;
use crate::policy::hooks::{self, HookRequest};
use crate::relay::context::RequestContext;
use crate::telemetry::record::Stage;
use crate::wire::{Failure, Json, Object};

/// A call that has passed every check, as the hooks have left it.
pub struct AuthorizedCall {
    pub route: Route,
    pub params: Object,
    pub headers: ForwardedHeaders,
}

pub async fn authorize(
    request: &RequestContext,
    route: Route,
    params: Object,
) -> Result<AuthorizedCall, Failure> {
    let settings = request.relay.settings();
    let mut call = AuthorizedCall {
        headers: route.server.forwarded_headers(&request.caller.headers),
        route,
        params,
    };
    check_rate(request)?;
    if !settings.hooks.is_empty() {
        Box::pin(consult_hooks(request, &settings, &mut call)).await?;
    }
    Ok(call)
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
    let http_client = &request.relay.services.http_client;
    let size_limit = settings.max_message_bytes;
    for (number, hook) in settings.hooks.iter().enumerate() {
        if let Some(tools) = &hook.tools
            && !call.route.matches(tools)
        {
            continue;
        }
        let hook_request = HookRequest {
            server: call.route.server.name(),
            tool: &call.route.item.own_name,
            arguments: call.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT),
            tenant: caller.tenant.as_deref(),
            profile: &caller.profile,
            user: &caller.user,
            thread: &caller.thread,
        };
        request.enter_stage(Some(Stage::Hook));
        let response = hooks::consult(http_client, hook, number, &hook_request, size_limit).await?;
        request.enter_stage(None);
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
