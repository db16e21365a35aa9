//! A JSON value kept as the text it arrived in.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use bytes::Bytes;
use bytestring::ByteString;
use regex_automata::meta::Regex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;

use super::scan::{JsonError, Scanner};

/// One valid JSON value with no line break in it. Clones share the text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Json(pub(super) ByteString);

impl Default for Json {
    fn default() -> Self {
        Self::NULL
    }
}

impl Json {
    pub const NULL: Self = Self::literal("null");
    pub const TRUE: Self = Self::literal("true");
    pub const EMPTY_OBJECT: Self = Self::literal("{}");

    /// Wraps `text` without checking it. The text must be valid JSON on one line.
    pub const fn literal(text: &'static str) -> Self {
        Self(ByteString::from_static(text))
    }

    /// Serializes one of the proxy's own values.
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

    /// Returns a copy that doesn't keep the whole original message in memory.
    pub fn detached(&self) -> Self {
        Self(self.text().into())
    }

    /// Returns the unescaped contents if the value is a string.
    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        unquote(&self.0)
    }

    /// Like [`Self::as_str`], for a string that may hold half of a surrogate pair, which is replaced.
    pub fn to_lossy_string(&self) -> Option<String> {
        let bytes: ByteBuf = self.is_string().then(|| self.decode())??;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Text that was cut by its UTF-16 length may end in half of an emoji, which the Python SDK can't parse.
    pub fn without_lone_surrogates(self) -> Self {
        // Other escapes are matched too, so that an escaped backslash begins none.
        static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
            let (high, low) = (r"\\u[dD][89abAB]..", r"\\u[dD][c-fC-F]..");
            Regex::new(&format!(r"{high}{low}|{high}|{low}|\\.")).expect("the pattern is valid")
        });
        const REPLACEMENT: &str = r"\ufffd";

        let text = self.text();
        if !text.contains(r"\ud") && !text.contains(r"\uD") {
            return self;
        }
        let mut mended = text.to_owned();
        for lone in ESCAPE
            .find_iter(text)
            .filter(|it| it.len() == REPLACEMENT.len())
        {
            mended.replace_range(lone.range(), REPLACEMENT);
        }
        Self(mended.into())
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(&self.0).ok()
    }

    /// Reads one of the proxy's own ids. The proxy sends numbers, but some peers return them as
    /// strings, or as floats.
    pub fn as_own_id(&self) -> Option<u64> {
        let digits = self.0.trim_matches('"');
        digits.strip_suffix(".0").unwrap_or(digits).parse().ok()
    }

    pub fn is_string(&self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_array(&self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with('{')
    }

    /// Splits an array into elements that share the array's text.
    pub fn elements(&self) -> Option<Vec<Json>> {
        let raw_elements: Vec<&RawValue> = serde_json::from_str(&self.0).ok()?;
        let elements = raw_elements
            .into_iter()
            .map(|element| Self(self.0.slice_ref(element.get())))
            .collect();
        Some(elements)
    }

    /// Replaces the elements of an array for which `edit` returns a value, and keeps every other
    /// byte. Returns `None` if nothing was replaced.
    pub fn splice_elements(&self, mut edit: impl FnMut(&Json) -> Option<Json>) -> Option<Json> {
        let mut spliced = String::new();
        let mut copied_up_to = 0;
        for element in self.elements()? {
            if let Some(replacement) = edit(&element) {
                let start = element.0.as_ptr().addr() - self.0.as_ptr().addr();
                spliced.extend([&self.0[copied_up_to..start], replacement.text()]);
                copied_up_to = start + element.0.len();
            }
        }
        (copied_up_to > 0).then(|| Self((spliced + &self.0[copied_up_to..]).into()))
    }

    /// Replaces the string values, at any depth, for which `edit` returns a value. Keys and every
    /// other byte are kept. Returns `None` if nothing was replaced.
    ///
    /// `edit` is also given the key of each member that the string is in, outermost first.
    pub fn splice_strings(
        &self,
        mut edit: impl FnMut(&[Json], &str) -> Option<String>,
    ) -> Option<Json> {
        let mut spliced = String::new();
        let mut copied_up_to = 0;
        let mut position = 0;
        let mut keys = Vec::new();
        // In valid JSON, every quote outside a string opens a string.
        while let Some(offset) = self.0[position..].find('"') {
            let start = position + offset;
            for byte in self.0[position..start].bytes() {
                match byte {
                    b'{' => keys.push(Self::NULL),
                    b'}' => drop(keys.pop()),
                    _ => {}
                }
            }
            let quoted = Scanner::new(&self.0[start..]).value().ok()?;
            let string = Self(self.0.slice_ref(quoted));
            position = start + string.0.len();
            if self.0[position..].trim_start().starts_with(':') {
                *keys.last_mut()? = string;
            } else if let Some(replacement) = string.as_str().and_then(|text| edit(&keys, &text)) {
                spliced.extend([&self.0[copied_up_to..start], Json::of(&replacement).text()]);
                copied_up_to = position;
            }
        }
        (copied_up_to > 0).then(|| Self((spliced + &self.0[copied_up_to..]).into()))
    }
}

impl schemars::JsonSchema for Json {
    fn schema_name() -> Cow<'static, str> {
        "Json".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"description": "Any JSON, byte for byte as it was given."})
    }
}

/// Returns the unescaped contents of `json`, if that is a string.
pub(super) fn unquote(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') {
        serde_json::from_str(json).ok().map(Cow::Owned)
    } else {
        Some(Cow::Borrowed(inner))
    }
}

/// Checks that `text` is exactly one JSON value, and returns the value without the white space
/// around it.
fn sole_value(text: &str) -> Result<&str, JsonError> {
    let mut scanner = Scanner::new(text);
    let value = scanner.value()?;
    scanner.end()?;
    Ok(value)
}

/// Replaces line breaks with spaces, because they would break both newline and SSE framing. Text
/// that has a line break is validated first: a line break inside a string is an error, and
/// replacing it would hide that error.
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
