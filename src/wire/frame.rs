//! Gathers one message in bounded memory, however large it is.

use bytes::{Bytes, BytesMut};

use super::{Malformed, Message};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Whole(Bytes),
    /// Only the top level is left, as in `{"result":{},"id":7}`: enough to tell which request to fail.
    Oversized(Bytes),
}

impl Frame {
    /// Parses a whole frame, or the outline of an oversized one.
    pub fn parse(self) -> Result<Message, Malformed> {
        let (Self::Whole(bytes) | Self::Oversized(bytes)) = self;
        Message::parse(bytes)
    }

    /// Parses a large frame on another thread: at up to 2 ms for each MiB, it would hold up every other call.
    pub async fn parse_aside(self) -> Result<Message, Malformed> {
        const LARGE: usize = 512 << 10;
        match &self {
            Self::Whole(bytes) if bytes.len() > LARGE => {
                let frame = self.clone();
                tokio::task::spawn_blocking(|| frame.parse()).await.unwrap_or_else(|_| self.parse())
            }
            _ => self.parse(),
        }
    }
}

#[derive(Debug)]
pub struct Collector {
    limit: usize,
    bytes: BytesMut,
    outline: Option<Outline>,
}

impl Collector {
    pub fn new(limit: usize) -> Self {
        Self { limit, bytes: BytesMut::new(), outline: None }
    }

    /// Makes room at once for a message whose length is known.
    pub fn reserve(&mut self, length: usize) {
        if length <= self.limit {
            self.bytes.reserve(length);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.outline.is_none()
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub fn push(&mut self, part: &[u8]) {
        if self.outline.is_none() && self.bytes.len() + part.len() <= self.limit {
            return self.bytes.extend_from_slice(part);
        }
        let outline = self.outline.get_or_insert_default();
        outline.skim(&std::mem::take(&mut self.bytes));
        outline.skim(part);
    }

    /// Ends the message with `last`, which isn't copied if it is all there is, and starts the next.
    pub fn finish(&mut self, last: Bytes) -> Frame {
        if self.is_empty() && last.len() <= self.limit {
            return Frame::Whole(last);
        }
        self.push(&last);
        match self.outline.take() {
            Some(outline) => Frame::Oversized(outline.kept.into()),
            None => Frame::Whole(std::mem::take(&mut self.bytes).freeze()),
        }
    }
}

#[derive(Debug, Default)]
struct Outline {
    kept: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    const MAX_BYTES: usize = 4096;

    fn skim(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let before = self.depth;
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if before.min(self.depth) <= 1 && self.kept.len() < Self::MAX_BYTES {
                self.kept.push(byte);
            }
        }
    }
}
