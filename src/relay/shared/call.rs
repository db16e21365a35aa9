//! A shared call, and the requests that wait for it.

use std::mem::replace;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::backend::{Audience, ServerMessage, ServerRequest};
use crate::caller::CallerId;
use crate::catalog::{CallTarget, Route};
use crate::config::ServerConfig;
use crate::relay::client::{Caller, Outbox};
use crate::relay::error::{CallError, clipped};
use crate::relay::fingerprint::Fingerprint;
use crate::store::CallKey;
use crate::telemetry::record::CallRecord;
use crate::wire::{Failure, FailureCode, Json, Method, Object, Outcome, Reply};

/// The meeting point of a call's task and the requests that wait for it.
///
/// The task posts the server's messages here, and finally the result. Requests come and go: the
/// first may time out, and a retry may join later and be asked a question that is still open.
pub struct SharedCall {
    /// Its idempotency key's id, or else a random one.
    pub id: CallKey,
    pub sharing: Sharing,
    pub target: CallTarget,
    pub record: Arc<CallRecord>,
    /// The caller that began it.
    pub caller: CallerId,
    pub config: Arc<ServerConfig>,
    /// How long each request waits before it is told that the call goes on.
    pub detach_after: Option<Duration>,
    pub cancelled: CancellationToken,
    /// The capabilities of the caller that began the call. They decide what the server may ask.
    capabilities: Json,
    state: watch::Sender<State>,
    /// The server's latest progress, in words.
    progress: Mutex<Option<String>>,
    /// Those of the waiters.
    outboxes: Mutex<Vec<Weak<Outbox>>>,
    /// Each waiter holds a clone, so the reference count tells whether anybody is waiting.
    waiters: Arc<()>,
}

/// Why a call is shared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// With what tells a retry from another call that reuses the key by mistake.
    Keyed(Fingerprint),
    Detachable,
    /// Its caller has hung up, or has cancelled it.
    Abandoned,
}

#[derive(Default)]
struct State {
    /// Whether a keyed call is past its hooks and the wait for a person, which don't count against
    /// `callTimeout`.
    has_begun: bool,
    /// Whether `callTimeout` has passed with no sign of progress.
    is_overdue: bool,
    /// The open server requests, numbered from 1. Every waiter is asked, because the one that was
    /// asked first may be gone.
    server_requests: Vec<(u64, ServerRequest)>,
    last_request_number: u64,
    end: Option<(Instant, Result<Reply, CallError>)>,
}

