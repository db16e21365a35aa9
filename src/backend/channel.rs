//! Carries messages to and from one server, before and after its handshake.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::remote::{self, Http};
use super::router::{MessageRouter, RoutedRequest};
use super::{ConnectOptions, Connector, ServerRequest};
use crate::wire::{
    ErrorCode, Failure, Frame, Framing, Malformed, Message, Method, Outcome, Priority, Reply,
    Request, Reservation, SendSlot,
};

/// Notifications and answers that may be on their way to one server at once. More are dropped.
const MAX_ERRANDS: usize = 1024;
const ERRAND_TIMEOUT: Duration = Duration::from_secs(10);

/// What is left to do for a message once it is queued.
pub type Delivery = BoxFuture<'static, Result<(), Failure>>;

pub enum Transport {
    Pipe {
        queue: mpsc::Sender<SendSlot>,
        pid: Option<u32>,
    },
    Http(Box<Http>),
}

pub struct Channel {
    pub transport: Transport,
    pub router: MessageRouter,
    pub connector: Arc<Connector>,
    /// Tells the channel's tasks to wind up.
    pub closing: CancellationToken,
    lost: CancellationToken,
    tasks: TaskTracker,
    errands: Arc<Semaphore>,
}

impl Channel {
    pub fn new(
        connector: &Arc<Connector>,
        options: &ConnectOptions,
        transport: Transport,
    ) -> Arc<Self> {
        let closing = CancellationToken::new();
        Arc::new(Self {
            transport,
            router: MessageRouter::new(options.on_unsolicited.clone()),
            connector: connector.clone(),
            lost: closing.child_token(),
            closing,
            tasks: TaskTracker::new(),
            errands: Arc::new(Semaphore::new(MAX_ERRANDS)),
        })
    }

