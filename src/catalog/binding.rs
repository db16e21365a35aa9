//! What one request is served by: an instance of a server, a session with it, and its credentials.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::time::timeout;

use super::entry::Entry;
use super::instance::{Instance, Lease, Lists, Session, SessionRequest, Values};
use super::server::Server;
use super::view::Route;
use crate::backend::{Access, ForwardedHeaders, Launch, RequestOptions, TaskAddress, Workspace};
use crate::caller::CallerId;
use crate::config::{ConnectionConfig, Isolation};
use crate::pool::{Dial, Holder, LeaseKind};
use crate::scope::{Scope, SessionKey};
use crate::wire::{Era, Failure, Hello, Json, ListKind};

/// An open session may be busy with a call, and there are older lists to show instead.
const SESSION_LIST_WAIT: Duration = Duration::from_secs(2);

/// All of a request that decides how it is bound.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub id: &'a CallerId,
    pub era: Era,
    pub capabilities: &'a Json,
    pub headers: &'a HeaderMap,
    pub client: Option<&'a Holder>,
    pub hello: Option<&'a Arc<Hello>>,
}

/// The answer to "which server, session and credentials does this request get?"
///
/// One entry can run in many ways, by its caller's values, workspace or window. [`Binding::new`] is
/// the one place that chooses among them. Making a binding starts nothing: it only names the session,
/// which the pool opens when a request is sent.
///
/// Later steps only read it. A call that has waited for a person or a paused server is bound again,
/// since the answer may have changed meanwhile.
#[derive(Clone)]
pub struct Binding {
    pub entry: Arc<Entry>,
    /// The instance, the key of the caller's session with it, and who holds that session.
    pub session: SessionRequest,
    /// Set if the server is reached with the caller's own values or tokens.
    pub access: Option<Arc<Access>>,
    /// Set if the server is sessionless, so that the caller's scope shares her tenant's connection.
    pub own_scope: Option<Arc<Scope>>,
    /// Set if the request is about a task.
    pub task: Option<Arc<TaskAddress>>,
}

impl Binding {
    /// `profile` is set if the caller's profile can be removed.
    pub(super) async fn new(
        entry: &Arc<Entry>,
        requester: Requester<'_>,
        profile: Option<&Holder>,
    ) -> Result<Self, Failure> {
        let base = entry.base.as_ref();
        let base = base.ok_or_else(|| entry.failure().unwrap_or_else(Failure::disabled))?;
        let caller = requester.id;
        let upstream = &base.instance.upstream;
        let connector = &upstream.connector;
        let connection = &connector.connection;
        check_workspace_user(connection, caller)?;
        if let Some(binding) = Self::for_command(entry, &base.instance, caller) {
            return Ok(binding);
        }

        // A window is to its servers what a thread is to a platform's.
        let isolation = match connection.isolation {
            Isolation::Thread if caller.window.is_some() => Isolation::Client,
            isolation => isolation,
        };
        let scope_under = |isolation| Scope::of(caller, isolation).within(&upstream.default_scope);
        let mut scope = scope_under(isolation);
        let is_for_legacy = requester.era == Era::Legacy && connector.may_speak_both();
        let needs_own_connection =
            is_for_legacy || connection.is_template || scope.client.is_some();
        let own_scope = (!needs_own_connection && connector.is_sessionless()).then(|| {
            Arc::new(std::mem::replace(
                &mut scope,
                scope_under(Isolation::Shared),
            ))
        });
        let services = &upstream.context.services;
        let values = match connection.is_template {
            true => Values::gather(connector, services, caller, requester.headers).await?,
            false => Values::default(),
        };
        let instance = base
            .instance
            .for_scope(&base.surroundings, &scope, values)?;
        let launch = match instance.is_base() {
            true => &base.launch,
            false => &instance.launch,
        };
        let mut launch = launch.clone().ok_or_else(Failure::disabled)?;
        // A window's own instance stands for its client already.
        let needs_hello = scope.client.is_some() && launch.owner.is_none();
        if needs_hello {
            let owner = requester.hello.cloned();
            launch = Arc::new(Launch {
                owner,
                ..Launch::clone(&launch)
            });
        }

        let client = scope.client.and(requester.client);
        let profile = profile.filter(|_| scope.profile() == &*caller.profile);
        let session = SessionRequest {
            launch,
            holders: client.into_iter().chain(profile).cloned().collect(),
            key: SessionKey {
                is_for_legacy,
                capabilities: needs_hello.then(|| requester.capabilities.clone()),
                ..instance.session_key(scope)
            },
            server: instance,
            task_home: None,
        };
        Ok(Self {
            own_scope,
            ..Self::of(entry, session)
        })
    }

