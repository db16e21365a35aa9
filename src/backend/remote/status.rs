//! What an HTTP error status says about whether a request ran.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};

use super::lost_session::{self, Evidence, is_transport_error};
use super::{Http, Variant};
use crate::auth::read_challenge;
use crate::backend::Credentials;
use crate::backend::rpc::RpcClient;
use crate::http::client::Response;
use crate::wire::{CountedBytes, Failure, FailureCode, Message, Outcome, Reply};

/// The statuses with which a server or gateway turns a request away before any work. Any other may
/// come after the work, as a gateway's 408 or 499 does.
const REFUSALS: [StatusCode; 14] = [
    StatusCode::BAD_REQUEST,
    StatusCode::UNAUTHORIZED,
    StatusCode::FORBIDDEN,
    StatusCode::NOT_FOUND,
    StatusCode::METHOD_NOT_ALLOWED,
    StatusCode::NOT_ACCEPTABLE,
    StatusCode::PROXY_AUTHENTICATION_REQUIRED,
    StatusCode::LENGTH_REQUIRED,
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::URI_TOO_LONG,
    StatusCode::UNSUPPORTED_MEDIA_TYPE,
    StatusCode::MISDIRECTED_REQUEST,
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
];

/// The wait after a 429 that has no usable `Retry-After`.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);

/// Turns a response with an error status into a failure. Returns `Ok` instead if the body held the
/// server's own reply to `request`, which is then in the request's mailbox.
pub async fn interpret(
    rpc: &RpcClient,
    http: &Http,
    credentials: &Credentials,
    response: Response,
    request: Option<u64>,
) -> Result<(), Failure> {
    let status = response.status;
    let challenge = read_challenge(&response.headers);
    let retry_after = retry_after(&response.headers).unwrap_or(DEFAULT_RETRY_AFTER);
    // A body that is unreadable or too large counts as empty.
    let body = response
        .read(rpc.reserve())
        .await
        .ok()
        .and_then(Result::ok)
        .map(CountedBytes::into_bytes)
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
        || (http.variant == Variant::Sse && http.post_target.get().is_some());
    let own_reply = own.as_ref().map(|(_, reply)| reply);
    let evidence = lost_session::evidence(status, &body, own_reply, stray.as_ref());
    if has_session && evidence != Evidence::None {
        match http.has_moved() {
            true => rpc.mark_lost(),
            false => rpc.mark_forgotten(),
        }
        let failure = match evidence {
            Evidence::Proof => Failure::session_lost("it no longer knows the session"),
            _ => Failure::disconnected(
                Outcome::Unknown,
                format!("it answered {status}, and may have lost the session"),
            ),
        };
        return Err(rpc.connector.quick_losses.explain(failure));
    }
    let wants_sign_in = status == StatusCode::UNAUTHORIZED
        || (status == StatusCode::FORBIDDEN && (own.is_none() || challenge.is_some()));
    let mut failure = if wants_sign_in {
        sign_in_failure(rpc, credentials, status, challenge).await
    } else if let Some((id, reply)) = own {
        rpc.router.finish(&id, Ok(reply));
        return Ok(());
    } else {
        status_failure(rpc, http, credentials, status, evidence, stray, retry_after)
    };
    failure.http_status = Some(status);
    if has_session && lost_session::is_mentioned(&body) {
        failure.cause.push_str(" (it may have lost the session)");
    }
    Err(failure)
}

async fn sign_in_failure(
    rpc: &RpcClient,
    credentials: &Credentials,
    status: StatusCode,
    challenge: Option<String>,
) -> Failure {
    let access = rpc.access_for(credentials);
    if let Some(tokens) = rpc.connector.tokens_for(access.as_deref()) {
        return tokens.record_refusal(challenge).await;
    }
    let advice = if access.is_some() {
        "it does not accept this caller's credentials"
    } else {
        "give it credentials in `headers`, where ${header:NAME} is a caller's own, or set `oauth: true` and run `mcp-sidecar login`"
    };
    Failure::not_sent(
        FailureCode::AuthRequired,
        format!("it answered {status}; {advice}"),
    )
}

/// Reads a `Retry-After` header, which gives seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    if let Ok(seconds) = text(RETRY_AFTER)?.parse::<u32>() {
        return Some(Duration::from_secs(seconds.into()));
    }
    // The server's own clock is the one that its date is meant by.
    let now = date(DATE).unwrap_or_else(SystemTime::now);
    Some(date(RETRY_AFTER)?.duration_since(now).unwrap_or_default())
}

/// Returns the failure for an error status that came without a reply to the request. Marks the
/// channel as lost if a legacy server may have taken a modern server's place.
fn status_failure(
    rpc: &RpcClient,
    http: &Http,
    credentials: &Credentials,
    status: StatusCode,
    evidence: Evidence,
    stray_reply: Option<Reply>,
    retry_after: Duration,
) -> Failure {
    // The next handshake will find out whether the server has been replaced by a legacy one.
    let may_be_replaced = http.is_modern()
        && rpc.is_established()
        && status == StatusCode::BAD_REQUEST
        && stray_reply.as_ref().is_some_and(is_transport_error);
    if may_be_replaced {
        rpc.mark_lost();
    }
    let detail = stray_reply
        .and_then(|reply| reply.into_result().err())
        .map(|error| format!(": {}", rpc.mask_secrets(credentials, &error.to_string())))
        .unwrap_or_default();
    let cause = format!("it answered {status}{detail}");
    if status == StatusCode::TOO_MANY_REQUESTS {
        Failure::not_sent(FailureCode::RateLimited, cause).retry_after(retry_after)
    } else if may_be_replaced && evidence == Evidence::Proof {
        Failure::session_lost(cause)
    } else if may_be_replaced {
        // Any other refusal is no proof that only the session was at fault, so the caller decides.
        Failure::unavailable(cause).retry_after(Duration::ZERO)
    } else if REFUSALS.contains(&status) {
        Failure::unavailable(cause)
    } else {
        Failure::disconnected(Outcome::Unknown, cause)
    }
}
