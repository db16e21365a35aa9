//! The JSON-RPC layer of a connection.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::incoming::{self, Salvage};
use super::router::{MessageRouter, RoutedRequest};
use super::{
    Access, ConnectOptions, Connector, Credentials, Roots, ServerMessage, ServerRequest,
    capabilities,
};
use crate::scope::Scope;
use crate::wire::{
    Era, ErrorCode, Failure, Frame, Hello, Json, Message, Method, Object, Outcome, Priority, Reply,
    Request, Reservation, SendSlot, era, meta,
};

/// How many notifications and answers may be on their way to one server. More are dropped.
const MAX_DETACHED_SENDS: usize = 1024;
const DETACHED_SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// How long such a message still gets once the connection closes, so that a cancellation arrives.
const CLOSING_GRACE: Duration = Duration::from_secs(1);

/// What is left to do for a message once it is queued. It must be polled to make progress.
pub type Delivery = BoxFuture<'static, Result<(), Failure>>;

/// A way to get messages to a server. What the server sends goes to [`RpcClient::receive`].
pub trait Transport: Send + Sync {
    fn kind(&self) -> TransportKind;

    /// Encodes and queues a message. `request` is its id, if a mailbox waits for the reply.
    fn send(
        self: Arc<Self>,
        rpc: &Arc<RpcClient>,
        message: &Message,
        credentials: Credentials,
        request: Option<u64>,
    ) -> (SendSlot, Option<Delivery>);

    /// Drops what it keeps for the chosen ones among the scopes that share it.
    fn forget_scopes(&self, _: &dyn Fn(&Scope) -> bool) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TransportKind {
    Stdio { pid: Option<u32> },
    Http(Era),
}

/// Carries messages to and from one server, before and after its handshake.
///
/// It owns every task of the connection, and ends in two steps. Once it is *lost*, it takes no new
/// requests, but those with an HTTP stream of their own may still get their replies. Once it is
/// *closed*, every request has failed or ended, and so have the tasks and the process.
pub struct RpcClient {
    pub router: MessageRouter,
    pub connector: Arc<Connector>,
    /// For the messages that belong to no request, such as pings. A session may outlast the token
    /// that opened it, so this follows the latest request. No request's own message uses it.
    pub upkeep_access: ArcSwapOption<Access>,
    /// The client capabilities that the proxy declares.
    pub capabilities: Json,
    /// Whom the server is told that it speaks with.
    pub client_info: Json,
    /// Set if its owner is served this server alone, and so gets any request that the server makes.
    pub direct_owner: Option<Arc<Hello>>,
    /// How its process has ended, if that was not the proxy's doing.
    pub crash: OnceLock<String>,
    /// Set if the session's owner has roots, or its project stands for them.
    pub roots: Option<Box<Roots>>,
    /// Cancelled when the connection's tasks are to end.
    pub closing: CancellationToken,
    pub transport: Arc<dyn Transport>,
    opened: Instant,
    lost: CancellationToken,
    tasks: TaskTracker,
    detached_sends: Arc<Semaphore>,
    /// The log span of the session, which the connection's tasks run in.
    span: tracing::Span,
}

impl RpcClient {
    pub fn new(
        connector: &Arc<Connector>,
        options: &ConnectOptions,
        transport: Arc<dyn Transport>,
    ) -> Arc<Self> {
        let closing = CancellationToken::new();
        let owner = options.owner.as_deref();
        let roots = match options.project_roots() {
            Some(known) => Some(Roots::known(known)),
            None => owner
                .is_some_and(|it| meta::has_roots(&it.capabilities))
                .then(Roots::default),
        };
        let client_info = owner.and_then(|it| it.info.clone());
        let direct_owner = options.owner.clone().filter(|it| it.is_direct);
        let router = MessageRouter::new(options.on_unsolicited.clone());
        if direct_owner.is_some() {
            router.keep_questions();
        }
        Arc::new(Self {
            capabilities: capabilities::to_declare(connector, options),
            client_info: client_info.unwrap_or_else(|| Json::of(&crate::wire::identity())),
            direct_owner,
            crash: OnceLock::new(),
            roots: roots.map(Box::new),
            router,
            connector: connector.clone(),
            upkeep_access: options.access.clone().into(),
            opened: Instant::now(),
            lost: closing.child_token(),
            closing,
            transport,
            tasks: TaskTracker::new(),
            detached_sends: Arc::new(Semaphore::new(MAX_DETACHED_SENDS)),
            span: tracing::Span::current(),
        })
    }

    /// Makes the params of one of the proxy's own requests modern.
    pub fn modern_params(&self, mut params: Object) -> Object {
        let (capabilities, info) = (&self.capabilities, &self.client_info);
        era::adapt_request(&mut params, Era::Modern, capabilities, info, None);
        params
    }

