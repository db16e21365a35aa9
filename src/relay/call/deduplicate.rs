//! The second step of a call: a call with an idempotency key runs once, however often it is asked
//! for.
//!
//! Such a call runs in a task of its own. Every request with its key, the first one included, only
//! waits for that task.

use std::sync::Arc;
use std::time::Duration;

use tracing::Instrument;

use super::authorize::AuthorizedCall;

use super::record::CallRecorder;
use super::resolve::Resolution;
use super::tool_call::ToolCall;
use crate::config::ConnectionConfig;
use crate::relay::client::Outbox;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{Claim, EarlierCall, IdempotencyKey, IdempotentCall};
use crate::telemetry::metrics::Phase;
use crate::wire::{Failure, FailureCode, Outcome, Priority, Reply, RpcError, SMALL_MESSAGE_BYTES};

/// When to come back if the table of keys is full.
const FULL_TABLE_RETRY: Duration = Duration::from_secs(30);

pub enum Attempt {
    /// The call has not been asked for before. It may or may not have a key.
    First(Option<Box<IdempotencyKey>>),
    Retry(EarlierCall),
}

pub fn deduplicate(
    request: &RequestContext,
    call: &ToolCall,
    resolution: &Resolution,
    recorder: &mut CallRecorder<'_>,
) -> Result<Attempt, RpcError> {
    let Some(mut key) = IdempotencyKey::read(&request.caller.id, &call.name, &call.params)? else {
        return Ok(Attempt::First(None));
    };
    if let Resolution::Found(route) = resolution
        && !request.caller.id.owner().is_named()
    {
        // Only these values tell such callers apart, and none may get another's result.
        let names = route
            .server
            .config
            .connection()
            .into_iter()
            .flat_map(ConnectionConfig::variable_headers);
        for value in names.flat_map(|name| request.caller.headers.get_all(name)) {
            key.bind_to(value.as_bytes());
        }
    }
    let Some(earlier) = request.relay.idempotency.find(&key) else {
        return Ok(Attempt::First(Some(Box::new(key))));
    };
    tracing::debug!("its idempotency key is known");
    if let Some(target) = earlier.target() {
        recorder.set_target(target.clone());
    }
    Ok(Attempt::Retry(earlier))
}

/// Starts the call in a task of its own, and waits for it.
pub async fn execute_once(
    request: &RequestContext,
    key: Box<IdempotencyKey>,
    mut call: AuthorizedCall,
) -> Result<Reply, CallError> {
    let (outbox, messages) = Outbox::new();
    let idempotent_call = IdempotentCall::new(
        call.route.target(),
        call.route.server.config.call_timeout,
        &request.caller.capabilities,
        messages,
    );
    match request.relay.idempotency.claim(&key, &idempotent_call) {
        Claim::Granted => {}
        // Another request with this key was authorized at the same time.
        Claim::Taken(earlier) => return join(request, earlier).await,
        Claim::TableFull => {
            let cause = "too many idempotency keys are in use";
            let failure = Failure::not_sent(FailureCode::Overloaded, cause);
            return Err(failure.retry_after(FULL_TABLE_RETRY).into());
        }
    }
    let detached_request = RequestContext {
        relay: request.relay.clone(),
        caller: request.caller.clone(),
        id: request.id.clone(),
        method: request.method.clone(),
        outbox,
        span: None,
    };
    // The span ends with this request, so the trace context is added before the task starts.
    request.prepare_meta(&mut call.params);
    let task = run_detached(detached_request, key, call, idempotent_call.clone());
    request.relay.work.spawn(task.in_current_span());
    wait_for(request, &idempotent_call).await
}

async fn run_detached(
    request: RequestContext,
    key: Box<IdempotencyKey>,
    call: AuthorizedCall,
    idempotent_call: Arc<IdempotentCall>,
) {
    let result = super::execute(&request, call, Some(&idempotent_call)).await;
    request.relay.idempotency.finish(&key, &result);
    idempotent_call.finish(result);
}

/// Gives a retry what became of the earlier call, and waits for that if it is still running.
pub async fn join(request: &RequestContext, earlier: EarlierCall) -> Result<Reply, CallError> {
    match earlier {
        EarlierCall::Running(call) => wait_for(request, &call).await,
        EarlierCall::Finished(_, result) => Ok(result?),
        EarlierCall::Different => Err(RpcError::invalid_params(
            "This idempotency key has been used with another tool, other arguments or other credentials.",
        )
        .into()),
    }
}

async fn wait_for(request: &RequestContext, call: &IdempotentCall) -> Result<Reply, CallError> {
    let waited = call.wait(&request.caller, &request.id, &request.outbox);
    if let Some(result) = waited.await {
        return Ok(check_room(request, result?)?);
    }
    call.target.server.timed_out(Phase::Call);
    let mut failure = Stop::CallTimeout(call.call_timeout).failure(Outcome::Unknown);
    failure.cause += "; the call goes on, and the same idempotency key gets its result";
    Err(failure.into())
}

/// Each waiter gets a copy of the reply, so many waiters must not multiply a large one without end.
fn check_room(request: &RequestContext, reply: Reply) -> Result<Reply, Failure> {
    if reply.payload().size() > SMALL_MESSAGE_BYTES {
        let memory = &request.relay.services.memory;
        let room = memory.check(&request.caller.id.owner(), Priority::Reply);
        room.map_err(Failure::too_large)?;
    }
    Ok(reply)
}
