//! The admin API. A change to a server is validated like an entry in the config file, stored, and
//! then applied by the same reconcile step that applies the file.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::entries::{self, Entry};
use super::report::{ServerReport, SessionReport, ToolReport};
use super::{Ops, ReconcileRequest};
use crate::auth::{bearer_token, is_same_secret};
use crate::catalog::Server;
use crate::config::{ApiEntryError, Origin, ServerConfig, Settings};
use crate::http::server::{self, Request, Response, ResponseExt, STALL_TIMEOUT};
use crate::pool::Scope;
use crate::store::{Store, StoreError};
use crate::telemetry::metrics::{Eviction, Rejection};
use crate::wire::{Json, ListKind, headers};

pub const PREFIX: &str = "/api/v1/";
const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 128;

/// A refused or failed request. The client gets the status, and the message in a JSON body.
pub struct Error(pub StatusCode, pub String);

type ApiResult = Result<Response, Error>;

fn bad_request(message: impl Display) -> Error {
    Error(StatusCode::BAD_REQUEST, message.to_string())
}

fn not_found(name: &str) -> Error {
    Error(
        StatusCode::NOT_FOUND,
        format!("there is no server {name:?}"),
    )
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    server::with_body(status, headers::JSON, Json::of(body).into_bytes())
        .with(CACHE_CONTROL, "no-store")
}

fn ok(body: &impl Serialize) -> ApiResult {
    Ok(json(StatusCode::OK, body))
}

impl From<Error> for Response {
    fn from(Error(status, message): Error) -> Self {
        let response = json(status, &json!({"error": message}));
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
            return Error(
                StatusCode::NOT_FOUND,
                "the admin API is off; set MCP_SIDECAR_ADMIN_TOKEN to turn it on".into(),
            )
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
        self.route(request).await.unwrap_or_else(Response::from)
    }

    async fn route(&self, request: Request) -> ApiResult {
        let method = request.method().clone();
        let uri = request.uri().clone();
        let path = uri.path().trim_start_matches(PREFIX).trim_end_matches('/');
        let decoded: Vec<_> = path
            .split('/')
            .map(|segment| percent_decode_str(segment).decode_utf8_lossy())
            .collect();
        let segments: Vec<&str> = decoded.iter().map(|segment| &**segment).collect();
        match (method, &segments[..]) {
            (Method::GET, ["servers"]) => ok(&self.reports(|_| true).await),
            (Method::POST, ["servers"]) => self.add(read_entry(request).await?).await,
            (Method::GET, ["servers", name]) => self.show(StatusCode::OK, name).await,
            (Method::PATCH, ["servers", name]) => self.edit(name, read_entry(request).await?).await,
            (Method::DELETE, ["servers", name]) => self.delete(name).await,
            (Method::POST, ["servers", name, "refresh"]) => self.refresh(name).await,
            (Method::POST, ["servers", name, "approve"]) => self.approve(name).await,
            (Method::POST, ["test"]) => self.test(read_entry(request).await?).await,
            (Method::POST, ["reload"]) => self.reload().await,
            (Method::GET, ["tools"]) => self.list_tools(),
            (Method::GET, ["sessions"]) => self.list_sessions(&SessionFilter::parse(uri.query())?),
            (Method::DELETE, ["sessions"]) => {
                self.close_sessions(&SessionFilter::parse(uri.query())?)
            }
            (
                _,
                ["servers" | "test" | "reload" | "tools" | "sessions"]
                | ["servers", _]
                | ["servers", _, "refresh" | "approve"],
            ) => Err(Error(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route does not take that method".into(),
            )),
            _ => Err(Error(
                StatusCode::NOT_FOUND,
                "there is no such route".into(),
            )),
        }
    }

    fn store(&self) -> &Store {
        &self.services.store
    }

    fn server(&self, name: &str) -> Result<Arc<Server>, Error> {
        self.catalog
            .snapshot()
            .server(name)
            .cloned()
            .ok_or_else(|| not_found(name))
    }

    /// Refuses the name of a server from the config file, which the API may not change.
    fn check_not_in_file(&self, name: &str) -> Result<(), Error> {
        let is_in_file = self
            .server(name)
            .is_ok_and(|server| server.config.origin == Origin::File);
        if is_in_file {
            return Err(Error(
                StatusCode::CONFLICT,
                format!("name: {name:?} is a server of the config file; change it there"),
            ));
        }
        Ok(())
    }

    /// Asks the app to apply what is configured and stored, and waits until it has done so.
    async fn reconcile(&self, reread_file: bool) -> Result<(), Error> {
        let (done, receiver) = oneshot::channel();
        let _ = self
            .reconcile
            .send(ReconcileRequest { reread_file, done })
            .await;
        match receiver.await {
            Ok(result) => result.map_err(bad_request),
            Err(_) => Err(Error(
                StatusCode::SERVICE_UNAVAILABLE,
                "the proxy is shutting down".into(),
            )),
        }
    }

