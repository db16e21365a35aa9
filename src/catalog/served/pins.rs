//! The tool definitions that an operator has accepted from a pinned server.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::listing::Listing;
use crate::config::{Origin, Pin, ServerConfig, ToolHash};
use crate::wire::Json;

/// The approved definitions by tool name. This is also the stored format. Whole definitions are
/// kept and compared, so that `approve` can show what changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pins(pub BTreeMap<String, Json>);

impl Pins {
    pub fn of(listing: &Listing) -> Self {
        let named = |tool: &Json| Some((tool.object()?.str("name")?.into_owned(), tool.clone()));
        // If a name is repeated, its first definition is served. Reversing lets that one win here.
        Self(listing.tools.iter().rev().filter_map(named).collect())
    }

    /// Whether every tool in `listing` matches its approved definition.
    pub fn covers(&self, listing: &Listing) -> bool {
        Self::of(listing)
            .0
            .iter()
            .all(|(name, definition)| self.reason_to_withhold(name, definition).is_none())
    }

    /// Approves `offered` beside what is approved, even where a name has another definition.
    pub fn add(&mut self, offered: Self) {
        for (key, definition) in offered.0 {
            let name = tool_name(&key);
            let key = match self.0.get(name) {
                Some(approved) if *approved != definition => variant_key(name, &definition),
                _ => name.into(),
            };
            self.0.insert(key, definition);
        }
    }

    /// Why a tool is withheld, if it is.
    pub fn reason_to_withhold(&self, name: &str, definition: &Json) -> Option<&'static str> {
        match self.0.get(name) {
            Some(approved) if approved == definition => None,
            Some(_) if self.0.contains_key(&variant_key(name, definition)) => None,
            Some(_) => Some("it has changed since it was pinned"),
            None => Some("it is new since the server was pinned"),
        }
    }
}

/// Why a server's `pin` withholds a tool, and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum Withheld {
    #[error("it is to be pinned, but the state store is unavailable; see --state-dir")]
    NoStore,
    #[error("a name with a line break can't be pinned")]
    LineBreak,
    #[error("{reason}; run `mcp-sidecar approve {}`", shell_words::quote(.server))]
    Unapproved {
        reason: &'static str,
        server: String,
    },
    #[error("{0}; approve it on the page that `mcp-sidecar status --open` shows")]
    UnapprovedInWindow(&'static str),
    #[error("it is new or has changed; to approve it, add {0} to `pin`")]
    UnlistedHash(ToolHash),
}

pub fn check(
    config: &ServerConfig,
    stored: Option<&Pins>,
    name: &str,
    definition: &Json,
) -> Result<(), Withheld> {
    match &config.pin {
        Pin::Off => Ok(()),
        Pin::Stored if name.contains('\n') => Err(Withheld::LineBreak),
        Pin::Stored => {
            let stored = stored.ok_or(Withheld::NoStore)?;
            let Some(reason) = stored.reason_to_withhold(name, definition) else {
                return Ok(());
            };
            let server = config.name.clone();
            Err(match config.origin {
                Origin::Window => Withheld::UnapprovedInWindow(reason),
                Origin::File | Origin::Api => Withheld::Unapproved { reason, server },
            })
        }
        Pin::Hashes(hashes) => {
            let hash = ToolHash::of(definition);
            if hashes.contains(&hash) {
                return Ok(());
            }
            Err(Withheld::UnlistedHash(hash))
        }
    }
}

/// The key of a further approved definition of a tool. No pinned name has a line break.
fn variant_key(name: &str, definition: &Json) -> String {
    format!("{name}\n{}", hex::encode(Sha256::digest(definition.text())))
}

/// The name of the tool that has this key in [`Pins`].
pub fn tool_name(key: &str) -> &str {
    key.split_once('\n').map_or(key, |(name, _)| name)
}
