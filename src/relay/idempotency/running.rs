//! The idempotency keys that are in use in this process.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::call::IdempotentCall;
use crate::caller::{Owner, UserData};
use crate::fairness::{Permit, Quota};
use crate::store::CallKey;

/// Such a call outlives its request, so `maxRequests` doesn't bound it.
const MAX_RUNNING: usize = 65_536;

type Table = Arc<Mutex<HashMap<CallKey, Entry>>>;

#[derive(Default)]
pub struct RunningCalls {
    quota: Quota,
    table: Table,
}

enum Entry {
    Requested(Weak<StartGate>),
    Running(
        Arc<IdempotentCall>,
        #[expect(dead_code, reason = "held for its drop")] Permit,
    ),
}

pub enum KeyState {
    Running(Arc<IdempotentCall>),
    NotRunning(Arc<StartGate>),
}

/// What the requests with one key share until its call starts. They pass the checks one at a time,
/// so that none is refused as `not_sent` while another is about to send the call.
pub struct StartGate {
    /// The call that one of them has started. It is locked by the request that is being checked.
    pub started: tokio::sync::Mutex<Option<Arc<IdempotentCall>>>,
    key: CallKey,
    table: Table,
}

impl RunningCalls {
    pub fn state_of(&self, key: CallKey) -> KeyState {
        let mut table = self.table.lock();
        let gate = match table.get(&key) {
            Some(Entry::Running(call, _)) => return KeyState::Running(call.clone()),
            Some(Entry::Requested(gate)) => gate.upgrade(),
            None => None,
        };
        let gate = gate.unwrap_or_else(|| {
            Arc::new(StartGate {
                started: None.into(),
                key,
                table: self.table.clone(),
            })
        });
        table.insert(key, Entry::Requested(Arc::downgrade(&gate)));
        KeyState::NotRunning(gate)
    }

    /// Call it with the key's gate locked. Returns false if there is no room.
    pub fn enter(&self, key: CallKey, call: &Arc<IdempotentCall>) -> bool {
        let Some(permit) = self.quota.try_acquire(call.caller.owner(), MAX_RUNNING) else {
            return false;
        };
        let entry = Entry::Running(call.clone(), permit);
        self.table.lock().insert(key, entry);
        true
    }

    pub fn leave(&self, key: &CallKey) {
        self.table.lock().remove(key);
    }

    pub fn for_each(&self, act: impl Fn(&IdempotentCall)) {
        for entry in self.table.lock().values() {
            if let Entry::Running(call, _) = entry {
                act(call);
            }
        }
    }
}

impl UserData for RunningCalls {
    fn forget(&self, owner: &Owner) {
        self.for_each(|call| {
            if call.caller.owner() == *owner {
                call.forget();
            }
        });
    }
}

impl Drop for StartGate {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        if let Some(Entry::Requested(gate)) = table.get(&self.key)
            && std::ptr::eq(gate.as_ptr(), self)
        {
            table.remove(&self.key);
        }
    }
}
