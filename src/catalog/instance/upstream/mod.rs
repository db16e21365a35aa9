//! What the instances of one entry have in common.
//!
//! A reload that changes how the server is reached makes a new `Upstream`. So work that began under
//! the old entry can only ever affect the old one.

pub mod list_backoff;
pub mod unauthorized;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::list_backoff::ListBackoffs;
use self::unauthorized::UnauthorizedCount;
use super::Context;
use crate::backend::Connector;
use crate::caller::{Owner, Window};
use crate::catalog::controls::Controls;
use crate::catalog::window_spec::Introduced;
use crate::config::{Isolation, ServerConfig};
use crate::pool::Concurrency;
use crate::scope::Scope;
use crate::telemetry::metrics::Eviction;

pub struct Upstream {
    pub id: u64,
    pub connector: Arc<Connector>,
    pub controls: Arc<Controls>,
    /// The entry as it was last read.
    pub config: ArcSwap<ServerConfig>,
    pub is_for_windows: bool,
    /// Set if one window has it to itself.
    pub owner: Option<Arc<Window>>,
    /// The scope of a caller who names nothing. For a profile's or a window's own server, it is theirs.
    pub default_scope: Scope,
    /// Cancelled when a reload has replaced or removed the server.
    pub retired: CancellationToken,
    pub unauthorized: UnauthorizedCount,
    /// How long the last successful connect took.
    pub start_time: Mutex<Option<Duration>>,
    /// Whether it has started in any caller's workspace.
    pub starts_in_workspaces: AtomicBool,
    /// Set if it is a stateless program.
    pub(super) concurrency: Option<Concurrency>,
    pub(super) list_backoffs: Mutex<ListBackoffs>,
    pub context: Arc<Context>,
    project: Mutex<Weak<ProjectHold>>,
}

/// Keeps the sessions that the windows of one project share. They end with the last such handle.
pub struct ProjectHold(Arc<Upstream>);

impl Upstream {
    pub fn new(
        config: &Arc<ServerConfig>,
        connector: Arc<Connector>,
        controls: &Arc<Controls>,
        window: Option<Introduced>,
        context: &Arc<Context>,
    ) -> Arc<Self> {
        let connection = &connector.connection;
        let owner = window.filter(|it| it.owns(connection)).map(|it| it.spec);
        let default_scope = owner.map(|it| Scope::of_client(&it.profile, it.window.id));
        Arc::new(Self {
            concurrency: connection.is_stateless_program().then(Concurrency::default),
            id: crate::catalog::next_id(),
            connector,
            controls: controls.clone(),
            is_for_windows: window.is_some(),
            owner: owner.map(|it| it.window.clone()),
            default_scope: default_scope.unwrap_or_else(|| Self::default_scope_of(config)),
            config: ArcSwap::new(config.clone()),
            retired: CancellationToken::new(),
            unauthorized: UnauthorizedCount::default(),
            start_time: Mutex::default(),
            starts_in_workspaces: AtomicBool::new(false),
            list_backoffs: Mutex::default(),
            context: context.clone(),
            project: Mutex::default(),
        })
    }

    pub fn default_scope_of(config: &ServerConfig) -> Scope {
        let profile = config.profile.as_ref();
        let scope = profile.map(|it| Scope::of_profile(&it.name, it.tenant.clone()));
        scope.unwrap_or_default()
    }

    pub fn is_shared(&self) -> bool {
        self.connector.connection.isolation == Isolation::Shared
    }

    /// Wakes the listeners of a user. Any user may be in a scope that names none.
    pub(super) fn announce_to(&self, owner: Option<&Owner>) {
        match owner.filter(|owner| owner.is_named()) {
            Some(owner) => self.context.user_changes.lists_changed(owner),
            None => self.controls.changed.send_replace(()),
        }
    }

    /// Opens no more sessions, and closes the open ones when their calls have finished.
    pub fn retire(&self) {
        self.retired.cancel();
        let pool = &self.context.pool;
        pool.evict(Eviction::Config, |it| it.server.upstream.id == self.id);
    }

    /// `None` unless the windows of a project share its sessions.
    pub fn hold_project(self: &Arc<Self>) -> Option<Arc<ProjectHold>> {
        let isolation = self.connector.connection.isolation;
        if !matches!(isolation, Isolation::User | Isolation::Project) {
            return None;
        }
        let mut project = self.project.lock();
        let hold = project.upgrade();
        let hold = hold.unwrap_or_else(|| Arc::new(ProjectHold(self.clone())));
        *project = Arc::downgrade(&hold);
        Some(hold)
    }
}

impl Drop for ProjectHold {
    fn drop(&mut self) {
        let Self(upstream) = self;
        upstream.context.pool.evict(Eviction::Requested, |session| {
            session.server.upstream.id == upstream.id
                && session.scope().is_some_and(Scope::has_callers)
        });
    }
}
