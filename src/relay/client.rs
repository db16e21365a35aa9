//! A client that is more than its requests: one with a legacy session, or with a connection of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::caller::ClientTerms;
use crate::backend::{ServerMessage, ServerRequest};
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Json, Message, Method, Object, Reply, Request, Revision};

const MAX_SUBSCRIPTIONS: usize = 256;

pub struct Client {
    pub id: u128,
    state: Mutex<State>,
}

struct State {
    /// What its `initialize` said.
    greeting: Option<(Revision, Json)>,
    log_level: Option<LogLevel>,
    /// By serial number, because some clients use one id twice at once. Dropping the sender cancels.
    requests: HashMap<u64, (Json, oneshot::Sender<()>)>,
    questions: HashMap<u64, oneshot::Sender<Reply>>,
    subscriptions: HashMap<String, AbortOnDropHandle<()>>,
    /// Where messages go that belong to no request.
    stream: Option<mpsc::Sender<Message>>,
    /// Digests of the lists as it last knew them.
    known_lists: Option<[u64; 4]>,
    last_seen: Instant,
}

/// A request that `notifications/cancelled` can reach.
pub(super) struct Cancellable {
    client: Arc<Client>,
    serial: u64,
    pub cancelled: oneshot::Receiver<()>,
}

fn serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(1);
    LAST.fetch_add(1, Ordering::Relaxed)
}

impl Client {
    pub(super) fn new(id: u128, greeting: Option<(Revision, Json)>) -> Arc<Self> {
        let (requests, questions, subscriptions) = Default::default();
        let last_seen = Instant::now();
        let state = State {
            greeting,
            log_level: None,
            requests,
            questions,
            subscriptions,
            stream: None,
            known_lists: None,
            last_seen,
        };
        Arc::new(Self {
            id,
            state: Mutex::new(state),
        })
    }

    /// Takes the terms of an `initialize` request.
    pub fn initialize(&self, params: &Object) -> Result<(), Reply> {
        // They travel in every request's session id.
        const MAX_CAPABILITY_BYTES: usize = 2048;
        let version = params
            .str("protocolVersion")
            .ok_or_else(|| Reply::invalid_params("initialize needs a protocolVersion."))?;
        let revision = version
            .parse()
            .unwrap_or(Revision::LAST_LEGACY)
            .min(Revision::LAST_LEGACY);
        let capabilities = meta::portable_capabilities(
            params
                .object("capabilities")
                .unwrap_or_default()
                .into_owned(),
        );
        if capabilities.text().len() > MAX_CAPABILITY_BYTES {
            return Err(Reply::invalid_params(format!(
                "The capabilities are longer than {MAX_CAPABILITY_BYTES} bytes."
            )));
        }
        self.state.lock().greeting = Some((revision, capabilities));
        Ok(())
    }

    /// `None` before its `initialize`.
    pub(super) fn terms(&self) -> Option<ClientTerms> {
        let state = self.state.lock();
        state
            .greeting
            .clone()
            .map(|(revision, capabilities)| ClientTerms {
                revision,
                capabilities,
                log_level: state.log_level,
            })
    }

    pub fn revision(&self) -> Option<Revision> {
        self.terms().map(|declared| declared.revision)
    }

    pub(super) fn has_roots(&self) -> bool {
        self.terms().is_some_and(|it| {
            meta::can_answer(&it.capabilities, &Method::ListRoots, &Object::default())
        })
    }

    pub(super) fn set_log_level(&self, level: LogLevel) {
        self.state.lock().log_level = Some(level);
    }

    pub(super) fn track(self: &Arc<Self>, id: &Json) -> Cancellable {
        let ((cancel, cancelled), serial) = (oneshot::channel(), serial());
        self.state
            .lock()
            .requests
            .insert(serial, (id.clone(), cancel));
        Cancellable {
            client: self.clone(),
            serial,
            cancelled,
        }
    }

    pub(super) fn cancel(&self, id: &Json) {
        self.state
            .lock()
            .requests
            .retain(|_, (theirs, _)| theirs != id);
    }

