//! What the servers offer, as immutable snapshots that clients read from memory.

mod discovery;
mod list_backoff;
mod listing;
mod names;
mod offer;
mod pins;
mod private;
mod reconcile;
mod resources;
mod search;
mod server;
mod view;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use self::discovery::Discovery;
pub use self::names::could_own;
pub use self::offer::{Item, LeftOut};
pub use self::pins::Change;
pub use self::private::ListRequester;
pub use self::reconcile::SavedLists;
pub use self::search::{CALL_TOOL, SEARCH_TOOL};
pub use self::server::{Server, ServerState};
pub use self::view::{Route, View};
use crate::backend::BackendServices;
use crate::config::{Profile, ServerConfig, Settings};
use crate::http::client::HttpClient;
use crate::pool::{Pool, SessionEvent, UpstreamInputs};
use crate::store::{RecordKind, Store};
use crate::telemetry::metrics::Metrics;
use crate::wire::MemoryBudget;

pub struct Catalog {
    current: ArcSwap<Snapshot>,
    /// Held while the next snapshot is made from the current one.
    writing: Mutex<()>,
    changed: watch::Sender<()>,
    private: private::Views,
    pub pool: Arc<Pool>,
    pub metrics: Arc<Metrics>,
    inputs: UpstreamInputs,
}

pub struct Snapshot {
    pub settings: Arc<Settings>,
    pub servers: Vec<Arc<Server>>,
    /// Whether this is the snapshot from before the first reconcile.
    is_blank: bool,
    /// Each profile's, built when it is first asked for.
    views: HashMap<Arc<str>, OnceLock<Arc<View>>>,
}

impl Snapshot {
    fn new(settings: Arc<Settings>, servers: Vec<Arc<Server>>) -> Arc<Self> {
        let views = settings
            .profiles
            .keys()
            .map(|name| (name.clone(), OnceLock::new()))
            .collect();
        Arc::new(Self {
            settings,
            servers,
            is_blank: false,
            views,
        })
    }

    fn blank(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            servers: Vec::new(),
            is_blank: true,
            views: HashMap::new(),
        }
    }

    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }

    /// A profile that has just been removed sees nothing.
    pub fn view(&self, profile: &str) -> Arc<View> {
        let limit = self.settings.max_tool_name_length;
        match self
            .views
            .get(profile)
            .zip(self.settings.profiles.get(profile))
        {
            Some((view, profile)) => view
                .get_or_init(|| View::new(&self.servers, profile, limit))
                .clone(),
            None => View::new(&[], &Profile::default(), limit),
        }
    }

    /// Everything, whatever the profiles say.
    pub fn whole_view(&self) -> Arc<View> {
        View::new(
            &self.servers,
            &Profile::default(),
            self.settings.max_tool_name_length,
        )
    }

    pub fn is_in_first_discovery(&self) -> bool {
        self.servers.iter().any(|server| {
            server.is_awaited()
                && server
                    .discovery
                    .as_ref()
                    .is_some_and(|it| it.is_from_the_start)
        })
    }

    pub fn has_required_servers(&self) -> bool {
        self.servers
            .iter()
            .all(|server| server.is_up() || !(server.config.required && server.config.is_enabled()))
    }
}

impl Catalog {
    /// An empty catalog with a pool of its own, and the news from that pool's sessions.
    pub fn new(
        settings: Arc<Settings>,
        metrics: Arc<Metrics>,
        services: Arc<BackendServices>,
        has_sole_client: bool,
    ) -> (Arc<Self>, mpsc::Receiver<SessionEvent>) {
        let (pool, (events, heard)) = (
            Pool::new(settings.max_sessions, settings.queue_timeout),
            mpsc::channel(1024),
        );
        let (current, inputs) = (
            ArcSwap::from_pointee(Snapshot::blank(settings)),
            UpstreamInputs {
                services,
                events,
                has_sole_client,
            },
        );
        let (writing, changed, private) = Default::default();
        (
            Arc::new(Self {
                current,
                writing,
                changed,
                private,
                pool,
                metrics,
                inputs,
            }),
            heard,
        )
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.current.load().settings.clone()
    }

