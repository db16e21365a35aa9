//! What an HTTP error status says about whether a request ran.

use std::time::Duration;

use http::StatusCode;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};

use super::{Http, Variant};
use crate::backend::channel::Channel;
use crate::http::client::Response;
use crate::wire::{ErrorCode, Failure, FailureCode, Message, Outcome, Reply};

/// How servers word a 400 for a session that they don't know.
const LOST_SESSION: [&str; 8] = [
    "no valid session",
    "invalid session",
    "missing session",
    "unknown session",
    "session not found",
    "session expired",
    "mcp-session-id",
    "server not initialized",
];
/// The codes with which a transport refuses a request before any method sees it.
const TRANSPORT_ERRORS: [ErrorCode; 3] = [
    ErrorCode(-32000),
    ErrorCode(-32001),
    ErrorCode::INVALID_REQUEST,
];

/// `Ok` if the body held the server's own reply to `request`, which is then in its mailbox.
pub async fn interpret(
    channel: &Channel,
    http: &Http,
    response: Response,
    request: Option<u64>,
) -> Result<(), Failure> {
    let status = response.status;
    let challenge = response.headers.get(WWW_AUTHENTICATE).cloned();
    let seconds = response
        .headers
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    let body = response
        .read(channel.reserve())
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    let (own, stray) = match Message::parse(body.clone()) {
        Ok(Message::Response { id, reply }) if request.is_some() && id.as_serial() == request => {
            (Some((id, reply)), None)
        }
        Ok(Message::Response { reply, .. }) => (None, Some(reply)),
        _ => (None, None),
    };

    let has_session = http.session_id.get().is_some()
        || (http.variant == Variant::Sse && http.endpoint.get().is_some());
    if has_session && is_lost_session(status, &body, own.as_ref().map(|(_, reply)| reply)) {
        channel.lose();
        return Err(Failure::unavailable("it no longer knows the session"));
    }
    let wants_sign_in = status == StatusCode::UNAUTHORIZED
        || (status == StatusCode::FORBIDDEN && (own.is_none() || challenge.is_some()));
    if wants_sign_in {
        let mend =
            "give it credentials in `headers`, or set `oauth: true` and run `mcp-sidecar login`";
        return Err(match &channel.connector.tokens {
            Some(tokens) => tokens.refused(challenge.as_ref()).await,
            None => Failure::not_sent(
                FailureCode::AuthRequired,
                format!("it answered {status}; {mend}"),
            ),
        });
    }
    if let Some((id, reply)) = own {
        channel.router.finish(&id, Ok(reply));
        return Ok(());
    }
    // The next handshake will find out whether the server has been replaced by a legacy one.
    let may_be_replaced = http.is_modern()
        && channel.is_established()
        && status == StatusCode::BAD_REQUEST
        && stray.as_ref().is_some_and(is_transport_error);
    if may_be_replaced {
        channel.lose();
    }
    let detail = stray
        .and_then(|reply| reply.into_result().err())
        .map(|error| format!(": {}", channel.connector.secrets.redact(&error)))
        .unwrap_or_default();
    let cause = format!("it answered {status}{detail}");
    Err(match status {
        StatusCode::TOO_MANY_REQUESTS => Failure::not_sent(FailureCode::RateLimited, cause)
            .retry_after(Duration::from_secs(seconds.unwrap_or(1).into())),
        // Only a refusal for the lack of a session is proof enough to send again unasked.
        _ if may_be_replaced && !is_lost_session(status, &body, None) => {
            Failure::unavailable(cause).retry_after(Duration::ZERO)
        }
        _ if status.is_client_error() => Failure::unavailable(cause),
        _ => Failure::disconnected(Outcome::Unknown, cause),
    })
}

fn is_transport_error(reply: &Reply) -> bool {
    reply
        .error_code()
        .is_some_and(|code| TRANSPORT_ERRORS.contains(&code))
}

/// A yes has the request sent again, so mere talk of some session is not enough.
fn is_lost_session(status: StatusCode, body: &[u8], own_reply: Option<&Reply>) -> bool {
    let text = String::from_utf8_lossy(&body[..body.len().min(1024)]).to_lowercase();
    match (status, own_reply) {
        // A reply from the method itself shows that the request got past the session check, whatever its words.
        (_, Some(reply)) if !is_transport_error(reply) => false,
        (StatusCode::NOT_FOUND, _) => true,
        (StatusCode::BAD_REQUEST, _) => LOST_SESSION.iter().any(|phrase| text.contains(phrase)),
        _ => false,
    }
}
