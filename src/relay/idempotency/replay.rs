//! The stored form of a call's end, and what a retry is told of it.
//!
//! It is a line of JSON, the `Heading`. If the server has replied, its JSON-RPC response follows.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::key::IdempotencyKey;
use crate::catalog::CallTarget;
use crate::store::StoreError;
use crate::store::calls::{Calls, ResultVersion, StoredEnd};
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Failure, FailureCode, Framing, Json, Message, Outcome, Reply, RpcError};

/// How long a call waits for the store at each step.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A larger result is parsed on another thread.
const MAX_INLINE_BYTES: usize = 2 << 20;

/// What the store says of a key.
pub enum Earlier {
    /// The request is to be sent: its key is new, or it is the round that this result asked for.
    None {
        follows: Option<ResultVersion>,
    },
    /// The key has been used for another tool or other arguments.
    Different,
    /// The call may have been sent, and has no result.
    Open,
    Ended(Replay),
}

pub struct Replay {
    /// The server, and its own name for the tool. They are dropped along with a result.
    pub target: Option<(String, String)>,
    pub result: Result<Reply, Failure>,
}

#[derive(Serialize, Deserialize)]
struct Heading {
    server: String,
    tool: String,
    /// The code and the cause of a failure.
    failure: Option<(FailureCode, String)>,
    /// Set if a person has declined the call. Any other stored failure's outcome is unknown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_unsent: bool,
}

pub fn stored_form(target: &CallTarget, result: Result<&Reply, &Failure>) -> Vec<u8> {
    let heading = Heading {
        server: target.server.name.clone(),
        tool: target.tool.own_name.clone(),
        failure: result.err().map(|it| (it.code, it.cause.clone())),
        is_unsent: result.is_err_and(|failure| failure.outcome == Outcome::NotSent),
    };
    let response = result.ok().map(|reply| Message::Response {
        id: Json::NULL,
        reply: reply.clone(),
    });
    let response = response.map(|response| response.encode(Framing::Bare));
    [
        Json::of(&heading).text().as_bytes(),
        b"\n",
        &response.unwrap_or_default(),
    ]
    .concat()
}

pub async fn look_up(calls: &Calls, key: &IdempotencyKey) -> Result<Earlier, Failure> {
    match tokio::time::timeout(STORE_TIMEOUT, read(calls, key)).await {
        Ok(read) => read.map_err(|error| no_store(&error)),
        Err(elapsed) => Err(no_store(&elapsed)),
    }
}

async fn read(calls: &Calls, key: &IdempotencyKey) -> Result<Earlier, StoreError> {
    let Some(stored) = calls.find(key.id).await? else {
        return Ok(Earlier::None { follows: None });
    };
    if stored.fingerprint != key.fingerprint {
        return Ok(Earlier::Different);
    }
    let stored = match stored.end {
        StoredEnd::Open => return Ok(Earlier::Open),
        StoredEnd::Dropped => return Ok(Earlier::Ended(Replay::lost())),
        StoredEnd::Result(stored) => stored,
    };
    let bytes = Bytes::from(stored.bytes);
    let replay = if bytes.len() <= MAX_INLINE_BYTES {
        Replay::parse(&bytes)
    } else {
        tokio::task::spawn_blocking(move || Replay::parse(&bytes))
            .await
            .ok()
            .flatten()
    };
    let replay = replay.unwrap_or_else(Replay::lost);
    Ok(match replay.is_continued_by(key) {
        true => Earlier::None {
            follows: Some(stored.version),
        },
        false => Earlier::Ended(replay),
    })
}

pub fn different_call() -> RpcError {
    RpcError::invalid_params(
        "This idempotency key has been used with another tool, other arguments or other credentials.",
    )
}

pub fn no_result() -> Failure {
    let cause = "a call with this idempotency key has been sent and has no result; it is running in another process, or was when that ended";
    Failure::disconnected(Outcome::Unknown, cause)
}

/// This attempt is not sent, but an earlier one may have been. The error may name a path, so only
/// the log has it.
pub fn no_store(error: &dyn Display) -> Failure {
    tracing::warn!("a call with an idempotency key is not sent: {error}");
    let cause = "the state store is unavailable, so the proxy can't tell whether this idempotency key has been used; \
        the same request is safe to repeat";
    Failure::new(FailureCode::ServerUnavailable, Outcome::Unknown, cause).retry_after(RETRY_AFTER)
}

impl Replay {
    fn parse(stored: &Bytes) -> Option<Self> {
        let line_end = memchr::memchr(b'\n', stored)?;
        let heading: Heading = serde_json::from_slice(&stored[..line_end]).ok()?;
        let result = match heading.failure {
            Some((code, cause)) if heading.is_unsent => Err(Failure::not_sent(code, cause)),
            Some((code, cause)) => Err(Failure::new(code, Outcome::Unknown, cause)),
            None => match Message::parse(stored.slice(line_end + 1..)).ok()? {
                Message::Response { reply, .. } => Ok(reply),
                _ => return None,
            },
        };
        Some(Self {
            target: Some((heading.server, heading.tool)),
            result,
        })
    }

    fn lost() -> Self {
        let cause = "the call has run, but its result is no longer stored";
        let failure = Failure::new(FailureCode::ResultTooLarge, Outcome::Unknown, cause);
        Self {
            target: None,
            result: Err(failure),
        }
    }

    /// Whether the result is an `input_required`, and the request is the answer to it.
    fn is_continued_by(&self, key: &IdempotencyKey) -> bool {
        let (Some(state), Ok(Reply::Result(result))) = (&key.continues, &self.result) else {
            return false;
        };
        era::is_input_required(result) && result.str(REQUEST_STATE).unwrap_or_default() == *state
    }
}
