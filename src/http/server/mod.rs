//! What the two listeners share: accepting connections, the Host and Origin checks, and building
//! responses.

mod lasting;
mod listener;
mod origin;
mod socket;

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Frame, Incoming};

pub use self::lasting::lasting;
pub use self::listener::{ClientCertificate, Handler, serve};
pub use self::origin::{Site, check_site};
pub use self::socket::bind;
use crate::wire::headers;

/// How long a client may take over a request's body, or leave a response unread.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest that a stream stays silent. Middleboxes cut streams that are silent for longer.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<Either<Full<Bytes>, UnsyncBoxBody<Bytes, Infallible>>>;

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = status;
    response
}

/// Builds a response whose whole body is already in memory.
pub fn with_body(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    empty(status)
        .map(|_| Either::Left(Full::new(body.into())))
        .with(CONTENT_TYPE, content_type)
}

/// Builds a large response. Other connections get a turn between its pieces, since writing megabytes
/// takes milliseconds.
pub fn with_parts(status: StatusCode, content_type: &'static str, parts: Vec<Bytes>) -> Response {
    const PIECE_BYTES: usize = 256 << 10;
    let length: usize = parts.iter().map(Bytes::len).sum();
    let pieces = parts.into_iter().flat_map(|mut part| {
        std::iter::from_fn(move || {
            (!part.is_empty()).then(|| part.split_to(part.len().min(PIECE_BYTES)))
        })
    });
    let frames = futures_util::stream::iter(pieces).then(async |piece| {
        if piece.len() == PIECE_BYTES {
            tokio::task::yield_now().await;
        }
        Ok(Frame::data(piece))
    });
    let mut response = empty(status).map(|_| Either::Right(StreamBody::new(frames).boxed_unsync()));
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response.with(CONTENT_TYPE, content_type)
}

/// Gives a response that has come from elsewhere the type of the listener's own.
pub fn relayed(response: http::Response<Bytes>) -> Response {
    response.map(|body| Either::Left(Full::new(body)))
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    with_body(status, "text/plain; charset=utf-8", body)
}

/// Responds with a stream of encoded events, with a comment after each `KEEP_ALIVE` of silence.
pub fn event_stream(events: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let kept_alive = futures_util::stream::unfold(Box::pin(events), async |mut events| {
        let next = tokio::time::timeout(KEEP_ALIVE, events.next())
            .await
            .unwrap_or(Some(Bytes::from_static(b":\n\n")));
        Some((Ok(Frame::data(next?)), events))
    });
    Response::new(Either::Right(StreamBody::new(kept_alive).boxed_unsync()))
        .with(CONTENT_TYPE, headers::EVENT_STREAM)
        .with(CACHE_CONTROL, "no-cache")
        .with(HeaderName::from_static("x-accel-buffering"), "no")
}

/// Copies headers that are to be kept for long. As they come, they keep their connection's whole read
/// buffer in memory.
pub fn detached_headers(headers: &HeaderMap) -> HeaderMap {
    let copy = |value: &HeaderValue| {
        HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
    };
    headers
        .iter()
        .map(|(name, value)| (name.clone(), copy(value)))
        .collect()
}

/// Sets a constant header on a response, in builder style.
pub trait ResponseExt {
    fn with(self, name: HeaderName, value: &'static str) -> Self;
}

impl ResponseExt for Response {
    fn with(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers_mut()
            .insert(name, HeaderValue::from_static(value));
        self
    }
}
