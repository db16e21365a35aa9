//! The requests in flight on one link, and which of them each message from the server belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::outstanding::{OutstandingWork, Subject};
use super::{CallerContext, CallerId, ServerMessage, ServerRequest};
use crate::wire::{Failure, Json, Method, Object, Outcome, Reply, meta};

/// Notes beyond this many unread ones are dropped. The last place is kept for the reply.
const MAILBOX_SIZE: usize = 256;
const MAX_OPEN_QUESTIONS: usize = 64;

/// Takes what belongs to no request in flight, with the caller that it is known to concern. It must not block.
pub type UnsolicitedHandler = Arc<dyn Fn(ServerMessage, Option<CallerId>) + Send + Sync>;

pub enum Requester {
    /// With the headers that are forwarded for it, which its answers and its cancellation need too.
    Caller(CallerContext, HeaderMap),
    Proxy,
    /// A `subscriptions/listen` request.
    Listener,
    /// No request: it stands for a legacy subscription to this URI.
    Subscriber(String),
}

pub enum Mail {
    ServerMessage(ServerMessage),
    End(Result<Reply, Failure>),
}

/// Whether a request is waiting for a person rather than for the server.
#[derive(Clone, Copy)]
pub enum InputState {
    Asking,
    LastAnswered(Instant),
    NeverAsked,
}

struct Entry {
    requester: Requester,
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

/// A question that has been passed on.
pub struct Asked {
    /// Completes when the answer is no longer wanted.
    pub moot: oneshot::Receiver<()>,
    pub headers: HeaderMap,
}

enum Recipient {
    /// Requests that it names or that have subscribed to it.
    Each(Vec<u64>),
    /// One caller's requests, oldest first and never none.
    Caller(Vec<u64>),
    /// No request in flight: it concerns this caller, or else the client that owns the session, if one does.
    Elsewhere(Option<CallerId>),
    Ambiguous,
}

#[derive(Default)]
struct State {
    last_id: u64,
    entries: BTreeMap<u64, Entry>,
    outstanding: OutstandingWork,
    questions: Vec<Open>,
    heard: u64,
    closed: Option<String>,
}

pub struct MessageRouter {
    state: Mutex<State>,
    on_unsolicited: UnsolicitedHandler,
}

impl MessageRouter {
    pub fn new(on_unsolicited: UnsolicitedHandler) -> Self {
        Self {
            state: Mutex::default(),
            on_unsolicited,
        }
    }

    /// The mailbox of a closed board is closed from the start.
    pub fn enter(&self, requester: Requester) -> (u64, mpsc::Receiver<Mail>) {
        let (mailbox, receiver) = mpsc::channel(MAILBOX_SIZE);
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        if state.closed.is_none() {
            state.entries.insert(
                id,
                Entry {
                    requester,
                    mailbox,
                    last_answered: None,
                },
            );
        }
        (id, receiver)
    }

    /// Removes a request. If it was still unanswered, gives the headers that were forwarded for it.
    pub fn leave(&self, id: u64, outcome: Outcome) -> Option<HeaderMap> {
        self.state
            .lock()
            .give_up(id, outcome)
            .map(|entry| entry.headers())
    }

    /// Ends a request with the transport's failure.
    pub fn fail(&self, id: u64, failure: Failure) {
        if let Some(entry) = self.state.lock().give_up(id, failure.outcome) {
            let _ = entry.mailbox.try_send(Mail::End(Err(failure)));
        }
    }

    /// Ends a request with what the server answered.
    pub fn finish(&self, id: &Json, end: Result<Reply, Failure>) {
        let mut state = self.state.lock();
        state.heard += 1;
        let Some(id) = id.as_serial() else { return };
        let Some(entry) = state.remove(id) else {
            return state.outstanding.finish(id);
        };
        if let (Ok(reply), Some(caller_context)) = (&end, entry.caller_context()) {
            state.outstanding.follow_reply(id, caller_context, reply);
        }
        let _ = entry.mailbox.try_send(Mail::End(end));
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        self.state.lock().entries.contains_key(&id)
    }

    pub fn has_subscriber(&self, uri: &str) -> bool {
        self.state
            .lock()
            .entries
            .values()
            .any(|entry| matches!(&entry.requester, Requester::Subscriber(it) if it == uri))
    }

    pub fn messages_heard(&self) -> u64 {
        self.state.lock().heard
    }

    /// Closes every mailbox. The first cause stands.
    pub fn close(&self, cause: String) {
        let mut state = self.state.lock();
        *state = State {
            closed: state.closed.take().or(Some(cause)),
            ..State::default()
        };
    }

