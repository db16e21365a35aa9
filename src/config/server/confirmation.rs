//! The keys of an entry that make its calls wait for a person's consent.

use std::time::Duration;

use serde::Serialize;

use crate::config::Globs;
use crate::config::read::node::{Node, Value};
use crate::config::read::reader::{Context, Keys, Setting};
use crate::config::read::values::{Timeout, keywords, setting};

const DESTRUCTIVE: &str = "destructive";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(PartialEq)]
pub struct Confirmation {
    pub tools: ConfirmTools,
    pub by: Confirmer,
    pub timeout: Duration,
}

#[derive(PartialEq)]
pub struct ConfirmTools {
    /// Over the server's own names.
    pub globs: Globs,
    pub includes_destructive: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Confirmer {
    /// The person at the client that made the call.
    Client,
    /// Whoever holds the admin token.
    Operator,
}
keywords!(Confirmer { "client" => Client, "operator" => Operator });

// In a list the word counts too, because as a glob it would silently hold nothing.
setting!(ConfirmTools, {"type": ["array", "string"], "items": {"type": "string"}, "examples": [DESTRUCTIVE]}, |node, context| {
    let is_keyword = |word: &String| word.eq_ignore_ascii_case(DESTRUCTIVE);
    let words = match node.value {
        Value::List(_) => Vec::read(node, context)?,
        _ => match String::read(node, context) {
            Ok(word) if is_keyword(&word) => vec![word],
            _ => return Err(r#"expected "destructive", or a list of globs in [brackets]"#.into()),
        },
    };
    let (keywords, patterns): (Vec<_>, _) = words.into_iter().partition(is_keyword);
    Ok(ConfirmTools {
        globs: Globs::new(patterns)?,
        includes_destructive: !keywords.is_empty(),
    })
});

impl Confirmation {
    /// `None` if the entry has no `confirmTools`.
    pub(in crate::config) fn read(keys: &mut Keys) -> Option<Self> {
        let tools = keys.get(
            "confirmTools",
            "Globs over its own tool names, or \"destructive\": such calls wait for a person to agree.",
        );
        let by = keys.get(
            "confirmBy",
            "Who is asked. Default: client, or the operator if the client can't be asked.",
        );
        let timeout = keys.get::<Timeout>(
            "confirmTimeout",
            "A call that nobody has agreed to is denied after this. Default: 5m.",
        );
        Some(Self {
            tools: tools?,
            by: by.unwrap_or(Confirmer::Client),
            timeout: timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0),
        })
    }
}
