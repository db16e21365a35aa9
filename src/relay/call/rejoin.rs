//! A step of a call with no idempotency key: if its caller has left the same call earlier, answer
//! from what has become of that one.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use humantime::{format_duration, format_rfc3339_seconds};

use super::inspect::has_result_hooks;
use super::record::CallRecorder;
use super::tool_call::ToolCall;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::idempotency::{header_values, implied_id};
use crate::relay::shared::{Claim, SharedCall, Waiter};
use crate::telemetry::record::Stage;
use crate::wire::notice::{self, NoticeCode};
use crate::wire::{Era, Failure, FailureCode, Json, Object, Outcome, Reply, era};

/// `None` if the call is a new one.
pub async fn rejoin(
    request: &Arc<RequestContext>,
    call: &ToolCall,
    recorder: &mut CallRecorder,
) -> Option<Result<Reply, CallError>> {
    if let Some(client) = &request.caller.client {
        client.settle_cancellations().await;
    }
    if !request.relay.left_calls.has_any_of(&request.owner()) {
        return None;
    }
    let claim = match find_claim(request, call)? {
        Ok(claim) => claim,
        Err(error) => return Some(Err(error)),
    };
    recorder.set_target(claim.call.target.clone());
    recorder.set_joined(&claim.call.record);
    request.enter_stage(Some(Stage::Server));
    let began = recorder.record().began;
    Some(Box::pin(ClaimGuard::new(request, claim).answer(&call.params, began)).await)
}

fn find_claim(request: &RequestContext, call: &ToolCall) -> Option<Result<Claim, CallError>> {
    let (left_calls, caller, owner) = (&request.relay.left_calls, &request.caller, request.owner());
    let arguments = call.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT);
    let id = implied_id(caller, &call.name, &arguments);
    let values_for = |claim: &Claim| header_values(caller, &claim.call.config);
    let take = |fits: &dyn Fn(&Claim) -> bool| {
        let mut claims = std::iter::from_fn(|| left_calls.take(&owner, id, fits));
        claims.find(|claim| !is_void(&claim.call))
    };
    if let Some(claim) = take(&|claim| claim.key.values == values_for(claim)) {
        return Some(Ok(claim));
    }
    // Only the values tell unnamed callers apart. A named user's may name another account, or be a
    // token that has been renewed. So she gets neither that result nor, unwarned, a second run.
    let is_unwarned = |claim: &Claim| owner.is_named() && claim.warned != Some(values_for(claim));
    let mut claim = take(&is_unwarned)?;
    claim.warned = Some(values_for(&claim));
    let failure = not_repeated(began_at(&claim.call), "with other values in its headers");
    left_calls.leave(claim);
    Some(Err(failure))
}

/// Holds a claim while a request waits. If it is dropped meanwhile, its caller has cancelled.
pub struct ClaimGuard<'a> {
    request: &'a RequestContext,
    call: Arc<SharedCall>,
    claim: Option<Claim>,
}

impl<'a> ClaimGuard<'a> {
    pub fn new(request: &'a RequestContext, claim: Claim) -> Self {
        Self {
            request,
            call: claim.call.clone(),
            claim: Some(claim),
        }
    }

    /// Answers a retry that came at `began`.
    async fn answer(mut self, params: &Object, began: Instant) -> Result<Reply, CallError> {
        let (request, call) = (self.request, self.call.clone());
        let mut result = match call.result() {
            Some(Ok(Reply::Result(result))) if era::has_tool_output(&result) => result,
            Some(Ok(reply)) => return self.use_up(Ok(reply)).await,
            _ if call.cancelled.is_cancelled() => return self.use_up(Err(given_up(&call))).await,
            Some(Err(error)) => return self.use_up(Err(error)).await,
            None => return self.wait(request.wait_for(&call), began).await,
        };

        let when = when(began_at(&call));
        let earlier = format!("the same call was made {when}, and has ended since");
        let would_hide_notice =
            result.has(era::STRUCTURED_CONTENT) && request.caller.hides_notices(params);
        if let Some(mut claim) = self
            .claim
            .take_if(|it| would_hide_notice && !it.is_announced)
        {
            claim.is_announced = true;
            request.relay.left_calls.leave(claim);
            return Err(Failure::new(FailureCode::EarlierCall, Outcome::Unknown, earlier).into());
        }
        let text = format!(
            "{earlier}. This is its result; nothing ran now. Calling again runs the tool anew."
        );
        notice::add(&mut result, NoticeCode::EarlierCall, &text);
        self.use_up(Ok(Reply::Result(result))).await
    }

