//! A listed item, and where it leads.

use std::sync::Arc;

use crate::catalog::Server;
use crate::catalog::offer::Item;
use crate::config::Globs;
use crate::telemetry::metrics::ServerMetrics;
use crate::wire::{Era, Json, ListKind, era};

/// A listed item and the server that it comes from.
#[derive(Clone)]
pub struct Route {
    pub server: Arc<Server>,
    pub item: Arc<Item>,
}

/// What a call is counted against. Unlike a [`Route`], it doesn't keep the server's lists alive.
#[derive(Clone)]
pub struct CallTarget {
    pub server: Arc<ServerMetrics>,
    pub tool: Arc<Item>,
}

impl Route {
    pub fn target(&self) -> CallTarget {
        CallTarget {
            server: self.server.metrics.clone(),
            tool: self.item.clone(),
        }
    }

    /// Whether `globs` match the name in the merged list, or that name as it was before it was shortened.
    pub fn matches(&self, globs: &Globs) -> bool {
        let name = self.item.merged_name.as_ref().unwrap_or(&self.item.name);
        globs.matches(name) || globs.matches(&self.item.uncut_name)
    }

    /// Whether an allow-list lets the tool through. A sign-in always passes, since the tools that
    /// the list names are out of reach without it.
    pub fn is_allowed_by(&self, globs: &Globs) -> bool {
        self.item.is_sign_in || self.matches(globs)
    }

    /// The item's definition as a client of `era` is to get it.
    pub fn definition(&self, kind: ListKind, era: Era) -> Json {
        if kind == ListKind::Tools
            && era == Era::Legacy
            && let Some(edited) = era::legacy_tool(&self.item.definition)
        {
            return edited;
        }
        self.item.definition.clone()
    }
}
