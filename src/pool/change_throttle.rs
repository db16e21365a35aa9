//! Paces the list changes that one scope's session announces. Each wakes every listening client.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::pacer::Pacer;
use crate::wire::Method;

pub struct ChangeThrottle(Mutex<State>);

struct State {
    pacer: Pacer,
    /// The notifications that wait for the next turn. Those of one kind count as one.
    pending: Vec<Method>,
}

impl ChangeThrottle {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            pacer: Pacer::new(),
            pending: Vec::new(),
        })))
    }

    /// Has `deliver` called with the notification, at once or when its turn has come.
    pub fn announce(self: &Arc<Self>, method: Method, deliver: impl Fn(Method) + Send + 'static) {
        let mut state = self.0.lock();
        if !state.pending.is_empty() {
            if !state.pending.contains(&method) {
                state.pending.push(method);
            }
            return;
        }
        let wait = state.pacer.take_turn();
        if wait.is_zero() {
            return deliver(method);
        }
        state.pending.push(method);
        let throttle = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(wait).await;
            let pending = std::mem::take(&mut throttle.0.lock().pending);
            pending.into_iter().for_each(deliver);
        });
    }
}