    /// Waits for the call, for a request that came at `began`. Only its result uses the claim up.
    pub async fn wait(mut self, mut waiter: Waiter, began: Instant) -> Result<Reply, CallError> {
        let (request, call) = (self.request, self.call.clone());
        // A legacy client's questions stay open after the request that they came with.
        let is_legacy = request.caller.era() == Era::Legacy;
        let client = request.caller.client.as_ref().filter(|_| is_legacy);
        let client = client.map(|it| it.id);
        let asked = self.claim.as_ref().and_then(|claim| claim.asked);
        if let Some((_, number)) = asked.filter(|(asked, _)| Some(*asked) == client) {
            waiter.last_asked = number;
        }
        let shows_progress = !has_result_hooks(&request.snapshot.settings);
        let (answer, is_heard) = tokio::select! {
            biased;
            () = call.cancelled.cancelled() => (given_up(&call), true),
            _ = request.hung_up.wait() => (hung_up(), false),
            result = waiter.result() => return self.use_up(result).await,
            failure = call.detached(began, shows_progress) => {
                self.mark_detached().await;
                (failure.into(), true)
            }
        };
        if let Some(mut claim) = self.claim.take() {
            claim.asked = client.filter(|_| is_heard).zip(Some(waiter.last_asked));
            request.relay.left_calls.leave(claim);
        }
        Err(answer)
    }

    /// The caller is about to be promised that calling again is safe, and this process may be gone
    /// by then.
    async fn mark_detached(&mut self) {
        if let Some(claim) = &mut self.claim
            && !self.call.target.tool.is_repeatable()
        {
            claim.is_marked = true;
            let detached_calls = &self.request.relay.detached_calls;
            detached_calls.mark(&claim.key, began_at(&self.call)).await;
        }
    }

    /// From now on, the same call is a new one.
    async fn use_up(mut self, result: Result<Reply, CallError>) -> Result<Reply, CallError> {
        if let Some(claim) = self.claim.as_ref().filter(|claim| claim.is_marked) {
            self.request.relay.detached_calls.unmark(&claim.key).await;
        }
        self.claim = None;
        result
    }
}

impl Drop for ClaimGuard<'_> {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take() {
            cancel(self.request, claim);
        }
    }
}

/// Cancels a call, and keeps it if the same call must be told of that.
pub fn cancel(request: &RequestContext, claim: Claim) {
    claim.call.cancelled.cancel();
    if !is_void(&claim.call) {
        request.relay.left_calls.leave(claim);
    }
}

/// Whether the same call had better run anew than be told of this one.
fn is_void(call: &SharedCall) -> bool {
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
        _ => {
            is_cancelled && (call.target.tool.is_repeatable() || !call.record.progress().was_sent())
        }
    }
}

fn began_at(call: &SharedCall) -> SystemTime {
    SystemTime::now() - call.record.began.elapsed()
}

fn when(began: SystemTime) -> String {
    let seconds = began.elapsed().unwrap_or_default().as_secs();
    let ago = format_duration(Duration::from_secs(seconds));
    format!("{ago} ago, at {}", format_rfc3339_seconds(began))
}

fn given_up(call: &SharedCall) -> CallError {
    not_repeated(began_at(call), "and was given up with no reply")
}

/// For a call that another process has detached.
pub fn orphaned(began: SystemTime) -> CallError {
    not_repeated(began, "through a proxy that has been stopped or replaced")
}

/// Says that the same call may have run, and `why` its result can't be had.
fn not_repeated(began: SystemTime, why: &str) -> CallError {
    let when = when(began);
    let cause = format!(
        "the same call was made {when}, {why}. Nothing ran now, and calling again runs the tool"
    );
    Failure::new(FailureCode::ToolTimeout, Outcome::Unknown, cause).into()
}

/// Nobody reads this.
pub fn hung_up() -> CallError {
    Failure::new(
        FailureCode::StillRunning,
        Outcome::Unknown,
        "its caller hung up",
    )
    .into()
}
