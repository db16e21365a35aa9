//! The calls with an idempotency key that are running in this process.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::call::IdempotentCall;
use crate::fairness::{Permit, Quota};
use crate::store::CallKey;

/// Such a call outlives its request, so `maxRequests` doesn't bound it.
const MAX_RUNNING: usize = 65_536;

#[derive(Default)]
pub struct RunningCalls {
    quota: Quota,
    calls: Mutex<HashMap<CallKey, (Arc<IdempotentCall>, Permit)>>,
}

pub enum Entering {
    Entered,
    /// Another request with this key has got there first.
    Taken(Arc<IdempotentCall>),
    Full,
}

impl RunningCalls {
    pub fn find(&self, key: &CallKey) -> Option<Arc<IdempotentCall>> {
        self.calls.lock().get(key).map(|(call, _)| call.clone())
    }

    pub fn enter(&self, key: CallKey, call: &Arc<IdempotentCall>) -> Entering {
        let mut calls = self.calls.lock();
        if let Some((earlier, _)) = calls.get(&key) {
            return Entering::Taken(earlier.clone());
        }
        let Some(permit) = self.quota.try_acquire(call.caller.owner(), MAX_RUNNING) else {
            return Entering::Full;
        };
        calls.insert(key, (call.clone(), permit));
        Entering::Entered
    }

    pub fn leave(&self, key: &CallKey) {
        self.calls.lock().remove(key);
    }

    pub fn for_each(&self, act: impl Fn(&IdempotentCall)) {
        self.calls.lock().values().for_each(|(call, _)| act(call));
    }
}
