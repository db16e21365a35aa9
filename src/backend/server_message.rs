//! What a server sends other than replies: notifications, and its own requests to a client.

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::caller::Owner;
use crate::memory::Memory;
use crate::wire::{ErrorCode, Json, Method, Object, Reply, meta};

/// A message that a server sends before its reply, or outside of any request.
pub enum ServerMessage {
    Notification(Method, Object),
    Request(ServerRequest),
}

impl ServerMessage {
    /// The size of each queue of messages for one request.
    pub const QUEUE_SIZE: usize = 256 + Self::KEPT_FROM_NOTIFICATIONS;

    /// The last places in a queue are for server requests, and the very last is for the reply.
    const KEPT_FROM_NOTIFICATIONS: usize = 65;

    /// Whether a queue has too few free places to take a notification.
    pub(super) fn is_crowded<T>(queue: &mpsc::Sender<T>) -> bool {
        queue.capacity() <= Self::KEPT_FROM_NOTIFICATIONS
    }

    /// Waits until a queue can take a notification, or is closed.
    pub async fn room_in<T>(queue: &mpsc::Sender<T>) {
        if Self::is_crowded(queue) {
            let _ = Box::pin(queue.reserve_many(Self::KEPT_FROM_NOTIFICATIONS + 1)).await;
        }
    }

    /// Returns the message if a queue with this many free places may take it. Otherwise a
    /// notification is dropped, and a server request is refused so that its call can go on.
    pub fn if_room(self, free_places: usize) -> Option<Self> {
        match self {
            Self::Notification(..) if free_places <= Self::KEPT_FROM_NOTIFICATIONS => None,
            Self::Request(request) if free_places <= 1 => {
                request.refuse("The client is not reading its messages.");
                None
            }
            message => Some(message),
        }
    }

    /// Makes the message count against a user while it waits. If that user holds too much, a
    /// notification is dropped, and a server request is refused.
    pub fn count_against(self, owner: &Owner, memory: &Memory) -> Option<Self> {
        match self {
            Self::Notification(method, params) => {
                let params = memory.hold_params(params, owner).ok()?;
                Some(Self::Notification(method, params))
            }
            Self::Request(mut request) => {
                let Ok(params) = memory.hold_params(std::mem::take(&mut request.params), owner)
                else {
                    request.refuse("The proxy has no room for this request.");
                    return None;
                };
                Some(Self::Request(ServerRequest { params, ..request }))
            }
        }
    }
}

/// A server's request for elicitation, sampling or roots.
///
/// The first answer to any clone counts. If all clones are dropped unanswered, the server gets an
/// error, so it is never left waiting.
#[derive(Clone)]
pub struct ServerRequest {
    pub method: Method,
    pub params: Object,
    /// Set if the server was told all of its client's capabilities, and so may ask for anything.
    pub(super) is_direct: bool,
    answer: mpsc::Sender<Reply>,
}

impl ServerRequest {
    /// Returns the request to pass on, and the future of its answer. Dropping that future withdraws
    /// the request.
    ///
    /// A proxy that drains takes no more answers from clients. So the drain refuses every open
    /// request, wherever it is by then, and a request that comes later is not passed on at all.
    pub fn open(
        method: Method,
        params: Object,
        draining: &CancellationToken,
    ) -> (Option<Self>, impl Future<Output = Reply> + use<>) {
        let (answer, mut answers) = mpsc::channel(1);
        let request = Self {
            method,
            params,
            is_direct: false,
            answer,
        };
        let request = (!draining.is_cancelled()).then_some(request);
        let draining = draining.clone();
        let answer = async move {
            match draining.run_until_cancelled(answers.recv()).await {
                Some(Some(reply)) => reply,
                Some(None) => {
                    let message = "No client is there to answer this request.";
                    Reply::error(ErrorCode::INTERNAL_ERROR, message)
                }
                None => refusal("The proxy is shutting down."),
            }
        };
        (request, answer)
    }

    pub fn answer(self, reply: Reply) {
        let _ = self.answer.try_send(reply);
    }

    pub fn refuse(self, reason: &'static str) {
        self.answer(refusal(reason));
    }

    /// Whether a client that has declared these capabilities can answer the request.
    pub fn fits(&self, capabilities: &Json) -> bool {
        let is_known = matches!(
            self.method,
            Method::Elicit | Method::Sample | Method::ListRoots
        );
        meta::can_answer(capabilities, &self.method, &self.params) || (self.is_direct && !is_known)
    }

    /// Returns the request if a client with these capabilities can answer it.
    pub fn refuse_unless_declared(self, capabilities: &Json) -> Option<Self> {
        if self.fits(capabilities) {
            return Some(self);
        }
        self.refuse("The client has not declared the capability that this request needs.");
        None
    }

    pub fn is_wanted(&self) -> bool {
        !self.answer.is_closed()
    }

    /// Completes when nobody waits for the answer any more.
    pub async fn withdrawn(&self) {
        self.answer.closed().await;
    }
}

fn refusal(reason: &'static str) -> Reply {
    Reply::error(ErrorCode::METHOD_NOT_FOUND, reason)
}