    /// Reports on each server whose name `is_wanted` accepts.
    async fn reports(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<ServerReport> {
        let mut stored_entries: HashMap<String, Entry> = self
            .store()
            .servers
            .all()
            .await
            .into_iter()
            .flatten()
            .collect();
        let snapshot = self.catalog.snapshot();
        let view = snapshot.whole_view();
        let report = |server: &Arc<Server>| {
            let entry = stored_entries
                .remove(server.name())
                .filter(|_| server.config.origin == Origin::Api);
            ServerReport {
                settings: entry.map(entries::without_secrets),
                ..ServerReport::new(server, &view)
            }
        };
        snapshot
            .servers
            .iter()
            .filter(|server| is_wanted(server.name()))
            .map(report)
            .collect()
    }

    async fn show(&self, status: StatusCode, name: &str) -> ApiResult {
        let reports = self.reports(|server_name| server_name == name).await;
        let report = reports.first().ok_or_else(|| not_found(name))?;
        Ok(json(status, report))
    }

    async fn add(&self, mut entry: Entry) -> ApiResult {
        let name = take_name(&mut entry)?.ok_or_else(|| bad_request("name: missing"))?;
        // Patching an empty entry drops the keys that are null.
        let entry = entries::patch(Entry::new(), entry);
        validate(&name, &entry, &self.catalog.settings(), self.mcp_address)?;
        self.check_not_in_file(&name)?;
        let name_taken = || {
            Error(
                StatusCode::CONFLICT,
                format!("name: there is already a server {name:?}"),
            )
        };
        self.store()
            .servers
            .update(&name, |old: Option<Entry>| match old {
                Some(_) => Err(name_taken()),
                None => Ok(entry.clone()),
            })
            .await??;
        self.reconcile(false).await?;
        self.show(StatusCode::CREATED, &name).await
    }

    async fn edit(&self, name: &str, mut changes: Entry) -> ApiResult {
        self.check_not_in_file(name)?;
        if take_name(&mut changes)?.is_some_and(|given| given != name) {
            return Err(bad_request(
                "name: a server can't be renamed; delete it and add it again",
            ));
        }
        if changes.get("enabled").is_some_and(Value::is_null) {
            return Err(bad_request("enabled: expected true or false, and not null"));
        }
        let settings = self.catalog.settings();
        let apply = |old: Option<Entry>| -> Result<Entry, Error> {
            let old = old.ok_or_else(|| not_found(name))?;
            let entry = entries::patch(old, changes.clone());
            validate(name, &entry, &settings, self.mcp_address)?;
            Ok(entry)
        };
        self.store().servers.update(name, apply).await??;
        self.reconcile(false).await?;
        self.show(StatusCode::OK, name).await
    }

    async fn delete(&self, name: &str) -> ApiResult {
        self.check_not_in_file(name)?;
        if !self.store().servers.remove(name).await? {
            return Err(not_found(name));
        }
        self.reconcile(false).await?;
        self.store().pins.forget(name).await;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    async fn refresh(&self, name: &str) -> ApiResult {
        self.server(name)?.refresh().await;
        // The server is looked up again to see the snapshot that the refresh has published.
        let refreshed = self.server(name)?;
        ok(&ServerCheck::of(&refreshed))
    }

    async fn approve(&self, name: &str) -> ApiResult {
        let server = self.server(name)?;
        if !server.config.pin {
            return Err(Error(
                StatusCode::CONFLICT,
                format!("the server {name:?} does not have `pin: true`"),
            ));
        }
        self.catalog.approve(&server).await?;
        let approved: Vec<_> = server
            .changes()
            .into_iter()
            .map(|change| change.tool)
            .collect();
        ok(&json!({"approved": approved}))
    }

    /// Connects to the server that an entry describes, without storing the entry.
    async fn test(&self, mut entry: Entry) -> ApiResult {
        let name = take_name(&mut entry)?.unwrap_or("test".into());
        let settings = self.catalog.settings();
        // The entry is validated as given first, so that the overrides below can't hide a mistake.
        validate(&name, &entry, &settings, self.mcp_address)?;
        entry.insert("enabled".into(), true.into());
        entry.insert("pin".into(), false.into());
        let config = validate(&name, &entry, &settings, self.mcp_address)?;
        ok(&self.catalog.test_server(config, ServerCheck::of).await)
    }

    async fn reload(&self) -> ApiResult {
        self.reconcile(true).await?;
        ok(&json!({"ok": true}))
    }

    fn list_tools(&self) -> ApiResult {
        let view = self.catalog.snapshot().whole_view();
        let routes = view.routes(ListKind::Tools);
        let reports: Vec<_> = routes.iter().map(ToolReport::from).collect();
        ok(&reports)
    }

    fn list_sessions(&self, filter: &SessionFilter) -> ApiResult {
        let sessions = self.pool.sessions();
        let chosen = sessions
            .iter()
            .filter(|session| filter.matches(session.server.name(), &session.session_key.scope));
        let mut reports: Vec<SessionReport> = chosen.map(SessionReport::from).collect();
        reports.sort_by_key(|report| (report.server, report.profile, report.user, report.thread));
        ok(&reports)
    }

    fn close_sessions(&self, filter: &SessionFilter) -> ApiResult {
        let closed = self.pool.evict(Eviction::Requested, |server, session_key| {
            filter.matches(server.name(), &session_key.scope)
        });
        ok(&json!({"closed": closed}))
    }
}

/// Whether a server could list its tools, as the `test` and `refresh` routes report it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServerCheck {
    ok: bool,
    tool_count: usize,
    error: Option<String>,
}

impl ServerCheck {
    fn of(server: &Server) -> Self {
        let error = match server.failure() {
            Some(failure) => Some(failure.cause),
            None if !server.config.is_enabled() => Some("it is disabled".into()),
            None => None,
        };
        Self {
            ok: error.is_none(),
            tool_count: server.offer.tools.len(),
            error,
        }
    }
}

/// The server, profile, user and thread that a session must have, in that order. `None` matches
/// any value.
#[derive(Default)]
struct SessionFilter([Option<String>; 4]);

impl SessionFilter {
    /// Reads a query string. A misspelt, repeated or empty parameter is an error, because ignoring
    /// it would close more sessions than the operator meant to.
    fn parse(query: Option<&str>) -> Result<Self, Error> {
        const KEYS: [&str; 4] = ["server", "profile", "user", "thread"];
        let mut filter = Self::default();
        for (key, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            let position = KEYS.iter().position(|known| *known == key);
            let index = match position {
                Some(index) if filter.0[index].is_none() => index,
                _ => {
                    let keys = KEYS.join(", ");
                    return Err(bad_request(format!(
                        "{key}: expected each of {keys} at most once"
                    )));
                }
            };
            if value.is_empty() {
                return Err(bad_request(format!("{key}: empty")));
            }
            filter.0[index] = Some(value.into_owned());
        }
        Ok(filter)
    }

