//! One server, as the pool opens sessions to it.
//!
//! A reload that changes how the server is reached makes a new `Upstream`. So work that began under
//! the old entry can only ever affect the old one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::change_throttle::ChangeThrottle;
use super::health::{Blame, Health};
use super::unauthorized::UnauthorizedCount;
use super::window_sessions::WindowSessions;
use super::{
    CoolOff, Dial, KeySlot, Scope, ServerLimits, SessionEnd, SessionKey, SoleClient, workspace,
};
use crate::backend::{
    self, ConnectOptions, Connector, FilledEntry, ForwardedHeaders, ServerConnection,
    ServerMessage, Workspace,
};
use crate::caller::CallerId;
use crate::clock;
use crate::config::{ConnectionConfig, Isolation, ServerConfig};
use crate::services::Services;
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Era, Failure, FailureCode, Json, ListKind, Object};

/// A session that is open only for its lists stays this long, in case it announces more.
const LISTING_LINGER: Duration = Duration::from_secs(1);

/// A message that a session has received outside of any request. The relay passes it on.
pub struct SessionEvent {
    pub server: String,
    pub session_key: SessionKey,
    pub message: ServerMessage,
    /// The caller who began the task or elicitation that the message is about.
    pub concerns: Option<CallerId>,
}

/// Something that bears on whether a server's shared lists are still right.
#[derive(Clone, Copy, Debug)]
pub enum UpstreamEvent {
    Connected,
    ConnectFailed,
    SessionClosed(Eviction),
    ListsChanged,
}

/// What every upstream is handed.
#[derive(Clone)]
pub struct UpstreamInputs {
    pub services: Arc<Services>,
    pub session_events: mpsc::Sender<SessionEvent>,
    pub sole_client: Option<Arc<SoleClient>>,
}

pub struct Upstream {
    pub connector: Arc<Connector>,
    pub config: ArcSwap<ServerConfig>,
    pub metrics: Arc<ServerMetrics>,
    /// Cancelled when a reload has replaced or removed the server.
    pub retired: CancellationToken,
    pub id: u64,
    pub window_sessions: WindowSessions,
    pub unauthorized: UnauthorizedCount,
    /// The scope of a caller who names nothing. For a profile's own server, it is in that profile.
    default_scope: Scope,
    health: Mutex<Health>,
    /// The last scope in whose workspace the server has started.
    working_scope: Mutex<Option<SessionKey>>,
    start_time: Mutex<Option<Duration>>,
    sessions: AtomicUsize,
    events: mpsc::UnboundedSender<UpstreamEvent>,
    inputs: UpstreamInputs,
}

