//! A JSON object split into its members, so that one can be edited and every other byte kept.

mod read;
mod write;

use std::borrow::Cow;
use std::ops::Range;

use bytestring::ByteString;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::write::{Output, Part};
use super::{Json, json};

/// The members of a JSON object, in their original order.
///
/// This is how the proxy edits a message without changing the rest of it. A member is a span of the
/// text that arrived, until it is replaced or split further. Writing the object copies the untouched
/// spans back, so unknown fields, big numbers, escapes and white space all survive. A clone copies
/// the list of members, but none of the text.
///
/// Keys are compared after unescaping. If a key is repeated, reads see its last value and edits apply
/// to every occurrence.
#[derive(Clone, Debug, Default)]
pub struct Object {
    /// The text that the object was read from. Members point into it, and so share one reference to it.
    source: ByteString,
    /// Whether `source` already counts against a user's memory.
    is_counted: bool,
    members: Vec<Member>,
    /// The white space inside an object that arrived empty.
    padding: Span,
}

/// A part of an object's source.
type Span = Range<usize>;

/// One key and value, with the original text around the value.
#[derive(Clone, Debug)]
struct Member {
    key: Key,
    /// The text between the preceding comma or brace and the value. It is empty for an added member.
    head: Span,
    value: Slot,
    /// The white space after the value.
    tail: Span,
}

#[derive(Clone, Debug)]
enum Key {
    Unchanged(Span),
    /// One of the proxy's own, which needs no escaping.
    Fixed(&'static str),
    Unescaped(Box<str>),
}

#[derive(Clone, Debug)]
enum Slot {
    Unchanged(Span),
    Text(Json),
    Split(Box<Object>),
}

/// What a member can be set to.
#[derive(Clone)]
pub struct Value(Slot);

impl Key {
    #[inline]
    fn text<'a>(&'a self, source: &'a str) -> &'a str {
        match self {
            Self::Unchanged(span) => &source[span.clone()],
            Self::Fixed(key) => key,
            Self::Unescaped(key) => key,
        }
    }

    /// Most keys that are looked for are absent, and differ from the others in length.
    #[inline(always)]
    fn is(&self, wanted: &str, source: &str) -> bool {
        match self {
            Self::Unchanged(span) => {
                span.end - span.start == wanted.len()
                    && source.as_bytes()[span.clone()] == *wanted.as_bytes()
            }
            _ => self.text(source) == wanted,
        }
    }
}

impl Slot {
    fn to_json(&self, source: &ByteString) -> Json {
        match self {
            Self::Unchanged(span) => Json(source.slice_ref(&source[span.clone()])),
            Self::Text(json) => json.clone(),
            Self::Split(object) => object.to_json(),
        }
    }
}

impl Object {
    /// Converts one of the proxy's own values, which must serialize as an object.
    pub fn of(value: &impl Serialize) -> Self {
        Json::of(value).object().unwrap_or_default()
    }

    /// Notes that `message` counts against a user's memory. The object may have been read from a copy
    /// of it, without its line breaks.
    pub(super) fn mark_counted(&mut self, message: &[u8]) {
        self.is_counted = message.as_ptr() == self.source.as_ptr();
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.members
            .iter()
            .map(|member| member.key.text(&self.source))
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, Json)> {
        let values = self
            .members
            .iter()
            .map(|member| member.value.to_json(&self.source));
        self.keys().zip(values)
    }

    fn position(&self, key: &str) -> Option<usize> {
        let source: &str = &self.source;
        self.members
            .iter()
            .rposition(|member| member.key.is(key, source))
    }

    fn slot(&self, key: &str) -> Option<&Slot> {
        Some(&self.members[self.position(key)?].value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.position(key).is_some()
    }

    pub fn get(&self, key: &str) -> Option<Json> {
        Some(self.slot(key)?.to_json(&self.source))
    }

    pub fn str(&self, key: &str) -> Option<Cow<'_, str>> {
        match self.slot(key)? {
            Slot::Unchanged(span) => json::unquote(&self.source[span.clone()]),
            Slot::Text(json) => json.as_str(),
            Slot::Split(_) => None,
        }
    }

    pub fn decode<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get(key)?.decode()
    }

