//! An instance is one way of running a server: its entry with every value resolved.
//!
//! Two callers get the same instance only if all that decides the server's behaviour is the same
//! for both. So what one fresh session of an instance lists is true for all who are bound to it,
//! and the instance keeps that.
//!
//! Each enabled entry has a *base* instance, which needs nothing of a caller's. It is listed
//! without being asked, and its lists are saved. A caller's values and a workspace each make a
//! further instance, which is listed over its caller's own session, and kept in memory.
//!
//! A window that has a server's sessions to itself has its own base instance, so that it never waits
//! for another window or pays for its failures. Only the saved lists are shared.
//!
//! A session that has been called may go its own way, so each has lists of its own too. Those
//! usually are the instance's.

mod dial;
mod launch;
mod listing;
mod lists;
mod restart;
mod session;
mod table;
mod trial;
mod upstream;
mod values;

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::Instant;

pub use self::dial::SessionEvent;
pub use self::launch::Surroundings;
use self::listing::discovery::Discovery;
pub use self::listing::discovery::FirstLists;
use self::listing::known::Known;
use self::listing::saved::Saver;
pub use self::lists::{ListCache, Lists, MAX_CACHED_BYTES, size_in_memory};
pub use self::session::Session;
pub use self::table::{InstanceKey, Instances};
pub use self::upstream::{ProjectHold, Upstream};
pub use self::values::Values;
use super::changes::UserChanges;
use super::server::Server;
use crate::backend::{Access, Launch, ServerConnection};
use crate::config::{ConnectionConfig, Secret, ServerConfig};
use crate::install::{Installs, Package};
use crate::platform::process::Delegate;
use crate::pool::{self, Health, SoleClient};
use crate::scope::{Scope, SessionKey};
use crate::services::Services;

pub type Pool = pool::Pool<Instance>;
pub type Lease = pool::Lease<Instance>;
pub type SessionInfo = pool::SessionInfo<Instance>;
pub type SessionRequest = pool::SessionRequest<Instance>;

/// What every instance is handed.
pub struct Context {
    pub services: Arc<Services>,
    pub pool: Arc<Pool>,
    pub session_events: mpsc::Sender<SessionEvent>,
    pub sole_client: Option<Arc<SoleClient>>,
    pub instances: Instances,
    pub installs: Arc<Installs>,
    pub lists: ListCache,
    pub user_changes: UserChanges,
    /// The state names of the servers that are paused, whether or not they have an entry just now.
    pub paused: Mutex<HashSet<String>>,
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
    /// The scope that it is listed in when no caller's session is used for that.
    scope: Scope,
    health: Mutex<Health>,
    known: Mutex<Known>,
    /// Held while new lists are made from the known ones.
    publishing: Mutex<()>,
    discovery: Mutex<Discovery>,
    /// Held during a listing.
    listing_lock: Arc<tokio::sync::Mutex<()>>,
    /// Held by the task that keeps an eager server's session open.
    keeping: tokio::sync::Mutex<()>,
    restored: OnceCell<()>,
    saver: Arc<Saver>,
    created: Instant,
}

impl Instance {
    pub(super) fn new(
        key: InstanceKey,
        upstream: Arc<Upstream>,
        launch: Option<Arc<Launch>>,
    ) -> Self {
        Self {
            id: super::next_id(),
            key,
            launch_id: upstream.id.into(),
            scope: upstream.default_scope.clone(),
            upstream,
            launch,
            access: ArcSwapOption::empty(),
            stand_in: None,
            health: Mutex::default(),
            known: Mutex::default(),
            publishing: Mutex::default(),
            discovery: Mutex::default(),
            listing_lock: Arc::default(),
            keeping: Default::default(),
            restored: OnceCell::new(),
            saver: Arc::default(),
            created: Instant::now(),
        }
    }

    pub fn name(&self) -> &str {
        &self.upstream.connector.name
    }

    /// The entry as it was last read.
    pub fn config(&self) -> Guard<Arc<ServerConfig>> {
        self.upstream.config.load()
    }

    pub fn connection(&self) -> &ConnectionConfig {
        &self.upstream.connector.connection
    }

    pub fn is_base(&self) -> bool {
        self.key.owner.is_none()
    }

    /// Whether what a caller does in this session may bear on her next call.
    pub fn keeps_state_in(&self, session: &ServerConnection) -> bool {
        !self.connection().is_stateless && !session.is_sessionless()
    }

    /// The values that its caller has given it.
    pub fn values(&self) -> &[Secret] {
        &self.key.values
    }

    pub fn access(&self) -> Option<Arc<Access>> {
        self.access.load_full()
    }

    /// The folder of the project that its sessions are for.
    pub fn project(&self) -> Option<&std::path::Path> {
        self.launch.as_ref()?.project.as_deref()
    }

    /// The shim that starts its processes, if one does.
    pub(super) fn delegate(&self) -> Option<&Delegate> {
        self.launch.as_ref()?.delegate()
    }

    pub(super) fn package(&self) -> Option<&Arc<Package>> {
        self.launch.as_ref()?.command()?.package.as_ref()
    }

    pub(super) fn session_key(&self, scope: Scope) -> SessionKey {
        SessionKey {
            launch: self.launch_id,
            scope,
            ..SessionKey::default()
        }
    }

    /// The server with `lists`, as a caller of this instance is served it under `config`.
    pub(super) async fn serve(&self, lists: &Lists, config: &Arc<ServerConfig>) -> Arc<Server> {
        // A server may list its tools to a user, and yet want more scopes for one of them.
        let was_refused = |access: &Access| access.tokens.iter().any(|it| it.was_refused());
        let offers_sign_in =
            !self.is_base() && self.access.load().as_deref().is_some_and(was_refused);
        lists.serve(&self.upstream, config, offers_sign_in).await
    }

    /// Takes an entry that was read again, and has the same connection as before. Returns the one
    /// that is in force, which is the earlier if the two are equal.
    pub(super) fn reconfigure(self: &Arc<Self>, config: Arc<ServerConfig>) -> Arc<ServerConfig> {
        let before = self.upstream.config.load_full();
        if before == config {
            return before;
        }
        self.upstream.config.store(config.clone());
        let is_newly_required = config.required && !before.required;
        let may_be_mended = self.failure().is_some() && config.entry_hash != before.entry_hash;
        if is_newly_required || may_be_mended {
            self.refresh();
        } else if self.is_partial() {
            self.list_soon();
        }
        tokio::spawn(self.clone().check_again());
        config
    }

    /// Checks its lists after their rules have changed, without waiting for a request to need them.
    pub(super) async fn check_again(self: Arc<Self>) {
        if let Some(lists) = self.own_lists() {
            self.follow_up(&lists).await;
        }
    }

    pub(super) fn lift_cool_offs(&self) {
        self.health.lock().lift_cool_offs();
        self.discovery.lock().cool_off.lift();
    }
}
