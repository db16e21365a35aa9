//! An instance as the pool opens sessions to it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::Instance;
use super::session::Session;
use crate::backend::{ConnectOptions, Launch, ServerConnection, ServerMessage};
use crate::caller::{CallerId, Owner};
use crate::clock;
use crate::config::OnReset;
use crate::pool::{Blame, Concurrency, Dial, Poolable, ServerLimits, SessionEnd};
use crate::scope::{KeySlot, Scope, SessionKey};
use crate::telemetry::metrics::{Eviction, Phase, ServerMetrics};
use crate::wire::{Failure, FailureCode, Hello, ListKind};

/// A session that is open only for its lists stays this long, in case it announces more.
const LISTING_LINGER: Duration = Duration::from_secs(1);

/// A window that has had to start its server to list it may well call it next.
const UNCALLED_LINGER: Duration = Duration::from_secs(60);

/// Logs an event with the server and the scope of its session.
macro_rules! log_session {
    ($level:ident, $instance:expr, $key:expr, $($rest:tt)*) => {{
        let scope = $key.map(|key| &key.scope);
        tracing::$level!(
            server = $instance.name(),
            tenant = scope.and_then(Scope::tenant),
            profile = scope.map(Scope::profile),
            user = scope.map(Scope::user),
            thread = scope.map(Scope::thread),
            $($rest)*
        )
    }};
}

/// A message that a session has received outside of any request. The relay passes it on.
pub struct SessionEvent {
    pub server: String,
    pub task_home: Option<u64>,
    pub scope: Scope,
    /// Whom it counts against, unless it concerns a caller.
    pub account: Owner,
    pub message: ServerMessage,
    /// The caller who began the task or elicitation that the message is about.
    pub concerns: Option<CallerId>,
}

impl Instance {
    async fn open(
        self: &Arc<Self>,
        slot: &KeySlot,
        launch: Arc<Launch>,
    ) -> Result<Arc<Session>, Failure> {
        let upstream = &self.upstream;
        let declared = slot.get().and_then(|key| key.capabilities.as_ref());
        let owner = match (&upstream.context.sole_client, &launch.owner) {
            (Some(client), _) => client.hello().await,
            (None, Some(owner)) => Some(owner.clone()),
            // Not every session id holds its client's hello.
            (None, None) => declared.map(|it| Hello::of_capabilities(it).into()),
        };
        let timeout = self.limits().connect_timeout;
        upstream.connector.processes.fit(self.limits().max_sessions);
        Self::install_once(&launch).await;
        self.check_program().await;
        let began = Instant::now();
        // No list has been read before the session exists, so no announcement matters until then.
        let session = Arc::<OnceLock<Weak<Session>>>::default();
        let (instance, listener, source) = (self.clone(), session.clone(), slot.clone());
        let options = ConnectOptions {
            key: slot.clone(),
            owner,
            shows_stderr: upstream.is_for_windows,
            launch,
            tree: None,
            interim: None,
            access: self.access(),
            timeout,
            on_unsolicited: Arc::new(move |message, concerns| {
                let session = listener.get().and_then(Weak::upgrade);
                match (announced_list(&message), session, source.get()) {
                    (Some(kind), Some(session), _) => session.on_announcement(kind),
                    (None, session, Some(key)) => instance.pass_on(session, key, message, concerns),
                    // What a warm session says concerns nobody.
                    _ => {}
                }
            }),
        };
        let connecting = clock::timeout(timeout, self.connect(&options));
        let (connection, opened) = connecting.await.map_err(|_| self.timed_out(timeout))??;
        self.record_success(slot.get(), &connection, began.elapsed());
        let new = Session::new(connection, slot.clone(), opened);
        session.get_or_init(|| Arc::downgrade(&new));
        Ok(new)
    }

    fn timed_out(&self, timeout: Duration) -> Failure {
        self.metrics().timed_out(Phase::Connect);
        let timeout = humantime::format_duration(timeout);
        let hint = match self.connection().is_sandboxed() {
            true => " (it is sandboxed, and sees no settings in the proxy's home folder)",
            false => "",
        };
        Failure::unavailable(format!("it did not connect within {timeout}{hint}"))
    }

    fn pass_on(
        &self,
        session: Option<Arc<Session>>,
        key: &SessionKey,
        message: ServerMessage,
        concerns: Option<CallerId>,
    ) {
        let window = self.upstream.owner.as_ref();
        let _ = self.upstream.context.session_events.try_send(SessionEvent {
            server: self.name().into(),
            task_home: session.and_then(|session| session.task_home()),
            scope: key.scope.clone(),
            account: window.map_or_else(|| key.scope.owner(), |it| it.account()),
            message,
            concerns,
        });
    }

    fn record_success(
        &self,
        key: Option<&SessionKey>,
        connection: &ServerConnection,
        start_time: Duration,
    ) {
        let (pid, protocol) = (connection.pid(), connection.negotiated.revision.as_str());
        log_session!(info, self, key, pid, protocol, "session opened");
        self.health.lock().connected(key);
        let upstream = &self.upstream;
        *upstream.start_time.lock() = Some(start_time);
        if self.stand_in.is_some() {
            upstream.starts_in_workspaces.store(true, Relaxed);
        }
    }

