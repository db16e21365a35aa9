//! A JSON value kept as the text it arrived in.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use bytestring::ByteString;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::Object;
use super::scan::Scanner;

/// One valid JSON value with no line break in it. Clones share the text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Json(pub(super) ByteString);

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("the text is not UTF-8")]
    Encoding,
    #[error("expected {0} at byte {1}")]
    Expected(&'static str, usize),
    #[error("an object has more than {0} members")]
    TooWide(usize),
}

impl Json {
    pub const NULL: Self = Self::literal("null");
    pub const TRUE: Self = Self::literal("true");
    pub const EMPTY_OBJECT: Self = Self::literal("{}");

    pub const fn literal(text: &'static str) -> Self {
        Self(ByteString::from_static(text))
    }

    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        Self(
            serde_json::to_string(value)
                .expect("the proxy's own values have string keys")
                .into(),
        )
    }

    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self, JsonError> {
        let text = one_line(bytes.into())?;
        Ok(Self(text.slice_ref(sole_value(&text)?)))
    }

    pub fn array<'a>(elements: impl IntoIterator<Item = &'a Json>) -> Self {
        let texts: Vec<&str> = elements.into_iter().map(Json::text).collect();
        Self(format!("[{}]", texts.join(",")).into())
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0.into_bytes()
    }

    /// A copy that doesn't keep the whole message it came from in memory.
    pub fn detached(&self) -> Self {
        Self(self.text().into())
    }

    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if inner.contains('\\') {
            self.decode().map(Cow::Owned)
        } else {
            Some(Cow::Borrowed(inner))
        }
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(&self.0).ok()
    }

    /// One of the proxy's own ids. They are numbers, though some peers give them back as strings.
    pub fn as_serial(&self) -> Option<u64> {
        self.0.trim_matches('"').parse().ok()
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with('{')
    }

    pub fn object(&self) -> Option<Object> {
        Object::read(&self.0, |_, _| false).ok()
    }

    pub fn elements(&self) -> Option<Vec<Json>> {
        let elements: Vec<&RawValue> = serde_json::from_str(&self.0).ok()?;
        Some(
            elements
                .into_iter()
                .map(|element| Self(self.0.slice_ref(element.get())))
                .collect(),
        )
    }

    /// Replaces the elements of an array for which `edit` gives a value, and keeps every other byte.
    /// `None` if nothing changed.
    pub fn splice_elements(&self, mut edit: impl FnMut(&Json) -> Option<Json>) -> Option<Json> {
        let (mut spliced, mut copied) = (String::new(), 0);
        for element in self.elements()? {
            if let Some(replacement) = edit(&element) {
                let start = element.0.as_ptr().addr() - self.0.as_ptr().addr();
                spliced.extend([&self.0[copied..start], replacement.text()]);
                copied = start + element.0.len();
            }
        }
        (copied > 0).then(|| Self((spliced + &self.0[copied..]).into()))
    }

    /// Replaces string values at any depth, in the same way. Keys stay as they are.
    pub fn splice_strings(&self, mut edit: impl FnMut(&str) -> Option<String>) -> Option<Json> {
        let (mut spliced, mut copied, mut at) = (String::new(), 0, 0);
        // In valid JSON, every quote outside a string opens one.
        while let Some(offset) = self.0[at..].find('"') {
            let start = at + offset;
            let string = Self(
                self.0
                    .slice_ref(Scanner::new(&self.0[start..]).value().ok()?),
            );
            at = start + string.0.len();
            let is_key = self.0[at..].trim_start().starts_with(':');
            if let Some(replacement) = string
                .as_str()
                .filter(|_| !is_key)
                .and_then(|text| edit(&text))
            {
                spliced.extend([&self.0[copied..start], Json::of(&replacement).text()]);
                copied = at;
            }
        }
        (copied > 0).then(|| Self((spliced + &self.0[copied..]).into()))
    }
}

fn sole_value(text: &str) -> Result<&str, JsonError> {
    let mut scanner = Scanner::new(text);
    let value = scanner.value()?;
    scanner.end().map(|()| value)
}

/// Line breaks would break both framings, so they become spaces. That comes after validation:
/// one inside a string is an error, and must stay one.
pub(super) fn one_line(bytes: Bytes) -> Result<ByteString, JsonError> {
    let text = ByteString::try_from(bytes).map_err(|_| JsonError::Encoding)?;
    if memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_none() {
        return Ok(text);
    }
    sole_value(&text)?;
    Ok(text.replace(['\n', '\r'], " ").into())
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0)
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw: Box<str> = Box::<RawValue>::deserialize(deserializer)?.into();
        Self::parse(String::from(raw)).map_err(serde::de::Error::custom)
    }
}
