//! Idempotency keys. A keyed call runs as a task of its own, and its callers only wait for it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Caller;
use super::clock::Stop;
use super::fingerprint;
use super::job::Job;
use crate::catalog::Route;
use crate::link::{CallerId, Forwarded, Interim};
use crate::telemetry::metrics::Phase;
use crate::wire::{Code, Failure, Framing, Json, Message, Object, Outcome, Reply, era, meta};

const RESULT_LIFE: Duration = Duration::from_secs(600);
const MAX_RESULT_BYTES: usize = 64 << 20;
const MAX_KEYS: usize = 100_000;
const MAX_KEY_BYTES: usize = 256;
/// How many of the requests that have waited for a call can still cancel it.
const MAX_REQUEST_IDS: usize = 16;

type Name = (CallerId, String);

pub(super) struct Key {
    name: Name,
    fingerprint: [u8; 32],
}

/// What a key that is in use stands for.
pub(super) enum Known {
    Running(Arc<Keyed>),
    Finished(Result<Reply, Failure>),
    ForAnotherCall,
}

#[derive(Default)]
pub(super) struct KeyedCalls(Mutex<Table>);

#[derive(Default)]
struct Table {
    running: HashMap<Name, Arc<Keyed>>,
    finished: HashMap<Name, Stored>,
    /// The finished ones, oldest first. The first `emptied` of them have lost their result to the bound on bytes.
    expiries: VecDeque<(Instant, Name)>,
    emptied: usize,
    bytes: usize,
}

struct Stored {
    fingerprint: [u8; 32],
    /// A reply as text, which takes a tenth of the memory that it does when it is split.
    end: Result<Bytes, Failure>,
}

pub(super) struct Keyed {
    pub cancelled: CancellationToken,
    fingerprint: [u8; 32],
    state: watch::Sender<State>,
    /// Whichever waiter holds the lock relays the notes and questions.
    interims: tokio::sync::Mutex<mpsc::Receiver<Interim>>,
    requests: Mutex<VecDeque<RequestName>>,
}

/// What `notifications/cancelled` names. It carries no scope of its own, so where there is a client, that decides.
#[derive(PartialEq)]
enum RequestName {
    OfClient(u128, Json),
    OfCaller(CallerId, Json),
}

impl RequestName {
    fn new(caller: &Caller, id: &Json) -> Self {
        match &caller.client {
            Some(client) => Self::OfClient(client.id, id.detached()),
            None => Self::OfCaller(caller.id.clone(), id.detached()),
        }
    }
}

#[derive(Default)]
struct State {
    is_overdue: bool,
    end: Option<Result<Reply, Failure>>,
}

impl Keyed {
    pub fn set_overdue(&self, is_overdue: bool) {
        self.state.send_if_modified(|state| std::mem::replace(&mut state.is_overdue, is_overdue) != is_overdue);
    }
}

impl Job {
    pub fn idempotency_key(&self, route: &Route, params: &Object) -> Result<Option<Key>, Reply> {
        let Some(key) = meta::get(params, meta::IDEMPOTENCY_KEY) else { return Ok(None) };
        let invalid =
            || Reply::invalid_params(format!("An idempotency key is a string of 1 to {MAX_KEY_BYTES} bytes."));
        let key = key.decode::<String>().filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len())).ok_or_else(invalid)?;
        Ok(Some(Key {
            name: (self.caller.principal(), key),
            fingerprint: fingerprint::of_call(&route.item.name, params),
        }))
    }

    pub async fn run_keyed(
        &self,
        key: Key,
        route: &Route,
        params: Object,
        forwarded: Forwarded,
    ) -> Result<Reply, Failure> {
        let known = {
            let table = &mut *self.relay.keyed.0.lock();
            // Another request with this key may have been admitted meanwhile.
            match table.find(&key) {
                Some(known) => known,
                None if table.running.len() + table.finished.len() >= MAX_KEYS => {
                    let full = Failure::not_sent(Code::Overloaded, "too many idempotency keys are in use");
                    return Err(full.retry_after(Duration::from_secs(30)));
                }
                None => {
                    let keyed = self.launch(&key, route.clone(), params, forwarded);
                    Known::Running(table.running.entry(key.name).or_insert(keyed).clone())
                }
            }
        };
        self.join(known, route).await
    }

    pub async fn join(&self, known: Known, route: &Route) -> Result<Reply, Failure> {
        match known {
            Known::Running(keyed) => self.wait_for(&keyed, route).await,
            Known::Finished(end) => end,
            Known::ForAnotherCall => {
                Ok(Reply::invalid_params("This idempotency key has been used with another tool or other arguments."))
            }
        }
    }

    fn launch(&self, key: &Key, route: Route, mut params: Object, forwarded: Forwarded) -> Arc<Keyed> {
        let (sender, interims) = mpsc::channel(self.interims.max_capacity());
        let (cancelled, state, requests) = Default::default();
        let keyed =
            Arc::new(Keyed { cancelled, fingerprint: key.fingerprint, state, interims: interims.into(), requests });
        self.strip_own_meta(&mut params);
        let (relay, caller, id, method) =
            (self.relay.clone(), self.caller.clone(), self.id.clone(), self.method.clone());
        let (job, running, name) =
            (Job { relay, caller, id, method, interims: sender, span: None }, keyed.clone(), key.name.clone());
        self.relay.work.spawn(async move {
            let end = job.run_tool(&route, params, &forwarded, Some(&running)).await;
            job.relay.keyed.0.lock().finish(name, running.fingerprint, &end);
            running.state.send_modify(|state| state.end = Some(end));
        });
        keyed
    }

    async fn wait_for(&self, keyed: &Keyed, route: &Route) -> Result<Reply, Failure> {
        {
            let mut requests = keyed.requests.lock();
            requests.push_front(RequestName::new(&self.caller, &self.id));
            requests.truncate(MAX_REQUEST_IDS);
        }
        // Only the waiter that hears the progress and the questions has reason to wait past `callTimeout`.
        let is_informed = AtomicBool::new(false);
        let pass_on = async {
            let mut interims = keyed.interims.lock().await;
            is_informed.store(true, Ordering::Relaxed);
            while let Some(interim) = interims.recv().await {
                let _ = self.interims.try_send(interim);
            }
            std::future::pending().await
        };
        let patience = route.server.config.call_timeout;
        let wait = async {
            let mut state = keyed.state.subscribe();
            let _ = tokio::time::timeout(patience, state.wait_for(|state| state.end.is_some())).await;
            state
                .wait_for(|it| it.end.is_some() || it.is_overdue || !is_informed.load(Ordering::Relaxed))
                .await
                .ok()?
                .end
                .clone()
        };
        let end = tokio::select! {
            biased;
            never = pass_on => never,
            end = wait => end,
        };
        end.unwrap_or_else(|| {
            route.server.metrics.timed_out(Phase::Call);
            let mut failure = Stop::CallTimeout(patience).failure(Outcome::Unknown);
            failure.cause.push_str("; the call goes on, and the same idempotency key gets its result");
            Err(failure)
        })
    }
}

