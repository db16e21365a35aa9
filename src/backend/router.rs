//! Tracks the requests in flight on one connection, and decides which of them each message from the
//! server belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::outstanding::{OutstandingWork, Subject};
use super::{CallerContext, CallerId, ServerMessage, ServerRequest};
use crate::wire::{Failure, Json, Method, Object, Outcome, Reply, meta};

/// How many unread messages a mailbox holds. Further notifications are dropped, and the last place
/// is kept for the reply.
const MAILBOX_SIZE: usize = 256;
const MAX_OPEN_SERVER_REQUESTS: usize = 64;

/// Receives each message that belongs to no request in flight, with the caller that the message is
/// known to concern. The handler must not block.
pub type UnsolicitedHandler = Arc<dyn Fn(ServerMessage, Option<CallerId>) + Send + Sync>;

/// On whose behalf an entry in the router waits for messages.
pub enum Requester {
    /// A caller, with the headers that are forwarded for its request. Answers to server requests
    /// and the request's cancellation need those headers too.
    Caller(CallerContext, HeaderMap),
    Proxy,
    /// A `subscriptions/listen` request.
    Listener,
    /// A legacy subscription to this URI, which has a mailbox but no request in flight.
    Subscriber(String),
}

/// What arrives in a request's mailbox.
pub enum Mail {
    ServerMessage(ServerMessage),
    End(Result<Reply, Failure>),
}

/// Whether a request is waiting for a person rather than for the server.
#[derive(Clone, Copy)]
pub enum InputState {
    AwaitingAnswer,
    LastAnswered(Instant),
    NeverAsked,
}

/// A request in flight, or a legacy subscription.
struct Entry {
    requester: Requester,
    mailbox: mpsc::Sender<Mail>,
    /// When a server request that this request may have caused was last answered.
    last_answered: Option<Instant>,
}

/// A server request that hasn't been answered.
struct OpenServerRequest {
    id: Json,
    /// The requests that may have caused the server request. Once they have all ended, its answer
    /// is no longer wanted.
    candidates: Vec<u64>,
    /// The candidate whose mailbox the server request was put in.
    carrier: Option<u64>,
    /// Dropping this sender completes [`RoutedRequest::unwanted`].
    _is_wanted: oneshot::Sender<()>,
}

/// A server request that has been passed on.
pub struct RoutedRequest {
    /// Completes when the answer is no longer wanted.
    pub unwanted: oneshot::Receiver<()>,
    /// The forwarded headers to send with the answer.
    pub headers: HeaderMap,
}

/// Whom a message from the server is for.
enum Recipient {
    /// Every request that the message names or that has subscribed to it.
    Each(Vec<u64>),
    /// One caller, with its requests, oldest first. The list is never empty.
    Caller(Vec<u64>),
    /// No request in flight. The message concerns the given caller, or else the client that owns
    /// the session, if there is one.
    Unsolicited(Option<CallerId>),
    /// The message could be for any of several callers.
    Ambiguous,
}

#[derive(Default)]
struct State {
    last_id: u64,
    entries: BTreeMap<u64, Entry>,
    outstanding: OutstandingWork,
    server_requests: Vec<OpenServerRequest>,
    messages_received: u64,
    /// Why the router was closed, or `None` while it is open.
    close_cause: Option<String>,
}