    /// Runs a task that both `close` and the proxy's shutdown wait for.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.connector
            .services
            .tasks
            .spawn(self.tasks.track_future(task))
    }

    /// `request` is the message's id, if it has a mailbox to answer into.
    pub fn deliver(
        self: &Arc<Self>,
        message: &Message,
        mut headers: HeaderMap,
        request: Option<u64>,
    ) -> (SendSlot, Option<Delivery>) {
        let slot = SendSlot::new(message.encode(if self.is_http() {
            Framing::Bare
        } else {
            Framing::Line
        }));
        let delivery: Option<Delivery> = match &self.transport {
            _ if self.is_lost() && request.is_some() => Some(Box::pin(std::future::ready(Err(
                Failure::unavailable("the connection was lost"),
            )))),
            Transport::Http(http) => {
                http.add_mirrored_headers(message, &mut headers);
                Some(remote::post(self.clone(), headers, slot.clone(), request))
            }
            // If the queue is closed, the channel is lost, and its mailboxes are about to close.
            Transport::Pipe { queue, .. } => queue.try_send(slot.clone()).err().map(|_| {
                let (queue, slot) = (queue.clone(), slot.clone());
                Box::pin(async move { queue.send(slot).await.or(Ok(())) }) as Delivery
            }),
        };
        (slot, delivery)
    }

    /// Sends a message that nobody waits for.
    pub fn send_detached(self: &Arc<Self>, message: Message, headers: HeaderMap) {
        let Ok(permit) = self.errands.clone().try_acquire_owned() else {
            return;
        };
        if let (_, Some(delivery)) = self.deliver(&message, headers, None) {
            let closing = self.closing.clone();
            self.spawn(async move {
                let _permit = permit;
                let grace = async {
                    closing.cancelled().await;
                    tokio::time::sleep(Duration::from_secs(1)).await;
                };
                tokio::select! {
                    _ = tokio::time::timeout(ERRAND_TIMEOUT, delivery) => {}
                    () = grace => {}
                }
            });
        }
    }

    /// Takes in one frame from the server. `origin` is the request on whose own stream it came.
    pub async fn receive(self: &Arc<Self>, frame: Frame, origin: Option<u64>) {
        let excess = if let Frame::Oversized(_, excess) = frame {
            Some(excess)
        } else {
            None
        };
        match frame.parse_offloaded().await {
            Ok(Message::Response { id, reply }) => {
                self.router.finish(
                    &id,
                    excess.map_or(Ok(reply), |excess| Err(Failure::too_large(excess))),
                );
            }
            Ok(Message::Notification { method, params }) if excess.is_none() => {
                self.router.route_notification(method, params, origin)
            }
            Ok(Message::Request(request)) => match excess {
                None => self.serve(request, origin),
                Some(excess) => {
                    let reply = Reply::error(
                        ErrorCode::INVALID_REQUEST,
                        format!("The request is {excess}."),
                    );
                    self.send_detached(
                        Message::Response {
                            id: request.id,
                            reply,
                        },
                        HeaderMap::new(),
                    );
                }
            },
            Err(Malformed::Response { id, reason }) => {
                self.router.finish(
                    &id,
                    Err(Failure::disconnected(
                        Outcome::Unknown,
                        format!("its reply is invalid: {reason}"),
                    )),
                );
            }
            Ok(Message::Notification { .. }) | Err(_) => {
                tracing::debug!(
                    server = self.connector.name,
                    "skipped output that is not a usable JSON-RPC message"
                );
            }
        }
        // A burst must not overflow a mailbox before its reader has had a turn.
        tokio::task::coop::consume_budget().await;
    }

    fn serve(self: &Arc<Self>, Request { id, method, params }: Request, origin: Option<u64>) {
        if !matches!(method, Method::Elicit | Method::Sample | Method::ListRoots) {
            let unknown = Reply::error(ErrorCode::METHOD_NOT_FOUND, "Method not found");
            let reply = if method == Method::Ping {
                Reply::empty()
            } else {
                unknown
            };
            return self.send_detached(Message::Response { id, reply }, HeaderMap::new());
        }
        let (question, answer) = ServerRequest::new(method, params);
        let asked = self.router.route_request(id.clone(), question, origin);
        let this = self.clone();
        self.spawn(async move {
            let ended = || {
                Reply::error(
                    ErrorCode::INTERNAL_ERROR,
                    "The request that raised this has ended.",
                )
            };
            let (reply, headers) = match asked {
                None => (answer.await, HeaderMap::new()),
                Some(RoutedRequest { unwanted, headers }) => tokio::select! {
                    biased;
                    reply = answer => (reply, headers),
                    _ = unwanted => (ended(), headers),
                },
            };
            this.router.mark_answered(&id);
            this.send_detached(Message::Response { id, reply }, headers);
        });
    }

    /// For collecting the server's messages.
    pub fn reserve(&self) -> Reservation {
        self.connector
            .services
            .memory
            .reserve(Priority::Reply)
            .within(&self.connector.share)
    }

    pub fn http(&self) -> Option<&Http> {
        match &self.transport {
            Transport::Http(http) => Some(http),
            Transport::Pipe { .. } => None,
        }
    }

    pub fn is_http(&self) -> bool {
        self.http().is_some()
    }

    pub fn cancels_by_hanging_up(&self) -> bool {
        self.http().is_some_and(Http::is_modern)
    }

    pub fn pid(&self) -> Option<u32> {
        match self.transport {
            Transport::Pipe { pid, .. } => pid,
            Transport::Http(_) => None,
        }
    }

    /// Whether the server has answered anything on this channel.
    pub fn is_established(&self) -> bool {
        self.router.messages_received() > 0
    }

    /// No new request may use this channel. Those with an HTTP stream of their own go on.
    pub fn mark_lost(&self) {
        self.lost.cancel();
    }

    pub fn is_lost(&self) -> bool {
        self.lost.is_cancelled()
    }

    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.router.close("the proxy closed its session".into());
        self.tasks.close();
        self.tasks.wait().await;
    }
}
