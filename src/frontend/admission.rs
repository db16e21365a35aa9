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

#[derive(Clone)]
pub struct Admission(pub Arc<Relay>);

/// One connection or request, counted by the gauge that also reports it.
pub struct Permit(IntGauge);

impl Permit {
    fn take(gauge: &IntGauge, limit: usize) -> Option<Self> {
        gauge.inc();
        Some(Self(gauge.clone())).filter(|_| gauge.get() <= limit as i64)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Admission {
    pub fn connect(&self) -> Option<Permit> {
        let permit = Permit::take(
            &self.0.metrics.client_connections,
            self.0.catalog.settings().max_connections,
        );
        if permit.is_none() {
            self.0.metrics.rejected(Rejection::Overloaded);
        }
        permit
    }

    /// For collecting a client's messages.
    pub fn reserve(&self) -> Reservation {
        self.0.catalog.memory().reserve(Priority::Request)
    }

    /// Lets a request begin, or names the limit that is reached.
    pub fn admit(&self) -> Result<Permit, &'static str> {
        if self.0.catalog.memory().is_overdrawn() {
            return Err("maxBytesInFlight");
        }
        Permit::take(
            &self.0.metrics.requests_in_flight,
            self.0.catalog.settings().max_requests,
        )
        .ok_or("maxRequests")
    }

    pub(super) fn admit_stream(&self) -> Result<Permit, Refusal> {
        self.admit().map_err(unavailable)
    }

    /// Encodes a message, and counts it until it has been written. Clients that don't read must not take
    /// the process down, so with no room left a large reply becomes a failure, and a large note nothing.
    pub fn encode(&self, message: Message, to: &Response, framing: Framing) -> Bytes {
        let (bytes, is_reply) = (
            message.encode(framing),
            matches!(message, Message::Response { .. }),
        );
        drop(message);
        self.0
            .catalog
            .memory()
            .hold(bytes)
            .unwrap_or_else(|excess| {
                self.0.metrics.rejected(Rejection::Overloaded);
                let mut reply = Failure::too_large(excess).reply(to.method(), None, None);
                era::adapt_reply(&mut reply, to.method(), to.caller().revision);
                if is_reply {
                    Message::Response {
                        id: to.id().clone(),
                        reply,
                    }
                    .encode(framing)
                } else {
                    Bytes::new()
                }
            })
    }
}

pub(super) fn unavailable(limit: &str) -> Refusal {
    Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        Rejection::Overloaded,
        format!("The proxy has reached {limit}."),
    )
}

/// A reply rather than an HTTP status, which would end some clients' sessions.
pub(super) fn overloaded(request: &Request, revision: Revision, limit: &str) -> Refusal {
    let failure = Failure::not_sent(
        FailureCode::Overloaded,
        format!("the proxy has reached {limit}"),
    );
    let mut reply = failure
        .retry_after(Duration::from_secs(1))
        .reply(&request.method, None, None);
    era::adapt_reply(&mut reply, &request.method, revision);
    Refusal::of(
        StatusCode::OK,
        Rejection::Overloaded,
        request.id.clone(),
        reply,
    )
}
