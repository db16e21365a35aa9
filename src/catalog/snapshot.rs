//! The settings and all the servers at one moment.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Server, View};
use crate::caller::Window;
use crate::config::{Profile, Settings};

/// A snapshot never changes. Any change makes a new one, so a reader needs no lock.
pub struct Snapshot {
    pub settings: Arc<Settings>,
    /// In the background proxy, a server is here once for each of its variants.
    pub servers: Vec<Arc<Server>>,
    /// Whether this is the snapshot from before the first reconcile.
    pub(super) is_blank: bool,
    /// Each profile's view, which is built when it is first asked for.
    views: HashMap<Arc<str>, OnceLock<Arc<View>>>,
    whole_view: OnceLock<Arc<View>>,
    window_views: Mutex<HashMap<Selection, Arc<View>>>,
}

/// A profile, and the positions of the servers that some windows are served.
type Selection = (Arc<str>, Vec<usize>);

impl Snapshot {
    pub(super) fn new(settings: Arc<Settings>, servers: Vec<Arc<Server>>) -> Arc<Self> {
        let profiles = settings.profiles.keys();
        let views = profiles
            .map(|name| (name.clone(), OnceLock::new()))
            .collect();
        Arc::new(Self {
            settings,
            servers,
            is_blank: false,
            views,
            whole_view: OnceLock::new(),
            window_views: Mutex::default(),
        })
    }

    /// A snapshot in which some of the servers have other lists. The views that have been built are
    /// carried over, so the change costs in proportion to those servers.
    pub(super) fn with_servers(&self, servers: Vec<Arc<Server>>) -> Arc<Self> {
        let distinct = first_variants(&servers);
        let carry_over = |view: &OnceLock<Arc<View>>| match view.get() {
            Some(view) => OnceLock::from(view.with_servers(&distinct)),
            None => OnceLock::new(),
        };
        let views = self
            .views
            .iter()
            .map(|(name, view)| (name.clone(), carry_over(view)));
        Arc::new(Self {
            settings: self.settings.clone(),
            is_blank: false,
            views: views.collect(),
            whole_view: carry_over(&self.whole_view),
            window_views: Mutex::default(),
            servers,
        })
    }

    pub(super) fn blank(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            servers: Vec::new(),
            is_blank: true,
            views: HashMap::default(),
            whole_view: OnceLock::new(),
            window_views: Mutex::default(),
        }
    }

    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }

    /// What one of the config's profiles is served. `None` if the config has no such profile.
    pub fn view(&self, profile: &str) -> Option<Arc<View>> {
        let build = || {
            let max_name_length = self.settings.max_tool_name_length;
            View::new(
                &first_variants(&self.servers),
                &self.settings.profiles[profile],
                max_name_length,
            )
        };
        Some(self.views.get(profile)?.get_or_init(build).clone())
    }

    /// What a window is served, of all servers or of the one that is named.
    pub fn view_for_window(
        &self,
        profile: &Arc<str>,
        window: &Window,
        only: Option<&str>,
    ) -> Option<Arc<View>> {
        let settings = self.settings.profiles.get(profile)?;
        let is_served = |&position: &usize| {
            let config = &self.servers[position].config;
            only.is_none_or(|name| config.name == name) && config.is_for(window)
        };
        let positions = (0..self.servers.len()).filter(is_served).collect();
        let build = |(_, positions): &Selection| {
            let servers: Vec<_> = positions
                .iter()
                .map(|&position| self.servers[position].clone())
                .collect();
            View::new(&servers, settings, self.settings.max_tool_name_length)
        };
        let mut views = self.window_views.lock();
        Some(
            views
                .entry((profile.clone(), positions))
                .or_insert_with_key(build)
                .clone(),
        )
    }

    /// A view of everything, whatever the profiles say.
    pub fn whole_view(&self) -> Arc<View> {
        let max_name_length = self.settings.max_tool_name_length;
        let build = || {
            View::new(
                &first_variants(&self.servers),
                &Profile::default(),
                max_name_length,
            )
        };
        self.whole_view.get_or_init(build).clone()
    }

    /// Whether a server that the proxy started with has yet to give its first answer.
    pub fn is_in_first_discovery(&self) -> bool {
        let mut discoveries = self.servers.iter().flat_map(|server| &server.discovery);
        discoveries.any(|discovery| discovery.delays_readiness && discovery.is_awaited())
    }

    pub fn has_required_servers(&self) -> bool {
        self.servers
            .iter()
            .filter(|server| server.config.required && server.config.is_enabled())
            .all(|server| server.is_ready() || server.pause.is_paused())
    }

    /// Logs the items that have lost their name to another server's item since `before`.
    pub(super) fn report_name_clashes(&self, before: &Self) {
        const MAX_REPORTED: usize = 50;
        // Only unprefixed servers can take each other's names, and finding out costs a whole view.
        let is_unprefixed =
            |server: &&Arc<Server>| server.config.prefix.is_none() && server.is_listed();
        if self.servers.iter().filter(is_unprefixed).count() < 2 {
            return;
        }
        let known = before.whole_view();
        let view = self.whole_view();
        for (server, item) in view.left_out_since(&known).into_iter().take(MAX_REPORTED) {
            item.report(server);
        }
    }
}

/// Each server once.
fn first_variants(servers: &[Arc<Server>]) -> Vec<Arc<Server>> {
    let mut names = HashSet::new();
    let first = servers.iter().filter(|server| names.insert(server.name()));
    first.cloned().collect()
}