    /// Turns a question into a request for this client, and sees to it that the answer gets back.
    pub(super) fn ask(self: &Arc<Self>, mut question: ServerRequest) -> Message {
        let ((answer, answered), number) = (oneshot::channel(), serial());
        self.state.lock().questions.insert(number, answer);
        let (id, mut params) = (Json::of(&number), std::mem::take(&mut question.params));
        if params.str("mode").as_deref() == Some("url") && !params.has("elicitationId") {
            params.set("elicitationId", number.to_string().as_str());
        }
        let (client, request) = (
            self.clone(),
            Request {
                id: id.clone(),
                method: question.method.clone(),
                params,
            },
        );
        tokio::spawn(async move {
            tokio::select! {
                reply = answered => if let Ok(reply) = reply { question.answer(reply) },
                () = question.withdrawn() => {
                    client.state.lock().questions.remove(&number);
                    client.send(Message::Notification { method: Method::Cancelled, params: Object::default().with("requestId", id) });
                }
            }
        });
        Message::Request(request)
    }

    pub fn answer(&self, id: &Json, reply: Reply) {
        if let Some(answer) = id
            .as_own_id()
            .and_then(|number| self.state.lock().questions.remove(&number))
        {
            let _ = answer.send(reply);
        }
    }

    /// Sends on its standing stream. A question that can't be sent is refused; anything else is dropped.
    pub fn send(&self, message: Message) {
        let mut state = self.state.lock();
        let question = if let Message::Request(request) = &message {
            request.id.as_own_id()
        } else {
            None
        };
        if state
            .stream
            .as_ref()
            .is_none_or(|stream| stream.try_send(message).is_err())
        {
            state
                .questions
                .retain(|number, _| Some(*number) != question);
        }
    }

    /// Passes on what a session said for it with no call in flight.
    pub(super) fn hear(self: &Arc<Self>, interim: ServerMessage) {
        let Some(ClientTerms {
            capabilities,
            log_level: least,
            ..
        }) = self.terms()
        else {
            return;
        };
        match interim {
            ServerMessage::Request(it) if it.fits(&capabilities) => self.send(self.ask(it)),
            ServerMessage::Request(question) => question.refuse(super::response::UNDECLARED),
            ServerMessage::Notification(Method::Log, params) if params.decode("level") < least => {}
            ServerMessage::Notification(method, params) => {
                self.send(Message::Notification { method, params })
            }
        }
    }

    /// A new standing stream replaces the old one, which then ends.
    pub fn attach(&self, stream: mpsc::Sender<Message>) {
        self.state.lock().stream = Some(stream);
    }

    pub(super) fn swap_known_lists(&self, digests: [u64; 4]) -> Option<[u64; 4]> {
        self.state.lock().known_lists.replace(digests)
    }

    pub(super) fn keep_subscription(
        &self,
        uri: String,
        keeper: AbortOnDropHandle<()>,
    ) -> Result<(), Reply> {
        let subscriptions = &mut self.state.lock().subscriptions;
        if subscriptions.len() >= MAX_SUBSCRIPTIONS && !subscriptions.contains_key(&uri) {
            return Err(Reply::invalid_params(format!(
                "A client may have {MAX_SUBSCRIPTIONS} subscriptions."
            )));
        }
        subscriptions.insert(uri, keeper);
        Ok(())
    }

    pub(super) fn unsubscribe(&self, uri: &str) {
        self.state.lock().subscriptions.remove(uri);
    }

    pub(super) fn touch(&self) {
        self.state.lock().last_seen = Instant::now();
    }

    /// How long it has had no request in flight and no stream open.
    pub(super) fn idle_time(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        if !state.requests.is_empty()
            || state
                .stream
                .as_ref()
                .is_some_and(|stream| !stream.is_closed())
        {
            state.last_seen = Instant::now();
            return None;
        }
        Some(state.last_seen.elapsed())
    }

    /// It can answer nothing any more, though it may still read replies.
    pub fn close_input(&self) {
        let mut state = self.state.lock();
        state.stream = None;
        state.questions.clear();
        state.subscriptions.clear();
    }

    pub(super) fn close(&self) {
        self.close_input();
        self.state.lock().requests.clear();
    }
}

impl Drop for Cancellable {
    fn drop(&mut self) {
        self.client.state.lock().requests.remove(&self.serial);
    }
}
