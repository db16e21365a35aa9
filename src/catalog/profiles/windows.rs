//! What each window is served. Like an added profile, it has entries of its own: the config file's,
//! as they read in its folder and environment.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Served;
use crate::caller::Window;
use crate::catalog::entry::{self, Entry, EntryInputs, SavedLists};
use crate::catalog::snapshot::Holds;
use crate::catalog::{Catalog, Snapshot};
use crate::config::ServerConfig;

/// A window, and which servers it asks for.
pub struct Demand {
    pub window: Arc<Window>,
    pub profile: Arc<str>,
    pub only_server: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Windows {
    /// By id. A window is served nothing until its entries are read, or if its profile is unknown.
    attached: HashMap<u128, (Arc<Demand>, Option<Served>)>,
    /// Each server's entry as it was last read for any window. This is the one that operators see.
    latest: Vec<Arc<Entry>>,
}

impl Catalog {
    /// All servers but those of added profiles, as operators see them.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        let current = self.current.load_full();
        let windows = self.profiles.windows.lock();
        if windows.latest.is_empty() {
            return current;
        }
        Arc::new(current.for_profile(Arc::default(), &windows.latest, Holds::default()))
    }

    pub fn snapshot_of_window(&self, id: u128) -> Option<Arc<Snapshot>> {
        let mut windows = self.profiles.windows.lock();
        let (_, served) = windows.attached.get_mut(&id)?;
        Some(served.as_mut()?.snapshot(&self.current.load()))
    }

    pub fn attach(&self, demand: Arc<Demand>) {
        let attached = &mut self.profiles.windows.lock().attached;
        attached.insert(demand.window.id, (demand, None));
    }

    /// The sessions of its project end too, unless another window has them.
    pub fn detach(&self, id: u128) {
        let _served = self.profiles.windows.lock().attached.remove(&id);
    }

    pub fn demands(&self) -> Vec<Arc<Demand>> {
        let attached = &self.profiles.windows.lock().attached;
        attached.values().map(|it| it.0.clone()).collect()
    }

    /// Gives a window the entries that were read for it, unless it has left meanwhile.
    pub fn serve_window(&self, id: u128, configs: &[Arc<ServerConfig>]) {
        let settings = self.settings();
        let Windows { attached, latest } = &mut *self.profiles.windows.lock();
        let Some((demand, served)) = attached.get_mut(&id) else {
            return;
        };
        let inputs = EntryInputs {
            context: &self.context,
            earlier: latest,
            window: Some(&demand.window),
            changed: &self.changed,
            saved_lists: SavedLists::Use,
        };
        let own = inputs.entries(configs);
        for entry in &own {
            match latest.iter_mut().find(|it| it.name() == entry.name()) {
                Some(earlier) => *earlier = entry.clone(),
                None => latest.push(entry.clone()),
            }
        }
        let upstreams = own.iter().filter_map(|entry| entry.upstream());
        let holds = Holds {
            profile: None,
            _projects: upstreams.filter_map(|it| it.hold_project()).collect(),
        };
        let profile = settings.profiles.get(&demand.profile).cloned();
        *served = profile.map(|profile| Served::new(profile, own, holds));
    }

    /// Ends the instances that no window has any more, once a new config has been read for them all.
    pub fn retire_unused_by_windows(&self) {
        let mut windows = self.profiles.windows.lock();
        let served = windows.attached.values().flat_map(|(_, served)| served);
        let in_use: Vec<_> = served.flat_map(|it| it.own.clone()).collect();
        let upstreams = in_use.iter().filter_map(|entry| entry.upstream());
        let upstreams: HashSet<_> = upstreams.map(|upstream| upstream.id).collect();
        for upstream in self.base_instances().iter().map(|it| &it.upstream) {
            if upstream.is_for_windows && !upstreams.contains(&upstream.id) {
                upstream.retire();
            }
        }
        let is_gone = |it: &mut Arc<Entry>| entry::find(&in_use, it.name()).is_none();
        for gone in windows.latest.extract_if(.., is_gone) {
            gone.controls.pause.resume();
        }
        drop(windows);
        self.hand_over(&[], &[]);
        self.publish_change();
    }
}
