//! The pool's races, on a paused clock and without processes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::time::sleep;

use super::*;
use crate::telemetry::metrics::Metrics;
use crate::wire::Outcome;

const SECOND: Duration = Duration::from_secs(1);

struct Server {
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
    type Connection = Arc<Wire>;

    fn limits(&self) -> Limits {
        Limits {
            connect_timeout: 10 * SECOND,
            idle_timeout: 100 * SECOND,
            max_calls: 3,
        }
    }

    fn metrics(&self) -> &ServerMetrics {
        &self.metrics
    }

    fn check(&self, _: &SessionKey) -> Result<(), Failure> {
        Ok(())
    }

    async fn dial(self: Arc<Self>, _: SessionKey) -> Result<Arc<Wire>, Failure> {
        sleep(SECOND).await;
        let wire = Arc::new(Wire {
            closing_takes: self.closing_takes,
            ..Wire::default()
        });
        self.connections.lock().push(wire.clone());
        Ok(wire)
    }

    fn session_removed(&self, reason: Option<Eviction>) {
        self.evictions.lock().extend(reason);
    }
}

impl Poolable for Arc<Wire> {
    fn is_lost(&self) -> bool {
        self.lost.is_cancelled()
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
struct Rig(Arc<Pool<Server>>, Arc<Server>);

impl Rig {
    fn new(max_sessions: usize, closing_takes: Duration) -> Self {
        let (connections, evictions) = Default::default();
        let server = Server {
            metrics: Metrics::new().server("s"),
            connections,
            evictions,
            closing_takes,
        };
        Self(Pool::new(max_sessions, 5 * SECOND), Arc::new(server))
    }

    fn lease(&self, session_key: u64) -> tokio::task::JoinHandle<Result<Lease<Server>, Failure>> {
        let Self(pool, server) = self.clone();
        tokio::spawn(async move {
            pool.lease(
                &server,
                &SessionKey {
                    upstream: session_key,
                    ..SessionKey::default()
                },
                LeaseKind::Call,
            )
            .await
        })
    }

    async fn hold(&self, session_key: u64) -> Lease<Server> {
        self.lease(session_key).await.unwrap().unwrap()
    }

    async fn closes(&self) -> Vec<usize> {
        sleep(SECOND).await;
        self.1
            .connections
            .lock()
            .iter()
            .map(|connection| connection.closes.load(SeqCst))
            .collect()
    }

    fn evictions(&self) -> Vec<Eviction> {
        self.1.evictions.lock().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_does_not_evict_the_replacement() {
    let rig = Rig::new(4, Duration::ZERO);
    let old = rig.hold(1).await;
    old.lost.cancel();
    let new = rig.hold(1).await;
    old.is_frozen.store(true, SeqCst);
    old.request_probe();
    drop(old);
    sleep(30 * SECOND).await;
    assert!(Arc::ptr_eq(&new, &*rig.hold(1).await));
    assert_eq!(
        (rig.closes().await, rig.evictions()),
        (vec![1, 0], vec![Eviction::Disconnected])
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_opener_disturbs_no_waiter() {
    let rig = Rig::new(4, Duration::ZERO);
    let (opener, waiters) = (rig.lease(1), [rig.lease(1), rig.lease(1)]);
    sleep(SECOND / 2).await;
    opener.abort();
    for waiter in waiters {
        waiter.await.unwrap().unwrap();
    }
    assert_eq!(rig.closes().await, [0]);
}

#[tokio::test(start_paused = true)]
async fn a_session_closed_while_opening_stays_closed() {
    let rig = Rig::new(4, Duration::ZERO);
    let waiter = rig.lease(1);
    sleep(SECOND / 2).await;
    assert_eq!(rig.0.evict(Eviction::Config, |_, _| true), 1);
    assert_eq!(
        waiter.await.unwrap().err().unwrap().outcome,
        Outcome::NotSent
    );
    assert_eq!((rig.closes().await.len(), rig.0.sessions().len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_victim_that_will_not_die_delays_nobody() {
    let rig = Rig::new(1, 3600 * SECOND);
    rig.hold(1).await;
    let began = Instant::now();
    rig.hold(2).await;
    assert_eq!(
        (began.elapsed(), rig.evictions()),
        (SECOND, vec![Eviction::Capacity])
    );
    rig.0.shut_down().await;
    assert_eq!(rig.closes().await, [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_idle_session_goes_and_a_busy_one_never() {
    let rig = Rig::new(3, Duration::ZERO);
    let _busy = rig.hold(1).await;
    for session_key in [2, 3, 2, 4] {
        rig.hold(session_key).await;
        sleep(SECOND).await;
    }
    assert_eq!(rig.closes().await, [0, 0, 1, 0]);
    let _all_busy = (rig.hold(2).await, rig.hold(4).await);
    assert_eq!(
        rig.lease(5).await.unwrap().err().unwrap().code,
        FailureCode::Overloaded
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_gets_the_room_that_a_finished_call_leaves() {
    let rig = Rig::new(1, Duration::ZERO);
    let mut calls = vec![rig.hold(1).await, rig.hold(1).await, rig.hold(1).await];
    let (same_session, other_session) = (rig.lease(1), rig.lease(2));
    sleep(SECOND).await;
    assert!(!same_session.is_finished());
    calls.pop();
    same_session.await.unwrap().unwrap();
    calls.clear();
    other_session.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn only_a_silent_session_with_no_call_is_evicted_after_a_timeout() {
    let rig = Rig::new(4, Duration::ZERO);
    let _other_call = rig.hold(2).await;
    for (session_key, is_frozen) in [(1, false), (2, true), (3, true)] {
        let lease = rig.hold(session_key).await;
        lease.is_frozen.store(is_frozen, SeqCst);
        lease.request_probe();
    }
    sleep(11 * SECOND).await;
    assert_eq!(
        (rig.closes().await, rig.evictions()),
        (vec![0, 0, 1], vec![Eviction::Unresponsive])
    );
}

#[tokio::test(start_paused = true)]
async fn idle_time_counts_from_the_end_of_the_last_call() {
    let rig = Rig::new(4, Duration::ZERO);
    let lease = rig.hold(1).await;
    sleep(250 * SECOND).await;
    drop(lease);
    sleep(98 * SECOND).await;
    assert_eq!(rig.closes().await, [0]);
    sleep(SECOND).await;
    assert_eq!(
        (rig.closes().await, rig.evictions()),
        (vec![1], vec![Eviction::Idle])
    );
}

#[tokio::test(start_paused = true)]
async fn whatever_happens_each_session_is_closed_exactly_once() {
    let (rig, mut random, mut calls) =
        (Rig::new(3, SECOND), fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..3000 {
        let session_key = random.u64(0..6);
        match random.u8(0..8) {
            0 => drop(rig.0.evict(
                [Eviction::Config, Eviction::Requested][random.usize(0..2)],
                |_, key| key.upstream == session_key,
            )),
            1 => random
                .choice(rig.1.connections.lock().iter().rev().take(3))
                .into_iter()
                .for_each(|connection| connection.lost.cancel()),
            2..5 if !calls.is_empty() => {
                tokio::task::JoinHandle::abort(&calls.swap_remove(random.usize(0..calls.len())))
            }
            _ => calls.push(rig.lease(session_key)),
        }
        sleep(Duration::from_millis(random.u64(0..700))).await;
        assert!(rig.0.sessions().len() <= 3);
    }
    rig.0.shut_down().await;
    let closes = rig.closes().await;
    assert!(
        closes.len() > 100 && closes.iter().all(|&count| count == 1),
        "{closes:?}"
    );
    assert_eq!(
        (rig.0.table.lock().busy, rig.1.metrics.sessions.get()),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_cool_off_doubles_to_a_minute_and_counts_racing_failures_once() {
    let mut cool_off = CoolOff::default();
    for seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
        cool_off.fail(Failure::unavailable("down"));
        let delay = cool_off
            .fail(Failure::unavailable("down"))
            .retry_after
            .unwrap();
        assert!(
            (0.8..=1.2).contains(&(delay.as_secs_f64() / f64::from(seconds))),
            "{delay:?}"
        );
        sleep(delay).await;
    }
}
