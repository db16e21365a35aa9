//! Turns an object back into text.

use bytes::Bytes;

use super::{Key, Member, Object, Slot};
use crate::wire::Json;

/// Copying a shorter value costs less than writing it as a part of its own.
const MIN_SHARED_BYTES: usize = 64 << 10;

/// A piece of an encoded message.
pub enum Part {
    /// A slice of the message that came in, which already counts against its user's memory.
    Counted(Bytes),
    Uncounted(Bytes),
}

/// Collects an encoded message.
pub struct Output {
    /// All that follows the last of `parts`.
    pub text: String,
    /// `None` if everything is to be copied into `text`.
    pub parts: Option<Vec<Part>>,
}

impl Output {
    /// Adds a value, which `share` makes a part of its own if it is large.
    fn push_value(&mut self, value: &str, share: impl FnOnce() -> Part) {
        match &mut self.parts {
            Some(parts) if value.len() >= MIN_SHARED_BYTES => {
                parts.push(Part::Uncounted(std::mem::take(&mut self.text).into()));
                parts.push(share());
            }
            _ => self.text.push_str(value),
        }
    }
}

impl Object {
    /// Returns a close upper bound on the length of the object's text.
    pub fn size(&self) -> usize {
        const QUOTES_AND_COLON: usize = 3;
        const COMMA: usize = 1;
        const BRACES: usize = 2;
        let member_size = |member: &Member| {
            let head = match member.head.len() {
                0 => member.key.text(&self.source).len() + QUOTES_AND_COLON,
                length => length,
            };
            let value = match &member.value {
                Slot::Unchanged(span) => span.len(),
                Slot::Text(json) => json.text().len(),
                Slot::Split(object) => object.size(),
            };
            head + value + member.tail.len() + COMMA
        };
        self.members.iter().map(member_size).sum::<usize>() + self.padding.len() + BRACES
    }

    pub fn to_json(&self) -> Json {
        let mut output = Output {
            text: String::with_capacity(self.size()),
            parts: None,
        };
        self.write(&mut output);
        Json(output.text.into())
    }

    /// Whether some of its values are worth sending as they lie, without a copy.
    pub fn has_parts_to_share(&self) -> bool {
        self.size() >= MIN_SHARED_BYTES
    }

    pub(in crate::wire) fn write(&self, output: &mut Output) {
        let source: &str = &self.source;
        output.text.push('{');
        for (index, member) in self.members.iter().enumerate() {
            if index > 0 {
                output.text.push(',');
            }
            match &member.key {
                _ if !member.head.is_empty() => output.text.push_str(&source[member.head.clone()]),
                Key::Fixed(key) => {
                    output.text.push('"');
                    output.text.push_str(key);
                    output.text.push_str("\":");
                }
                other => {
                    output.text.push_str(Json::of(other.text(source)).text());
                    output.text.push(':');
                }
            }
            match &member.value {
                Slot::Unchanged(span) if self.is_counted => {
                    let value = &source[span.clone()];
                    let share = || Part::Counted(self.source.slice_ref(value).into_bytes());
                    output.push_value(value, share);
                }
                // A slice would keep all of the source in memory, and nobody would answer for it.
                Slot::Unchanged(span) => output.text.push_str(&source[span.clone()]),
                Slot::Text(json) => {
                    output.push_value(json.text(), || Part::Uncounted(json.clone().into_bytes()));
                }
                Slot::Split(object) => object.write(output),
            }
            if !member.tail.is_empty() {
                output.text.push_str(&source[member.tail.clone()]);
            }
        }
        output.text.push_str(&source[self.padding.clone()]);
        output.text.push('}');
    }
}