/// Gives each request an id and a mailbox, and puts the server's messages in the right mailboxes.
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

    /// Registers a request, and returns its id and mailbox. If the router is closed, the mailbox is
    /// closed from the start.
    pub fn enter(&self, requester: Requester) -> (u64, mpsc::Receiver<Mail>) {
        let (mailbox, receiver) = mpsc::channel(MAILBOX_SIZE);
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        if state.close_cause.is_none() {
            let entry = Entry {
                requester,
                mailbox,
                last_answered: None,
            };
            state.entries.insert(id, entry);
        }
        (id, receiver)
    }

    /// Removes a request. If the request was still unanswered, returns its forwarded headers.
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
        state.messages_received += 1;
        let Some(id) = id.as_own_id() else { return };
        let Some(entry) = state.remove(id) else {
            state.outstanding.finish(id);
            return;
        };
        if let Ok(reply) = &end
            && let Some(caller_context) = entry.caller_context()
        {
            state.outstanding.follow_reply(id, caller_context, reply);
        }
        let _ = entry.mailbox.try_send(Mail::End(end));
    }

    /// Whether the request `id` is still waiting for its reply.
    pub fn is_waiting(&self, id: u64) -> bool {
        self.state.lock().entries.contains_key(&id)
    }

    /// Whether there is a legacy subscription to exactly this URI.
    pub fn has_subscriber(&self, uri: &str) -> bool {
        self.state
            .lock()
            .entries
            .values()
            .any(|entry| entry.subscribed_uri() == Some(uri))
    }

    /// How many messages from the server have reached the router.
    pub fn messages_received(&self) -> u64 {
        self.state.lock().messages_received
    }

    /// Closes every mailbox. If the router is already closed, the earlier cause is kept.
    pub fn close(&self, cause: String) {
        let mut state = self.state.lock();
        let first_cause = state.close_cause.take().unwrap_or(cause);
        *state = State {
            close_cause: Some(first_cause),
            ..State::default()
        };
    }

    pub fn why_closed(&self) -> String {
        self.state.lock().close_cause.clone().unwrap_or_default()
    }

    /// Routes a notification. `origin` is the request on whose own HTTP stream it arrived.
    pub fn route_notification(&self, method: Method, params: Object, origin: Option<u64>) {
        let mut state = self.state.lock();
        state.messages_received += 1;
        state.outstanding.follow_status(&params);
        if method == Method::Cancelled {
            state.cancel(params.get("requestId"));
            return;
        }
        let recipient = state.notification_recipient(&method, &params, origin);
        match recipient {
            Recipient::Each(ids) => {
                for id in ids {
                    let notification = ServerMessage::Notification(method.clone(), params.clone());
                    state.post(id, notification);
                }
            }
            Recipient::Caller(ids) => {
                let newest = ids[ids.len() - 1];
                state.post(newest, ServerMessage::Notification(method, params));
            }
            Recipient::Unsolicited(caller) => {
                drop(state);
                (self.on_unsolicited)(ServerMessage::Notification(method, params), caller);
            }
            Recipient::Ambiguous => {}
        }
    }

    /// Passes a server request on, or refuses it and returns `None`.
    pub fn route_request(
        &self,
        id: Json,
        server_request: ServerRequest,
        origin: Option<u64>,
    ) -> Option<RoutedRequest> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.messages_received += 1;
        if state.server_requests.len() >= MAX_OPEN_SERVER_REQUESTS {
            server_request.refuse("Too many requests to the client are open.");
            return None;
        }
        let (candidates, concerned_caller) = match state.recipient(&server_request.params, origin) {
            Recipient::Each(ids) | Recipient::Caller(ids) => (ids, None),
            Recipient::Unsolicited(caller) => (Vec::new(), caller),
            Recipient::Ambiguous => {
                server_request.refuse(
                    "The proxy can't tell which of this session's callers this request is for.",
                );
                return None;
            }
        };

        let carrier = state.choose_carrier(&candidates);
        let mut headers = HeaderMap::new();
        if let Some(request) = carrier
            && let Some(entry) = state.entries.get(&request)
        {
            headers = entry.headers();
            if let Some(subject) = Subject::elicitation(&server_request.params)
                && let Some(caller_context) = entry.caller_context()
            {
                state
                    .outstanding
                    .begin(subject, request, &caller_context.id);
            }
        }

        let (is_wanted, unwanted) = oneshot::channel();
        state.server_requests.push(OpenServerRequest {
            id,
            candidates,
            carrier,
            _is_wanted: is_wanted,
        });
        let message = ServerMessage::Request(server_request);
        match carrier {
            Some(request) => state.post(request, message),
            None => {
                drop(guard);
                (self.on_unsolicited)(message, concerned_caller);
            }
        }
        Some(RoutedRequest { unwanted, headers })
    }

    /// Records that the server request `id` has been answered.
    pub fn mark_answered(&self, id: &Json) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let answered = state.server_requests.extract_if(.., |open| open.id == *id);
        for candidate in answered.flat_map(|open| open.candidates) {
            if let Some(entry) = state.entries.get_mut(&candidate) {
                entry.last_answered = Some(Instant::now());
            }
        }
    }

    pub fn input_state(&self, id: u64) -> InputState {
        let state = self.state.lock();
        let is_asking = state
            .server_requests
            .iter()
            .any(|open| open.candidates.contains(&id));
        if is_asking {
            return InputState::AwaitingAnswer;
        }
        let last_answered = state.entries.get(&id).and_then(|entry| entry.last_answered);
        last_answered.map_or(InputState::NeverAsked, InputState::LastAnswered)
    }
}

