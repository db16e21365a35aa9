//! A step of a call: a call with an idempotency key runs once, however often it is asked
//! for.
//!
//! Such a call runs in a task of its own. Every request with its key, the first one included, only
//! waits for that task.

use std::fmt::Display;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::authorize::AuthorizedCall;
use super::confirm::{Unconfirmed, confirm};
use super::record::CallRecorder;
use super::resolve::Resolution;
use super::tool_call::ToolCall;
use crate::relay::client::Outbox;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{self, Earlier, Entering, IdempotencyKey, IdempotentCall, Replay};
use crate::store::calls::ResultVersion;
use crate::telemetry::metrics::Phase;
use crate::telemetry::record::Stage;
use crate::wire::{
    Failure, FailureCode, Outcome, Priority, Reply, RpcError, SMALL_MESSAGE_BYTES, era,
};

/// How long a call waits for the store at each step.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub enum Attempt {
    /// The call has not been asked for before. It may or may not have a key.
    First(Option<Box<Claim>>),
    Retry(Reply),
}

/// The key under which a call is to be sent.
pub struct Claim {
    key: IdempotencyKey,
    follows: Option<ResultVersion>,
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
    // An open row may be that of a call that has begun or ended here while the store was read.
    for _ in 0..2 {
        if let Some(running) = request.relay.running_calls.find(&key.id) {
            return join(request, &key, &running, recorder)
                .await
                .map(Attempt::Retry);
        }
        match look_up(request, &key).await? {
            Earlier::None { follows } => {
                return Ok(Attempt::First(Some(Box::new(Claim { key, follows }))));
            }
            Earlier::Different => return Err(different_call().into()),
            Earlier::Open => {}
            Earlier::Ended(Replay { target, result }) => {
                recorder.set_replayed(target);
                return Ok(Attempt::Retry(check_room(request, result?)?));
            }
        }
    }
    recorder.set_replayed(None);
    Err(no_result().into())
}

async fn look_up(request: &RequestContext, key: &IdempotencyKey) -> Result<Earlier, Failure> {
    match timeout(
        STORE_TIMEOUT,
        idempotency::look_up(&request.relay.services.store.calls, key),
    )
    .await
    {
        Ok(Ok(earlier)) => Ok(earlier),
        Ok(Err(error)) => Err(no_store(&error)),
        Err(elapsed) => Err(no_store(&elapsed)),
    }
}

