//! Splits an object as it is scanned, so each byte is looked at once.

use bytestring::ByteString;

use super::{Key, Member, Object, Slot, Span};
use crate::wire::scan::Scanner;
use crate::wire::{Json, JsonError};

/// A member costs about 100 bytes however short its text is, so the number of members needs a limit
/// of its own.
const MAX_MEMBERS: usize = 10_000;
/// The capacity that the member list starts with when an object is split.
const INITIAL_MEMBERS: usize = 4;

/// Decides from a nested object's depth and key whether to split it in the same pass.
type Descend = fn(usize, &str) -> bool;

impl Json {
    /// Splits the top level into members, if the value is an object.
    pub fn object(&self) -> Option<Object> {
        Object::read(&self.0, |_, _| false).ok()
    }
}

impl Object {
    pub(in crate::wire) fn read(source: &ByteString, descend: Descend) -> Result<Self, JsonError> {
        let mut reader = Reader {
            source,
            scanner: Scanner::new(source),
            descend,
        };
        let object = reader.object(0)?;
        reader.scanner.end()?;
        Ok(object)
    }
}

struct Reader<'a> {
    source: &'a ByteString,
    scanner: Scanner<'a>,
    descend: Descend,
}

impl Reader<'_> {
    fn object(&mut self, depth: usize) -> Result<Object, JsonError> {
        self.scanner.expect(b'{', "an object")?;
        let mut object = Object {
            source: self.source.clone(),
            ..Object::default()
        };
        let mut start = self.scanner.at();
        if self.scanner.peek() == Some(b'}') {
            object.padding = self.since(start);
            self.scanner.take(b'}');
            return Ok(object);
        }
        object.members = Vec::with_capacity(INITIAL_MEMBERS);
        while object.members.len() < MAX_MEMBERS {
            object.members.push(self.member(start, depth)?);
            if self.scanner.take(b'}') {
                return Ok(object);
            }
            self.scanner.expect(b',', "a comma or a closing brace")?;
            start = self.scanner.at();
        }
        Err(JsonError::TooWide(MAX_MEMBERS))
    }

    /// `start` is just past the comma or brace before the member.
    fn member(&mut self, start: usize, depth: usize) -> Result<Member, JsonError> {
        let key = self.key()?;
        self.scanner.expect(b':', "a colon")?;
        let should_split =
            self.scanner.peek() == Some(b'{') && (self.descend)(depth, key.text(self.source));
        let head = self.since(start);
        let value = if should_split {
            Slot::Split(Box::new(self.object(depth + 1)?))
        } else {
            self.scanner.value()?;
            Slot::Unchanged(self.since(head.end))
        };
        let value_end = self.scanner.at();
        // Peeking skips the white space that becomes the member's tail.
        self.scanner.peek();
        let tail = self.since(value_end);
        Ok(Member {
            key,
            head,
            value,
            tail,
        })
    }

    /// Reads the next key and unescapes it.
    fn key(&mut self) -> Result<Key, JsonError> {
        let quoted = self.scanner.key()?;
        let end = self.scanner.at();
        let start = end - quoted.len();
        if !quoted.contains('\\') {
            return Ok(Key::Unchanged(start + 1..end - 1));
        }
        // A key with a lone surrogate is valid JSON but can't be a Rust string. The proxy never
        // looks for such a key, so the quoted text stands in for it.
        Ok(serde_json::from_str(quoted).map_or(Key::Unchanged(start..end), Key::Unescaped))
    }

    fn since(&self, start: usize) -> Span {
        start..self.scanner.at()
    }
}
