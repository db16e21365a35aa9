//! The routes about pooled sessions.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::search::has_names;
use super::{
    ApiResult, Error, bad_request, conflict, json_response, not_found, ok, read_query, scope_name,
    tenant_name,
};
use crate::caller::{CallerId, UserData};
use crate::catalog::{Entry, Requester, SessionInfo, Snapshot};
use crate::http::server;
use crate::ops::Ops;
use crate::ops::report::SessionReport;
use crate::pool::LeaseKind;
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
        for report in &mut reports {
            report.replica = self.replicas.as_ref().map(|it| it.address.as_str());
        }
        reports.sort_by_key(names_in);
        ok(&reports)
    }

    pub(super) fn close_sessions(&self, query: Option<&str>) -> ApiResult {
        let filter = SessionFilter::parse(query)?;
        let closed = self.close_those(|session| filter.matches(session));
        self.pool.forget_scopes(|server, scope| {
            let tenant = scope.tenant().unwrap_or_default();
            let names = [
                server.name(),
                tenant,
                scope.profile(),
                scope.user(),
                scope.thread(),
            ];
            has_names(&filter.0, &names)
        });
        ok(&json!({"closed": closed}))
    }

    pub(super) fn close_session(&self, id: &str) -> ApiResult {
        match self.close_those(|session| session.id.to_string() == id) {
            0 => Err(not_found(format!("there is no session {id:?}"))),
            _ => Ok(server::empty(StatusCode::NO_CONTENT)),
        }
    }

    /// Their callers get no notice, even if the proxy stops right after.
    fn close_those(&self, choose: impl Fn(&SessionInfo) -> bool) -> usize {
        let closed = self.pool.evict(Eviction::Requested, choose);
        if closed > 0 {
            self.relay.resets.sweep();
        }
        closed
    }

    /// Starts to open a scope's sessions, under the same limits as its first call would.
    pub(super) async fn open_sessions(&self, body: Map<String, Value>) -> ApiResult {
        let request: OpenRequest = serde_json::from_value(body.into()).map_err(bad_request)?;
        let caller = CallerId {
            credential: None,
            tenant: tenant_name(request.tenant)?,
            profile: scope_name("profile", request.profile)?,
            user: scope_name("user", request.user)?,
            thread: scope_name("thread", request.thread)?,
            client: None,
            only_server: None,
            window: None,
        };
        self.open_profile(&caller.profile, caller.tenant.as_ref())?;
        let snapshot = self.catalog.snapshot_for(&caller);
        let servers = self.servers_to_open(&snapshot, request.server.as_deref())?;
        let requester = Requester {
            id: &caller,
            era: Era::Modern,
            capabilities: &Json::EMPTY_OBJECT,
            headers: &HeaderMap::new(),
            client: None,
            hello: None,
        };
        let mut names = Vec::new();
        for server in &servers {
            let binding = match snapshot.bind_to(requester, server).await {
                Ok(found) => found,
                Err(_) if request.server.is_none() => continue,
                Err(failure) => {
                    return Err(conflict(format!("server {:?}: {failure}", server.name())));
                }
            };
            names.push(server.name());
            let pool = self.pool.clone();
            tokio::spawn(async move {
                if let Err(failure) = pool.lease(&binding.session, LeaseKind::KeepOpen).await {
                    let server = binding.entry.name();
                    tracing::warn!(server, "no session was opened ahead: {failure}");
                }
            });
        }
        Ok(json_response(
            StatusCode::ACCEPTED,
            &json!({"opening": names}),
        ))
    }

    /// The named server, or else each of the profile's servers that can be opened ahead.
    fn servers_to_open(
        &self,
        snapshot: &Snapshot,
        name: Option<&str>,
    ) -> Result<Vec<Arc<Entry>>, Error> {
        let obstacle = |server: &Entry| {
            if snapshot.entry(server.name()).is_none() {
                Some("it is not in this profile")
            } else if server.upstream().is_none() {
                Some("it is disabled or invalid")
            } else if server.controls.pause.is_paused() {
                Some("it is paused")
            } else {
                None
            }
        };
        let Some(name) = name else {
            let ready = snapshot.entries.iter().filter(|it| obstacle(it).is_none());
            return Ok(ready.cloned().collect());
        };
        let server = snapshot
            .entry(name)
            .cloned()
            .map_or_else(|| self.server(name), Ok)?;
        match obstacle(&server) {
            Some(obstacle) => Err(conflict(format!("server {name:?}: {obstacle}"))),
            None => Ok(vec![server]),
        }
    }
}

/// The server, tenant, profile, user and thread that a session must have, in that order. `None` matches
/// any value.
#[derive(Default)]
struct SessionFilter([Option<String>; 5]);

impl SessionFilter {
    fn parse(query: Option<&str>) -> Result<Self, Error> {
        read_query(query, ["server", "tenant", "profile", "user", "thread"]).map(Self)
    }

    fn matches(&self, session: &SessionInfo) -> bool {
        has_names(&self.0, &names_in(&session.into()))
    }
}

fn names_in<'a>(it: &SessionReport<'a>) -> [&'a str; 5] {
    let tenant = it.tenant.unwrap_or_default();
    [it.server, tenant, it.profile, it.user, it.thread]
}
