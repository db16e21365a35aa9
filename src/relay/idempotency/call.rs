//! A running call with an idempotency key, and the requests that wait for it.

use std::mem::replace;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::IdempotencyKey;
use crate::backend::{Audience, ServerMessage, ServerRequest};
use crate::caller::CallerId;
use crate::catalog::{CallTarget, Route};
use crate::relay::client::{Caller, Outbox, OutboxReceiver};
use crate::relay::error::CallError;
use crate::relay::fingerprint::Fingerprint;
use crate::wire::{Json, Reply};

pub struct IdempotentCall {
    pub target: CallTarget,
    /// The caller that began it.
    pub caller: CallerId,
    pub fingerprint: Fingerprint,
    pub call_timeout: Duration,
    pub cancelled: CancellationToken,
    /// The capabilities of the caller that began the call. They decide what the server may ask.
    capabilities: Json,
    is_forgotten: AtomicBool,
    progress: watch::Sender<Progress>,
    /// What the server says before its reply. One waiter at a time holds the lock, and reads it.
    messages: tokio::sync::Mutex<OutboxReceiver>,
    /// Each waiter holds a clone, so the reference count tells whether anybody is waiting.
    waiters: Arc<()>,
}

#[derive(Default)]
struct Progress {
    /// Whether the call is past its hooks and the wait for a person, which don't count against `callTimeout`.
    has_begun: bool,
    /// Whether `callTimeout` has passed with no sign of progress.
    is_overdue: bool,
    /// The open server requests, numbered from 1. Every waiter is asked, because the one that was
    /// asked first may be gone.
    server_requests: Vec<(u64, ServerRequest)>,
    last_request_number: u64,
    result: Option<Result<Reply, CallError>>,
}

impl IdempotentCall {
    pub fn new(
        route: &Route,
        key: &IdempotencyKey,
        caller: &Caller,
        messages: OutboxReceiver,
    ) -> Arc<Self> {
        Arc::new(Self {
            target: route.target(),
            fingerprint: key.fingerprint,
            call_timeout: route.server.config.call_timeout,
            cancelled: CancellationToken::new(),
            caller: caller.id.clone(),
            capabilities: caller.capabilities.detached(),
            is_forgotten: AtomicBool::new(false),
            progress: watch::Sender::default(),
            messages: messages.into(),
            waiters: Arc::default(),
        })
    }

    pub fn begin(&self) {
        self.progress
            .send_modify(|progress| progress.has_begun = true);
    }

    pub fn has_begun(&self) -> bool {
        self.progress.borrow().has_begun
    }

    pub fn cancel_unless_begun(&self) {
        if !self.has_begun() {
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

    /// Its user has been removed, so its result is not to be stored.
    pub fn forget(&self) {
        self.is_forgotten.store(true, Ordering::Relaxed);
    }

    pub fn is_forgotten(&self) -> bool {
        self.is_forgotten.load(Ordering::Relaxed)
    }

    pub fn set_overdue(&self, is_overdue: bool) {
        let set = |it: &mut Progress| replace(&mut it.is_overdue, is_overdue) != is_overdue;
        self.progress.send_if_modified(set);
    }

    pub fn finish(&self, result: Result<Reply, CallError>) {
        self.progress
            .send_modify(|progress| progress.result = Some(result));
    }

    pub fn audience(&self) -> Audience {
        Audience::Waiters(Arc::downgrade(&self.waiters))
    }

    /// Waits for the result, and passes what the server says meanwhile to `outbox`.
    ///
    /// Returns `None` if this waiter's `callTimeout` runs out. The call goes on all the same.
    pub async fn wait(&self, caller: &Caller, outbox: &Outbox) -> Option<Result<Reply, CallError>> {
        let _counted_as_waiter = self.waiters.clone();
        let waiter = Waiter {
            call: self,
            caller,
            outbox,
            hears_progress: AtomicBool::new(false),
        };
        tokio::select! {
            biased;
            never = waiter.read_messages() => never,
            never = waiter.pass_on_server_requests() => never,
            result = waiter.result() => result,
        }
    }

    /// Offers a server request to every waiter, now and later.
    fn share(&self, request: ServerRequest) {
        let Some(request) = request.refuse_unless_declared(&self.capabilities) else {
            return;
        };
        self.progress.send_modify(|progress| {
            progress.last_request_number += 1;
            let open = &mut progress.server_requests;
            open.retain(|(_, earlier)| earlier.is_wanted());
            open.push((progress.last_request_number, request));
        });
    }
}

/// One request's wait for the call.
struct Waiter<'a> {
    call: &'a IdempotentCall,
    caller: &'a Caller,
    outbox: &'a Outbox,
    /// Only a client that hears of progress, or is being asked, has reason to wait past
    /// `callTimeout`.
    hears_progress: AtomicBool,
}

impl Waiter<'_> {
    /// Notifications go to this waiter alone. Server requests are shared with the others.
    async fn read_messages(&self) -> ! {
        let mut messages = self.call.messages.lock().await;
        self.hears_progress.store(true, Ordering::Relaxed);
        while let Some(message) = messages.recv().await {
            if let ServerMessage::Request(request) = *message {
                self.call.share(request);
            } else {
                self.outbox.post(*message);
            }
        }
        std::future::pending().await
    }

    async fn pass_on_server_requests(&self) -> ! {
        let mut changes = self.call.progress.subscribe();
        let mut last_seen = 0;
        while let Ok(progress) = changes
            .wait_for(|progress| progress.last_request_number > last_seen)
            .await
        {
            for (number, request) in &progress.server_requests {
                let can_answer = request.fits(&self.caller.capabilities);
                if *number > last_seen && request.is_wanted() && can_answer {
                    self.hears_progress.store(true, Ordering::Relaxed);
                    let message = ServerMessage::Request(request.clone());
                    self.outbox.post(message);
                }
            }
            last_seen = progress.last_request_number;
        }
        std::future::pending().await
    }

    async fn result(&self) -> Option<Result<Reply, CallError>> {
        let mut changes = self.call.progress.subscribe();
        let has_begun = |progress: &Progress| progress.has_begun || progress.result.is_some();
        changes.wait_for(has_begun).await.ok()?;
        let finished = changes.wait_for(|progress| progress.result.is_some());
        let _ = tokio::time::timeout(self.call.call_timeout, finished).await;

        let is_over = |progress: &Progress| {
            let hears_progress = self.hears_progress.load(Ordering::Relaxed);
            progress.result.is_some() || progress.is_overdue || !hears_progress
        };
        changes.wait_for(is_over).await.ok()?.result.clone()
    }
}
