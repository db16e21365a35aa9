//! Bounds the processes that exist, which includes those that are still being ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify};

/// Beside the processes of its sessions, a pool may have at least this many that are ending.
const LEAST_ALLOWANCE: usize = 4;

pub struct ProcessLimit {
    limit: AtomicUsize,
    alive: AtomicUsize,
    /// Held by the launch that is next in line.
    one_at_a_time: Mutex<()>,
    freed: Notify,
    /// Wakes the process that has been ending for the longest.
    room_wanted: Notify,
}

/// Counts as one process until it is dropped.
pub struct ProcessSlot(Arc<ProcessLimit>);

/// The most processes that a pool of this size may have.
pub fn max_processes(max_sessions: usize) -> usize {
    max_sessions + LEAST_ALLOWANCE.max(max_sessions / 4)
}

impl ProcessLimit {
    pub fn unlimited() -> Arc<Self> {
        Arc::new(Self {
            limit: usize::MAX.into(),
            alive: 0.into(),
            one_at_a_time: Mutex::default(),
            freed: Notify::new(),
            room_wanted: Notify::new(),
        })
    }

    pub fn fit(&self, max_sessions: Option<usize>) {
        self.limit
            .store(max_sessions.map_or(usize::MAX, max_processes), SeqCst);
        self.freed.notify_waiters();
    }

    fn is_full(&self) -> bool {
        self.alive.load(SeqCst) >= self.limit.load(SeqCst)
    }

    /// At the limit, this has a process that is ending killed, and waits for its slot.
    pub async fn acquire(self: &Arc<Self>) -> ProcessSlot {
        let _guard = self.one_at_a_time.lock().await;
        loop {
            let freed = self.freed.notified();
            if !self.is_full() {
                self.alive.fetch_add(1, SeqCst);
                return ProcessSlot(self.clone());
            }
            self.room_wanted.notify_one();
            freed.await;
        }
    }
}

impl ProcessSlot {
    /// For a process that is ending: completes when a new one needs its slot.
    pub async fn wanted(&self) {
        loop {
            self.0.room_wanted.notified().await;
            if self.0.is_full() {
                return;
            }
        }
    }
}

impl Drop for ProcessSlot {
    fn drop(&mut self) {
        self.0.alive.fetch_sub(1, SeqCst);
        self.0.freed.notify_waiters();
    }
}