    pub fn why_closed(&self) -> String {
        self.state.lock().closed.clone().unwrap_or_default()
    }

    /// `origin` is the request on whose own HTTP stream the note came.
    pub fn note(&self, method: Method, params: Object, origin: Option<u64>) {
        let mut state = self.state.lock();
        state.heard += 1;
        state.outstanding.follow_status(&params);
        let subscription = meta::get(&params, meta::SUBSCRIPTION_ID)
            .as_ref()
            .and_then(Json::as_serial);
        let recipient = match (&method, subscription) {
            (Method::ToolsChanged | Method::PromptsChanged | Method::ResourcesChanged, _) => {
                Recipient::Elsewhere(None)
            }
            // It comes long after its call, so who is in flight now says nothing.
            (Method::ElicitationComplete, _) => state
                .by_subject(Subject::elicitation(&params), origin)
                .unwrap_or(Recipient::Elsewhere(None)),
            (Method::Cancelled, _) => return state.cancel(params.get("requestId")),
            (Method::Progress, _) => Recipient::Each(
                params
                    .get(meta::PROGRESS_TOKEN)
                    .iter()
                    .filter_map(Json::as_serial)
                    .collect(),
            ),
            (_, Some(id)) => Recipient::Each(vec![id]),
            (Method::ResourceUpdated, None) => {
                Recipient::Each(state.subscribers_of(&params.str("uri").unwrap_or_default()))
            }
            _ => state.recipient(&params, origin),
        };
        match recipient {
            Recipient::Each(ids) => ids.into_iter().for_each(|id| {
                state.post(
                    id,
                    ServerMessage::Notification(method.clone(), params.clone()),
                )
            }),
            Recipient::Caller(ids) => state.post(
                ids[ids.len() - 1],
                ServerMessage::Notification(method, params),
            ),
            Recipient::Elsewhere(caller) => {
                drop(state);
                (self.on_unsolicited)(ServerMessage::Notification(method, params), caller);
            }
            Recipient::Ambiguous => {}
        }
    }

    /// Passes a question on, or refuses it.
    pub fn ask(&self, id: Json, question: ServerRequest, origin: Option<u64>) -> Option<Asked> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.heard += 1;
        if state.questions.len() >= MAX_OPEN_QUESTIONS {
            question.refuse("Too many requests to the client are open.");
            return None;
        }
        let (suspects, concerned) = match state.recipient(&question.params, origin) {
            Recipient::Each(ids) | Recipient::Caller(ids) => (ids, None),
            Recipient::Elsewhere(caller) => (Vec::new(), caller),
            Recipient::Ambiguous => {
                question.refuse(
                    "The proxy can't tell which of this session's callers this request is for.",
                );
                return None;
            }
        };
        let messenger = state.messenger(&suspects);
        let entry = messenger.and_then(|request| Some((request, state.entries.get(&request)?)));
        let headers = entry.map(|(_, entry)| entry.headers()).unwrap_or_default();
        if let Some((request, entry)) = entry
            && let Some((subject, caller_context)) =
                Subject::elicitation(&question.params).zip(entry.caller_context())
        {
            state
                .outstanding
                .begin(subject, request, &caller_context.id);
        }
        let (_is_wanted, moot) = oneshot::channel();
        state.questions.push(Open {
            id,
            suspects,
            messenger,
            _is_wanted,
        });
        match messenger {
            Some(request) => state.post(request, ServerMessage::Request(question)),
            None => {
                drop(guard);
                (self.on_unsolicited)(ServerMessage::Request(question), concerned);
            }
        }
        Some(Asked { moot, headers })
    }

    pub fn answered(&self, id: &Json) {
        let State {
            questions, entries, ..
        } = &mut *self.state.lock();
        for suspect in questions
            .extract_if(.., |open| open.id == *id)
            .flat_map(|open| open.suspects)
        {
            entries
                .entry(suspect)
                .and_modify(|entry| entry.last_answered = Some(Instant::now()));
        }
    }

    pub fn input_state(&self, id: u64) -> InputState {
        let state = self.state.lock();
        if state
            .questions
            .iter()
            .any(|open| open.suspects.contains(&id))
        {
            return InputState::Asking;
        }
        let last_answered = state.entries.get(&id).and_then(|entry| entry.last_answered);
        last_answered.map_or(InputState::NeverAsked, InputState::LastAnswered)
    }
}