    fn of(entry: &Arc<Entry>, session: SessionRequest) -> Self {
        let is_base = session.server.is_base();
        Self {
            entry: entry.clone(),
            access: (!is_base).then(|| session.server.access()).flatten(),
            session,
            own_scope: None,
            task: None,
        }
    }

    pub fn about(mut self, task: Option<Arc<TaskAddress>>) -> Self {
        self.session.task_home = task.as_ref().and_then(|task| task.home);
        Self { task, ..self }
    }

    /// For a server that was taken for sessionless, and has turned out to hold a session.
    pub fn with_own_session(&self) -> Self {
        let mut binding = self.clone();
        if let Some(scope) = binding.own_scope.take() {
            binding.session.key.scope = Scope::clone(&scope);
        }
        binding
    }

    /// What each of the caller's requests carries to the server, beside what she has declared.
    pub fn request_options(&self) -> RequestOptions<'_> {
        let own_scope = self.own_scope.as_ref();
        RequestOptions {
            access: self.access.as_ref(),
            scope: own_scope.filter(|scope| ***scope != self.session.key.scope),
            ..RequestOptions::default()
        }
    }

    /// A command borrows the newest session that a window in its folder has with the same server.
    fn for_command(entry: &Arc<Entry>, base: &Instance, caller: &CallerId) -> Option<Self> {
        let command = caller.window.as_ref().filter(|window| window.is_command)?;
        let sessions = base.upstream.context.pool.sessions().into_iter();
        let fitting = sessions.filter(|session| {
            session.server.server_id() == base.server_id()
                && session.server.connection() == base.connection()
                && session.server.project() == Some(&command.folder)
                && session.scope().is_some_and(Scope::has_callers)
        });
        let newest = fitting.min_by_key(|session| session.age)?;
        // Nothing would end that session if the command opened it again.
        let nobody = Holder::default();
        nobody.leave();
        let session = SessionRequest {
            launch: newest.server.launch.clone()?,
            key: newest.key?,
            server: newest.server,
            holders: vec![nobody],
            task_home: None,
        };
        Some(Self::of(entry, session))
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.session.server
    }

    /// The folders in which the session runs, if its server has workspaces.
    pub fn workspace(&self) -> Option<&Workspace> {
        self.session.launch.workspace()
    }

    /// Those of a client's headers that the server is to get.
    pub fn forwarded_headers(&self, headers: &HeaderMap) -> ForwardedHeaders {
        let named = self.entry.config.forward_headers.iter();
        named
            .filter_map(|header| Some((header.clone(), headers.get(&header.name)?.clone())))
            .collect()
    }

    pub fn open_session(&self) -> Option<Arc<Session>> {
        let pool = &self.instance().upstream.context.pool;
        pool.connection(&self.session.key)
    }

    /// The lists that are true for this caller: her session's, or else her instance's.
    pub(super) fn lists(&self) -> Option<Arc<Lists>> {
        let instance = self.instance();
        let own = self.open_session().and_then(|it| it.lists_for(instance));
        own.or_else(|| instance.lists())
    }

    /// The server with the lists that are true for this caller.
    pub async fn server(&self) -> Arc<Server> {
        match self.lists() {
            Some(lists) => self.instance().serve(&lists, &self.entry.config).await,
            None => self.entry.unlisted(false),
        }
    }

    /// The server's answer to the handshake, as far as it is known to be true for this caller.
    pub(super) fn known_handshake(&self) -> Option<Json> {
        let own = self.open_session().map(|it| it.negotiated.result.clone());
        own.or_else(|| self.lists()?.listing.handshake.clone())
    }

    /// Like [`Self::known_handshake`], but opens her session if need be. It doesn't wait for the
    /// lists, which a server may hold back until its client has told it the roots.
    pub(super) async fn handshake(&self) -> Result<Json, Failure> {
        let instance = self.instance();
        instance.restored().await;
        instance.check_program_if_due().await;
        if let Some(known) = self
            .known_handshake()
            .filter(|_| instance.source().has_good_lists())
        {
            return Ok(known);
        }
        let pool = &instance.upstream.context.pool;
        let lease = Box::pin(pool.lease(&self.session, LeaseKind::KeepOpen)).await?;
        Ok(lease.negotiated.result.clone())
    }

    /// Why the caller has no lists, if that is known.
    pub(super) fn failure(&self) -> Option<Failure> {
        let instance = self.instance();
        instance.failure().or_else(|| instance.source().failure())
    }

    /// Waits about `patience` for what a handshake shows. It starts no template.
    pub(super) async fn prepare_handshake(&self, patience: Duration) {
        if self.open_session().is_some_and(|it| it.was_called()) {
            return;
        }
        self.instance().check_program_if_due().await;
        let source = self.instance().source();
        source.check_program_if_due().await;
        if source.is_base() {
            source.await_lists(None, patience).await;
        }
    }

    /// Brings a list up to date for a client that asks for it, and waits about `patience` for that.
    pub(super) async fn prepare_list(&self, kind: ListKind, patience: Duration) {
        self.prepare_handshake(patience).await;
        let instance = self.instance();
        let is_paused = self.entry.controls.pause.is_paused();
        // Resources are mostly a workspace's files, for which no other's can stand in.
        let is_in_workspace = self.workspace().is_some() && !instance.is_base();
        let needs_session = kind == ListKind::Resources && is_in_workspace && !is_paused;
        let _lease = match needs_session && self.server().await.has_resources() {
            true => self.open_within(patience).await,
            false => None,
        };
        let is_usable = |session: &Arc<Session>| {
            let has_lists = session.lists_for(instance).is_some();
            has_lists || (kind != ListKind::Tools && instance.lists().is_some())
        };
        if let Some(session) = self.open_session().filter(is_usable) {
            if !is_paused {
                let updating = session.update(instance.clone(), kind);
                let _ = timeout(patience.min(SESSION_LIST_WAIT), updating).await;
            }
            return;
        }
        let source = instance.source();
        if source.is_base() {
            source.list_if_stale();
        } else if !Arc::ptr_eq(source, instance) {
            source.await_lists(None, patience).await;
        }
        if self.must_list_itself() {
            instance.await_lists(Some(&self.session), patience).await;
        }
    }

    async fn open_within(&self, patience: Duration) -> Option<Lease> {
        let pool = &self.instance().upstream.context.pool;
        let leasing = Box::pin(pool.lease(&self.session, LeaseKind::KeepOpen));
        timeout(patience, leasing).await.ok()?.ok()
    }

    /// Whether no other instance's lists serve for the caller's. Where a stand-in has failed, her
    /// folder must have been prepared, as a git repository is.
    fn must_list_itself(&self) -> bool {
        let instance = self.instance();
        let source = instance.source();
        if Arc::ptr_eq(source, instance) {
            return !instance.is_base();
        }
        source.own_lists().is_none() && source.failure().is_some() && self.has_workspace()
    }

    fn has_workspace(&self) -> bool {
        self.workspace().is_some_and(|it| it.folder.is_dir())
    }

    /// Waits for every listing that could bring a name that isn't known yet. A workspace may have
    /// tools of its own, which its caller was shown before a restart.
    pub(super) async fn await_more(&self, kind: ListKind) {
        let instance = self.instance();
        let is_template = self.entry.config.is_template();
        if !is_template {
            self.entry.wait_for_pending_listing().await;
        }
        let is_unlisted_template = || is_template && self.lists().is_none();
        if let Some(session) = self.open_session().filter(|_| self.lists().is_some()) {
            let _ = session.read(instance, &[kind], None).await;
        } else if self.must_list_itself() || self.has_workspace() || is_unlisted_template() {
            instance.list(Some(&self.session)).await;
        }
    }

    /// Has the tools read again, as if the server had announced that they have changed.
    pub fn distrust_tools(&self) {
        if let Some(session) = self.open_session() {
            session.on_announcement(ListKind::Tools);
        }
    }

    /// The server with the tools that `session` has now. A new one gets a moment to add `wanted`.
    pub async fn server_in(
        &self,
        session: &Arc<Session>,
        wanted: &Route,
    ) -> Result<Arc<Server>, Failure> {
        let instance = self.instance();
        let current = async || {
            let lists = session.tools_for(instance).await?;
            Ok(instance.serve(&lists, &self.entry.config).await)
        };
        let server = current().await?;
        if server.id == wanted.server.id || server.own_names().any(|it| it == wanted.item.own_name)
        {
            return Ok(server);
        }
        Box::pin(session.settle(instance)).await;
        Box::pin(current()).await
    }
}

/// Authenticated callers may be strangers to each other, so those who name no user must not end up
/// in one workspace.
fn check_workspace_user(connection: &ConnectionConfig, caller: &CallerId) -> Result<(), Failure> {
    let has_user_workspaces = connection.workspaces().is_some() && connection.is_per_user();
    let is_authenticated = caller.credential.is_some() || caller.tenant.is_some();
    if has_user_workspaces && is_authenticated && !caller.owner().is_named() {
        let cause = "it runs in each user's workspace, and this request names no user; \
            send X-Mcp-User, or give the key a `user`";
        return Err(Failure::denied(cause));
    }
    Ok(())
}
