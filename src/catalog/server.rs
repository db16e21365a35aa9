//! A server as some callers see it at one moment.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::controls::Controls;
use super::served::listing::Listing;
use super::served::{ServedLists, names};
use crate::backend::Features;
use crate::config::ServerConfig;
use crate::wire::ListKind;

/// An entry, and what is served of one set of its lists. Views are made of these.
pub struct Server {
    pub(super) id: u64,
    pub config: Arc<ServerConfig>,
    pub controls: Arc<Controls>,
    pub served: ServedLists,
    pub(super) listing: Option<Arc<Listing>>,
    /// Set if its tools are those of a base instance, and so are no one caller's.
    pub(super) is_everyones: AtomicBool,
}

impl Server {
    pub(super) fn new(
        config: &Arc<ServerConfig>,
        controls: &Arc<Controls>,
        listing: Option<Arc<Listing>>,
        served: ServedLists,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: super::next_id(),
            config: config.clone(),
            controls: controls.clone(),
            served,
            listing,
            is_everyones: AtomicBool::new(false),
        })
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }

    pub fn features(&self) -> Features {
        let features = self.listing.as_ref().map(|listing| listing.features);
        features.unwrap_or_default()
    }

    pub fn instructions(&self) -> Option<&str> {
        self.listing.as_ref()?.instructions.as_deref()
    }

    pub fn has_resources(&self) -> bool {
        self.features().resources && self.config.exposes(ListKind::Resources)
    }

    /// A template's resources are unknown until it has been listed for the caller.
    pub fn may_have_resources(&self) -> bool {
        self.has_resources() || (self.config.is_template() && !self.is_listed())
    }

    /// The own names of all its tools, whether or not they are served.
    pub(super) fn own_names(&self) -> impl Iterator<Item = &str> + Clone {
        let served = self.served.tools.iter().map(|tool| tool.own_name.as_str());
        served.chain(self.served.left_out.iter().map(|tool| tool.name.as_str()))
    }

    /// Strips the server's prefix from `name`. Use this only to name a tool that is in no list.
    pub fn unprefixed<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&names::prefix(&self.config))
            .unwrap_or(name)
    }
}
