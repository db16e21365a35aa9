//! One request to a server, and what comes back for it.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::router::{InputState, Mail, Requester};
use super::rpc::{Delivery, RpcClient};
use super::{CallerContext, Credentials, ServerMessage};
use crate::wire::{
    Failure, Json, Message, Method, Object, Outcome, Reply, Request, SendSlot, meta,
};

/// One step of an exchange. Any number of server messages are followed by one `Done`.
pub enum Event {
    ServerMessage(ServerMessage),
    Done(Result<Reply, Failure>),
}

/// A request in flight. Dropping the exchange withdraws the request, or cancels it if it has
/// already been sent.
///
/// Whatever the server says about the request arrives in its mailbox, in order and with the reply
/// last. That holds over HTTP too, since a reply need not come on its request's own response.
pub struct Exchange {
    rpc: Arc<RpcClient>,
    id: u64,
    slot: SendSlot,
    mailbox: mpsc::Receiver<Box<Mail>>,
    /// The transport's remaining work for this request. Over HTTP, that includes reading the
    /// response, which happens on the caller's task.
    delivery: Option<Delivery>,
    /// Whether the server must be told if the request is given up.
    is_cancellable: bool,
}

impl Exchange {
    /// Registers a request with the connection's router, and hands it to the transport.
    pub(super) fn start(
        rpc: &Arc<RpcClient>,
        method: Method,
        mut params: Object,
        credentials: Credentials,
        caller_context: Option<CallerContext>,
    ) -> Self {
        let requester = match caller_context {
            Some(caller_context) => Requester::Caller(caller_context, credentials.clone()),
            None if method == Method::Listen => Requester::Listener,
            None => Requester::Proxy,
        };
        let (id, mailbox) = rpc.router.enter(requester);
        let wire_id = Json::of(&id);
        // Two callers may choose the same progress token, so the token is replaced with the
        // request's id, which is unique on its connection. A tool call always gets one, since
        // progress is what keeps it from timing out.
        if method == Method::CallTool || meta::has(&params, meta::PROGRESS_TOKEN) {
            let meta = params.object_or_insert(meta::META);
            meta.set(meta::PROGRESS_TOKEN, wire_id.clone());
        }
        let is_cancellable = method != Method::Initialize && !rpc.cancels_by_hanging_up();
        let request = Message::Request(Request {
            id: wire_id,
            method,
            params,
        });
        let (slot, delivery) = rpc.deliver(&request, credentials, Some(id));
        Self {
            rpc: rpc.clone(),
            id,
            slot,
            mailbox,
            delivery,
            is_cancellable,
        }
    }

    /// Waits for the next event. This method is cancel safe, and must not be called after `Done`.
    pub async fn next(&mut self) -> Event {
        let mail = loop {
            let Some(delivery) = &mut self.delivery else {
                break self.mailbox.recv().await;
            };
            tokio::select! {
                biased;
                mail = self.mailbox.recv() => break mail,
                delivered = delivery => {
                    self.delivery = None;
                    if let Err(failure) = delivered {
                        self.rpc.router.fail(self.id, failure);
                    }
                }
            }
        };
        match mail.map(|mail| *mail) {
            Some(Mail::ServerMessage(message)) => Event::ServerMessage(message),
            Some(Mail::End(end)) => Event::Done(end),
            None => {
                let outcome = self.slot.withdraw();
                let cause = self.rpc.router.why_closed();
                Event::Done(Err(Failure::disconnected(outcome, cause)))
            }
        }
    }

    /// Waits for the reply, ignoring notifications and refusing server requests.
    pub async fn reply(mut self) -> Result<Reply, Failure> {
        loop {
            if let Event::Done(end) = self.next().await {
                return end;
            }
        }
    }

    pub fn input_state(&self) -> InputState {
        self.rpc.router.input_state(self.id)
    }

    /// Keeps the request from being written if it hasn't been, and says whether it may have run.
    pub fn withdraw(&self) -> Outcome {
        self.slot.withdraw()
    }

    /// Cancels a request that was sent, but goes on listening for its reply. Returns false if only
    /// hanging up would cancel it.
    pub fn cancel(&mut self) -> bool {
        if !std::mem::take(&mut self.is_cancellable) {
            return false;
        }
        if let Some(credentials) = self.rpc.router.await_late_reply(self.id) {
            self.send_cancellation(credentials);
        }
        true
    }

    fn send_cancellation(&self, credentials: Credentials) {
        let cancellation = Message::cancellation(Json::of(&self.id));
        self.rpc.send_detached(cancellation, credentials);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outcome = self.slot.withdraw();
        let unanswered = self.rpc.router.leave(self.id, outcome);
        if let Some(credentials) = unanswered
            && outcome == Outcome::Unknown
            && self.is_cancellable
        {
            self.send_cancellation(credentials);
        }
    }
}