impl SharedCall {
    pub fn new(
        id: CallKey,
        sharing: Sharing,
        route: &Route,
        caller: &Caller,
        record: Arc<CallRecord>,
        detach_after: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            sharing,
            target: route.target(),
            record,
            caller: caller.id.clone(),
            config: route.server.config.clone(),
            detach_after,
            cancelled: CancellationToken::new(),
            capabilities: caller.capabilities.detached(),
            state: watch::Sender::default(),
            progress: Mutex::default(),
            outboxes: Mutex::default(),
            waiters: Arc::default(),
        })
    }

    pub fn is_keyed(&self) -> bool {
        matches!(self.sharing, Sharing::Keyed(_))
    }

    pub fn begin(&self) {
        self.state.send_modify(|state| state.has_begun = true);
    }

    pub fn has_begun(&self) -> bool {
        self.state.borrow().has_begun
    }

    /// For when the client that began it has ended its session.
    pub fn lose_client(&self) {
        let is_cancelled = match self.sharing {
            Sharing::Keyed(_) => !self.has_begun(),
            // Some frameworks open a session for each request.
            Sharing::Detachable => !self.caller.is_named(),
            Sharing::Abandoned => true,
        };
        if is_cancelled {
            self.cancelled.cancel();
        }
    }

    /// Once the call has begun, its `Deadline` sees to a cancellation.
    pub async fn cancelled_before_begun(&self) {
        self.cancelled.cancelled().await;
        if self.has_begun() {
            std::future::pending().await
        }
    }

    pub fn set_overdue(&self, is_overdue: bool) {
        let set = |it: &mut State| replace(&mut it.is_overdue, is_overdue) != is_overdue;
        self.state.send_if_modified(set);
    }

    /// Completes when a request that begins to wait now has had its `callTimeout`.
    pub async fn timed_out(&self) {
        let mut changes = self.state.subscribe();
        let _ = changes.wait_for(|state| state.has_begun).await.is_ok();
        tokio::time::sleep(self.config.call_timeout).await;
        let _ = changes.wait_for(|state| state.is_overdue).await;
    }

    pub fn finish(&self, result: Result<Reply, CallError>) {
        self.state.send_modify(|state| {
            state.server_requests.clear();
            state.end = Some((Instant::now(), result));
        });
    }

    pub fn result(&self) -> Option<Result<Reply, CallError>> {
        Some(self.state.borrow().end.as_ref()?.1.clone())
    }

    pub fn ended_at(&self) -> Option<Instant> {
        Some(self.state.borrow().end.as_ref()?.0)
    }

    pub fn audience(&self) -> Audience {
        Audience::Waiters(Arc::downgrade(&self.waiters))
    }

    /// From now on, what the server says goes to this outbox too.
    pub fn join(self: &Arc<Self>, caller: &Caller, outbox: &Outbox) -> Waiter {
        let outbox = Arc::new(outbox.clone());
        let mut outboxes = self.outboxes.lock();
        outboxes.retain(|it| it.strong_count() > 0);
        outboxes.push(Arc::downgrade(&outbox));
        Waiter {
            call: self.clone(),
            capabilities: caller.capabilities.clone(),
            outbox,
            last_asked: 0,
            _counted: self.waiters.clone(),
        }
    }

    /// A notification goes to those who are waiting now. A server request also waits for those who
    /// come later.
    pub fn post(&self, message: ServerMessage) {
        let (method, params) = match message {
            ServerMessage::Request(request) => return self.ask(request),
            ServerMessage::Notification(method, params) => (method, params),
        };
        if method == Method::Progress && self.detach_after.is_some() {
            *self.progress.lock() = Some(describe_progress(&params));
        }
        for outbox in self.outboxes.lock().iter().filter_map(Weak::upgrade) {
            outbox.post(ServerMessage::Notification(method.clone(), params.clone()));
        }
    }

    /// Waits until the first waiter, if there is one, can take a notification.
    pub async fn room(&self) {
        let first = self.outboxes.lock().iter().find_map(Weak::upgrade);
        if let Some(outbox) = first.map(Arc::unwrap_or_clone) {
            outbox.room().await;
        }
    }

    fn ask(&self, request: ServerRequest) {
        let Some(request) = request.refuse_unless_declared(&self.capabilities) else {
            return;
        };
        self.state.send_modify(|state| {
            state.last_request_number += 1;
            let open = &mut state.server_requests;
            open.retain(|(_, earlier)| earlier.is_wanted());
            open.push((state.last_request_number, request));
        });
    }

    /// Completes when a request that came at `since` has waited for `detachAfter`, with its answer.
    ///
    /// Progress is the server's text, which must not reach a model past a hook on results.
    pub async fn detached(&self, since: std::time::Instant, shows_progress: bool) -> Failure {
        let Some(patience) = self.detach_after else {
            return std::future::pending().await;
        };
        tokio::time::sleep_until((since + patience).into()).await;
        let elapsed = Duration::from_secs(self.record.began.elapsed().as_secs());
        let elapsed = humantime::format_duration(elapsed);
        let mut cause = format!("the call has not ended after {elapsed}, and goes on");
        if let Some(wait) = self.record.progress().wait_before_sending() {
            cause += &format!(". It is {wait}");
        } else if shows_progress && let Some(progress) = &*self.progress.lock() {
            cause += &format!(". Its latest progress: {progress}");
        }
        cause += match self.is_keyed() {
            true => {
                ". Repeat it with the same idempotency key to get its result; any other call runs anew"
            }
            false => {
                ". To go on waiting for its result, call the same tool again now with exactly the \
                same arguments. That does not run it a second time"
            }
        };
        Failure::new(FailureCode::StillRunning, Outcome::Unknown, cause)
    }
}

fn describe_progress(params: &Object) -> String {
    let number = |key| params.decode::<f64>(key);
    let mut text = number("progress").unwrap_or_default().to_string();
    if let Some(total) = number("total") {
        text += &format!(" of {total}");
    }
    if let Some(message) = params.str("message") {
        text += &format!(" ({:?})", clipped(&message));
    }
    text
}

/// One request's wait for a call.
pub struct Waiter {
    call: Arc<SharedCall>,
    capabilities: Json,
    outbox: Arc<Outbox>,
    /// The number of the last server request that it has passed on.
    pub last_asked: u64,
    _counted: Arc<()>,
}

impl Waiter {
    /// Waits for the result, and passes on the server's requests meanwhile.
    pub async fn result(&mut self) -> Result<Reply, CallError> {
        let mut changes = self.call.state.subscribe();
        loop {
            {
                let state = changes.borrow_and_update();
                if let Some((_, result)) = &state.end {
                    return result.clone();
                }
                for (number, request) in &state.server_requests {
                    if *number > self.last_asked
                        && request.is_wanted()
                        && request.fits(&self.capabilities)
                    {
                        self.outbox.post(ServerMessage::Request(request.clone()));
                    }
                }
                self.last_asked = state.last_request_number;
            }
            // The call holds the sender, and this holds the call.
            let _ = changes.changed().await;
        }
    }
}
