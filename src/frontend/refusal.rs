//! How a frontend turns a message away before the relay has seen it.

use http::StatusCode;

use crate::telemetry::metrics::Rejection;
use crate::wire::{ErrorCode, Json, Malformed, Message, Reply};

/// A request that is turned away before it is served.
pub struct Refusal {
    pub status: StatusCode,
    pub reason: Rejection,
    pub message: Box<Message>,
}

impl Refusal {
    /// Refuses with an "invalid request" error that has no request id.
    pub fn new(status: StatusCode, reason: Rejection, text: impl Into<String>) -> Self {
        Self::with_reply(
            status,
            reason,
            Json::NULL,
            Reply::error(ErrorCode::INVALID_REQUEST, text.into()),
        )
    }

    pub fn with_reply(
        status: StatusCode,
        reason: Rejection,
        id: Json,
        reply: impl Into<Reply>,
    ) -> Self {
        Self {
            status,
            reason,
            message: Box::new(Message::Response {
                id,
                reply: reply.into(),
            }),
        }
    }

    pub fn unknown_session(request_id: &Json) -> Self {
        let reply = Reply::error(
            ErrorCode::INVALID_REQUEST,
            "Session not found: send initialize again.",
        );
        Self::with_reply(
            StatusCode::NOT_FOUND,
            Rejection::UnknownSession,
            request_id.clone(),
            reply,
        )
    }
}

impl From<Malformed> for Refusal {
    fn from(error: Malformed) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            reason: Rejection::Malformed,
            message: Box::new(error.response()),
        }
    }
}