impl State {
    /// Removes a request, along with the server requests that no other request can have caused.
    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.server_requests.retain(|open| open.candidates != [id]);
        for open in &mut self.server_requests {
            open.candidates.retain(|&candidate| candidate != id);
        }
        self.entries.remove(&id)
    }

    /// Removes a request that got no reply. If the request was sent, the server may go on working
    /// on it, so it is remembered as outstanding.
    fn give_up(&mut self, id: u64, outcome: Outcome) -> Option<Entry> {
        let entry = self.remove(id)?;
        if outcome == Outcome::Unknown
            && let Some(caller_context) = entry.caller_context()
        {
            self.outstanding.abandon(id, caller_context);
        }
        Some(entry)
    }

    /// Puts a message in a request's mailbox, unless that would take the place kept for the reply.
    fn post(&self, id: u64, message: ServerMessage) {
        if let Some(entry) = self.entries.get(&id)
            && entry.mailbox.capacity() > 1
        {
            let _ = entry.mailbox.try_send(Mail::ServerMessage(message));
        }
    }

    /// Handles a cancellation from the server, which either withdraws a server request or ends a
    /// `subscriptions/listen`.
    fn cancel(&mut self, id: Option<Json>) {
        self.server_requests
            .retain(|open| Some(&open.id) != id.as_ref());
        let Some(request) = id.as_ref().and_then(Json::as_own_id) else {
            return;
        };
        let is_listener = self
            .entries
            .get(&request)
            .is_some_and(|entry| matches!(entry.requester, Requester::Listener));
        if is_listener && let Some(entry) = self.remove(request) {
            let _ = entry.mailbox.try_send(Mail::End(Ok(Reply::empty())));
        }
    }

    /// Returns the legacy subscriptions that an update to `uri` concerns. An update may name a part
    /// of the resource that was subscribed to.
    fn subscribers_of(&self, uri: &str) -> Vec<u64> {
        let covers_uri = |subscribed: &str| {
            uri.strip_prefix(subscribed.trim_end_matches('/'))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '#']))
        };
        self.entries
            .iter()
            .filter(|(_, entry)| entry.subscribed_uri().is_some_and(covers_uri))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Decides whom a notification other than a cancellation is for.
    fn notification_recipient(
        &mut self,
        method: &Method,
        params: &Object,
        origin: Option<u64>,
    ) -> Recipient {
        let subscription = meta::get(params, meta::SUBSCRIPTION_ID)
            .as_ref()
            .and_then(Json::as_own_id);
        match (method, subscription) {
            (Method::ToolsChanged | Method::PromptsChanged | Method::ResourcesChanged, _) => {
                Recipient::Unsolicited(None)
            }
            // An elicitation completes long after the call that began it, so the requests now in
            // flight say nothing about whose it is.
            (Method::ElicitationComplete, _) => self
                .recipient_by_subject(Subject::elicitation(params), origin)
                .unwrap_or(Recipient::Unsolicited(None)),
            // `Exchange::start` has replaced the caller's progress token with the request's id.
            (Method::Progress, _) => {
                let token = params.get(meta::PROGRESS_TOKEN);
                Recipient::Each(token.iter().filter_map(Json::as_own_id).collect())
            }
            (_, Some(id)) => Recipient::Each(vec![id]),
            (Method::ResourceUpdated, None) => {
                let uri = params.str("uri").unwrap_or_default();
                Recipient::Each(self.subscribers_of(&uri))
            }
            _ => self.recipient(params, origin),
        }
    }

    /// Decides whom a message that names no request is for, without ever guessing between callers.
    fn recipient(&mut self, params: &Object, origin: Option<u64>) -> Recipient {
        let task = meta::related_task(params).map(Subject::Task);
        if let Some(recipient) = self.recipient_by_subject(task, origin) {
            return recipient;
        }
        let in_flight = callers(&self.entries).map(|(_, caller)| caller);
        if self.outstanding.has_several_callers(in_flight) {
            return Recipient::Ambiguous;
        }
        let ids: Vec<u64> = callers(&self.entries).map(|(id, _)| id).collect();
        if ids.is_empty() {
            Recipient::Unsolicited(None)
        } else {
            Recipient::Caller(ids)
        }
    }

    /// Finds the caller who began the task or elicitation that a message names. If there is none,
    /// falls back to the request on whose own stream the message arrived.
    fn recipient_by_subject(
        &self,
        subject: Option<Subject>,
        origin: Option<u64>,
    ) -> Option<Recipient> {
        let Some((_, creator)) = subject.and_then(|subject| self.outstanding.origin_of(&subject))
        else {
            return origin.map(|id| Recipient::Caller(vec![id]));
        };
        let ids: Vec<u64> = callers(&self.entries)
            .filter(|(_, caller)| *caller == creator)
            .map(|(id, _)| id)
            .collect();
        let recipient = match origin {
            Some(id) if ids.contains(&id) => Recipient::Caller(vec![id]),
            _ if ids.is_empty() => Recipient::Unsolicited(Some(creator.clone())),
            _ => Recipient::Caller(ids),
        };
        Some(recipient)
    }

    /// Chooses the request on which to pass a server request on. The candidates all belong to one
    /// caller, so any will do. In order of importance, the best has an audience, carries no other
    /// server request, and is the newest.
    fn choose_carrier(&self, candidates: &[u64]) -> Option<u64> {
        let has_audience = |id| {
            self.entries
                .get(&id)
                .and_then(Entry::caller_context)
                .is_some_and(|caller_context| caller_context.audience.is_present())
        };
        let is_free = |id| {
            self.server_requests
                .iter()
                .all(|open| open.carrier != Some(id))
        };
        candidates
            .iter()
            .copied()
            .max_by_key(|&id| (has_audience(id), is_free(id), id))
    }
}

/// The requests that callers have in flight, oldest first, each with its caller.
fn callers(entries: &BTreeMap<u64, Entry>) -> impl Iterator<Item = (u64, &CallerId)> {
    entries
        .iter()
        .filter_map(|(&id, entry)| Some((id, &entry.caller_context()?.id)))
}

impl Entry {
    fn caller_context(&self) -> Option<&CallerContext> {
        match &self.requester {
            Requester::Caller(caller_context, _) => Some(caller_context),
            _ => None,
        }
    }

    /// The headers that are forwarded for the request's caller.
    fn headers(&self) -> HeaderMap {
        match &self.requester {
            Requester::Caller(_, headers) => headers.clone(),
            _ => HeaderMap::new(),
        }
    }

    fn subscribed_uri(&self) -> Option<&str> {
        match &self.requester {
            Requester::Subscriber(uri) => Some(uri.as_str()),
            _ => None,
        }
    }
}
