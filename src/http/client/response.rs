//! Reads a response, and returns its connection for reuse.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::host::{Connection, Host};
use super::{HttpError, root_cause};
use crate::wire::{Collector, CountedBytes, Frame, LimitExceeded, Reservation};

/// The most chunks of an unwanted body that are read in order to keep its connection.
const MAX_DISCARDED_CHUNKS: usize = 16;

/// A response whose body is still to be read. Reading the body to its end returns the connection to
/// its host; dropping the response earlier closes the connection.
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
    /// The connection and the host to return it to, until the body has ended.
    connection: Option<(Arc<Host>, Connection)>,
}

impl Response {
    pub(super) fn new(
        response: http::Response<Incoming>,
        connection: Connection,
        host: Arc<Host>,
    ) -> Self {
        let (head, body) = response.into_parts();
        Self {
            status: head.status,
            headers: head.headers,
            body,
            connection: Some((host, connection)),
        }
    }

    /// Returns the next chunk of the body, or `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, HttpError> {
        let frame = self
            .body
            .frame()
            .await
            .transpose()
            .map_err(|error| HttpError::Broke(root_cause(&error)))?;
        let has_ended = frame.is_none() || self.body.is_end_stream();
        if has_ended && let Some((host, connection)) = self.connection.take() {
            host.keep(connection);
        }
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Reads the whole body, but stops as soon as the body is known not to fit the reservation.
    pub async fn read(
        mut self,
        reservation: Reservation,
    ) -> Result<Result<CountedBytes, LimitExceeded>, HttpError> {
        let mut collector = Collector::new(reservation);
        let mut length = 0;
        let mut last = Bytes::new();
        while let Some(chunk) = self.chunk().await? {
            if self.body.is_end_stream() {
                last = chunk;
                break;
            }
            length += chunk.len();
            if let Err(excess) = collector.cover(length) {
                return Ok(Err(excess));
            }
            collector.push(&chunk);
        }
        Ok(match collector.finish(last) {
            Frame::Whole(body) => Ok(body),
            Frame::Oversized(oversized) => Err(oversized.excess),
        })
    }

    /// Reads a short body that nobody needs, so that its connection can be reused.
    pub async fn discard(mut self) {
        for _ in 0..MAX_DISCARDED_CHUNKS {
            if !matches!(self.chunk().await, Ok(Some(_))) {
                break;
            }
        }
    }
}
