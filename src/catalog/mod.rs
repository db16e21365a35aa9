//! Which servers there are, how each is run for a caller, and what each lists there.
//!
//! A request takes the [`Snapshot`] of its profile or window, which has an [`Entry`] for each server.
//! `bind` resolves an entry into the caller's [`Instance`] and session. Their `Listing` becomes an
//! `ServedLists` by the server's filters, renames and pins, and a [`View`] merges the offers.

mod bind;
mod binding;
mod changes;
mod controls;
mod definition;
mod entry;
mod filter_warnings;
mod instance;
mod operations;
mod own_tools;
mod profiles;
mod search;
mod served;
mod server;
mod snapshot;
mod view;
mod window_spec;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::task::JoinHandle;

pub use self::bind::{Bindings, RouteError};
pub use self::binding::{Binding, Requester};
use self::changes::UserChanges;
use self::controls::Controls;
use self::entry::EntryInputs;
pub use self::entry::{Entry, SavedLists};
pub use self::filter_warnings::prefixed_filter_warnings;
use self::instance::{Context, Instances, ListCache, Surroundings};
pub use self::instance::{Instance, Lease, Pool, SessionEvent, SessionInfo};
pub use self::operations::approval::Change;
pub use self::operations::condition::ServerState;
pub use self::operations::sign_in::{Account, AccountError};
pub use self::own_tools::OwnTool;
use self::profiles::Profiles;
pub use self::profiles::{ProfileRefusal, StoredProfile};
use self::search::Embedder;
pub use self::served::effect::{Effect, is_marked_destructive};
pub use self::served::names::{could_own, prefix, sign_in_tool};
pub use self::served::signature::Signature;
pub use self::served::{Item, LeftOut, Mended};
pub use self::server::Server;
pub use self::snapshot::Snapshot;
use self::view::ViewCache;
pub use self::view::{
    APP_SCHEME, CallTarget, DigestMemo, Route, Signatures, ToolFilter, View, alias,
};
pub use self::window_spec::WindowSpec;
use crate::caller::{Owner, UserData, Users};
use crate::config::{ServerConfig, Settings};
use crate::install::{Installs, Package};
use crate::pool::{Dial, PoolLimits, SoleClient};
use crate::services::Services;
use crate::store::Store;

/// How many messages from sessions may wait for the relay. More are dropped.
const SESSION_EVENT_QUEUE: usize = 1024;

pub struct Catalog {
    /// The proxy's own servers, from which each profile's and window's snapshot is made.
    current: ArcSwap<Snapshot>,
    /// Fires when lists may have changed for anyone.
    changed: watch::Sender<()>,
    profiles: Profiles,
    /// Set once the servers that the proxy started with have answered, or been waited for.
    started: SetOnce<()>,
    embedder: Arc<Embedder>,
    pub context: Arc<Context>,
}

