//! What a handler knows about the request that it serves.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::Relay;
use super::client::{Caller, Outbox};
use crate::backend::{ServerMessage, ServerRequest};
use crate::catalog::View;
use crate::config::Hook;
use crate::policy::hooks::{self, HookRequest, HookResponse};
use crate::telemetry::record::{CallRecord, Stage};
use crate::telemetry::traces::Span;
use crate::wire::{Failure, Json, ListKind, Method, Object, Reply, meta, same_key};

pub struct RequestContext {
    pub relay: Arc<Relay>,
    pub caller: Arc<Caller>,
    pub id: Json,
    pub method: Method,
    /// Takes the notifications and server requests that go to the client before the reply.
    pub outbox: Outbox,
    /// The OpenTelemetry span, if traces are on.
    pub span: Option<Span>,
    /// Set once the request has been read as a tool call.
    pub record: OnceLock<Arc<CallRecord>>,
}

impl RequestContext {
    /// Notes in a tool call's record what it waits for from now on, if anything.
    pub fn enter_stage(&self, stage: Option<Stage>) {
        if let Some(record) = self.record.get() {
            record.progress().enter(stage);
        }
    }

    /// What the caller's profile is served just now, without the caller's private lists.
    pub fn shared_view(&self) -> Arc<View> {
        self.relay.catalog.view(&self.caller.id)
    }

    /// The shared view, after waiting up to `limit` for servers that have only just been started.
    pub async fn discovered_view(&self, limit: Duration) -> Arc<View> {
        let view = self.shared_view();
        let catalog = &self.relay.catalog;
        catalog.first_discovery(&view.servers, limit).await;
        self.shared_view()
    }

    /// Like `discovered_view`, but `budget` counts from each server's start. So a client's
    /// handshake and lists together wait no longer than that.
    pub async fn view_within(&self, budget: Duration) -> Arc<View> {
        for server in &self.shared_view().servers {
            server.first_listing_within(budget).await;
        }
        self.shared_view()
    }

    /// The shared view, with the caller's private lists where they bear on `kind`.
    pub async fn private_view(&self, kind: ListKind) -> Arc<View> {
        let catalog = &self.relay.catalog;
        let shared = self.shared_view();
        let wait = catalog.settings().discovery_wait;
        let requester = self.caller.session_request();
        Box::pin(catalog.private_view(requester, &shared, &shared.servers, kind, wait)).await
    }

    /// The view to answer a list or a search from. Old lists are refreshed in the background.
    pub async fn view_for_listing(&self, kind: ListKind, budget: Option<Duration>) -> Arc<View> {
        let began = Instant::now();
        let shared = match budget {
            Some(budget) => self.view_within(budget).await,
            None => self.discovered_view(Duration::MAX).await,
        };
        for server in &shared.servers {
            server.refresh_if_stale();
        }
        let private = async {
            if !shared.servers.iter().all(|server| server.is_listed()) {
                let requester = self.caller.session_request();
                Box::pin(
                    self.relay
                        .catalog
                        .list_in_own_workspace(&shared.servers, requester),
                )
                .await;
            }
            self.private_view(kind).await
        };
        match budget {
            Some(budget) => timeout_at(began + budget, private)
                .await
                .unwrap_or_else(|_| shared.clone()),
            None => private.await,
        }
    }

    /// Puts a server request to the client, as part of this request.
    pub async fn ask_client(&self, method: Method, params: Object) -> Reply {
        let services = &self.relay.services;
        let (server_request, answer) = ServerRequest::open(method, params, &services.draining);
        if let Some(message) = server_request.map(ServerMessage::Request)
            && let Some(message) = message.count_against(&self.caller.id.owner(), &services.memory)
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
        let size_limit = self.relay.settings().max_message_bytes;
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
