//! The result of a task comes apart from its call, and goes through the same last steps.

use super::inspect::inspect;
use super::notify::notify_of_reset;
use super::paginate::paginate;
use super::transform::transform;
use crate::catalog::{Binding, Server};
use crate::relay::context::RequestContext;
use crate::relay::rewrite::Mount;
use crate::wire::{Method, Object, meta};

/// `task_id` is the id that the caller knows.
pub async fn finish_task_result(
    request: &RequestContext,
    server: &Server,
    binding: &Binding,
    task_id: &str,
    result: &mut Object,
) {
    let related_task = meta::get(result, meta::RELATED_TASK);
    let origin = request.relay.task_origins.find(&request.owner(), task_id);
    let mount = Mount::new(request, binding);
    transform(request, server, mount, origin.as_ref(), result).await;

    if let Err(failure) = inspect(request, server, origin.as_ref(), result).await {
        let tool = origin.as_ref().map(|origin| origin.tool.own_name.as_str());
        let reply = failure.reply(&Method::CallTool, Some(server.name()), tool);
        *result = reply.payload().clone();
    } else {
        notify_of_reset(request, binding, result);
        if let Some(limit) = request.snapshot.profile.max_result_chars {
            paginate(request, limit, result);
        }
    }

    // What a hook has put in the result's place must still say which task it belongs to.
    if let Some(related_task) = related_task {
        result
            .object_or_insert(meta::META)
            .set(meta::RELATED_TASK, related_task);
    }
}
