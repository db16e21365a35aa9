//! One request to a server, and what comes back for it.

use std::sync::Arc;

use http::HeaderMap;
use tokio::sync::mpsc;

use super::channel::{Channel, Delivery};
use super::router::{InputState, Mail, Requester};
use super::{CallerContext, ServerRequest};
use crate::wire::{
    Failure, Json, Message, Method, Object, Outcome, Reply, Request, SendSlot, meta,
};

/// What a server says before its reply, or with no request to reply to.
pub enum ServerMessage {
    Notification(Method, Object),
    Request(ServerRequest),
}

pub enum Event {
    ServerMessage(ServerMessage),
    Done(Result<Reply, Failure>),
}

pub struct Exchange {
    channel: Arc<Channel>,
    id: u64,
    slot: SendSlot,
    mailbox: mpsc::Receiver<Mail>,
    /// The transport's work for this request. Over HTTP that includes reading the response, on the caller's task.
    delivery: Option<Delivery>,
    /// Whether the server must be told if the request is given up.
    is_cancellable: bool,
}

impl Exchange {
    pub(super) fn start(
        channel: &Arc<Channel>,
        method: Method,
        mut params: Object,
        headers: HeaderMap,
        caller_context: Option<CallerContext>,
    ) -> Self {
        let requester = match caller_context {
            Some(caller_context) => Requester::Caller(caller_context, headers.clone()),
            None if method == Method::Listen => Requester::Listener,
            None => Requester::Proxy,
        };
        let (id, mailbox) = channel.router.enter(requester);
        let wire_id = Json::of(&id);
        // Two callers may use the same token; a request's id is unique on its link.
        if let Some(meta) = params
            .object_mut(meta::META)
            .filter(|meta| meta.has(meta::PROGRESS_TOKEN))
        {
            meta.set(meta::PROGRESS_TOKEN, wire_id.clone());
        }
        let is_cancellable = method != Method::Initialize && !channel.cancels_by_hanging_up();
        let request = Message::Request(Request {
            id: wire_id,
            method,
            params,
        });
        let (slot, delivery) = channel.deliver(&request, headers, Some(id));
        Self {
            channel: channel.clone(),
            id,
            slot,
            mailbox,
            delivery,
            is_cancellable,
        }
    }

    /// Cancel safe. Not to be called after `Done`.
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
                        self.channel.router.fail(self.id, failure);
                    }
                }
            }
        };
        match mail {
            Some(Mail::ServerMessage(interim)) => Event::ServerMessage(interim),
            Some(Mail::End(end)) => Event::Done(end),
            None => Event::Done(Err(Failure::disconnected(
                self.slot.withdraw(),
                self.channel.router.why_closed(),
            ))),
        }
    }

    /// Waits for the end alone. Questions are refused.
    pub async fn reply(mut self) -> Result<Reply, Failure> {
        loop {
            if let Event::Done(end) = self.next().await {
                return end;
            }
        }
    }

    pub fn input_state(&self) -> InputState {
        self.channel.router.input_state(self.id)
    }

    /// Gives the request up, and says whether it may have run.
    pub fn abandon(self) -> Outcome {
        self.slot.withdraw()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outcome = self.slot.withdraw();
        let unanswered = self.channel.router.leave(self.id, outcome);
        if let Some(headers) =
            unanswered.filter(|_| outcome == Outcome::Unknown && self.is_cancellable)
        {
            let params = Object::default().with("requestId", Json::of(&self.id));
            self.channel.send_detached(
                Message::Notification {
                    method: Method::Cancelled,
                    params,
                },
                headers,
            );
        }
    }
}
