//! A step of a call: a retry with an idempotency key gets the result of the call that had the key.

use std::sync::Arc;

use super::inspect::has_result_hooks;
use super::record::CallRecorder;
use super::resolve::Resolution;
use super::tool_call::ToolCall;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{self, Earlier, IdempotencyKey, Replay};
use crate::relay::shared::{SharedCall, Sharing, Waiter};
use crate::store::calls::ResultVersion;
use crate::telemetry::metrics::Phase;
use crate::telemetry::record::Stage;
use crate::wire::{Failure, Outcome, Priority, Reply, SMALL_MESSAGE_BYTES};

pub enum Attempt {
    /// The call has not been asked for before. It may or may not have a key.
    First(Option<Box<NewKey>>),
    Retry(Reply),
}

/// A key under which a call is to be sent.
pub struct NewKey {
    pub key: IdempotencyKey,
    /// Set if the request is the round that this stored result has asked for.
    pub follows: Option<ResultVersion>,
}

/// For a retry, this returns what became of the earlier call, and waits for that if need be.
pub async fn deduplicate(
    request: &RequestContext,
    call: &ToolCall,
    resolution: &Resolution,
    recorder: &mut CallRecorder,
) -> Result<Attempt, CallError> {
    let server = resolution
        .as_ref()
        .ok()
        .map(|(route, _)| &*route.server.config);
    match IdempotencyKey::read(&request.caller, &call.name, server, &call.params)? {
        Some(key) => Box::pin(find_earlier(request, key, recorder)).await,
        None => Ok(Attempt::First(None)),
    }
}

async fn find_earlier(
    request: &RequestContext,
    key: IdempotencyKey,
    recorder: &mut CallRecorder,
) -> Result<Attempt, CallError> {
    let RequestContext {
        relay, snapshot, ..
    } = request;
    // An open row may be that of a call that has begun here while the store was read. That call
    // is running still, or else has stored its result.
    for _ in 0..2 {
        if let Some(running) = relay.running_calls.find(&key.id) {
            return join(request, &key, &running, recorder)
                .await
                .map(Attempt::Retry);
        }
        match idempotency::look_up(&relay.services.store.calls, &key).await? {
            Earlier::None { follows } => {
                return Ok(Attempt::First(Some(NewKey { key, follows }.into())));
            }
            Earlier::Different => return Err(idempotency::different_call().into()),
            Earlier::Open => {}
            Earlier::Ended(Replay { target, result }) => {
                recorder.set_replayed(snapshot, target);
                return Ok(Attempt::Retry(check_room(request, result?)?));
            }
        }
    }
    recorder.set_replayed(snapshot, None);
    Err(idempotency::no_result().into())
}

/// Has a retry wait for the call that is running.
pub async fn join(
    request: &RequestContext,
    key: &IdempotencyKey,
    running: &Arc<SharedCall>,
    recorder: &mut CallRecorder,
) -> Result<Reply, CallError> {
    if running.sharing != Sharing::Keyed(key.fingerprint) {
        return Err(idempotency::different_call().into());
    }
    recorder.set_target(running.target.clone());
    recorder.set_joined(&running.record);
    request.enter_stage(Some(Stage::Server));
    wait_for(request, running, request.wait_for(running), recorder).await
}

pub async fn wait_for(
    request: &RequestContext,
    call: &SharedCall,
    mut waiter: Waiter,
    recorder: &CallRecorder,
) -> Result<Reply, CallError> {
    let shows_progress = !has_result_hooks(&request.snapshot.settings);
    tokio::select! {
        biased;
        result = waiter.result() => return Ok(check_room(request, result?)?),
        failure = call.detached(recorder.record().began, shows_progress) => return Err(failure.into()),
        () = call.timed_out() => {}
    }
    call.target.server.timed_out(Phase::Call);
    let mut failure = Stop::CallTimeout(call.config.call_timeout).failure(Outcome::Unknown);
    failure.cause += "; the call goes on, and the same idempotency key gets its result";
    Err(failure.into())
}

/// Each waiter gets a copy of the reply, so many waiters must not multiply a large one without end.
fn check_room(request: &RequestContext, reply: Reply) -> Result<Reply, Failure> {
    if reply.payload().size() > SMALL_MESSAGE_BYTES {
        let memory = &request.relay.services.memory;
        let room = memory.check(&request.caller.id.account(), Priority::Reply);
        room.map_err(Failure::too_large)?;
    }
    Ok(reply)
}
