//! Holds a server's new calls back while an operator works on it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A server keeps its gate when a reload changes its entry, since that is what a pause is for.
#[derive(Default)]
pub struct PauseGate {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Clone, Copy, Default)]
struct State {
    is_paused: bool,
    /// A server that is disabled stays paused, but nothing waits for it.
    is_disabled: bool,
    calls: usize,
}

/// Counts as a call under way until it is dropped.
pub struct Pass(Arc<PauseGate>);

impl PauseGate {
    /// `None` while the server is paused.
    pub fn try_pass(self: &Arc<Self>) -> Option<Pass> {
        let mut state = self.state.lock();
        if state.is_paused {
            return None;
        }
        state.calls += 1;
        Some(Pass(self.clone()))
    }

    /// Waits until the server is resumed. `None` if it is disabled first.
    pub async fn pass(self: &Arc<Self>) -> Option<Pass> {
        while !self.released().await.is_disabled {
            if let Some(pass) = self.try_pass() {
                return Some(pass);
            }
        }
        None
    }

    pub fn is_paused(&self) -> bool {
        self.state.lock().is_paused
    }

    pub fn pause(&self) {
        self.state.lock().is_paused = true;
    }

    /// Waits for the calls under way. Returns false if the server is resumed first.
    pub async fn drained(&self) -> bool {
        let state = self
            .wait_for(|state| state.calls == 0 || !state.is_paused)
            .await;
        state.is_paused
    }

    pub fn resume(&self) {
        self.state.lock().is_paused = false;
        self.changed.notify_waiters();
    }

    pub fn set_disabled(&self, is_disabled: bool) {
        self.state.lock().is_disabled = is_disabled;
        self.changed.notify_waiters();
    }

    /// Also ends if the server is disabled.
    pub async fn resumed(&self) {
        self.released().await;
    }

    async fn released(&self) -> State {
        self.wait_for(|state| !state.is_paused || state.is_disabled)
            .await
    }

    async fn wait_for(&self, is_reached: impl Fn(State) -> bool) -> State {
        loop {
            let changed = self.changed.notified();
            let state = *self.state.lock();
            if is_reached(state) {
                return state;
            }
            changed.await;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.calls -= 1;
        if state.is_paused && state.calls == 0 {
            self.0.changed.notify_waiters();
        }
    }
}