/// A number that no other thing in the catalog has.
fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Catalog {
    /// The catalog has no servers until [`Catalog::start`].
    pub fn new(
        settings: Arc<Settings>,
        services: Arc<Services>,
        installs: Arc<Installs>,
        sole_client: Option<Arc<SoleClient>>,
    ) -> (Arc<Self>, mpsc::Receiver<SessionEvent>) {
        let (session_events, receiver) = mpsc::channel(SESSION_EVENT_QUEUE);
        let catalog = Self {
            embedder: Embedder::new(services.clone()),
            context: Arc::new(Context {
                services,
                pool: Pool::new(PoolLimits::from(&*settings)),
                session_events,
                sole_client,
                instances: Instances::new(),
                installs,
                lists: ListCache::new(),
                user_changes: UserChanges::default(),
                paused: Default::default(),
            }),
            current: ArcSwap::from_pointee(Snapshot::new(settings, Vec::new(), ViewCache::new())),
            changed: watch::Sender::default(),
            profiles: Profiles::default(),
            started: SetOnce::new(),
        };
        (Arc::new(catalog), receiver)
    }

    fn store(&self) -> &Store {
        &self.context.services.store
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.current.load().settings.clone()
    }

    /// Fires when lists may have changed for anyone.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Fires when a user's own lists may have changed. It counts the changes to her credentials.
    pub fn changes_for(&self, owner: Owner) -> watch::Receiver<u64> {
        self.context.user_changes.subscribe(owner)
    }

    pub fn has_started(&self) -> bool {
        self.started.initialized()
    }

    /// Runs the first servers, and returns when any saved lists of theirs are being served.
    pub async fn start(self: &Arc<Self>, configs: &[Arc<ServerConfig>], saved_lists: SavedLists) {
        let settings = self.settings();
        self.reconcile(settings.clone(), configs, saved_lists);
        let instances = self.base_instances();
        join_all(instances.iter().map(|instance| instance.restored())).await;
        let catalog = self.clone();
        tokio::spawn(async move {
            let wait = settings.discovery_wait;
            join_all(instances.iter().map(|it| it.await_lists(None, wait))).await;
            let _ = catalog.started.set(());
        });
    }

    /// Publishes a snapshot with an entry for each of `configs`. A server whose connection is
    /// unchanged keeps running, and no listing is waited for. Calls must not overlap.
    pub fn reconcile(
        &self,
        settings: Arc<Settings>,
        configs: &[Arc<ServerConfig>],
        saved_lists: SavedLists,
    ) {
        let old = self.current.load_full();
        let services = &self.context.services;
        let memory = &services.memory;
        memory.resize(settings.max_message_bytes, settings.max_bytes_in_flight);
        // Beside that budget, so that an outage of the store leaves calls their room.
        let calls = &services.store.calls;
        calls.limit_unstored(settings.max_bytes_in_flight / 2);
        memory.limit_shares(
            settings.per_user.max_bytes_in_flight,
            settings.per_tenant.max_bytes_in_flight,
        );
        services
            .metrics
            .max_sessions
            .set(settings.max_sessions as i64);
        services.processes.fit(Some(settings.max_sessions));
        let inputs = EntryInputs {
            context: &self.context,
            earlier: &old.entries,
            window: None,
            changed: &self.changed,
            saved_lists,
        };
        let entries = inputs.entries(configs);
        let new = Snapshot::new(settings.clone(), entries.clone(), old.views.clone());
        self.current.store(Arc::new(new));
        if !self.has_started() || !Arc::ptr_eq(&old.settings, &settings) {
            self.reconfigure_profiles();
        }
        self.hand_over(&old.entries, &entries);
        self.publish_change();
    }

    /// Ends what the `old` entries have running that the `new` ones don't carry on, and tells the pool.
    fn hand_over(&self, old: &[Arc<Entry>], new: &[Arc<Entry>]) {
        entry::hand_over(old, new);
        let instances: Vec<_> = new.iter().flat_map(|it| it.instance()).cloned().collect();
        let limits = PoolLimits::from(&*self.settings());
        let pool = &self.context.pool;
        pool.configure(limits, &instances);
        // Only these can have changed. To wake all would make each profile's start cost everyone.
        let upstreams = entry::upstream_ids(old);
        if !upstreams.is_empty() {
            pool.recheck_sessions(|it| upstreams.contains(&it.upstream.id));
        }
    }

    fn publish_change(&self) {
        let snapshot = self.snapshot();
        let metrics = &self.context.services.metrics;
        metrics.retain_servers(|name| snapshot.entry(name).is_some());
        self.changed.send_replace(());
    }

    /// Drops what is stored for removed servers, and the tokens of changed OAuth settings.
    pub async fn forget_obsolete_state(
        &self,
        before: &[Arc<ServerConfig>],
        after: &[Arc<ServerConfig>],
    ) {
        let store = self.store();
        let oauth_digest = |config: &ServerConfig| config.connection()?.remote()?.oauth_digest();
        for old in before {
            let name = old.state_name();
            let Some(new) = after.iter().find(|new| new.name == old.name) else {
                store.tokens.forget(&name).await;
                store.listings.forget(&name).await;
                store.vectors.forget(&name).await;
                store.pauses.forget(&name).await;
                // A server of the file may be back in a moment, and must not be trusted anew then.
                if old.profile.is_some() {
                    store.pins.forget(&name).await;
                }
                continue;
            };
            // An entry that is disabled or broken for the moment keeps its sign-ins.
            if new.connection().is_some()
                && oauth_digest(old).is_some()
                && oauth_digest(old) != oauth_digest(new)
            {
                store.tokens.forget(&name).await;
            }
        }
    }

    /// The tools of a view that match a query, best first.
    pub async fn search<'a>(
        &self,
        view: &'a Arc<View>,
        query: &str,
    ) -> impl Iterator<Item = &'a Route> + use<'a> {
        let settings = self.settings();
        let embeddings = settings.embeddings.as_ref().map(|it| (&self.embedder, it));
        view.search(query, embeddings).await
    }

    /// The base instances of all entries, those of added profiles and of windows included.
    pub fn base_instances(&self) -> Vec<Arc<Instance>> {
        let mut instances = self.context.instances.all();
        instances.retain(|it| it.is_base() && !it.upstream.retired.is_cancelled());
        instances
    }

    fn instances_of(&self, server: &Controls) -> impl Iterator<Item = Arc<Instance>> {
        let instances = self.context.instances.all().into_iter();
        instances.filter(|instance| instance.server_id() == server.id)
    }

    /// Lifts a server's cool-offs, and has the lists of all its instances and sessions read again.
    /// Returns the sessions' readings, which needn't be awaited.
    pub fn begin_refresh(&self, server: &Controls) -> Vec<JoinHandle<()>> {
        *server.unapproved.lock() = None;
        server.metrics.forget_failures();
        self.instances_of(server).for_each(|it| it.refresh());
        let sessions = self.context.pool.sessions().into_iter();
        let sessions = sessions.filter(|it| it.server.server_id() == server.id);
        let connections = sessions.filter_map(|it| it.connection);
        connections
            .map(|it| tokio::spawn(it.read_changes()))
            .collect()
    }

    /// Like [`Self::begin_refresh`], and waits for the base instances. Callers go by their sessions'
    /// lists, so it waits for those too, but not for a session that is busy.
    pub async fn refresh(&self, entry: &Entry) {
        const SESSIONS_WAIT: Duration = Duration::from_secs(2);
        let readings = self.begin_refresh(&entry.controls);
        let bases = self.instances_of(&entry.controls).filter(|it| it.is_base());
        join_all(bases.map(async |it| it.list(None).await)).await;
        let _ = tokio::time::timeout(SESSIONS_WAIT, join_all(readings)).await;
    }

    /// The package that an entry would install, without running the server.
    pub fn package_of(&self, config: &ServerConfig) -> Option<Arc<Package>> {
        Surroundings::new(config, config.connection()?, None, &self.context.installs).package
    }

    /// Lists a server in a catalog and pool of its own, and returns what `judge` makes of it.
    /// Nothing of the server is kept.
    pub async fn test_server<T>(
        &self,
        config: ServerConfig,
        judge: impl FnOnce(&Entry, &Server) -> T,
    ) -> T {
        let services = &self.context.services;
        let (http_client, sandboxes) = (services.http_client.clone(), services.sandboxes.clone());
        let own_services = Services::new(Store::none(), http_client, sandboxes);
        let installs = self.context.installs.clone();
        let (trial, _) = Self::new(self.settings(), own_services, installs, None);
        trial.start(&[Arc::new(config)], SavedLists::Ignore).await;
        let entry = &trial.snapshot().entries[0];
        entry.first_listing().await;
        let verdict = judge(entry, &*entry.server().await);
        services.tasks.spawn(async move { trial.shut_down().await });
        verdict
    }

    /// Ends discovery and every session, and waits until their processes are gone.
    pub async fn shut_down(&self) {
        for instance in self.base_instances() {
            instance.upstream.retired.cancel();
        }
        let Context { pool, services, .. } = &*self.context;
        pool.shut_down().await;
        services.tasks.close();
        services.tasks.wait().await;
    }
}

impl UserData for Catalog {
    fn forget(&self, users: &Users) {
        for instance in self.base_instances() {
            instance.upstream.connector.sandbox_caches.forget(users);
        }
        self.credentials_changed(users);
    }

    fn sweep(&self) {
        self.stop_idle_profiles();
        self.context.instances.sweep();
        self.current.load().views.sweep();
        self.context.lists.sweep();
        self.context.installs.sweep_if_due();
        self.context.user_changes.sweep();
    }
}
