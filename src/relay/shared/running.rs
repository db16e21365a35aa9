//! The shared calls that are running in this process.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::SharedCall;
use crate::caller::CallerId;
use crate::fairness::{Permit, Quota};
use crate::relay::client::Caller;
use crate::store::CallKey;
use crate::wire::{Failure, FailureCode, Json};

/// Such a call outlives its request, so `maxRequests` doesn't bound it.
const MAX_RUNNING: usize = 65_536;

/// How many of the requests that have waited for a call can still cancel it.
const MAX_WAITER_IDS: usize = 16;

#[derive(Default)]
pub struct RunningCalls {
    quota: Quota,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    calls: HashMap<CallKey, Entry>,
    /// Which call a `notifications/cancelled` is for. A request can still cancel its call after it
    /// has stopped waiting, until its caller uses the id again.
    waiters: HashMap<RequestId, CallKey>,
}

struct Entry {
    call: Arc<SharedCall>,
    /// The newest comes last.
    waiters: VecDeque<RequestId>,
    _permit: Permit,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum RequestId {
    /// A cancellation carries no user or thread, so where there is a client, the client decides.
    OfClient(u128, Json),
    OfCaller(CallerId, Json),
}

pub enum NotEntered {
    /// Another request has started the key's call.
    Running(Arc<SharedCall>),
    NoRoom,
}

pub fn no_room() -> Failure {
    let cause = "too many calls with an idempotency key or a `detachAfter` are running";
    Failure::not_sent(FailureCode::Overloaded, cause).retry_after(Duration::from_secs(1))
}

impl RequestId {
    fn new(caller: &Caller, id: &Json) -> Self {
        match &caller.client {
            Some(client) => Self::OfClient(client.id, id.clone()),
            None => Self::OfCaller(caller.id.clone(), id.clone()),
        }
    }
}

impl RunningCalls {
    pub fn find(&self, key: &CallKey) -> Option<Arc<SharedCall>> {
        Some(self.table.lock().calls.get(key)?.call.clone())
    }

    pub fn enter(&self, call: &Arc<SharedCall>) -> Result<(), NotEntered> {
        let key = call.id;
        let calls = &mut self.table.lock().calls;
        if let Some(other) = calls.get(&key) {
            return Err(NotEntered::Running(other.call.clone()));
        }
        let permit = self.quota.try_acquire(call.caller.owner(), MAX_RUNNING);
        let entry = Entry {
            call: call.clone(),
            waiters: VecDeque::new(),
            _permit: permit.ok_or(NotEntered::NoRoom)?,
        };
        calls.insert(key, entry);
        Ok(())
    }

    pub fn leave(&self, key: &CallKey) {
        let mut table = self.table.lock();
        let entry = table.calls.remove(key);
        for waiter in entry.into_iter().flat_map(|it| it.waiters) {
            table.remove_waiter(&waiter, key);
        }
    }

    /// Lets a request cancel the call that it waits for.
    pub fn add_waiter(&self, key: &CallKey, caller: &Caller, request_id: &Json) {
        let mut table = self.table.lock();
        let Some(entry) = table.calls.get_mut(key) else {
            return;
        };
        let waiter = RequestId::new(caller, &request_id.detached());
        entry.waiters.push_back(waiter.clone());
        if entry.waiters.len() > MAX_WAITER_IDS
            && let Some(oldest) = entry.waiters.pop_front()
        {
            table.remove_waiter(&oldest, key);
        }
        table.waiters.insert(waiter, *key);
    }

    /// A new request has this id, so a cancellation is no longer for any call that it stood for.
    pub fn reuse_request_id(&self, caller: &Caller, request_id: &Json) {
        let waiters = &mut self.table.lock().waiters;
        if !waiters.is_empty() {
            waiters.remove(&RequestId::new(caller, request_id));
        }
    }

    pub fn cancel(&self, caller: &Caller, request_id: &Json) {
        let table = self.table.lock();
        let key = table.waiters.get(&RequestId::new(caller, request_id));
        if let Some(entry) = key.and_then(|key| table.calls.get(key)) {
            entry.call.cancelled.cancel();
        }
    }

    pub fn for_each(&self, act: impl Fn(&SharedCall)) {
        for entry in self.table.lock().calls.values() {
            act(&entry.call);
        }
    }
}

impl Table {
    /// The id may stand for another call by now.
    fn remove_waiter(&mut self, waiter: &RequestId, key: &CallKey) {
        if self.waiters.get(waiter) == Some(key) {
            self.waiters.remove(waiter);
        }
    }
}
