//! The client's edge of a request. It turns what a handler emits into messages of the client's era.

use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::sync::SetOnce;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::client::{CallOrder, Caller, CancelHandle, InFlight, Outbox, Output, held};
use super::context::RequestContext;
use super::progress::Progress;
use super::{Relay, methods};
use crate::backend::{ServerMessage, ServerRequest};
use crate::wire::{Era, Framing, Json, Message, Method, Object, Part, Reply, Request, era, meta};

/// The messages to send to the client for one request. Dropping it cancels the request.
///
/// It owns the request's handler, which runs only while the stream is polled. So a usual call needs
/// no task of its own. A frontend that is about to wait for a slow client calls [`Self::detach`]
/// first, or the call's timeouts would stand still.
pub struct ResponseStream {
    relay: Arc<Relay>,
    caller: Arc<Caller>,
    id: Json,
    method: Method,
    progress: Option<Progress>,
    /// The handler owns it. A continuation has none.
    context: Weak<RequestContext>,
    /// The request's params, which are kept only if the call could come to be held.
    params_if_holdable: Option<Object>,
    /// `None` once the last message is out.
    in_flight: Option<InFlight>,
    /// Only a client with a session or a connection of its own can cancel by notification.
    cancel_handle: Option<CancelHandle>,
    _delays_drain: TaskTrackerToken,
}

