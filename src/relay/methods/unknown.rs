//! Methods that the proxy doesn't know. They are passed on only where a client has a server alone and
//! whole, since the proxy can't tell whose they are otherwise, or what they do.

use std::sync::Arc;

use crate::catalog::{Binding, Snapshot};
use crate::relay::client::Caller;
use crate::relay::context::RequestContext;
use crate::relay::error::RequestError;
use crate::relay::forward;
use crate::wire::{ErrorCode, Method, Object, Reply, RpcError};

const LIST_TASKS: &str = "tasks/list";

pub fn not_found() -> RequestError {
    RpcError::new(ErrorCode::METHOD_NOT_FOUND, "Method not found").into()
}

pub async fn request(request: &RequestContext, params: Object) -> Result<Reply, RequestError> {
    let binding = bind(&request.snapshot, &request.caller, &request.method).await;
    let binding = binding.ok_or_else(not_found)?;
    let mut reply = forward::send_plain(request, &binding, params).await?;
    if let (LIST_TASKS, Reply::Result(result)) = (request.method.as_ref(), &mut reply) {
        let server = binding.server().await;
        let home = binding.open_session().and_then(|it| it.task_home());
        let seal = (request.relay.task_ids).seal_for(server.name(), home, &request.caller.id);
        result.edit_each("tasks", |task| {
            seal.rewrite_task(&server.features(), task);
            true
        });
    }
    Ok(reply)
}

/// A server that isn't running has nothing that a notification could be about.
pub async fn notify(snapshot: Arc<Snapshot>, caller: Caller, method: Method, params: Object) {
    let binding = bind(&snapshot, &caller, &method).await;
    if let Some(session) = binding.and_then(|it| it.open_session()) {
        session.notify(method, params);
    }
}

/// A lenient server would take `Tools/Call` for a call, which has passed no hook.
async fn bind(snapshot: &Snapshot, caller: &Caller, method: &Method) -> Option<Binding> {
    let plainly = method.as_ref().trim().to_lowercase().parse();
    let is_disguised =
        matches!(method, Method::Other(_)) && !matches!(plainly, Ok(Method::Other(_)));
    caller.bind_direct(snapshot).await.filter(|_| !is_disguised)
}
