//! The kinds of value that keys take.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use globset::{Glob, GlobSet};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value as Schema, json};
use url::Url;

use super::node::{Node, Value, normalize_key};
use super::reader::{Context, Setting, expected};
use super::template::Template;
use crate::config::{InvalidValue, Secret};
use crate::wire::headers;

/// Implements [`Setting`] from a schema and the body of `read`.
macro_rules! setting {
    ($type:ty, $schema:tt, |$node:ident, $context:pat_param| $read:expr) => {
        impl Setting for $type {
            fn read(
                $node: &Node,
                $context: &mut Context,
            ) -> Result<Self, $crate::config::InvalidValue> {
                $read
            }

            fn schema() -> serde_json::Value {
                serde_json::json!($schema)
            }
        }
    };
}
pub(crate) use setting;

setting!(Template, {"type": ["string", "number", "boolean"]}, |node, context| match &node.value {
    Value::Text(text) => context.variables.expand(text),
    Value::Number(number) => Ok(Template::literal(number)),
    Value::Bool(flag) => Ok(Template::literal(&flag.to_string())),
    _ => Err(expected("a string", node)),
});

setting!(String, {"type": "string"}, |node, context| {
    Ok(Template::read(node, context)?.into_text()?.trim().to_owned())
});

setting!(Secret, {"type": "string"}, |node, context| {
    let secret = String::read(node, context)?;
    context.variables.secrets.add(&secret);
    Ok(Secret::new(secret))
});

setting!(PathBuf, {"type": "string"}, |node, context| {
    let path = String::read(node, context)?;
    Ok(context.variables.locate(&path))
});

setting!(bool, {"type": "boolean"}, |node, context| {
    let word = String::read(node, context)?;
    word.to_lowercase().parse().map_err(|_| "expected true or false".into())
});

setting!(usize, {"type": "integer", "minimum": 1}, |node, context| {
    match f64::read(node, context) {
        Ok(number) if number.fract() == 0.0 && number <= f64::from(u32::MAX) => Ok(number as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX).into()),
    }
});

setting!(f64, {"type": "number", "exclusiveMinimum": 0}, |node, context| {
    match String::read(node, context)?.parse::<f64>() {
        Ok(number) if number.is_finite() && number > 0.0 => Ok(number),
        _ => Err("expected a number above 0".into()),
    }
});

setting!(Duration, {"type": ["string", "number"], "examples": ["250ms", "30s", "5m"]}, |node, context| parse_duration(&String::read(node, context)?));

fn parse_duration(text: &str) -> Result<Duration, InvalidValue> {
    // A year is long enough to mean "never", and short enough to add to a clock without overflow.
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let message = r#"expected a duration such as "250ms", "30s" or "5m", or a number of seconds"#;
    duration
        .map(|duration| duration.min(LONGEST))
        .ok_or_else(|| message.into())
}

/// A number of things, which unlike a limit may be zero.
pub struct Count(pub usize);

setting!(Count, {"type": "integer", "minimum": 0, "maximum": 65535}, |node, context| {
    match String::read(node, context)?.parse::<u16>() {
        Ok(count) => Ok(Count(count.into())),
        Err(_) => Err("expected a whole number from 0 to 65535".into()),
    }
});

/// An amount of memory, which may be more than other limits can be.
pub struct ByteCount(pub u64);

setting!(ByteCount, {"type": "integer", "minimum": (1 << 20)}, |node, context| {
    match f64::read(node, context) {
        Ok(bytes) if bytes.fract() == 0.0 && bytes >= f64::from(1 << 20) => Ok(ByteCount(bytes as u64)),
        _ => Err("expected a whole number of bytes, at least 1048576; 512 MiB is 536870912".into()),
    }
});

/// A duration above zero. A timeout of zero would fail or expire everything at once.
pub struct Timeout(pub Duration);

setting!(Timeout, (Duration::schema()), |node, context| {
    parse_timeout(&String::read(node, context)?).map(Timeout)
});

pub fn parse_timeout(text: &str) -> Result<Duration, InvalidValue> {
    let duration = parse_duration(text)?;
    if duration.is_zero() {
        return Err("must be more than 0".into());
    }
    Ok(duration)
}

