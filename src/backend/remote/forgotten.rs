//! Finds out whether an error meant that a remote server has forgotten its session.
//!
//! Servers say so in many ways, but such a server refuses a ping just as it refused the request.
//! That is enough to drop the session, though not to send the request again.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use crate::backend::Credentials;
use crate::backend::exchange::Exchange;
use crate::backend::rpc::RpcClient;
use crate::wire::{ErrorCode, Failure, FailureCode, Method, Object, Reply};

const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a bare server error has to last before it is taken to be about the session.
const OUTAGE_GRACE: Duration = Duration::from_secs(1);

/// A gateway answers these for a moment, while the server behind it keeps its sessions.
const PASSING: [StatusCode; 4] = [
    StatusCode::REQUEST_TIMEOUT,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

/// A refusal that could be about the session.
pub struct SuspectError {
    /// Without the words that have digits, such as a reference that differs each time.
    words: Vec<String>,
    mentions_session: bool,
    is_server_error: bool,
    is_about_credentials: bool,
}

impl SuspectError {
    pub fn of(end: &Result<Reply, Failure>) -> Option<Self> {
        let (text, has_other_reason) = match end {
            Ok(Reply::Result(_)) => return None,
            Ok(reply) => {
                let is_unknown_method = reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND);
                (
                    reply.clone().into_result().err()?.to_string(),
                    is_unknown_method,
                )
            }
            Err(failure) => {
                let is_passing = PASSING.contains(&failure.http_status?);
                let is_about_caller = matches!(
                    failure.code,
                    FailureCode::RateLimited | FailureCode::AuthRequired
                );
                (failure.cause.clone(), is_passing || is_about_caller)
            }
        };
        let text = text.to_lowercase();
        let mentions_session = text.contains("session");
        if has_other_reason && !mentions_session {
            return None;
        }

        let failure = end.as_ref().err();
        let status = failure.and_then(|failure| failure.http_status);
        let is_steady = |word: &&str| !word.contains(|letter: char| letter.is_ascii_digit());
        Some(Self {
            words: text
                .split_whitespace()
                .filter(is_steady)
                .map(String::from)
                .collect(),
            mentions_session,
            is_server_error: status.is_some_and(|status| status.is_server_error()),
            is_about_credentials: failure
                .is_some_and(|failure| failure.code == FailureCode::AuthRequired),
        })
    }
}

/// Pings the server with the refused request's credentials, and marks the connection as lost if
/// the ping is refused in the same words, or in words about the session.
pub async fn probe(rpc: Arc<RpcClient>, credentials: Credentials, first: SuspectError) {
    // One caller's bad credential must not end a session that others share.
    if first.is_about_credentials && !credentials.headers.is_empty() {
        return;
    }
    if first.is_server_error && !first.mentions_session {
        tokio::time::sleep(OUTAGE_GRACE).await;
    }
    let ping = Exchange::start(&rpc, Method::Ping, Object::default(), credentials, None);
    let Ok(end) = tokio::time::timeout(PING_TIMEOUT, ping.reply()).await else {
        return;
    };
    if SuspectError::of(&end)
        .is_some_and(|second| second.words == first.words || second.mentions_session)
    {
        tracing::debug!("the server has forgotten the session");
        rpc.mark_forgotten();
    }
}
