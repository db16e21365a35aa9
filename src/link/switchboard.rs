//! The requests in flight on one link, and which of them each message from the server belongs to.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::{Interim, Question};
use crate::wire::{Failure, Json, Method, Object, Reply, meta};

/// Notes beyond this many unread ones are dropped. The last place is kept for the reply.
const MAILBOX_SIZE: usize = 256;
const MAX_ABANDONED: usize = 1024;
const MAX_OPEN_QUESTIONS: usize = 64;

/// Tells callers apart, and says nothing else about them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallerId {
    pub credential: Option<Arc<str>>,
    pub profile: Arc<str>,
    pub user: Arc<str>,
    pub thread: Arc<str>,
    /// Each legacy client is a caller of its own.
    pub client: Option<u128>,
}

pub enum Party {
    /// With how long the request may live on at the server once it is abandoned.
    Caller(CallerId, Duration),
    Proxy,
    /// A `subscriptions/listen` request.
    Listener,
    /// No request: it stands for a legacy subscription to this URI.
    Subscriber(String),
}

pub enum Mail {
    Interim(Interim),
    End(Result<Reply, Failure>),
}

/// Whether a request is waiting for a person rather than for the server.
#[derive(Clone, Copy)]
pub enum Attention {
    Asking,
    LastAnswered(Instant),
    NeverAsked,
}

struct Entry {
    party: Party,
    mailbox: mpsc::Sender<Mail>,
    last_answered: Option<Instant>,
}

/// A question from the server that hasn't been answered.
struct Open {
    id: Json,
    /// The requests that may have raised it. It is moot once they have all ended.
    suspects: Vec<u64>,
    /// The one of them on which it was passed on.
    messenger: Option<u64>,
    _is_wanted: oneshot::Sender<()>,
}

enum Addressee {
    /// Requests that it names or that have subscribed to it.
    Each(Vec<u64>),
    /// One caller's requests, oldest first and never none.
    Caller(Vec<u64>),
    /// No caller is in flight, so it is for the client that owns the session, if one does.
    Owner,
    Ambiguous,
}

#[derive(Default)]
struct State {
    last_id: u64,
    entries: BTreeMap<u64, Entry>,
    /// Requests given up but not answered: the server may still ask or log on their behalf.
    abandoned: BTreeMap<u64, (CallerId, Instant)>,
    /// Who created each task, oldest first.
    tasks: VecDeque<(String, CallerId)>,
    /// Until then nothing can be attributed, because `abandoned` overflowed.
    muddled_until: Option<Instant>,
    questions: Vec<Open>,
    heard: u64,
    closed: Option<String>,
}

pub struct Switchboard {
    state: Mutex<State>,
    /// Takes list changes, and whatever is for the session's owner. It must not block.
    unprompted: Arc<dyn Fn(Interim) + Send + Sync>,
}

impl Switchboard {
    pub fn new(unprompted: Arc<dyn Fn(Interim) + Send + Sync>) -> Self {
        Self { state: Mutex::default(), unprompted }
    }

    /// The mailbox of a closed board is closed from the start.
    pub fn enter(&self, party: Party) -> (u64, mpsc::Receiver<Mail>) {
        let (mailbox, receiver) = mpsc::channel(MAILBOX_SIZE);
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        if state.closed.is_none() {
            state.entries.insert(id, Entry { party, mailbox, last_answered: None });
        }
        (id, receiver)
    }

    /// Removes a request. True if it was still unanswered.
    pub fn leave(&self, id: u64, was_sent: bool) -> bool {
        let mut state = self.state.lock();
        let Some(entry) = state.remove(id) else { return false };
        if was_sent {
            state.abandon(id, entry.party);
        }
        true
    }

    /// Ends a request with the transport's failure. The server may still be working on it.
    pub fn fail(&self, id: u64, failure: Failure) {
        let mut state = self.state.lock();
        if let Some(entry) = state.remove(id) {
            if failure.outcome == crate::wire::Outcome::Unknown {
                state.abandon(id, entry.party);
            }
            let _ = entry.mailbox.try_send(Mail::End(Err(failure)));
        }
    }