/// Parses `IP:PORT` or `localhost:PORT`.
pub fn parse_address(text: &str) -> Result<SocketAddr, InvalidValue> {
    let local_port: Option<u16> = text
        .strip_prefix("localhost:")
        .and_then(|port| port.parse().ok());
    if let Some(port) = local_port {
        return Ok(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port));
    }
    text.parse::<SocketAddr>()
        .map_err(|_| r#"expected an IP address and port, such as "127.0.0.1:7300""#.into())
}

setting!(SocketAddr, {"type": "string", "examples": ["127.0.0.1:7300"]}, |node, context| {
    parse_address(&String::read(node, context)?)
});

setting!(Url, {"type": "string"}, |node, context| parse_url(&String::read(node, context)?, context));

/// Parses a web address, and records the secrets in it.
pub fn parse_url(text: &str, context: &mut Context) -> Result<Url, InvalidValue> {
    let url = Url::parse(text).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host());
    let url = url
        .ok_or(r#"expected an http or https URL with a host, such as "https://example.com/mcp""#)?;
    context.variables.secrets.add_url(&url);
    Ok(url)
}

impl<T: Setting> Setting for Vec<T> {
    fn read(node: &Node, context: &mut Context) -> Result<Self, InvalidValue> {
        let Value::List(items) = &node.value else {
            return Err(expected("a list in [brackets]", node));
        };
        let mut values = Vec::new();
        for (index, item) in items.iter().enumerate() {
            if let Some(value) = context.read::<T>(&index.to_string(), item) {
                values.push(value);
            }
        }
        Ok(values)
    }

    fn schema() -> Schema {
        json!({"type": "array", "items": T::schema()})
    }
}

/// An object whose keys the user chooses, in the file's order and without its nulls.
pub struct Pairs<T>(pub Vec<(String, T)>);

impl<T: Setting> Setting for Pairs<T> {
    fn read(node: &Node, context: &mut Context) -> Result<Self, InvalidValue> {
        let Value::Table(entries) = &node.value else {
            return Err(expected("an object", node));
        };
        let mut pairs = Vec::new();
        for entry in entries.iter().filter(|entry| !entry.node.is_null()) {
            if let Some(value) = context.read::<T>(&entry.key, &entry.node) {
                pairs.push((entry.key.trim().to_owned(), value));
            }
        }
        Ok(Self(pairs))
    }

    fn schema() -> Schema {
        json!({"type": "object", "additionalProperties": T::schema()})
    }
}

/// A table of headers, split by whether their values depend on the caller.
#[derive(Default)]
pub struct Headers {
    pub fixed: HeaderMap,
    pub templates: Vec<(HeaderName, Template)>,
}

setting!(Headers, {"type": "object", "additionalProperties": (Template::schema())}, |node, context| {
    let mut headers = Headers::default();
    let Pairs(pairs) = Pairs::<Template>::read(node, context)?;
    for (name, template) in pairs.into_iter().filter(|(name, _)| !name.is_empty()) {
        headers.insert(&name, template.without_workspace()?.trimmed(), context)?;
    }
    Ok(headers)
});

impl Headers {
    /// Of two headers with one name, the later wins.
    fn insert(
        &mut self,
        name: &str,
        template: Template,
        context: &mut Context,
    ) -> Result<(), InvalidValue> {
        let text = template.to_string();
        context.variables.secrets.add_template(&template);
        let invalid = |_| format!("the value of {name:?} has a line break or control character");
        let mut value = HeaderValue::from_bytes(text.as_bytes()).map_err(invalid)?;
        value.set_sensitive(true);
        let name = NamedHeader::parse(name)?.name;
        self.templates.retain(|(other, _)| *other != name);
        if template.needs_caller() {
            self.fixed.remove(&name);
            self.templates.push((name, template));
        } else {
            self.fixed
                .try_insert(name, value)
                .or(Err("too many headers"))?;
        }
        Ok(())
    }
}

setting!(HeaderMap, (Headers::schema()), |node, context| {
    let headers = Headers::read(node, context)?;
    for (_, template) in headers.templates {
        template.into_text()?;
    }
    Ok(headers.fixed)
});

