//! The MCP listener, which serves both clients and other replicas.

use std::sync::Arc;

use http::StatusCode;
use tokio_rustls::rustls::ServerConfig;

use super::waking::Waking;
use crate::frontend::{Frontend, Passed};
use crate::http::server::{self, Handler, Request, Response};
use crate::ops::{Ops, PASSED_PREFIX};
use crate::replicas::{HOP_HEADER, Replicas};

pub struct McpListener {
    pub frontend: Arc<Frontend>,
    pub ops: Arc<Ops>,
    pub replicas: Option<Arc<Replicas>>,
    /// Set if other machines share the store.
    pub waking: Option<Arc<Waking>>,
}

impl Handler for McpListener {
    type Permit = <Frontend as Handler>::Permit;

    fn admit(&self) -> Option<Self::Permit> {
        self.frontend.admit()
    }

    fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.frontend.tls()
    }

    fn tls_for(&self, server_name: &str) -> Option<Arc<ServerConfig>> {
        self.replicas.as_ref()?.tls_for(server_name)
    }

    async fn handle(self: Arc<Self>, mut request: Request) -> Response {
        // The token is removed, so that `forwardHeaders` can never give it to a server.
        if let Some(token) = request.headers_mut().remove(HOP_HEADER) {
            let Some(replicas) = self
                .replicas
                .as_ref()
                .filter(|replicas| replicas.accepts(&token))
            else {
                let text =
                    "This is not the replica that the request is meant for. Nothing was run.\n";
                return server::text(StatusCode::MISDIRECTED_REQUEST, text);
            };
            if let Some(status) = replicas
                .answer(request.method(), request.uri().path())
                .await
            {
                return server::empty(status);
            }
            if request.uri().path().starts_with(PASSED_PREFIX) {
                return Box::pin(self.ops.clone().serve_passed(request)).await;
            }
            request.extensions_mut().insert(Passed);
        }
        if let Some(waking) = self.waking.as_ref().filter(|it| it.was_frozen()) {
            Box::pin(waking.catch_up()).await;
        }
        self.frontend.clone().handle(request).await
    }
}
