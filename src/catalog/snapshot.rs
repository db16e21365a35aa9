//! The settings and the servers' entries that one request is served under.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::entry::{self, Entry};
use super::instance::ProjectHold;
use super::server::Server;
use super::view::{View, ViewCache, ViewInputs};
use crate::caller::Owner;
use crate::config::{Isolation, Profile, Settings};
use crate::pool::Holder;

const MAX_REPORTED_CLASHES: usize = 50;

/// What one profile or window is served under one config.
///
/// A request takes a snapshot when it arrives and keeps it to its end, so it never sees half of a
/// reload and needs no lock. A reload makes new snapshots, whose unchanged entries have the same
/// instances as before. Their sessions and lists therefore carry over.
///
/// Only lists change under a snapshot, since servers decide those. They live in the instances, and
/// a [`View`] merges them when a request needs that.
pub struct Snapshot {
    pub(super) id: u64,
    pub settings: Arc<Settings>,
    pub profile: Arc<Profile>,
    /// The profile's servers, the disabled and the broken included.
    pub entries: Vec<Arc<Entry>>,
    /// Whether it has just one server, whose items keep their own names.
    pub has_own_names: bool,
    pub(super) holds: Holds,
    /// The merged lists of the base instances, each as it was when it was last needed.
    shared: OnceLock<ArcSwap<View>>,
    /// The snapshots of its servers one by one, as far as they have been asked for.
    singles: Mutex<HashMap<String, Arc<Snapshot>>>,
    pub(super) views: Arc<ViewCache>,
}

/// What the sessions that are opened under a snapshot end with.
#[derive(Clone, Default)]
pub(super) struct Holds {
    pub profile: Option<Holder>,
    pub _projects: Vec<Arc<ProjectHold>>,
}

/// The lists that a caller has of the server at `position` in a snapshot.
pub(super) struct Chosen {
    pub position: usize,
    pub server: Arc<Server>,
    /// Whether they are those of its base instance.
    pub is_shared: bool,
}

impl Chosen {
    fn placed(&self) -> (usize, &Arc<Server>) {
        (self.position, &self.server)
    }
}

impl Snapshot {
    pub(super) fn new(
        settings: Arc<Settings>,
        entries: Vec<Arc<Entry>>,
        views: Arc<ViewCache>,
    ) -> Self {
        Self {
            id: super::next_id(),
            settings,
            profile: Arc::default(),
            entries,
            has_own_names: false,
            holds: Holds::default(),
            shared: OnceLock::new(),
            singles: Mutex::default(),
            views,
        }
    }

    /// A snapshot with the same settings, and just these servers.
    pub(super) fn with_entries(&self, entries: Vec<Arc<Entry>>) -> Self {
        Self::new(self.settings.clone(), entries, self.views.clone())
    }

    /// What a profile is served. Its `own` servers come first, and hide any that have their names.
    pub(super) fn for_profile(
        &self,
        profile: Arc<Profile>,
        own: &[Arc<Entry>],
        holds: Holds,
    ) -> Self {
        let others = self.entries.iter().filter(|entry| {
            profile.includes(entry.name()) && entry::find(own, entry.name()).is_none()
        });
        let mut snapshot = self.with_entries(own.iter().chain(others).cloned().collect());
        (snapshot.profile, snapshot.holds) = (profile, holds);
        snapshot
    }

    /// The snapshot of one of its servers, under the server's own names.
    pub(super) fn of_only(&self, name: &str) -> Option<Arc<Self>> {
        let mut singles = self.singles.lock();
        if let Some(single) = singles.get(name) {
            return Some(single.clone());
        }
        let single = Self {
            profile: self.profile.clone(),
            has_own_names: true,
            holds: self.holds.clone(),
            ..self.with_entries(vec![self.entry(name)?.clone()])
        };
        let single = Arc::new(single);
        singles.insert(name.into(), single.clone());
        Some(single)
    }

    pub fn entry(&self, name: &str) -> Option<&Arc<Entry>> {
        entry::find(&self.entries, name)
    }

    /// The lists of the base instances, which are no one caller's.
    pub async fn shared_view(&self) -> Arc<View> {
        let servers = join_all(self.entries.iter().map(|entry| entry.server())).await;
        let choose = |(position, server)| Chosen {
            position,
            server,
            is_shared: true,
        };
        let chosen: Vec<_> = servers.into_iter().enumerate().map(choose).collect();
        self.updated_shared_view(&chosen)
    }

    /// A view that has the `chosen` lists. Those of any other server may be out of date.
    pub(super) fn view_with(&self, chosen: &[Chosen], owner: impl FnOnce() -> Owner) -> Arc<View> {
        let shared = self.updated_shared_view(chosen);
        let differs = |it: &&Chosen| shared.servers[it.position].id != it.server.id;
        let own = chosen.iter().filter(differs);
        if own.clone().next().is_none() {
            return shared;
        }
        self.views
            .own_view(self.id, &shared, own.map(Chosen::placed), owner)
    }

    /// The sections of servers whose lists are unchanged are carried over, so a change costs in
    /// proportion to its own server.
    fn updated_shared_view(&self, chosen: &[Chosen]) -> Arc<View> {
        let shared = self.shared.get_or_init(|| {
            let servers: Vec<_> = self.entries.iter().map(|it| it.unlisted(false)).collect();
            let inputs = ViewInputs {
                profile: self.profile.clone(),
                has_own_names: self.has_own_names,
                keeps_lists: self.holds.profile.is_none(),
                max_name_length: self.settings.max_tool_name_length,
            };
            View::new(&servers, inputs, &self.views.sections).into()
        });
        let old = shared.load_full();
        let is_news = |it: &&Chosen| it.is_shared && old.servers[it.position].id != it.server.id;
        if !chosen.iter().any(|it| is_news(&it)) {
            return old;
        }
        let servers = old.servers_with(chosen.iter().filter(is_news).map(Chosen::placed));
        let new = Arc::new(old.with_servers(&servers, &self.views.sections));
        let left_out = new.left_out_since(&old).into_iter();
        let faults = left_out.filter(|(_, it)| it.is_fault);
        for (server, item) in faults.take(MAX_REPORTED_CLASHES) {
            item.report(server);
        }
        shared.store(new.clone());
        new
    }

    pub fn gives_clients_own_sessions(&self) -> bool {
        let mut connections = self.entries.iter().flat_map(|it| it.config.connection());
        connections.any(|it| it.isolation == Isolation::Client)
    }

    pub fn has_required_servers(&self) -> bool {
        self.entries
            .iter()
            .filter(|entry| entry.config.required && entry.config.is_enabled())
            .all(|entry| entry.connection_state().is_up() || entry.controls.pause.is_paused())
    }
}