impl Upstream {
    /// No event may be lost, so their queue has no limit. Its reader must never stop to wait.
    pub fn new(
        config: Arc<ServerConfig>,
        connection: &ConnectionConfig,
        metrics: Arc<ServerMetrics>,
        inputs: &UpstreamInputs,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<UpstreamEvent>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let services = &inputs.services;
        let (events, receiver) = mpsc::unbounded_channel();
        let upstream = Self {
            connector: Connector::new(&config, connection.clone(), services.clone()),
            metrics,
            default_scope: config
                .profile
                .as_ref()
                .map(|profile| Scope::of_profile(&profile.name, profile.tenant.clone()))
                .unwrap_or_default(),
            config: ArcSwap::new(config),
            retired: CancellationToken::new(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            window_sessions: WindowSessions::default(),
            unauthorized: UnauthorizedCount::default(),
            health: Mutex::default(),
            working_scope: Mutex::default(),
            start_time: Mutex::default(),
            sessions: AtomicUsize::new(0),
            events,
            inputs: inputs.clone(),
        };
        (Arc::new(upstream), receiver)
    }

    /// How many sessions the server has in the pool, open or opening.
    pub fn session_count(&self) -> usize {
        self.sessions.load(Ordering::Relaxed)
    }

    /// How long the last successful connect took. `None` if there has been none.
    pub fn start_time(&self) -> Option<Duration> {
        *self.start_time.lock()
    }

    /// Why the last connect for the shared lists failed, if it did. Other scopes' failures are
    /// their own.
    pub fn connect_failure(&self) -> Option<Failure> {
        self.connect_failure_of(&self.listing_session_key())
    }

    fn connect_failure_of(&self, key: &SessionKey) -> Option<Failure> {
        self.health
            .lock()
            .cool_offs(Some(key))
            .find_map(CoolOff::cause)
    }

    /// How long until a session for the shared lists may be opened again.
    pub fn cool_off_remaining(&self) -> Option<Duration> {
        let key = self.listing_session_key();
        self.health
            .lock()
            .cool_offs(Some(&key))
            .filter_map(CoolOff::remaining)
            .max()
    }

    pub fn lift_cool_off(&self) {
        self.health.lock().lift_cool_offs();
    }

    pub fn name(&self) -> &str {
        &self.connector.name
    }

    /// The session that the shared lists are read from. It is the default scope's, unless the server
    /// fails to start in that empty workspace and has started in another. If a window has the server
    /// running, no second process is started.
    pub fn listing_session_key(&self) -> SessionKey {
        if let Some(key) = self.window_sessions.key_for_listing() {
            return key;
        }
        let default = SessionKey {
            upstream: self.id,
            scope: self.default_scope.clone(),
            is_public: true,
            window: self.config.load().window.clone(),
            ..SessionKey::default()
        };
        let working = self.working_scope.lock().clone();
        match working {
            Some(key) if self.connect_failure_of(&default).is_some() => key,
            _ => default,
        }
    }

    /// Notes that the shared lists have been read from `source`, and asks for another listing if a
    /// window's session still awaits one.
    pub fn record_listing(&self, source: &SessionKey, are_lists_new: bool) {
        self.window_sessions.listed(source, are_lists_new);
        if self.window_sessions.has_unlisted() {
            self.report(UpstreamEvent::ListsChanged);
        }
    }

    pub fn session_key(
        &self,
        caller: &CallerId,
        era: Era,
        capabilities: &Json,
        credentials: ForwardedHeaders,
        entry: Option<Arc<FilledEntry>>,
    ) -> SessionKey {
        if let Some(key) = self.window_sessions.key_for_guest(caller) {
            return key;
        }
        let scope = self.scope_of(caller);
        SessionKey {
            window: caller.window.clone(),
            upstream: self.id,
            is_public: scope == self.default_scope && credentials.is_empty() && entry.is_none(),
            capabilities: scope.client.map(|_| capabilities.clone()),
            scope,
            is_for_legacy: era == Era::Legacy && self.connector.may_speak_both(),
            credentials,
            entry,
        }
    }

    pub fn scope_of(&self, caller: &CallerId) -> Scope {
        Scope::of(caller, self.connector.connection.isolation).within(&self.default_scope)
    }

    /// The folders in which a caller's session runs, if this server has workspaces.
    pub fn workspace_of(&self, caller: &CallerId) -> Option<Workspace> {
        let layout = self.connector.connection.workspaces()?;
        Some(workspace::locate(layout, &self.scope_of(caller)))
    }

    async fn open(
        self: &Arc<Self>,
        slot: &KeySlot,
        owner_capabilities: Option<Json>,
        timeout: Duration,
    ) -> Result<ServerConnection, Failure> {
        let key = slot.get();
        let workspace = match key.zip(self.connector.connection.workspaces()) {
            Some((key, layout)) => Some(workspace::create(layout, &key.scope).await.map_err(
                |error| Failure::unavailable(format!("can't make its workspace: {error}")),
            )?),
            None => None,
        };
        self.connector.processes.fit(self.limits().max_sessions);
        let upstream = self.clone();
        let (source, named) = (slot.clone(), slot.clone());
        let throttle = ChangeThrottle::new();
        let window = key.and_then(|key| key.window.clone());
        let options = ConnectOptions {
            project: window
                .as_ref()
                .filter(|_| !self.is_shared())
                .map(|window| window.folder.clone()),
            prefers_legacy: key.is_some_and(|key| key.is_for_legacy),
            owner_capabilities,
            serves_lists: key.is_some_and(|key| key.is_public || key.entry.is_some())
                || window.is_some(),
            window,
            entry: key.and_then(|key| key.entry.clone()),
            credentials: key.map(|key| key.credentials.clone()).unwrap_or_default(),
            owner: key.map(|key| key.scope.owner()),
            workspace,
            timeout,
            describe_scope: Arc::new(move || Some(named.get()?.scope.names())),
            on_unsolicited: Arc::new(move |message, concerns| {
                // What a warm session says concerns nobody.
                if let Some(key) = source.get() {
                    upstream.on_unsolicited(key, &throttle, message, concerns);
                }
            }),
        };
        backend::connect(&self.connector, &options).await
    }

    fn on_unsolicited(
        self: &Arc<Self>,
        key: &SessionKey,
        throttle: &Arc<ChangeThrottle>,
        message: ServerMessage,
        concerns: Option<CallerId>,
    ) {
        match message {
            ServerMessage::Notification(method, _) if ListKind::changed_by(&method).is_some() => {
                if key.is_public {
                    return self.report(UpstreamEvent::ListsChanged);
                }
                self.window_sessions.changed(key);
                let upstream = self.clone();
                let key = key.clone();
                throttle.announce(method, move |method| {
                    let change = ServerMessage::Notification(method, Object::default());
                    upstream.pass_on(&key, change, None);
                });
            }
            message => self.pass_on(key, message, concerns),
        }
    }

    fn pass_on(&self, key: &SessionKey, message: ServerMessage, concerns: Option<CallerId>) {
        let _ = self.inputs.session_events.try_send(SessionEvent {
            server: self.name().into(),
            session_key: key.clone(),
            message,
            concerns,
        });
    }

    fn report(&self, event: UpstreamEvent) {
        let _ = self.events.send(event);
    }

    fn record_success(
        &self,
        key: Option<&SessionKey>,
        connection: &ServerConnection,
        start_time: Duration,
    ) {
        tracing::info!(
            server = self.name(),
            tenant = key.and_then(|key| key.scope.tenant()),
            profile = key.map(|key| key.scope.profile()),
            user = key.map(|key| key.scope.user()),
            thread = key.map(|key| key.scope.thread()),
            pid = connection.pid(),
            protocol = connection.negotiated.revision.as_str(),
            "session opened"
        );
        self.health.lock().connected(key);
        if let Some(key) = key.filter(|key| key.scope.project.is_some()) {
            self.record_window_session(key);
        }
        // One caller's credentials say nothing about how the others will fare.
        if key.is_some_and(SessionKey::is_personal) {
            return;
        }
        let has_workspaces = self.connector.connection.workspaces().is_some();
        if let Some(key) = key.filter(|key| !key.is_public && has_workspaces) {
            *self.working_scope.lock() = Some(key.clone());
        }
        *self.start_time.lock() = Some(start_time);
        self.report(UpstreamEvent::Connected);
    }

    /// Has the new session listed, and tells its window that the resources have changed, since the
    /// saved lists lack any of its own folder.
    fn record_window_session(&self, key: &SessionKey) {
        self.window_sessions.opened(key);
        self.report(UpstreamEvent::ListsChanged);
        let change = ServerMessage::Notification(ListKind::Resources.changed(), Object::default());
        self.pass_on(key, change, None);
    }

    /// Returns the failure with the time until the next attempt.
    fn record_failure(&self, key: Option<&SessionKey>, failure: Failure) -> Failure {
        let has_credentials = key.is_some_and(SessionKey::is_personal);
        // The caller may come back with access at any moment, and nothing would lift a cool-off.
        if has_credentials && failure.code == FailureCode::AuthRequired {
            return failure;
        }
        self.unauthorized.record(&failure);
        tracing::warn!(
            server = self.name(),
            tenant = key.and_then(|key| key.scope.tenant()),
            profile = key.map(|key| key.scope.profile()),
            user = key.map(|key| key.scope.user()),
            thread = key.map(|key| key.scope.thread()),
            "no session: {failure}"
        );
        // What a user has left in her workspace or her sandbox's cache can keep a process from starting.
        let connection = &self.connector.connection;
        let has_own_folders = connection.workspaces().is_some() || connection.is_sandboxed();
        // No caller waits for a warm session, so its failure must not turn callers away.
        let is_warm = key.is_none();
        let is_in_window = self.starts_processes() && key.is_some_and(|key| key.window.is_some());
        let blame = if has_credentials || has_own_folders || is_warm || is_in_window {
            Blame::Scope
        } else {
            Blame::Server
        };
        let failure = self.health.lock().connect_failed(key, blame, failure);
        if blame == Blame::Server || key.is_some_and(|key| key.is_public) {
            self.report(UpstreamEvent::ConnectFailed);
        }
        failure
    }
}

impl Dial for Upstream {
    type Connection = ServerConnection;

