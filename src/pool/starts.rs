//! `maxStarting`: how many processes may be starting at once.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::caller::Owner;
use crate::fairness::FairQueue;

/// A start that takes longer than this stops counting. It is probably waiting rather than
/// computing, and a few servers that hang must not keep all others from starting.
const LONGEST_COUNTED: Duration = Duration::from_secs(5);

pub struct StartGate(Mutex<State>);

struct State {
    limit: usize,
    starting: usize,
    waiters: FairQueue<oneshot::Sender<StartPermit>>,
}

/// Counts as one start until it is dropped.
pub struct StartPermit(Arc<StartGate>);

impl StartGate {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            limit,
            starting: 0,
            waiters: FairQueue::default(),
        })))
    }

    pub fn resize(self: &Arc<Self>, limit: usize) {
        self.0.lock().limit = limit;
        self.hand_out_turns();
    }

    /// Joins the queue, in which users take turns. If there is room, the turn is there at once.
    pub fn enter(self: &Arc<Self>, owner: Owner) -> oneshot::Receiver<StartPermit> {
        let (sender, permit) = oneshot::channel();
        self.0.lock().waiters.push(owner, sender);
        self.hand_out_turns();
        permit
    }

    fn hand_out_turns(self: &Arc<Self>) {
        // The lock is not held while sending, because a turn that nobody receives is dropped.
        while let Some(waiter) = self.admit_next() {
            let _ = waiter.send(StartPermit(self.clone()));
        }
    }

    fn admit_next(&self) -> Option<oneshot::Sender<StartPermit>> {
        let mut state = self.0.lock();
        if state.starting >= state.limit {
            return None;
        }
        let waiter =
            std::iter::from_fn(|| state.waiters.pop()).find(|waiter| !waiter.is_closed())?;
        state.starting += 1;
        Some(waiter)
    }
}

impl StartPermit {
    pub async fn run<F: Future>(self, start: F) -> F::Output {
        let mut start = pin!(start);
        if let Ok(output) = tokio::time::timeout(LONGEST_COUNTED, &mut start).await {
            return output;
        }
        drop(self);
        start.await
    }
}

impl Drop for StartPermit {
    fn drop(&mut self) {
        self.0.0.lock().starting -= 1;
        self.0.hand_out_turns();
    }
}
