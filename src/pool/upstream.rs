//! One server, as the pool opens sessions to it.
//!
//! A reload that changes how the server is reached makes a new `Upstream`. So work that began under
//! the old entry can only ever affect the old one.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{CoolOff, Dial, Limits, Poolable, Scope, SessionKey, workspace};
use crate::backend::{
    self, ConnectOptions, Connector, ForwardedHeaders, ServerConnection, ServerMessage, Workspace,
};
use crate::caller::CallerId;
use crate::config::{ConnectionConfig, Endpoint, ServerConfig};
use crate::services::Services;
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Era, Failure, FailureCode, ListKind};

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
    /// Whether the proxy has just one client, which then owns every session.
    pub has_sole_client: bool,
}

pub struct Upstream {
    pub connector: Arc<Connector>,
    pub config: ArcSwap<ServerConfig>,
    pub metrics: Arc<ServerMetrics>,
    /// Cancelled when a reload has replaced or removed the server.
    pub retired: CancellationToken,
    id: u64,
    cool_off: Mutex<CoolOff>,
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
        inputs: &UpstreamInputs,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<UpstreamEvent>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let services = &inputs.services;
        let (events, receiver) = mpsc::unbounded_channel();
        let upstream = Self {
            connector: Connector::new(
                &config.name,
                connection.clone(),
                config.secrets.clone(),
                services.clone(),
            ),
            metrics: services.metrics.server(&config.name),
            config: ArcSwap::new(config),
            retired: CancellationToken::new(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            cool_off: Mutex::default(),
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

    /// Why the last connect failed, if it did.
    pub fn connect_failure(&self) -> Option<Failure> {
        self.cool_off.lock().cause()
    }

    pub fn cool_off_remaining(&self) -> Option<Duration> {
        self.cool_off.lock().remaining()
    }

    pub fn lift_cool_off(&self) {
        self.cool_off.lock().lift();
    }

    pub fn name(&self) -> &str {
        &self.connector.name
    }

    pub fn default_session_key(&self) -> SessionKey {
        SessionKey {
            upstream: self.id,
            ..SessionKey::default()
        }
    }

    pub fn session_key(
        &self,
        caller: &CallerId,
        era: Era,
        credentials: ForwardedHeaders,
    ) -> SessionKey {
        let scope = Scope::of(caller, self.connector.connection.isolation);
        SessionKey {
            upstream: self.id,
            scope,
            is_for_legacy: era == Era::Legacy && self.connector.may_speak_both(),
            credentials,
        }
    }

    fn workspace(&self, scope: &Scope) -> Option<Workspace> {
        let Endpoint::Program(program) = &self.connector.connection.endpoint else {
            return None;
        };
        Some(workspace::locate(program.workspace_root.as_ref()?, scope))
    }

    /// The folder in which a caller's session runs, if this server has workspaces.
    pub fn workspace_of(&self, caller: &CallerId) -> Option<PathBuf> {
        self.workspace(&Scope::of(caller, self.connector.connection.isolation))
            .map(|workspace| workspace.folder)
    }

    async fn open(
        self: &Arc<Self>,
        key: &SessionKey,
        timeout: Duration,
    ) -> Result<ServerConnection, Failure> {
        let workspace = self.workspace(&key.scope);
        if let Some(workspace) = &workspace
            && let Err(error) = workspace::create(workspace).await
        {
            return Err(Failure::unavailable(format!(
                "can't make its workspace: {error}"
            )));
        }
        let upstream = self.clone();
        let source = key.clone();
        let options = ConnectOptions {
            prefers_legacy: key.is_for_legacy,
            has_owner: self.inputs.has_sole_client || key.scope.client.is_some(),
            serves_lists: key.is_public(),
            credentials: key.credentials.clone(),
            workspace,
            timeout,
            on_unsolicited: Arc::new(move |message, concerns| {
                upstream.on_unsolicited(&source, message, concerns);
            }),
        };
        backend::connect(&self.connector, &options).await
    }

    fn on_unsolicited(&self, key: &SessionKey, message: ServerMessage, concerns: Option<CallerId>) {
        if let ServerMessage::Notification(method, _) = &message
            && ListKind::changed_by(method).is_some()
            && key.is_public()
        {
            return self.report(UpstreamEvent::ListsChanged);
        }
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

    fn record_success(&self, start_time: Duration) {
        *self.cool_off.lock() = CoolOff::default();
        *self.start_time.lock() = Some(start_time);
        self.report(UpstreamEvent::Connected);
    }

    /// Returns the failure with the time until the next attempt.
    fn record_failure(&self, failure: Failure) -> Failure {
        tracing::warn!(server = self.name(), "no session: {failure}");
        let failure = self.cool_off.lock().fail(failure);
        self.report(UpstreamEvent::ConnectFailed);
        failure
    }
}

impl Dial for Upstream {
    type Connection = ServerConnection;

    fn limits(&self) -> Limits {
        let config = self.config.load();
        Limits {
            connect_timeout: config.connect_timeout,
            idle_timeout: config.idle_timeout,
            max_calls: config.max_concurrent_calls,
        }
    }

    fn metrics(&self) -> &ServerMetrics {
        &self.metrics
    }

    fn check(&self, session_key: &SessionKey) -> Result<(), Failure> {
        if self.retired.is_cancelled() {
            return Err(Failure::unavailable("its entry has just been changed"));
        }
        let cool_off = self.cool_off.lock();
        let Some(cause) = cool_off.remaining().and(cool_off.cause()) else {
            return Ok(());
        };
        // That the proxy itself isn't let in says nothing about a caller's own credentials.
        if cause.code == FailureCode::AuthRequired && !session_key.credentials.is_empty() {
            return Ok(());
        }
        Err(cause)
    }

    async fn dial(self: Arc<Self>, key: SessionKey) -> Result<ServerConnection, Failure> {
        let began = Instant::now();
        let timeout = self.limits().connect_timeout;
        let opened = tokio::time::timeout(timeout, self.open(&key, timeout)).await;
        let opened = opened.unwrap_or_else(|_| {
            self.metrics.timed_out(Phase::Connect);
            let timeout = humantime::format_duration(timeout);
            Err(Failure::unavailable(format!(
                "it did not connect within {timeout}"
            )))
        });
        self.metrics.connected(opened.is_ok());
        if let Ok(connection) = &opened {
            tracing::info!(
                server = self.name(),
                user = key.scope.user(),
                thread = key.scope.thread(),
                pid = connection.pid(),
                protocol = connection.negotiated.revision.as_str(),
                "session opened"
            );
        }
        // One caller's credentials, good or bad, say nothing about how the others will fare.
        if !key.credentials.is_empty() {
            return opened;
        }
        let connection = opened.map_err(|failure| self.record_failure(failure))?;
        self.record_success(began.elapsed());
        Ok(connection)
    }

    fn session_added(&self) {
        self.sessions.fetch_add(1, Ordering::Relaxed);
    }

    fn session_removed(&self, reason: Option<Eviction>) {
        self.sessions.fetch_sub(1, Ordering::Relaxed);
        if let Some(reason) = reason {
            tracing::info!(
                server = self.name(),
                reason = <&str>::from(reason),
                "session closed"
            );
            self.report(UpstreamEvent::SessionClosed(reason));
        }
    }
}

impl Poolable for ServerConnection {
    fn is_lost(&self) -> bool {
        self.is_lost()
    }

    async fn lost(&self) {
        self.lost().await;
    }

    async fn probe(&self, timeout: Duration) -> bool {
        self.probe(timeout).await
    }

    async fn close(&self) {
        self.close().await;
    }
}
