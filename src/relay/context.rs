//! What a handler knows about the request that it serves.

use std::sync::{Arc, OnceLock};

use super::Relay;
use super::client::{Caller, Outbox, Turn};
use super::idempotency::IdempotentCall;
use crate::backend::{ServerMessage, ServerRequest};
use crate::caller::Owner;
use crate::catalog::{Bindings, Snapshot, View};
use crate::config::Hook;
use crate::policy::hooks::{self, HookRequest, HookResponse};
use crate::telemetry::record::{CallRecord, Stage};
use crate::telemetry::traces::Span;
use crate::wire::{Failure, Json, Method, Object, Reply, meta, same_key};

#[derive(Clone)]
pub struct RequestContext {
    pub relay: Arc<Relay>,
    /// The settings and the servers that the request is served under, from its start to its end.
    pub snapshot: Arc<Snapshot>,
    pub caller: Arc<Caller>,
    pub id: Json,
    pub method: Method,
    /// Takes the notifications and server requests that go to the client before the reply.
    pub outbox: Outbox,
    pub turn: Turn,
    /// The OpenTelemetry span, if traces are on.
    pub span: Option<Arc<Span>>,
    /// Set once the request has been read as a tool call.
    pub record: OnceLock<Arc<CallRecord>>,
    /// Set in the task of a call with an idempotency key, which may outlive the request.
    pub keyed: Option<Arc<IdempotentCall>>,
}

impl RequestContext {
    /// Notes in a tool call's record what it waits for from now on, if anything.
    pub fn enter_stage(&self, stage: Option<Stage>) {
        if !matches!(stage, None | Some(Stage::Connect)) {
            self.turn.pass();
        }
        if let Some(record) = self.record.get() {
            record.progress().enter(stage);
        }
    }

    /// The user that the request counts against.
    pub fn owner(&self) -> Owner {
        self.caller.id.owner()
    }

    /// False for a call with an idempotency key whose callers have all hung up.
    pub fn is_awaited(&self) -> bool {
        self.keyed
            .as_ref()
            .is_none_or(|call| call.audience().is_present())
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
        self.turn.pass();
        let services = &self.relay.services;
        let (server_request, answer) = ServerRequest::open(method, params, &services.draining);
        if let Some(message) = server_request.map(ServerMessage::Request)
            && let Some(message) =
                message.count_against(&self.caller.id.account(), &services.memory)
        {
            self.outbox.send(message).await;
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
    pub async fn elicit(&self, params: &serde_json::Value) -> Option<Object> {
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
