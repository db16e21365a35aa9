//! The proxy's own failures. Each says whether the request was sent. This module is the only place
//! that turns a failure into a reply.

use std::time::Duration;

use http::StatusCode;
use rmcp::model::{CallToolResult, ContentBlock, ErrorData};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{Json, LimitExceeded, Method, Object, Reply, meta};

/// The kind of a failure, which clients see as a code such as `MCP_TOOL_TIMEOUT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(prefix = "MCP_", serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum FailureCode {
    ToolTimeout,
    ConnectionClosed,
    ResultTooLarge,
    ServerUnavailable,
    Overloaded,
    RateLimited,
    Denied,
    AuthRequired,
    ToolChanged,
    SessionReset,
    StillRunning,
    EarlierCall,
}

/// What is known about whether a failed request ran on the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// There is proof that the request did not run.
    NotSent,
    /// The request may have reached the server, so it may have run.
    Unknown,
}

/// Why the proxy could not complete a request.
///
/// Callers decide by `outcome` whether to retry a call with side effects, so it must never be a
/// guess. [`Outcome::NotSent`] takes proof: the request was never handed to a transport, its
/// `SendSlot` was withdrawn, or the server refused it in a way that rules out having run it. Code
/// that wraps a failure may weaken that to `Unknown`, but never the reverse.
///
/// A server's own errors are not failures. They are replies, and are relayed as they are.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    pub code: FailureCode,
    pub outcome: Outcome,
    /// A human-readable phrase, which must contain no secrets.
    pub cause: String,
    /// How long the client is advised to wait before it tries again.
    pub retry_after: Option<Duration>,
    /// Whether the proxy may itself offer the request to a new session. That takes proof that the
    /// request did not run, and that only the session was at fault.
    pub may_resend: bool,
    /// The status of a remote server's response that held no reply, if there was one.
    pub http_status: Option<StatusCode>,
    /// Whether the caller can mend it by signing in to the server.
    pub wants_sign_in: bool,
    pub sign_in_url: Option<Box<str>>,
}

/// The machine-readable form of a failure, which is included in the reply.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Detail<'a> {
    code: &'static str,
    outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u128>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sign_in_url: Option<&'a str>,
}

const UNKNOWN_ADVICE: &str = "The remote outcome is unknown: side effects may already have happened, and remote \
    cancellation is not confirmed. Use a server-specific status/read tool to see what happened before retrying.";
const NOT_SENT_ADVICE: &str = "The request did not run, so retrying is safe.";
const DENIED_ADVICE: &str = "The request did not run.";
const DENIED_LATE_ADVICE: &str =
    "Side effects may already have happened, so don't simply repeat the call.";
const CHANGED_ADVICE: &str =
    "The request did not run. Check that the call is still what you mean before you make it again.";
const STILL_RUNNING_ADVICE: &str =
    "This is no failure, so don't start the same work in another way.";
const EARLIER_CALL_ADVICE: &str = "Nothing ran now. Make the same call again to get that result, and once more after that to run the tool anew.";
const NO_ACCESS_ADVICE: &str =
    "The request did not run. Retrying is safe once access has been given.";

impl Failure {
    pub fn new(code: FailureCode, outcome: Outcome, cause: impl Into<String>) -> Self {
        Self {
            code,
            outcome,
            cause: cause.into(),
            retry_after: None,
            may_resend: false,
            http_status: None,
            wants_sign_in: false,
            sign_in_url: None,
        }
    }

    pub fn not_sent(code: FailureCode, cause: impl Into<String>) -> Self {
        Self::new(code, Outcome::NotSent, cause)
    }

    pub fn sign_in_wanted(cause: impl Into<String>) -> Self {
        Self {
            wants_sign_in: true,
            ..Self::not_sent(FailureCode::AuthRequired, cause)
        }
    }

