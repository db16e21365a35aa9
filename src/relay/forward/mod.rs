//! The server's edge of a request: lease a session, send at most once, and wait for the reply.

mod deadline;
mod describe;
mod forwarder;
mod links;
mod reset;
mod roots;
mod rounds;
mod verify;

pub use self::deadline::Stop;
use self::forwarder::Forwarder;
pub use self::forwarder::Outbound;
pub use self::verify::CalledTool;
use super::context::RequestContext;
use super::error::{CallError, RequestError};
use crate::backend::Exchange;
use crate::caller::Users;
use crate::catalog::{Binding, Entry, sign_in_tool};
use crate::wire::{Era, Failure, Json, Object, Outcome, Reply, era};

/// How many cancelled calls are listened for at once. Each may hold a connection to its server.
const MAX_LATE_REPLIES: usize = 128;

pub struct Answer {
    pub reply: Reply,
    /// For the id of a task that the reply announces.
    pub task_home: Option<u64>,
}

/// Sends a request to a server, and returns a reply that the client's era can take.
pub async fn send(
    request: &RequestContext,
    mut outbound: Outbound<'_>,
) -> Result<Answer, CallError> {
    let takes_questions =
        request.caller.era() == Era::Modern && request.method.allows_input_required();
    if takes_questions {
        links::check_answers(&outbound.params)?;
    }
    request.prepare_meta(&mut outbound.params);
    let pass = outbound.binding.entry.controls.pause.try_pass();
    let mut forwarder = Forwarder::new(request, outbound);
    let pass = match pass {
        Some(pass) => pass,
        None => Box::pin(forwarder.wait_out_pause()).await?,
    };
    let sent = forwarder.send_once().await;
    if let Some(exchange) = forwarder.take_cancelled() {
        // Most servers never answer a cancelled call, so this wait must hold nothing up.
        drop((forwarder, pass));
        let late = Box::pin(late_answer(request, *exchange)).await;
        return late.ok_or_else(|| Stop::Cancelled.failure(Outcome::Unknown).into());
    }
    let sent = sent.map_err(|error| match error {
        CallError::Failed(failure) if failure.wants_sign_in => {
            // The user's list must now offer her the tool for signing in.
            let user = Users::One(request.owner());
            request.relay.catalog.credentials_changed(&user);
            with_sign_in_link(request, &forwarder.outbound.binding.entry, failure).into()
        }
        error => error,
    });
    let reply = match sent? {
        Reply::Result(result)
            if request.caller.era() == Era::Legacy && era::is_input_required(&result) =>
        {
            Box::pin(rounds::run_for_legacy_client(&mut forwarder, result)).await?
        }
        error @ Reply::Error(_) if takes_questions => {
            links::as_question(&error, &request.caller).unwrap_or(error)
        }
        reply => reply,
    };
    Ok(forwarder.finish(reply))
}

/// Only a success counts, since an error may well be the cancellation's own doing.
async fn late_answer(request: &RequestContext, exchange: Exchange) -> Option<Answer> {
    let _permit = request
        .relay
        .late_replies
        .try_acquire(request.owner(), MAX_LATE_REPLIES)?;
    let result = exchange.reply().await.ok()?.into_result().ok()?;
    let is_success = era::has_tool_output(&result) && result.get("isError") != Some(Json::TRUE);
    is_success.then(|| Answer {
        reply: Reply::Result(result),
        task_home: None,
    })
}

/// Sends a request other than a tool call.
pub async fn send_plain(
    request: &RequestContext,
    binding: &Binding,
    params: Object,
) -> Result<Reply, RequestError> {
    let outbound = Outbound {
        binding,
        params,
        headers: &binding.forwarded_headers(&request.caller.headers),
        tool: None,
    };
    let answer = send(request, outbound).await;
    answer
        .map(|answer| answer.reply)
        .map_err(|error| match error {
            CallError::Invalid(error) => error.into(),
            CallError::Failed(failure) | CallError::Declined(failure) => {
                RequestError::failed(binding.entry.name(), failure)
            }
        })
}

/// Adds to a failure how its user can sign in to the server.
pub fn with_sign_in_link(
    request: &RequestContext,
    server: &Entry,
    mut failure: Failure,
) -> Failure {
    let catalog = &request.relay.catalog;
    let account = catalog.account(server, Some(request.owner()));
    if let Ok(link) = account.and_then(|account| account.link(None)) {
        let tool = sign_in_tool(&server.config);
        failure.cause += &format!(
            ". Ask the user to open {link} and sign in. Then call {tool} with the code that they are shown"
        );
        failure.sign_in_url = Some(link.as_str().into());
    }
    failure
}
