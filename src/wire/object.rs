//! A JSON object split into its members, so that one can be edited and every other byte kept.

use std::borrow::Cow;

use bytestring::ByteString;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::scan::Scanner;
use super::{Json, JsonError};

/// A member costs about 150 bytes however short its text is, so the number of members needs a limit
/// of its own.
const MAX_MEMBERS: usize = 10_000;
/// The capacity that the member list starts with when an object is split.
const INITIAL_MEMBERS: usize = 4;

/// The members of a JSON object, in their original order. Keys are compared after unescaping. If a
/// key is repeated, reads see its last value and edits apply to every occurrence.
#[derive(Clone, Debug, Default)]
pub struct Object {
    members: Vec<Member>,
    /// The white space inside an object that arrived empty.
    padding: ByteString,
}

/// One key and value, with the original text around the value.
#[derive(Clone, Debug)]
struct Member {
    key: ByteString,
    /// The text between the preceding comma or brace and the value. It is empty for a member added
    /// by [`Object::set`], whose key needs no escaping.
    head: ByteString,
    value: Value,
    /// The white space after the value.
    tail: ByteString,
}

/// A member's value: either unparsed text, or an object that has been split into members.
#[derive(Clone, Debug)]
pub enum Value {
    Text(Json),
    Split(Object),
}

/// Decides from a nested object's depth and key whether to split it in the same pass.
type Descend = fn(usize, &str) -> bool;

impl Json {
    /// Splits the top level into members, if the value is an object.
    pub fn object(&self) -> Option<Object> {
        Object::read(&self.0, |_, _| false).ok()
    }
}

impl Object {
    pub(super) fn read(text: &ByteString, descend: Descend) -> Result<Self, JsonError> {
        let mut reader = Reader {
            text,
            scanner: Scanner::new(text),
            descend,
        };
        let object = reader.object(0)?;
        reader.scanner.end()?;
        Ok(object)
    }

    /// Converts one of the proxy's own values, which must serialize as an object.
    pub fn of(value: &impl Serialize) -> Self {
        Json::of(value).object().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|member| &*member.key)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, Json)> {
        self.members
            .iter()
            .map(|member| (&*member.key, member.value.to_json()))
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.members
            .iter()
            .rev()
            .find(|member| member.key == key)
            .map(|member| &member.value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn get(&self, key: &str) -> Option<Json> {
        self.value(key).map(Value::to_json)
    }

    pub fn str(&self, key: &str) -> Option<Cow<'_, str>> {
        match self.value(key)? {
            Value::Text(json) => json.as_str(),
            Value::Split(_) => None,
        }
    }

    pub fn decode<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get(key)?.decode()
    }

    pub fn object(&self, key: &str) -> Option<Cow<'_, Object>> {
        match self.value(key)? {
            Value::Text(json) => json.object().map(Cow::Owned),
            Value::Split(object) => Some(Cow::Borrowed(object)),
        }
    }

    /// The object under `key`, if it is already split.
    pub fn split(&self, key: &str) -> Option<&Object> {
        match self.value(key)? {
            Value::Split(object) => Some(object),
            Value::Text(_) => None,
        }
    }

    /// Returns the object under `key` for editing, after splitting it if necessary.
    pub fn object_mut(&mut self, key: &str) -> Option<&mut Object> {
        let member = self
            .members
            .iter_mut()
            .rev()
            .find(|member| member.key == key)?;
        let value = &mut member.value;
        if let Value::Text(json) = value {
            *value = Value::Split(json.object()?);
        }
        match value {
            Value::Split(object) => Some(object),
            Value::Text(_) => None,
        }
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
        let value = value.into();
        if !self.has(key) {
            let key = ByteString::from_static(key);
            self.members.push(Member {
                key,
                head: ByteString::new(),
                value,
                tail: ByteString::new(),
            });
            return;
        }
        for member in self.members.iter_mut().filter(|member| member.key == key) {
            member.value = value.clone();
        }
    }

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    /// Appends a member whose key came from outside the proxy, and so may need escaping.
    pub fn push(&mut self, key: &str, value: impl Into<Value>) {
        let head = format!("{}:", Json::of(key).text()).into();
        self.members.push(Member {
            key: key.into(),
            head,
            value: value.into(),
            tail: ByteString::new(),
        });
    }

    /// Removes every member with this key, and returns the value of the last one.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.members
            .extract_if(.., |member| member.key == key)
            .last()
            .map(|member| member.value)
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.members.retain(|member| keep(&member.key));
    }

    /// Replaces each value for which `edit` returns a new one. Returns whether any was replaced.
    pub fn replace_values(&mut self, edit: impl Fn(&Json) -> Option<Json>) -> bool {
        let mut is_edited = false;
        for member in &mut self.members {
            let Some(replacement) = edit(&member.value.to_json()) else {
                continue;
            };
            member.value = replacement.into();
            is_edited = true;
        }
        is_edited
    }

    /// Replaces each value with what `edit` makes of it, and removes the member if that is `None`.
    pub fn filter_map(&mut self, mut edit: impl FnMut(&str, Json) -> Option<Json>) {
        self.members.retain_mut(|member| {
            let Some(value) = edit(&member.key, member.value.to_json()) else {
                return false;
            };
            member.value = value.into();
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
        if self.members.len() <= MAX_PAIRWISE_MEMBERS {
            let repeats = |(index, key): &(usize, &str)| {
                self.keys().take(*index).any(|other| same_key(other, key))
            };
            return self.keys().enumerate().find(repeats).map(|(_, key)| key);
        }
        let mut seen = std::collections::HashSet::new();
        self.keys().find(|key| !seen.insert(fold_case(key)))
    }

    /// Returns a close upper bound on the length of the object's text.
    pub fn size(&self) -> usize {
        const QUOTES_AND_COLON: usize = 3;
        const COMMA: usize = 1;
        const BRACES: usize = 2;
        let member_size = |member: &Member| {
            let value = match &member.value {
                Value::Text(json) => json.0.len(),
                Value::Split(object) => object.size(),
            };
            let head = member.head.len().max(member.key.len() + QUOTES_AND_COLON);
            head + value + member.tail.len() + COMMA
        };
        self.members.iter().map(member_size).sum::<usize>() + self.padding.len() + BRACES
    }

    pub(super) fn write(&self, out: &mut String) {
        out.push('{');
        for (index, member) in self.members.iter().enumerate() {
            if index > 0 {
                out.push(',');
            }
            if member.head.is_empty() {
                out.extend(["\"", &member.key, "\":"]);
            }
            out.push_str(&member.head);
            match &member.value {
                Value::Text(json) => out.push_str(&json.0),
                Value::Split(object) => object.write(out),
            }
            out.push_str(&member.tail);
        }
        out.extend([&self.padding, "}"]);
    }

    pub fn to_json(&self) -> Json {
        let mut text = String::with_capacity(self.size());
        self.write(&mut text);
        Json(text.into())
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

impl Value {
    pub fn to_json(&self) -> Json {
        match self {
            Self::Text(json) => json.clone(),
            Self::Split(object) => object.to_json(),
        }
    }

    pub fn into_object(self) -> Option<Object> {
        match self {
            Self::Text(json) => json.object(),
            Self::Split(object) => Some(object),
        }
    }
}

impl From<Json> for Value {
    fn from(json: Json) -> Self {
        Self::Text(json)
    }
}

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        Self::Split(object)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(Json::of(text))
    }
}

/// Splits an object as it is scanned, so each byte is looked at once.
struct Reader<'a> {
    text: &'a ByteString,
    scanner: Scanner<'a>,
    descend: Descend,
}

