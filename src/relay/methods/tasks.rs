//! The `tasks/*` requests, which go to the server that a sealed task id names.

use std::sync::Arc;

use crate::catalog::Server;
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, text_param};
use crate::relay::rewrite::Mount;
use crate::relay::{call, forward};
use crate::wire::meta::TASK_ID;
use crate::wire::{Object, Reply, RpcError};

pub async fn forward(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let (server, own_id) = locate(request, &text_param(&params, TASK_ID)?)?;
    params.set(TASK_ID, own_id.as_str());
    let mut reply = forward::send_plain(request, &server, params).await?;
    if let Reply::Result(result) = &mut reply {
        let task_ids = &request.relay.task_ids;
        task_ids.rewrite_task(&server, &request.caller.id, result);
        // A modern task holds its tool's result. A legacy one answers with the result itself.
        let mount = Mount::new(request, &server);
        match result.object_mut("result") {
            Some(tool_result) => call::transform(request, &server, mount, tool_result).await,
            None => call::transform(request, &server, mount, result).await,
        }
    }
    Ok(reply)
}

/// Returns a task's server, and the task's id there.
pub fn locate(request: &RequestContext, sealed: &str) -> Result<(Arc<Server>, String), RpcError> {
    let not_found = || RpcError::invalid_params("Task not found.");
    let opened = request.relay.task_ids.open(sealed, &request.caller.id);
    let (name, own_id) = opened.ok_or_else(not_found)?;
    let server = request.shared_view().server(&name).cloned();
    Ok((server.ok_or_else(not_found)?, own_id))
}
