//! The admin API. A change is validated as the file is, stored, and then applied by the same reconcile step.

use std::collections::HashMap;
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
use super::{Ops, Reconcile};
use crate::auth::{bearer_token, is_same_secret};
use crate::catalog::Server;
use crate::config::{ApiEntryError, Origin, ServerConfig, Settings};
use crate::http::server::{self, Request, Response, ResponseExt, STALL_LIMIT};
use crate::store::{RecordKind, Store, StoreError};
use crate::telemetry::metrics::{Eviction, Rejection};
use crate::wire::{Json, ListKind, headers};

pub const PREFIX: &str = "/api/v1/";
const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 128;

pub struct Error(pub StatusCode, pub String);

type Answer = Result<Response, Error>;

fn bad_request(message: impl Into<String>) -> Error {
    Error(StatusCode::BAD_REQUEST, message.into())
}

fn not_found(name: &str) -> Error {
    Error(
        StatusCode::NOT_FOUND,
        format!("there is no server {name:?}"),
    )
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    server::full(status, headers::JSON, Json::of(body).into_bytes()).with(CACHE_CONTROL, "no-store")
}

fn ok(body: &impl Serialize) -> Answer {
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
    pub(super) async fn admin(&self, request: Request) -> Response {
        let Some(token) = &self.admin_token else {
            return Error(
                StatusCode::NOT_FOUND,
                "the admin API is off; set MCP_SIDECAR_ADMIN_TOKEN to turn it on".into(),
            )
            .into();
        };
        if !bearer_token(request.headers())
            .is_some_and(|given| is_same_secret(given, token.expose()))
        {
            self.relay.metrics.rejected(Rejection::Unauthorized);
            return Error(
                StatusCode::UNAUTHORIZED,
                "the admin token is missing or wrong".into(),
            )
            .into();
        }
        self.route(request).await.unwrap_or_else(Response::from)
    }

    async fn route(&self, request: Request) -> Answer {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let segments = uri
            .path()
            .trim_start_matches(PREFIX)
            .trim_end_matches('/')
            .split('/');
        let segments: Vec<_> = segments
            .map(|segment| percent_decode_str(segment).decode_utf8_lossy())
            .collect();
        match (
            method,
            &segments
                .iter()
                .map(|segment| &**segment)
                .collect::<Vec<_>>()[..],
        ) {
            (Method::GET, ["servers"]) => ok(&self.reports(|_| true).await),
            (Method::POST, ["servers"]) => self.add(read_entry(request).await?).await,
            (Method::GET, ["servers", name]) => self.show(StatusCode::OK, name).await,
            (Method::PATCH, ["servers", name]) => self.edit(name, read_entry(request).await?).await,
            (Method::DELETE, ["servers", name]) => self.delete(name).await,
            (Method::POST, ["servers", name, "refresh"]) => self.refresh(name).await,
            (Method::POST, ["servers", name, "approve"]) => self.approve(name).await,
            (Method::POST, ["test"]) => self.test(read_entry(request).await?).await,
            (Method::POST, ["reload"]) => self
                .reconcile(true)
                .await
                .and_then(|()| ok(&json!({"ok": true}))),
            (Method::GET, ["tools"]) => {
                let view = self.relay.catalog.snapshot().whole_view();
                ok(&view
                    .routes(ListKind::Tools)
                    .iter()
                    .map(ToolReport::from)
                    .collect::<Vec<_>>())
            }
            (Method::GET, ["sessions"]) => self.sessions(&Filter::parse(uri.query())?),
            (Method::DELETE, ["sessions"]) => {
                let filter = Filter::parse(uri.query())?;
                let closed = self
                    .relay
                    .catalog
                    .pool
                    .evict(Eviction::Requested, |server, session_key| {
                        filter.matches(server.name(), &session_key.scope)
                    });
                ok(&json!({"closed": closed}))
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
        self.relay.catalog.store()
    }

    fn server(&self, name: &str) -> Result<Arc<Server>, Error> {
        self.relay
            .catalog
            .snapshot()
            .server(name)
            .cloned()
            .ok_or_else(|| not_found(name))
    }

    fn check_not_in_file(&self, name: &str) -> Result<(), Error> {
        if self
            .server(name)
            .is_ok_and(|server| server.config.origin == Origin::File)
        {
            Err(Error(
                StatusCode::CONFLICT,
                format!("name: {name:?} is a server of the config file; change it there"),
            ))
        } else {
            Ok(())
        }
    }

    async fn reconcile(&self, reread_file: bool) -> Result<(), Error> {
        let (done, result) = oneshot::channel();
        let _ = self.reconcile.send(Reconcile { reread_file, done }).await;
        result
            .await
            .map_err(|_| {
                Error(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the proxy is shutting down".into(),
                )
            })?
            .map_err(bad_request)
    }

    async fn reports(&self, choose: impl Fn(&str) -> bool) -> Vec<ServerReport> {
        let mut entries: HashMap<String, Entry> = self
            .store()
            .all(RecordKind::Servers)
            .await
            .into_iter()
            .flatten()
            .collect();
        let snapshot = self.relay.catalog.snapshot();
        let view = snapshot.whole_view();
        let report = |server: &Arc<Server>| {
            let entry = entries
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
            .filter(|server| choose(server.name()))
            .map(report)
            .collect()
    }

    async fn show(&self, status: StatusCode, name: &str) -> Answer {
        self.reports(|it| it == name)
            .await
            .first()
            .map(|report| json(status, report))
            .ok_or_else(|| not_found(name))
    }

    async fn add(&self, mut entry: Entry) -> Answer {
        let name = take_name(&mut entry)?.ok_or_else(|| bad_request("name: missing"))?;
        let entry = entries::patch(Entry::new(), entry);
        validate(
            &name,
            &entry,
            &self.relay.catalog.settings(),
            self.mcp_address,
        )?;
        self.check_not_in_file(&name)?;
        let taken = Error(
            StatusCode::CONFLICT,
            format!("name: there is already a server {name:?}"),
        );
        self.store()
            .update(RecordKind::Servers, &name, |old: Option<Entry>| {
                old.map_or(Ok(entry), |_| Err(taken))
            })
            .await??;
        self.reconcile(false).await?;
        self.show(StatusCode::CREATED, &name).await
    }

    async fn edit(&self, name: &str, mut changes: Entry) -> Answer {
        self.check_not_in_file(name)?;
        if take_name(&mut changes)?.is_some_and(|given| given != name) {
            return Err(bad_request(
                "name: a server can't be renamed; delete it and add it again",
            ));
        }
        if changes.get("enabled").is_some_and(Value::is_null) {
            return Err(bad_request("enabled: expected true or false, and not null"));
        }
        let (settings, owned_name, own_address) = (
            self.relay.catalog.settings(),
            name.to_owned(),
            self.mcp_address,
        );
        let apply = move |old: Option<Entry>| {
            let entry = entries::patch(old.ok_or_else(|| not_found(&owned_name))?, changes);
            validate(&owned_name, &entry, &settings, own_address).map(|_| entry)
        };
        self.store()
            .update(RecordKind::Servers, name, apply)
            .await??;
        self.reconcile(false).await?;
        self.show(StatusCode::OK, name).await
    }

    async fn delete(&self, name: &str) -> Answer {
        self.check_not_in_file(name)?;
        if !self.store().remove(RecordKind::Servers, name).await? {
            return Err(not_found(name));
        }
        self.reconcile(false).await?;
        self.relay.catalog.forget(name, &[RecordKind::Pins]).await;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    async fn refresh(&self, name: &str) -> Answer {
        self.server(name)?.refresh().await;
        ok(&Trial::of(&*self.server(name)?))
    }

    async fn approve(&self, name: &str) -> Answer {
        let server = self.server(name)?;
        if !server.config.pin {
            return Err(Error(
                StatusCode::CONFLICT,
                format!("the server {name:?} does not have `pin: true`"),
            ));
        }
        self.relay.catalog.approve(&server).await?;
        ok(
            &json!({"approved": server.changes().into_iter().map(|change| change.tool).collect::<Vec<_>>()}),
        )
    }

    async fn test(&self, mut entry: Entry) -> Answer {
        let (name, settings) = (
            take_name(&mut entry)?.unwrap_or("test".into()),
            self.relay.catalog.settings(),
        );
        validate(&name, &entry, &settings, self.mcp_address)?;
        entry.extend([
            ("enabled".into(), true.into()),
            ("pin".into(), false.into()),
        ]);
        let config = validate(&name, &entry, &settings, self.mcp_address)?;
        ok(&self.relay.catalog.try_out(config, Trial::of).await)
    }

    fn sessions(&self, filter: &Filter) -> Answer {
        let sessions = self.relay.catalog.pool.sessions();
        let chosen = sessions
            .iter()
            .filter(|session| filter.matches(session.server.name(), &session.session_key.scope));
        let mut reports: Vec<SessionReport> = chosen.map(SessionReport::from).collect();
        reports.sort_by_key(|report| (report.server, report.profile, report.user, report.thread));
        ok(&reports)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trial {
    ok: bool,
    tool_count: usize,
    error: Option<String>,
}

impl Trial {
    fn of(server: &Server) -> Self {
        let disabled = || (!server.config.is_enabled()).then(|| "it is disabled".into());
        let error = server
            .failure()
            .map(|failure| failure.cause)
            .or_else(disabled);
        Self {
            ok: error.is_none(),
            tool_count: server.offer.tools.len(),
            error,
        }
    }
}

/// What a session's server, profile, user and thread must be.
#[derive(Default)]
struct Filter([Option<String>; 4]);

impl Filter {
    /// A misspelt or empty parameter is an error: ignoring it would close more than was meant.
    fn parse(query: Option<&str>) -> Result<Self, Error> {
        const KEYS: [&str; 4] = ["server", "profile", "user", "thread"];
        let mut filter = Self::default();
        for (key, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            let slot = KEYS
                .iter()
                .position(|known| *known == key)
                .map(|at| &mut filter.0[at])
                .filter(|slot| slot.is_none());
            let slot = slot.ok_or_else(|| {
                bad_request(format!(
                    "{key}: expected each of {} at most once",
                    KEYS.join(", ")
                ))
            })?;
            *slot = Some(
                Some(value.into_owned())
                    .filter(|it| !it.is_empty())
                    .ok_or_else(|| bad_request(format!("{key}: empty")))?,
            );
        }
        Ok(filter)
    }

    fn matches(&self, server: &str, scope: &crate::pool::Scope) -> bool {
        let actual = [server, scope.profile(), scope.user(), scope.thread()];
        self.0
            .iter()
            .zip(actual)
            .all(|(wanted, actual)| wanted.as_deref().is_none_or(|wanted| wanted == actual))
    }
}

async fn read_entry(request: Request) -> Result<Entry, Error> {
    let body = tokio::time::timeout(
        STALL_LIMIT,
        Limited::new(request.into_body(), MAX_BODY_BYTES).collect(),
    )
    .await;
    let body = body
        .ok()
        .and_then(Result::ok)
        .ok_or_else(|| bad_request("the body broke off, or is larger than 256 KiB"))?;
    match serde_json::from_slice(&body.to_bytes()) {
        Ok(Value::Object(entry)) => entries::normalize(entry).map_err(bad_request),
        Ok(_) => Err(bad_request("the body must be a JSON object")),
        Err(error) => Err(bad_request(format!("the body is not valid JSON: {error}"))),
    }
}

fn take_name(entry: &mut Entry) -> Result<Option<String>, Error> {
    let Some(name) = entry.shift_remove("name") else {
        return Ok(None);
    };
    // `.` and `..` can't be said in a URL's path.
    let is_usable = |name: &&str| {
        name.len() <= MAX_NAME_BYTES
            && !name.trim_matches('.').is_empty()
            && !name.contains(char::is_control)
    };
    let name = name.as_str().map(str::trim).filter(is_usable);
    name.map(|name| Some(name.into())).ok_or_else(|| {
        bad_request(format!(
            "name: expected a string of 1 to {MAX_NAME_BYTES} bytes"
        ))
    })
}

fn validate(
    name: &str,
    entry: &Entry,
    settings: &Settings,
    own: Option<std::net::SocketAddr>,
) -> Result<ServerConfig, Error> {
    match ServerConfig::from_api(name, &entry.clone().into(), settings) {
        (config, None) if own.is_some_and(|own| config.points_at(own)) => {
            Err(bad_request("url: this is the proxy's own address"))
        }
        (config, None) => Ok(config),
        (_, Some(refusal @ ApiEntryError::Command)) => {
            Err(Error(StatusCode::FORBIDDEN, refusal.to_string()))
        }
        (_, Some(ApiEntryError::Invalid(why))) => Err(bad_request(why)),
    }
}