    /// Ends a request with what the server answered.
    pub fn finish(&self, id: &Json, end: Result<Reply, Failure>) {
        let mut state = self.state.lock();
        state.heard += 1;
        let Some(id) = id.as_serial() else { return };
        let Some(entry) = state.remove(id) else {
            state.abandoned.remove(&id);
            return;
        };
        if let (Ok(Reply::Result(result)), Party::Caller(caller, _)) = (&end, &entry.party)
            && let Some(task) = meta::created_task(result)
        {
            state.tasks.push_back((task, caller.clone()));
            if state.tasks.len() > MAX_ABANDONED {
                state.tasks.pop_front();
            }
            // The server goes on working for this caller, as it may for one that has given up.
            state.abandon(id, entry.party);
        }
        let _ = entry.mailbox.try_send(Mail::End(end));
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        self.state.lock().entries.contains_key(&id)
    }

    pub fn has_subscriber(&self, uri: &str) -> bool {
        self.state.lock().entries.values().any(|entry| matches!(&entry.party, Party::Subscriber(it) if it == uri))
    }

    pub fn messages_heard(&self) -> u64 {
        self.state.lock().heard
    }

    /// Closes every mailbox. The first cause stands.
    pub fn close(&self, cause: String) {
        let mut state = self.state.lock();
        *state = State { closed: state.closed.take().or(Some(cause)), ..State::default() };
    }

    pub fn why_closed(&self) -> String {
        self.state.lock().closed.clone().unwrap_or_default()
    }

    /// `origin` is the request on whose own HTTP stream the note came.
    pub fn note(&self, method: Method, params: Object, origin: Option<u64>) {
        let mut state = self.state.lock();
        state.heard += 1;
        let subscription = meta::get(&params, meta::SUBSCRIPTION_ID).as_ref().and_then(Json::as_serial);
        let addressee = match (&method, subscription) {
            (Method::ToolsChanged | Method::PromptsChanged | Method::ResourcesChanged, _) => Addressee::Owner,
            (Method::Cancelled, _) => return state.cancel(params.get("requestId")),
            (Method::Progress, _) => {
                Addressee::Each(params.get(meta::PROGRESS_TOKEN).iter().filter_map(Json::as_serial).collect())
            }
            (_, Some(id)) => Addressee::Each(vec![id]),
            (Method::ResourceUpdated, None) => {
                Addressee::Each(state.subscribers_of(&params.str("uri").unwrap_or_default()))
            }
            _ => state.addressee(&params, origin),
        };
        match addressee {
            Addressee::Each(ids) => {
                ids.into_iter().for_each(|id| state.post(id, Interim::Note(method.clone(), params.clone())))
            }
            Addressee::Caller(ids) => state.post(ids[ids.len() - 1], Interim::Note(method, params)),
            Addressee::Owner => {
                drop(state);
                (self.unprompted)(Interim::Note(method, params));
            }
            Addressee::Ambiguous => {}
        }
    }

    /// Passes a question on, or refuses it. The receiver completes when the question has become moot.
    pub fn ask(&self, id: Json, question: Question, origin: Option<u64>) -> Option<oneshot::Receiver<()>> {
        let mut state = self.state.lock();
        state.heard += 1;
        if state.questions.len() >= MAX_OPEN_QUESTIONS {
            question.refuse("Too many requests to the client are open.");
            return None;
        }
        let suspects = match state.addressee(&question.params, origin) {
            Addressee::Each(ids) | Addressee::Caller(ids) => ids,
            Addressee::Owner => Vec::new(),
            Addressee::Ambiguous => {
                question.refuse("The proxy can't tell which of this session's callers this request is for.");
                return None;
            }
        };
        // Any request of the one caller will do as the messenger. One that isn't yet waiting on a person is best.
        let is_free = |id: &&u64| state.questions.iter().all(|open| open.messenger != Some(**id));
        let messenger = suspects.iter().rev().find(is_free).or(suspects.last()).copied();
        let (_is_wanted, moot) = oneshot::channel();
        state.questions.push(Open { id, suspects, messenger, _is_wanted });
        match messenger {
            Some(request) => state.post(request, Interim::Question(question)),
            None => {
                drop(state);
                (self.unprompted)(Interim::Question(question));
            }
        }
        Some(moot)
    }

