//! The bytes on the wire: messages, splicing, framing and the edits between protocol revisions.
//! This module does no I/O.

mod budget;
pub mod era;
mod error;
mod failure;
mod frame;
pub mod headers;
mod hello;
mod json;
mod lines;
mod message;
pub mod meta;
mod method;
pub mod notice;
mod object;
#[cfg(test)]
mod properties;
mod scan;
mod send_slot;
mod sse;

pub use budget::{
    CountedBytes, LimitExceeded, MemoryBudget, Priority, Reservation, SMALL_MESSAGE_BYTES, Share,
};
pub use era::{Era, Revision};
pub use error::{PeerError, RpcError};
pub use failure::{Failure, FailureCode, Outcome};
pub use frame::{Collector, Frame, Oversized, outline};
pub use hello::Hello;
pub use json::Json;
pub use lines::LineDecoder;
pub use message::{Framing, Malformed, Message, Reply, Request};
pub use method::{ListKind, Method};
pub use object::{Object, Part, same_key};
pub use rmcp::model::ErrorCode;
pub use scan::JsonError;
pub use send_slot::SendSlot;
pub use sse::{SseDecoder, SseEvent};

/// How the proxy introduces itself, to clients and to servers.
pub fn identity() -> rmcp::model::Implementation {
    rmcp::model::Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}
