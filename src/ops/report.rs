//! Servers, tools, sessions and calls as operators see them. Nothing here holds a secret.

use std::sync::Arc;

use serde::Serialize;

use crate::catalog::{
    Entry, LeftOut, Mended, OwnTool, Route, Server, ServerState, SessionInfo, Snapshot, View,
};
use crate::config::{ConnectionConfig, Isolation, Origin, Summary};
use crate::install::InstallStatus;
use crate::scope::Scope;
use crate::telemetry::call::CallOutcome;
use crate::telemetry::record::{CallDetails, CallRecord, wall_time};
use crate::wire::{Era, Json, ListKind};

/// A server's config and state, for the admin API and the `tools` command.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Server")]
pub struct ServerReport {
    pub name: String,
    pub display_name: String,
    pub enabled: bool,
    pub source: Origin,
    pub state: ServerState,
    /// Whether the proxy has connected to it since it was started or changed.
    pub checked: bool,
    pub era: Option<Era>,
    /// That of its installed package, or else the one in its handshake.
    pub version: Option<String>,
    /// Set if the proxy installs its package.
    pub install: Option<InstallStatus>,
    #[serde(flatten)]
    pub summary: Summary,
    pub header_names: Vec<String>,
    pub env_names: Vec<String>,
    pub oauth: bool,
    /// Whether each caller has lists of their own, so that the counts here say nothing.
    pub per_caller: bool,
    pub sandboxed: bool,
    pub stateless: bool,
    pub required: bool,
    /// Whether its new calls are held back.
    pub paused: bool,
    pub tool_count: usize,
    /// The size of the server's tool definitions, which a model reads with every request.
    pub tool_bytes: usize,
    /// Open or opening, warm ones included.
    pub sessions: usize,
    pub max_sessions: Option<usize>,
    /// The PSS of its processes, with all their descendants.
    pub memory_bytes: i64,
    pub calls_in_flight: i64,
    /// The calls that wait for room, or for the server to be resumed.
    pub queued: i64,
    /// How long its last successful connect took.
    pub start_ms: Option<u128>,
    /// Why it can't be used just now.
    pub last_error: Option<String>,
    /// What is left of its cool-off.
    pub retry_after_ms: Option<u128>,
    /// The last lines of its processes.
    pub stderr: Vec<String>,
    pub left_out: Vec<LeftOut>,
    pub mended: Vec<Mended>,
    /// The own names of the tools that `pin` withholds.
    pub awaiting_approval: Vec<String>,
    /// How many tools are new, changed or removed since the last approval.
    pub pending_changes: usize,
    /// Such as of a filter that matches nothing.
    pub warnings: Vec<String>,
    /// For a server added through the admin API, the keys of its entry that can't hold a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<serde_json::Value>,
}

impl ServerReport {
    /// `view` must be one of the snapshot's.
    pub fn all(snapshot: &Snapshot, view: &View) -> impl Iterator<Item = Self> {
        let servers = snapshot.entries.iter().zip(&view.servers);
        servers.map(|(entry, server)| Self::new(entry, server, view))
    }

    fn new(entry: &Entry, server: &Server, view: &View) -> Self {
        let config = &entry.config;
        let tools = view.tools_of(server.name());
        let mut left_out = server.served.left_out.clone();
        left_out.extend(view.left_out_of(server.name()));
        let connection = config.connection();
        let remote = connection.and_then(ConnectionConfig::remote).into_iter();
        let header_names = remote.flat_map(|remote| remote.header_names());
        let program = connection.and_then(ConnectionConfig::program).into_iter();
        let retry_after = entry.failure().and_then(|failure| failure.retry_after);
        let review = entry.review();
        Self {
            name: config.name.clone(),
            display_name: config.display_name.clone(),
            enabled: config.is_enabled(),
            source: config.origin,
            state: entry.state(),
            checked: entry.start_time().is_some(),
            era: entry.era(),
            version: entry.version(),
            install: entry.install_status(),
            summary: config.summary.clone(),
            header_names: header_names.map(ToString::to_string).collect(),
            env_names: program.flat_map(|it| it.env.keys().cloned()).collect(),
            oauth: connection.is_some_and(|it| it.oauth().is_some()),
            per_caller: entry.has_only_own_lists(),
            sandboxed: connection.is_some_and(ConnectionConfig::is_sandboxed),
            stateless: connection.is_some_and(|it| it.is_stateless),
            required: config.required,
            paused: server.controls.pause.is_paused(),
            tool_count: tools.clone().count(),
            tool_bytes: tools.map(|it| it.item.definition.text().len()).sum(),
            sessions: entry.session_count(),
            max_sessions: config.max_sessions,
            memory_bytes: server.controls.metrics.memory.get(),
            calls_in_flight: server.controls.metrics.calls_in_flight.get(),
            queued: server.controls.metrics.queue_length.get(),
            start_ms: entry.start_time().map(|time| time.as_millis()),
            retry_after_ms: retry_after.map(|time| time.as_millis()),
            last_error: entry.last_error(),
            stderr: entry.stderr(),
            left_out,
            mended: server.served.mended.clone(),
            awaiting_approval: review.withheld_tools(),
            pending_changes: review.changes.len(),
            warnings: warnings_of(entry, server),
            settings: None,
        }
    }
}

