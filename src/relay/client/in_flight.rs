//! A request's handler while it runs, together with the messages that it emits.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::outbox::OutboxReceiver;
use crate::backend::{ServerMessage, ServerRequest};
use crate::wire::{ErrorCode, Reply};

/// The handler makes progress only while [`InFlight::next`] is polled, unless it has been
/// detached. Dropping this cancels the handler, detached or not.
pub struct InFlight {
    handler: Handler,
    messages: OutboxReceiver,
    /// A server request that comes out again before anything else.
    repeated: Option<Box<ServerRequest>>,
}

enum Handler {
    Running(BoxFuture<'static, Reply>),
    Finished(Reply),
}

pub enum Output {
    Message(ServerMessage),
    /// This is the last output.
    Reply(Reply),
}

impl InFlight {
    pub fn new(handler: BoxFuture<'static, Reply>, messages: OutboxReceiver) -> Self {
        Self {
            handler: Handler::Running(handler),
            messages,
            repeated: None,
        }
    }

    /// Has a server request that the client didn't answer come out again.
    pub fn repeat(&mut self, request: ServerRequest) {
        self.repeated = Some(Box::new(request));
    }

    /// This is cancel safe.
    pub async fn next(&mut self) -> Output {
        if let Some(request) = self.repeated.take() {
            return Output::Message(ServerMessage::Request(*request));
        }
        loop {
            match &mut self.handler {
                Handler::Running(handler) => tokio::select! {
                    biased;
                    Some(message) = self.messages.recv() => return Output::Message(*message),
                    reply = handler => self.handler = Handler::Finished(reply),
                },
                // What the handler emitted just before it finished goes out before the reply.
                Handler::Finished(reply) => {
                    return match self.messages.try_recv() {
                        Ok(message) => Output::Message(*message),
                        Err(_) => Output::Reply(std::mem::replace(reply, Reply::empty())),
                    };
                }
            }
        }
    }

    /// Moves the handler to a task of its own, so that its timeouts work while nobody reads.
    pub fn detach(&mut self) {
        let Handler::Running(handler) = &mut self.handler else {
            return;
        };
        let work = std::mem::replace(handler, std::future::pending().boxed());
        let task = AbortOnDropHandle::new(tokio::spawn(work));
        *handler = Box::pin(async {
            task.await.unwrap_or_else(|_| {
                let message = "The proxy failed while it served the request.";
                Reply::error(ErrorCode::INTERNAL_ERROR, message)
            })
        });
    }
}
