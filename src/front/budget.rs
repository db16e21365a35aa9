//! The limits on connections, requests and bytes in flight. The gauges that report them are also what counts them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use prometheus::IntGauge;

use super::Refusal;
use crate::relay::{Relay, Response};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Code, Failure, Framing, Message, Outcome, Request, Revision, era};

/// A message up to this size is always read or written, so that cancellations and errors get through.
pub const SMALL: usize = 16 << 10;

#[derive(Clone)]
pub struct Budget(Arc<Relay>);

/// Part of a gauge, given back on drop.
pub struct Share(IntGauge, i64);

/// What one request holds of the budget.
pub struct Charge {
    bytes: Share,
    _request: Option<Share>,
}

impl Share {
    fn of(gauge: &IntGauge, amount: usize) -> Self {
        gauge.add(amount as i64);
        Self(gauge.clone(), amount as i64)
    }

    fn is_within(&self, limit: usize) -> bool {
        self.0.get() <= limit as i64
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.sub(self.1);
    }
}

impl Budget {
    pub fn new(relay: &Arc<Relay>) -> Self {
        Self(relay.clone())
    }

    pub fn connect(&self) -> Option<Share> {
        let share = Share::of(&self.0.metrics.client_connections, 1);
        let has_room = share.is_within(self.0.catalog.settings().max_connections);
        if !has_room {
            self.0.metrics.rejected(Rejection::Overloaded);
        }
        has_room.then_some(share)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        Charge { bytes: Share::of(&self.0.metrics.bytes_in_flight, bytes), _request: None }
    }

    /// Adds a part of a body as it is read. False if there is no room for the body.
    pub fn grow(&self, charge: &mut Charge, bytes: usize) -> bool {
        charge.bytes.0.add(bytes as i64);
        charge.bytes.1 += bytes as i64;
        charge.bytes.1 <= SMALL as i64 || charge.bytes.is_within(self.0.catalog.settings().max_bytes_in_flight)
    }

    /// Lets a request or a standing stream begin, or names the limit that is reached.
    pub fn admit(&self, charge: Charge) -> Result<Charge, &'static str> {
        let (settings, request) = (self.0.catalog.settings(), Share::of(&self.0.metrics.requests_in_flight, 1));
        match (request.is_within(settings.max_requests), charge.bytes.is_within(settings.max_bytes_in_flight)) {
            (false, _) => Err("maxRequests"),
            (_, false) => Err("maxBytesInFlight"),
            _ => Ok(Charge { _request: Some(request), ..charge }),
        }
    }

    pub(super) fn admit_stream(&self) -> Result<Charge, Refusal> {
        let full = |limit| {
            Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                Rejection::Overloaded,
                format!("The proxy has reached {limit}."),
            )
        };
        self.admit(self.charge(0)).map_err(full)
    }

    /// Encodes a message, and counts it until it has been written.
    ///
    /// A reply can't be refused, only lost, so replies may overdraw the budget. But clients that don't read
    /// must not take the process down, so past twice the limit a large one is dropped.
    pub fn encode(&self, message: Message, to: &Response, framing: Framing) -> Bytes {
        struct Counted(Bytes, #[expect(dead_code, reason = "held for its drop")] Share);
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let bytes = message.encode(framing);
        if bytes.len() <= SMALL {
            return bytes;
        }
        let share = Share::of(&self.0.metrics.bytes_in_flight, bytes.len());
        match message {
            Message::Response { id, .. } if !share.is_within(2 * self.0.catalog.settings().max_bytes_in_flight) => {
                let cause = "the reply was dropped, because unread replies have used up maxBytesInFlight";
                let mut reply =
                    Failure::new(Code::ResultTooLarge, Outcome::Unknown, cause).reply(to.method(), None, None);
                era::adapt_reply(&mut reply, to.method(), to.caller().revision);
                self.0.metrics.rejected(Rejection::Overloaded);
                Message::Response { id, reply }.encode(framing)
            }
            _ => Bytes::from_owner(Counted(bytes, share)),
        }
    }
}

/// A reply rather than an HTTP status, which would end some clients' sessions.
pub fn overloaded(request: &Request, revision: Revision, limit: &str) -> Refusal {
    let failure = Failure::not_sent(Code::Overloaded, format!("the proxy has reached {limit}"));
    let mut reply = failure.retry_after(Duration::from_secs(1)).reply(&request.method, None, None);
    era::adapt_reply(&mut reply, &request.method, revision);
    Refusal::of(StatusCode::OK, Rejection::Overloaded, request.id.clone(), reply)
}
