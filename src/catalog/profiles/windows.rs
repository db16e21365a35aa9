//! What each window is served. Like an added profile, it has entries of its own: the command that it
//! wraps, or the config file's as they read in its folder and environment.

use std::sync::Arc;

use foldhash::HashMap;

use super::Served;
use crate::catalog::entry::{self, Entry, EntryInputs, SavedLists};
use crate::catalog::snapshot::Holds;
use crate::catalog::window_spec::{Introduced, WindowSpec};
use crate::catalog::{Catalog, Snapshot};
use crate::config::{Origin, ServerConfig};
use crate::wire::Hello;

#[derive(Default)]
pub struct Windows {
    /// By id.
    attached: HashMap<u128, Attached>,
    /// Each server's entry as it was last read for any window. This is the one that operators see.
    pub(super) latest: Vec<Arc<Entry>>,
}

struct Attached {
    spec: Arc<WindowSpec>,
    configs: Vec<Arc<ServerConfig>>,
    hello: Option<Arc<Hello>>,
    /// `None` until its client has introduced itself, and if its profile is unknown.
    served: Option<Served>,
}

impl Attached {
    fn entries(&self) -> &[Arc<Entry>] {
        self.served.as_ref().map_or(&[], |served| &served.own)
    }

    /// Ends the instances that it has to itself, but for those that `successors` carry on.
    fn retire_own(&self, successors: &[Arc<Entry>]) {
        let kept = successors.iter().flat_map(|it| it.upstream());
        let is_kept = |id| kept.clone().any(|it| it.id == id);
        for upstream in self.entries().iter().flat_map(|entry| entry.upstream()) {
            if upstream.owner.as_ref() == Some(&self.spec.window) && !is_kept(upstream.id) {
                upstream.retire();
            }
        }
    }

    /// Only a client that is served one server alone listens for what that says unasked.
    fn start_eager_servers(&self) {
        if self.spec.is_eager || self.spec.only_server.is_some() {
            for instance in self.entries().iter().flat_map(|entry| entry.instance()) {
                instance.start_if_eager(self.spec.is_eager);
            }
        }
    }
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
        let served = windows.attached.get_mut(&id)?.served.as_mut()?;
        Some(served.snapshot(&self.current.load()))
    }

    pub fn attach(&self, spec: Arc<WindowSpec>) {
        let window = Attached {
            spec,
            configs: Vec::new(),
            hello: None,
            served: None,
        };
        let attached = &mut self.profiles.windows.lock().attached;
        attached.insert(window.spec.window.id, window);
    }

    /// The sessions of its project end too, unless another window has them.
    pub fn detach(&self, id: u128) {
        let mut windows = self.profiles.windows.lock();
        let Some(gone) = windows.attached.remove(&id) else {
            return;
        };
        gone.retire_own(&[]);
        let Windows { attached, latest } = &mut *windows;
        let is_retired = |it: &Entry| it.upstream().is_some_and(|it| it.retired.is_cancelled());
        for entry in latest.iter_mut().filter(|it| is_retired(it)) {
            let mut others = attached.values().map(Attached::entries);
            if let Some(other) = others.find_map(|it| entry::find(it, entry.name())) {
                *entry = other.clone();
            }
        }
    }

    pub fn demands(&self) -> Vec<Arc<WindowSpec>> {
        let attached = &self.profiles.windows.lock().attached;
        attached.values().map(|it| it.spec.clone()).collect()
    }

    /// What a window's client has said of itself, if it has.
    pub fn hello_of_window(&self, id: u128) -> Option<Arc<Hello>> {
        let windows = self.profiles.windows.lock();
        windows.attached.get(&id)?.hello.clone()
    }

    /// Whether an entry of this name has been read for the window, or added for all.
    pub fn has_for_window(&self, id: u128, name: &str) -> bool {
        let windows = self.profiles.windows.lock();
        let mut configs = windows
            .attached
            .get(&id)
            .into_iter()
            .flat_map(|it| &it.configs);
        configs.any(|it| it.name == name) || self.current.load().entry(name).is_some()
    }

    /// Gives a window the entries that were read for it, unless it has left meanwhile.
    pub fn configure_window(&self, id: u128, configs: Vec<Arc<ServerConfig>>) {
        let mut windows = self.profiles.windows.lock();
        if let Some(window) = windows.attached.get_mut(&id) {
            window.configs = configs;
            self.serve_window(&mut windows, id);
        }
    }

    /// A server may list other tools to another client, so a window's instances wait for this.
    pub fn introduce_window(&self, id: u128, hello: &Arc<Hello>) {
        let mut windows = self.profiles.windows.lock();
        if let Some(window) = windows.attached.get_mut(&id)
            && window
                .hello
                .as_ref()
                .is_none_or(|it| it.texts() != hello.texts())
        {
            window.hello = Some(hello.clone());
            self.serve_window(&mut windows, id);
        }
    }

    fn serve_window(&self, Windows { attached, latest }: &mut Windows, id: u128) -> Option<()> {
        let window = attached.get(&id)?;
        let inputs = EntryInputs {
            context: &self.context,
            earlier: latest,
            window: Some(Introduced {
                spec: &window.spec,
                hello: window.hello.as_ref()?,
            }),
            changed: &self.changed,
            saved_lists: SavedLists::Use,
        };
        let mut own = inputs.entries(&window.configs);
        for entry in &own {
            match latest.iter_mut().find(|it| it.name() == entry.name()) {
                Some(earlier) => *earlier = entry.clone(),
                None => latest.push(entry.clone()),
            }
        }
        window.retire_own(&own);
        let profile = self.settings().profiles.get(&window.spec.profile).cloned();
        for lent in lent_to(window, attached) {
            let is_included = profile.as_ref().is_some_and(|it| it.includes(lent.name()));
            if is_included && entry::find(&own, lent.name()).is_none() {
                own.push(lent.clone());
            }
        }
        let upstreams = own.iter().filter_map(|entry| entry.upstream());
        let holds = Holds {
            profile: None,
            _projects: upstreams.filter_map(|it| it.hold_project()).collect(),
        };
        let window = attached.get_mut(&id)?;
        window.served = profile.map(|profile| Served::new(profile, own, holds));
        window.start_eager_servers();
        Some(())
    }

    pub(in crate::catalog) fn start_eager_servers(&self) {
        let windows = self.profiles.windows.lock();
        windows
            .attached
            .values()
            .for_each(Attached::start_eager_servers);
    }

    /// Ends the instances that no window has any more, after a new config.
    pub fn retire_unused_by_windows(&self) {
        let mut windows = self.profiles.windows.lock();
        let in_use = windows.attached.values().flat_map(Attached::entries);
        let in_use: Vec<_> = in_use.cloned().collect();
        let upstreams = entry::upstream_ids(&in_use);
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
        let pool = &self.context.pool;
        pool.recheck_sessions(|it| it.upstream.is_for_windows);
        self.publish_change();
    }
}

/// A command is also served what the windows in its folder have wrapped.
fn lent_to<'a>(
    command: &'a Attached,
    attached: &'a HashMap<u128, Attached>,
) -> impl Iterator<Item = &'a Arc<Entry>> {
    let own = &command.spec.window;
    let is_beside = move |other: &&Attached| {
        let other = &other.spec.window;
        own.is_command && !other.is_command && own.folder == other.folder
    };
    let entries = attached
        .values()
        .filter(is_beside)
        .flat_map(Attached::entries);
    entries.filter(|entry| entry.config.origin == Origin::Window)
}
