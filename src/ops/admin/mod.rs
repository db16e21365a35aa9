//! The admin API: its token, its routes, and the form of its answers.

mod calls;
mod confirmations;
mod overview;
mod profiles;
mod replicas;
mod search;
mod servers;
mod sessions;
mod sign_ins;
mod sync;
mod users;

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Map, Value, json};

pub use self::replicas::PASSED_PREFIX;
use self::servers::read_entry;
use self::sign_ins::SignInRequest;
use super::Ops;
use crate::auth::{bearer_token, is_same_secret};
use crate::caller::{MAX_NAME_BYTES, Owner};
use crate::catalog::Entry;
use crate::http::server::{self, Request, Response, ResponseExt, STALL_TIMEOUT};
use crate::scope::Scope;
use crate::store::{Store, StoreError};
use crate::telemetry::metrics::Rejection;
use crate::wire::{Json, headers};

pub const PREFIX: &str = "/api/v1/";
const MAX_BODY_BYTES: usize = 256 << 10;

/// A refused or failed request. The client gets the status, and the message in a JSON body.
pub struct Error(pub StatusCode, pub String);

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

fn no_such_route() -> Error {
    not_found("there is no such route")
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
        let response = json_response(status, &json!({"error": message}));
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
            self.route_among_replicas(&ApiRequest::read(request, PREFIX).await?)
                .await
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

    /// Serves a request on this replica.
    async fn route(&self, request: &ApiRequest) -> ApiResult {
        let query = request.query.as_deref();
        let user = |name: &str| {
            let [tenant] = read_query(query, ["tenant"])?;
            named_user(tenant, name.into())
        };
        match (request.method.clone(), &request.segments()[..]) {
            (Method::GET, ["servers"]) => ok(&self.reports(|_| true).await),
            (Method::POST, ["servers"]) => self.add(read_entry(request)?).await,
            (Method::GET, ["servers", name]) => self.show(StatusCode::OK, name).await,
            (Method::PATCH, ["servers", name]) => self.edit(name, read_entry(request)?).await,
            (Method::DELETE, ["servers", name]) => self.delete(name).await,
            (Method::GET, ["servers", name, "changes"]) => {
                let [profile] = read_query(query, ["profile"])?;
                servers::show_changes(&*self.server_in(name, profile.as_deref())?)
            }
            (Method::POST, ["servers", name, action @ ..])
                if !matches!(action, [] | ["changes"]) =>
            {
                self.act_on_server(name, action, request).await
            }
            (Method::GET, ["profiles"]) => self.list_profiles(query),
            (Method::GET, ["profiles", name]) => self.show_profile(StatusCode::OK, name).await,
            (Method::PUT, ["profiles", name]) => self.put_profile(name, request.object()?).await,
            (Method::DELETE, ["profiles", name]) => self.delete_profile(name).await,
            (Method::POST, ["test"]) => self.test(read_entry(request)?).await,
            (Method::POST, ["reload"]) => self.reload().await,
            (Method::GET, ["status"]) => self.show_status(),
            (Method::GET, ["tools"]) => self.list_tools(query).await,
            (Method::GET, ["calls"]) => self.list_calls(query),
            (Method::POST, ["calls"]) => self.try_tool(&request.body).await,
            (Method::GET, ["calls", id]) => self.show_call(id),
            (Method::GET, ["confirmations"]) => self.list_confirmations(),
            (Method::GET, ["confirmations", id, "arguments"]) => self.show_arguments(id),
            (Method::POST, ["confirmations", id, "approve"]) => self.approve_call(id, request),
            (Method::POST, ["confirmations", id, "deny"]) => self.deny_call(id, request),
            (Method::GET, ["sessions"]) => self.list_sessions(query),
            (Method::POST, ["sessions"]) => self.open_sessions(request.object()?).await,
            (Method::DELETE, ["sessions", id]) => self.close_session(id),
            // An id that a script has left empty must not close every session.
            (Method::DELETE, ["sessions"]) if query.is_none() && request.path.ends_with('/') => {
                self.close_session("")
            }
            (Method::DELETE, ["sessions"]) => self.close_sessions(query),
            (Method::GET, ["users"]) => self.list_users(query).await,
            (Method::DELETE, ["users", name]) => self.forget_user(name, query).await,
            (Method::DELETE, ["tenants", name]) => self.forget_tenant(name, query).await,
            (Method::GET, ["users", name, "secrets"]) => self.list_secrets(&user(name)?).await,
            (Method::PUT, ["users", name, "secrets", secret]) => {
                self.put_secret(&user(name)?, secret, request.object()?)
                    .await
            }
            (Method::DELETE, ["users", name, "secrets", secret]) => {
                self.delete_secret(&user(name)?, secret).await
            }
            (
                _,
                [
                    "servers" | "test" | "reload" | "status" | "tools" | "sessions" | "calls"
                    | "profiles" | "confirmations" | "users",
                ]
                | ["confirmations", _, "approve" | "deny" | "arguments"]
                | [
                    "servers" | "sessions" | "calls" | "users" | "tenants" | "profiles",
                    _,
                ]
                | ["users", _, "secrets"]
                | ["users", _, "secrets", _]
                | [
                    "servers",
                    _,
                    "refresh" | "changes" | "approve" | "pause" | "resume" | "login" | "logout",
                ]
                | ["servers", _, "login", "confirm"],
            ) => Err(Error(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route does not take that method".into(),
            )),
            _ => Err(no_such_route()),
        }
    }

    /// Serves `POST /servers/{name}/…`. With `?profile=`, the server is one of that profile's own.
    async fn act_on_server(&self, name: &str, action: &[&str], request: &ApiRequest) -> ApiResult {
        let [profile, tenant] = read_query(request.query.as_deref(), ["profile", "tenant"])?;
        let server = self.server_in(name, profile.as_deref())?;
        let sign_in = || SignInRequest::parse(request.object()?, tenant);
        match action {
            ["refresh"] => self.refresh(&server).await,
            ["approve"] => self.approve(&server, request.object()?).await,
            ["pause"] => self.pause(&server, request).await,
            ["resume"] => self.resume(&server).await,
            ["login"] => self.login(&server, &sign_in()?),
            ["login", "confirm"] => self.confirm_login(&server, &sign_in()?).await,
            ["logout"] => self.logout(&server, &sign_in()?).await,
            _ => Err(no_such_route()),
        }
    }

    fn server_in(&self, name: &str, profile: Option<&str>) -> Result<Arc<Entry>, Error> {
        let Some(profile) = profile else {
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

/// A request that has been read in full.
struct ApiRequest {
    method: Method,
    /// As it was given, after the prefix.
    path: String,
    decoded_segments: Vec<String>,
    query: Option<String>,
    body: Bytes,
}

impl ApiRequest {
    async fn read(request: Request, prefix: &str) -> Result<Self, Error> {
        let (head, body) = request.into_parts();
        let limited = Limited::new(body, MAX_BODY_BYTES);
        let Ok(Ok(body)) = tokio::time::timeout(STALL_TIMEOUT, limited.collect()).await else {
            return Err(bad_request("the body broke off, or is larger than 256 KiB"));
        };
        let path = head.uri.path().trim_start_matches(prefix);
        let query = head.uri.query().map(String::from);
        Ok(Self::new(head.method, path, query, body.to_bytes()))
    }

    fn new(method: Method, path: &str, query: Option<String>, body: Bytes) -> Self {
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        Self {
            method,
            path: path.into(),
            decoded_segments: path.trim_end_matches('/').split('/').map(decode).collect(),
            query,
            body,
        }
    }

    fn segments(&self) -> Vec<&str> {
        self.decoded_segments.iter().map(String::as_str).collect()
    }

    /// The body as a JSON object. No body counts as an empty object.
    fn object(&self) -> Result<Map<String, Value>, Error> {
        if self.body.is_empty() {
            return Ok(Map::new());
        }
        match serde_json::from_slice(&self.body) {
            Ok(Value::Object(object)) => Ok(object),
            Ok(_) => Err(bad_request("the body must be a JSON object")),
            Err(error) => Err(bad_request(format!("the body is not valid JSON: {error}"))),
        }
    }
}

/// Reads the values of `keys` from a query string. A misspelt, repeated or empty parameter is an
/// error, because ignoring it would act on others than the operator meant.
fn read_query<const N: usize>(
    query: Option<&str>,
    keys: [&str; N],
) -> Result<[Option<String>; N], Error> {
    let mut values = [const { None }; N];
    for (key, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        let position = keys.iter().position(|known| *known == key);
        let Some(index) = position.filter(|&index| values[index].is_none()) else {
            let keys = keys.join(", ");
            return Err(bad_request(format!(
                "{key}: expected each of {keys} at most once"
            )));
        };
        if value.is_empty() {
            return Err(bad_request(format!("{key}: empty")));
        }
        values[index] = Some(value.into_owned());
    }
    Ok(values)
}

fn read_count(key: &str, given: Option<String>) -> Result<Option<usize>, Error> {
    let count = given.map(|text| text.parse()).transpose();
    count.map_err(|_| bad_request(format!("{key}: expected a whole number")))
}

fn scope_name(field: &str, given: Option<String>) -> Result<Arc<str>, Error> {
    match given {
        None => Ok(Scope::default_name()),
        Some(name) if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(name.into()),
        Some(_) => Err(bad_request(format!(
            "{field}: expected a string of 1 to {MAX_NAME_BYTES} bytes"
        ))),
    }
}

fn tenant_name(given: Option<String>) -> Result<Option<Arc<str>>, Error> {
    given
        .map(|tenant| scope_name("tenant", Some(tenant)))
        .transpose()
}

/// A user who can have secrets and sign-ins.
fn named_user(tenant: Option<String>, user: String) -> Result<Owner, Error> {
    let owner = Owner {
        tenant: tenant_name(tenant)?,
        user: scope_name("user", Some(user))?,
    };
    if !owner.is_named() {
        return Err(bad_request(
            "user: `default` stands for the callers with no name, who have no secrets or sign-ins",
        ));
    }
    Ok(owner)
}
