//! Newline framing, as on stdio.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::{Collector, Frame, Reservation};

/// From this length on a line is read in large pieces, with fewer system calls. Afterwards the read buffer is
/// replaced, or an idle connection would keep all that memory.
const LONG_LINE: usize = 32 << 10;
const LARGE_PIECE: usize = 256 << 10;
const LONGEST_GUESS: usize = 4 << 20;

/// Yields each line without its LF or CRLF.
pub struct LineDecoder {
    /// How much of the buffer is known to hold no line break.
    scanned: usize,
    /// A peer that has sent one long line tends to send more of that length, and growing a buffer copies it.
    last_long_line: usize,
    /// Only an oversized line passes through here; others are split off the read buffer without a copy.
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
        // The last byte stays, in case it is the CR of a CRLF.
        let settled = buffer.len().saturating_sub(1);
        if self.overflow.cover(settled).is_err() {
            self.overflow.push(&buffer.split_to(settled));
        }
        self.scanned = buffer.len();
        if self.scanned >= LONG_LINE && self.overflow.is_empty() {
            let expected = self
                .last_long_line
                .min(LONGEST_GUESS)
                .saturating_sub(self.scanned);
            if buffer.capacity() - self.scanned < LONG_LINE {
                buffer.reserve(expected + LARGE_PIECE);
            }
        }
        Ok(None)
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let line = self.decode(buffer)?;
        Ok(line.or_else(|| (!buffer.is_empty()).then(|| self.finish(buffer.split().freeze()))))
    }
}
