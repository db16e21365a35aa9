//! One request's way through the proxy.
//!
//! A front hands in a request and gets a [`Response`] to read. Behind it a `RequestContext` does the work, knowing nothing
//! of the client's era or transport: it emits notes and questions, and ends in a reply. `Response` is the edge
//! that turns those into the client's own era.

mod call;
mod caller;
mod client;
mod clients;
mod clock;
mod fingerprint;
mod forward;
mod held;
mod idempotency;
mod job;
mod lists;
mod paths;
mod recorder;
mod resources;
mod response;
mod subscriptions;
mod tasks;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rmcp::model::RequestStateCodec;
use tokio::sync::{broadcast, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::caller::{Caller, TransportInfo, unsupported_version};
pub use self::client::Client;
pub use self::clients::Clients;
pub use self::response::Response;
use crate::backend::ServerMessage;
use crate::catalog::Catalog;
use crate::policy::RateLimiter;
use crate::pool::{Scope, SessionEvent, SessionKey};
use crate::telemetry::audit::AuditLog;
use crate::telemetry::metrics::{Eviction, Metrics};
use crate::telemetry::traces::Tracer;
use crate::wire::{ListKind, Method, Object};

pub struct Relay {
    pub catalog: Arc<Catalog>,
    pub metrics: Arc<Metrics>,
    pub clients: Clients,
    pub audit: ArcSwapOption<AuditLog>,
    /// Tells standing streams to end.
    pub draining: CancellationToken,
    /// The work that a drain waits for.
    pub work: TaskTracker,
    tracer: Option<Arc<Tracer>>,
    /// Seals session ids, task ids and the state of held calls.
    sealer: Arc<RequestStateCodec>,
    rates: RateLimiter,
    held: held::HeldCalls,
    idempotent_calls: idempotency::IdempotentCalls,
    links: resources::SeenLinks,
    tool_filters: caller::ToolFilterCache,
    /// List changes of sessions other than the default scope's.
    private_changes: broadcast::Sender<(SessionKey, ListKind)>,
}

impl Relay {
    pub fn start(
        catalog: Arc<Catalog>,
        events: mpsc::Receiver<SessionEvent>,
        tracer: Option<Arc<Tracer>>,
        signing_key: [u8; 32],
    ) -> Arc<Self> {
        let sealer = Arc::new(RequestStateCodec::new_unchecked(signing_key));
        let relay = Arc::new(Self {
            clients: Clients::new(sealer.clone()),
            audit: ArcSwapOption::empty(),
            draining: CancellationToken::new(),
            work: TaskTracker::new(),
            rates: RateLimiter::default(),
            held: Default::default(),
            idempotent_calls: Default::default(),
            links: Default::default(),
            tool_filters: Default::default(),
            private_changes: broadcast::Sender::new(256),
            metrics: catalog.metrics.clone(),
            catalog,
            tracer,
            sealer,
        });
        tokio::spawn(relay.clone().run_maintenance(events));
        relay
    }

    async fn run_maintenance(self: Arc<Self>, mut events: mpsc::Receiver<SessionEvent>) {
        let mut sweeps = tokio::time::interval(std::time::Duration::from_secs(30));
        loop {
            tokio::select! {
                Some(events) = events.recv() => self.pass_on(events),
                _ = sweeps.tick() => {
                    self.clients.sweep();
                    self.idempotent_calls.sweep();
                }
            }
        }
    }

    /// What a session says between calls reaches only the client that it concerns, or that has the session to itself.
    fn pass_on(
        &self,
        SessionEvent {
            server,
            session_key,
            mut interim,
            concerns,
        }: SessionEvent,
    ) {
        if let ServerMessage::Notification(method, _) = &interim
            && let Some(kind) = ListKind::changed_by(method)
        {
            self.catalog.forget_private(&session_key);
            let _ = self.private_changes.send((session_key, kind));
        } else if let Some(client) = self.clients.find(
            concerns
                .as_ref()
                .map_or(session_key.scope.client, |it| it.client),
        ) {
            if let Some(caller) = &concerns {
                self.rewrite_tasks_in(&server, caller, &mut interim);
            }
            client.hear(interim);
        }
    }

    /// Takes in a client's notification.
    pub fn notify(&self, caller: &Caller, method: &Method, params: &Object) {
        match (method, &caller.client) {
            (Method::Cancelled, client) => {
                let Some(id) = params.get("requestId") else {
                    return;
                };
                self.idempotent_calls.cancel(caller, &id);
                if let Some(client) = &client {
                    client.cancel(&id);
                }
            }
            // A session that opened before its owner had declared roots is told to ask again.
            (Method::RootsChanged | Method::Initialized, Some(client)) if client.has_roots() => {
                let is_own = |scope: &Scope| {
                    self.clients
                        .find(scope.client)
                        .is_some_and(|owner| Arc::ptr_eq(&owner, client))
                };
                for session in &self.catalog.pool.sessions() {
                    let connection = session
                        .connection
                        .as_ref()
                        .filter(|connection| connection.era() == crate::wire::Era::Legacy);
                    if let Some(connection) =
                        connection.filter(|_| is_own(&session.session_key.scope))
                    {
                        connection.notify(Method::RootsChanged);
                    }
                }
            }
            _ => {}
        }
    }

    /// Ends a client's calls, its subscriptions and the sessions that it had to itself.
    pub fn disconnect_client(&self, client: &Client) {
        self.clients.remove(client);
        self.catalog
            .pool
            .evict(Eviction::Requested, |_, session_key| {
                session_key.scope.client == Some(client.id)
            });
    }
}
