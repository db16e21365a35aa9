//! The client's edge of a request: turns a job's notes, questions and reply into messages of the client's era.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::client::Cancellable;
use super::held::{self, Resumed};
use super::job::RequestContext;
use super::{Caller, Relay};
use crate::backend::{ServerMessage, ServerRequest};
use crate::wire::{Era, ErrorCode, Json, Message, Method, Object, Reply, Request, era, meta};

pub(super) const UNDECLARED: &str =
    "The client has not declared the capability that this request needs.";
pub(super) const DRAINING: &str = "The proxy is shutting down.";

/// Notes beyond this many unread ones are dropped.
const UNREAD_NOTES: usize = 256;

/// A job under way. It makes progress only while it is polled, unless it has been detached.
pub(super) struct Flight {
    work: Work,
    interims: mpsc::Receiver<ServerMessage>,
}

enum Work {
    Running(BoxFuture<'static, Reply>),
    Finished(Reply),
}

pub(super) enum Step {
    ServerMessage(ServerMessage),
    Done(Reply),
}

impl Flight {
    pub fn finished(reply: Reply) -> Self {
        Self {
            work: Work::Finished(reply),
            interims: mpsc::channel(1).1,
        }
    }

    /// Cancel safe.
    async fn next(&mut self) -> Step {
        loop {
            match &mut self.work {
                Work::Running(work) => tokio::select! {
                    biased;
                    Some(interim) = self.interims.recv() => return Step::ServerMessage(interim),
                    reply = work => self.work = Work::Finished(reply),
                },
                Work::Finished(reply) => {
                    let last = |_| Step::Done(std::mem::replace(reply, Reply::empty()));
                    return self
                        .interims
                        .try_recv()
                        .map_or_else(last, Step::ServerMessage);
                }
            }
        }
    }

    /// Lets the job go on by itself, so that its timeouts work while nobody reads. Dropping still cancels it.
    pub fn detach(&mut self) {
        if let Work::Running(work) = &mut self.work {
            let task = AbortOnDropHandle::new(tokio::spawn(std::mem::replace(
                work,
                std::future::pending().boxed(),
            )));
            let failed = |_| {
                Reply::error(
                    ErrorCode::INTERNAL_ERROR,
                    "The proxy failed while it served the request.",
                )
            };
            *work = task.map(move |reply| reply.unwrap_or_else(failed)).boxed();
        }
    }
}

/// What is to be sent to the client for one request. Dropping it cancels the request.
pub struct Response {
    relay: Arc<Relay>,
    caller: Arc<Caller>,
    id: Json,
    method: Method,
    progress_token: Option<Json>,
    /// Kept only if the call could come to be held.
    params: Option<Object>,
    /// `None` once the last message is out.
    flight: Option<Flight>,
    /// A question that the client's retry didn't answer.
    unanswered: Option<ServerRequest>,
    cancellable: Option<Cancellable>,
    _work: TaskTrackerToken,
}

impl Relay {
    pub fn serve(self: &Arc<Self>, caller: Caller, request: Request) -> Response {
        let (
            Request {
                id,
                method,
                mut params,
            },
            caller,
        ) = (request, Arc::new(caller));
        let progress_token = meta::get(&params, meta::PROGRESS_TOKEN);
        let may_be_held = caller.era() == Era::Modern
            && method.allows_input_required()
            && caller.capabilities != Json::EMPTY_OBJECT;
        let kept = may_be_held.then(|| params.clone());
        let Resumed { flight, unanswered } = if held::is_retry(&caller, &params) {
            self.held.resume(self, &caller, &method, &params)
        } else {
            held::unescape_state(&mut params);
            let (sender, interims) = mpsc::channel(UNREAD_NOTES);
            let job = RequestContext::new(
                self.clone(),
                caller.clone(),
                id.clone(),
                method.clone(),
                &params,
                sender,
            );
            Resumed {
                flight: Flight {
                    work: Work::Running(job.run(params)),
                    interims,
                },
                unanswered: None,
            }
        };
        let cancellable = caller.client.as_ref().map(|client| client.track(&id));
        let (relay, flight, _work) = (self.clone(), Some(flight), self.work.token());
        Response {
            relay,
            caller,
            id,
            method,
            progress_token,
            params: kept,
            flight,
            unanswered,
            cancellable,
            _work,
        }
    }
}

impl Response {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn method(&self) -> &Method {
        &self.method
    }

