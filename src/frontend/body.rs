//! Reads a POST's body in bounded time and memory.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};

use super::{Frontend, Refusal, admission};
use crate::http::server::STALL_TIMEOUT;
use crate::relay::{Client, TransportInfo};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Collector, ErrorCode, Frame, Json, LimitExceeded, Message, Oversized, Priority, Reply,
    Revision, SMALL_MESSAGE_BYTES, headers,
};

/// A request's body. It is read to its end even if the request is refused, so that a client that
/// is still sending gets the refusal rather than a connection reset.
pub(super) struct Body(Option<Incoming>);

impl Body {
    fn is_small(&self) -> bool {
        let length = self.0.as_ref().and_then(|body| body.size_hint().upper());
        length.is_some_and(|length| length <= SMALL_MESSAGE_BYTES as u64)
    }
}

impl From<Incoming> for Body {
    fn from(body: Incoming) -> Self {
        Self(Some(body))
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        if let Some(mut unread) = self.0.take().filter(|body| !body.is_end_stream()) {
            let discard = async move { while let Some(Ok(_)) = unread.frame().await {} };
            tokio::spawn(tokio::time::timeout(STALL_TIMEOUT, discard));
        }
    }
}

impl Frontend {
    /// Reads a JSON body. Of a body that exceeds a memory limit, only the outline is kept.
    pub(super) async fn read_body(
        &self,
        transport: &TransportInfo,
        mut body: Body,
    ) -> Result<Frame, Refusal> {
        self.check_declared_length(&body)?;
        let memory = &self.services.memory;
        let reservation = if body.is_small() {
            memory.budget.reserve(Priority::Request)
        } else {
            memory.reserve_upload(&transport.sender())
        };
        let mut collector = Collector::new(reservation);
        let read = async {
            let mut body = body.0.take()?;
            while let Some(frame) = body.frame().await {
                let part = frame.ok()?.into_data().unwrap_or_default();
                if body.is_end_stream() {
                    return Some(collector.finish(part));
                }
                collector.push(&part);
            }
            Some(collector.finish(Bytes::new()))
        };
        let stalled = |status, text| Refusal::new(status, Rejection::Stalled, text);
        let frame = tokio::time::timeout(STALL_TIMEOUT, read).await;
        let frame = frame.map_err(|_| {
            stalled(
                StatusCode::REQUEST_TIMEOUT,
                "The request's body did not arrive in time.",
            )
        })?;
        let mut frame = frame
            .ok_or_else(|| stalled(StatusCode::BAD_REQUEST, "The request's body broke off."))?;
        if let Frame::Oversized(oversized) = &mut frame {
            oversized.may_follow_a_call |= transport.headers.contains_key(headers::IDEMPOTENCY_KEY);
        }

        if !has_json_content_type(&transport.headers) {
            let text = "Content-Type must be application/json.";
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                Rejection::Headers,
                text,
            ));
        }
        Ok(frame)
    }

    /// A body that is only somewhat too large is read, so that its refusal can name its request.
    fn check_declared_length(&self, body: &Body) -> Result<(), Refusal> {
        const FAR_PAST: u64 = 4;

        if body.is_small() {
            return Ok(());
        }
        let limit = self.relay.settings().max_message_bytes;
        let declared = body.0.as_ref().map_or(0, |body| body.size_hint().lower());
        if declared / FAR_PAST <= limit as u64 {
            return Ok(());
        }
        let text = format!("The message is {}.", LimitExceeded::Message(limit));
        Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            Rejection::TooLarge,
            text,
        ))
    }
}

fn has_json_content_type(request_headers: &HeaderMap) -> bool {
    let value = request_headers.get(CONTENT_TYPE);
    let media_type = value.and_then(|value| value.as_bytes().split(|&byte| byte == b';').next());
    media_type.is_some_and(|it| {
        it.trim_ascii()
            .eq_ignore_ascii_case(headers::JSON.as_bytes())
    })
}

/// Refuses a message of which only the outline was kept. If the message answered a server request,
/// that request ends with an error.
pub(super) fn oversized(
    message: Oversized,
    sender: Option<&Client>,
    revision: Revision,
) -> Refusal {
    let excess = message.excess;
    let too_large = Reply::error(
        ErrorCode::INVALID_REQUEST,
        format!("The message is {excess}."),
    );
    let request = match (Message::parse(message.outline), sender) {
        (Ok(Message::Request(request)), _) => Some(request),
        (Ok(Message::Response { id, .. }), Some(client)) => {
            client.answer(&id, too_large.clone());
            None
        }
        _ => None,
    };
    match (excess, request) {
        (LimitExceeded::Message(_), request) => {
            let id = request.map_or(Json::NULL, |request| request.id);
            Refusal::with_reply(
                StatusCode::PAYLOAD_TOO_LARGE,
                Rejection::TooLarge,
                id,
                too_large,
            )
        }
        (_, None) => admission::unavailable(excess.into()),
        (_, Some(request)) => {
            admission::overloaded(&request, revision, excess.into(), message.may_follow_a_call)
        }
    }
}

/// Like [`oversized`], for a client that reads replies only from a stream on another replica.
pub(super) fn oversized_without_reply(message: &Oversized) -> Refusal {
    match message.excess {
        excess @ LimitExceeded::Message(_) => Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            Rejection::TooLarge,
            format!("The message is {excess}."),
        ),
        excess => admission::unavailable(excess.into()),
    }
}
