//! What one request is served by: an instance of a server, a session with it, and its credentials.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::time::timeout;

use super::entry::Entry;
use super::instance::{Instance, Session, SessionRequest, Values};
use super::lists::Lists;
use super::offer::Item;
use super::server::Server;
use crate::backend::{Access, ForwardedHeaders, Workspace};
use crate::caller::CallerId;
use crate::config::{ConnectionConfig, Isolation};
use crate::pool::{Holder, Scope, SessionKey};
use crate::wire::{Era, Failure, FailureCode, Json, ListKind};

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
}

/// It is made once for a request, from one snapshot, and later steps only read it.
#[derive(Clone)]
pub struct Binding {
    pub entry: Arc<Entry>,
    /// The instance, the key of the caller's session with it, and who holds that session.
    pub session: SessionRequest,
    /// Set if the server is reached with the caller's own values or tokens.
    pub access: Option<Arc<Access>>,
}

impl Binding {
    /// `profile` is set if the caller's profile can be removed.
    pub(super) async fn new(
        entry: &Arc<Entry>,
        requester: Requester<'_>,
        profile: Option<&Holder>,
    ) -> Result<Self, Failure> {
        let disabled = || Failure::unavailable("it is not enabled");
        let base = entry.base.as_ref();
        let base = base.ok_or_else(|| entry.failure().unwrap_or_else(disabled))?;
        let caller = requester.id;
        let upstream = &base.instance.upstream;
        let connector = &upstream.connector;
        let connection = &connector.connection;
        check_workspace_user(connection, caller)?;
        if let Some(binding) = Self::for_guest(entry, &base.instance, caller) {
            return Ok(binding);
        }

        // A window is to its servers what a thread is to a platform's.
        let isolation = match connection.isolation {
            Isolation::Thread if caller.window.is_some() => Isolation::Client,
            isolation => isolation,
        };
        let scope = Scope::of(caller, isolation).within(&upstream.default_scope);
        let services = &upstream.context.services;
        let values = match connection.is_template {
            true => Values::gather(connector, services, caller, requester.headers).await?,
            false => Values::default(),
        };
        let instance = base
            .instance
            .for_scope(&base.surroundings, &scope, values)?;
        let launch = if instance.is_base() {
            &base.launch
        } else {
            &instance.launch
        };

        let client = scope.client.and(requester.client);
        let profile = profile.filter(|_| scope.profile() == &*caller.profile);
        let session = SessionRequest {
            launch: launch.clone().ok_or_else(disabled)?,
            holders: client.into_iter().chain(profile).cloned().collect(),
            key: SessionKey {
                is_for_legacy: requester.era == Era::Legacy && connector.may_speak_both(),
                capabilities: scope.client.map(|_| requester.capabilities.clone()),
                ..instance.session_key(scope)
            },
            server: instance,
        };
        Ok(Self::of(entry, session))
    }

    fn of(entry: &Arc<Entry>, session: SessionRequest) -> Self {
        let is_base = session.server.is_base();
        Self {
            entry: entry.clone(),
            access: (!is_base).then(|| session.server.access()).flatten(),
            session,
        }
    }

