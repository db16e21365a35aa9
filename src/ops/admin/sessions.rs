//! The routes about pooled sessions.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::request::{scope_name, tenant_name};
use super::{ApiRequest, ApiResult, Error, Query, conflict, json_response, not_found, ok};
use crate::caller::{CallerId, UserData};
use crate::catalog::{Entry, Requester, SessionInfo, Snapshot};
use crate::http::server;
use crate::ops::Ops;
use crate::ops::report::SessionReport;
use crate::pool::LeaseKind;
use crate::telemetry::metrics::Eviction;
use crate::wire::{Era, Json};

/// The body of `POST /sessions`.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OpenRequest {
    /// Without one, all of the profile's servers.
    server: Option<String>,
    tenant: Option<String>,
    profile: Option<String>,
    user: Option<String>,
    thread: Option<String>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Opening<'a> {
    /// The servers' names.
    opening: Vec<&'a str>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Closed {
    pub closed: usize,
}

impl Ops {
    pub(super) async fn list_sessions(&self, request: &ApiRequest) -> ApiResult {
        let sessions = self.pool.sessions();
        let mut reports = Vec::from_iter(sessions.iter().map(SessionReport::from));
        reports.retain(|report| selects(request, names_in(report)));
        for report in &mut reports {
            report.replica = self.replicas.as_ref().map(|it| it.address.as_str());
        }
        reports.sort_by_key(names_in);
        ok(&reports)
    }

    pub(super) async fn close_sessions(&self, request: &ApiRequest) -> ApiResult {
        if request.target.trim_end_matches('/') == "/sessions" && request.target.ends_with('/') {
            // An id that a script has left empty must not close every session.
            return self.close_session(request).await;
        }
        let closed = self.close_those(|session| selects(request, names_in(&session.into())));
        self.pool.forget_scopes(|server, scope| {
            let tenant = scope.tenant().unwrap_or_default();
            let names = [
                server.name(),
                tenant,
                scope.profile(),
                scope.user(),
                scope.thread(),
            ];
            selects(request, names)
        });
        ok(&Closed { closed })
    }

    pub(super) async fn close_session(&self, request: &ApiRequest) -> ApiResult {
        let id = request.segment("id");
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
    pub(super) async fn open_sessions(&self, request: &ApiRequest) -> ApiResult {
        let request: OpenRequest = request.decode()?;
        let caller = CallerId {
            credential: None,
            tenant: tenant_name(request.tenant.as_deref())?,
            profile: scope_name("profile", request.profile.as_deref())?,
            user: scope_name("user", request.user.as_deref())?,
            thread: scope_name("thread", request.thread.as_deref())?,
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
            &Opening { opening: names },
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

fn selects(request: &ApiRequest, [server, tenant, profile, user, thread]: [&str; 5]) -> bool {
    request.selects(&[
        (Query::Server, server),
        (Query::Tenant, tenant),
        (Query::Profile, profile),
        (Query::User, user),
        (Query::Thread, thread),
    ])
}

fn names_in<'a>(it: &SessionReport<'a>) -> [&'a str; 5] {
    let tenant = it.tenant.unwrap_or_default();
    [it.server, tenant, it.profile, it.user, it.thread]
}
