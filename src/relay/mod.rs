//! One request's way through the proxy.
//!
//! A frontend hands a request to [`Relay::serve`], and reads a [`ResponseStream`]. Behind the
//! stream, a handler does the work without knowing the client's era or transport. It emits
//! notifications and server requests, and ends in a reply. Only the stream turns those into
//! messages of the client's own era.

// From the top down: a module imports only from those below it.
mod maintenance;
mod response;
mod user_data;

mod methods;
mod progress;

mod call;

mod forward;

mod rewrite;
mod route;

mod context;

mod shared;

mod idempotency;
mod resets;

mod client;

mod change_feed;
mod confirmations;
mod long_results;
mod shown;
mod task_origins;

mod changed_files;
mod error;
mod fingerprint;
mod sealer;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use self::change_feed::ChangeFeed;
use self::changed_files::RecentChanges;
pub use self::client::{Caller, Client, ClientRegistry, TransportInfo, unsupported_version};
use self::client::{HeldCalls, Identifier};
use self::confirmations::Confirmations;
pub use self::confirmations::{ConfirmationRequest, Decision};
use self::long_results::LongResults;
use self::resets::Resets;
pub use self::response::ResponseStream;
use self::rewrite::{SeenLinks, TaskIds};
use self::sealer::Sealer;
use self::shared::{DetachedCalls, LeftCalls, RunningCalls};
use self::shown::ShownTools;
use self::task_origins::TaskOrigins;
use crate::catalog::{Catalog, Pool, SessionEvent};
use crate::config::Settings;
use crate::fairness::Quota;
use crate::policy::RateLimiter;
use crate::services::Services;
use crate::telemetry::audit::AuditLog;
use crate::telemetry::recent_calls::RecentCalls;
use crate::telemetry::traces::Tracer;
use crate::wire::{Method, Object, Request};

pub struct Relay {
    pub clients: Arc<ClientRegistry>,
    pub identifier: Identifier,
    pub sealer: Arc<Sealer>,
    pub audit: ArcSwapOption<AuditLog>,
    pub calls: RecentCalls,
    pub confirmations: Confirmations,
    pub resets: Resets,
    /// The requests and shared calls that a drain waits for.
    pub work: TaskTracker,
    pub services: Arc<Services>,
    pub catalog: Arc<Catalog>,
    pub pool: Arc<Pool>,
    tracer: Option<Arc<Tracer>>,
    rates: RateLimiter,
    change_feed: ChangeFeed,
    held_calls: HeldCalls,
    running_calls: RunningCalls,
    left_calls: LeftCalls,
    detached_calls: DetachedCalls,
    late_replies: Quota,
    recent_changes: RecentChanges,
    seen_links: SeenLinks,
    shown_tools: ShownTools,
    task_ids: TaskIds,
    task_origins: TaskOrigins,
    long_results: LongResults,
}

impl Relay {
    /// The key signs session ids, task ids and the state of held calls.
    pub fn start(
        catalog: Arc<Catalog>,
        session_events: mpsc::Receiver<SessionEvent>,
        tracer: Option<Arc<Tracer>>,
        signing_key: Option<[u8; 32]>,
    ) -> Arc<Self> {
        let services = catalog.context.services.clone();
        let sealer = Arc::new(Sealer::new(signing_key));
        let clients = Arc::new(ClientRegistry::new(sealer.clone()));
        let relay = Arc::new(Self {
            identifier: Identifier::new(clients.clone(), catalog.clone()),
            resets: Resets::new(services.clone()),
            clients,
            audit: ArcSwapOption::empty(),
            calls: RecentCalls::default(),
            confirmations: Confirmations::default(),
            task_origins: TaskOrigins::default(),
            long_results: LongResults::default(),
            work: TaskTracker::new(),
            services: services.clone(),
            pool: catalog.context.pool.clone(),
            catalog,
            tracer,
            rates: RateLimiter::default(),
            change_feed: ChangeFeed::default(),
            held_calls: HeldCalls::new(sealer.clone()),
            running_calls: RunningCalls::default(),
            left_calls: LeftCalls::default(),
            detached_calls: DetachedCalls::new(&services.store),
            late_replies: Quota::default(),
            recent_changes: RecentChanges::default(),
            seen_links: SeenLinks::default(),
            shown_tools: ShownTools::default(),
            task_ids: TaskIds::new(sealer.clone()),
            sealer,
        });
        let maintenance = maintenance::run(relay.clone(), session_events);
        services.spawn_vital("maintenance", maintenance);
        services.spawn_vital("idempotency", maintenance::sweep_keys(relay.clone()));
        services.spawn_vital(
            "workspaces",
            maintenance::watch_workspace_volume(relay.clone()),
        );
        services.spawn_vital("change feed", maintenance::feed_changes(relay.clone()));
        let saver = relay.clone();
        services.spawn_vital(
            "used sessions",
            async move { saver.resets.keep_saving().await },
        );
        relay
    }

    /// The settings in force. A reload replaces them.
    pub fn settings(&self) -> Arc<Settings> {
        self.catalog.settings()
    }

    /// Starts to serve a client's request.
    pub fn serve(self: &Arc<Self>, caller: Caller, request: Request) -> ResponseStream {
        // A modern client that goes on without `initialize` leaves the revision to the proxy.
        if let Some(hello) = caller.hello.as_ref().filter(|it| it.probes())
            && request.method != Method::Discover
        {
            hello.name_legacy_revision(None);
        }
        ResponseStream::start(self, caller, request)
    }

    /// Whether a request brings the answer that a held call is waiting for.
    pub fn continues_held_call(&self, caller: &Caller, request: &Request) -> bool {
        self.held_calls
            .has(caller, &request.method, &request.params)
    }

    /// Acts on a client's notification.
    pub fn notify(&self, caller: Caller, method: Method, params: Object) {
        match (&method, &caller.client) {
            (Method::Cancelled, client) => {
                let Some(id) = params.get("requestId") else {
                    return;
                };
                self.running_calls.cancel(&caller, &id);
                if let Some(client) = client {
                    client.cancel(&id);
                }
            }
            (Method::RootsChanged, Some(client)) => {
                client.forget_projects();
                self.announce_roots(client);
            }
            (Method::Other(_) | Method::Progress, Some(_)) if caller.id.only_server.is_some() => {
                let snapshot = self.catalog.snapshot_for(&caller.id);
                tokio::spawn(methods::unknown::notify(snapshot, caller, method, params));
            }
            _ => {}
        }
    }

    /// Tells the legacy servers whose sessions a client owns to ask for its roots again.
    fn announce_roots(&self, client: &Arc<Client>) {
        for session in self.pool.sessions() {
            let owner = self.clients.find(session.scope().and_then(|it| it.client));
            if let Some(connection) = &session.connection
                && owner.is_some_and(|owner| Arc::ptr_eq(&owner, client))
            {
                connection.announce_roots(None);
            }
        }
    }

    /// Tells a legacy client of changes to its lists, on its standing stream, until the drain.
    pub async fn send_list_changes(self: Arc<Self>, caller: Caller) {
        methods::list_changes::send_to_legacy_client(&self, &caller).await;
    }

    /// Ends a client's calls, its subscriptions and the sessions that it had to itself.
    pub fn disconnect_client(&self, client: &Client) {
        client.holder.leave();
        self.clients.remove(client);
        self.running_calls.for_each(|call| {
            if call.caller.client == Some(client.id) {
                call.lose_client();
            }
        });
        self.left_calls.lose_client(client.id);
        self.pool.close_scopes(|it| it.client == Some(client.id));
    }
}