    /// Has the session's own messages go with `access` from now on.
    pub fn keep_up_with(&self, access: &Arc<Access>) {
        // It seldom changes, and a load costs a fraction of a store.
        let current = self.upkeep_access.load();
        if !current.as_ref().is_some_and(|it| Arc::ptr_eq(it, access)) {
            self.upkeep_access.store(Some(access.clone()));
        }
    }

    /// The access that a message with these credentials is sent with.
    pub fn access_for(&self, credentials: &Credentials) -> Option<Arc<Access>> {
        let own = credentials.access.clone();
        own.or_else(|| self.upkeep_access.load_full())
    }

    pub fn mask_secrets(&self, credentials: &Credentials, text: &str) -> String {
        let access = self.access_for(credentials);
        self.connector.mask_secrets(access.as_deref(), text)
    }

    /// Runs a task that both [`RpcClient::close`] and the proxy's shutdown wait for.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let task = self.tasks.track_future(task.instrument(self.span.clone()));
        self.connector.services.tasks.spawn(task)
    }

    /// Hands a message to the transport. `request` is its id, if a mailbox waits for the reply.
    pub fn deliver(
        self: &Arc<Self>,
        message: &Message,
        credentials: Credentials,
        request: Option<u64>,
    ) -> (SendSlot, Option<Delivery>) {
        if request.is_some() && self.is_lost() {
            let failure = Failure::session_lost("the connection was lost");
            let delivery = Box::pin(std::future::ready(Err(failure)));
            return (SendSlot::withdrawn(), Some(delivery));
        }
        self.transport
            .clone()
            .send(self, message, credentials, request)
    }

    /// Sends a message that nobody waits for.
    pub fn send_detached(self: &Arc<Self>, message: Message, credentials: Credentials) {
        let Ok(permit) = self.detached_sends.clone().try_acquire_owned() else {
            return;
        };
        let (_, Some(delivery)) = self.deliver(&message, credentials, None) else {
            return;
        };
        let closing = self.closing.clone();
        self.spawn(async move {
            let _permit = permit;
            let closed = async {
                closing.cancelled().await;
                tokio::time::sleep(CLOSING_GRACE).await;
            };
            tokio::select! {
                _ = tokio::time::timeout(DETACHED_SEND_TIMEOUT, delivery) => {}
                () = closed => {}
            }
        });
    }

    /// Takes in one frame from the server. `origin` is the request on whose own stream it came.
    pub async fn receive(self: &Arc<Self>, frame: Frame, origin: Option<u64>) {
        match frame.parse_offloaded().await {
            Ok(message) => self.take_in(message, &frame, origin),
            Err(fault) => match incoming::salvage(&frame, fault) {
                Salvage::Messages(messages) => {
                    for message in messages {
                        self.take_in(message, &frame, origin);
                    }
                }
                Salvage::UnreadableReply { id, fault } => {
                    let cause = format!("its reply is invalid: {}", fault.reason());
                    let failure = Failure::disconnected(Outcome::Unknown, cause);
                    self.router.finish(&id, Err(failure));
                }
                Salvage::Noise => {
                    let server = &self.connector.name;
                    tracing::debug!(server, "skipped output that is not a JSON-RPC message");
                }
            },
        }
        drop(frame);
        // A burst must not overflow a mailbox before its reader has had a turn.
        tokio::task::coop::consume_budget().await;
        // A server that has only this client may be held up by it, as it would be without the proxy.
        if self.direct_owner.is_some()
            && !self.is_http()
            && let Some(mailbox) = self.router.crowded_mailbox()
        {
            ServerMessage::room_in(&mailbox).await;
        }
    }

    /// Routes one of a frame's messages. If the frame was too large, the message is only an outline.
    fn take_in(self: &Arc<Self>, message: Message, frame: &Frame, origin: Option<u64>) {
        let excess = match frame {
            Frame::Oversized(oversized) => Some(oversized.excess),
            Frame::Whole(_) => None,
        };
        match (message, excess) {
            (Message::Response { mut id, reply }, _) => {
                // A server that fails before it has read the id can still answer on the right stream.
                if let (Some(origin), Reply::Error(_)) = (origin, &reply)
                    && id == Json::NULL
                {
                    id = Json::of(&origin);
                }
                let end = match excess {
                    Some(excess) => Err(Failure::too_large(excess)),
                    None => self.assign_to_caller(frame, &id).map(|()| reply),
                };
                self.router.finish(&id, end);
            }
            (Message::Notification { method, params }, None) => {
                self.router.route_notification(method, params, origin)
            }
            (Message::Notification { .. }, Some(excess)) => {
                tracing::debug!(
                    server = self.connector.name,
                    "dropped a notification that is {excess}"
                );
            }
            (Message::Request(request), None) => self.serve(request, origin),
            (Message::Request(request), Some(excess)) => {
                let message = format!("The request is {excess}.");
                self.reply(
                    request.id,
                    Reply::error(ErrorCode::INVALID_REQUEST, message),
                );
            }
        }
    }

