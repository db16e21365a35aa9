//! A modern server's `input_required`, for a legacy client.
//!
//! A modern server asks for input by ending the request and waiting for it to be sent again with
//! the answers. Each such request is a *round*. A legacy client knows nothing of rounds, so the
//! proxy asks it with ordinary server requests, and sends the next round itself.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::forwarder::Forwarder;
use crate::backend::InputState;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::wire::era::{self, INPUT_REQUESTS, INPUT_RESPONSES, REQUEST_STATE};
use crate::wire::{Failure, FailureCode, Json, Method, Object, Outcome, Reply};

const MAX_ROUNDS: u32 = 32;
/// The pause before a round with no answers in it grows by this much each time.
const POLL_STEP: Duration = Duration::from_millis(50);

/// `result` is the server's `input_required` result for the first round.
pub async fn run_for_legacy_client(
    forwarder: &mut Forwarder<'_>,
    mut result: Object,
) -> Result<Reply, Failure> {
    for round in 0..MAX_ROUNDS {
        let asking = ask_all(forwarder.request, &result, round);
        let answering = forwarder.deadline.limit(InputState::AwaitingAnswer, asking);
        let answers = answering.await;
        let answers = answers.map_err(|stop| forwarder.stopped(stop, Outcome::Unknown))??;
        forwarder.deadline.restart();

        let params = &mut forwarder.outbound.params;
        params.retain(|key| key != INPUT_RESPONSES && key != REQUEST_STATE);
        if !answers.is_empty() {
            params.set(INPUT_RESPONSES, answers);
        }
        if let Some(state) = result.get(REQUEST_STATE) {
            params.set(REQUEST_STATE, state);
        }
        result = match forwarder.send_once().await.map_err(after_first_round)? {
            Reply::Result(result) if era::is_input_required(&result) => result,
            reply => return Ok(reply),
        };
    }
    let cause = format!("it still wants input after {MAX_ROUNDS} rounds");
    Err(Failure::disconnected(Outcome::Unknown, cause))
}

/// The first round has run, so no later failure may say that nothing was sent.
fn after_first_round(error: CallError) -> Failure {
    let CallError::Failed(failure) = error else {
        return Failure::disconnected(Outcome::Unknown, "it changed its protocol during the call");
    };
    if failure.outcome == Outcome::Unknown || failure.code == FailureCode::ToolTimeout {
        return Failure {
            outcome: Outcome::Unknown,
            ..failure
        };
    }
    Failure::disconnected(Outcome::Unknown, failure.cause)
}

/// Asks all of a round's input requests at once, and returns the answers under the same keys.
async fn ask_all(request: &RequestContext, result: &Object, round: u32) -> Result<Object, Failure> {
    let input_requests = result.object(INPUT_REQUESTS).unwrap_or_default();
    if input_requests.is_empty() {
        // The server only wants to be asked again later.
        tokio::time::sleep(POLL_STEP * round).await;
    }
    let asked = input_requests.entries().map(|(_, json)| ask(request, json));
    let answers = try_join_all(asked).await?;

    let mut responses = Object::default();
    for (key, answer) in input_requests.keys().zip(answers) {
        responses.push(key, answer);
    }
    Ok(responses)
}

/// A round has no way to carry an error, so a request that the client can't answer ends the call.
async fn ask(request: &RequestContext, input_request: Json) -> Result<Object, Failure> {
    let input_request = input_request.object().unwrap_or_default();
    let method = input_request.str("method").unwrap_or_default();
    let method = method.parse().unwrap_or(Method::Other(String::new()));
    let params = input_request.object("params").unwrap_or_default();

    let answer = request.ask_client(method, params.into_owned()).await;
    answer.into_result().map_err(|error| {
        let cause = format!("its question went unanswered: {error}");
        Failure::disconnected(Outcome::Unknown, cause)
    })
}
