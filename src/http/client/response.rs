//! A response. Read to its end, it gives its connection back; dropped earlier, it closes it.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::host::{Connection, Host};
use super::{HttpError, root_cause};
use crate::wire::{Collector, Frame, LimitExceeded, Reservation};

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
    home: Option<(Arc<Host>, Connection)>,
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
            home: Some((host, connection)),
        }
    }

    /// `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, HttpError> {
        let frame = self
            .body
            .frame()
            .await
            .transpose()
            .map_err(|error| HttpError::Broke(root_cause(&error)))?;
        if let Some((host, connection)) = self
            .home
            .take_if(|_| frame.is_none() || self.body.is_end_stream())
        {
            host.keep(connection);
        }
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Stops reading as soon as the body is known not to fit.
    pub async fn read(
        mut self,
        reservation: Reservation,
    ) -> Result<Result<Bytes, LimitExceeded>, HttpError> {
        let (mut body, mut read, mut last) = (Collector::new(reservation), 0, Bytes::new());
        while let Some(chunk) = self.chunk().await? {
            if self.body.is_end_stream() {
                last = chunk;
                break;
            }
            read += chunk.len();
            if let Err(excess) = body.cover(read) {
                return Ok(Err(excess));
            }
            body.push(&chunk);
        }
        Ok(match body.finish(last) {
            Frame::Whole(body) => Ok(body),
            Frame::Oversized(_, excess) => Err(excess),
        })
    }

    /// Reads a short body that nobody needs, for the sake of its connection.
    pub async fn discard(mut self) {
        let mut chunks = 0..16;
        while chunks.next().is_some() && matches!(self.chunk().await, Ok(Some(_))) {}
    }
}
