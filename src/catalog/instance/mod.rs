//! An instance is one way of running a server: its entry with every value resolved.
//!
//! Two callers get the same instance only if all that decides the server's behaviour is the same
//! for both. So what one fresh session of an instance lists is true for all who are bound to it,
//! and the instance keeps that.
//!
//! Each enabled entry has a *base* instance, which needs nothing of a caller's. It is listed
//! without being asked, by `discovery`, and its lists are saved. A caller's values and a workspace
//! each make a further instance, which is listed over its caller's own session, and kept in memory.
//!
//! A session that has been called may go its own way, so each has lists of its own too. Those
//! usually are the instance's.

mod dial;
mod discovery;
mod known;
mod launch;
mod list_backoff;
mod program_stamp;
mod saved;
mod session;
mod table;
mod unauthorized;
mod upstream;
mod values;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub use self::dial::SessionEvent;
use self::discovery::Discovery;
pub use self::discovery::FirstLists;
use self::known::Known;
pub use self::launch::Surroundings;
pub use self::session::Session;
pub use self::table::{InstanceKey, Instances};
pub use self::upstream::{ProjectHold, Upstream};
pub use self::values::Values;
use super::changes::UserChanges;
use super::lists::{ListCache, Lists, Rules};
use super::server::Server;
use crate::backend::{Access, Launch};
use crate::config::ServerConfig;
use crate::pool::{self, Health, LeaseKind, Scope, SessionKey, SoleClient};
use crate::services::Services;
use crate::wire::{Failure, ListKind};

pub type Pool = pool::Pool<Instance>;
pub type Lease = pool::Lease<Instance>;
pub type SessionInfo = pool::SessionInfo<Instance>;
pub type SessionRequest = pool::SessionRequest<Instance>;

/// A failed listing answers the requests of this long, so that a burst of them makes only one.
const FAILURE_TTL: Duration = Duration::from_secs(1);

/// What every instance is handed.
pub struct Context {
    pub services: Arc<Services>,
    pub pool: Arc<Pool>,
    pub session_events: mpsc::Sender<SessionEvent>,
    pub sole_client: Option<Arc<SoleClient>>,
    pub instances: Instances,
    pub lists: ListCache,
    pub user_changes: UserChanges,
}

pub struct Instance {
    id: u64,
    key: InstanceKey,
    pub upstream: Arc<Upstream>,
    /// Instances that differ only in what goes with each request have this in common, and so share
    /// their sessions.
    launch_id: u128,
    /// `None` for the base instance of a template, which never runs.
    pub(super) launch: Option<Arc<Launch>>,
    access: ArcSwapOption<Access>,
    /// For an instance in a workspace, the one in the empty workspace. Its lists are served until
    /// this one has run.
    stand_in: Option<Arc<Instance>>,
    /// Set for a base instance that can run.
    discovery: Option<Discovery>,
    known: Mutex<Known>,
    health: Mutex<Health>,
    /// Held while a caller has the instance listed.
    listing: Arc<tokio::sync::Mutex<()>>,
    created: Instant,
}

impl Instance {
    fn new(key: InstanceKey, upstream: Arc<Upstream>, launch: Option<Arc<Launch>>) -> Self {
        Self {
            id: super::next_id(),
            key,
            launch_id: upstream.id.into(),
            upstream,
            launch,
            access: ArcSwapOption::empty(),
            stand_in: None,
            discovery: None,
            known: Mutex::new(Known::new()),
            health: Mutex::default(),
            listing: Arc::default(),
            created: Instant::now(),
        }
    }

    pub fn name(&self) -> &str {
        &self.upstream.connector.name
    }

    pub fn is_base(&self) -> bool {
        self.key.owner.is_none()
    }

    pub fn access(&self) -> Option<Arc<Access>> {
        self.access.load_full()
    }

    /// The folder of the project that its sessions are for.
    pub fn project(&self) -> Option<&std::path::Path> {
        self.launch.as_ref()?.project.as_deref()
    }

    pub(super) fn stand_in(&self) -> Option<&Arc<Self>> {
        self.stand_in.as_ref()
    }

    pub(super) fn session_key(&self, scope: Scope) -> SessionKey {
        SessionKey {
            launch: self.launch_id,
            scope,
            ..SessionKey::default()
        }
    }

    /// Asks for a session that no caller's request has named. `None` if the instance can't run.
    fn own_request(self: &Arc<Self>, scope: Scope) -> Option<SessionRequest> {
        Some(SessionRequest {
            server: self.clone(),
            key: self.session_key(scope),
            launch: self.launch.clone()?,
            holders: Vec::new(),
        })
    }

    /// The server with `lists`, as a caller of this instance is served it under `config`.
    pub(super) async fn serve(&self, lists: &Lists, config: &Arc<ServerConfig>) -> Arc<Server> {
        // A server may list its tools to a user, and yet want more scopes for one of them.
        let was_refused = |access: &Access| access.tokens.iter().any(|it| it.was_refused());
        let rules = Rules {
            config,
            controls: &self.upstream.controls,
            stored_pins: &self.upstream.context.services.store.pins,
            offers_sign_in: !self.is_base()
                && self.access.load().as_deref().is_some_and(was_refused),
        };
        lists.served_under(rules).await
    }

    /// Why its last connect or listing failed, if it did. Other scopes' failures are their own.
    pub(super) fn failure(&self) -> Option<Failure> {
        match &self.discovery {
            Some(discovery) => self.connect_failure().or_else(|| discovery.failure()),
            None => Some(self.known.lock().failure.clone()?.1),
        }
    }

    /// Has a caller's instance listed over the requested session, unless its lists are good.
    ///
    /// The listing outlasts a caller who stops waiting, and who is then told that it has come.
    pub(super) async fn list_over(self: &Arc<Self>, request: SessionRequest) {
        let listing = self.listing.clone().lock_owned().await;
        let failed_at = self.known.lock().failure.as_ref().map(|(at, _)| *at);
        if self.has_good_lists() || failed_at.is_some_and(|at| at.elapsed() < FAILURE_TTL) {
            return;
        }
        let instance = self.clone();
        let _ = tokio::spawn(async move {
            let listed = instance.list_all(&request, LeaseKind::KeepOpen, Instant::now());
            let failure = listed.await.err();
            instance.known.lock().failure = failure.map(|failure| (Instant::now(), failure));
            drop(listing);
        })
        .await;
    }

    /// Like [`Self::list_over`], with a session that is opened for nothing else.
    pub(super) async fn list_apart(self: &Arc<Self>, scope: &Scope) {
        if let Some(request) = self.own_request(scope.without_callers()) {
            self.list_over(request).await;
        }
    }

    /// Reads the lists that the session hasn't given `since`.
    async fn list_all(
        self: &Arc<Self>,
        request: &SessionRequest,
        kind: LeaseKind,
        since: Instant,
    ) -> Result<(), Failure> {
        let lease = self.upstream.context.pool.lease(request, kind).await?;
        let read = lease.read(self, &ListKind::ALL, Some(since)).await;
        read.inspect_err(|_| lease.request_probe())
    }

    /// Lifts its cool-offs, and has its lists and those of its sessions read again.
    pub(super) fn refresh(&self) {
        self.health.lock().lift_cool_offs();
        self.known.lock().distrust(!self.is_base());
        if let Some(discovery) = &self.discovery {
            discovery.list_now();
        }
    }

    pub(super) fn lift_cool_offs(&self) {
        self.health.lock().lift_cool_offs();
    }
}
