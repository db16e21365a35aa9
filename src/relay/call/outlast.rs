//! A step of a call with no idempotency key: keep it when it outlasts its caller's patience, so that
//! the same call again gets its result and doesn't run it twice. `rejoin` answers that retry.
//!
//! Most calls end in time. So a call runs in its request's own task, unless it has a `detachAfter`,
//! and is shared only at the moment that its caller leaves.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::authorize::BoundCall;
use super::record::CallRecorder;
use super::rejoin::{self, ClaimGuard};
use crate::catalog::Route;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::ImpliedKey;
use crate::relay::shared::{Claim, SharedCall, Sharing, Waiter, no_room};
use crate::wire::{Failure, Json, Outcome, Priority, Reply, SMALL_MESSAGE_BYTES};

/// The steps that follow this one.
type Work = BoxFuture<'static, Result<Reply, CallError>>;

pub async fn run(
    request: &Arc<RequestContext>,
    call: Box<BoundCall>,
    recorder: &mut CallRecorder,
) -> Result<Reply, CallError> {
    let (route, arguments) = (call.route.clone(), call.arguments());
    let detach_after = request.detach_after(&route, &call.params);
    let own_request = request.clone();
    let work = async move { super::check_and_execute(&own_request, call, None).await };
    let mut guard = WorkGuard {
        request,
        recorder,
        route,
        arguments,
        work: Some(Box::pin(work)),
    };
    match detach_after {
        None => guard.run_in_place().await,
        Some(patience) => Box::pin(guard.run_detachable(patience)).await,
    }
}

/// Holds a call that runs in its request's task. If it is dropped meanwhile, its caller has cancelled.
struct WorkGuard<'a> {
    request: &'a Arc<RequestContext>,
    recorder: &'a mut CallRecorder,
    route: Route,
    /// As the caller gave them. A hook may send others.
    arguments: Json,
    work: Option<Work>,
}

impl WorkGuard<'_> {
    fn key(&self) -> ImpliedKey {
        let Route { server, item } = &self.route;
        ImpliedKey::new(
            &self.request.caller,
            &item.name,
            &self.arguments,
            &server.config,
        )
    }

    async fn run_in_place(&mut self) -> Result<Reply, CallError> {
        let mut has_hung_up = false;
        while let Some(work) = &mut self.work {
            tokio::select! {
                biased;
                result = work => {
                    self.work = None;
                    return result;
                }
                _ = self.request.hung_up.wait(), if !has_hung_up => has_hung_up = true,
            }
            if !self.route.item.is_repeatable()
                && let Some((claim, _)) = self.share(self.key(), None)
            {
                self.request.relay.left_calls.leave(claim);
            }
        }
        Err(rejoin::hung_up())
    }

    async fn run_detachable(&mut self, patience: Duration) -> Result<Reply, CallError> {
        let (request, key) = (self.request, self.key());
        if !self.route.item.is_repeatable()
            && let Some(began) = request.relay.detached_calls.take_orphan(&key).await
        {
            return Err(rejoin::orphaned(began));
        }
        let (claim, waiter) = self.share(key, Some(patience)).ok_or_else(no_room)?;
        let began = self.recorder.record().began;
        ClaimGuard::new(request, claim).wait(waiter, began).await
    }

    /// Moves the work to a task of its own, if there is room for one more.
    fn share(
        &mut self,
        key: ImpliedKey,
        detach_after: Option<Duration>,
    ) -> Option<(Claim, Waiter)> {
        let request = self.request;
        let sharing = detach_after.map_or(Sharing::Abandoned, |_| Sharing::Detachable);
        let id = std::array::from_fn(|_| fastrand::u8(..));
        let record = self.recorder.record().clone();
        let call = SharedCall::new(
            id,
            sharing,
            &self.route,
            &request.caller,
            record,
            detach_after,
        );
        request.relay.running_calls.enter(&call).ok()?;

        let waiter = request.wait_for(&call);
        let (claim, unwanted) = Claim::new(call.clone(), key);
        let task = SharedRun {
            request: request.clone(),
            call,
            unwanted,
        };
        let delays_drain = request.relay.work.token();
        let running = task.run(self.work.take()?, self.recorder.hand_over(), delays_drain);
        tokio::spawn(running.in_current_span());
        Some((claim, waiter))
    }
}

impl Drop for WorkGuard<'_> {
    fn drop(&mut self) {
        if self.work.is_some()
            && self.recorder.record().progress().was_sent()
            && !self.route.item.is_repeatable()
            && let Some((claim, _)) = self.share(self.key(), None)
        {
            rejoin::cancel(self.request, claim);
        }
    }
}

/// The task of a shared call.
struct SharedRun {
    request: Arc<RequestContext>,
    call: Arc<SharedCall>,
    /// Cancelled when its claim is gone.
    unwanted: CancellationToken,
}

impl SharedRun {
    async fn run(self, mut work: Work, recorder: CallRecorder, delays_drain: TaskTrackerToken) {
        let call = &self.call;
        let ended = tokio::select! {
            biased;
            result = &mut work => Some(result),
            () = call.cancelled.cancelled() => None,
            () = self.unwanted.cancelled() => None,
        };
        self.request.relay.running_calls.leave(&call.id);
        // A call that was cancelled is recorded as that, unless it has its reply already.
        match &ended {
            Some(result) if result.is_ok() || !call.cancelled.is_cancelled() => {
                recorder.finish(result.clone());
            }
            _ => drop(recorder),
        }
        drop(delays_drain);

        let was_sent = call.record.progress().was_sent();
        let result = match ended {
            Some(result) => Some(result),
            // The server may reply all the same.
            None if was_sent => self.unwanted.run_until_cancelled(work).await,
            None => Some(Err(Stop::Cancelled.failure(Outcome::NotSent).into())),
        };
        if let Some(result) = result {
            call.finish(result.and_then(|reply| self.fit_to_wait(reply)));
        }
    }

    /// A result that nobody is waiting for may stay for minutes.
    fn fit_to_wait(&self, reply: Reply) -> Result<Reply, CallError> {
        let Reply::Result(result) = &reply else {
            return Ok(reply);
        };
        if self.request.is_awaited() {
            return Ok(reply);
        }
        if result.size() <= SMALL_MESSAGE_BYTES {
            // It is a part of a much larger buffer.
            let copy = result.to_json().detached().object();
            return Ok(copy.map_or(reply, Reply::Result));
        }
        let memory = &self.request.relay.services.memory;
        let room = memory.check(&self.call.caller.account(), Priority::Request);
        room.map_err(Failure::too_large)?;
        Ok(reply)
    }
}
