//! Server-sent events, decoded in bounded memory.

use std::time::Duration;

use bytes::{Buf, Bytes};

use super::{Collector, Frame, Reservation};

/// A line other than a `data` line is truncated to this length.
const MAX_FIELD_BYTES: usize = 1024;

/// One event that has data.
#[derive(Debug, PartialEq)]
pub struct SseEvent {
    /// The event's name. It is empty if the event had none, which means `message`.
    pub name: String,
    pub data: Frame,
}

/// Decodes events from a stream that arrives in chunks of any size.
pub struct SseDecoder {
    position: Position,
    /// The line so far, unless it is a `data` line.
    field: Vec<u8>,
    /// Whether the previous byte was a CR, in which case an LF belongs to the same line break.
    after_cr: bool,
    name: String,
    data: Collector,
    has_data: bool,
    /// The id of the event being read, which becomes `last_id` when the event ends.
    id: Option<String>,
    /// The id of the last whole event, from which a broken stream can be resumed.
    pub last_id: Option<String>,
    /// How long the server asks its clients to wait before they reconnect.
    pub retry: Option<Duration>,
}

/// Where the decoder is within the current line.
#[derive(Debug, PartialEq, Eq)]
enum Position {
    Field,
    /// Just past `data:`, where one space is dropped.
    DataStart,
    Data,
}

impl SseDecoder {
    pub fn new(reservation: Reservation) -> Self {
        Self {
            position: Position::Field,
            field: Vec::new(),
            after_cr: false,
            name: String::new(),
            data: Collector::new(reservation),
            has_data: false,
            id: None,
            last_id: None,
            retry: None,
        }
    }

    /// Consumes `input` up to the end of the next event that has data, and returns that event. If
    /// no such event ends in `input`, consumes all of `input` and returns `None`.
    pub fn decode(&mut self, input: &mut Bytes) -> Option<SseEvent> {
        while let Some(&byte) = input.first() {
            if self.position == Position::Data && !matches!(byte, b'\r' | b'\n') {
                let length = memchr::memchr2(b'\r', b'\n', input).unwrap_or(input.len());
                self.data.push(&input[..length]);
                input.advance(length);
                continue;
            }
            let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
            match (&self.position, byte) {
                (_, b'\n') if after_cr => {}
                (_, b'\r' | b'\n') => {
                    if let Some(event) = self.end_line() {
                        input.advance(1);
                        return Some(event);
                    }
                }
                (Position::Field, b':') if self.field_name() == b"data" => self.start_data(),
                (Position::Field, _) if self.field.len() < MAX_FIELD_BYTES => self.field.push(byte),
                (Position::Field, _) => {}
                (_, b' ') => self.position = Position::Data,
                (_, _) => {
                    self.position = Position::Data;
                    continue;
                }
            }
            input.advance(1);
        }
        None
    }

    /// The line so far, without a leading byte order mark.
    fn field_name(&self) -> &[u8] {
        self.field
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&self.field)
    }

    fn start_data(&mut self) {
        if self.has_data {
            self.data.push(b"\n");
        }
        self.has_data = true;
        self.field.clear();
        self.position = Position::DataStart;
    }

    fn end_line(&mut self) -> Option<SseEvent> {
        if self.position != Position::Field {
            self.position = Position::Field;
            return None;
        }
        if self.field.is_empty() {
            return self.end_event();
        }
        let line = String::from_utf8_lossy(self.field_name()).into_owned();
        self.field.clear();
        let (name, value) = line.split_once(':').unwrap_or((&line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match name {
            "event" => value.clone_into(&mut self.name),
            "id" => self.id = Some(value.to_owned()),
            "retry" => {
                if let Ok(millis) = value.parse() {
                    self.retry = Some(Duration::from_millis(millis));
                }
            }
            _ => {}
        }
        None
    }

    fn end_event(&mut self) -> Option<SseEvent> {
        if let Some(id) = self.id.take() {
            self.last_id = Some(id).filter(|id| !id.is_empty());
        }
        self.has_data = false;
        let name = std::mem::take(&mut self.name);
        if self.data.is_empty() {
            return None;
        }
        let data = self.data.finish(Bytes::new());
        Some(SseEvent { name, data })
    }
}
