//! A step of a call: a call with an idempotency key runs once, however often it is asked
//! for.
//!
//! Such a call runs in a task of its own, `keyed_task`. Every request with its key, the first one
//! included, only waits for that task.

use std::sync::Arc;
use std::time::Duration;

use tracing::Instrument;

use super::authorize::authorize;
use super::keyed_task::{self, NewKey};
use super::record::CallRecorder;
use super::resolve::Resolution;
use super::tool_call::ToolCall;
use crate::catalog::Route;
use crate::relay::client::Outbox;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{
    self, Earlier, IdempotencyKey, IdempotentCall, KeyState, Replay, StartGate,
};
use crate::telemetry::metrics::Phase;
use crate::telemetry::record::Stage;
use crate::wire::{Failure, FailureCode, Outcome, Priority, Reply, SMALL_MESSAGE_BYTES};

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub enum Attempt {
    /// The call has not been asked for before. It may or may not have a key.
    First(Option<Box<FirstAttempt>>),
    Retry(Reply),
}

pub struct FirstAttempt {
    new_key: NewKey,
    gate: Arc<StartGate>,
}

/// For a retry, this returns what became of the earlier call, and waits for that if need be.
pub async fn deduplicate(
    request: &RequestContext,
    call: &ToolCall,
    resolution: &Resolution,
    recorder: &mut CallRecorder<'_>,
) -> Result<Attempt, CallError> {
    let server = match resolution {
        Resolution::Found(route) => Some(&*route.server),
        Resolution::NotFound(_) => None,
    };
    match IdempotencyKey::read(&request.caller, &call.name, server, &call.params)? {
        Some(key) => Box::pin(find_earlier(request, key, recorder)).await,
        None => Ok(Attempt::First(None)),
    }
}

async fn find_earlier(
    request: &RequestContext,
    key: IdempotencyKey,
    recorder: &mut CallRecorder<'_>,
) -> Result<Attempt, CallError> {
    let gate = match request.relay.running_calls.state_of(key.id) {
        KeyState::NotRunning(gate) => gate,
        KeyState::Running(running) => {
            return Ok(Attempt::Retry(
                join(request, &key, &running, recorder).await?,
            ));
        }
    };
    let reply = match idempotency::look_up(&request.relay.services.store.calls, &key).await? {
        Earlier::None { follows } => {
            let new_key = NewKey { key, follows };
            return Ok(Attempt::First(Some(Box::new(FirstAttempt {
                new_key,
                gate,
            }))));
        }
        Earlier::Different => return Err(idempotency::different_call().into()),
        Earlier::Open => {
            // The row may be that of a call that has begun here while the store was read.
            let Some(running) = gate.started.lock().await.clone() else {
                recorder.set_replayed(None);
                return Err(idempotency::no_result().into());
            };
            join(request, &key, &running, recorder).await?
        }
        Earlier::Ended(Replay { target, result }) => {
            recorder.set_replayed(target);
            check_room(request, result?)?
        }
    };
    Ok(Attempt::Retry(reply))
}

async fn join(
    request: &RequestContext,
    key: &IdempotencyKey,
    running: &IdempotentCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Reply, CallError> {
    if running.fingerprint != key.fingerprint {
        return Err(idempotency::different_call().into());
    }
    recorder.set_target(running.target.clone());
    recorder.set_replayed(None);
    request.enter_stage(Some(Stage::Server));
    wait_for(request, running).await
}

/// Has the call authorized, starts it in a task of its own, and waits for it.
pub async fn execute_once(
    request: &RequestContext,
    first: Box<FirstAttempt>,
    route: Route,
    call: ToolCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Reply, CallError> {
    let FirstAttempt { new_key, gate } = *first;
    let mut started = gate.started.lock().await;
    if let Some(running) = started.clone() {
        drop(started);
        return join(request, &new_key.key, &running, recorder).await;
    }
    let mut call = authorize(request, route, call).await?;

    let (outbox, messages) = Outbox::new();
    let running = IdempotentCall::new(
        call.route.target(),
        new_key.key.fingerprint,
        call.route.server.config.call_timeout,
        &request.caller,
        messages,
    );
    if !request.relay.running_calls.enter(new_key.key.id, &running) {
        let cause = "too many calls with an idempotency key are running";
        let failure = Failure::not_sent(FailureCode::Overloaded, cause);
        return Err(failure.retry_after(RETRY_AFTER).into());
    }
    *started = Some(running.clone());
    drop(started);

    let detached_request = RequestContext {
        relay: request.relay.clone(),
        caller: request.caller.clone(),
        id: request.id.clone(),
        method: request.method.clone(),
        outbox,
        span: None,
        record: request.record.clone(),
    };
    // The span ends with this request, so the trace context is added before the task starts.
    request.prepare_meta(&mut call.params);
    let task = keyed_task::run(detached_request, new_key, call, running.clone());
    request.relay.work.spawn(task.in_current_span());
    wait_for(request, &running).await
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
