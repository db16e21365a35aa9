//! Makes what it can of a frame from a server that is not one well-formed message.

use bytes::Bytes;

use crate::wire::{Frame, Json, Malformed, Message, outline};

/// What an ill-formed frame comes to.
pub enum Salvage {
    /// The messages that an SDK would read in it.
    Messages(Vec<Message>),
    /// It is meant as the reply with this id.
    UnreadableReply { id: Json, fault: Malformed },
    /// It can be tied to no request, as with a line of a log.
    Noise,
}

/// Invalid UTF-8 becomes U+FFFD, a byte order mark is dropped, and a batch is split.
pub fn salvage(frame: &Frame, fault: Malformed) -> Salvage {
    let bytes: &[u8] = match frame {
        Frame::Whole(bytes) => bytes,
        Frame::Oversized(oversized) => &oversized.outline,
    };
    let text = String::from_utf8_lossy(bytes);
    let text = Bytes::from(text.trim_start_matches('\u{feff}').to_owned());

    let members = match frame {
        Frame::Whole(_) => {
            Message::parse_batch(&text).unwrap_or_else(|| vec![Message::parse(text.clone())])
        }
        Frame::Oversized(_) => Vec::new(),
    };
    let messages: Vec<Message> = members.into_iter().flatten().collect();
    if !messages.is_empty() {
        return Salvage::Messages(messages);
    }
    match reply_id(&text) {
        Some(id) => Salvage::UnreadableReply { id, fault },
        None => Salvage::Noise,
    }
}

/// Only the top level is looked at, since the fault is usually in the payload.
fn reply_id(text: &[u8]) -> Option<Json> {
    let envelope = Json::parse(outline(text)).ok()?.object()?;
    let has_payload = ["result", "error"]
        .iter()
        .any(|key| envelope.object(key).is_some());
    let is_reply = !envelope.has("method") && (has_payload || envelope.has("jsonrpc"));
    envelope.get("id").filter(|_| is_reply)
}
