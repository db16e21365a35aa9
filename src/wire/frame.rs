//! Gathers one message in bounded memory, however large it is.

use bytes::Bytes;

use super::{LimitExceeded, Malformed, Message, Reservation};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Whole(Bytes),
    /// Only the top level is left, as in `{"result":{},"id":7}`: enough to tell which request to fail.
    Oversized(Bytes, LimitExceeded),
}

impl Frame {
    /// Parses a whole frame, or the outline of an oversized one.
    pub fn parse(self) -> Result<Message, Malformed> {
        let (Self::Whole(bytes) | Self::Oversized(bytes, _)) = self;
        Message::parse(bytes)
    }

    /// Parses a large frame on another thread: at up to 2 ms for each MiB, it would hold up every other call.
    pub async fn parse_aside(self) -> Result<Message, Malformed> {
        const LARGE: usize = 2 << 20;
        match &self {
            Self::Whole(bytes) if bytes.len() > LARGE => {
                let frame = self.clone();
                tokio::task::spawn_blocking(|| frame.parse())
                    .await
                    .unwrap_or_else(|_| self.parse())
            }
            _ => self.parse(),
        }
    }
}

pub struct Collector {
    reservation: Reservation,
    bytes: Vec<u8>,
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

    /// Claims room for a message of this length, or else gives up on keeping it whole.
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
        let _ = self.cover(self.bytes.len() + part.len());
        match &mut self.outline {
            Some((outline, _)) => outline.skim(part),
            None => self.bytes.extend_from_slice(part),
        }
    }

    /// Ends the message with `last`, which isn't copied if it is all there is, and starts the next.
    pub fn finish(&mut self, last: Bytes) -> Frame {
        if self.is_empty() && self.cover(last.len()).is_ok() {
            return Frame::Whole(self.reservation.hand_to(last));
        }
        self.push(&last);
        match self.outline.take() {
            Some((outline, excess)) => Frame::Oversized(outline.kept.into(), excess),
            None => Frame::Whole(
                self.reservation
                    .hand_to(std::mem::take(&mut self.bytes).into()),
            ),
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
