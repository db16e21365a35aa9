//! Reads a POST's body in bounded time and memory.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::budget::Charge;
use super::{Front, Refusal};
use crate::httpd::STALL_LIMIT;
use crate::telemetry::metrics::Rejection;
use crate::wire::{Collector, ErrorCode, Frame, Json, Message, Reply, Revision, headers};

impl Front {
    /// A body that is too large is still read to its end, so that the client gets the refusal and not a reset.
    pub(super) async fn read_body(&self, given: &HeaderMap, mut body: Incoming) -> Result<(Bytes, Charge), Refusal> {
        let limit = self.relay.catalog.settings().max_message_bytes;
        let (mut collector, mut charge, mut length) = (Collector::new(limit), Some(self.budget.charge(0)), 0);
        let read = async {
            while let Some(frame) = body.frame().await {
                let part = frame.ok()?.into_data().unwrap_or_default();
                length += part.len();
                if charge.take_if(|charge| length > limit || !self.budget.grow(charge, part.len())).is_some() {
                    collector.set_limit(0);
                }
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
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                Rejection::Headers,
                "Content-Type must be application/json.",
            ));
        }
        match (frame, charge) {
            (Frame::Whole(bytes), Some(charge)) => Ok((bytes, charge)),
            (outline, _) if length > limit => Err(too_large(outline, limit)),
            (outline, _) => Err(self.no_room(given, outline)),
        }
    }

    fn no_room(&self, given: &HeaderMap, outline: Frame) -> Refusal {
        let Ok(Message::Request(request)) = outline.parse() else {
            return Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                Rejection::Overloaded,
                "The proxy has reached maxBytesInFlight.",
            );
        };
        let revision = given.get(headers::PROTOCOL_VERSION).and_then(|value| value.to_str().ok()?.parse().ok());
        super::budget::overloaded(&request, revision.unwrap_or(Revision::LAST_LEGACY), "maxBytesInFlight")
    }
}

pub(super) fn too_large(outline: Frame, limit: usize) -> Refusal {
    let id = if let Ok(Message::Request(request)) = outline.parse() { request.id } else { Json::NULL };
    let reply =
        Reply::error(ErrorCode::INVALID_REQUEST, format!("The message is larger than maxMessageBytes ({limit})."));
    Refusal::of(StatusCode::PAYLOAD_TOO_LARGE, Rejection::TooLarge, id, reply)
}
