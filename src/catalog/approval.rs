//! What has changed in a pinned server's tools, and how an operator accepts it.

use std::sync::Arc;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::pins::Pins;
use super::{Catalog, Server};
use crate::config::{Pin, ToolHash};
use crate::store::StoreError;
use crate::wire::Json;

/// A tool that is new, that is gone, or that differs from its approved definition.
#[derive(Serialize)]
pub struct Change {
    pub tool: String,
    pub before: Option<Json>,
    pub after: Option<Json>,
}

/// What an approval would change, at one moment.
pub struct Review {
    pub changes: Vec<Change>,
    offered: Option<Pins>,
}

impl Review {
    /// Names just these changes, so that an approval can say which it is for.
    pub fn version(&self) -> String {
        hex::encode(&Sha256::digest(Json::of(&self.changes).text())[..16])
    }

    /// The tools that are withheld until they are approved.
    pub fn withheld_tools(&self) -> Vec<String> {
        let offered = self.changes.iter().filter(|change| change.after.is_some());
        offered.map(|change| change.tool.clone()).collect()
    }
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

    /// The hashes that would approve the tools as they are listed now, in the order of their names.
    pub fn tool_hashes(&self) -> Vec<ToolHash> {
        let offered = self.offered().unwrap_or_default();
        offered.0.values().map(ToolHash::of).collect()
    }

    pub fn review(&self) -> Review {
        let offered = (self.config.pin == Pin::Stored)
            .then(|| self.offered())
            .flatten();
        let changes = match (&offered, &self.pins) {
            (Some(offered), Some(pins)) => self.changes_between(pins, offered),
            _ => Vec::new(),
        };
        Review { changes, offered }
    }

    fn changes_between(&self, pins: &Pins, offered: &Pins) -> Vec<Change> {
        let changed = offered
            .0
            .iter()
            .filter(|(tool, offered)| pins.reason_to_withhold(tool, offered).is_some());
        // A tool that one caller isn't shown may still be there for another.
        let removed = pins
            .0
            .iter()
            .filter(|(tool, _)| !self.is_per_caller && !offered.0.contains_key(*tool));
        let change_of = |(tool, _): (&String, _)| Change {
            tool: tool.clone(),
            before: pins.0.get(tool).cloned(),
            after: offered.0.get(tool).cloned(),
        };
        changed.chain(removed).map(change_of).collect()
    }
}

impl Catalog {
    /// Accepts exactly the tools that were reviewed, and not any that the server has listed since.
    pub async fn approve(&self, server: &Server, review: &Review) -> Result<(), StoreError> {
        let (Some(upstream), Some(offered)) = (server.upstream(), review.offered.clone()) else {
            return Ok(());
        };
        // Each caller of a per-caller server may see other tools, so earlier approvals are kept.
        let mut pins = match server.pins.as_deref() {
            Some(approved) if server.is_per_caller => approved.clone(),
            _ => Pins::default(),
        };
        pins.add(offered);
        self.services
            .store
            .pins
            .put(&server.config.state_name(), &pins)
            .await?;
        self.replace_server(upstream, |server, max_name_length| {
            server.with_lists(
                server.listing.clone(),
                Some(Arc::new(pins)),
                max_name_length,
            )
        });
        Ok(())
    }
}
