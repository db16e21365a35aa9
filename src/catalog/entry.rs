//! One server's entry as a snapshot has it, and how it comes by its base instance.

use std::sync::Arc;

use foldhash::HashSet;
use tokio::sync::watch;

use super::controls::Controls;
use super::instance::{Context, FirstLists, Instance, InstanceKey, Surroundings, Upstream};
use super::served::{ServedLists, names};
use super::server::Server;
use super::window_spec::Introduced;
use crate::backend::{Connector, Launch};
use crate::config::{ConnectionConfig, ServerConfig};
use crate::install::Package;

/// An entry never changes. Reading it again makes another, which has the same base instance if the
/// server is run in the same way.
pub struct Entry {
    pub config: Arc<ServerConfig>,
    pub controls: Arc<Controls>,
    /// `None` if the server is disabled or its entry is broken.
    pub(super) base: Option<Base>,
    pub(super) prefix: String,
    /// The server for those who have no lists of it, without and with the tool for signing in.
    unlisted: [Arc<Server>; 2],
}

pub(super) struct Base {
    pub instance: Arc<Instance>,
    pub surroundings: Surroundings,
    /// Windows of one instance may differ in transient variables, and each one's process gets its own.
    pub launch: Option<Arc<Launch>>,
}

/// What an entry is made with, beside its config.
pub(super) struct EntryInputs<'a> {
    pub context: &'a Arc<Context>,
    /// The entries that the new ones replace, or else those of the same servers for other windows.
    pub earlier: &'a [Arc<Entry>],
    pub window: Option<Introduced<'a>>,
    /// Wakes the listeners of all who are served the entry.
    pub changed: &'a watch::Sender<()>,
    pub saved_lists: SavedLists,
}

/// Whether lists saved by an earlier run may stand in for asking the servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SavedLists {
    Use,
    Ignore,
}