impl KeyedCalls {
    pub fn find(&self, key: &Key) -> Option<Known> {
        self.0.lock().find(key)
    }

    pub fn cancel(&self, caller: &Caller, id: &Json) {
        let request = RequestName::new(caller, id);
        for keyed in self.0.lock().running.values().filter(|keyed| keyed.requests.lock().contains(&request)) {
            keyed.cancelled.cancel();
        }
    }

    pub fn sweep(&self) {
        let table = &mut *self.0.lock();
        while let Some((_, name)) = table.expiries.pop_front_if(|(expiry, _)| *expiry <= Instant::now()) {
            table.bytes -= table.finished.remove(&name).map_or(0, |stored| stored.size());
            table.emptied = table.emptied.saturating_sub(1);
        }
    }
}

impl Table {
    fn find(&self, key: &Key) -> Option<Known> {
        match (self.running.get(&key.name), self.finished.get(&key.name)) {
            (Some(running), _) if running.fingerprint == key.fingerprint => Some(Known::Running(running.clone())),
            (_, Some(stored)) if stored.fingerprint == key.fingerprint => Some(Known::Finished(stored.end())),
            (None, None) => None,
            _ => Some(Known::ForAnotherCall),
        }
    }

    fn finish(&mut self, name: Name, fingerprint: [u8; 32], end: &Result<Reply, Failure>) {
        self.running.remove(&name);
        let end = match end {
            Err(Failure { outcome: Outcome::NotSent, .. }) => return,
            // Not final: the next round comes with the same key.
            Ok(Reply::Result(result)) if era::is_input_required(result) => return,
            Ok(reply) => Ok(Message::Response { id: Json::NULL, reply: reply.clone() }.encode(Framing::Bare)),
            Err(failure) => Err(failure.clone()),
        };
        let stored = Stored { fingerprint, end };
        self.bytes += stored.size();
        self.expiries.push_back((Instant::now() + RESULT_LIFE, name.clone()));
        self.finished.insert(name, stored);
        // The key itself stays, so that the call still never runs twice.
        while let Some((_, name)) = self.expiries.get(self.emptied).filter(|_| self.bytes > MAX_RESULT_BYTES) {
            if let Some(stored) = self.finished.get_mut(name).filter(|stored| stored.end.is_ok()) {
                self.bytes -= stored.size();
                let cause = "the call has run, but its result is no longer stored";
                stored.end = Err(Failure::new(Code::ResultTooLarge, Outcome::Unknown, cause));
            }
            self.emptied += 1;
        }
    }
}

impl Stored {
    fn end(&self) -> Result<Reply, Failure> {
        match Message::parse(self.end.clone()?) {
            Ok(Message::Response { reply, .. }) => Ok(reply),
            _ => Err(Failure::disconnected(Outcome::Unknown, "the call has run, but its result can't be read again")),
        }
    }

    fn size(&self) -> usize {
        self.end.as_ref().map_or(0, Bytes::len)
    }
}
