//! Holds requests back while a proxy that was frozen catches up.
//!
//! The requests that have queued in its sockets would otherwise be served at once: on a server that
//! has been paused since, for a user who has been forgotten, or for one who has another home by now.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::ops::Ops;
use crate::replicas::Replicas;

const HEARTBEAT: Duration = Duration::from_millis(250);
/// A proxy whose heartbeat is later than this has been frozen.
const FREEZE: Duration = Duration::from_secs(1);
/// If the store takes longer, the proxy serves with what it has, as in any outage.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(2);

pub struct Waking {
    ops: Arc<Ops>,
    replicas: Option<Arc<Replicas>>,
    awake_at: Mutex<Instant>,
    /// Held by whoever does the catching up for all.
    one_at_a_time: tokio::sync::Mutex<()>,
}

impl Waking {
    pub fn start(ops: Arc<Ops>, replicas: Option<Arc<Replicas>>) -> Arc<Self> {
        let waking = Arc::new(Self {
            ops,
            replicas,
            awake_at: Mutex::new(Instant::now()),
            one_at_a_time: Default::default(),
        });
        tokio::spawn(waking.clone().beat());
        waking
    }

    async fn beat(self: Arc<Self>) {
        loop {
            sleep(HEARTBEAT).await;
            let now = Instant::now();
            match self.was_frozen() {
                true => self.catch_up().await,
                false => *self.awake_at.lock() = now,
            }
        }
    }

    pub fn was_frozen(&self) -> bool {
        self.awake_at.lock().elapsed() > FREEZE
    }

    pub async fn catch_up(&self) {
        let _guard = self.one_at_a_time.lock().await;
        if !self.was_frozen() {
            return;
        }
        let rejoining = join_all(self.replicas.iter().map(|it| it.join()));
        let both = async { tokio::join!(self.ops.follow_store(), rejoining) };
        let _ = timeout(CATCH_UP_LIMIT, both).await;
        *self.awake_at.lock() = Instant::now();
    }
}
