//! A step of a call with no idempotency key: keep it when it outlasts its caller's patience, so that
//! the same call again gets its result and doesn't run it twice.
//!
//! Most calls end in time. So a call runs in its request's own task, unless it has a `detachAfter`,
//! and is shared only at the moment that its caller leaves.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use humantime::{format_duration, format_rfc3339_seconds};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::authorize::BoundCall;
use super::record::CallRecorder;
use crate::catalog::Route;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::forward::Stop;
use crate::relay::idempotency::implied_key;
use crate::relay::shared::{Claim, SharedCall, Sharing, Waiter, no_room};
use crate::store::CallKey;
use crate::telemetry::record::Stage;
use crate::wire::notice::{self, NoticeCode};
use crate::wire::{
    Era, Failure, FailureCode, Json, Object, Outcome, Priority, Reply, SMALL_MESSAGE_BYTES, era,
};

/// The steps that follow this one.
type Work = BoxFuture<'static, Result<Reply, CallError>>;

pub async fn run(
    request: &Arc<RequestContext>,
    call: Box<BoundCall>,
    recorder: &mut CallRecorder,
) -> Result<Reply, CallError> {
    if let Some(client) = &request.caller.client {
        client.settle_cancellations().await;
    }
    let mut guard = CallGuard {
        request,
        recorder,
        route: call.route.clone(),
        arguments: call.arguments(),
        work: None,
        claim: None,
    };
    if let Some(claim) = guard.find_earlier() {
        return Box::pin(guard.return_to(claim, &call.params)).await;
    }
    let detach_after = request.detach_after(&call.route, &call.params);
    let own_request = request.clone();
    let work = async move { super::check_and_execute(&own_request, call, None).await };
    guard.work = Some(Box::pin(work));
    if detach_after.is_none() {
        return guard.run_in_place().await;
    }
    let (claim, waiter) = guard.share(detach_after).ok_or_else(no_room)?;
    Box::pin(guard.wait(claim, waiter)).await
}

/// One request's part in a call. If it is dropped while it has the work or the claim, its caller
/// has cancelled.
struct CallGuard<'a> {
    request: &'a Arc<RequestContext>,
    recorder: &'a mut CallRecorder,
    route: Route,
    /// As the caller gave them. A hook may send others.
    arguments: Json,
    work: Option<Work>,
    claim: Option<Claim>,
}

