//! Finds out whether an error meant that a remote server has forgotten its session.
//!
//! Servers say so in many ways, but such a server refuses a ping just as it refused the request.
//! That is enough to drop the session, though not to send the request again.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::channel::Channel;
use super::exchange::Exchange;
use crate::wire::{ErrorCode, Failure, FailureCode, Method, Object, Reply};

const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// A gateway answers these for a moment, while the server behind it keeps its sessions.
const PASSING: [StatusCode; 4] = [
    StatusCode::REQUEST_TIMEOUT,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

/// The words of a refusal that could be about the session.
pub fn refusal(end: &Result<Reply, Failure>) -> Option<String> {
    match end {
        Ok(Reply::Result(_)) => None,
        Ok(reply) if reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND) => None,
        Ok(reply) => reply
            .clone()
            .into_result()
            .err()
            .map(|error| error.to_string()),
        Err(failure) => {
            let is_passing =
                PASSING.contains(&failure.http_status?) || failure.code == FailureCode::RateLimited;
            (!is_passing).then(|| failure.cause.clone())
        }
    }
}

/// Pings the server with the refused request's forwarded headers, and marks the channel as lost if
/// the ping is refused in the same words, or in words about the session.
pub async fn probe(channel: Arc<Channel>, forwarded: HeaderMap, first_refusal: String) {
    let ping = Exchange::start(&channel, Method::Ping, Object::default(), forwarded, None);
    let Ok(end) = tokio::time::timeout(PING_TIMEOUT, ping.reply()).await else {
        return;
    };
    let Some(words) = refusal(&end) else { return };
    if words == first_refusal || words.to_lowercase().contains("session") {
        tracing::debug!("the server has forgotten the session");
        channel.mark_lost();
    }
}
