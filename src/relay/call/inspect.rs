//! A step of a call: show its result to the hooks with `on: "result"`.

use crate::catalog::{Item, Server};
use crate::config::{HookPoint, Settings};
use crate::policy::hooks::HookRequest;
use crate::relay::context::RequestContext;
use crate::relay::task_origins::OriginatingCall;
use crate::wire::{Failure, Json, Object};

pub fn has_result_hooks(settings: &Settings) -> bool {
    settings.hooks.iter().any(|it| it.on == HookPoint::Result)
}

/// Asks the hooks in their order. Each sees the result as the one before has left it.
///
/// If it is not known which tool the result is from, every hook is asked, so that none is evaded.
pub async fn inspect(
    request: &RequestContext,
    server: &Server,
    origin: Option<&OriginatingCall>,
    result: &mut Object,
) -> Result<(), Failure> {
    let settings = &request.snapshot.settings;
    let tool: Option<&Item> = origin.map(|origin| &*origin.tool);
    for (number, hook) in settings.hooks.iter().enumerate() {
        if !hook.applies(HookPoint::Result, |tools| {
            tool.is_none_or(|tool| tool.matches(tools))
        }) {
            continue;
        }
        let own_name = tool.map(|tool| tool.own_name.as_str());
        let arguments = origin.map_or(Json::NULL, |origin| origin.arguments.clone());
        let hook_request = HookRequest {
            result: Some(result.to_json()),
            ..HookRequest::new(&request.caller.id, server.name(), own_name, arguments)
        };
        let meta = origin.and_then(|origin| origin.meta.as_ref());
        let hook_request = hook_request.showing(hook, &request.caller.headers, meta);
        let response = request.consult_hook(hook, number, &hook_request).await?;
        if let Some(replacement) = response.result {
            *result = replacement;
        }
    }
    Ok(())
}
