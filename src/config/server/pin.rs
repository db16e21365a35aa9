//! What a server's tool definitions are held to.

use std::collections::BTreeSet;
use std::fmt;

use sha2::{Digest, Sha256};

use crate::config::read::node::{Node, Value};
use crate::config::read::reader::{Context, Setting};
use crate::config::read::values::setting;
use crate::wire::Json;

#[derive(Clone, Default, PartialEq)]
pub enum Pin {
    #[default]
    Off,
    /// To the definitions in the state: those that were first seen, or approved since.
    Stored,
    /// To these hashes, which need no state.
    Hashes(BTreeSet<ToolHash>),
}

/// A hash of a tool's definition, byte for byte as its server gave it. That includes its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ToolHash([u8; 32]);

impl ToolHash {
    const PREFIX: &str = "sha256:";

    pub fn of(definition: &Json) -> Self {
        Self(Sha256::digest(definition.text()).into())
    }

    fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text.strip_prefix(Self::PREFIX)?).ok()?;
        bytes.try_into().ok().map(Self)
    }
}

impl fmt::Display for ToolHash {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

setting!(ToolHash, {"type": "string"}, |node, context| {
    let hash = ToolHash::parse(&String::read(node, context)?);
    hash.ok_or("expected `sha256:` and 64 hex digits, as `approve --print` gives".into())
});

setting!(Pin, {"type": ["boolean", "array"], "items": {"type": "string"}}, |node, context| {
    if let Value::List(_) = node.value {
        return Ok(Pin::Hashes(Vec::read(node, context)?.into_iter().collect()));
    }
    match bool::read(node, context) {
        Ok(true) => Ok(Pin::Stored),
        Ok(false) => Ok(Pin::Off),
        Err(_) => Err("expected true or false, or a list of hashes".into()),
    }
});
