//! A client with state between its requests: one that has a legacy session, or a connection of its
//! own.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::known::KnownClient;
use crate::backend::{ServerMessage, ServerRequest};
use crate::pool::Holder;
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Hello, Json, Message, Method, Object, Reply, Request, Revision, RpcError};

const MAX_SUBSCRIPTIONS: usize = 256;
/// A request isn't dropped while its client leaves its messages unread.
const SETTLING_WAIT: Duration = Duration::from_secs(1);
const MAX_EARLY_MESSAGES: usize = 64;
/// A client's capabilities travel in its session id, with every request.
const MAX_CAPABILITY_BYTES: usize = 2048;

/// A digest of each of the four lists, in the order of `ListKind::ALL`.
pub type ListDigests = [u64; 4];

/// What a client has declared: in each request if it is modern, and with `initialize` and
/// `logging/setLevel` if it is legacy.
#[derive(Clone)]
pub struct ClientTerms {
    pub revision: Revision,
    pub capabilities: Json,
    pub log_level: Option<LogLevel>,
}

pub struct Client {
    pub id: u128,
    pub holder: Holder,
    pub(super) calls_in_order: Arc<tokio::sync::Mutex<()>>,
    cancellations: TaskTracker,
    /// From its `initialize`, or else its first modern request.
    hello: ArcSwapOption<Hello>,
    state: Mutex<State>,
}

struct State {
    /// The revision and the capabilities of its `initialize`.
    initialized: Option<(Revision, Json)>,
    log_level: Option<LogLevel>,
    known_as: Option<&'static KnownClient>,
    /// Its requests in flight, with their ids. They are keyed by a serial number, because some
    /// clients use one id twice at once.
    requests: HashMap<u64, (Json, RequestState)>,
    /// Where its answers to server requests go, by the id that it was given.
    awaited_answers: HashMap<u64, oneshot::Sender<Reply>>,
    /// The task that keeps up each of its resource subscriptions, by URI.
    subscriptions: HashMap<String, AbortOnDropHandle<()>>,
    /// Its standing stream, for the messages that belong to no request.
    stream: Option<mpsc::Sender<Box<Message>>>,
    /// Set while its handshake is under way, with what its servers have said meanwhile.
    early: Option<Vec<ServerMessage>>,
    /// The lists as it last knew them.
    known_lists: Option<ListDigests>,
    /// The servers' project folders that its roots have been found to match.
    projects: Vec<Arc<Path>>,
    last_seen: Instant,
}

enum RequestState {
    /// Dropping the sender cancels the request.
    Live {
        _cancel: oneshot::Sender<()>,
    },
    Cancelled {
        _unsettled: TaskTrackerToken,
    },
}

/// Keeps a request where `notifications/cancelled` can find it.
pub struct CancelHandle {
    client: Arc<Client>,
    serial: u64,
    cancelled: oneshot::Receiver<()>,
}

