//! Idempotency keys. A keyed call runs as a task of its own, and its callers only wait for it.

mod table;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use self::table::{Key, Known, Table};
use super::clock::Stop;
use super::job::RequestContext;
use super::recorder::Target;
use super::response::{DRAINING, UNDECLARED};
use super::{Caller, fingerprint};
use crate::backend::{Audience, CallerId, ForwardedHeaders, ServerMessage, ServerRequest};
use crate::catalog::Route;
use crate::telemetry::metrics::Phase;
use crate::wire::era::{INPUT_RESPONSES, REQUEST_STATE};
use crate::wire::{Failure, FailureCode, Json, Object, Outcome, Reply, meta};

const MAX_KEY_BYTES: usize = 256;
/// How many of the requests that have waited for a call can still cancel it.
const MAX_REQUEST_IDS: usize = 16;

#[derive(Default)]
pub(super) struct IdempotentCalls(Mutex<Table>);

pub(super) struct IdempotentCall {
    pub cancelled: CancellationToken,
    fingerprint: [u8; 32],
    target: Target,
    call_timeout: Duration,
    /// What the caller that began it declared, and so what the server may ask.
    capabilities: Json,
    state: watch::Sender<State>,
    /// Whichever waiter holds the lock relays the notes, and shares the questions with the others.
    interims: tokio::sync::Mutex<mpsc::Receiver<ServerMessage>>,
    requests: Mutex<VecDeque<RequestName>>,
    /// Each waiter holds a clone.
    presence: Arc<()>,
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
    /// Numbered from 1. Every waiter is asked, since the one that was asked first may never have heard it.
    questions: Vec<(u64, ServerRequest)>,
    last_question: u64,
    end: Option<Result<Reply, Failure>>,
}

impl IdempotentCall {
    pub fn set_overdue(&self, is_overdue: bool) {
        self.state.send_if_modified(|state| {
            std::mem::replace(&mut state.is_overdue, is_overdue) != is_overdue
        });
    }

    pub fn audience(&self) -> Audience {
        Audience::Waiters(Arc::downgrade(&self.presence))
    }

    fn share(&self, question: ServerRequest) {
        if !question.fits(&self.capabilities) {
            return question.refuse(UNDECLARED);
        }
        self.state.send_modify(|state| {
            state.last_question += 1;
            state.questions.retain(|(_, earlier)| earlier.is_wanted());
            state.questions.push((state.last_question, question));
        });
    }

    /// Its questions are kept here for later waiters, so a client's falling silent doesn't end them.
    async fn refuse_questions_at(&self, draining: &CancellationToken) -> ! {
        draining.cancelled().await;
        self.state.send_modify(|state| {
            state
                .questions
                .drain(..)
                .for_each(|(_, question)| question.refuse(DRAINING))
        });
        std::future::pending().await
    }
}

