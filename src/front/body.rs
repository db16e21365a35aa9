//! Reads a POST's body in bounded time and memory.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::{Front, Refusal, budget};
use crate::httpd::STALL_LIMIT;
use crate::telemetry::metrics::Rejection;
use crate::wire::{Collector, ErrorCode, Excess, Frame, Json, Message, Reply, Revision, headers};

impl Front {
    /// A body that is too large is still read to its end, so that the client gets the refusal and not a reset.
    pub(super) async fn read_body(&self, given: &HeaderMap, mut body: Incoming) -> Result<Bytes, Refusal> {
        let mut collector = Collector::new(self.budget.claim());
        let read = async {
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
        let frame = tokio::time::timeout(STALL_LIMIT, read).await;
        let frame =
            frame.map_err(|_| stalled(StatusCode::REQUEST_TIMEOUT, "The request's body did not arrive in time."))?;
        let frame = frame.ok_or_else(|| stalled(StatusCode::BAD_REQUEST, "The request's body broke off."))?;

        let kind = given.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case(headers::JSON)) {
            let text = "Content-Type must be application/json.";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, Rejection::Headers, text));
        }
        whole(frame, || given.get(headers::PROTOCOL_VERSION)?.to_str().ok()?.parse().ok())
    }
}

/// A frame's message, or the refusal of the request that its outline shows.
pub(super) fn whole(frame: Frame, revision: impl FnOnce() -> Option<Revision>) -> Result<Bytes, Refusal> {
    let (outline, excess) = match frame {
        Frame::Whole(bytes) => return Ok(bytes),
        Frame::Oversized(outline, excess) => (outline, excess),
    };
    let request = if let Ok(Message::Request(request)) = Message::parse(outline) { Some(request) } else { None };
    Err(match (excess, request) {
        (Excess::Total, None) => budget::unavailable("maxBytesInFlight"),
        (Excess::Total, Some(it)) => {
            budget::overloaded(&it, revision().unwrap_or(Revision::LAST_LEGACY), "maxBytesInFlight")
        }
        (Excess::Message(_), request) => {
            let reply = Reply::error(ErrorCode::INVALID_REQUEST, format!("The message is {excess}."));
            Refusal::of(
                StatusCode::PAYLOAD_TOO_LARGE,
                Rejection::TooLarge,
                request.map_or(Json::NULL, |it| it.id),
                reply,
            )
        }
    })
}