    fn id(&self) -> u64 {
        self.id
    }

    fn limits(&self) -> ServerLimits {
        let config = self.config.load();
        ServerLimits {
            connect_timeout: config.connect_timeout,
            idle_timeout: config.idle_timeout,
            max_lifetime: config.max_lifetime,
            max_calls: config.max_concurrent_calls,
            max_sessions: config.max_sessions,
            warm: if self.is_shared() { 0 } else { config.warm },
        }
    }

    fn idle_timeout(&self, key: Option<&SessionKey>) -> Duration {
        // Windows have sessions of their own, so none would ever call on this one.
        let is_only_for_lists =
            !self.is_shared() && key.is_some_and(|key| key.is_public && key.window.is_some());
        match is_only_for_lists {
            true => LISTING_LINGER,
            false => self.config.load().idle_timeout,
        }
    }

    fn metrics(&self) -> &ServerMetrics {
        &self.metrics
    }

    fn starts_processes(&self) -> bool {
        self.connector.connection.remote().is_none()
    }

    fn is_shared(&self) -> bool {
        self.connector.connection.isolation == Isolation::Shared
    }

    fn is_retired(&self) -> bool {
        self.retired.is_cancelled()
    }

    fn check(&self, session_key: Option<&SessionKey>) -> Result<(), Failure> {
        if self.is_retired() {
            return Err(Failure::unavailable("its entry has just been changed"));
        }
        let health = self.health.lock();
        let mut cool_offs = health.cool_offs(session_key);
        let cause = cool_offs.find_map(|cool_off| cool_off.remaining().and(cool_off.cause()));
        cause.map_or(Ok(()), Err)
    }