/// A header name that keeps its spelling, for `_meta.headers`.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedHeader {
    pub name: HeaderName,
    pub spelling: String,
}

impl NamedHeader {
    /// Parses a header name, and refuses the names that the proxy sets itself.
    pub fn parse(spelling: &str) -> Result<Self, InvalidValue> {
        match spelling.parse() {
            Ok(name) if headers::is_reserved(&name) => {
                Err(format!("the proxy sets {spelling} itself; remove it").into())
            }
            Ok(name) => Ok(Self {
                name,
                spelling: spelling.into(),
            }),
            Err(_) => Err("a header name may have only letters, digits and dashes".into()),
        }
    }
}

setting!(NamedHeader, {"type": "string"}, |node, context| NamedHeader::parse(&String::read(node, context)?));

const WILDCARDS: [char; 6] = ['*', '?', '[', '{', '}', '\\'];

/// A compiled set of glob patterns. Two sets are equal if their patterns are.
#[derive(Clone, Debug, Default)]
pub struct Globs {
    patterns: Vec<String>,
    /// The patterns with no wildcard. Compiling one takes many times its size.
    names: HashSet<String>,
    /// The others, in their order.
    set: GlobSet,
}

impl Globs {
    pub fn new(patterns: Vec<String>) -> Result<Self, InvalidValue> {
        let (wild, names): (Vec<_>, Vec<_>) =
            patterns.iter().partition(|it| it.contains(WILDCARDS));
        let names = names.into_iter().cloned().collect();
        let globs: Result<Vec<_>, _> = wild.into_iter().map(|pattern| Glob::new(pattern)).collect();
        let set = globs
            .and_then(GlobSet::new)
            .map_err(|error| error.to_string())?;
        Ok(Self {
            patterns,
            names,
            set,
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        self.names.contains(name) || self.set.is_match(name)
    }

    /// False only if no name that starts with `prefix` can match.
    pub fn may_match_under(&self, prefix: &str) -> bool {
        self.patterns.iter().any(|pattern| {
            let fixed = pattern.split(WILDCARDS).next();
            fixed.is_none_or(|it| it.starts_with(prefix) || prefix.starts_with(it))
        })
    }

    /// The patterns that match none of `names`.
    pub fn unmatched<'a>(&self, names: impl Iterator<Item = &'a str>) -> Vec<&str> {
        let names: HashSet<&str> = names.collect();
        let matched: HashSet<usize> = names.iter().flat_map(|it| self.set.matches(it)).collect();
        let mut matches_of_set = (0..).map(|index| matched.contains(&index));
        let is_unmatched = |pattern: &&str| match pattern.contains(WILDCARDS) {
            true => matches_of_set.next() == Some(false),
            false => !names.contains(pattern),
        };
        let patterns = self.patterns.iter().map(String::as_str);
        patterns.filter(is_unmatched).collect()
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }
}

impl PartialEq for Globs {
    fn eq(&self, other: &Self) -> bool {
        self.patterns == other.patterns
    }
}

setting!(
    Globs,
    (Vec::<String>::schema()),
    |node, context| Globs::new(Vec::read(node, context)?)
);

/// Reads one of `words`, ignoring letter case and separators, and returns the value paired with it.
pub fn keyword<T: Copy>(
    node: &Node,
    context: &mut Context,
    words: &[(&str, T)],
) -> Result<T, InvalidValue> {
    let given = normalize_key(&String::read(node, context)?);
    if let Some(&(_, value)) = words.iter().find(|(word, _)| normalize_key(word) == given) {
        return Ok(value);
    }
    let choices: Vec<&str> = words.iter().map(|&(word, _)| word).collect();
    Err(format!("expected one of: {}", choices.join(", ")).into())
}

/// Implements [`Setting`] for an enum from its words.
macro_rules! keywords {
    ($type:ty { $($word:literal => $variant:ident),+ $(,)? }) => {
        setting!($type, {"enum": [$($word),+]}, |node, context| {
            $crate::config::read::values::keyword(node, context, &[$(($word, <$type>::$variant)),+])
        });
    };
}
pub(crate) use keywords;
