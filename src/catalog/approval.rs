//! What has changed in a pinned server's tools, and how an operator accepts it.

use std::sync::Arc;

use super::pins::Pins;
use super::{Catalog, Server};
use crate::config::{Pin, ToolHash};
use crate::store::StoreError;
use crate::wire::Json;

/// A tool that is new, or that differs from its approved definition.
pub struct Change {
    pub tool: String,
    pub approved: Option<Json>,
    pub offered: Json,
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

    /// The tools that are withheld until they are approved.
    pub fn changes(&self) -> Vec<Change> {
        if self.config.pin != Pin::Stored {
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
        let (Some(upstream), Some(offered)) = (server.upstream(), server.offered()) else {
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
