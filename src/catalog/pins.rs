//! The tool definitions that an operator has accepted from a pinned server.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::listing::Listing;
use super::{Catalog, Server};
use crate::config::ServerConfig;
use crate::store::{RecordKind, Store, StoreError};
use crate::wire::Json;

/// The stored format. Whole definitions are kept and compared, so that `approve` can show what changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pins(BTreeMap<String, Json>);

pub struct Change {
    pub tool: String,
    pub approved: Option<Json>,
    pub offered: Json,
}

impl Pins {
    fn of(listing: &Listing) -> Self {
        let named = |tool: &Json| Some((tool.object()?.str("name")?.into_owned(), tool.clone()));
        // Reversed, because of a repeated name the first is served.
        Self(listing.tools.iter().rev().filter_map(named).collect())
    }

    pub(super) fn cover(&self, listing: &Listing) -> bool {
        Self::of(listing)
            .0
            .iter()
            .all(|(name, definition)| self.objection(name, definition).is_none())
    }

    /// Why a tool is withheld, if it is.
    pub fn objection(&self, name: &str, definition: &Json) -> Option<&'static str> {
        match self.0.get(name) {
            Some(approved) if approved == definition => None,
            Some(_) => Some("it has changed since it was pinned"),
            None => Some("it is new since the server was pinned"),
        }
    }
}

/// The stored pins. If there are none, `listing` is the first sight of the server and becomes them.
pub(super) async fn load(
    store: &Store,
    config: &ServerConfig,
    listing: Option<&Listing>,
) -> Option<Arc<Pins>> {
    let pins = match listing
        .filter(|listing| !listing.is_per_caller(config))
        .map(Pins::of)
    {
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
    /// The tools that an approval would be of.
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
        let (Some(offered), Some(pins), true) = (self.offered(), &self.pins, self.config.pin)
        else {
            return Vec::new();
        };
        let changed = offered
            .0
            .into_iter()
            .filter(|(tool, offered)| pins.objection(tool, offered).is_some());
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
    /// Accepts exactly the tools that this snapshot of the server has, and not what it may have listed since.
    pub async fn approve(&self, server: &Server) -> Result<(), StoreError> {
        let (Some(discovery), Some(offered)) = (&server.discovery, server.offered()) else {
            return Ok(());
        };
        let mut pins = server
            .pins
            .as_deref()
            .cloned()
            .filter(|_| server.is_per_caller)
            .unwrap_or_default();
        pins.0.extend(offered.0);
        self.store()
            .put(RecordKind::Pins, server.name(), &pins)
            .await?;
        self.replace_server(discovery, |server, limit| {
            server.with(server.listing.clone(), Some(Arc::new(pins)), limit)
        });
        Ok(())
    }
}
