//! The bytes on the wire: messages, splicing, framing and the edits between protocol revisions. No I/O.

pub mod era;
mod failure;
mod frame;
pub mod headers;
mod json;
mod lines;
mod message;
pub mod meta;
mod method;
mod object;
#[cfg(test)]
mod properties;
mod room;
mod scan;
mod sse;
mod ticket;

pub use era::{Era, Revision};
pub use failure::{Code, Failure, Outcome};
pub use frame::{Collector, Frame};
pub use json::{Json, JsonError};
pub use lines::LineDecoder;
pub use message::{Framing, Malformed, Message, Reply, Request};
pub use method::{ListKind, Method};
pub use object::{Object, same_key};
pub use rmcp::model::ErrorCode;
pub use room::{Claim, Excess, Priority, Room, Share};
pub use sse::{SseDecoder, SseEvent};
pub use ticket::Ticket;

/// How the proxy introduces itself, to clients and to servers.
pub fn identity() -> rmcp::model::Implementation {
    rmcp::model::Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}