    pub fn object(&self, key: &str) -> Option<Cow<'_, Object>> {
        match self.slot(key)? {
            Slot::Split(object) => Some(Cow::Borrowed(object)),
            unsplit => unsplit.to_json(&self.source).object().map(Cow::Owned),
        }
    }

    /// The object under `key`, if it is already split.
    pub fn split(&self, key: &str) -> Option<&Object> {
        match self.slot(key)? {
            Slot::Split(object) => Some(object),
            Slot::Unchanged(_) | Slot::Text(_) => None,
        }
    }

    /// Returns the object under `key` for editing, after splitting it if necessary.
    pub fn object_mut(&mut self, key: &str) -> Option<&mut Object> {
        let position = self.position(key)?;
        let slot = &mut self.members[position].value;
        if !matches!(slot, Slot::Split(_)) {
            *slot = Slot::Split(Box::new(slot.to_json(&self.source).object()?));
        }
        match slot {
            Slot::Split(object) => Some(object),
            Slot::Unchanged(_) | Slot::Text(_) => None,
        }
    }

    /// Returns the object under `key`, and leaves an empty one in its place.
    pub fn take_object(&mut self, key: &str) -> Option<Object> {
        self.object_mut(key).map(std::mem::take)
    }

    /// Returns the object under `key`. A value that is missing or of another type is first replaced
    /// with an empty object.
    pub fn object_or_insert(&mut self, key: &'static str) -> &mut Object {
        if self.object_mut(key).is_none() {
            self.set(key, Object::default());
        }
        self.object_mut(key)
            .expect("the member was just made an object")
    }

    /// Replaces a member's value in its place, or appends the member. `key` must need no escaping.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        let Value(value) = value.into();
        let Some(last) = self.position(key) else {
            return self.append(Key::Fixed(key), value);
        };
        for earlier in &mut self.members[..last] {
            if earlier.key.is(key, &self.source) {
                earlier.value = value.clone();
            }
        }
        self.members[last].value = value;
    }

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    /// Appends a member whose key came from outside the proxy, and so may need escaping.
    pub fn push(&mut self, key: &str, value: impl Into<Value>) {
        self.append(Key::Unescaped(key.into()), value.into().0);
    }

    fn append(&mut self, key: Key, value: Slot) {
        self.members.push(Member {
            key,
            head: Span::default(),
            value,
            tail: Span::default(),
        });
    }

    /// Removes every member with this key, and returns whether there was one.
    pub fn remove(&mut self, key: &str) -> bool {
        let was_there = self.has(key);
        if was_there {
            self.retain(|other| other != key);
        }
        was_there
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.members
            .retain(|member| keep(member.key.text(&self.source)));
    }

    /// Replaces each value for which `edit` returns a new one. Returns whether any was replaced.
    pub fn replace_values(&mut self, edit: impl Fn(&Json) -> Option<Json>) -> bool {
        let mut is_edited = false;
        for member in &mut self.members {
            let Some(replacement) = edit(&member.value.to_json(&self.source)) else {
                continue;
            };
            member.value = Slot::Text(replacement);
            is_edited = true;
        }
        is_edited
    }

    /// Replaces each value with what `edit` makes of it, and removes the member if that is `None`.
    pub fn filter_map(&mut self, mut edit: impl FnMut(&str, Json) -> Option<Json>) {
        let source = &self.source;
        self.members.retain_mut(|member| {
            let Some(value) = edit(member.key.text(source), member.value.to_json(source)) else {
                return false;
            };
            member.value = Slot::Text(value);
            true
        });
    }

    /// Calls `edit` on each object in the array under `key`. An edit is kept only if `edit` returns
    /// true.
    pub fn edit_each(&mut self, key: &'static str, mut edit: impl FnMut(&mut Object) -> bool) {
        let edit_element = |element: &Json| {
            let mut object = element.object()?;
            edit(&mut object).then(|| object.to_json())
        };
        if let Some(edited) = self
            .get(key)
            .and_then(|array| array.splice_elements(edit_element))
        {
            self.set(key, edited);
        }
    }

    /// Finds a key that some parser would confuse with an earlier key of this object.
    pub fn ambiguous_key(&self) -> Option<&str> {
        const MAX_PAIRWISE_MEMBERS: usize = 8;
        if self.members.len() <= MAX_PAIRWISE_MEMBERS && self.keys().all(str::is_ascii) {
            let repeats = |(index, key): &(usize, &str)| {
                self.keys()
                    .take(*index)
                    .any(|other| other.eq_ignore_ascii_case(key))
            };
            return self.keys().enumerate().find(repeats).map(|(_, key)| key);
        }
        let mut seen = std::collections::HashSet::new();
        self.keys().find(|key| !seen.insert(fold_case(key)))
    }
}

/// Whether some parser would treat the two keys as equal. Go's parser ignores letter case, and
/// folds the Kelvin sign and the long s into ASCII.
pub fn same_key(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other)
        || (!(one.is_ascii() && other.is_ascii()) && fold_case(one) == fold_case(other))
}

fn fold_case(key: &str) -> String {
    key.to_uppercase().to_lowercase()
}

impl From<Json> for Value {
    fn from(json: Json) -> Self {
        Self(Slot::Text(json))
    }
}

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        Self(Slot::Split(Box::new(object)))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Json::of(text).into()
    }
}
