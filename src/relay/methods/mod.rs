//! Hands each request to the handler of its method. Tool calls have a module of their own, `call`.

mod completion;
mod handshake;
mod introduction;
pub mod list_changes;
mod lists;
mod prompts;
mod resources;
mod subscriber;
mod subscriptions;
mod tasks;
pub mod unknown;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::call;
use super::client::held;
use super::context::RequestContext;
use super::error::{RequestError, clipped};
use crate::wire::{Era, ErrorCode, ListKind, Method, Object, Reply};

/// Returns the work for one request.
///
/// Tool calls get a future of their own, so that the common case doesn't allocate room for the
/// state of all the other methods.
pub fn handle(request: Arc<RequestContext>, params: Object) -> BoxFuture<'static, Reply> {
    if request.method != Method::CallTool {
        return Box::pin(async move {
            let result = handle_other(&request, params).await;
            let reply = result.unwrap_or_else(|error| error.into_reply(&request.method));
            finish_span(&request, reply)
        });
    }
    let log_span = tracing::debug_span!(
        "call",
        tool = clipped(&params.str("name").unwrap_or_default()),
        tenant = request.caller.id.tenant.as_deref(),
        user = &*request.caller.id.user,
        thread = &*request.caller.id.thread,
    );
    let work = async move {
        let reply = call::call_tool(&request, params).await;
        finish_span(&request, reply)
    };
    Box::pin(work.instrument(log_span))
}

async fn handle_other(request: &RequestContext, params: Object) -> Result<Reply, RequestError> {
    use Era::{Legacy, Modern};
    tracing::debug!(method = clipped(request.method.as_ref()), "request");
    if request.is_stale_continuation {
        return Err(held::invalid_state().into());
    }
    if let Some(kind) = ListKind::listed_by(&request.method) {
        return lists::list(request, kind, &params).await;
    }
    // The large futures are boxed, so that lists and pings stay cheap.
    match (&request.method, request.caller.era()) {
        (Method::Initialize, Legacy) | (Method::Discover, Modern) => {
            Box::pin(handshake::answer(request, &params)).await
        }
        (Method::Ping, Legacy) => Ok(Reply::empty()),
        (Method::SetLogLevel, Legacy) => handshake::set_log_level(request, &params),
        (Method::GetPrompt, _) => Box::pin(prompts::get(request, params)).await,
        (Method::ReadResource, _) => Box::pin(resources::read(request, params)).await,
        (Method::Complete, _) => Box::pin(completion::complete(request, params)).await,
        (Method::Subscribe, Legacy) => Box::pin(subscriptions::subscribe(request, &params)).await,
        (Method::Unsubscribe, Legacy) => subscriptions::unsubscribe(request, &params),
        (Method::Listen, Modern) => Box::pin(subscriptions::listen(request, &params)).await,
        (Method::GetTask | Method::CancelTask, _)
        | (Method::UpdateTask, Modern)
        | (Method::TaskResult, Legacy) => Box::pin(tasks::forward(request, params)).await,
        (Method::Other(_), _) => Box::pin(unknown::request(request, params)).await,
        _ => Err(unknown::not_found()),
    }
}

/// Marks the request's trace span as failed if the reply is a JSON-RPC error.
fn finish_span(request: &RequestContext, reply: Reply) -> Reply {
    if let Some(span) = &request.span
        && let Some(ErrorCode(code)) = reply.error_code()
    {
        span.set("rpc.response.status_code", &code.to_string());
        span.fail(&code.to_string());
    }
    reply
}
