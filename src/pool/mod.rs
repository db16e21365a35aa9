//! Sessions to servers: opened once, shared by many calls, and closed exactly once.
//!
//! - One task owns each session from dial to close. Callers only hold a [`Lease`], so a caller that
//!   is cancelled can neither leak a session nor interrupt its opening or closing.
//! - A session leaves the table by identity and not by key, so a late failure never evicts its
//!   replacement.
//! - Whatever frees room hands it to the waiters before the table is unlocked, so a newcomer can't
//!   jump the queue.

mod concurrency;
mod dial;
mod health;
mod lease;
mod lease_kind;
mod pause;
mod queue;
mod request;
mod session;
mod sole_client;
mod starts;
mod table;
#[cfg(test)]
mod tests;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub use self::concurrency::Concurrency;
pub use self::dial::{Dial, Poolable, ServerLimits, SessionEnd, SessionTrace};
pub use self::health::{Blame, Health};
pub use self::lease::Lease;
pub use self::lease_kind::{Call, LeaseKind};
pub use self::pause::{Pass, PauseGate};
pub use self::request::{Holder, SessionRequest};
use self::session::Session;
pub use self::session::SessionInfo;
pub use self::sole_client::SoleClient;
use self::starts::StartGate;
pub use self::table::MemoryUse;
use self::table::{Checkout, Table};
pub use self::workload::CallEvent;
use crate::config::{Allowance, Settings};
use crate::scope::{Scope, SessionKey};
use crate::telemetry::id::SessionId;
use crate::telemetry::metrics::Eviction;
use crate::telemetry::record::Stage;
use crate::wire::Failure;

/// The limits that hold over all servers.
#[derive(Clone, Copy)]
pub struct PoolLimits {
    pub max_sessions: usize,
    pub max_starting: usize,
    pub max_memory: Option<u64>,
    pub per_user: Allowance,
    pub per_tenant: Allowance,
    pub queue_timeout: Duration,
}

impl From<&Settings> for PoolLimits {
    fn from(settings: &Settings) -> Self {
        Self {
            max_sessions: settings.max_sessions,
            max_starting: settings.max_starting,
            max_memory: settings.max_memory_bytes,
            per_user: settings.per_user,
            per_tenant: settings.per_tenant,
            queue_timeout: settings.queue_timeout,
        }
    }
}