    /// Returns the failure with the time until the next attempt.
    fn record_failure(self: &Arc<Self>, key: Option<&SessionKey>, failure: Failure) -> Failure {
        // The caller may come back with access at any moment, and nothing would lift a cool-off.
        if self.connection().is_template && failure.code == FailureCode::AuthRequired {
            return failure;
        }
        self.upstream.unauthorized.record(&failure);
        log_session!(warn, self, key, "no session: {failure}");
        // A stateless server that can't run twice still serves, so that counts as a warm start.
        let key = key.filter(|key| self.upstream.context.pool.connection(key).is_none());
        // What a user has left in her sandbox's cache can keep a process from starting. And no
        // caller waits for a warm session, so its failure must not turn callers away.
        let blame = match self.connection().is_sandboxed() || key.is_none() {
            true => Blame::Scope,
            false => Blame::Instance,
        };
        let failure = self.health.lock().connect_failed(key, blame, failure);
        if blame == Blame::Instance || key.is_some_and(|key| self.is_listed_in(key)) {
            self.check_if_required();
        }
        failure
    }

    /// No client comes to a proxy that isn't ready, so it must check such a server by itself.
    fn check_if_required(self: &Arc<Self>) {
        if self.config().required {
            self.list_soon();
        }
    }
}

fn announced_list(message: &ServerMessage) -> Option<ListKind> {
    match message {
        ServerMessage::Notification(method, _) => ListKind::changed_by(method),
        ServerMessage::Request(_) => None,
    }
}

impl Dial for Instance {
    type Connection = Session;
    type Launch = Arc<Launch>;

    fn id(&self) -> u64 {
        self.id
    }

    fn server_id(&self) -> u64 {
        self.upstream.controls.id
    }

    fn limits(&self) -> ServerLimits {
        let config = self.config();
        let has_one_session = self.is_shared() && self.concurrency().is_none();
        let wants_warm =
            config.warm > 0 && !has_one_session && !self.upstream.connector.is_sessionless();
        ServerLimits {
            connect_timeout: config.connect_timeout,
            idle_timeout: config.idle_timeout,
            max_lifetime: config.max_lifetime,
            max_calls: config.max_concurrent_calls,
            max_sessions: config.max_sessions,
            max_memory: config.max_memory_bytes,
            warm: if wants_warm { config.warm } else { 0 },
            is_state_precious: config.on_reset == OnReset::Refuse
                && !self.connection().is_stateless,
        }
    }

    fn idle_timeout(&self, key: Option<&SessionKey>, session: Option<&Session>) -> Duration {
        let configured = self.config().idle_timeout;
        if key.is_some_and(|key| !key.scope.has_callers()) {
            LISTING_LINGER
        } else if self.upstream.is_for_windows && session.is_some_and(|it| !it.was_called()) {
            configured.min(UNCALLED_LINGER)
        } else {
            configured
        }
    }

    fn metrics(&self) -> &ServerMetrics {
        &self.upstream.controls.metrics
    }

    fn starts_processes(&self) -> bool {
        self.connection().remote().is_none()
    }

    /// A window's shim starts its servers at once, as its client would have.
    fn takes_turns_to_start(&self) -> bool {
        self.starts_processes() && self.delegate().is_none()
    }

    fn is_shared(&self) -> bool {
        self.upstream.is_shared()
    }

    fn concurrency(&self) -> Option<&Concurrency> {
        self.upstream.concurrency.as_ref()
    }

    fn start_time(&self) -> Duration {
        self.upstream.start_time.lock().unwrap_or_default()
    }

    fn is_sessionless(&self, key: &SessionKey) -> bool {
        !key.is_for_legacy && self.upstream.connector.is_sessionless()
    }

    fn serves_everyone(&self, key: &SessionKey) -> bool {
        self.is_base() && self.is_listed_in(key) && self.upstream.owner.is_none()
    }

    fn is_retired(&self) -> bool {
        self.upstream.retired.is_cancelled()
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

    async fn dial(
        self: Arc<Self>,
        slot: KeySlot,
        launch: Option<Arc<Launch>>,
    ) -> Result<Arc<Session>, Failure> {
        let launch = launch.or_else(|| self.launch.clone());
        let launch = launch.ok_or_else(|| Failure::unavailable("it needs a caller's values"))?;
        let opened = self.open(&slot, launch).await;
        self.metrics().connected(opened.is_ok());
        opened.map_err(|failure| self.record_failure(slot.get(), failure))
    }

    fn session_added(&self) {
        self.upstream.controls.sessions.fetch_add(1, Relaxed);
    }

    fn session_removed(self: &Arc<Self>, key: Option<&SessionKey>, end: Option<SessionEnd>) {
        self.upstream.controls.sessions.fetch_sub(1, Relaxed);
        let Some(end) = end else { return };
        let (pid, reason) = (end.pid, <&str>::from(end.reason));
        log_session!(info, self, key, pid, reason, "session closed");
        let explain = |failure| self.upstream.connector.quick_losses.explain(failure);
        self.health.lock().session_ended(key, &end, explain);
        if matches!(end.reason, Eviction::Disconnected | Eviction::Unresponsive) {
            self.check_if_required();
        }
    }
}

impl Poolable for Session {
    fn pid(&self) -> Option<u32> {
        ServerConnection::pid(self)
    }

    fn is_sessionless(&self) -> bool {
        ServerConnection::is_sessionless(self)
    }

    fn task_home(&self) -> Option<u64> {
        ServerConnection::task_home(self)
    }

    fn has_unfinished_work(&self) -> bool {
        ServerConnection::has_unfinished_work(self)
    }

    fn forget_scopes(&self, choose: &dyn Fn(&Scope) -> bool) {
        ServerConnection::forget_scopes(self, choose);
    }

    fn is_lost(&self) -> bool {
        ServerConnection::is_lost(self)
    }

    fn has_answered_a_call(&self) -> bool {
        ServerConnection::has_answered_a_call(self)
    }

    async fn lost(&self) {
        ServerConnection::lost(self).await;
    }

    async fn probe(&self, timeout: Duration) -> bool {
        ServerConnection::probe(self, timeout).await
    }

    async fn close(&self) {
        self.announce_end();
        ServerConnection::close(self).await;
    }
}
