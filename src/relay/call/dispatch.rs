//! A step of a call: send it to its server, and wait for the reply.

use super::authorize::BoundCall;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::{self, Answer, CalledTool, Outbound};
use crate::relay::rewrite::Mount;
use crate::wire::{ErrorCode, Reply};

/// The server gets its own name for the tool, and real paths. If it answers with a task, the
/// client gets an id that routes back to this server.
pub async fn dispatch(
    request: &RequestContext,
    call: &mut BoundCall,
    mount: Option<&Mount>,
) -> Result<Reply, CallError> {
    let mut params = std::mem::take(&mut call.params);
    let BoundCall { route, binding, .. } = &*call;
    params.set("name", route.item.own_name.as_str());
    if let Some(mount) = mount {
        mount.rewrite_arguments(route, &mut params);
    }
    let outbound = Outbound {
        binding,
        params,
        headers: &call.headers,
        tool: Some(CalledTool {
            route,
            shown: call.shown,
        }),
    };
    let Answer {
        mut reply,
        task_home,
    } = forward::send(request, outbound).await?;
    // The server wants other headers than its listed schema asks for, so the schema has changed.
    if reply.error_code() == Some(ErrorCode::HEADER_MISMATCH) {
        binding.distrust_tools();
    }
    if let Reply::Result(result) = &mut reply {
        let task_ids = &request.relay.task_ids;
        let seal = task_ids.seal_for(route.server.name(), task_home, &request.caller.id);
        seal.rewrite_result(&route.server.features(), result);
    }
    Ok(reply)
}