fn warnings_of(entry: &Entry, server: &Server) -> Vec<String> {
    let mut warnings = server.filter_warnings();
    warnings.extend(entry.install_status().and_then(|it| it.problem));
    let upstream = entry.upstream().into_iter();
    warnings.extend(upstream.flat_map(|it| it.connector.endpoint_warnings()));
    warnings
}

/// All that the `tools` command reports.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Findings<'a> {
    servers: Vec<ServerReport>,
    tools: Vec<ToolReport<'a>>,
    proxy_tools: Vec<&'static str>,
}

impl<'a> Findings<'a> {
    pub fn of(snapshot: &Snapshot, view: &'a View) -> Self {
        Self {
            servers: ServerReport::all(snapshot, view).collect(),
            tools: view.routes(ListKind::Tools).map(ToolReport::from).collect(),
            proxy_tools: OwnTool::all_of(&view.profile).map(OwnTool::name).collect(),
        }
    }
}

/// A tool under its listed name, with the name that its server knows it by.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Tool")]
pub struct ToolReport<'a> {
    pub name: &'a str,
    pub server: &'a str,
    pub own_name: &'a str,
    pub definition: &'a Json,
}

impl<'a> From<&'a Route> for ToolReport<'a> {
    fn from(Route { server, item }: &'a Route) -> Self {
        Self {
            name: &item.name,
            server: server.name(),
            own_name: &item.own_name,
            definition: &item.definition,
        }
    }
}

/// A session in the pool: whose it is, and what it is doing.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Session")]
pub struct SessionReport<'a> {
    id: String,
    pub server: &'a str,
    pub tenant: Option<&'a str>,
    /// A warm session has no scope yet, so this, `user` and `thread` are empty.
    pub profile: &'a str,
    pub user: &'a str,
    pub thread: &'a str,
    state: SessionState,
    era: Option<Era>,
    /// Also true of a connection to a modern remote server.
    stateless: bool,
    /// Whether it serves any user who calls, and not only the one that it names.
    shared: bool,
    pid: Option<u32>,
    /// Not set until it has been measured, or for a remote server.
    memory_bytes: Option<u64>,
    /// In flight.
    calls: usize,
    age_seconds: u64,
    idle_seconds: u64,
    /// The address of the replica that has it, if there are replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<&'a str>,
}

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SessionState {
    Opening,
    Busy,
    Idle,
    Warm,
}

impl<'a> From<&'a SessionInfo> for SessionReport<'a> {
    fn from(session: &'a SessionInfo) -> Self {
        let scope = session.scope();
        let connection = session.connection.as_ref();
        let config = session.server.connection();
        let is_stateless = config.is_stateless || connection.is_some_and(|it| it.is_sessionless());
        let is_shared = |scope: &Scope| {
            config.isolation == Isolation::Shared || (is_stateless && !scope.owner().is_named())
        };
        Self {
            id: session.id.to_string(),
            server: session.server.name(),
            tenant: scope.and_then(Scope::tenant),
            profile: scope.map_or("", Scope::profile),
            user: scope.map_or("", Scope::user),
            thread: scope.map_or("", Scope::thread),
            state: match (connection, session.idle) {
                (None, _) => SessionState::Opening,
                (_, None) => SessionState::Busy,
                _ if scope.is_none() => SessionState::Warm,
                (_, Some(_)) => SessionState::Idle,
            },
            era: connection.map(|connection| connection.era()),
            pid: connection.and_then(|connection| connection.pid()),
            stateless: is_stateless,
            shared: scope.is_some_and(is_shared),
            memory_bytes: session.memory,
            calls: session.calls,
            age_seconds: session.age.as_secs(),
            idle_seconds: session.idle.unwrap_or_default().as_secs(),
            replica: None,
        }
    }
}

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Call")]
pub struct CallReport {
    #[serde(flatten)]
    pub details: CallDetails,
    pub started_at: String,
    pub tenant: Option<Arc<str>>,
    replay: bool,
    #[serde(skip)]
    is_interim: bool,
}

impl From<&CallRecord> for CallReport {
    fn from(record: &CallRecord) -> Self {
        let mut progress = record.progress();
        Self {
            details: progress.details(record),
            started_at: humantime::format_rfc3339_millis(wall_time(record.began)).to_string(),
            tenant: record.owner.tenant.clone(),
            replay: progress.is_replay,
            is_interim: progress.end.is_some_and(|end| end.is_interim()),
        }
    }
}

impl CallReport {
    pub fn has_failed(&self) -> bool {
        let outcome = self.details.outcome.filter(|_| !self.is_interim);
        outcome.is_some_and(|outcome| outcome != <&str>::from(CallOutcome::Ok))
    }
}
