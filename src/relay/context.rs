//! What a handler knows about the request that it serves.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmcp::model::ElicitRequestParams;
use tokio::sync::SetOnce;

use super::client::{CallOrder, Caller, Outbox};
use super::shared::{SharedCall, Waiter};
use super::{Relay, resets};
use crate::backend::{ServerMessage, ServerRequest};
use crate::caller::Owner;
use crate::catalog::{Bindings, Route, Snapshot, View};
use crate::config::Hook;
use crate::policy::hooks::{self, HookRequest, HookResponse};
use crate::telemetry::record::{CallRecord, Stage};
use crate::telemetry::traces::Span;
use crate::wire::{Failure, Json, Method, Object, Reply, meta, same_key};

/// One request, as each step of its handler sees it.
///
/// The first fields are fixed when the request arrives. Those in a `OnceLock` are set by one step
/// for the later ones. It has nothing of the transport, and a handler doesn't need the client's era:
/// it talks to the client only through [`Self::post`], [`Self::ask_client`] and its reply.
///
/// A call that outlives its request takes the context along to a task of its own. From then on,
/// what it posts goes to whichever requests are waiting for it.
pub struct RequestContext {
    pub relay: Arc<Relay>,
    /// The settings and the servers that the request is served under, from its start to its end.
    pub snapshot: Arc<Snapshot>,
    pub caller: Arc<Caller>,
    pub id: Json,
    pub method: Method,
    /// Takes the notifications and server requests that go to the client before the reply.
    pub outbox: Outbox,
    pub order: CallOrder,
    /// The OpenTelemetry span, if traces are on.
    pub span: Option<Arc<Span>>,
    /// Set once the request has been read as a tool call.
    pub record: OnceLock<Arc<CallRecord>>,
    /// Its caller's history with the server, once a call has looked that up.
    pub history: OnceLock<Arc<resets::Record>>,
    /// Set once the request only waits for a call that may outlive it.
    pub shared: OnceLock<Arc<SharedCall>>,
    /// Set if the client stops listening for the reply, but doesn't cancel.
    pub hung_up: SetOnce<()>,
    /// Whether it answers a question of a call that is no longer held. With an idempotency key, it
    /// can still get that call's result.
    pub is_stale_continuation: bool,
}

impl RequestContext {
    /// Notes in a tool call's record what it waits for from now on, if anything.
    pub fn enter_stage(&self, stage: Option<Stage>) {
        // Calls that wait for the same start keep their order.
        if !matches!(
            stage,
            None | Some(Stage::List | Stage::StartQueue | Stage::Connect)
        ) {
            self.order.release();
        }
        if let Some(record) = self.record.get() {
            record.progress().enter(stage);
        }
    }

    /// The user that the request counts against.
    pub fn owner(&self) -> Owner {
        self.caller.id.owner()
    }

    /// The same request, under newer settings.
    pub fn with_snapshot(&self, snapshot: Arc<Snapshot>) -> Self {
        Self {
            relay: self.relay.clone(),
            snapshot,
            caller: self.caller.clone(),
            id: self.id.clone(),
            method: self.method.clone(),
            outbox: self.outbox.clone(),
            order: self.order.clone(),
            span: self.span.clone(),
            record: self.record.clone(),
            history: OnceLock::new(),
            shared: self.shared.clone(),
            hung_up: SetOnce::new(),
            is_stale_continuation: self.is_stale_continuation,
        }
    }

    /// Makes this a request that waits for a shared call, and that can cancel it.
    pub fn wait_for(&self, call: &Arc<SharedCall>) -> Waiter {
        self.shared.get_or_init(|| call.clone());
        let running_calls = &self.relay.running_calls;
        running_calls.add_waiter(&call.id, &self.caller, &self.id);
        call.join(&self.caller, &self.outbox)
    }

    /// False once all who have asked for the reply have left.
    pub fn is_awaited(&self) -> bool {
        match self.shared.get() {
            Some(call) => call.audience().is_present(),
            None => !self.hung_up.initialized(),
        }
    }

    /// Whether what the reply says will be read by the caller whose session it is about.
    pub fn informs_caller(&self) -> bool {
        self.is_awaited() && !self.caller.is_trial
    }

    /// Passes a message to whoever waits for the reply.
    pub fn post(&self, message: ServerMessage) {
        match self.shared.get() {
            Some(call) => call.post(message),
            None => self.outbox.post(message),
        }
    }

    /// Waits until a message that is posted is not dropped.
    pub async fn room(&self) {
        match self.shared.get() {
            Some(call) => Box::pin(call.room()).await,
            None => self.outbox.room().await,
        }
    }

    /// How long this request waits for a call to that tool before it is told that the call goes on.
    pub fn detach_after(&self, route: &Route, params: &Object) -> Option<Duration> {
        let window = self.caller.id.window.as_ref();
        let limits = [route.detach_after(), window.and_then(|it| it.detach_after)];
        let shortest = limits.into_iter().flatten().min()?;
        let is_patient = meta::get(params, meta::WAIT) == Some(Json::TRUE);
        (!is_patient).then_some(shortest)
    }

    /// The lists that are true for the caller, as far as they are known.
    pub async fn view(&self) -> Arc<View> {
        self.bind_all().await.view().await
    }

    /// Binds the request to all its servers, for their lists.
    pub async fn bind_all(&self) -> Bindings<'_> {
        self.snapshot.bind_all(self.caller.requester()).await
    }

    /// Puts a server request to the client, as part of this request.
    pub async fn ask_client(&self, method: Method, params: Object) -> Reply {
        self.order.release();
        let services = &self.relay.services;
        let (server_request, answer) = ServerRequest::open(method, params, &services.draining);
        if let Some(message) = server_request.map(ServerMessage::Request)
            && let Some(message) =
                message.count_against(&self.caller.id.account(), &services.memory)
        {
            match self.shared.get() {
                Some(call) => call.post(message),
                None => self.outbox.send(message).await,
            }
        }
        answer.await
    }

    /// Asks the hook that has this `number` in the settings, and notes how long that takes.
    pub async fn consult_hook(
        &self,
        hook: &Hook,
        number: usize,
        question: &HookRequest<'_>,
    ) -> Result<HookResponse, Failure> {
        let http_client = &self.relay.services.http_client;
        let size_limit = self.snapshot.settings.max_message_bytes;
        self.enter_stage(Some(Stage::Hook));
        let response = hooks::consult(http_client, hook, number, question, size_limit).await;
        self.enter_stage(None);
        response
    }

    /// Has the client put a form or a link to its user. `None` if it can't.
    pub async fn elicit(&self, params: &ElicitRequestParams) -> Option<Object> {
        let params = Object::of(params);
        if !meta::can_answer(&self.caller.capabilities, &Method::Elicit, &params) {
            return None;
        }
        self.ask_client(Method::Elicit, params)
            .await
            .into_result()
            .ok()
    }

    /// Makes `_meta` fit to be sent to a server.
    ///
    /// It drops the keys that are meant for the proxy, and `headers`, which a server takes for the
    /// proxy's word. It adds the trace context.
    pub fn prepare_meta(&self, params: &mut Object) {
        meta::remove(params, |key| {
            key.starts_with(meta::OWN_PREFIX) || same_key(key, meta::HEADERS)
        });
        if let Some(span) = &self.span {
            span.propagate(params);
        }
    }
}
