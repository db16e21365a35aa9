//! The tool definitions that an operator has accepted from a pinned server.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::listing::Listing;
use super::{Catalog, Server};
use crate::config::ServerConfig;
use crate::store::{RecordKind, Store, StoreError};
use crate::wire::Json;

/// The approved definitions by tool name. This is also the stored format. Whole definitions are
/// kept and compared, so that `approve` can show what changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pins(BTreeMap<String, Json>);

/// A tool that is new, or that differs from its approved definition.
pub struct Change {
    pub tool: String,
    pub approved: Option<Json>,
    pub offered: Json,
}

impl Pins {
    fn of(listing: &Listing) -> Self {
        let named = |tool: &Json| Some((tool.object()?.str("name")?.into_owned(), tool.clone()));
        // If a name is repeated, its first definition is served. Reversing lets that one win here.
        Self(listing.tools.iter().rev().filter_map(named).collect())
    }

    /// Whether every tool in `listing` matches its approved definition.
    pub(super) fn covers(&self, listing: &Listing) -> bool {
        Self::of(listing)
            .0
            .iter()
            .all(|(name, definition)| self.reason_to_withhold(name, definition).is_none())
    }

    /// Why a tool is withheld, if it is.
    pub fn reason_to_withhold(&self, name: &str, definition: &Json) -> Option<&'static str> {
        match self.0.get(name) {
            Some(approved) if approved == definition => None,
            Some(_) => Some("it has changed since it was pinned"),
            None => Some("it is new since the server was pinned"),
        }
    }
}

/// Loads a server's stored pins. If there are none yet, the server is being seen for the first
/// time, and the tools in `listing` are stored as its pins.
pub(super) async fn load(
    store: &Store,
    config: &ServerConfig,
    listing: Option<&Listing>,
) -> Option<Arc<Pins>> {
    let first_pins = listing
        .filter(|listing| !listing.is_per_caller(config))
        .map(Pins::of);
    let pins = match first_pins {
        Some(first) => store
            .update(RecordKind::Pins, &config.name, |pins| {
                Ok::<_, ()>(pins.unwrap_or(first))
            })
            .await
            .map(Result::ok),
        None => store.get(RecordKind::Pins, &config.name).await,
    };
    pins.ok()?.map(Arc::new)
}

impl Server {
    /// The tools that `approve` would accept.
    fn offered(&self) -> Option<Pins> {
        let listing = if self.is_per_caller {
            self.discovery.as_ref()?.withheld.lock().clone()
        } else {
            self.listing.clone()
        };
        listing.as_deref().map(Pins::of)
    }

    /// The tools that are withheld until they are approved.
    pub fn changes(&self) -> Vec<Change> {
        if !self.config.pin {
            return Vec::new();
        }
        let (Some(offered), Some(pins)) = (self.offered(), &self.pins) else {
            return Vec::new();
        };
        let changed = offered
            .0
            .into_iter()
            .filter(|(tool, offered)| pins.reason_to_withhold(tool, offered).is_some());
        changed
            .map(|(tool, offered)| Change {
                approved: pins.0.get(&tool).cloned(),
                tool,
                offered,
            })
            .collect()
    }
}

impl Catalog {
    /// Accepts exactly the tools in this snapshot of the server, and not any that the server has
    /// listed since.
    pub async fn approve(&self, server: &Server) -> Result<(), StoreError> {
        let (Some(discovery), Some(offered)) = (&server.discovery, server.offered()) else {
            return Ok(());
        };
        // Each caller of a per-caller server may see other tools, so earlier approvals are kept.
        let mut pins = match server.pins.as_deref() {
            Some(approved) if server.is_per_caller => approved.clone(),
            _ => Pins::default(),
        };
        pins.0.extend(offered.0);
        self.store()
            .put(RecordKind::Pins, server.name(), &pins)
            .await?;
        self.replace_server(discovery, |server, max_name_length| {
            server.with_lists(
                server.listing.clone(),
                Some(Arc::new(pins)),
                max_name_length,
            )
        });
        Ok(())
    }
}
