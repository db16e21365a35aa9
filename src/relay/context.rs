//! What a handler knows about the request that it serves.

use std::sync::Arc;
use std::time::Duration;

use super::Relay;
use super::client::{Caller, Outbox};
use crate::catalog::View;
use crate::telemetry::traces::Span;
use crate::wire::{Json, ListKind, Method, Object, meta, same_key};

pub struct RequestContext {
    pub relay: Arc<Relay>,
    pub caller: Arc<Caller>,
    pub id: Json,
    pub method: Method,
    /// Takes the notifications and server requests that go to the client before the reply.
    pub outbox: Outbox,
    /// The OpenTelemetry span, if traces are on.
    pub span: Option<Span>,
}

impl RequestContext {
    /// What the caller's profile is served just now, without the caller's private lists.
    pub fn shared_view(&self) -> Arc<View> {
        self.relay.catalog.snapshot().view(&self.caller.id.profile)
    }

    /// The shared view, after waiting up to `limit` for servers that have only just been started.
    pub async fn discovered_view(&self, limit: Duration) -> Arc<View> {
        let view = self.shared_view();
        let catalog = &self.relay.catalog;
        catalog.first_discovery(&view.servers, limit).await;
        self.shared_view()
    }

    /// The shared view, with the caller's private lists where they bear on `kind`.
    pub async fn private_view(&self, kind: ListKind) -> Arc<View> {
        let requester = self.caller.as_list_requester();
        self.relay.catalog.view_for(requester, kind).await
    }

    /// The view to answer a list or a search from. Old lists are refreshed in the background.
    pub async fn view_for_listing(&self, kind: ListKind) -> Arc<View> {
        for server in &self.discovered_view(Duration::MAX).await.servers {
            server.refresh_if_stale();
        }
        self.private_view(kind).await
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
