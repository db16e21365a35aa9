//! The limits on connections, requests and bytes in flight.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use prometheus::IntGauge;

use super::Refusal;
use crate::relay::{Relay, ResponseStream};
use crate::services::Services;
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Failure, FailureCode, Framing, Message, Priority, Request, Reservation, Revision, era,
};

/// How long a client is told to wait after the proxy has refused its request as overloaded.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Decides whether the proxy has the capacity for another connection, request or message.
pub struct Admission {
    relay: Arc<Relay>,
    services: Arc<Services>,
    connections: Arc<Occupancy>,
    requests: Arc<Occupancy>,
}

/// The setting that has no room left. It is shown by its name in the config.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "camelCase")]
pub enum Limit {
    MaxRequests,
    MaxBytesInFlight,
}

/// How many permits are out. Unlike a semaphore, it has no fixed size, so a reload can change the
/// limit.
struct Occupancy {
    count: AtomicUsize,
    gauge: IntGauge,
}

/// Counts one connection or request until it is dropped.
pub struct Permit(Arc<Occupancy>);

impl Occupancy {
    fn new(gauge: &IntGauge) -> Arc<Self> {
        Arc::new(Self {
            count: AtomicUsize::new(0),
            gauge: gauge.clone(),
        })
    }

    fn try_enter(self: &Arc<Self>, limit: usize) -> Option<Permit> {
        let add_one = |count| (count < limit).then_some(count + 1);
        self.count.fetch_update(Relaxed, Relaxed, add_one).ok()?;
        self.gauge.inc();
        Some(Permit(self.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Relaxed);
        self.0.gauge.dec();
    }
}

impl Admission {
    pub fn new(relay: Arc<Relay>, services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self {
            connections: Occupancy::new(&services.metrics.client_connections),
            requests: Occupancy::new(&services.metrics.requests_in_flight),
            relay,
            services,
        })
    }

    /// Admits a connection, unless `maxConnections` has been reached.
    pub fn admit_connection(&self) -> Option<Permit> {
        let permit = self
            .connections
            .try_enter(self.relay.settings().max_connections);
        if permit.is_none() {
            self.services.metrics.rejected(Rejection::Overloaded);
        }
        permit
    }

    /// Starts a reservation in the memory budget for collecting a client's messages.
    pub fn reserve(&self) -> Reservation {
        self.services.memory.reserve(Priority::Request)
    }

    pub fn admit_request(&self) -> Result<Permit, Limit> {
        if self.services.memory.is_overdrawn() {
            return Err(Limit::MaxBytesInFlight);
        }
        let permit = self.requests.try_enter(self.relay.settings().max_requests);
        permit.ok_or(Limit::MaxRequests)
    }

    /// Admits a long-lived stream, which counts as one request.
    pub(super) fn admit_stream(&self) -> Result<Permit, Refusal> {
        self.admit_request().map_err(unavailable)
    }

    /// Encodes a message, and counts it against the memory budget until it has been written.
    ///
    /// Clients that don't read must not take the process down. So when the budget is spent, a large
    /// reply is replaced by a failure, and a large notification is dropped.
    pub fn encode(&self, message: Message, response: &ResponseStream, framing: Framing) -> Bytes {
        let bytes = message.encode(framing);
        let is_reply = matches!(message, Message::Response { .. });
        drop(message);
        let excess = match self.services.memory.hold(bytes) {
            Ok(bytes) => return bytes,
            Err(excess) => excess,
        };
        self.services.metrics.rejected(Rejection::Overloaded);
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
pub(super) fn unavailable(limit: Limit) -> Refusal {
    Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        Rejection::Overloaded,
        format!("The proxy has reached {limit}."),
    )
}

/// Refuses a request with a JSON-RPC reply, because an HTTP error would end some clients' sessions.
pub(super) fn overloaded(request: &Request, revision: Revision, limit: Limit) -> Refusal {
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