    pub fn answered(&self, id: &Json) {
        let State { questions, entries, .. } = &mut *self.state.lock();
        for suspect in questions.extract_if(.., |open| open.id == *id).flat_map(|open| open.suspects) {
            entries.entry(suspect).and_modify(|entry| entry.last_answered = Some(Instant::now()));
        }
    }

    pub fn attention(&self, id: u64) -> Attention {
        let state = self.state.lock();
        if state.questions.iter().any(|open| open.suspects.contains(&id)) {
            return Attention::Asking;
        }
        let last_answered = state.entries.get(&id).and_then(|entry| entry.last_answered);
        last_answered.map_or(Attention::NeverAsked, Attention::LastAnswered)
    }
}

impl State {
    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.questions.retain(|open| open.suspects != [id]);
        self.questions.iter_mut().for_each(|open| open.suspects.retain(|&suspect| suspect != id));
        self.entries.remove(&id)
    }

    fn abandon(&mut self, id: u64, party: Party) {
        let Party::Caller(caller, linger) = party else { return };
        self.abandoned.insert(id, (caller, Instant::now() + linger));
        if self.abandoned.len() > MAX_ABANDONED {
            self.muddled_until = self.muddled_until.max(self.abandoned.pop_first().map(|(_, (_, until))| until));
        }
    }

    fn post(&self, id: u64, interim: Interim) {
        if let Some(entry) = self.entries.get(&id).filter(|entry| entry.mailbox.capacity() > 1) {
            let _ = entry.mailbox.try_send(Mail::Interim(interim));
        }
    }

    /// The server withdraws a question of its own, or ends a `subscriptions/listen`.
    fn cancel(&mut self, id: Option<Json>) {
        self.questions.retain(|open| Some(&open.id) != id.as_ref());
        let is_listener = |id: &u64| self.entries.get(id).is_some_and(|entry| matches!(entry.party, Party::Listener));
        if let Some(entry) = id.as_ref().and_then(Json::as_serial).filter(is_listener).and_then(|id| self.remove(id)) {
            let _ = entry.mailbox.try_send(Mail::End(Ok(Reply::empty())));
        }
    }

    /// An update may name a part of the resource that was subscribed to.
    fn subscribers_of(&self, uri: &str) -> Vec<u64> {
        let covers = |whole: &str| {
            uri.strip_prefix(whole.trim_end_matches('/'))
                .is_some_and(|part| part.is_empty() || part.starts_with(['/', '#']))
        };
        let subscribed =
            self.entries.iter().filter(|(_, entry)| matches!(&entry.party, Party::Subscriber(it) if covers(it)));
        subscribed.map(|(&id, _)| id).collect()
    }

    /// Never guesses between callers.
    fn addressee(&mut self, params: &Object, origin: Option<u64>) -> Addressee {
        let now = Instant::now();
        self.abandoned.retain(|_, (_, until)| *until > now);
        let live = self.entries.iter().filter_map(|(&id, entry)| match &entry.party {
            Party::Caller(caller, _) => Some((id, caller)),
            _ => None,
        });
        let creator = meta::related_task(params).and_then(|id| self.tasks.iter().rev().find(|(task, _)| *task == id));
        let ids: Vec<u64> = match (creator, origin) {
            (Some((_, creator)), _) => live.filter(|(_, caller)| *caller == creator).map(|(id, _)| id).collect(),
            (None, Some(id)) => vec![id],
            (None, None) => {
                let mut callers = live.clone().map(|(_, it)| it).chain(self.abandoned.values().map(|(it, _)| it));
                let first = callers.next();
                if self.muddled_until > Some(now) || callers.any(|other| Some(other) != first) {
                    return Addressee::Ambiguous;
                }
                live.map(|(id, _)| id).collect()
            }
        };
        match origin.filter(|id| ids.contains(id)) {
            Some(id) => Addressee::Caller(vec![id]),
            None if ids.is_empty() => Addressee::Owner,
            None => Addressee::Caller(ids),
        }
    }
}
