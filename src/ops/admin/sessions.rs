//! The routes about pooled sessions.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{ApiResult, Error, bad_request, json_response, ok};
use crate::caller::{CallerId, MAX_NAME_BYTES};
use crate::catalog::{Requester, Server};
use crate::http::server;
use crate::ops::Ops;
use crate::ops::report::SessionReport;
use crate::pool::{LeaseKind, Scope, SessionInfo, Upstream};
use crate::telemetry::metrics::Eviction;
use crate::wire::{Era, Json};

/// The body of `POST /sessions`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OpenRequest {
    server: Option<String>,
    tenant: Option<String>,
    profile: Option<String>,
    user: Option<String>,
    thread: Option<String>,
}

impl Ops {
    pub(super) fn list_sessions(&self, query: Option<&str>) -> ApiResult {
        let filter = SessionFilter::parse(query)?;
        let sessions = self.pool.sessions();
        let chosen = sessions.iter().filter(|session| filter.matches(session));
        let mut reports: Vec<SessionReport> = chosen.map(SessionReport::from).collect();
        reports.sort_by_key(|report| {
            (
                report.server,
                report.tenant,
                report.profile,
                report.user,
                report.thread,
            )
        });
        ok(&reports)
    }

    pub(super) fn close_sessions(&self, query: Option<&str>) -> ApiResult {
        let filter = SessionFilter::parse(query)?;
        let closed = self
            .pool
            .evict(Eviction::Requested, |session| filter.matches(session));
        ok(&json!({"closed": closed}))
    }

    pub(super) fn close_session(&self, id: &str) -> ApiResult {
        match self
            .pool
            .evict(Eviction::Requested, |session| session.id.to_string() == id)
        {
            0 => Err(Error(
                StatusCode::NOT_FOUND,
                format!("there is no session {id:?}"),
            )),
            _ => Ok(server::empty(StatusCode::NO_CONTENT)),
        }
    }

    /// Starts to open a scope's sessions, under the same limits as its first call would.
    pub(super) fn open_sessions(&self, body: Map<String, Value>) -> ApiResult {
        let request: OpenRequest = serde_json::from_value(body.into()).map_err(bad_request)?;
        let caller = CallerId {
            credential: None,
            tenant: request
                .tenant
                .map(|tenant| scope_name("tenant", Some(tenant)))
                .transpose()?,
            profile: scope_name("profile", request.profile)?,
            user: scope_name("user", request.user)?,
            thread: scope_name("thread", request.thread)?,
            client: None,
        };
        let servers = self.servers_to_open(&caller.profile, request.server.as_deref())?;
        let requester = Requester {
            id: &caller,
            era: Era::Modern,
            capabilities: &Json::EMPTY_OBJECT,
            headers: &HeaderMap::new(),
        };
        for server in &servers {
            let Ok((upstream, key)) = server.session_key(requester) else {
                continue;
            };
            let pool = self.pool.clone();
            let upstream = upstream.clone();
            tokio::spawn(async move {
                if let Err(failure) = pool.lease(&upstream, &key, LeaseKind::KeepOpen).await {
                    tracing::warn!(
                        server = upstream.name(),
                        "no session was opened ahead: {failure}"
                    );
                }
            });
        }
        let names: Vec<_> = servers.iter().map(|server| server.name()).collect();
        Ok(json_response(
            StatusCode::ACCEPTED,
            &json!({"opening": names}),
        ))
    }

    /// The named server, or else each of the profile's servers that can be opened ahead.
    fn servers_to_open(
        &self,
        profile: &str,
        name: Option<&str>,
    ) -> Result<Vec<Arc<Server>>, Error> {
        let snapshot = self.catalog.snapshot();
        if !snapshot.settings.profiles.contains_key(profile) {
            return Err(Error(
                StatusCode::NOT_FOUND,
                format!("there is no profile {profile:?}"),
            ));
        }
        let view = snapshot.view(profile);
        let obstacle = |server: &Server| {
            if view.server(server.name()).is_none() {
                Some("it is not in this profile")
            } else if server.upstream().is_none() {
                Some("it is disabled or invalid")
            } else if server.pause.is_paused() {
                Some("it is paused")
            } else if server.is_per_caller {
                Some("its sessions need a caller's own credentials")
            } else {
                None
            }
        };
        let Some(name) = name else {
            let ready = view
                .servers
                .iter()
                .filter(|server| obstacle(server).is_none());
            return Ok(ready.cloned().collect());
        };
        let server = self.server(name)?;
        match obstacle(&server) {
            Some(obstacle) => Err(Error(
                StatusCode::CONFLICT,
                format!("server {name:?}: {obstacle}"),
            )),
            None => Ok(vec![server]),
        }
    }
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

/// The server, tenant, profile, user and thread that a session must have, in that order. `None` matches
/// any value.
#[derive(Default)]
struct SessionFilter([Option<String>; 5]);

impl SessionFilter {
    /// Reads a query string. A misspelt, repeated or empty parameter is an error, because ignoring
    /// it would close more sessions than the operator meant to.
    fn parse(query: Option<&str>) -> Result<Self, Error> {
        const KEYS: [&str; 5] = ["server", "tenant", "profile", "user", "thread"];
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

    fn matches(&self, session: &SessionInfo<Upstream>) -> bool {
        let report = SessionReport::from(session);
        let tenant = report.tenant.unwrap_or_default();
        let actual = [
            report.server,
            tenant,
            report.profile,
            report.user,
            report.thread,
        ];
        self.0
            .iter()
            .zip(actual)
            .all(|(wanted, actual)| wanted.as_deref().is_none_or(|wanted| wanted == actual))
    }
}