async fn join(
    request: &RequestContext,
    key: &IdempotencyKey,
    running: &IdempotentCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Reply, CallError> {
    if running.fingerprint != key.fingerprint {
        return Err(different_call().into());
    }
    recorder.set_target(running.target.clone());
    recorder.set_replayed(None);
    request.enter_stage(Some(Stage::Server));
    wait_for(request, running).await
}

/// Starts the call in a task of its own, and waits for it.
pub async fn execute_once(
    request: &RequestContext,
    claim: Box<Claim>,
    mut call: AuthorizedCall,
    recorder: &mut CallRecorder<'_>,
) -> Result<Reply, CallError> {
    let (outbox, messages) = Outbox::new();
    let idempotent_call = IdempotentCall::new(
        call.route.target(),
        claim.key.fingerprint,
        call.route.server.config.call_timeout,
        &request.caller,
        messages,
    );
    match request
        .relay
        .running_calls
        .enter(claim.key.id, &idempotent_call)
    {
        Entering::Entered => {}
        // Another request with this key was authorized at the same time.
        Entering::Taken(running) => return join(request, &claim.key, &running, recorder).await,
        Entering::Full => {
            let cause = "too many calls with an idempotency key are running";
            return Err(Failure::not_sent(FailureCode::Overloaded, cause)
                .retry_after(RETRY_AFTER)
                .into());
        }
    }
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
    let running = idempotent_call.clone();
    let task = async move {
        let key = claim.key.id;
        let result = claim_and_execute(&detached_request, *claim, call, &running).await;
        detached_request.relay.running_calls.leave(&key);
        running.finish(result);
    };
    request.relay.work.spawn(task.in_current_span());
    wait_for(request, &idempotent_call).await
}

/// The key is on disk before the call is sent, and the result before it is returned.
async fn claim_and_execute(
    request: &RequestContext,
    claim: Claim,
    mut call: AuthorizedCall,
    running: &IdempotentCall,
) -> Result<Reply, CallError> {
    // The key is taken after the wait for a person, so that a crash meanwhile leaves it unused.
    let confirming = running
        .cancelled
        .run_until_cancelled(confirm(request, &mut call));
    let cancelled = || {
        Err(Unconfirmed::Undecided(
            Stop::Cancelled.failure(Outcome::NotSent),
        ))
    };
    let confirmed = match confirming.await.unwrap_or_else(cancelled) {
        Err(Unconfirmed::Undecided(failure)) => {
            return result_elsewhere(request, &claim, failure).await;
        }
        decided => decided.map_err(Unconfirmed::into_failure),
    };
    running.begin();
    if !take_key(request, &claim, call.route.server.config.max_call_time).await? {
        return result_elsewhere(request, &claim, no_result()).await;
    }
    let is_declined = confirmed.is_err();
    let result = match confirmed {
        Ok(confirmed) => super::execute(request, call, confirmed, Some(running)).await,
        // A retry of the first round is told this too, and that round has run.
        Err(failure) if claim.follows.is_some() => Err(Failure {
            outcome: Outcome::Unknown,
            ..failure
        }
        .into()),
        Err(failure) => Err(failure.into()),
    };

    let ended = match &result {
        Ok(reply) => Some(Ok(reply)),
        Err(CallError::Failed(failure)) if failure.outcome == Outcome::Unknown || is_declined => {
            Some(Err(failure))
        }
        Err(_) => None,
    };
    store_end(request, claim, running, ended).await;
    result
}

/// Another process may have taken the key since it was looked up. If none has, the call fails with
/// `otherwise`.
async fn result_elsewhere(
    request: &RequestContext,
    claim: &Claim,
    otherwise: Failure,
) -> Result<Reply, CallError> {
    match look_up(request, &claim.key).await? {
        Earlier::Ended(replay) => Ok(replay.result?),
        Earlier::Different => Err(different_call().into()),
        Earlier::Open => Err(no_result().into()),
        Earlier::None { .. } => Err(otherwise.into()),
    }
}

/// Stores how the call has ended, or with `None` frees its key for a retry.
async fn store_end(
    request: &RequestContext,
    claim: Claim,
    running: &IdempotentCall,
    ended: Option<Result<&Reply, &Failure>>,
) {
    let has_next_round =
        matches!(ended, Some(Ok(Reply::Result(result))) if era::is_input_required(result));
    let stored = ended.map(|ended| match running.is_forgotten() {
        true => Vec::new(),
        false => idempotency::stored_form(&running.target, ended),
    });
    let calls = request.relay.services.store.calls.clone();
    let settings = request.relay.settings().idempotency;
    let key = claim.key.id;
    // If the store is slow the caller gets the result all the same, and the write goes on.
    let storing = request.relay.work.spawn(async move {
        let written = match stored {
            // If the first write went through unnoticed, a second could undo the next round's claim.
            Some(stored) if has_next_round => calls.finish(key, stored, settings).await,
            Some(stored) => calls.finish_despite_outage(key, stored, settings).await,
            None => calls.release(key, claim.follows, settings).await,
        };
        if let Err(error) = written {
            tracing::warn!("a retry of an idempotent call won't learn how it ended: {error}");
        }
    });
    let _ = timeout(STORE_TIMEOUT, storing).await;
}

/// Returns whether this request is the one that may send the call.
async fn take_key(
    request: &RequestContext,
    claim: &Claim,
    max_call_time: Duration,
) -> Result<bool, Failure> {
    let calls = request.relay.services.store.calls.clone();
    let settings = request.relay.settings().idempotency;
    let owner = request.caller.id.owner();
    let (key, fingerprint, follows) = (claim.key.id, claim.key.fingerprint, claim.follows.clone());
    let (sender, claimed) = oneshot::channel();
    request.relay.work.spawn(async move {
        let claimed = calls
            .claim(
                key,
                &owner,
                fingerprint,
                follows.clone(),
                max_call_time + settings.ttl,
            )
            .await;
        // A claim that comes too late for its call must not keep a retry from running.
        if let Err(Ok(true)) = sender.send(claimed) {
            let _ = calls.release(key, follows, settings).await;
        }
    });
    match timeout(STORE_TIMEOUT, claimed).await {
        Ok(Ok(claimed)) => claimed.map_err(|error| no_store(&error)),
        _ => Err(no_store(&"it did not answer in time")),
    }
}

fn different_call() -> RpcError {
    RpcError::invalid_params(
        "This idempotency key has been used with another tool, other arguments or other credentials.",
    )
}

fn no_result() -> Failure {
    let cause = "a call with this idempotency key has been sent and has no result; it is running in another process, or was when that ended";
    Failure::disconnected(Outcome::Unknown, cause)
}

/// This attempt is not sent, but an earlier one may have been. The error may name a path, so only
/// the log has it.
fn no_store(error: &dyn Display) -> Failure {
    tracing::warn!("a call with an idempotency key is not sent: {error}");
    let cause = "the state store is unavailable, so the proxy can't tell whether this idempotency key has been used; \
        the same request is safe to repeat";
    Failure::new(FailureCode::ServerUnavailable, Outcome::Unknown, cause).retry_after(RETRY_AFTER)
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
