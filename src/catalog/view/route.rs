//! A listed item, and where it leads.

use std::sync::Arc;
use std::time::Duration;

use super::ToolFilter;
use crate::catalog::Server;
use crate::catalog::served::Item;
use crate::catalog::served::effect::Effect;
use crate::config::{Confirmation, Globs};
use crate::telemetry::metrics::ServerMetrics;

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
            server: self.server.controls.metrics.clone(),
            tool: self.item.clone(),
        }
    }

    pub fn matches(&self, globs: &Globs) -> bool {
        self.item.matches(globs)
    }

    /// Whether an allow-list lets the tool through. A sign-in always passes, since the tools that
    /// the list names are out of reach without it.
    pub fn is_allowed_by(&self, globs: &Globs) -> bool {
        self.item.is_sign_in || self.matches(globs)
    }

    /// Like [`Self::is_allowed_by`], for a caller's own filter.
    pub fn passes(&self, filter: &ToolFilter) -> bool {
        self.item.is_sign_in || self.item.names().any(|name| filter.matches(name))
    }

    /// A sign-in counts, since the tools that only read are out of reach without it.
    pub fn is_read_only(&self) -> bool {
        self.item.is_sign_in || self.item.effect == Effect::ReadOnly
    }

    pub fn detach_after(&self) -> Option<Duration> {
        let config = &self.server.config;
        let own = config.override_tools.get(&self.item.own_name);
        own.and_then(|it| it.detach_after).or(config.detach_after)
    }

    /// Set if a person must agree to each call of the tool.
    pub fn confirmation(&self) -> Option<&Confirmation> {
        let confirmation = self.server.config.confirmation.as_ref()?;
        let tools = &confirmation.tools;
        let is_chosen = tools.globs.matches(&self.item.own_name)
            || (tools.includes_destructive && self.item.effect == Effect::Destructive);
        is_chosen.then_some(confirmation)
    }

    /// Whether a call that has passed the checks for `earlier`, and has waited since, may go here.
    pub fn may_stand_in_for(&self, earlier: &Self) -> bool {
        let confirmer = |route: &Self| route.confirmation().map(|confirmation| confirmation.by);
        // A person's yes was for the tool and its server exactly as they were.
        let keeps_consent = || {
            self.item.definition == earlier.item.definition
                && self.server.config.connection() == earlier.server.config.connection()
        };
        self.server.name() == earlier.server.name()
            && (self.is_read_only() || !earlier.is_read_only())
            && confirmer(self) == confirmer(earlier)
            && (confirmer(self).is_none() || keeps_consent())
    }
}