/// Serial numbers start at random, so that an answer to another replica's request, or to that of an
/// earlier process, is not taken for the answer to one of these. Some clients keep ids in 32 bits.
fn next_serial() -> u64 {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| fastrand::u64(1..1 << 30).into());
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Client {
    pub(super) fn new(
        id: u128,
        initialized: Option<(Revision, Json)>,
        known_as: Option<&'static KnownClient>,
    ) -> Arc<Self> {
        let state = State {
            initialized,
            log_level: None,
            known_as,
            requests: HashMap::default(),
            awaited_answers: HashMap::default(),
            subscriptions: HashMap::default(),
            stream: None,
            early: None,
            known_lists: None,
            projects: Vec::new(),
            last_seen: Instant::now(),
        };
        Arc::new(Self {
            id,
            holder: Holder::default(),
            calls_in_order: Arc::default(),
            cancellations: TaskTracker::new(),
            hello: ArcSwapOption::empty(),
            state: Mutex::new(state),
        })
    }

    /// Keeps what the client has declared in its `initialize` request. `is_direct` says that it is
    /// served one server alone.
    pub fn initialize(&self, params: &Object, is_direct: bool) -> Result<(), RpcError> {
        let version = params
            .str("protocolVersion")
            .ok_or_else(|| RpcError::invalid_params("initialize needs a protocolVersion."))?;
        let requested = version.parse().unwrap_or(Revision::LAST_LEGACY);
        let revision = requested.min(Revision::LAST_LEGACY);

        let declared = params.object("capabilities").unwrap_or_default();
        let capabilities = meta::portable_capabilities(declared.into_owned());
        if capabilities.text().len() > MAX_CAPABILITY_BYTES {
            return Err(RpcError::invalid_params(format!(
                "The capabilities are longer than {MAX_CAPABILITY_BYTES} bytes."
            )));
        }
        self.introduce(Hello::read(params, is_direct), revision);
        let client_info = params.get("clientInfo");
        let mut state = self.state.lock();
        state.initialized = Some((revision, capabilities));
        state.known_as = client_info.as_ref().and_then(KnownClient::of);
        Ok(())
    }

    /// A client that has probed first keeps that hello, for which its server may be starting.
    pub(super) fn introduce(&self, new: Hello, revision: Revision) {
        let same = self.known_hello().filter(|it| it.texts() == new.texts());
        let hello = same.unwrap_or_else(|| new.into());
        hello.name_legacy_revision(Some(revision));
        self.hello.store(Some(hello));
    }

    pub(super) fn known_hello(&self) -> Option<Arc<Hello>> {
        self.hello.load_full()
    }

    /// `params` are those of the request that is being served.
    pub(super) fn hello(&self, params: &Object, is_direct: bool) -> Option<Arc<Hello>> {
        let mut hello = self.known_hello();
        if hello.is_none() && meta::has(params, meta::PROTOCOL_VERSION) {
            hello = Some(Hello::read(params, is_direct).into());
            self.hello.store(hello.clone());
        }
        hello
    }

    /// Keeps back what its servers say until [`Client::begin`]. They may be through their handshakes
    /// before the client is through its own.
    pub fn await_handshake(&self) {
        self.state.lock().early = Some(Vec::new());
    }

    /// The client's handshake is over.
    pub fn begin(self: &Arc<Self>) {
        let early = self.state.lock().early.take();
        (early.into_iter().flatten()).for_each(|message| self.send_unsolicited(message));
    }

    /// `None` before the client's `initialize`.
    pub fn terms(&self) -> Option<ClientTerms> {
        let state = self.state.lock();
        let (revision, capabilities) = state.initialized.clone()?;
        Some(ClientTerms {
            revision,
            capabilities,
            log_level: state.log_level,
        })
    }

    pub fn revision(&self) -> Option<Revision> {
        self.terms().map(|terms| terms.revision)
    }

    pub(super) fn known_as(&self) -> Option<&'static KnownClient> {
        self.state.lock().known_as
    }

    pub fn set_log_level(&self, level: LogLevel) {
        self.state.lock().log_level = Some(level);
    }

    /// Makes a request cancellable by its id, for as long as the handle lives.
    pub fn track(self: &Arc<Self>, request_id: &Json) -> CancelHandle {
        let serial = next_serial();
        let (cancel, cancelled) = oneshot::channel();
        let request = (request_id.clone(), RequestState::Live { _cancel: cancel });
        self.state.lock().requests.insert(serial, request);
        CancelHandle {
            client: self.clone(),
            serial,
            cancelled,
        }
    }

    pub fn cancel(&self, request_id: &Json) {
        let requests = &mut self.state.lock().requests;
        for (_, state) in requests.values_mut().filter(|(id, _)| id == request_id) {
            let _unsettled = self.cancellations.token();
            *state = RequestState::Cancelled { _unsettled };
        }
    }

    /// Waits until the requests that it has cancelled have been dropped. With several workers, its
    /// next request could otherwise get ahead of that.
    pub async fn settle_cancellations(&self) {
        if !self.cancellations.is_empty() {
            self.cancellations.close();
            let _ = Box::pin(tokio::time::timeout(
                SETTLING_WAIT,
                self.cancellations.wait(),
            ))
            .await;
        }
    }

    /// Returns the message that puts a server request to this client, and sees to it that the
    /// answer gets back to the server.
    pub fn relay_request(self: &Arc<Self>, mut request: ServerRequest) -> Message {
        let serial = next_serial();
        let (sender, answer) = oneshot::channel();
        self.state.lock().awaited_answers.insert(serial, sender);

        let mut params = std::mem::take(&mut request.params);
        // The legacy era requires an id for a URL elicitation, and the modern era has none.
        if params.str("mode").as_deref() == Some("url") && !params.has("elicitationId") {
            params.set("elicitationId", serial.to_string().as_str());
        }
        let message = Message::Request(Request {
            id: Json::of(&serial),
            method: request.method.clone(),
            params,
        });
        tokio::spawn(self.clone().relay_answer(serial, request, answer));
        message
    }

    /// Passes the client's answer to the server, or tells the client that none is wanted any more.
    async fn relay_answer(
        self: Arc<Self>,
        serial: u64,
        request: ServerRequest,
        answer: oneshot::Receiver<Reply>,
    ) {
        tokio::select! {
            answer = answer => {
                if let Ok(reply) = answer {
                    request.answer(reply);
                }
            }
            () = request.withdrawn() => {
                self.state.lock().awaited_answers.remove(&serial);
                self.send(Message::cancellation(Json::of(&serial)));
            }
        }
    }

    /// Whether a server request of this id is waiting here for the client's answer.
    pub fn is_asked(&self, id: &Json) -> bool {
        id.as_own_id()
            .is_some_and(|serial| self.state.lock().awaited_answers.contains_key(&serial))
    }

    /// Takes the client's answer to a server request.
    pub fn answer(&self, id: &Json, reply: Reply) {
        let Some(serial) = id.as_own_id() else { return };
        let sender = self.state.lock().awaited_answers.remove(&serial);
        if let Some(sender) = sender {
            let _ = sender.send(reply);
        }
    }

    /// Sends a message on the standing stream. If there is none or it is full, a server request
    /// is refused and anything else is dropped.
    pub fn send(&self, message: Message) {
        let serial = match &message {
            Message::Request(request) => request.id.as_own_id(),
            _ => None,
        };
        let mut state = self.state.lock();
        let stream = state.stream.as_ref();
        let is_sent = stream.is_some_and(|stream| stream.try_send(Box::new(message)).is_ok());
        if !is_sent && let Some(serial) = serial {
            state.awaited_answers.remove(&serial);
        }
    }

    /// Passes on what a server has said for this client with no call in flight.
    pub fn send_unsolicited(self: &Arc<Self>, message: ServerMessage) {
        if let Some(early) = &mut self.state.lock().early {
            if early.len() < MAX_EARLY_MESSAGES {
                early.push(message);
            }
            return;
        }
        let Some(terms) = self.terms() else { return };
        match message {
            ServerMessage::Request(request) => {
                if let Some(request) = request.refuse_unless_declared(&terms.capabilities) {
                    self.send(self.relay_request(request));
                }
            }
            ServerMessage::Notification(Method::Log, params)
                if params.decode("level") < terms.log_level => {}
            ServerMessage::Notification(method, params) => {
                self.send(Message::Notification { method, params });
            }
        }
    }

    pub fn is_known_in(&self, project: &Arc<Path>) -> bool {
        self.state.lock().projects.contains(project)
    }

    pub fn mark_known_in(&self, project: &Arc<Path>) {
        let projects = &mut self.state.lock().projects;
        if !projects.contains(project) {
            projects.push(project.clone());
        }
    }

    /// Its roots have changed.
    pub fn forget_projects(&self) {
        self.state.lock().projects.clear();
    }

    /// Sets the standing stream. An earlier one ends.
    pub fn attach(&self, stream: mpsc::Sender<Box<Message>>) {
        self.state.lock().stream = Some(stream);
    }

    /// Notes the lists that the client now knows of, and returns those that it knew before.
    pub fn swap_known_lists(&self, digests: ListDigests) -> Option<ListDigests> {
        self.state.lock().known_lists.replace(digests)
    }

    /// Keeps a subscription's task running until the client unsubscribes or leaves.
    pub fn add_subscription(
        &self,
        uri: String,
        task: AbortOnDropHandle<()>,
    ) -> Result<(), RpcError> {
        let subscriptions = &mut self.state.lock().subscriptions;
        if subscriptions.len() >= MAX_SUBSCRIPTIONS && !subscriptions.contains_key(&uri) {
            let message = format!("A client may have {MAX_SUBSCRIPTIONS} subscriptions.");
            return Err(RpcError::invalid_params(message));
        }
        subscriptions.insert(uri, task);
        Ok(())
    }

    pub fn remove_subscription(&self, uri: &str) {
        self.state.lock().subscriptions.remove(uri);
    }

    pub(super) fn touch(&self) {
        self.state.lock().last_seen = Instant::now();
    }

    /// How long the client has had no request in flight and no stream open. `None` while it has.
    pub(super) fn idle_time(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        // The client is kept long after its stream closes, but the channel need not be.
        state.stream.take_if(|stream| stream.is_closed());
        if !state.requests.is_empty() || state.stream.is_some() {
            state.last_seen = Instant::now();
            return None;
        }
        Some(state.last_seen.elapsed())
    }

    /// The client will send nothing more, so its standing stream and subscriptions end. It may
    /// still read the replies to its requests.
    pub fn close_input(&self) {
        let mut state = self.state.lock();
        state.stream = None;
        state.subscriptions.clear();
    }

    /// The client is gone. Its requests are cancelled, and its open server requests refused.
    pub(super) fn close(&self) {
        self.close_input();
        let mut state = self.state.lock();
        state.awaited_answers.clear();
        state.requests.clear();
    }
}

impl CancelHandle {
    /// Completes when the client cancels the request or leaves. Don't poll it again after that.
    pub async fn cancelled(&mut self) {
        let _ = (&mut self.cancelled).await;
    }
}

impl Drop for CancelHandle {
    fn drop(&mut self) {
        self.client.state.lock().requests.remove(&self.serial);
    }
}