    /// A command borrows the newest session that a window in its folder has with the same server.
    fn for_guest(entry: &Arc<Entry>, base: &Instance, caller: &CallerId) -> Option<Self> {
        let guest = caller.window.as_ref().filter(|window| window.is_guest)?;
        let sessions = base.upstream.context.pool.sessions().into_iter();
        let fitting = sessions.filter(|session| {
            let upstream = &session.server.upstream;
            upstream.controls.id == entry.controls.id
                && upstream.connector.connection == base.upstream.connector.connection
                && session.server.project() == Some(&guest.folder)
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

    fn open_session(&self) -> Option<Arc<Session>> {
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

    /// The instance whose lists the caller is served while she has none of her own.
    fn source(&self) -> &Arc<Instance> {
        let instance = self.instance();
        let stand_in = instance.stand_in().filter(|_| !instance.has_good_lists());
        stand_in.unwrap_or(instance)
    }

    /// Why the caller has no lists, if that is known.
    pub(super) fn failure(&self) -> Option<Failure> {
        let failure = self.instance().failure();
        failure.or_else(|| self.source().failure())
    }

    /// Whether lists are still to come that are worth waiting for.
    pub(super) fn is_awaited(&self, patience: Duration) -> bool {
        match self.source() {
            base if base.is_base() => base.is_awaited(patience),
            _ => self.lists().is_none() && self.failure().is_none(),
        }
    }

    /// Waits for what a handshake shows, for about `patience`. It starts no template.
    pub(super) async fn prepare_handshake(&self, patience: Duration) {
        if self.open_session().is_some_and(|it| it.was_called()) {
            return;
        }
        self.instance().check_program_if_due().await;
        let source = self.source();
        source.check_program_if_due().await;
        if !source.has_good_lists() {
            source.list_if_stale();
        }
        source.awaited_listing(Some(patience)).await;
    }

    /// Brings a list up to date for a client that asks for it, and waits about `patience` for that.
    pub(super) async fn prepare_list(&self, kind: ListKind, patience: Duration) {
        self.prepare_handshake(patience).await;
        let instance = self.instance();
        let is_usable = |session: &Arc<Session>| {
            let has_lists = session.lists_for(instance).is_some();
            (has_lists || (kind != ListKind::Tools && self.lists().is_some()))
                && !self.entry.controls.pause.is_paused()
        };
        if let Some(session) = self.open_session().filter(is_usable) {
            let _ = timeout(
                patience.min(SESSION_LIST_WAIT),
                session.update(instance, kind),
            )
            .await;
            return;
        }
        let source = self.source();
        source.list_if_stale();
        if !source.has_good_lists() {
            let listing = async {
                if !source.is_base() && !Arc::ptr_eq(source, instance) {
                    source.list_apart(&self.session.key.scope).await;
                }
                self.list_own_instance().await;
            };
            let _ = timeout(patience, Box::pin(listing)).await;
        }
    }

    /// Waits for every listing that could bring a name that isn't known yet.
    pub(super) async fn await_more(&self, kind: ListKind) {
        if self.source().is_base() {
            self.entry.wait_for_pending_listing().await;
        }
        let instance = self.instance();
        match self.open_session().filter(|_| self.lists().is_some()) {
            Some(session) => drop(session.read(instance, &[kind], None).await),
            None if self.source().is_base() => self.list_own_instance().await,
            None => instance.list_over(self.session.clone()).await,
        }
    }

    /// Lists a caller's own instance. One in a workspace is listed only if its stand-in has failed,
    /// and its folder has been prepared, as a git repository is.
    pub(super) async fn list_own_instance(&self) {
        let instance = self.instance();
        let is_wanted = match instance.stand_in() {
            Some(stand_in) => {
                let is_prepared = || self.workspace().is_some_and(|it| it.folder.is_dir());
                stand_in.own_lists().is_none() && stand_in.failure().is_some() && is_prepared()
            }
            None => !instance.is_base(),
        };
        if is_wanted {
            instance.list_over(self.session.clone()).await;
        }
    }

    /// Has the lists read again, as if the server had announced that its tools have changed.
    pub fn distrust_tools(&self) {
        if let Some(session) = self.open_session() {
            session.on_announcement(self.instance(), ListKind::Tools);
        }
    }

    /// The tool as `session` would run it. `None` if the session lacks it, or it is withheld.
    /// `tool` is from the lists of `server`.
    pub async fn tool_in(
        &self,
        session: &Session,
        server: &Server,
        tool: &Arc<Item>,
    ) -> Result<Option<Arc<Item>>, Failure> {
        let instance = self.instance();
        let mut may_settle = true;
        loop {
            let lists = session.tools_for(instance).await?;
            let actual = instance.serve(&lists, &self.entry.config).await;
            if actual.id == server.id {
                return Ok(Some(tool.clone()));
            }
            let found = actual
                .offer
                .tools
                .iter()
                .find(|it| it.own_name == tool.own_name);
            let is_missing = !actual.own_names().any(|name| name == tool.own_name);
            if !(is_missing
                && std::mem::take(&mut may_settle)
                && Box::pin(session.settle(instance)).await)
            {
                return Ok(found.cloned());
            }
        }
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
        return Err(Failure::not_sent(FailureCode::Denied, cause));
    }
    Ok(())
}
