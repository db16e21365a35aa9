//! A step of a call with an idempotency key: run the rest of it once, in a task of its own.
//!
//! Every request with the key, the first one included, only waits for that task. The task has the
//! call's record, so that says how the call ended, whoever was still waiting. The key is on disk
//! before the call is sent, and the result before it is returned.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::authorize::BoundCall;
use super::deduplicate::{NewKey, join, wait_for};
use super::record::CallRecorder;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::{self, Earlier, IdempotencyKey, STORE_TIMEOUT};
use crate::relay::shared::{NotEntered, SharedCall, Sharing, no_room};
use crate::store::StoreError;
use crate::store::calls::Claim;
use crate::wire::{Failure, Outcome, Reply};

/// The key's part in the call.
pub struct KeyedRun {
    new_key: NewKey,
    running: Arc<SharedCall>,
    /// How long the key is taken for at a time.
    lifetime: Duration,
    /// Set once the key has been taken.
    claim: Option<Claim>,
}

pub async fn run_once(
    request: &Arc<RequestContext>,
    new_key: NewKey,
    call: Box<BoundCall>,
    recorder: &mut CallRecorder,
) -> Result<Reply, CallError> {
    let running = SharedCall::new(
        new_key.key.id,
        Sharing::Keyed(new_key.key.fingerprint),
        &call.route,
        &request.caller,
        recorder.record().clone(),
        request.detach_after(&call.route, &call.params),
    );
    match request.relay.running_calls.enter(&running) {
        Ok(()) => {}
        Err(NotEntered::Running(other)) => {
            return join(request, &new_key.key, &other, recorder).await;
        }
        Err(NotEntered::NoRoom) => return Err(no_room().into()),
    }
    let config = &call.binding.entry.config;
    let run = KeyedRun {
        new_key,
        running: running.clone(),
        lifetime: config.max_call_time + request.snapshot.settings.idempotency.ttl,
        claim: None,
    };
    let waiter = request.wait_for(&running);
    let task = run.run(request.clone(), call, recorder.hand_over());
    request.relay.work.spawn(task.in_current_span());
    wait_for(request, &running, waiter, recorder).await
}

impl KeyedRun {
    async fn run(
        mut self,
        request: Arc<RequestContext>,
        call: Box<BoundCall>,
        recorder: CallRecorder,
    ) {
        let running = self.running.clone();
        let mut result = tokio::select! {
            biased;
            () = running.cancelled_before_begun() => Err(Stop::Cancelled.failure(Outcome::NotSent).into()),
            result = super::check_and_execute(&request, call, Some(&mut self)) => result,
        };
        result = match result {
            Err(CallError::Declined(failure)) => {
                let declined = ready(Err(self.declined(failure)));
                self.with_key(&request, declined).await
            }
            // The key may have been used since it was looked up, and then `not_sent` would be untrue.
            Err(CallError::Failed(failure)) if !running.has_begun() => {
                result_elsewhere(&request, &self.new_key.key, failure).await
            }
            result => result,
        };

        // Until the store has been offered the call's end, its retries are answered from here.
        let is_waiting_for_store = {
            let mut storing = pin!(async {
                let is_waiting = self.store(&request, &result).await.is_err();
                request.relay.running_calls.leave(&self.new_key.key.id);
                is_waiting
            });
            let in_time = timeout(STORE_TIMEOUT, &mut storing).await;
            // A call that its caller has cancelled is recorded as that, unless it got its reply after all.
            match result.is_err() && running.cancelled.is_cancelled() {
                true => drop(recorder),
                false => drop(recorder.finish(result.clone())),
            }
            running.finish(result.clone());
            match in_time {
                Ok(is_waiting) => is_waiting,
                Err(_) => storing.await,
            }
        };
        // The reply and the request count against a budget that other tenants need too.
        if let Some(claim) = self.claim.take().filter(|_| is_waiting_for_store) {
            let calls = request.relay.services.store.calls.clone();
            let settings = request.snapshot.settings.idempotency;
            drop((self, running, request, result));
            report(calls.finish_later(&claim, settings).await);
        }
    }

    /// A retry of the first round is told of a later round's refusal too, and that round has run.
    fn declined(&self, mut failure: Failure) -> CallError {
        if self.new_key.follows.is_some() {
            failure.outcome = Outcome::Unknown;
        }
        CallError::Declined(failure)
    }

    /// Does `work` if the key can be taken, and holds the key meanwhile.
    pub async fn with_key(
        &mut self,
        request: &RequestContext,
        work: impl Future<Output = Result<Reply, CallError>>,
    ) -> Result<Reply, CallError> {
        self.running.begin();
        let NewKey { key, follows } = &self.new_key;
        let (follows, lifetime) = (follows.clone(), self.lifetime);
        let claim = Claim::new(key.id, &request.owner(), key.fingerprint, follows, lifetime);
        if !take_key(request, claim.clone()).await? {
            return result_elsewhere(request, key, idempotency::no_result()).await;
        }
        let calls = &request.relay.services.store.calls;
        tokio::select! {
            result = work => result,
            never = calls.keep_renewed(self.claim.insert(claim), self.lifetime) => match never {},
        }
    }

    /// Stores how the call has ended, or frees the key if a retry should run. After an error, its
    /// result has been left to wait for the store.
    async fn store(
        &self,
        request: &RequestContext,
        result: &Result<Reply, CallError>,
    ) -> Result<(), StoreError> {
        let Some(claim) = &self.claim else {
            return Ok(());
        };
        let kept = match result {
            Ok(reply) => Some(Ok(reply)),
            Err(CallError::Declined(failure)) => Some(Err(failure)),
            Err(CallError::Failed(failure)) if failure.outcome == Outcome::Unknown => {
                Some(Err(failure))
            }
            Err(_) => None,
        };
        let calls = &request.relay.services.store.calls;
        let settings = request.snapshot.settings.idempotency;
        let stored = match kept {
            Some(kept) => idempotency::stored_form(&self.running.target, kept),
            None => {
                report(calls.release(claim, settings).await.map(|()| true));
                return Ok(());
            }
        };
        let written = calls
            .finish(claim, &request.owner(), stored, settings)
            .await;
        written.map(|was_open| report(Ok(was_open)))
    }
}

/// `Ok` says whether the key's row was still open.
fn report(written: Result<bool, StoreError>) {
    match written {
        Ok(true) => {}
        Ok(false) => tracing::info!("a keyed call has ended, but its key's row was no longer open"),
        Err(error) => tracing::warn!("a retry of a keyed call won't learn how it ended: {error}"),
    }
}

/// Returns whether this request is the one that may send the call.
async fn take_key(request: &RequestContext, claim: Claim) -> Result<bool, Failure> {
    let calls = request.relay.services.store.calls.clone();
    let settings = request.snapshot.settings.idempotency;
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
