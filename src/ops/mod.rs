//! The operations listener: probes, metrics, the status page and the admin API.

mod admin;
mod entries;
mod page;
pub mod report;

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::config::Secret;
use crate::http::server::{self, Handler, Request, Response, Site};
use crate::relay::Relay;

const MAX_CONNECTIONS: usize = 512;

/// Asks the app to bring the running servers in line with what is configured.
pub struct Reconcile {
    /// Otherwise only the state store is read again.
    pub reread_file: bool,
    pub done: oneshot::Sender<Result<(), String>>,
}

pub struct Ops {
    relay: Arc<Relay>,
    reconcile: mpsc::Sender<Reconcile>,
    admin_token: Option<Secret>,
    site: Site,
    /// Where MCP is served, if anywhere.
    mcp_address: Option<SocketAddr>,
    connections: Arc<Semaphore>,
}

impl Ops {
    pub fn new(
        relay: Arc<Relay>,
        reconcile: mpsc::Sender<Reconcile>,
        admin_token: Option<Secret>,
        is_on_loopback: bool,
        mcp_address: Option<SocketAddr>,
    ) -> Arc<Self> {
        let (site, connections) = (
            Site {
                is_on_loopback,
                has_page: true,
            },
            Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        );
        Arc::new(Self {
            relay,
            reconcile,
            admin_token,
            site,
            mcp_address,
            connections,
        })
    }

    fn readiness(&self) -> Response {
        let snapshot = self.relay.catalog.snapshot();
        let obstacle = match () {
            () if self.relay.draining.is_cancelled() => "draining\n",
            () if snapshot.is_in_first_discovery() => "waiting for servers to list their tools\n",
            () if !snapshot.has_required_servers() => "a required server is down\n",
            () => return server::text(StatusCode::OK, "ready\n"),
        };
        server::text(StatusCode::SERVICE_UNAVAILABLE, obstacle)
    }

    fn metrics(&self) -> Response {
        let (catalog, snapshot) = (&self.relay.catalog, self.relay.catalog.snapshot());
        let up = snapshot
            .servers
            .iter()
            .filter(|it| it.config.is_enabled())
            .map(|it| (it.name(), it.is_up()));
        server::full(
            StatusCode::OK,
            prometheus::TEXT_FORMAT,
            self.relay.metrics.render(up, catalog.memory().used()),
        )
    }
}

impl Handler for Ops {
    type Permit = OwnedSemaphorePermit;

    fn admit(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        // Exempt from the Host check: Kubernetes and Prometheus come by the pod's address.
        match request.uri().path() {
            "/healthz" if is_read => return server::text(StatusCode::OK, "ok\n"),
            "/readyz" if is_read => return self.readiness(),
            "/metrics" if is_read => return self.metrics(),
            _ => {}
        }
        if let Err((reason, text)) =
            server::check_site(self.site, &self.relay.catalog.settings(), request.headers())
        {
            self.relay.metrics.rejected(reason);
            return admin::Error(StatusCode::FORBIDDEN, text.into()).into();
        }
        if request.uri().path().starts_with(admin::PREFIX) {
            // A task of its own, so that a client that hangs up can't leave a change half made.
            let unfinished = |_| {
                admin::Error(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "the request was not finished".into(),
                )
                .into()
            };
            return tokio::spawn(async move { self.admin(request).await })
                .await
                .unwrap_or_else(unfinished);
        }
        page::file(request.uri().path())
            .filter(|_| is_read)
            .unwrap_or_else(|| server::text(StatusCode::NOT_FOUND, "not found\n"))
    }
}