/// The sessions of all servers, with one for each [`SessionKey`] unless its server is stateless.
///
/// A caller asks for a [`Lease`] on its key. It gets the open session, shares the wait for one that
/// is starting, or has one started. If that would pass a limit, the pool first closes an idle
/// session of whoever holds the most. If there is none, the caller waits in a queue in which
/// tenants and users take turns.
///
/// All of those decisions are made in `Table`, under one lock that is never held across an await.
/// The pool knows nothing of MCP or of configs. [`Dial`] tells it how to open a session and what
/// the server's limits are, so its tests run against fakes on a paused clock.
pub struct Pool<D: Dial> {
    table: Mutex<Table<D>>,
    starts: Arc<StartGate>,
    pacing: tokio::sync::Mutex<()>,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

impl<D: Dial> Pool<D> {
    pub fn new(limits: PoolLimits) -> Arc<Self> {
        Arc::new_cyclic(|pool| Self {
            table: Mutex::new(Table::new(pool.clone(), limits)),
            starts: StartGate::new(limits.max_starting),
            pacing: Default::default(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Changes the table, and then hands any room that this has freed to the waiters.
    fn change<T>(&self, change: impl FnOnce(&mut Table<D>) -> T) -> T {
        let mut table = self.table.lock();
        let output = change(&mut table);
        table.serve_waiters();
        output
    }

    /// Lets one session begin to open or to close in each tick of the runtime, so that a burst of
    /// them doesn't get ahead of the calls on open ones.
    async fn pace(self: &Arc<Self>) {
        // The lock is held by a task, because a caller whose client has stopped reading isn't polled.
        let pool = self.clone();
        let waiting = tokio::spawn(async move {
            let _guard = pool.pacing.lock().await;
            tokio::task::yield_now().await;
        });
        let _ = AbortOnDropHandle::new(waiting).await;
    }

    /// Applies new limits. `servers` are those that are new or may have changed.
    pub fn configure(&self, limits: PoolLimits, servers: &[Arc<D>]) {
        self.starts.resize(limits.max_starting);
        self.change(|table| {
            table.limits = limits;
            table.shrink_to_limits(servers);
            table.warm.update_servers(servers);
            table.queues.recheck_all();
        });
    }

    /// Has the sessions of the chosen servers read their timeouts again.
    pub fn recheck_sessions(&self, choose: impl Fn(&D) -> bool) {
        let table = self.table.lock();
        for session in table.all_sessions().filter(|it| choose(&it.server)) {
            session.wake();
        }
    }

    /// Leases a session, and opens it if need be. It is cancel safe. Every failure is `not_sent`.
    pub async fn lease(
        self: &Arc<Self>,
        request: &SessionRequest<D>,
        kind: LeaseKind,
    ) -> Result<Lease<D>, Failure> {
        self.lease_reporting(request, kind, |_| {}).await
    }

    /// Like `lease`, but calls `on_wait` whenever it has to wait.
    pub async fn lease_reporting(
        self: &Arc<Self>,
        request: &SessionRequest<D>,
        kind: LeaseKind,
        on_wait: impl Fn(Stage),
    ) -> Result<Lease<D>, Failure> {
        // Opening a session costs many times what a call on an open one does.
        if self.table.lock().session(&request.key).is_none() {
            self.pace().await;
        }
        let placed = self.change(|table| {
            Ok::<_, Failure>(match table.check_out(request, &kind)? {
                Checkout::Granted(session) => Placed::Now(session),
                Checkout::Blocked(shortage) if kind.may_wait() => {
                    Placed::InQueue(table.enqueue(shortage, request, &kind))
                }
                Checkout::Blocked(shortage) => return Err(shortage.failure(None)),
            })
        })?;
        let session = match placed {
            Placed::Now(session) => session,
            Placed::InQueue(place) => {
                on_wait(Stage::Queue);
                Box::pin(place.wait(self, &request.server)).await?
            }
        };
        Lease::when_open(self.clone(), session, kind, on_wait).await
    }

    /// Evicts the chosen sessions and returns how many there were. With [`Eviction::Requested`]
    /// they close at once. For any other reason, their calls finish first.
    pub fn evict(&self, reason: Eviction, choose: impl Fn(&SessionInfo<D>) -> bool) -> usize {
        self.change(|table| {
            let chosen = table
                .all_sessions()
                .filter(|session| choose(&session.info()));
            let chosen: Vec<_> = chosen.cloned().collect();
            for session in &chosen {
                table.remove(session, Some(reason));
                if reason == Eviction::Requested {
                    session.aborted.cancel();
                }
            }
            chosen.len()
        })
    }

    /// Closes the sessions of the chosen scopes at once.
    pub fn close_scopes(&self, choose: impl Fn(&Scope) -> bool) {
        self.evict(Eviction::Requested, |it| it.scope().is_some_and(&choose));
        self.forget_scopes(|_, scope| choose(scope));
    }

    /// Waits until the processes of the sessions that were closed on request are gone.
    pub async fn closed_processes_gone(&self) {
        const CHECK_INTERVAL: Duration = Duration::from_millis(20);
        while self.table.lock().is_closing_on_request() {
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// Does for the chosen scopes what closing their sessions would, where they share a sessionless
    /// connection instead.
    pub fn forget_scopes(&self, choose: impl Fn(&D, &Scope) -> bool) {
        for session in self.table.lock().all_sessions() {
            if let Some(connection) = session.live_connection() {
                connection.forget_scopes(&|scope| choose(&session.server, scope));
            }
        }
    }

    /// The connection of the session with this key, if that is open.
    pub fn connection(&self, key: &SessionKey) -> Option<Arc<D::Connection>> {
        self.table.lock().session(key)?.live_connection().cloned()
    }

    pub fn sessions(&self) -> Vec<SessionInfo<D>> {
        let table = self.table.lock();
        table.all_sessions().map(|session| session.info()).collect()
    }

    /// How many sessions count under `maxSessions`.
    pub fn places_taken(&self) -> usize {
        self.table.lock().places
    }

    /// `None` until it has been measured, and on a system where it can't be.
    pub fn memory(&self) -> Option<MemoryUse> {
        self.table.lock().memory
    }

    /// Closes every session at once, and waits until they are gone.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.table.lock().warm.forget_servers();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Where a request for a lease stands after its first attempt.
enum Placed<D: Dial> {
    Now(Arc<Session<D>>),
    InQueue(Box<queue::QueuedRequest<D>>),
}
