//! A tool call, as a pipeline of steps. Each step has a file.
//!
//! | Step | What it does |
//! |---|---|
//! | `resolve` | Finds the server that the tool's name leads to |
//! | `deduplicate` | Gives a retry the result of the call that had its idempotency key |
//! | `sign_in` | Has a user sign in to a server that needs her own tokens |
//! | `advise` | Warns of a client that will not get what it probably expects |
//! | `authorize` | Applies the rate limit and the hooks. A new check on calls goes here |
//! | `dispatch` | Sends the call, at most once, and waits for the reply |
//! | `transform` | Rewrites the paths and links in the result |
//! | `record` | Keeps the call's record, and tells the metrics, the logs, the trace and the audit log how it ended |

mod advise;
mod authorize;
mod deduplicate;
mod dispatch;

mod record;
mod resolve;
mod search;
mod sign_in;
mod tool_call;
mod transform;

use self::authorize::{AuthorizedCall, authorize};
use self::deduplicate::{Attempt, deduplicate};
use self::dispatch::dispatch;

use self::record::CallRecorder;
use self::resolve::{Resolution, resolve};
use self::tool_call::{CallKind, ToolCall};
pub use self::transform::transform;
use super::context::RequestContext;
use super::error::CallError;
use super::idempotency::IdempotentCall;
use super::rewrite::Mount;
use crate::wire::era::REQUEST_STATE;
use crate::wire::{Object, Outcome, Reply};

/// Serves `tools/call`.
pub async fn call_tool(request: &RequestContext, params: Object) -> Reply {
    let call = match ToolCall::parse(request, params) {
        Ok(call) => call,
        Err(error) => return error.into(),
    };
    let mut recorder = CallRecorder::start(request, &call);
    let is_later_round = call.params.has(REQUEST_STATE);
    let mut result = match call.kind {
        CallKind::Direct | CallKind::Wrapped => run_pipeline(request, call, &mut recorder).await,
        CallKind::Search => Box::pin(search::answer(request, &call)).await,
    };
    if is_later_round && let Err(CallError::Failed(failure)) = &mut result {
        // Whatever became of this round, the call's first one has run.
        failure.outcome = Outcome::Unknown;
    }
    recorder.finish(result)
}

async fn run_pipeline(
    request: &RequestContext,
    call: ToolCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Reply, CallError> {
    let mut resolution = resolve(request, &call, recorder).await?;

    // A retry skips the route and the checks, whose refusal would deny that the first call had run.
    let claim = match deduplicate(request, &call, &resolution, recorder).await? {
        Attempt::First(claim) => claim,
        Attempt::Retry(reply) => return Ok(reply),
    };

    if let Some(server) = sign_in::server_to_sign_in_to(&resolution) {
        let tool_call = matches!(resolution, Resolution::Found(_)).then_some(&call);
        match Box::pin(sign_in::sign_in(request, server, tool_call)).await {
            Ok(()) if tool_call.is_some() => return Ok(sign_in::success(server)),
            Ok(()) => resolution = Box::pin(resolve(request, &call, recorder)).await?,
            Err(failure) => {
                recorder.set_unlisted_target(server, &call.name);
                return Err(failure.into());
            }
        }
    }
    let route = resolution.into_route(request, &call, recorder)?;

    advise::advise(request, &route.server);

    let call = authorize(request, route, call.params).await?;

    match claim {
        None => execute(request, call, None).await,
        Some(claim) => Box::pin(deduplicate::execute_once(request, claim, call, recorder)).await,
    }
}

/// The steps that reach the server. With an idempotency key they run in a task of their own, so
/// that they outlive a caller who gives up.
async fn execute(
    request: &RequestContext,
    call: AuthorizedCall,
    idempotent_call: Option<&IdempotentCall>,
) -> Result<Reply, CallError> {
    let server = call.route.server.clone();
    let mount = Mount::new(request, &server);

    let mut reply = dispatch(request, call, mount.as_ref(), idempotent_call).await?;

    match (&mut reply, mount) {
        (Reply::Result(result), mount) => transform(request, &server, mount, result).await,
        (Reply::Error(error), Some(mount)) => Box::pin(mount.rewrite_error(error)).await,
        (Reply::Error(_), None) => {}
    }
    Ok(reply)
}
