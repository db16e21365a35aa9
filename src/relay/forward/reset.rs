//! What becomes of a call whose caller has lost the session that she used before.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::verify::CalledTool;
use crate::catalog::{Binding, Lease, is_marked_destructive};
use crate::config::OnReset;
use crate::relay::context::RequestContext;
use crate::relay::resets::SessionUse;
use crate::telemetry::metrics::Eviction;
use crate::wire::{Failure, FailureCode, Object, Outcome, Reply};

const JOINING_TIME: Duration = Duration::from_secs(1);

/// Refuses a call that must not run on a blank session. Any other gets a notice with its result.
pub async fn enter(
    request: &RequestContext,
    binding: &Binding,
    lease: &Lease,
    tool: CalledTool<'_>,
    params: &Object,
) -> Result<SessionUse, Failure> {
    if request.relay.services.is_outsider.load(Relaxed) {
        let cause = "without its store, the proxy can't tell which replica holds your session";
        return Err(Failure::unavailable(cause).retry_after(JOINING_TIME));
    }
    let session_use = request
        .relay
        .resets
        .enter(&request.caller, binding, lease)
        .await;
    request.history.get_or_init(|| session_use.record.clone());
    let began = request.record.get().map(|record| record.began);
    let Some(cause) = session_use.loss_unknown_at(began) else {
        return Ok(session_use);
    };
    let must_refuse = binding.entry.config.on_reset == OnReset::Refuse
        || is_marked_destructive(&tool.route.item.definition.object().unwrap_or_default())
        || request.caller.hides_notices(params);
    if !must_refuse {
        return Ok(session_use);
    }
    match request.informs_caller() {
        true => session_use.refused(),
        false => session_use.not_sent(),
    }
    let cause = format!("{cause}. Set up again what this call relies on");
    Err(Failure::not_sent(FailureCode::SessionReset, cause))
}

/// A call that goes down with its session tells its caller so, and no notice follows.
pub async fn leave(
    request: &RequestContext,
    session_use: SessionUse,
    lease: &Lease,
    mut result: Result<Reply, Failure>,
) -> Result<Reply, Failure> {
    match &mut result {
        Err(failure) if failure.outcome == Outcome::NotSent => session_use.not_sent(),
        Err(failure) if lease.is_lost() => {
            if request.informs_caller() {
                session_use.went_down();
            }
            if lease.trace().end() == Some(Eviction::Memory) {
                failure.cause += ", as it took more memory than there was";
            }
            failure.cause += ". The session is gone, with all that earlier calls had set up in it";
        }
        _ => session_use.saved().await,
    }
    result
}
