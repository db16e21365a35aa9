//! Collects one message in bounded memory, however large the message is.

use bytes::Bytes;

use super::{CountedBytes, LimitExceeded, Malformed, Message, Reply, Reservation};

/// One message as it was cut from a stream, not yet parsed.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Whole(CountedBytes),
    Oversized(Oversized),
}

/// What is kept of a message that exceeded a limit.
#[derive(Clone, Debug, PartialEq)]
pub struct Oversized {
    /// Its top level, as in `{"result":{},"id":7}`, which is enough to tell which request to fail.
    pub outline: Bytes,
    pub excess: LimitExceeded,
    /// Whether it seems to have an idempotency key, or to be a later round of a call.
    pub may_follow_a_call: bool,
}

impl Frame {
    /// Parses a whole frame, or the outline of an oversized one.
    pub fn parse(&self) -> Result<Message, Malformed> {
        let bytes = match self {
            Self::Whole(bytes) => bytes,
            Self::Oversized(oversized) => return Message::parse(oversized.outline.clone()),
        };
        let mut message = Message::parse(Bytes::clone(bytes))?;
        if bytes.is_counted()
            && let Message::Response {
                reply: Reply::Result(result),
                ..
            } = &mut message
        {
            result.mark_counted(bytes);
        }
        Ok(message)
    }

    /// Parses the frame, on a blocking thread if it is large. Parsing takes up to 2 ms for each
    /// MiB, which would hold up every other call on this thread.
    pub async fn parse_offloaded(&self) -> Result<Message, Malformed> {
        const MAX_INLINE_BYTES: usize = 2 << 20;
        match self {
            Self::Whole(message) if message.len() > MAX_INLINE_BYTES => {
                let frame = self.clone();
                tokio::task::spawn_blocking(move || frame.parse())
                    .await
                    .unwrap_or_else(|_| self.parse())
            }
            _ => self.parse(),
        }
    }
}

/// Joins the parts of a message into a [`Frame`], within the memory budget.
pub struct Collector {
    reservation: Reservation,
    bytes: Vec<u8>,
    /// Replaces `bytes` once the message has exceeded a limit.
    outline: Option<(Outline, LimitExceeded)>,
}

impl Collector {
    pub fn new(reservation: Reservation) -> Self {
        Self {
            reservation,
            bytes: Vec::new(),
            outline: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.outline.is_none()
    }

    /// Reserves memory for a message of `length` bytes. If the message doesn't fit, the collector
    /// keeps only its outline from then on.
    pub fn cover(&mut self, length: usize) -> Result<(), LimitExceeded> {
        if let Some((_, excess)) = &self.outline {
            return Err(*excess);
        }
        let Err(excess) = self.reservation.cover(length) else {
            return Ok(());
        };
        let mut outline = Outline::default();
        outline.skim(&std::mem::take(&mut self.bytes));
        self.outline = Some((outline, excess));
        self.reservation.release();
        Err(excess)
    }

    pub fn push(&mut self, part: &[u8]) {
        // An exceeded limit is recorded in `self.outline`, and `finish` reports it.
        let _ = self.cover(self.bytes.len() + part.len());
        match &mut self.outline {
            Some((outline, _)) => outline.skim(part),
            None => self.bytes.extend_from_slice(part),
        }
    }

    /// Ends the message with the part `last`, and resets the collector for the next message. If
    /// `last` is the whole message, it isn't copied.
    pub fn finish(&mut self, last: Bytes) -> Frame {
        if self.is_empty() && self.cover(last.len()).is_ok() {
            return Frame::Whole(self.reservation.attach_to(last));
        }
        self.push(&last);
        match self.outline.take() {
            Some((outline, excess)) => Frame::Oversized(Oversized {
                outline: outline.kept.into(),
                excess,
                may_follow_a_call: outline.may_follow_a_call,
            }),
            None => {
                let message = Bytes::from(std::mem::take(&mut self.bytes));
                Frame::Whole(self.reservation.attach_to(message))
            }
        }
    }
}

/// Returns the top level of a JSON object, even if what is nested in it is invalid or cut off.
pub fn outline(text: &[u8]) -> Vec<u8> {
    let mut outline = Outline::default();
    outline.skim(text);
    outline
        .kept
        .extend(std::iter::repeat_n(b'}', outline.depth.min(2)));
    outline.kept
}

/// The top level of a message, with its nested objects and arrays emptied.
#[derive(Debug, Default)]
struct Outline {
    kept: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the string that is being read.
    string: Vec<u8>,
    may_follow_a_call: bool,
}

impl Outline {
    const MAX_BYTES: usize = 4096;
    const MAX_STRING_BYTES: usize = 64;
    /// How deep the keys of `params._meta` are.
    const META_DEPTH: usize = 3;

    /// Tracks the nesting through `bytes`, and keeps those that belong to the top level.
    fn skim(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let depth_before = self.depth;
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (false, b'"') => self.in_string = true,
                (true, b'"') => self.end_string(),
                (true, _) if self.string.len() < Self::MAX_STRING_BYTES => self.string.push(byte),
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if depth_before.min(self.depth) <= 1 && self.kept.len() < Self::MAX_BYTES {
                self.kept.push(byte);
            }
        }
    }

    fn end_string(&mut self) {
        let is_marker = self.string.ends_with(b"idempotencyKey")
            || matches!(&self.string[..], b"requestState" | b"inputResponses");
        self.may_follow_a_call |= is_marker && self.depth <= Self::META_DEPTH;
        self.string.clear();
        self.in_string = false;
    }
}
