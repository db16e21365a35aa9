//! What an HTTP error status says about whether a request ran.

use std::time::Duration;

use http::StatusCode;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};

use super::{Http, Variant};
use crate::backend::channel::Channel;
use crate::http::client::Response;
use crate::wire::{ErrorCode, Failure, FailureCode, Message, Outcome, Reply};

/// How servers word a 400 for a session that they don't know.
const LOST_SESSION_PHRASES: [&str; 8] = [
    "no valid session",
    "invalid session",
    "missing session",
    "unknown session",
    "session not found",
    "session expired",
    "mcp-session-id",
    "server not initialized",
];
/// How much of a body is searched for those phrases.
const MAX_SEARCHED_BYTES: usize = 1024;
/// The wait after a 429 that has no usable `Retry-After`.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
/// The codes with which a transport refuses a request before any method sees it.
const TRANSPORT_ERRORS: [ErrorCode; 3] = [
    ErrorCode(-32000),
    ErrorCode(-32001),
    ErrorCode::INVALID_REQUEST,
];

/// Turns a response with an error status into a failure. Returns `Ok` instead if the body held the
/// server's own reply to `request`, which is then in the request's mailbox.
pub async fn interpret(
    channel: &Channel,
    http: &Http,
    response: Response,
    request: Option<u64>,
) -> Result<(), Failure> {
    let status = response.status;
    let challenge = response.headers.get(WWW_AUTHENTICATE).cloned();
    let retry_after = retry_after(&response);
    // A body that is unreadable or too large counts as empty.
    let body = response
        .read(channel.reserve())
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    // A stray reply is one that does not carry the request's id.
    let (own, stray) = match Message::parse(body.clone()) {
        Ok(Message::Response { id, reply }) if request.is_some() && id.as_own_id() == request => {
            (Some((id, reply)), None)
        }
        Ok(Message::Response { reply, .. }) => (None, Some(reply)),
        _ => (None, None),
    };

    let has_session = http.session_id.get().is_some()
        || (http.variant == Variant::Sse && http.endpoint.get().is_some());
    if has_session && is_lost_session(status, &body, own.as_ref().map(|(_, reply)| reply)) {
        channel.mark_lost();
        return Err(Failure::session_lost("it no longer knows the session"));
    }
    let wants_sign_in = status == StatusCode::UNAUTHORIZED
        || (status == StatusCode::FORBIDDEN && (own.is_none() || challenge.is_some()));
    if wants_sign_in {
        let advice =
            "give it credentials in `headers`, or set `oauth: true` and run `mcp-sidecar login`";
        return Err(match &channel.connector.tokens {
            Some(tokens) => tokens.record_refusal(challenge.as_ref()).await,
            None => Failure::not_sent(
                FailureCode::AuthRequired,
                format!("it answered {status}; {advice}"),
            ),
        });
    }
    if let Some((id, reply)) = own {
        channel.router.finish(&id, Ok(reply));
        return Ok(());
    }
    Err(status_failure(
        channel,
        http,
        status,
        &body,
        stray,
        retry_after,
    ))
}

/// Reads a `Retry-After` header that is given in seconds.
fn retry_after(response: &Response) -> Duration {
    let seconds = response
        .headers
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    match seconds {
        Some(seconds) => Duration::from_secs(seconds.into()),
        None => DEFAULT_RETRY_AFTER,
    }
}

/// Returns the failure for an error status that came without a reply to the request. Marks the
/// channel as lost if a legacy server may have taken a modern server's place.
fn status_failure(
    channel: &Channel,
    http: &Http,
    status: StatusCode,
    body: &[u8],
    stray_reply: Option<Reply>,
    retry_after: Duration,
) -> Failure {
    // The next handshake will find out whether the server has been replaced by a legacy one.
    let may_be_replaced = http.is_modern()
        && channel.is_established()
        && status == StatusCode::BAD_REQUEST
        && stray_reply.as_ref().is_some_and(is_transport_error);
    if may_be_replaced {
        channel.mark_lost();
    }
    let detail = stray_reply
        .and_then(|reply| reply.into_result().err())
        .map(|error| format!(": {}", channel.connector.secrets.redact(&error.to_string())))
        .unwrap_or_default();
    let cause = format!("it answered {status}{detail}");
    if status == StatusCode::TOO_MANY_REQUESTS {
        Failure::not_sent(FailureCode::RateLimited, cause).retry_after(retry_after)
    } else if may_be_replaced && is_lost_session(status, body, None) {
        Failure::session_lost(cause)
    } else if may_be_replaced {
        // Any other refusal is no proof that only the session was at fault, so the caller decides.
        Failure::unavailable(cause).retry_after(Duration::ZERO)
    } else if status.is_client_error() {
        Failure::unavailable(cause)
    } else {
        Failure::disconnected(Outcome::Unknown, cause)
    }
}

fn is_transport_error(reply: &Reply) -> bool {
    reply
        .error_code()
        .is_some_and(|code| TRANSPORT_ERRORS.contains(&code))
}

/// Whether a response says that the server no longer knows the session. If so, the request is sent
/// again, so a mere mention of some session is not enough.
fn is_lost_session(status: StatusCode, body: &[u8], own_reply: Option<&Reply>) -> bool {
    let text = String::from_utf8_lossy(&body[..body.len().min(MAX_SEARCHED_BYTES)]).to_lowercase();
    match (status, own_reply) {
        // A reply from the method itself shows that the request got past the session check,
        // whatever the reply says.
        (_, Some(reply)) if !is_transport_error(reply) => false,
        (StatusCode::NOT_FOUND, _) => true,
        (StatusCode::BAD_REQUEST, _) => LOST_SESSION_PHRASES
            .iter()
            .any(|phrase| text.contains(phrase)),
        _ => false,
    }
}