    pub fn id(&self) -> &Json {
        &self.id
    }

    /// A `Message::Response` is the last. `None` before that means that the client cancelled. Cancel safe.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            let flight = self.flight.as_mut()?;
            let step = match (self.unanswered.take(), &mut self.cancellable) {
                (Some(question), _) => Some(Step::ServerMessage(ServerMessage::Request(question))),
                (None, None) => Some(flight.next().await),
                (None, Some(request)) => tokio::select! {
                    biased;
                    _ = &mut request.cancelled => None,
                    step = flight.next() => Some(step),
                },
            };
            let message = match step {
                Some(Step::ServerMessage(ServerMessage::Notification(method, params))) => {
                    self.note(method, params)
                }
                Some(Step::ServerMessage(ServerMessage::Request(question))) => {
                    self.question(question)
                }
                Some(Step::Done(mut reply)) => {
                    if let Reply::Result(result) = &mut reply {
                        held::escape_state(result);
                    }
                    Some(self.finish(reply))
                }
                None => {
                    self.flight = None;
                    return None;
                }
            };
            if message.is_some() {
                return message;
            }
        }
    }

    /// For a client that can't take anything but the reply on this request's connection.
    pub async fn reply(&mut self) -> Option<Message> {
        loop {
            match (self.next().await?, &self.caller.client) {
                (reply @ Message::Response { .. }, _) => return Some(reply),
                (interim, Some(client)) => client.send(interim),
                (_, None) => {}
            }
        }
    }

    /// Call this before waiting on a client that may be slow to read.
    pub fn detach(&mut self) {
        if let Some(flight) = &mut self.flight {
            flight.detach();
        }
    }

    pub fn is_over(&self) -> bool {
        self.flight.is_none()
    }

    fn note(&self, method: Method, mut params: Object) -> Option<Message> {
        match (&method, self.caller.era()) {
            (Method::Progress, _) => params.set(meta::PROGRESS_TOKEN, self.progress_token.clone()?),
            (Method::Log, _) if !self.caller.wants_log(&params) => return None,
            (Method::ElicitationComplete, Era::Modern) => return None,
            _ if self.method == Method::Listen => params
                .object_or_insert(meta::META)
                .set(meta::SUBSCRIPTION_ID, self.id.clone()),
            _ => {}
        }
        Some(Message::Notification { method, params })
    }

    fn question(&mut self, question: ServerRequest) -> Option<Message> {
        let is_declared = question.fits(&self.caller.capabilities);
        match (self.caller.era(), &self.caller.client, &self.params) {
            _ if self.relay.draining.is_cancelled() => question.refuse(DRAINING),
            (Era::Legacy, Some(client), _) if is_declared => return Some(client.ask(question)),
            (_, _, Some(params)) if is_declared && self.relay.held.has_room() => {
                let flight = self.flight.take()?;
                let reply = self.relay.held.hold(
                    &self.relay,
                    &self.caller,
                    &self.method,
                    params,
                    flight,
                    question,
                );
                return Some(self.finish(reply));
            }
            _ if is_declared => question.refuse("The client can't be asked during this request."),
            _ => question.refuse(UNDECLARED),
        }
        None
    }

    fn finish(&mut self, mut reply: Reply) -> Message {
        self.flight = None;
        era::adapt_reply(&mut reply, &self.method, self.caller.revision);
        Message::Response {
            id: self.id.clone(),
            reply,
        }
    }
}
