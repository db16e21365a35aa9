//! The places in a request that `threadFrom` can name.

use std::borrow::Cow;
use std::fmt;

use http::HeaderName;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Setting};
use crate::config::read::values::setting;

/// Where a request may carry the name of its user or thread.
#[derive(Clone)]
pub enum NameSource {
    Header(HeaderName),
    /// One key of `_meta`, which may have dots in it.
    Meta(Cow<'static, str>),
}

setting!(NameSource, {"type": "string", "examples": ["_meta.threadId", "X-Conversation-Id"]}, |node, context| {
    let text = String::read(node, context)?;
    match (text.strip_prefix("_meta."), text.parse::<HeaderName>()) {
        (Some(key), _) if !key.is_empty() => Ok(NameSource::Meta(key.to_owned().into())),
        (None, Ok(name)) if name == http::header::AUTHORIZATION || name == http::header::COOKIE => {
            Err(format!("{name} holds a secret, and the names of threads are logged").into())
        }
        (None, Ok(name)) if !text.contains('.') => Ok(NameSource::Header(name)),
        _ => Err(r#"expected a header's name, or a key such as "_meta.threadId""#.into()),
    }
});

impl fmt::Display for NameSource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Header(name) => write!(formatter, "The header {name}"),
            Self::Meta(key) => write!(formatter, "The key {key:?} in _meta"),
        }
    }
}
