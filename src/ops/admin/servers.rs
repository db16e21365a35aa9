//! The routes about servers. A change to a server is validated like an entry in the config file,
//! stored, and then applied by the same reconcile step that applies the file.

use std::collections::HashMap;
use std::net::SocketAddr;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ApiRequest, ApiResult, Error, bad_request, conflict, json_response, no_such_server, ok,
};
use crate::catalog::{self, Change, Server};
use crate::config::{ApiEntryError, Origin, Pin, ServerConfig, Settings};
use crate::http::server;
use crate::ops::entries::{self, Entry};
use crate::ops::report::ServerReport;
use crate::ops::{Ops, ReconcileRequest};

const MAX_NAME_BYTES: usize = 128;

/// The body of `POST /servers/{name}/approve`.
#[derive(Deserialize, schemars::JsonSchema)]
pub struct ApproveRequest {
    /// That of the changes which were looked at. If they are others by now, the answer is 409.
    version: Option<String>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Approved {
    approved: Vec<String>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Changes {
    version: String,
    changes: Vec<Change>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Paused {
    paused: bool,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct Reloaded {
    ok: bool,
}

impl Ops {
    /// Refuses the name of a server from the config file, which the API may not change.
    fn check_not_in_file(&self, name: &str) -> Result<(), Error> {
        let is_in_file = self
            .server(name)
            .is_ok_and(|server| server.config.origin != Origin::Api);
        if is_in_file {
            return Err(conflict(format!(
                "name: {name:?} is a server of the config file, or of a client's; change it there"
            )));
        }
        Ok(())
    }

    /// Reports on each server whose name `is_wanted` accepts.
    async fn reports(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<ServerReport> {
        let stored = self.store().servers.all().await;
        let mut stored_entries: HashMap<String, Entry> = stored.into_iter().flatten().collect();
        let snapshot = self.catalog.snapshot();
        let view = snapshot.shared_view().await;
        let with_settings = |mut report: ServerReport| {
            let entry = stored_entries
                .remove(&report.name)
                .filter(|_| report.source == Origin::Api);
            // A disabled entry is not read, but what it has stored is sent again once it is enabled.
            if let Some(entry) = entry.as_ref().filter(|_| !report.enabled) {
                report.header_names = entries::names_in(entry, "headers");
                report.env_names = entries::names_in(entry, "env");
                report.oauth = entry.get("oauth").is_some_and(|oauth| *oauth != false);
            }
            report.settings = entry.map(entries::without_secrets);
            report
        };
        ServerReport::all(&snapshot, &view)
            .filter(|report| is_wanted(&report.name))
            .map(with_settings)
            .collect()
    }

    pub(super) async fn list_servers(&self, _: &ApiRequest) -> ApiResult {
        ok(&self.reports(|_| true).await)
    }

    pub(super) async fn show_server(&self, request: &ApiRequest) -> ApiResult {
        self.show(StatusCode::OK, request.segment("name")).await
    }

    async fn show(&self, status: StatusCode, name: &str) -> ApiResult {
        let reports = self.reports(|server_name| server_name == name).await;
        let report = reports.first().ok_or_else(|| no_such_server(name))?;
        Ok(json_response(status, report))
    }

    pub(super) async fn add_server(&self, request: &ApiRequest) -> ApiResult {
        let mut entry = read_entry(request)?;
        let name = take_name(&mut entry)?.ok_or_else(|| bad_request("name: missing"))?;
        // Patching an empty entry drops the keys that are null.
        let entry = entries::patch(Entry::new(), entry);
        validate(&name, &entry, &self.catalog.settings(), self.mcp_address)?;
        self.check_not_in_file(&name)?;
        let name_taken = || conflict(format!("name: there is already a server {name:?}"));
        self.store()
            .servers
            .update(&name, |old: Option<Entry>| match old {
                Some(_) => Err(name_taken()),
                None => Ok(entry.clone()),
            })
            .await??;
        self.publish().await?;
        self.show(StatusCode::CREATED, &name).await
    }

    pub(super) async fn edit_server(&self, request: &ApiRequest) -> ApiResult {
        let (name, mut changes) = (request.segment("name"), read_entry(request)?);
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
            let old = old.ok_or_else(|| no_such_server(name))?;
            let changes =
                entries::with_kept_arguments(&old, changes.clone()).map_err(bad_request)?;
            let entry = entries::patch(old, changes);
            validate(name, &entry, &settings, self.mcp_address)?;
            Ok(entry)
        };
        self.store().servers.update(name, apply).await??;
        self.publish().await?;
        self.show(StatusCode::OK, name).await
    }

    pub(super) async fn delete_server(&self, request: &ApiRequest) -> ApiResult {
        let name = request.segment("name");
        self.check_not_in_file(name)?;
        if !self.store().servers.remove(name).await? {
            return Err(no_such_server(name));
        }
        self.publish().await?;
        self.store().pins.forget(name).await;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn refresh(&self, request: &ApiRequest) -> ApiResult {
        let server = &self.server_of(request)?;
        self.catalog.refresh(server).await;
        if server.has_only_own_lists() {
            return ok(&ServerCheck::left_to_callers());
        }
        ok(&ServerCheck::of(server, &*server.server().await))
    }

    pub(super) async fn show_changes(&self, request: &ApiRequest) -> ApiResult {
        let review = self.server_of(request)?.review();
        ok(&Changes {
            version: review.version(),
            changes: review.changes,
        })
    }

    pub(super) async fn approve(&self, request: &ApiRequest) -> ApiResult {
        let server = &self.server_of(request)?;
        let name = server.name();
        if server.config.pin != Pin::Stored {
            return Err(conflict(format!(
                "the server {name:?} does not have `pin: true`"
            )));
        }
        let request: ApproveRequest = request.decode()?;
        // Another replica may have approved a moment ago.
        self.follow_store().await?;
        // Lists may change at any moment, so they are read just once.
        let review = server.review();
        if request
            .version
            .is_some_and(|version| version != review.version())
        {
            return Err(conflict(match review.changes.is_empty() {
                true => format!("the changes to {name:?} are already approved, or were undone"),
                false => {
                    format!("the tools of {name:?} have changed again; look at the new changes")
                }
            }));
        }
        self.catalog.approve(server, &review).await?;
        self.publish().await?;
        ok(&Approved {
            approved: review.withheld_tools(),
        })
    }

    /// Answers once the server's calls have finished, on every replica.
    pub(super) async fn pause(&self, request: &ApiRequest) -> ApiResult {
        let server = &self.server_of(request)?;
        self.catalog.store_pause(server, true).await?;
        self.sync_everywhere(&request.target).await?;
        ok(&Paused { paused: true })
    }

    pub(super) async fn resume(&self, request: &ApiRequest) -> ApiResult {
        let server = &self.server_of(request)?;
        self.catalog.store_pause(server, false).await?;
        self.publish().await?;
        ok(&Paused { paused: false })
    }

    /// Connects to the server that an entry describes, without storing the entry.
    pub(super) async fn test(&self, request: &ApiRequest) -> ApiResult {
        let mut entry = read_entry(request)?;
        let name = take_name(&mut entry)?.unwrap_or("test".into());
        let settings = self.catalog.settings();
        // The entry is validated as given first, so that the overrides below can't hide a mistake.
        validate(&name, &entry, &settings, self.mcp_address)?;
        entry.insert("enabled".into(), true.into());
        entry.insert("pin".into(), false.into());
        let config = validate(&name, &entry, &settings, self.mcp_address)?;
        if config.is_template() {
            return ok(&ServerCheck::left_to_callers());
        }
        ok(&self.catalog.test_server(config, ServerCheck::of).await)
    }

    pub(super) async fn reload(&self, _: &ApiRequest) -> ApiResult {
        self.reconcile(ReconcileRequest::File)
            .await?
            .map_err(bad_request)?;
        ok(&Reloaded { ok: true })
    }
}

/// Whether a server could list its tools, as the `test` and `refresh` routes report it.
#[derive(Default, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Trial")]
pub struct ServerCheck {
    ok: bool,
    /// False if only a caller can try the server, so that nothing is known.
    checked: bool,
    tool_count: usize,
    error: Option<String>,
    stderr: Vec<String>,
    warnings: Vec<String>,
}

impl ServerCheck {
    fn left_to_callers() -> Self {
        let reason = "it is reached with each caller's own values, so only a caller can try it";
        Self {
            error: Some(reason.into()),
            ..Self::default()
        }
    }

    fn of(entry: &catalog::Entry, server: &Server) -> Self {
        let error = match entry.failure() {
            Some(failure) => Some(failure.cause),
            None if !server.config.is_enabled() => Some("it is disabled".into()),
            None => None,
        };
        Self {
            ok: error.is_none(),
            checked: true,
            tool_count: server.served.tools.len(),
            error,
            stderr: entry.stderr(),
            warnings: server.filter_warnings(),
        }
    }
}

/// Reads a request's body as a server entry, with its keys in their native spelling.
fn read_entry(request: &ApiRequest) -> Result<Entry, Error> {
    entries::normalize(request.object()?).map_err(bad_request)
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

pub(super) fn is_usable_name(name: &str) -> bool {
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
        (_, Some(error)) => Err(error.into()),
    }
}

impl From<ApiEntryError> for Error {
    fn from(error: ApiEntryError) -> Self {
        match error {
            ApiEntryError::Command => Self(StatusCode::FORBIDDEN, error.to_string()),
            ApiEntryError::Invalid(reason) => bad_request(reason),
        }
    }
}
