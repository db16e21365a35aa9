//! The idempotency keys in use, and the results of their calls.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::IdempotentCall;
use super::key::{IdempotencyKey, KeyId};
use crate::caller::Owner;
use crate::catalog::CallTarget;
use crate::fairness::{FairCache, Permit, Quota};
use crate::relay::client::Caller;
use crate::relay::error::CallError;
use crate::relay::fingerprint::Fingerprint;
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Failure, FailureCode, Framing, Json, Message, Outcome, Reply};

/// How long a key is kept after its call has ended.
pub const KEY_TTL: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_keys: usize,
    pub max_result_bytes: usize,
}

/// The call that a key has been used for.
pub enum EarlierCall {
    Running(Arc<IdempotentCall>),
    Finished(CallTarget, Result<Reply, Failure>),
    /// It had another tool or other arguments.
    Different,
}

impl EarlierCall {
    pub fn target(&self) -> Option<&CallTarget> {
        match self {
            Self::Running(call) => Some(&call.target),
            Self::Finished(target, _) => Some(target),
            Self::Different => None,
        }
    }
}

/// Whether a request gets to run the call of its key.
pub enum Claim {
    Granted,
    Taken(EarlierCall),
    TableFull,
}

pub struct IdempotencyTable {
    max_keys: usize,
    quota: Quota,
    keys: Mutex<Keys>,
}

struct Keys {
    running: HashMap<KeyId, RunningCall>,
    finished: HashMap<KeyId, FinishedCall>,
    /// One entry for each time that a call or a round has ended, oldest first.
    expiries: VecDeque<(Instant, KeyId, Permit)>,
    /// A reply may be lost to make room, but its key stays, so that the call never runs twice. It
    /// is kept as text, which takes a tenth of the memory of its parsed form.
    replies: FairCache<KeyId, Bytes>,
}

struct RunningCall {
    fingerprint: Fingerprint,
    call: Arc<IdempotentCall>,
    permit: Permit,
}

struct FinishedCall {
    fingerprint: Fingerprint,
    target: CallTarget,
    expiry: Instant,
    /// `None` if the server replied.
    failure: Option<Failure>,
}

impl Default for IdempotencyTable {
    fn default() -> Self {
        Self::new(Limits {
            max_keys: 100_000,
            max_result_bytes: 64 << 20,
        })
    }
}

impl IdempotencyTable {
    pub fn new(limits: Limits) -> Self {
        let keys = Keys {
            running: HashMap::new(),
            finished: HashMap::new(),
            expiries: VecDeque::new(),
            replies: FairCache::new(limits.max_result_bytes),
        };
        Self {
            max_keys: limits.max_keys,
            quota: Quota::default(),
            keys: Mutex::new(keys),
        }
    }

    /// `None` if the request is to be sent: its key is new, or it is the round that the server has
    /// asked for.
    pub fn find(&self, key: &IdempotencyKey) -> Option<EarlierCall> {
        self.keys.lock().find(key)
    }

    /// Enters `call` under the key, unless another request has got there first.
    pub fn claim(&self, key: &IdempotencyKey, call: &Arc<IdempotentCall>) -> Claim {
        let mut keys = self.keys.lock();
        if let Some(earlier) = keys.find(key) {
            return Claim::Taken(earlier);
        }
        let Some(permit) = self.quota.try_acquire(key.id.caller.owner(), self.max_keys) else {
            return Claim::TableFull;
        };
        let running = RunningCall {
            fingerprint: key.fingerprint,
            call: call.clone(),
            permit,
        };
        keys.running.insert(key.id.clone(), running);
        Claim::Granted
    }

    /// Stores the result of a claimed key. A call that was not sent frees its key instead.
    pub fn finish(&self, key: &IdempotencyKey, result: &Result<Reply, CallError>) {
        let id = &key.id;
        let mut keys = self.keys.lock();
        let Some(running) = keys.running.remove(id) else {
            return;
        };
        let failure = match result {
            Ok(reply) => {
                let text = encode(reply);
                let size = text.len();
                keys.replies
                    .insert(&id.caller.owner(), id.clone(), text, size);
                None
            }
            Err(CallError::Failed(failure)) if failure.outcome == Outcome::Unknown => {
                Some(failure.clone())
            }
            Err(_) => return,
        };
        let finished = FinishedCall {
            fingerprint: running.fingerprint,
            target: running.call.target.clone(),
            expiry: Instant::now() + KEY_TTL,
            failure,
        };
        keys.expiries
            .push_back((finished.expiry, id.clone(), running.permit));
        keys.finished.insert(id.clone(), finished);
    }

    /// Cancels the running calls that this request has waited for.
    pub fn cancel(&self, caller: &Caller, request_id: &Json) {
        for running in self.keys.lock().running.values() {
            running.call.cancel_for(caller, request_id);
        }
    }

    /// Her keys stay, so that none of her calls can run twice.
    pub fn forget_results(&self, owner: &Owner) {
        self.keys.lock().replies.retain_of(owner, |_, _| false);
    }

    /// Forgets the keys that have expired.
    pub fn sweep(&self) {
        let keys = &mut *self.keys.lock();
        let now = Instant::now();
        while let Some((expiry, id, _)) = keys.expiries.pop_front_if(|(expiry, ..)| *expiry <= now)
        {
            // A later round under the same key has an entry of its own in `expiries`.
            if keys
                .finished
                .get(&id)
                .is_some_and(|call| call.expiry <= expiry)
            {
                keys.finished.remove(&id);
                keys.replies.remove(&id.caller.owner(), &id);
            }
        }
    }
}

impl Keys {
    fn find(&mut self, key: &IdempotencyKey) -> Option<EarlierCall> {
        if let Some(running) = self.running.get(&key.id) {
            if running.fingerprint != key.fingerprint {
                return Some(EarlierCall::Different);
            }
            return Some(EarlierCall::Running(running.call.clone()));
        }
        let finished = self.finished.get(&key.id)?;
        if finished.fingerprint != key.fingerprint {
            return Some(EarlierCall::Different);
        }
        let reply = self.replies.get(&key.id.caller.owner(), &key.id);
        let result = match (&finished.failure, reply) {
            (Some(failure), _) => Err(failure.clone()),
            (None, Some(reply)) => decode(reply.clone()),
            (None, None) => Err(Failure::new(
                FailureCode::ResultTooLarge,
                Outcome::Unknown,
                "the call has run, but its result is no longer stored",
            )),
        };
        if is_next_round(key, &result) {
            return None;
        }
        Some(EarlierCall::Finished(finished.target.clone(), result))
    }
}

/// Whether the stored result is an `input_required`, and the request is the answer to it.
fn is_next_round(key: &IdempotencyKey, stored: &Result<Reply, Failure>) -> bool {
    let (Some(state), Ok(Reply::Result(result))) = (&key.continues, stored) else {
        return false;
    };
    era::is_input_required(result) && result.str(REQUEST_STATE).unwrap_or_default() == *state
}

fn encode(reply: &Reply) -> Bytes {
    let message = Message::Response {
        id: Json::NULL,
        reply: reply.clone(),
    };
    message.encode(Framing::Bare)
}

fn decode(stored: Bytes) -> Result<Reply, Failure> {
    match Message::parse(stored) {
        Ok(Message::Response { reply, .. }) => Ok(reply),
        _ => Err(Failure::disconnected(
            Outcome::Unknown,
            "the call has run, but its result can't be read again",
        )),
    }
}