    /// Counts a large reply against the user who waits for it. Fails if that user holds too much.
    fn assign_to_caller(&self, reply: &Frame, id: &Json) -> Result<(), Failure> {
        if let Frame::Whole(reply) = reply
            && reply.is_counted()
            && let Some(owner) = self.router.owner_of(id)
        {
            let memory = &self.connector.services.memory;
            return memory
                .assign(reply, &owner, Priority::Reply)
                .map_err(Failure::too_large);
        }
        Ok(())
    }

    fn serve(self: &Arc<Self>, request: Request, origin: Option<u64>) {
        match request.method {
            Method::Elicit | Method::Sample | Method::ListRoots => self.ask_client(request, origin),
            Method::Ping => self.reply(request.id, Reply::empty()),
            _ if self.direct_owner.is_some() => self.ask_client(request, origin),
            _ => {
                let unknown = Reply::error(ErrorCode::METHOD_NOT_FOUND, "Method not found");
                self.reply(request.id, unknown);
            }
        }
    }

    fn reply(self: &Arc<Self>, id: Json, reply: Reply) {
        self.send_detached(Message::Response { id, reply }, Credentials::default());
    }

    /// Passes a server's request on to a client, and the client's answer back.
    fn ask_client(self: &Arc<Self>, request: Request, origin: Option<u64>) {
        let Request { id, method, params } = request;
        let is_for_roots = method == Method::ListRoots;
        if is_for_roots && let Some(known) = self.roots.as_deref().and_then(Roots::asked) {
            return self.send_answer(id, Reply::Result(known), Credentials::default(), true);
        }

        let draining = &self.connector.services.draining;
        let (request, answer) = ServerRequest::open(method, params, draining);
        let routed = request.and_then(|mut request| {
            request.is_direct = self.direct_owner.is_some();
            self.router.route_request(id.clone(), request, origin)
        });
        let rpc = self.clone();
        self.spawn(async move {
            let (reply, credentials) = match routed {
                None => (answer.await, Credentials::default()),
                Some(RoutedRequest {
                    unwanted,
                    credentials,
                }) => tokio::select! {
                    biased;
                    reply = answer => (reply, credentials),
                    _ = unwanted => {
                        let message = "The request that raised this has ended.";
                        (Reply::error(ErrorCode::INTERNAL_ERROR, message), credentials)
                    }
                },
            };
            rpc.router.mark_answered(&id);
            rpc.send_answer(id, reply, credentials, is_for_roots);
        });
    }

    fn send_answer(
        self: &Arc<Self>,
        id: Json,
        reply: Reply,
        credentials: Credentials,
        is_for_roots: bool,
    ) {
        if is_for_roots && let Some(roots) = &self.roots {
            roots.answered(&reply);
        }
        self.send_detached(Message::Response { id, reply }, credentials);
    }

    /// Starts a reservation in the memory budget for collecting the server's messages.
    pub fn reserve(&self) -> Reservation {
        let budget = &self.connector.services.memory.budget;
        budget
            .reserve(Priority::Reply)
            .within(self.connector.share.clone())
    }

    pub fn is_http(&self) -> bool {
        matches!(self.transport.kind(), TransportKind::Http(_))
    }

    /// Whether closing a request's HTTP stream is what cancels the request.
    pub fn cancels_by_hanging_up(&self) -> bool {
        self.transport.kind() == TransportKind::Http(Era::Modern)
    }

    pub fn pid(&self) -> Option<u32> {
        match self.transport.kind() {
            TransportKind::Stdio { pid } => pid,
            TransportKind::Http(_) => None,
        }
    }

    /// Whether the server has answered anything on this connection.
    pub fn is_established(&self) -> bool {
        self.router.messages_received() > 0
    }

    /// Refuses new requests from now on. Those with an HTTP stream of their own go on.
    pub fn mark_lost(&self) {
        self.lost.cancel();
    }

    /// For when a remote server no longer knows the session.
    pub fn mark_forgotten(&self) {
        if !self.is_lost() {
            let Connector {
                name, quick_losses, ..
            } = &*self.connector;
            quick_losses.record(name, self.opened);
        }
        self.mark_lost();
    }

    pub fn is_lost(&self) -> bool {
        self.lost.is_cancelled()
    }

    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// Fails the requests in flight, and waits for the connection's tasks to end.
    pub async fn close(&self) {
        self.closing.cancel();
        self.router.close("the proxy closed its session".into());
        self.tasks.close();
        self.tasks.wait().await;
    }
}
