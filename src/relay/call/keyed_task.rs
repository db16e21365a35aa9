//! The task in which a call with an idempotency key runs.
//!
//! The key is on disk before the call is sent, and the result before it is returned.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::authorize::AuthorizedCall;
use super::confirm::{Unconfirmed, confirm};
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{self, Earlier, IdempotencyKey, IdempotentCall, STORE_TIMEOUT};
use crate::store::calls::{Claim, ResultVersion};
use crate::wire::{Failure, Outcome, Reply};

/// A key under which a call is to be sent.
pub struct NewKey {
    pub key: IdempotencyKey,
    pub follows: Option<ResultVersion>,
}

/// What is left to write of a call that has ended.
struct Ending {
    claim: Claim,
    /// `None` frees the key for a retry.
    stored_result: Option<Vec<u8>>,
}

pub async fn run(
    request: RequestContext,
    new_key: NewKey,
    call: AuthorizedCall,
    running: Arc<IdempotentCall>,
) {
    let mut ending = None;
    let result = claim_and_execute(&request, &new_key, call, &running, &mut ending).await;

    // Until the store knows how the call has ended, its retries are answered from memory.
    let mut storing = pin!(async {
        if let Some(ending) = ending {
            store(&request, ending).await;
        }
        request.relay.running_calls.leave(&new_key.key.id);
    });
    let is_late = timeout(STORE_TIMEOUT, &mut storing).await.is_err();
    running.finish(result);
    if is_late {
        storing.await;
    }
}

/// Sets `ending` if the key has been claimed.
async fn claim_and_execute(
    request: &RequestContext,
    new_key: &NewKey,
    mut call: AuthorizedCall,
    running: &IdempotentCall,
    ending: &mut Option<Ending>,
) -> Result<Reply, CallError> {
    let NewKey { key, follows } = new_key;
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
            return result_elsewhere(request, key, failure).await;
        }
        decided => decided.map_err(Unconfirmed::into_failure),
    };
    running.begin();

    let lifetime =
        call.route.server.config.max_call_time + request.relay.settings().idempotency.ttl;
    let owner = request.caller.id.owner();
    let mut claim = Claim::new(key.id, &owner, key.fingerprint, follows.clone(), lifetime);
    if !take_key(request, claim.clone()).await? {
        return result_elsewhere(request, key, idempotency::no_result()).await;
    }
    let is_declined = confirmed.is_err();
    let result = match confirmed {
        Ok(confirmed) => tokio::select! {
            result = super::execute(request, call, confirmed, Some(running)) => result,
            never = request.relay.services.store.calls.keep_renewed(&mut claim, lifetime) => match never {},
        },
        // A retry of the first round is told this too, and that round has run.
        Err(failure) if follows.is_some() => Err(Failure {
            outcome: Outcome::Unknown,
            ..failure
        }
        .into()),
        Err(failure) => Err(failure.into()),
    };

    let kept = match &result {
        Ok(reply) => Some(Ok(reply)),
        Err(CallError::Failed(failure)) if failure.outcome == Outcome::Unknown || is_declined => {
            Some(Err(failure))
        }
        Err(_) => None,
    };
    let stored_result = kept.map(|kept| match running.is_forgotten() {
        true => Vec::new(),
        false => idempotency::stored_form(&running.target, kept),
    });
    *ending = Some(Ending {
        claim,
        stored_result,
    });
    result
}

/// Returns whether this request is the one that may send the call.
async fn take_key(request: &RequestContext, claim: Claim) -> Result<bool, Failure> {
    let calls = request.relay.services.store.calls.clone();
    let settings = request.relay.settings().idempotency;
    let (sender, claimed) = oneshot::channel();
    request.relay.work.spawn(async move {
        let claimed = calls.claim(&claim).await;
        let (is_granted, has_failed) = (matches!(claimed, Ok(true)), claimed.is_err());
        let is_too_late = sender.send(claimed).is_err();
        // A claim whose call is not sent must not keep a retry from running.
        if has_failed {
            calls.release_failed(&claim, settings).await;
        } else if is_granted && is_too_late {
            let _ = calls.release(&claim, settings).await;
        }
    });
    match timeout(STORE_TIMEOUT, claimed).await {
        Ok(Ok(claimed)) => claimed.map_err(|error| idempotency::no_store(&error)),
        _ => Err(idempotency::no_store(&"it did not answer in time")),
    }
}

/// Another process may have taken the key since it was looked up. If none has, the call fails with
/// `otherwise`.
async fn result_elsewhere(
    request: &RequestContext,
    key: &IdempotencyKey,
    otherwise: Failure,
) -> Result<Reply, CallError> {
    match idempotency::look_up(&request.relay.services.store.calls, key).await? {
        Earlier::Ended(replay) => Ok(replay.result?),
        Earlier::Different => Err(idempotency::different_call().into()),
        Earlier::Open => Err(idempotency::no_result().into()),
        Earlier::None { .. } => Err(otherwise.into()),
    }
}

async fn store(request: &RequestContext, ending: Ending) {
    let calls = &request.relay.services.store.calls;
    let settings = request.relay.settings().idempotency;
    let written = match ending.stored_result {
        Some(result) => calls.finish(&ending.claim, result, settings).await,
        None => calls.release(&ending.claim, settings).await.map(|()| true),
    };
    match written {
        Ok(true) => {}
        Ok(false) => tracing::warn!("a keyed call has ended, but its key's row was no longer open"),
        Err(error) => tracing::warn!("a retry of a keyed call won't learn how it ended: {error}"),
    }
}
