//! The limits on connections, requests and bytes in flight.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use prometheus::IntGauge;

use super::Refusal;
use crate::relay::{Relay, Response};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Failure, FailureCode, Framing, Message, Priority, Request, Reservation, Revision, era,
};

/// How long a client is told to wait after the proxy has refused its request as overloaded.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Decides whether the proxy has the capacity for another connection, request or message.
#[derive(Clone)]
pub struct Admission {
    pub relay: Arc<Relay>,
}

/// One connection or request, counted by the gauge that also reports it.
pub struct Permit(IntGauge);

impl Permit {
    fn take(gauge: &IntGauge, limit: usize) -> Option<Self> {
        gauge.inc();
        // Over the limit, dropping the permit undoes the increment.
        let permit = Self(gauge.clone());
        if gauge.get() > limit as i64 {
            return None;
        }
        Some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Admission {
    /// Admits a connection, unless `maxConnections` has been reached.
    pub fn admit_connection(&self) -> Option<Permit> {
        let permit = Permit::take(
            &self.relay.metrics.client_connections,
            self.relay.catalog.settings().max_connections,
        );
        if permit.is_none() {
            self.relay.metrics.rejected(Rejection::Overloaded);
        }
        permit
    }

    /// Starts a reservation in the memory budget for collecting a client's messages.
    pub fn reserve(&self) -> Reservation {
        self.relay.catalog.memory().reserve(Priority::Request)
    }

    /// Lets a request begin, or names the limit that is reached.
    pub fn admit_request(&self) -> Result<Permit, &'static str> {
        if self.relay.catalog.memory().is_overdrawn() {
            return Err("maxBytesInFlight");
        }
        Permit::take(
            &self.relay.metrics.requests_in_flight,
            self.relay.catalog.settings().max_requests,
        )
        .ok_or("maxRequests")
    }

    /// Admits a long-lived stream, which counts as one request.
    pub(super) fn admit_stream(&self) -> Result<Permit, Refusal> {
        self.admit_request().map_err(unavailable)
    }

    /// Encodes a message, and counts it against the memory budget until it has been written.
    ///
    /// Clients that don't read must not take the process down. So when the budget is spent, a large
    /// reply is replaced by a failure, and a large notification is dropped.
    pub fn encode(&self, message: Message, response: &Response, framing: Framing) -> Bytes {
        let bytes = message.encode(framing);
        let is_reply = matches!(message, Message::Response { .. });
        drop(message);
        let excess = match self.relay.catalog.memory().hold(bytes) {
            Ok(bytes) => return bytes,
            Err(excess) => excess,
        };
        self.relay.metrics.rejected(Rejection::Overloaded);
        let mut reply = Failure::too_large(excess).reply(response.method(), None, None);
        era::adapt_reply(&mut reply, response.method(), response.caller().revision);
        if !is_reply {
            return Bytes::new();
        }
        let id = response.id().clone();
        Message::Response { id, reply }.encode(framing)
    }
}

/// Refuses with a 503 that names the limit, when there is no JSON-RPC request to reply to.
pub(super) fn unavailable(limit: &str) -> Refusal {
    Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        Rejection::Overloaded,
        format!("The proxy has reached {limit}."),
    )
}

/// Refuses a request with a JSON-RPC reply, because an HTTP error would end some clients' sessions.
pub(super) fn overloaded(request: &Request, revision: Revision, limit: &str) -> Refusal {
    let failure = Failure::not_sent(
        FailureCode::Overloaded,
        format!("the proxy has reached {limit}"),
    );
    let mut reply = failure
        .retry_after(RETRY_AFTER)
        .reply(&request.method, None, None);
    era::adapt_reply(&mut reply, &request.method, revision);
    Refusal::with_reply(
        StatusCode::OK,
        Rejection::Overloaded,
        request.id.clone(),
        reply,
    )
}