    pub fn memory(&self) -> &Arc<MemoryBudget> {
        &self.inputs.services.memory
    }

    pub fn http_client(&self) -> &Arc<HttpClient> {
        &self.inputs.services.http_client
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// Fires for each new snapshot.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn store(&self) -> &Store {
        &self.inputs.services.store
    }

    /// Replaces the server that has this source. If a reload has replaced the source, nothing happens.
    fn replace_server(
        &self,
        discovery: &Discovery,
        change: impl FnOnce(&Server, usize) -> Arc<Server>,
    ) {
        let _writing = self.writing.lock();
        let old = self.snapshot();
        let mut servers = old.servers.clone();
        if let Some(server) = servers.iter_mut().find(|it| {
            it.discovery
                .as_deref()
                .is_some_and(|it| std::ptr::eq(it, discovery))
        }) {
            let amended = change(server, old.settings.max_tool_name_length);
            amended.report_left_out(Some(server));
            *server = amended;
            self.publish(Snapshot::new(old.settings.clone(), servers));
        }
    }

    fn publish(&self, snapshot: Arc<Snapshot>) {
        // Only unprefixed servers can take each other's names, and finding out costs a whole view.
        if snapshot
            .servers
            .iter()
            .filter(|it| it.config.prefix.is_none() && it.is_listed())
            .count()
            > 1
        {
            let before = self.snapshot().whole_view();
            for (server, left_out) in snapshot
                .whole_view()
                .left_out
                .iter()
                .filter(|it| !before.left_out.contains(it))
                .take(50)
            {
                left_out.report(server);
            }
        }
        self.current.store(snapshot);
        self.changed.send_replace(());
    }

    /// Waits, for no longer than `discoveryWait` allows or `limit`, for the servers not yet heard from.
    pub async fn first_discovery(&self, servers: &[Arc<Server>], limit: Duration) {
        let give_up = Instant::now().checked_add(limit);
        for discovery in servers
            .iter()
            .filter_map(|server| server.discovery.as_ref())
            .filter(|it| it.is_awaited())
        {
            let _ = tokio::time::timeout_at(
                give_up.map_or(discovery.awaited_until, |it| {
                    it.min(discovery.awaited_until)
                }),
                discovery.listed(1),
            )
            .await;
        }
    }

    /// Drops what is stored of a server that is gone for good. Best effort.
    pub async fn forget(&self, name: &str, kinds: &[RecordKind]) {
        for &kind in kinds {
            if let Err(error) = self.store().remove(kind, name).await {
                tracing::warn!(
                    server = name,
                    "can't drop its stored {}: {error}",
                    <&str>::from(kind)
                );
            }
        }
    }

    /// Lists a server apart from all others, keeps nothing of it, and gives what `judge` makes of the result.
    pub async fn test_server<T>(
        &self,
        config: ServerConfig,
        judge: impl FnOnce(&Server) -> T,
    ) -> T {
        let services = BackendServices::new(self.http_client().clone(), Store::none());
        let (trial, _) = Self::new(self.settings(), Arc::new(Metrics::new()), services, false);
        trial
            .reconcile(self.settings(), &[Arc::new(config)], SavedLists::Ignore)
            .await;
        trial.snapshot().servers[0].first_listing().await;
        let verdict = judge(&trial.snapshot().servers[0]);
        self.inputs
            .services
            .tasks
            .spawn(async move { trial.shut_down().await });
        verdict
    }

    /// Ends discovery and every session, and waits until their processes are gone.
    pub async fn shut_down(&self) {
        self.snapshot()
            .servers
            .iter()
            .filter_map(|server| server.upstream())
            .for_each(|it| it.retired.cancel());
        self.pool.shut_down().await;
        self.inputs.services.tasks.close();
        self.inputs.services.tasks.wait().await;
    }
}
