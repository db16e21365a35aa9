//! What the servers offer, as immutable snapshots that clients read from memory.
//!
//! Each server's discovery task reads its `Listing`. The server's filters, renames and pins turn
//! that into an `Offer`. A profile's [`View`] merges the offers of its servers.

mod added_profiles;
mod approval;
mod definition;
mod discovery;
mod discovery_task;
mod effect;
mod filter_warnings;
mod list_backoff;
mod lister;
mod listing;
mod names;
mod offer;
mod own_tools;
mod pins;
mod private;
mod private_cache;
mod private_changes;
mod profile_slot;
mod reconcile;
mod saved;
mod search;
mod server;
mod sign_in;
mod snapshot;
mod vectors;
mod view;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

pub use self::added_profiles::{ProfileRefusal, StoredProfile};
pub use self::approval::Change;
pub use self::effect::Effect;
pub use self::filter_warnings::prefixed_filter_warnings;
pub use self::names::{could_own, sign_in_tool};
pub use self::offer::{Item, LeftOut, Mended};
pub use self::own_tools::OwnTool;
use self::private_cache::PrivateCache;
pub use self::private_changes::PrivateChange;
use self::private_changes::PrivateChanges;
use self::profile_slot::ProfileSlots;
pub use self::reconcile::SavedLists;
use self::search::Embedder;
pub use self::server::{Server, ServerState, SessionRequest};
pub use self::sign_in::{Account, AccountError};
pub use self::snapshot::Snapshot;
pub use self::view::{APP_SCHEME, CallTarget, DigestMemo, Route, View, alias};
use crate::caller::CallerId;
use crate::config::{Profile, ServerConfig, Settings};
use crate::pool::{LeaseKind, Pool, PoolLimits, Upstream, UpstreamInputs};
use crate::services::Services;
use crate::store::Store;

pub struct Catalog {
    current: ArcSwap<Snapshot>,
    /// Held while the next snapshot is made from the current one.
    writing: Mutex<()>,
    changed: watch::Sender<()>,
    added_profiles: ProfileSlots,
    private: PrivateCache,
    pub private_changes: PrivateChanges,
    embedder: Arc<Embedder>,
    services: Arc<Services>,
    pool: Arc<Pool>,
    upstream_inputs: UpstreamInputs,
}

