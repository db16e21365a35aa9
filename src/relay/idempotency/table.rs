//! The idempotency keys in use, and the ends of their calls.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{IdempotentCall, Target};
use crate::backend::CallerId;
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Failure, FailureCode, Framing, Json, Message, Outcome, Reply};

const RESULT_LIFE: Duration = Duration::from_secs(600);
const MAX_RESULT_BYTES: usize = 64 << 20;
const MAX_KEYS: usize = 100_000;

pub type Name = (CallerId, String);

pub struct Key {
    pub name: Name,
    pub fingerprint: [u8; 32],
    /// The `requestState`, which may be empty, of a request that answers an `input_required`.
    pub continues: Option<String>,
}

/// What a key that is in use stands for.
pub(in crate::relay) enum Known {
    Running(Arc<IdempotentCall>),
    Finished(Target, Result<Reply, Failure>),
    ForAnotherCall,
}

impl Known {
    pub fn target(&self) -> Option<&Target> {
        match self {
            Self::Running(keyed) => Some(&keyed.target),
            Self::Finished(target, _) => Some(target),
            Self::ForAnotherCall => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    pub running: HashMap<Name, Arc<IdempotentCall>>,
    finished: HashMap<Name, Stored>,
    /// One for each end, oldest first. The first `emptied` of them have lost their result to the bound on bytes.
    expiries: VecDeque<(Instant, Name)>,
    emptied: usize,
    bytes: usize,
}

struct Stored {
    fingerprint: [u8; 32],
    target: Target,
    expiry: Instant,
    /// A reply as text, which takes a tenth of the memory that it does when it is split.
    end: Result<Bytes, Failure>,
}

impl Table {
    pub fn is_full(&self) -> bool {
        self.running.len() + self.expiries.len() >= MAX_KEYS
    }

    /// `None` if the request is to be sent: its key is new, or it is the round that the server has asked for.
    pub fn find(&self, key: &Key) -> Option<Known> {
        match (self.running.get(&key.name), self.finished.get(&key.name)) {
            (Some(running), _) if running.fingerprint == key.fingerprint => {
                Some(Known::Running(running.clone()))
            }
            (None, Some(stored)) if stored.fingerprint == key.fingerprint => {
                match (stored.end(), &key.continues) {
                    (Ok(Reply::Result(result)), Some(state))
                        if era::is_input_required(&result)
                            && result.str(REQUEST_STATE).unwrap_or_default() == *state =>
                    {
                        None
                    }
                    (end, _) => Some(Known::Finished(stored.target.clone(), end)),
                }
            }
            (None, None) => None,
            _ => Some(Known::ForAnotherCall),
        }
    }

    pub fn finish(&mut self, name: Name, call: &IdempotentCall, end: &Result<Reply, Failure>) {
        self.running.remove(&name);
        let end = match end {
            Err(Failure {
                outcome: Outcome::NotSent,
                ..
            }) => return,
            Ok(reply) => Ok(Message::Response {
                id: Json::NULL,
                reply: reply.clone(),
            }
            .encode(Framing::Bare)),
            Err(failure) => Err(failure.clone()),
        };
        let stored = Stored {
            fingerprint: call.fingerprint,
            target: call.target.clone(),
            expiry: Instant::now() + RESULT_LIFE,
            end,
        };
        self.bytes += stored.size();
        self.expiries.push_back((stored.expiry, name.clone()));
        self.bytes -= self
            .finished
            .insert(name, stored)
            .map_or(0, |earlier_round| earlier_round.size());
        // The key itself stays, so that the call still never runs twice.
        while let Some((_, name)) = self
            .expiries
            .get(self.emptied)
            .filter(|_| self.bytes > MAX_RESULT_BYTES)
        {
            if let Some(stored) = self
                .finished
                .get_mut(name)
                .filter(|stored| stored.end.is_ok())
            {
                self.bytes -= stored.size();
                let cause = "the call has run, but its result is no longer stored";
                stored.end = Err(Failure::new(
                    FailureCode::ResultTooLarge,
                    Outcome::Unknown,
                    cause,
                ));
            }
            self.emptied += 1;
        }
    }

    pub fn sweep(&mut self) {
        while let Some((expiry, name)) = self
            .expiries
            .pop_front_if(|(expiry, _)| *expiry <= Instant::now())
        {
            if self
                .finished
                .get(&name)
                .is_some_and(|stored| stored.expiry <= expiry)
            {
                self.bytes -= self
                    .finished
                    .remove(&name)
                    .map_or(0, |stored| stored.size());
            }
            self.emptied = self.emptied.saturating_sub(1);
        }
    }
}

impl Stored {
    fn end(&self) -> Result<Reply, Failure> {
        match Message::parse(self.end.clone()?) {
            Ok(Message::Response { reply, .. }) => Ok(reply),
            _ => Err(Failure::disconnected(
                Outcome::Unknown,
                "the call has run, but its result can't be read again",
            )),
        }
    }

    fn size(&self) -> usize {
        self.end.as_ref().map_or(0, Bytes::len)
    }
}
