//! The limits on connections, requests and bytes in flight.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use prometheus::IntGauge;

use super::Refusal;
use crate::caller::Owner;
use crate::fairness::{Permit, Quota};
use crate::relay::Relay;
use crate::services::Services;
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    CountedBytes, Failure, FailureCode, LimitExceeded, Outcome, Priority, Request, Revision, era,
    headers, meta,
};

/// How long a client is told to wait after the proxy has refused its request as overloaded.
pub(super) const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Decides whether the proxy has the capacity for another connection or request.
pub struct Admission {
    relay: Arc<Relay>,
    services: Arc<Services>,
    connections: Arc<AtomicUsize>,
    requests: Quota,
}

/// The setting that has no room left. It is shown by its name in the config.
#[derive(Clone, Copy, strum::Display)]
pub enum Limit {
    #[strum(to_string = "maxRequests")]
    Requests,
    #[strum(to_string = "maxBytesInFlight")]
    Bytes,
    #[strum(to_string = "perUser.maxBytesInFlight")]
    BytesPerUser,
    #[strum(to_string = "perTenant.maxBytesInFlight")]
    BytesPerTenant,
}

impl From<LimitExceeded> for Limit {
    fn from(excess: LimitExceeded) -> Self {
        match excess {
            LimitExceeded::PerUser => Self::BytesPerUser,
            LimitExceeded::PerTenant => Self::BytesPerTenant,
            _ => Self::Bytes,
        }
    }
}

/// Counts one connection until it is dropped.
pub struct ConnectionPermit {
    connections: Arc<AtomicUsize>,
    gauge: IntGauge,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.connections.fetch_sub(1, Relaxed);
        self.gauge.dec();
    }
}

/// Counts one request until it is dropped.
pub struct RequestPermit {
    _permit: Permit,
    gauge: IntGauge,
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

impl Admission {
    pub fn new(relay: Arc<Relay>, services: Arc<Services>) -> Self {
        Self {
            relay,
            services,
            connections: Arc::default(),
            requests: Quota::default(),
        }
    }

    /// Admits a connection, unless `maxConnections` has been reached.
    pub fn admit_connection(&self) -> Option<ConnectionPermit> {
        let limit = self.relay.settings().max_connections;
        let add_one = |count| (count < limit).then_some(count + 1);
        if self
            .connections
            .fetch_update(Relaxed, Relaxed, add_one)
            .is_err()
        {
            self.services.metrics.rejected(Rejection::Overloaded);
            return None;
        }
        let gauge = self.services.metrics.client_connections.clone();
        gauge.inc();
        Some(ConnectionPermit {
            connections: self.connections.clone(),
            gauge,
        })
    }

    /// Admits a request, and counts its `body` against its user from now on.
    pub fn admit_request(&self, owner: Owner, body: &CountedBytes) -> Result<RequestPermit, Limit> {
        self.services
            .memory
            .assign(body, &owner, Priority::Request)?;
        self.admit(owner)
    }

    /// Admits a long-lived stream, which counts as one request.
    pub fn admit_stream(&self, owner: Owner) -> Result<RequestPermit, Refusal> {
        self.admit(owner).map_err(unavailable)
    }

    fn admit(&self, owner: Owner) -> Result<RequestPermit, Limit> {
        // A user who leaves this much unread would only have her next reply dropped.
        self.services.memory.check_own_use(&owner)?;
        let limit = self.relay.settings().max_requests;
        let permit = self
            .requests
            .try_acquire(owner, limit)
            .ok_or(Limit::Requests)?;
        let gauge = self.services.metrics.requests_in_flight.clone();
        gauge.inc();
        Ok(RequestPermit {
            _permit: permit,
            gauge,
        })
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

/// Whether a request may be the retry or the next round of a call that has run.
pub(super) fn may_follow_a_call(request: &Request, request_headers: &HeaderMap) -> bool {
    meta::has(&request.params, meta::IDEMPOTENCY_KEY)
        || request_headers.contains_key(headers::IDEMPOTENCY_KEY)
        || era::is_later_round(&request.params)
}

/// Refuses a request with a JSON-RPC reply, because an HTTP error would end some clients' sessions.
///
/// A request that `may_follow_a_call`, as a retry does, is not told that the call didn't run.
pub(super) fn overloaded(
    request: &Request,
    revision: Revision,
    limit: Limit,
    may_follow_a_call: bool,
) -> Refusal {
    let cause = format!("the proxy has reached {limit}");
    let failure = if may_follow_a_call {
        let cause = cause
            + ", and has not looked for an earlier attempt; the same request is safe to repeat";
        Failure::new(FailureCode::Overloaded, Outcome::Unknown, cause)
    } else {
        Failure::not_sent(FailureCode::Overloaded, cause)
    };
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
