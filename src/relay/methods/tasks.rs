//! The `tasks/*` requests, which go to the server that a sealed task id names.

use crate::backend::TaskAddress;
use crate::catalog::Binding;
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, text_param};
use crate::relay::rewrite::OpenedTaskId;
use crate::relay::{call, forward};
use crate::wire::meta::TASK_ID;
use crate::wire::{Method, Object, Reply, RpcError};

pub async fn forward(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let task_id = text_param(&params, TASK_ID)?;
    let (binding, own_id) = locate(request, &task_id).await?;
    params.set(TASK_ID, own_id.as_str());
    let mut reply = forward::send_plain(request, &binding, params).await?;
    if let Reply::Result(result) = &mut reply {
        let server = binding.server().await;
        let task_ids = &request.relay.task_ids;
        let seal = task_ids.seal_for(server.name(), binding.session.task_home, &request.caller.id);
        seal.rewrite_task(&server.features(), result);
        // A modern task holds its tool's result. A legacy one answers with the result itself.
        let tool_result = match request.method {
            Method::TaskResult => Some(result),
            _ => result.object_mut("result"),
        };
        if let Some(tool_result) = tool_result {
            call::finish_task_result(request, &server, &binding, &task_id, tool_result).await;
        }
    }
    Ok(reply)
}

/// The update that says that a task has ended holds its result too. `None` if it must not go out.
pub async fn finish_update(request: &RequestContext, mut task: Object) -> Option<Object> {
    let task_id = text_param(&task, TASK_ID).ok()?;
    if let Some(tool_result) = task.object_mut("result") {
        let (binding, _) = locate(request, &task_id).await.ok()?;
        let server = binding.server().await;
        call::finish_task_result(request, &server, &binding, &task_id, tool_result).await;
    }
    Some(task)
}

/// Binds the request to a task's server, and returns the task's id there.
pub async fn locate(
    request: &RequestContext,
    sealed: &str,
) -> Result<(Binding, String), RequestError> {
    let RequestContext {
        caller, snapshot, ..
    } = request;
    let not_found = || RpcError::invalid_params("Task not found.");
    let opened = request.relay.task_ids.open(sealed, &caller.id);
    let OpenedTaskId(name, own_id, home) = opened.ok_or_else(not_found)?;
    let entry = snapshot.entry(&name).ok_or_else(not_found)?;
    let binding = snapshot.bind_to(caller.requester(), entry).await;
    let binding = binding.map_err(|failure| RequestError::failed(&name, failure))?;
    let task = TaskAddress {
        own_id: own_id.clone(),
        home,
    };
    Ok((binding.about(Some(task.into())), own_id))
}
