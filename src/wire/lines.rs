//! Newline framing, as on stdio.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::{Collector, Frame, Reservation};

/// A line of at least this length is read in large pieces, with fewer system calls. Afterwards the
/// read buffer is replaced, because an idle connection would otherwise keep all that memory.
const LONG_LINE: usize = 32 << 10;
/// The space that is added to the read buffer beyond a long line's predicted length.
const LARGE_READ: usize = 256 << 10;
/// A line is predicted to be at most this many times as long as what has come of it.
const MAX_PREDICTED_GROWTH: usize = 64;

/// Yields each line without its LF or CRLF.
pub struct LineDecoder {
    /// How much of the buffer is known to hold no line break.
    scanned: usize,
    /// The length of the previous long line, used to size the buffer ahead of time. A peer that has
    /// sent one long line tends to send more of that length, and growing a buffer copies it.
    last_long_line: usize,
    /// Collects an oversized line. Other lines are split off the read buffer without a copy.
    overflow: Collector,
}

impl LineDecoder {
    pub fn new(reservation: Reservation) -> Self {
        Self {
            scanned: 0,
            last_long_line: 0,
            overflow: Collector::new(reservation),
        }
    }

    fn finish(&mut self, mut line: Bytes) -> Frame {
        self.scanned = 0;
        if line.ends_with(b"\r") {
            line.truncate(line.len() - 1);
        }
        self.overflow.finish(line)
    }
}

impl Decoder for LineDecoder {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        if let Some(offset) = memchr::memchr(b'\n', &buffer[self.scanned..]) {
            let mut line = buffer.split_to(self.scanned + offset + 1).freeze();
            line.truncate(line.len() - 1);
            if line.len() >= LONG_LINE {
                self.last_long_line = line.len();
                *buffer = BytesMut::from(&buffer[..]);
            }
            return Ok(Some(self.finish(line)));
        }
        // The last byte stays in the buffer, because it may be the CR of a CRLF.
        let known_length = buffer.len().saturating_sub(1);
        if self.overflow.cover(known_length).is_err() {
            self.overflow.push(&buffer.split_to(known_length));
        }
        self.scanned = buffer.len();
        if self.scanned >= LONG_LINE && self.overflow.is_empty() {
            let expected = self
                .last_long_line
                .min(self.scanned * MAX_PREDICTED_GROWTH)
                .saturating_sub(self.scanned);
            if buffer.capacity() - self.scanned < LONG_LINE {
                buffer.reserve(expected + LARGE_READ);
            }
        }
        Ok(None)
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        if let Some(line) = self.decode(buffer)? {
            return Ok(Some(line));
        }
        if buffer.is_empty() {
            return Ok(None);
        }
        let unterminated = buffer.split().freeze();
        Ok(Some(self.finish(unterminated)))
    }
}
