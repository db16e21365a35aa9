//! The operations listener: probes, metrics, the status page and the admin API.

mod admin;
mod entries;
mod page;
pub mod report;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_rustls::rustls::ServerConfig;

pub use self::admin::PASSED_PREFIX;
use crate::catalog::{Catalog, Pool};
use crate::config::Secret;
use crate::http::server::{self, ClientCertificate, Handler, Request, Response, Site};
use crate::relay::Relay;
use crate::replicas::Replicas;
use crate::services::Services;
use crate::store::StoreError;

const MAX_CONNECTIONS: usize = 512;

/// Asks the app to bring the running proxy in line with something, and to say when it has.
pub enum ReconcileRequest {
    File(oneshot::Sender<Result<(), Box<dyn Error + Send + Sync>>>),
    Store(oneshot::Sender<Result<(), StoreError>>),
}

pub struct OpsInputs {
    pub relay: Arc<Relay>,
    pub replicas: Option<Arc<Replicas>>,
    pub reconcile: mpsc::Sender<ReconcileRequest>,
    /// Without a token, the admin API is off.
    pub admin_token: Option<Secret>,
    pub is_on_loopback: bool,
    /// Where MCP is served, if anywhere.
    pub mcp_address: Option<SocketAddr>,
}

/// Handles the requests that arrive at the operations listener.
pub struct Ops {
    services: Arc<Services>,
    catalog: Arc<Catalog>,
    pool: Arc<Pool>,
    relay: Arc<Relay>,
    replicas: Option<Arc<Replicas>>,
    reconcile: mpsc::Sender<ReconcileRequest>,
    admin_token: Option<Secret>,
    site: Site,
    mcp_address: Option<SocketAddr>,
    connections: Arc<Semaphore>,
}

impl Ops {
    pub fn new(inputs: OpsInputs) -> Arc<Self> {
        if inputs.admin_token.is_some() {
            inputs.relay.confirmations.open_to_operators();
        }
        Arc::new(Self {
            services: inputs.relay.services.clone(),
            catalog: inputs.relay.catalog.clone(),
            pool: inputs.relay.pool.clone(),
            relay: inputs.relay,
            replicas: inputs.replicas,
            reconcile: inputs.reconcile,
            admin_token: inputs.admin_token,
            site: Site {
                is_on_loopback: inputs.is_on_loopback,
                has_page: true,
            },
            mcp_address: inputs.mcp_address,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    fn liveness(&self) -> Response {
        match self.services.dead_task() {
            None => server::text(StatusCode::OK, "ok\n"),
            Some(_) => server::text(
                StatusCode::SERVICE_UNAVAILABLE,
                "a background task has died; see the log\n",
            ),
        }
    }

    fn readiness(&self) -> Response {
        let (snapshot, store) = (self.catalog.snapshot(), &self.services.store);
        let reason = if self.services.draining.is_cancelled() {
            "draining\n"
        } else if store.is_shared() && store.error().is_some() {
            "the store has not been reached yet; see the log\n"
        } else if self.services.is_outsider.load(Relaxed) {
            "waiting for the other replicas to learn of this one\n"
        } else if !self.catalog.has_started() {
            "waiting for servers to list their tools\n"
        } else if !snapshot.has_required_servers() {
            "a required server is down\n"
        } else {
            return server::text(StatusCode::OK, "ready\n");
        };
        server::text(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    fn metrics(&self) -> Response {
        let snapshot = self.catalog.snapshot();
        let enabled = snapshot.entries.iter().filter(|it| it.config.is_enabled());
        let server_health = enabled.map(|server| (server.name(), server.state().is_up()));
        let bytes_in_flight = self.services.memory.budget.used();
        let failed_installs = snapshot
            .entries
            .iter()
            .filter_map(|server| Some((server.name(), server.install_status()?.problem.is_some())));
        let mut endpoints = Vec::new();
        for server in snapshot.entries.iter() {
            let upstream = server.upstream().into_iter();
            let reports = upstream.flat_map(|it| it.connector.report_endpoints());
            endpoints.extend(reports.map(|report| (server.name(), report)));
        }
        let metrics = &self.services.metrics;
        let body = metrics.render(server_health, failed_installs, &endpoints, bytes_in_flight);
        server::with_body(StatusCode::OK, prometheus::TEXT_FORMAT, body)
    }
}

impl Handler for Ops {
    type Permit = OwnedSemaphorePermit;

    fn admit(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    fn tls(&self) -> Option<Arc<ServerConfig>> {
        let settings = self.catalog.settings();
        Some(settings.tls.as_ref()?.config_for_probes.clone())
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let settings = self.catalog.settings();
        let lacks_certificate = settings.checks_client_certificates()
            && request.extensions().get::<ClientCertificate>().is_none();
        // Probes and metrics are exempt from the Host check, because Kubernetes and Prometheus
        // reach them by the pod's address.
        match request.uri().path() {
            "/healthz" if is_read => return self.liveness(),
            "/readyz" if is_read => return self.readiness(),
            _ if lacks_certificate => {
                return server::text(StatusCode::FORBIDDEN, "a client certificate is required\n");
            }
            "/metrics" if is_read => return self.metrics(),
            _ => {}
        }
        if let Err((reason, text)) = server::check_site(self.site, &settings, request.headers()) {
            self.services.metrics.rejected(reason);
            return admin::Error(StatusCode::FORBIDDEN, text.into()).into();
        }
        if request.uri().path().starts_with(admin::PREFIX) {
            return admin::run_to_its_end(async move { self.admin(request).await }).await;
        }
        match page::file(request.uri().path()) {
            Some(response) if is_read => response,
            _ => server::text(StatusCode::NOT_FOUND, "not found\n"),
        }
    }
}