impl ResponseStream {
    pub(super) fn start(relay: &Arc<Relay>, caller: Caller, request: Request) -> Self {
        let Request {
            id,
            method,
            mut params,
        } = request;
        let caller = Arc::new(caller);
        relay.running_calls.reuse_request_id(&caller, &id);
        let progress = Progress::asked_for(&method, &params);
        let params_if_holdable = held::is_holdable(&caller, &method).then(|| params.clone());

        let is_continuation = held::is_continuation(&caller, &params);
        let resumed = is_continuation.then(|| relay.held_calls.resume(&caller, &method, &params));
        let (in_flight, context) = if let Some(in_flight) = resumed.flatten() {
            (in_flight, Weak::new())
        } else {
            held::unescape_state(&mut params);
            let (outbox, messages) = Outbox::new();
            let tracer = relay.tracer.as_ref();
            let span =
                tracer.map(|it| it.start(&method, &id, &params, &caller.id, &caller.headers));
            let window = caller
                .client
                .as_ref()
                .filter(|_| caller.waits_for_its_server());
            let context = Arc::new(RequestContext {
                relay: relay.clone(),
                snapshot: relay.catalog.snapshot_for(&caller.id),
                caller: caller.clone(),
                id: id.clone(),
                method: method.clone(),
                outbox,
                order: window.map_or_else(CallOrder::default, |it| CallOrder::among_calls_of(it)),
                span: span.map(Arc::new),
                record: OnceLock::new(),
                history: OnceLock::new(),
                shared: OnceLock::new(),
                hung_up: SetOnce::new(),
                is_stale_continuation: is_continuation,
            });
            let weak = Arc::downgrade(&context);
            (
                InFlight::new(methods::handle(context, params), messages),
                weak,
            )
        };
        Self {
            cancel_handle: caller.client.as_ref().map(|client| client.track(&id)),
            relay: relay.clone(),
            caller,
            id,
            method,
            progress,
            context,
            params_if_holdable,
            in_flight: Some(in_flight),
            _delays_drain: relay.work.token(),
        }
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn id(&self) -> &Json {
        &self.id
    }

    /// Returns the next message for the client. This is cancel safe.
    ///
    /// A `Message::Response` is the last one. `None` before that means that the client cancelled.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            let in_flight = self.in_flight.as_mut()?;
            let cancelled =
                OptionFuture::from(self.cancel_handle.as_mut().map(CancelHandle::cancelled));
            let report = OptionFuture::from(
                self.progress
                    .as_mut()
                    .map(|it| it.next_report(&self.context)),
            );
            let output = tokio::select! {
                biased;
                Some(()) = cancelled => {
                    self.in_flight = None;
                    self.cancel_handle = None;
                    return None;
                }
                output = in_flight.next() => output,
                Some(params) = report => {
                    return Some(Message::Notification { method: Method::Progress, params });
                }
            };
            let message = match output {
                Output::Message(ServerMessage::Notification(method, params)) => {
                    self.relay_notification(method, params)
                }
                Output::Message(ServerMessage::Request(request)) => self.relay_request(request),
                Output::Reply(mut reply) => {
                    held::escape_state(&mut reply);
                    Some(self.finish(reply))
                }
            };
            if message.is_some() {
                return message;
            }
        }
    }

    /// Waits for the reply alone, for a client that can take nothing else on this request's
    /// connection. Other messages go to its standing stream, if it has one.
    pub async fn reply(&mut self) -> Option<Message> {
        loop {
            let message = self.next().await?;
            if let Message::Response { .. } = message {
                return Some(message);
            }
            if let Some(client) = &self.caller.client {
                client.send(message);
            }
        }
    }

    /// Runs the request to its end for a client that no longer listens, but hasn't cancelled.
    pub async fn outlive_client(&mut self) {
        if let Some(context) = self.context.upgrade() {
            let _ = context.hung_up.set(());
        }
        self.progress = None;
        self.reply().await;
    }

    /// Lets the handler go on while this stream isn't polled. Call it before waiting on a client
    /// that may be slow to read.
    pub fn detach(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.detach();
        }
    }

    /// Encodes one of this stream's messages, which counts against its user until it is written.
    pub fn encode(&self, message: Message, framing: Framing) -> Bytes {
        let bytes = message.encode(framing);
        let memory = &self.relay.services.memory;
        memory.hold_encoded(bytes, &self.caller.id.account())
    }

    /// Like [`Self::encode`], for a large reply.
    pub fn encode_in_parts(&self, message: Message) -> Vec<Bytes> {
        let memory = &self.relay.services.memory;
        let hold = |part| match part {
            Part::Counted(bytes) => bytes,
            Part::Uncounted(bytes) => memory.hold_encoded(bytes, &self.caller.id.account()),
        };
        message
            .encode_in_parts(Framing::Bare)
            .into_iter()
            .map(hold)
            .collect()
    }

    pub fn is_over(&self) -> bool {
        self.in_flight.is_none()
    }

    /// `None` if the client hasn't asked for such a notification, or its era has none.
    fn relay_notification(&mut self, method: Method, mut params: Object) -> Option<Message> {
        match method {
            Method::Progress => self.progress.as_mut()?.adapt(&mut params),
            Method::Log if !self.caller.wants_log(&params) => return None,
            Method::ElicitationComplete if self.caller.era() == Era::Modern => return None,
            _ if self.method == Method::Listen => {
                let meta = params.object_or_insert(meta::META);
                meta.set(meta::SUBSCRIPTION_ID, self.id.clone());
            }
            _ => {}
        }
        Some(Message::Notification { method, params })
    }

    /// A legacy client gets a server request as it is. A modern one gets `input_required`, while
    /// the call is held. `None` if the server request is refused instead.
    fn relay_request(&mut self, request: ServerRequest) -> Option<Message> {
        let request = request.refuse_unless_declared(&self.caller.capabilities)?;
        if let (Era::Legacy, Some(client)) = (self.caller.era(), &self.caller.client) {
            return Some(client.relay_request(request));
        }
        let held_calls = &self.relay.held_calls;
        if let Some(params) = &self.params_if_holdable
            && let Some(permit) = held_calls.admit(&self.caller)
        {
            let in_flight = self.in_flight.take()?;
            let (caller, method) = (&self.caller, &self.method);
            let reply = held_calls.hold(caller, method, params, in_flight, request, permit);
            return Some(self.finish(reply));
        }
        request.refuse("The client can't be asked during this request.");
        None
    }

    fn finish(&mut self, mut reply: Reply) -> Message {
        self.in_flight = None;
        era::adapt_reply(&mut reply, &self.method, self.caller.revision);
        Message::Response {
            id: self.id.clone(),
            reply,
        }
    }
}