impl CallGuard<'_> {
    fn key(&self) -> CallKey {
        implied_key(&self.request.caller, &self.route, &self.arguments)
    }

    fn leave(&self, claim: Claim) {
        self.request.relay.left_calls.leave(self.key(), claim);
    }

    fn find_earlier(&self) -> Option<Claim> {
        let (left_calls, owner) = (&self.request.relay.left_calls, self.request.owner());
        if !left_calls.has_any_of(&owner) {
            return None;
        }
        let key = self.key();
        let mut claims = std::iter::from_fn(|| left_calls.take(&owner, key));
        claims.find(|claim| !is_void(&claim.call, &self.route))
    }

    async fn run_in_place(&mut self) -> Result<Reply, CallError> {
        while let Some(work) = &mut self.work {
            tokio::select! {
                biased;
                result = work => {
                    self.work = None;
                    return result;
                }
                () = self.request.hung_up.notified() => {}
            }
            if !self.route.is_repeatable()
                && let Some((claim, _)) = self.share(None)
            {
                self.leave(claim);
            }
        }
        Err(hung_up())
    }

    /// Moves the work to a task of its own, if there is room for one more.
    fn share(&mut self, detach_after: Option<Duration>) -> Option<(Claim, Waiter)> {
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
        let (claim, unwanted) = Claim::new(call.clone());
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

    /// The claim is used up only by the call's result.
    async fn wait(&mut self, claim: Claim, mut waiter: Waiter) -> Result<Reply, CallError> {
        // A legacy client's questions stay open after the request that they came with.
        let caller = &self.request.caller;
        let client = caller
            .client
            .as_ref()
            .filter(|_| caller.era() == Era::Legacy);
        let client = client.map(|it| it.id);
        if let Some((_, number)) = claim.asked.filter(|(asked, _)| Some(*asked) == client) {
            waiter.last_asked = number;
        }
        let call = self.claim.insert(claim).call.clone();
        let (answer, is_heard) = tokio::select! {
            biased;
            () = call.cancelled.cancelled() => (may_have_run(&call), true),
            () = self.request.hung_up.notified() => (hung_up(), false),
            result = waiter.result() => {
                self.claim = None;
                return result;
            }
            failure = call.detached(self.recorder.record().began) => (failure.into(), true),
        };
        if let Some(mut claim) = self.claim.take() {
            claim.asked = client.filter(|_| is_heard).zip(Some(waiter.last_asked));
            self.leave(claim);
        }
        Err(answer)
    }

    /// Answers a retry from what has become of the earlier call.
    async fn return_to(&mut self, mut claim: Claim, params: &Object) -> Result<Reply, CallError> {
        let (request, call) = (self.request, claim.call.clone());
        self.recorder.set_joined(&call.record);
        request.enter_stage(Some(Stage::Server));
        let mut result = match call.result() {
            Some(Ok(Reply::Result(result))) if era::has_tool_output(&result) => result,
            Some(Ok(reply)) => return Ok(reply),
            _ if call.cancelled.is_cancelled() => return Err(may_have_run(&call)),
            Some(Err(error)) => return Err(error),
            None => return self.wait(claim, request.wait_for(&call)).await,
        };

        let earlier = format!(
            "the same call was made {}, and has ended since",
            when(&call)
        );
        let would_hide_notice =
            result.has(era::STRUCTURED_CONTENT) && request.caller.hides_notices(params);
        if would_hide_notice && !std::mem::replace(&mut claim.is_announced, true) {
            self.leave(claim);
            return Err(Failure::new(FailureCode::EarlierCall, Outcome::Unknown, earlier).into());
        }
        let text = format!(
            "{earlier}. This is its result; nothing ran now. Calling again runs the tool anew."
        );
        notice::add(&mut result, NoticeCode::EarlierCall, &text);
        Ok(Reply::Result(result))
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        let is_worth_keeping =
            |it: &Self| it.recorder.record().progress().was_sent() && !it.route.is_repeatable();
        if self.work.is_some() && is_worth_keeping(self) {
            self.claim = self.share(None).map(|(claim, _)| claim);
        }
        if let Some(claim) = self.claim.take() {
            claim.call.cancelled.cancel();
            if !is_void(&claim.call, &self.route) {
                self.leave(claim);
            }
        }
    }
}

/// Whether the same call had better run anew than be told of this one.
fn is_void(call: &SharedCall, route: &Route) -> bool {
    use FailureCode::{Overloaded, RateLimited, ServerUnavailable, ToolTimeout};
    let is_cancelled = call.cancelled.is_cancelled();
    match call.result() {
        // Such a reason may have passed by now.
        Some(Err(CallError::Failed(failure))) if failure.outcome == Outcome::NotSent => {
            is_cancelled
                || matches!(
                    failure.code,
                    Overloaded | RateLimited | ServerUnavailable | ToolTimeout
                )
        }
        _ => is_cancelled && (route.is_repeatable() || !call.record.progress().was_sent()),
    }
}

fn when(call: &SharedCall) -> String {
    let elapsed = call.record.began.elapsed();
    let time = format_rfc3339_seconds(SystemTime::now() - elapsed);
    let ago = format_duration(Duration::from_secs(elapsed.as_secs()));
    format!("{ago} ago, at {time}")
}

fn may_have_run(call: &SharedCall) -> CallError {
    let cause = format!(
        "the same call was made {}, and was given up with no reply. Nothing ran now, and calling again runs the tool",
        when(call)
    );
    Failure::new(FailureCode::ToolTimeout, Outcome::Unknown, cause).into()
}

/// Nobody reads this.
fn hung_up() -> CallError {
    Failure::new(
        FailureCode::StillRunning,
        Outcome::Unknown,
        "its caller hung up",
    )
    .into()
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