impl Reader<'_> {
    fn object(&mut self, depth: usize) -> Result<Object, JsonError> {
        self.scanner.expect(b'{', "an object")?;
        let mut start = self.scanner.at();
        if self.scanner.peek() == Some(b'}') {
            let padding = self.text_since(start);
            self.scanner.take(b'}');
            return Ok(Object {
                members: Vec::new(),
                padding,
            });
        }
        let mut members = Vec::with_capacity(INITIAL_MEMBERS);
        while members.len() < MAX_MEMBERS {
            let key = self.key()?;
            self.scanner.expect(b':', "a colon")?;
            let should_split = self.scanner.peek() == Some(b'{') && (self.descend)(depth, &key);
            let head = self.text_since(start);
            let value = if should_split {
                Value::Split(self.object(depth + 1)?)
            } else {
                let text = self.scanner.value()?;
                Value::Text(Json(self.text.slice_ref(text)))
            };
            start = self.scanner.at();
            // Peeking skips the white space that becomes the member's tail.
            self.scanner.peek();
            members.push(Member {
                key,
                head,
                value,
                tail: self.text_since(start),
            });
            if self.scanner.take(b'}') {
                return Ok(Object {
                    members,
                    padding: ByteString::new(),
                });
            }
            self.scanner.expect(b',', "a comma or a closing brace")?;
            start = self.scanner.at();
        }
        Err(JsonError::TooWide(MAX_MEMBERS))
    }

    /// Reads the next key and unescapes it.
    fn key(&mut self) -> Result<ByteString, JsonError> {
        let quoted = self.scanner.key()?;
        if !quoted.contains('\\') {
            return Ok(self.text.slice_ref(&quoted[1..quoted.len() - 1]));
        }
        // A key with a lone surrogate is valid JSON but can't be a Rust string. The proxy never
        // looks for such a key, so the quoted text stands in for it.
        match serde_json::from_str::<String>(quoted) {
            Ok(key) => Ok(ByteString::from(key)),
            Err(_) => Ok(self.text.slice_ref(quoted)),
        }
    }

    fn text_since(&self, start: usize) -> ByteString {
        self.text.slice_ref(&self.text[start..self.scanner.at()])
    }
}