impl State {
    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.questions.retain(|open| open.suspects != [id]);
        self.questions
            .iter_mut()
            .for_each(|open| open.suspects.retain(|&suspect| suspect != id));
        self.entries.remove(&id)
    }

    /// The server may go on working on a request that was sent.
    fn give_up(&mut self, id: u64, outcome: Outcome) -> Option<Entry> {
        let entry = self.remove(id)?;
        if let (Outcome::Unknown, Some(caller_context)) = (outcome, entry.caller_context()) {
            self.outstanding.abandon(id, caller_context);
        }
        Some(entry)
    }

    fn post(&self, id: u64, interim: ServerMessage) {
        if let Some(entry) = self
            .entries
            .get(&id)
            .filter(|entry| entry.mailbox.capacity() > 1)
        {
            let _ = entry.mailbox.try_send(Mail::ServerMessage(interim));
        }
    }

    /// The server withdraws a question of its own, or ends a `subscriptions/listen`.
    fn cancel(&mut self, id: Option<Json>) {
        self.questions.retain(|open| Some(&open.id) != id.as_ref());
        let is_listener = |id: &u64| {
            self.entries
                .get(id)
                .is_some_and(|entry| matches!(entry.requester, Requester::Listener))
        };
        if let Some(entry) = id
            .as_ref()
            .and_then(Json::as_serial)
            .filter(is_listener)
            .and_then(|id| self.remove(id))
        {
            let _ = entry.mailbox.try_send(Mail::End(Ok(Reply::empty())));
        }
    }

    /// An update may name a part of the resource that was subscribed to.
    fn subscribers_of(&self, uri: &str) -> Vec<u64> {
        let covers = |whole: &str| {
            uri.strip_prefix(whole.trim_end_matches('/'))
                .is_some_and(|part| part.is_empty() || part.starts_with(['/', '#']))
        };
        let subscribed = self.entries.iter().filter(
            |(_, entry)| matches!(&entry.requester, Requester::Subscriber(it) if covers(it)),
        );
        subscribed.map(|(&id, _)| id).collect()
    }

    /// Never guesses between callers.
    fn recipient(&mut self, params: &Object, origin: Option<u64>) -> Recipient {
        if let Some(recipient) =
            self.by_subject(meta::related_task(params).map(Subject::Task), origin)
        {
            return recipient;
        }
        if self
            .outstanding
            .has_several_callers(callers(&self.entries).map(|(_, caller)| caller))
        {
            return Recipient::Ambiguous;
        }
        let ids: Vec<u64> = callers(&self.entries).map(|(id, _)| id).collect();
        if ids.is_empty() {
            Recipient::Elsewhere(None)
        } else {
            Recipient::Caller(ids)
        }
    }

    /// The caller who began what a message names, or else the request on whose own stream it came.
    fn by_subject(&self, subject: Option<Subject>, origin: Option<u64>) -> Option<Recipient> {
        let Some((_, creator)) = subject.and_then(|subject| self.outstanding.origin_of(&subject))
        else {
            return origin.map(|id| Recipient::Caller(vec![id]));
        };
        let ids: Vec<u64> = callers(&self.entries)
            .filter(|(_, caller)| *caller == creator)
            .map(|(id, _)| id)
            .collect();
        Some(match origin.filter(|id| ids.contains(id)) {
            Some(id) => Recipient::Caller(vec![id]),
            None if ids.is_empty() => Recipient::Elsewhere(Some(creator.clone())),
            None => Recipient::Caller(ids),
        })
    }

    /// Any request of the one caller will do. The best is heard by someone, not yet waiting on a person, and new.
    fn messenger(&self, suspects: &[u64]) -> Option<u64> {
        let is_heard = |id| {
            self.entries
                .get(&id)
                .and_then(Entry::caller_context)
                .is_some_and(|it| it.audience.is_there())
        };
        let is_free = |id| self.questions.iter().all(|open| open.messenger != Some(id));
        suspects
            .iter()
            .copied()
            .max_by_key(|&id| (is_heard(id), is_free(id), id))
    }
}

fn callers(entries: &BTreeMap<u64, Entry>) -> impl Iterator<Item = (u64, &CallerId)> {
    entries
        .iter()
        .filter_map(|(&id, entry)| Some((id, &entry.caller_context()?.id)))
}

impl Entry {
    fn caller_context(&self) -> Option<&CallerContext> {
        if let Requester::Caller(caller_context, _) = &self.requester {
            Some(caller_context)
        } else {
            None
        }
    }

    fn headers(&self) -> HeaderMap {
        if let Requester::Caller(_, headers) = &self.requester {
            headers.clone()
        } else {
            HeaderMap::new()
        }
    }
}
