//! The admin API: its token, and the form of its answers. `routes` lists what it serves.

mod calls;
mod confirmations;
mod openapi;
mod overview;
mod profiles;
mod replicas;
mod request;
mod router;
mod routes;
mod search;
mod servers;
mod sessions;
mod sign_ins;
mod sync;
mod users;

use std::fmt::Display;
use std::sync::Arc;

use http::StatusCode;
use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE};
use serde::Serialize;

pub use self::replicas::PASSED_PREFIX;
use self::request::{ApiRequest, Query};
use super::Ops;
use crate::auth::{bearer_token, is_same_secret};
use crate::catalog::Entry;
use crate::http::server::{self, Request, Response, ResponseExt};
use crate::store::{Store, StoreError};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Json, headers};

pub const PREFIX: &str = "/api/v1/";

/// A refused or failed request. The client gets the status, and the message in a JSON body.
pub struct Error(pub StatusCode, pub String);

#[derive(Serialize, schemars::JsonSchema)]
#[schemars(rename = "Error")]
struct ErrorBody {
    error: String,
}

type ApiResult = Result<Response, Error>;

fn bad_request(message: impl Display) -> Error {
    Error(StatusCode::BAD_REQUEST, message.to_string())
}

fn not_found(message: impl Display) -> Error {
    Error(StatusCode::NOT_FOUND, message.to_string())
}

fn conflict(message: impl Display) -> Error {
    Error(StatusCode::CONFLICT, message.to_string())
}

fn no_such_server(name: &str) -> Error {
    not_found(format!("there is no server {name:?}"))
}

fn json_response(status: StatusCode, body: &impl Serialize) -> Response {
    server::with_body(status, headers::JSON, Json::of(body).into_bytes())
        .with(CACHE_CONTROL, "no-store")
}

fn ok(body: &impl Serialize) -> ApiResult {
    Ok(json_response(StatusCode::OK, body))
}

impl From<Error> for Response {
    fn from(Error(status, message): Error) -> Self {
        let response = json_response(status, &ErrorBody { error: message });
        if status == StatusCode::UNAUTHORIZED {
            response.with(WWW_AUTHENTICATE, "Bearer")
        } else {
            response
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl Ops {
    /// Checks the admin token, and then serves the request.
    pub(super) async fn admin(&self, request: Request) -> Response {
        let Some(token) = &self.admin_token else {
            return not_found("the admin API is off; set MCP_SIDECAR_ADMIN_TOKEN to turn it on")
                .into();
        };
        let is_authorized = bearer_token(request.headers())
            .is_some_and(|given| is_same_secret(given, token.expose()));
        if !is_authorized {
            self.services.metrics.rejected(Rejection::Unauthorized);
            return Error(
                StatusCode::UNAUTHORIZED,
                "the admin token is missing or wrong".into(),
            )
            .into();
        }
        let change = (!request.method().is_safe())
            .then(|| format!("{} {}", request.method(), request.uri()));
        let served = async {
            let (route, request) = routes::PUBLIC.read(request, PREFIX).await?;
            self.serve_among_replicas(route, &request).await
        };
        let response = served.await.unwrap_or_else(Response::from);
        if let Some(change) = change {
            self.audit(&change, response.status());
        }
        response
    }

    fn audit(&self, request: &str, status: StatusCode) {
        tracing::info!(request, status = status.as_u16(), "the admin API was used");
        if let Some(log) = &*self.relay.audit.load() {
            log.record_admin_request(request, status);
        }
    }

    /// The server that a request names. With `?profile=`, it is one of that profile's own.
    fn server_of(&self, request: &ApiRequest) -> Result<Arc<Entry>, Error> {
        let name = request.segment("name");
        let Some(profile) = request.query(Query::Profile) else {
            return self.server(name);
        };
        let snapshot = self.catalog.snapshot_of_profile(profile);
        let server = snapshot.and_then(|snapshot| snapshot.entry(name).cloned());
        let server = server.filter(|server| server.config.profile.is_some());
        server.ok_or_else(|| {
            not_found(format!(
                "there is no added profile {profile:?} with its own server {name:?}"
            ))
        })
    }

    fn open_profile(&self, name: &str, tenant: Option<&Arc<str>>) -> Result<Arc<str>, Error> {
        let opened = self.catalog.open_profile(name, tenant);
        opened.map_err(|refusal| not_found(format!("profile {name:?}: {refusal}")))
    }

    fn store(&self) -> &Store {
        &self.services.store
    }

    fn server(&self, name: &str) -> Result<Arc<Entry>, Error> {
        self.catalog
            .snapshot()
            .entry(name)
            .cloned()
            .ok_or_else(|| no_such_server(name))
    }
}

/// Runs a request in a task of its own, so that a client that hangs up can't leave a change half made.
pub(super) async fn run_to_its_end(
    work: impl Future<Output = Response> + Send + 'static,
) -> Response {
    tokio::spawn(work).await.unwrap_or_else(|_| {
        let message = "the request was not finished";
        Error(StatusCode::INTERNAL_SERVER_ERROR, message.into()).into()
    })
}