impl Catalog {
    /// The catalog has no servers until the first [`Catalog::reconcile`].
    pub fn new(
        settings: Arc<Settings>,
        pool: Arc<Pool>,
        upstream_inputs: UpstreamInputs,
    ) -> Arc<Self> {
        Arc::new(Self {
            current: ArcSwap::from_pointee(Snapshot::blank(settings)),
            writing: Mutex::default(),
            changed: watch::Sender::default(),
            added_profiles: ProfileSlots::default(),
            private: PrivateCache::new(),
            private_changes: PrivateChanges::default(),
            embedder: Embedder::new(upstream_inputs.services.clone()),
            services: upstream_inputs.services.clone(),
            pool,
            upstream_inputs,
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.current.load().settings.clone()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// Fires for each new snapshot.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// What a caller is served, without its private lists.
    pub fn view(&self, caller: &CallerId) -> Arc<View> {
        let snapshot = self.current.load();
        let view = match &caller.window {
            Some(window) => {
                snapshot.view_for_window(&caller.profile, window, caller.only_server.as_deref())
            }
            None => snapshot.view(&caller.profile),
        };
        let view = view.or_else(|| self.added_profiles.view(caller, &snapshot));
        let view = match &caller.only_server {
            Some(name) => view.and_then(|view| view.of_only(name)),
            None => view,
        };
        // A profile or a server that has just been removed is served nothing.
        view.unwrap_or_else(|| {
            View::new(
                &[],
                &Profile::default(),
                snapshot.settings.max_tool_name_length,
            )
        })
    }

    /// The tools of a view that match a query, best first.
    pub async fn search<'a>(
        &self,
        view: &'a Arc<View>,
        query: &str,
    ) -> impl Iterator<Item = &'a Route> + use<'a> {
        let settings = self.settings();
        let embeddings = settings.embeddings.as_ref();
        view.search(query, embeddings.map(|config| (&self.embedder, config)))
            .await
    }

    /// The proxy's own servers, and those of the added profiles that are in use.
    pub fn running_servers(&self) -> Vec<Arc<Server>> {
        let mut servers = self.snapshot().servers.clone();
        for slot in self.added_profiles.slots() {
            servers.extend(slot.servers());
        }
        servers
    }

    /// Looks an upstream's server up, after any change that is being made has been published. A
    /// discovery task can start before its server is out.
    fn published_server(&self, upstream: &Arc<Upstream>) -> Option<Arc<Server>> {
        let _writing = self.writing.lock();
        let servers = match &upstream.config.load().profile {
            Some(profile) => self.added_profiles.slot(&profile.name)?.servers(),
            None => self.snapshot().servers.clone(),
        };
        servers
            .into_iter()
            .find(|server| server.has_upstream(upstream))
    }

    /// Publishes what `change` makes of this upstream's server. It is given the server and the
    /// longest name allowed. If a reload has retired the upstream, nothing happens.
    fn replace_server(
        &self,
        upstream: &Arc<Upstream>,
        change: impl FnOnce(&Server, usize) -> Arc<Server>,
    ) {
        let _writing = self.writing.lock();
        let old = self.snapshot();
        let replace_among = |mut servers: Vec<Arc<Server>>| {
            let server = servers
                .iter_mut()
                .find(|server| server.has_upstream(upstream))?;
            let changed = change(server, old.settings.max_tool_name_length);
            changed.report_left_out(Some(server));
            *server = changed;
            Some(servers)
        };
        if let Some(profile) = &upstream.config.load().profile {
            if let Some(slot) = self.added_profiles.slot(&profile.name)
                && let Some(servers) = replace_among(slot.servers())
            {
                slot.replace_servers(servers);
            }
        } else if let Some(servers) = replace_among(old.servers.clone()) {
            self.publish(old.with_servers(servers));
        }
    }

    fn publish(&self, snapshot: Arc<Snapshot>) {
        snapshot.report_name_clashes(&self.snapshot());
        self.current.store(snapshot);
        self.changed.send_replace(());
    }

    /// Waits for the servers that have not answered yet, for no longer than `limit` or than
    /// `discoveryWait` allows.
    pub async fn first_discovery(&self, servers: &[Arc<Server>], limit: Duration) {
        let began = Instant::now();
        for discovery in servers.iter().flat_map(|server| &server.discovery) {
            if discovery.is_awaited() {
                let wait = limit.min(discovery.awaited_until - began);
                let _ = tokio::time::timeout_at(began + wait, discovery.first_listing()).await;
            }
        }
    }

    /// Gives the servers that have failed to start in the default workspace a try in the caller's
    /// workspace or window.
    /// Some start only in one that has been prepared, such as a git repository.
    pub async fn list_in_own_workspace(
        &self,
        servers: &[Arc<Server>],
        requester: SessionRequest<'_>,
    ) {
        let is_worth_trying = |server: &&Arc<Server>| {
            let workspace = || server.upstream()?.workspace_of(requester.id);
            let has_own_folder = || {
                requester.id.window.is_some() || workspace().is_some_and(|it| it.folder.is_dir())
            };
            !server.is_listed() && server.failure().is_some() && has_own_folder()
        };
        let try_server = async |server: &Arc<Server>| {
            if let Ok((upstream, key)) = server.session_key(requester).await
                && !key.is_public
                && let Ok(_lease) = self.pool.lease(upstream, &key, LeaseKind::KeepOpen).await
            {
                server.refresh().await;
            }
        };
        let tries = join_all(servers.iter().filter(is_worth_trying).map(try_server));
        let _ = tokio::time::timeout(self.settings().discovery_wait, tries).await;
    }

    /// Lists a server in a catalog and pool of its own, and returns what `judge` makes of it.
    /// Nothing of the server is kept.
    pub async fn test_server<T>(
        &self,
        config: ServerConfig,
        judge: impl FnOnce(&Server) -> T,
    ) -> T {
        let settings = self.settings();
        let pool = Pool::new(PoolLimits::from(&*settings));
        let (session_events, _) = mpsc::channel(1);
        let inputs = UpstreamInputs {
            services: Services::new(
                Store::none(),
                self.services.http_client.clone(),
                self.services.sandboxes.clone(),
            ),
            session_events,
            sole_client: None,
        };
        let trial = Self::new(settings.clone(), pool, inputs);
        trial
            .reconcile(settings, &[Arc::new(config)], SavedLists::Ignore)
            .await;
        trial.snapshot().servers[0].first_listing().await;

        let verdict = judge(&trial.snapshot().servers[0]);
        self.services
            .tasks
            .spawn(async move { trial.shut_down().await });
        verdict
    }

    /// Ends discovery and every session, and waits until their processes are gone.
    pub async fn shut_down(&self) {
        for upstream in self
            .running_servers()
            .iter()
            .filter_map(|server| server.upstream())
        {
            upstream.retired.cancel();
        }
        self.pool.shut_down().await;
        self.services.tasks.close();
        self.services.tasks.wait().await;
    }
}