    fn matches(&self, server: &str, scope: &Scope) -> bool {
        let actual = [server, scope.profile(), scope.user(), scope.thread()];
        self.0
            .iter()
            .zip(actual)
            .all(|(wanted, actual)| wanted.as_deref().is_none_or(|wanted| wanted == actual))
    }
}

/// Reads a request's body as a server entry, with its keys in their native spelling.
async fn read_entry(request: Request) -> Result<Entry, Error> {
    let limited = Limited::new(request.into_body(), MAX_BODY_BYTES);
    let Ok(Ok(body)) = tokio::time::timeout(STALL_TIMEOUT, limited.collect()).await else {
        return Err(bad_request("the body broke off, or is larger than 256 KiB"));
    };
    match serde_json::from_slice(&body.to_bytes()) {
        Ok(Value::Object(entry)) => entries::normalize(entry).map_err(bad_request),
        Ok(_) => Err(bad_request("the body must be a JSON object")),
        Err(error) => Err(bad_request(format!("the body is not valid JSON: {error}"))),
    }
}

/// Removes `name` from an entry and returns it, trimmed. A name that can't be used is an error.
fn take_name(entry: &mut Entry) -> Result<Option<String>, Error> {
    let Some(name) = entry.shift_remove("name") else {
        return Ok(None);
    };
    match name.as_str().map(str::trim) {
        Some(name) if is_usable_name(name) => Ok(Some(name.into())),
        _ => Err(bad_request(format!(
            "name: expected a string of 1 to {MAX_NAME_BYTES} bytes"
        ))),
    }
}

fn is_usable_name(name: &str) -> bool {
    // A name of only dots is refused because `.` and `..` can't be a segment of a URL's path.
    name.len() <= MAX_NAME_BYTES
        && !name.trim_matches('.').is_empty()
        && !name.contains(char::is_control)
}

/// Turns an entry into a server's config. An entry that points at `own_address`, where the proxy
/// itself serves MCP, is refused.
fn validate(
    name: &str,
    entry: &Entry,
    settings: &Settings,
    own_address: Option<SocketAddr>,
) -> Result<ServerConfig, Error> {
    match ServerConfig::from_api(name, &entry.clone().into(), settings) {
        (config, None) if own_address.is_some_and(|address| config.points_at(address)) => {
            Err(bad_request("url: this is the proxy's own address"))
        }
        (config, None) => Ok(config),
        (_, Some(refusal @ ApiEntryError::Command)) => {
            Err(Error(StatusCode::FORBIDDEN, refusal.to_string()))
        }
        (_, Some(ApiEntryError::Invalid(reason))) => Err(bad_request(reason)),
    }
}
