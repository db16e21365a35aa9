//! The idempotency keys in use, and the results of their calls.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::IdempotentCall;
use super::key::{IdempotencyKey, KeyId};
use crate::catalog::CallTarget;
use crate::relay::client::Caller;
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
    limits: Limits,
    keys: Mutex<Keys>,
}

#[derive(Default)]
struct Keys {
    running: HashMap<KeyId, (Fingerprint, Arc<IdempotentCall>)>,
    finished: HashMap<KeyId, FinishedCall>,
    /// One entry for each time that a call or a round has ended, oldest first.
    expiries: VecDeque<(Instant, KeyId)>,
    /// How many of the first `expiries` have lost their result to the limit on bytes.
    evicted: usize,
    result_bytes: usize,
}

struct FinishedCall {
    fingerprint: Fingerprint,
    target: CallTarget,
    expiry: Instant,
    /// A reply is kept as text, which takes a tenth of the memory of its parsed form.
    result: Result<Bytes, Failure>,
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
        Self {
            limits,
            keys: Mutex::default(),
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
        if keys.running.len() + keys.expiries.len() >= self.limits.max_keys {
            return Claim::TableFull;
        }
        let running = (key.fingerprint, call.clone());
        keys.running.insert(key.id.clone(), running);
        Claim::Granted
    }

    /// Stores the result of a claimed key. A call that was not sent frees its key instead.
    pub fn finish(&self, key: &IdempotencyKey, result: &Result<Reply, Failure>) {
        let mut keys = self.keys.lock();
        let Some((fingerprint, call)) = keys.running.remove(&key.id) else {
            return;
        };
        let result = match result {
            Ok(reply) => Ok(encode(reply)),
            Err(failure) if failure.outcome == Outcome::NotSent => return,
            Err(failure) => Err(failure.clone()),
        };
        let finished = FinishedCall {
            fingerprint,
            target: call.target.clone(),
            expiry: Instant::now() + KEY_TTL,
            result,
        };
        keys.insert_finished(&key.id, finished);
        keys.evict_results(self.limits.max_result_bytes);
    }

    /// Cancels the running calls that this request has waited for.
    pub fn cancel(&self, caller: &Caller, request_id: &Json) {
        for (_, call) in self.keys.lock().running.values() {
            call.cancel_for(caller, request_id);
        }
    }

    /// Forgets the keys that have expired.
    pub fn sweep(&self) {
        let keys = &mut *self.keys.lock();
        let now = Instant::now();
        while let Some((expiry, id)) = keys.expiries.pop_front_if(|(expiry, _)| *expiry <= now) {
            keys.evicted = keys.evicted.saturating_sub(1);
            // A later round under the same key has an entry of its own in `expiries`.
            if let Some(call) = keys.finished.get(&id)
                && call.expiry <= expiry
            {
                keys.result_bytes -= call.size();
                keys.finished.remove(&id);
            }
        }
    }
}

impl Keys {
    fn find(&self, key: &IdempotencyKey) -> Option<EarlierCall> {
        if let Some((fingerprint, call)) = self.running.get(&key.id) {
            if *fingerprint != key.fingerprint {
                return Some(EarlierCall::Different);
            }
            return Some(EarlierCall::Running(call.clone()));
        }
        let finished = self.finished.get(&key.id)?;
        if finished.fingerprint != key.fingerprint {
            return Some(EarlierCall::Different);
        }
        let result = finished.result.clone().and_then(decode);
        if is_next_round(key, &result) {
            return None;
        }
        Some(EarlierCall::Finished(finished.target.clone(), result))
    }

    fn insert_finished(&mut self, id: &KeyId, call: FinishedCall) {
        self.result_bytes += call.size();
        self.expiries.push_back((call.expiry, id.clone()));
        if let Some(earlier_round) = self.finished.insert(id.clone(), call) {
            self.result_bytes -= earlier_round.size();
        }
    }

    /// Drops the oldest results. Their keys stay, so that those calls still never run twice.
    fn evict_results(&mut self, max_bytes: usize) {
        while self.result_bytes > max_bytes
            && let Some((_, id)) = self.expiries.get(self.evicted)
        {
            if let Some(call) = self.finished.get_mut(id)
                && call.result.is_ok()
            {
                self.result_bytes -= call.size();
                call.result = Err(Failure::new(
                    FailureCode::ResultTooLarge,
                    Outcome::Unknown,
                    "the call has run, but its result is no longer stored",
                ));
            }
            self.evicted += 1;
        }
    }
}

impl FinishedCall {
    fn size(&self) -> usize {
        self.result.as_ref().map_or(0, Bytes::len)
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