    async fn dial(self: Arc<Self>, slot: KeySlot) -> Result<ServerConnection, Failure> {
        let owner_capabilities = match &self.inputs.sole_client {
            Some(client) => client.capabilities().await,
            None => slot.get().and_then(|key| key.capabilities.clone()),
        };
        let began = Instant::now();
        let timeout = self.limits().connect_timeout;
        let opened = clock::timeout(timeout, self.open(&slot, owner_capabilities, timeout)).await;
        let opened = opened.unwrap_or_else(|_| {
            self.metrics.timed_out(Phase::Connect);
            let timeout = humantime::format_duration(timeout);
            let hint = match self.connector.connection.is_sandboxed() {
                true => " (it is sandboxed, and sees no settings in the proxy's home folder)",
                false => "",
            };
            Err(Failure::unavailable(format!(
                "it did not connect within {timeout}{hint}"
            )))
        });
        self.metrics.connected(opened.is_ok());
        let connection = opened.map_err(|failure| self.record_failure(slot.get(), failure))?;
        self.record_success(slot.get(), &connection, began.elapsed());
        Ok(connection)
    }

    fn session_added(&self) {
        self.sessions.fetch_add(1, Ordering::Relaxed);
    }

    fn session_removed(&self, session_key: Option<&SessionKey>, end: Option<SessionEnd>) {
        self.sessions.fetch_sub(1, Ordering::Relaxed);
        session_key.inspect(|key| self.window_sessions.closed(key));
        let Some(end) = end else { return };
        tracing::info!(
            server = self.name(),
            tenant = session_key.and_then(|key| key.scope.tenant()),
            profile = session_key.map(|key| key.scope.profile()),
            user = session_key.map(|key| key.scope.user()),
            thread = session_key.map(|key| key.scope.thread()),
            pid = end.pid,
            reason = <&str>::from(end.reason),
            "session closed"
        );
        self.health.lock().session_ended(session_key, &end);
        self.report(UpstreamEvent::SessionClosed(end.reason));
    }
}