impl EntryInputs<'_> {
    /// Starts the instances that aren't running yet, and waits for none of them.
    pub fn entries(&self, configs: &[Arc<ServerConfig>]) -> Vec<Arc<Entry>> {
        configs.iter().map(|config| self.entry(config)).collect()
    }

    fn entry(&self, config: &Arc<ServerConfig>) -> Arc<Entry> {
        let earlier = find(self.earlier, &config.name);
        if let Some(same) = earlier.filter(|it| self.window.is_none() && it.config == *config) {
            return same.clone();
        }
        let controls = earlier.map_or_else(|| self.new_controls(config), |it| it.controls.clone());
        let base = config.connection().map(|connection| {
            let earlier = earlier.and_then(|it| it.instance());
            self.base(config, connection, &controls, earlier)
        });
        let config = match &base {
            Some(base) => base.instance.reconfigure(config.clone()),
            None => config.clone(),
        };
        let unlisted = [
            ServedLists::default(),
            ServedLists::default().with_sign_in(&config),
        ];
        Arc::new(Entry {
            unlisted: unlisted.map(|it| Server::new(&config, &controls, None, it)),
            prefix: names::prefix(&config),
            config,
            controls,
            base,
        })
    }

    fn new_controls(&self, config: &ServerConfig) -> Arc<Controls> {
        let metrics = &self.context.services.metrics;
        let metrics = match config.profile {
            Some(_) => metrics.server_of_profile(&config.name),
            None => metrics.server(&config.name),
        };
        let controls = Controls::new(metrics, self.changed.clone());
        if self.context.paused.lock().contains(&config.state_name()) {
            controls.pause.pause();
        }
        controls
    }

    fn base(
        &self,
        config: &Arc<ServerConfig>,
        connection: &ConnectionConfig,
        controls: &Arc<Controls>,
        earlier: Option<&Arc<Instance>>,
    ) -> Base {
        let surroundings =
            Surroundings::new(config, connection, self.window, &self.context.installs);
        let owning_window = self.window.filter(|window| window.owns(connection));
        let key = InstanceKey {
            entry: surroundings.digest(config),
            window: owning_window.map(|it| it.spec.window.id),
            ..InstanceKey::default()
        };
        let owner = Upstream::default_scope_of(config).owner();
        let launch = (!connection.is_template)
            .then(|| surroundings.launch(&connection.endpoint, &owner, None));
        let is_fit = |it: &Arc<Instance>| {
            it.connection() == connection
                && it.upstream.controls.id == controls.id
                && !it.upstream.retired.is_cancelled()
        };
        let instances = &self.context.instances;
        let instance = instances.get(&key).filter(is_fit).unwrap_or_else(|| {
            // How a window's own process has fared is no other window's concern.
            let is_alike = |it: &&Arc<Instance>| {
                it.connection() == connection && it.config().secrets == config.secrets
            };
            let connector = match earlier.filter(is_alike) {
                Some(earlier) if !surroundings.is_delegated() => earlier.upstream.connector.clone(),
                _ => Connector::new(config, connection.clone(), self.context.services.clone()),
            };
            let upstream = Upstream::new(config, connector, controls, self.window, self.context);
            let instance = Arc::new(Instance::new(key, upstream, launch.clone()));
            if launch.is_some() {
                instance.discover(self.first_lists(connection, earlier));
            } else if let Some(package) = &surroundings.package {
                package.check_if_due();
            }
            instances.insert(instance, |_| false)
        });
        // A new window is what a developer opens to try a server that she has just edited.
        if self.window.is_some() {
            instance.distrust_program();
        }
        Base {
            instance,
            surroundings,
            launch,
        }
    }

    /// A server whose token has been rotated keeps its lists until it has given new ones.
    fn first_lists(
        &self,
        connection: &ConnectionConfig,
        earlier: Option<&Arc<Instance>>,
    ) -> FirstLists {
        let rotated = earlier.filter(|it| {
            self.window.is_none() && it.connection().differs_only_in_credentials(connection)
        });
        match (rotated.and_then(|it| it.own_lists()), self.saved_lists) {
            (Some(lists), _) => FirstLists::Inherited(lists),
            (None, SavedLists::Use) => FirstLists::Saved,
            (None, SavedLists::Ignore) => FirstLists::None,
        }
    }
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Its base instance.
    pub fn instance(&self) -> Option<&Arc<Instance>> {
        Some(&self.base.as_ref()?.instance)
    }

    pub fn upstream(&self) -> Option<&Arc<Upstream>> {
        Some(&self.instance()?.upstream)
    }

    pub fn package(&self) -> Option<&Arc<Package>> {
        // Another window's entry may have made the instance, and then its package is the one in use.
        let base = self.base.as_ref()?;
        (base.instance.package()).or(base.surroundings.package.as_ref())
    }

    pub(super) fn could_own(&self, name: &str) -> bool {
        names::could_own(&self.prefix, name)
    }

    pub(super) fn unlisted(&self, offers_sign_in: bool) -> Arc<Server> {
        self.unlisted[usize::from(offers_sign_in)].clone()
    }

    /// The server with the lists of its base instance.
    pub async fn server(&self) -> Arc<Server> {
        if let Some(instance) = self.instance() {
            instance.restored().await;
            if let Some(lists) = instance.own_lists() {
                return instance.serve(&lists, &self.config).await;
            }
        }
        self.unlisted(false)
    }

    /// Waits until the base instance has lists, or its listing has failed.
    pub async fn first_listing(&self) {
        if let Some(instance) = self.instance() {
            instance.list(None).await;
        }
    }

    /// Waits for a listing that is under way or about to begin, for at most `connectTimeout`. An
    /// install before it gets `callTimeout`.
    pub async fn wait_for_pending_listing(&self) {
        let Some(instance) = self.instance() else {
            return;
        };
        instance.restored().await;
        // A paused server may have been given a new entry, which it can list only once it is back.
        if instance.own_lists().is_none() {
            let resumed = self.controls.pause.resumed();
            let _ = tokio::time::timeout(self.config.call_timeout, resumed).await;
            if let Some(launch) = &instance.launch {
                let installed = Instance::install_once(launch);
                let _ = tokio::time::timeout(self.config.call_timeout, installed).await;
            }
        }
        let listed = instance.list(None);
        let _ = tokio::time::timeout(self.config.connect_timeout, listed).await;
    }
}

pub(super) fn find<'a>(entries: &'a [Arc<Entry>], name: &str) -> Option<&'a Arc<Entry>> {
    entries.iter().find(|entry| entry.name() == name)
}

pub(super) fn upstream_ids(entries: &[Arc<Entry>]) -> HashSet<u64> {
    let upstreams = entries.iter().filter_map(|entry| entry.upstream());
    upstreams.map(|upstream| upstream.id).collect()
}

/// Ends what the `old` entries have running that the `new` ones don't carry on.
pub(super) fn hand_over(old: &[Arc<Entry>], new: &[Arc<Entry>]) {
    for entry in old {
        let successor = find(new, entry.name());
        let carried_on = successor.and_then(|it| it.upstream()).map(|it| it.id);
        if let Some(upstream) = entry.upstream().filter(|it| Some(it.id) != carried_on) {
            upstream.retire();
        }
        match successor {
            Some(it) => it.controls.pause.set_disabled(!it.config.is_enabled()),
            None => entry.controls.pause.resume(),
        }
    }
}
