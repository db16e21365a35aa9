//! The pool's races and queues, on a paused clock and without processes.

mod lifecycle;
mod sharing;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::*;
use crate::caller::{CallerId, Owner};
use crate::config::Isolation;
use crate::scope::KeySlot;
use crate::telemetry::metrics::{Metrics, ServerMetrics};
use crate::wire::{FailureCode, Outcome};

const SECOND: Duration = Duration::from_secs(1);

struct Server {
    limits: Mutex<ServerLimits>,
    metrics: Arc<ServerMetrics>,
    connections: Mutex<Vec<Arc<Wire>>>,
    evictions: Mutex<Vec<Eviction>>,
    closing_takes: Duration,
}

#[derive(Default)]
struct Wire {
    lost: CancellationToken,
    is_frozen: AtomicBool,
    closes: AtomicUsize,
    closing_takes: Duration,
}

impl Dial for Server {
    type Connection = Wire;
    type Launch = ();

    fn id(&self) -> u64 {
        0
    }

    fn limits(&self) -> ServerLimits {
        *self.limits.lock()
    }

    fn starts_processes(&self) -> bool {
        true
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn metrics(&self) -> &ServerMetrics {
        &self.metrics
    }

    fn check(&self, _: Option<&SessionKey>) -> Result<(), Failure> {
        Ok(())
    }

    async fn dial(self: Arc<Self>, _: KeySlot, _: Option<()>) -> Result<Arc<Wire>, Failure> {
        sleep(SECOND).await;
        let wire = Arc::new(Wire {
            closing_takes: self.closing_takes,
            ..Wire::default()
        });
        self.connections.lock().push(wire.clone());
        Ok(wire)
    }

    fn session_removed(self: &Arc<Self>, _: Option<&SessionKey>, end: Option<SessionEnd>) {
        self.evictions.lock().extend(end.map(|end| end.reason));
    }
}

impl Poolable for Wire {
    fn is_lost(&self) -> bool {
        self.lost.is_cancelled()
    }

    fn has_answered_a_call(&self) -> bool {
        true
    }

    async fn lost(&self) {
        self.lost.cancelled().await;
    }

    async fn probe(&self, timeout: Duration) -> bool {
        if self.is_frozen.load(SeqCst) {
            sleep(timeout).await;
        }
        !self.is_frozen.load(SeqCst)
    }

    async fn close(&self) {
        sleep(self.closing_takes).await;
        self.closes.fetch_add(1, SeqCst);
    }
}

#[derive(Clone)]
struct Rig {
    pool: Arc<Pool<Server>>,
    server: Arc<Server>,
}

fn call_of(user: &str) -> LeaseKind {
    LeaseKind::Call(Call::new(Owner::user(user)))
}

type Leasing = JoinHandle<Result<Lease<Server>, Failure>>;

impl Rig {
    fn new(max_sessions: usize, closing_takes: Duration) -> Self {
        let limits = ServerLimits {
            connect_timeout: 10 * SECOND,
            idle_timeout: 100 * SECOND,
            max_lifetime: None,
            max_calls: 3,
            max_sessions: None,
            max_memory: None,
            warm: 0,
            is_state_precious: false,
        };
        let server = Arc::new(Server {
            limits: limits.into(),
            metrics: Metrics::new().server("s"),
            connections: Mutex::default(),
            evictions: Mutex::default(),
            closing_takes,
        });
        let pool = Pool::new(PoolLimits {
            max_sessions,
            max_starting: 100,
            max_memory: None,
            per_user: Allowance::default(),
            per_tenant: Allowance::default(),
            queue_timeout: 5 * SECOND,
        });
        tokio::spawn(pool.clone().keep_warm());
        Self { pool, server }
    }

    fn configure(&self, change: impl FnOnce(&mut PoolLimits, &mut ServerLimits)) {
        let mut limits = self.pool.table.lock().limits;
        change(&mut limits, &mut self.server.limits.lock());
        self.pool
            .configure(limits, std::slice::from_ref(&self.server));
        self.pool.recheck_sessions(|_| true);
    }

    fn request(&self, key: SessionKey) -> SessionRequest<Server> {
        SessionRequest {
            server: self.server.clone(),
            key,
            launch: (),
            holders: Vec::new(),
            task_home: None,
        }
    }

    fn lease_as(&self, user: &str, thread: u64, kind: LeaseKind) -> Leasing {
        let caller = CallerId {
            thread: thread.to_string().into(),
            ..CallerId::for_test(user)
        };
        let key = SessionKey {
            scope: Scope::of(&caller, Isolation::Thread),
            ..SessionKey::default()
        };
        let (pool, request) = (self.pool.clone(), self.request(key));
        tokio::spawn(async move { pool.lease(&request, kind).await })
    }

    fn call(&self, user: &str, thread: u64) -> Leasing {
        self.lease_as(user, thread, call_of(user))
    }

    fn lease(&self, thread: u64) -> Leasing {
        self.call("ann", thread)
    }

    /// Each session as its user and thread, or as `warm`.
    fn scopes(&self) -> Vec<String> {
        let name = |session: SessionInfo<Server>| match session.scope() {
            Some(scope) => format!("{}{}", scope.user(), scope.thread()),
            None => "warm".into(),
        };
        let mut names: Vec<_> = self.pool.sessions().into_iter().map(name).collect();
        names.sort();
        names
    }

    async fn hold(&self, thread: u64) -> Lease<Server> {
        self.lease(thread).await.unwrap().unwrap()
    }

    async fn closes(&self) -> Vec<usize> {
        sleep(SECOND).await;
        self.server
            .connections
            .lock()
            .iter()
            .map(|connection| connection.closes.load(SeqCst))
            .collect()
    }

    fn evictions(&self) -> Vec<Eviction> {
        self.server.evictions.lock().clone()
    }
}