    pub fn unavailable(cause: impl Into<String>) -> Self {
        Self::not_sent(FailureCode::ServerUnavailable, cause)
    }

    pub fn unlisted() -> Self {
        Self::unavailable("it has not listed its tools yet")
    }

    pub fn disabled() -> Self {
        Self::unavailable("it is not enabled")
    }

    pub fn denied(cause: impl Into<String>) -> Self {
        Self::not_sent(FailureCode::Denied, cause)
    }

    /// Reports a request that did not run because its session was gone.
    pub fn session_lost(cause: impl Into<String>) -> Self {
        Self {
            may_resend: true,
            ..Self::unavailable(cause)
        }
    }

    /// Reports a broken connection. The failure code depends on whether the request had been sent.
    pub fn disconnected(outcome: Outcome, cause: impl Into<String>) -> Self {
        match outcome {
            Outcome::NotSent => Self::session_lost(cause),
            Outcome::Unknown => Self::new(FailureCode::ConnectionClosed, outcome, cause),
        }
    }

    pub fn too_large(excess: LimitExceeded) -> Self {
        Self::new(
            FailureCode::ResultTooLarge,
            Outcome::Unknown,
            format!("the reply is {excess}"),
        )
    }

    pub fn retry_after(self, delay: Duration) -> Self {
        Self {
            retry_after: Some(delay),
            ..self
        }
    }

    /// Builds the reply that reports the failure: for `tools/call` a tool result that the model can
    /// read, and for other methods an internal error.
    pub fn reply(&self, method: &Method, server: Option<&str>, tool: Option<&str>) -> Reply {
        self.reply_with(method, server, tool, None)
    }

    /// Like `reply`, for a tool call that has a record under `call_id`.
    pub fn tool_result(&self, server: Option<&str>, tool: Option<&str>, call_id: &str) -> Reply {
        self.reply_with(&Method::CallTool, server, tool, Some(call_id))
    }

    fn reply_with(
        &self,
        method: &Method,
        server: Option<&str>,
        tool: Option<&str>,
        call_id: Option<&str>,
    ) -> Reply {
        let code = self.code.into();
        let retry_after_ms = self.retry_after.map(|delay| delay.as_millis().max(1));
        let detail = Detail {
            code,
            outcome: self.outcome,
            server,
            tool,
            call_id,
            retry_after_ms,
            sign_in_url: self.sign_in_url.as_deref(),
        };
        let advice = match (self.outcome, self.code) {
            (Outcome::NotSent, FailureCode::AuthRequired) => NO_ACCESS_ADVICE,
            (Outcome::NotSent, FailureCode::Denied) => DENIED_ADVICE,
            (Outcome::NotSent, FailureCode::ToolChanged | FailureCode::SessionReset) => {
                CHANGED_ADVICE
            }
            (Outcome::NotSent, _) => NOT_SENT_ADVICE,
            (Outcome::Unknown, FailureCode::Denied) => DENIED_LATE_ADVICE,
            (Outcome::Unknown, FailureCode::StillRunning) => STILL_RUNNING_ADVICE,
            (Outcome::Unknown, FailureCode::EarlierCall) => EARLIER_CALL_ADVICE,
            (Outcome::Unknown, _) => UNKNOWN_ADVICE,
        };
        let subject = server
            .map(|name| format!("server {name:?}: "))
            .unwrap_or_default();
        let reference = call_id
            .map(|id| format!(" (call {id})"))
            .unwrap_or_default();
        let text = format!(
            "{code}: {subject}{}. {advice}{reference}",
            self.cause.trim_end_matches('.')
        );
        if *method != Method::CallTool {
            return ErrorData::internal_error(text, serde_json::to_value(detail).ok()).into();
        }
        let mut result = Object::of(&CallToolResult::error(vec![ContentBlock::text(text)]));
        result
            .object_or_insert(meta::META)
            .set(meta::ERROR, Json::of(&detail));
        Reply::Result(result)
    }
}
