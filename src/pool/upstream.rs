//! One server under one connection, and how it has been doing.
//!
//! A reload that changes the connection makes a new `Upstream`, so work begun under the old entry can only
//! ever affect the old one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{CoolOff, Dial, Limits, Poolable, Scope, SessionKey, workspace};
use crate::backend::{
    BackendServices, CallerId, ConnectOptions, Connector, ForwardedHeaders, ServerConnection,
    ServerMessage, Workspace,
};
use crate::config::{self, Endpoint, ServerConfig};
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Era, Failure, FailureCode, ListKind};

/// What a session said with no request in flight, other than that the shared lists changed.
pub struct SessionEvent {
    pub server: String,
    pub session_key: SessionKey,
    pub interim: ServerMessage,
    /// The caller who began the task or elicitation that it is about.
    pub concerns: Option<CallerId>,
}

/// What all upstreams are connected to.
#[derive(Clone)]
pub struct UpstreamInputs {
    pub services: Arc<BackendServices>,
    pub events: mpsc::Sender<SessionEvent>,
    /// Whether the proxy has just one client, which then owns every session.
    pub has_sole_client: bool,
}

pub struct Upstream {
    pub connector: Arc<Connector>,
    pub config: ArcSwap<ServerConfig>,
    pub metrics: Arc<ServerMetrics>,
    pub cool_off: Mutex<CoolOff>,
    /// How long the last successful connect took.
    pub start_time: Mutex<Option<Duration>>,
    /// Counts the times that its lists were found to need reading.
    pub listings_wanted: watch::Sender<u64>,
    /// Whether its lists have been read since the start, and since a connection was last lost.
    pub is_verified: AtomicBool,
    pub retired: CancellationToken,
    id: u64,
    inputs: UpstreamInputs,
}

impl Upstream {
    pub fn new(
        config: Arc<ServerConfig>,
        connection: &config::ConnectionConfig,
        metrics: Arc<ServerMetrics>,
        inputs: &UpstreamInputs,
    ) -> Arc<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            connector: Connector::new(
                &config.name,
                connection.clone(),
                config.secrets.clone(),
                inputs.services.clone(),
            ),
            config: ArcSwap::new(config),
            metrics,
            cool_off: Mutex::default(),
            start_time: Mutex::default(),
            listings_wanted: watch::Sender::new(0),
            is_verified: AtomicBool::new(false),
            retired: CancellationToken::new(),
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            inputs: inputs.clone(),
        })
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
    pub fn workspace_of(&self, caller: &CallerId) -> Option<std::path::PathBuf> {
        self.workspace(&Scope::of(caller, self.connector.connection.isolation))
            .map(|workspace| workspace.folder)
    }

    /// Returns the number of the listing that will satisfy this.
    pub fn want_listing(&self) -> u64 {
        self.listings_wanted.send_modify(|wanted| *wanted += 1);
        *self.listings_wanted.borrow()
    }

    async fn open(
        self: &Arc<Self>,
        session_key: &SessionKey,
        timeout: Duration,
    ) -> Result<ServerConnection, Failure> {
        let workspace = self.workspace(&session_key.scope);
        if let Some(workspace) = &workspace {
            let made = workspace::create(workspace).await;
            made.map_err(|error| {
                Failure::unavailable(format!("can't make its workspace: {error}"))
            })?;
        }
        let (this, source) = (self.clone(), session_key.clone());
        let purpose = ConnectOptions {
            prefers_legacy: session_key.is_for_legacy,
            has_owner: self.inputs.has_sole_client || session_key.scope.client.is_some(),
            serves_lists: session_key.is_public(),
            credentials: session_key.credentials.clone(),
            workspace,
            timeout,
            on_unsolicited: Arc::new(move |interim, concerns| {
                this.hear(&source, interim, concerns)
            }),
        };
        self.connector.open(&purpose).await
    }

    fn hear(&self, session_key: &SessionKey, interim: ServerMessage, concerns: Option<CallerId>) {
        match &interim {
            ServerMessage::Notification(method, _)
                if session_key.is_public() && ListKind::changed_by(method).is_some() =>
            {
                _ = self.want_listing()
            }
            _ => drop(self.inputs.events.try_send(SessionEvent {
                server: self.name().into(),
                session_key: session_key.clone(),
                interim,
                concerns,
            })),
        }
    }

    fn succeeded(&self, took: Duration) {
        *self.cool_off.lock() = CoolOff::default();
        *self.start_time.lock() = Some(took);
        if !self.is_verified.swap(true, Ordering::Relaxed) {
            self.want_listing();
        }
    }

    /// No client comes to a proxy that isn't ready, so it must find out by itself how a required server is.
    fn recheck_if_required(&self) {
        if self.config.load().required && self.is_verified.swap(false, Ordering::Relaxed) {
            self.want_listing();
        }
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
        let cause = cool_off.cause().filter(|_| cool_off.remaining().is_some());
        // That the proxy itself isn't let in says nothing about a caller with credentials of their own.
        cause
            .filter(|cause| {
                session_key.credentials.is_empty() || cause.code != FailureCode::AuthRequired
            })
            .map_or(Ok(()), Err)
    }

    async fn dial(self: Arc<Self>, session_key: SessionKey) -> Result<ServerConnection, Failure> {
        let (began, timeout) = (Instant::now(), self.limits().connect_timeout);
        let opened = tokio::time::timeout(timeout, self.open(&session_key, timeout))
            .await
            .unwrap_or_else(|_| {
                self.metrics.timed_out(Phase::Connect);
                Err(Failure::unavailable(format!(
                    "it did not connect within {}",
                    humantime::format_duration(timeout)
                )))
            });
        self.metrics.connected(opened.is_ok());
        let (server, user, thread) = (
            self.name(),
            session_key.scope.user(),
            session_key.scope.thread(),
        );
        match opened {
            Ok(connection) => {
                tracing::info!(
                    server,
                    user,
                    thread,
                    pid = connection.pid(),
                    protocol = connection.negotiated.revision.as_str(),
                    "session opened"
                );
                if session_key.credentials.is_empty() {
                    self.succeeded(began.elapsed());
                }
                Ok(connection)
            }
            // One caller's bad credentials must not shut the others out.
            Err(failure) if !session_key.credentials.is_empty() => Err(failure),
            Err(failure) => {
                tracing::warn!(server, "no session: {failure}");
                let failure = self.cool_off.lock().fail(failure);
                self.recheck_if_required();
                Err(failure)
            }
        }
    }

    fn evicted(&self, reason: Eviction) {
        tracing::info!(
            server = self.name(),
            reason = <&str>::from(reason),
            "session closed"
        );
        let is_lost = matches!(reason, Eviction::Disconnected | Eviction::Unresponsive);
        if is_lost {
            self.recheck_if_required();
        }
        // The next process may be another version, which is what pins are there to notice.
        if is_lost || self.config.load().pin {
            self.is_verified.store(false, Ordering::Relaxed);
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