impl RequestContext {
    pub fn idempotency_key(&self, tool: &str, params: &Object) -> Result<Option<Key>, Reply> {
        let Some(key) = meta::get(params, meta::IDEMPOTENCY_KEY) else {
            return Ok(None);
        };
        let invalid = || {
            Reply::invalid_params(format!(
                "An idempotency key is a string of 1 to {MAX_KEY_BYTES} bytes."
            ))
        };
        let key = key
            .decode::<String>()
            .filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()))
            .ok_or_else(invalid)?;
        let state = params.str(REQUEST_STATE).map(String::from);
        Ok(Some(Key {
            name: (self.caller.lasting_id(), key),
            fingerprint: fingerprint::of_call(tool, params),
            continues: state.or_else(|| params.has(INPUT_RESPONSES).then(String::new)),
        }))
    }

    pub async fn run_keyed(
        &self,
        key: Key,
        route: &Route,
        params: Object,
        forwarded: ForwardedHeaders,
    ) -> Result<Reply, Failure> {
        let known = {
            let table = &mut *self.relay.idempotent_calls.0.lock();
            // Another request with this key may have been admitted meanwhile.
            match table.find(&key) {
                Some(known) => known,
                None if table.is_full() => {
                    let full = Failure::not_sent(
                        FailureCode::Overloaded,
                        "too many idempotency keys are in use",
                    );
                    return Err(full.retry_after(Duration::from_secs(30)));
                }
                None => {
                    let keyed = self.launch(&key, route.clone(), params, forwarded);
                    Known::Running(table.running.entry(key.name).or_insert(keyed).clone())
                }
            }
        };
        self.join(known).await
    }

    pub async fn join(&self, known: Known) -> Result<Reply, Failure> {
        match known {
            Known::Running(keyed) => self.wait_for(&keyed).await,
            Known::Finished(_, end) => end,
            Known::ForAnotherCall => Ok(Reply::invalid_params(
                "This idempotency key has been used with another tool or other arguments.",
            )),
        }
    }

    fn launch(
        &self,
        key: &Key,
        route: Route,
        mut params: Object,
        forwarded: ForwardedHeaders,
    ) -> Arc<IdempotentCall> {
        let (sender, interims) = mpsc::channel(self.interims.max_capacity());
        let (cancelled, state, requests, presence) = Default::default();
        let keyed = Arc::new(IdempotentCall {
            cancelled,
            fingerprint: key.fingerprint,
            target: (&route).into(),
            call_timeout: route.server.config.call_timeout,
            capabilities: self.caller.capabilities.detached(),
            state,
            interims: interims.into(),
            requests,
            presence,
        });
        self.strip_own_meta(&mut params);
        let (relay, caller, id, method) = (
            self.relay.clone(),
            self.caller.clone(),
            self.id.clone(),
            self.method.clone(),
        );
        let (job, running, name) = (
            RequestContext {
                relay,
                caller,
                id,
                method,
                interims: sender,
                span: None,
            },
            keyed.clone(),
            key.name.clone(),
        );
        self.relay.work.spawn(async move {
            let end = tokio::select! {
                end = job.run_tool(&route, params, &forwarded, Some(&running)) => end,
                never = running.refuse_questions_at(&job.relay.draining) => never,
            };
            job.relay
                .idempotent_calls
                .0
                .lock()
                .finish(name, &running, &end);
            running.state.send_modify(|state| state.end = Some(end));
        });
        keyed
    }

    async fn wait_for(&self, keyed: &IdempotentCall) -> Result<Reply, Failure> {
        let _present = keyed.presence.clone();
        {
            let mut requests = keyed.requests.lock();
            requests.push_front(RequestName::new(&self.caller, &self.id));
            requests.truncate(MAX_REQUEST_IDS);
        }
        // Only a waiter that hears the progress or a question has reason to wait past `callTimeout`.
        let is_informed = AtomicBool::new(false);
        let pass_on_notes = async {
            let mut interims = keyed.interims.lock().await;
            is_informed.store(true, Ordering::Relaxed);
            while let Some(interim) = interims.recv().await {
                match interim {
                    ServerMessage::Request(question) => keyed.share(question),
                    note => drop(self.interims.try_send(note)),
                }
            }
            std::future::pending().await
        };
        let pass_on_questions = async {
            let (mut changes, mut asked) = (keyed.state.subscribe(), 0);
            while let Ok(state) = changes.wait_for(|state| state.last_question > asked).await {
                let unasked = state
                    .questions
                    .iter()
                    .filter(|(number, _)| *number > asked)
                    .map(|(_, it)| it);
                for question in
                    unasked.filter(|it| it.is_wanted() && it.fits(&self.caller.capabilities))
                {
                    is_informed.store(true, Ordering::Relaxed);
                    let _ = self
                        .interims
                        .try_send(ServerMessage::Request(question.clone()));
                }
                asked = state.last_question;
            }
            std::future::pending().await
        };
        let timeout = keyed.call_timeout;
        let wait = async {
            let mut state = keyed.state.subscribe();
            let _ =
                tokio::time::timeout(timeout, state.wait_for(|state| state.end.is_some())).await;
            state
                .wait_for(|it| {
                    it.end.is_some() || it.is_overdue || !is_informed.load(Ordering::Relaxed)
                })
                .await
                .ok()?
                .end
                .clone()
        };
        let end = tokio::select! {
            biased;
            never = pass_on_notes => never,
            never = pass_on_questions => never,
            end = wait => end,
        };
        end.unwrap_or_else(|| {
            keyed.target.server.timed_out(Phase::Call);
            let mut failure = Stop::CallTimeout(timeout).failure(Outcome::Unknown);
            failure
                .cause
                .push_str("; the call goes on, and the same idempotency key gets its result");
            Err(failure)
        })
    }
}

impl IdempotentCalls {
    pub fn find(&self, key: &Key) -> Option<Known> {
        self.0.lock().find(key)
    }

    pub fn cancel(&self, caller: &Caller, id: &Json) {
        let request = RequestName::new(caller, id);
        for keyed in self
            .0
            .lock()
            .running
            .values()
            .filter(|keyed| keyed.requests.lock().contains(&request))
        {
            keyed.cancelled.cancel();
        }
    }

    pub fn sweep(&self) {
        self.0.lock().sweep();
    }
}
