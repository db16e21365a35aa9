//! The one record of a tool call, which the logs, the trace, the audit log and the admin API all read.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use strum::{EnumCount, EnumIter, IntoStaticStr};
use tokio::sync::SetOnce;

use super::call::{CallEnd, CallOutcome};
use super::capture::Capture;
use super::id::{CallId, SessionId};
use super::metrics::ServerMetrics;
use crate::caller::{CallerId, Owner};
use crate::config::Confirmer;

pub struct CallRecord {
    pub id: CallId,
    pub began: Instant,
    pub owner: Owner,
    pub profile: Arc<str>,
    pub thread: Arc<str>,
    /// The name that the client asked for.
    pub tool: Box<str>,
    /// Set while traces are on.
    pub trace_id: Option<String>,
    /// Set if its user is forgotten while it is in flight.
    pub forgotten: SetOnce<()>,
    progress: Mutex<Progress>,
}

/// What is learnt as the call goes on.
#[derive(Default)]
pub struct Progress {
    /// `None` if the tool's name has led to no server.
    pub server: Option<Arc<ServerMetrics>>,
    /// The id of the session that it was last sent on.
    pub session: Option<SessionId>,
    /// How many times it was sent, less those that are known not to have reached the server.
    pub sends: u32,
    /// Whether it goes on with a call whose first round was sent in an earlier request.
    pub is_later_round: bool,
    /// Whether the server has replied, whatever became of that reply.
    pub is_answered: bool,
    /// The code of the JSON-RPC error that it ended in.
    pub rpc_code: Option<i64>,
    /// Whether an operator has made it, through the admin API.
    pub is_trial: bool,
    /// Whether the call ran nothing, and was given the end of an earlier one.
    pub is_replay: bool,
    /// That earlier call, if this proxy still had it.
    pub joined: Option<CallId>,
    /// Set once a person has agreed to the call.
    pub consent: Option<Box<Consent>>,
    /// `None` while the call is in flight.
    pub end: Option<CallEnd>,
    /// The proxy's own words. A server's error is a result, and is not kept here.
    pub error: Option<String>,
    /// Set under `captureCalls`.
    pub capture: Option<Box<Capture>>,
    current: Option<(Stage, Instant)>,
    stages: [Option<StageTime>; Stage::COUNT],
}

/// Who has agreed to a call.
#[derive(Clone, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Consent {
    pub confirmed_by: Confirmer,
    /// As that person gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmer_name: Option<String>,
}

/// What a call may be waiting for.
#[derive(Clone, Copy, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    /// For its server's list, to find the tool in.
    List,
    Hook,
    /// For a person to agree.
    Confirm,
    /// For room in the pool, or for a paused server.
    Queue,
    /// For its process's turn under `maxStarting`.
    StartQueue,
    Connect,
    Server,
}

#[derive(Clone, Copy)]
pub struct StageTime {
    pub first_began: Instant,
    pub total: Duration,
}

impl CallRecord {
    pub fn new(caller: &CallerId, tool: &str, trace_id: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            id: CallId::random(),
            began: Instant::now(),
            owner: caller.owner(),
            profile: caller.profile.clone(),
            thread: caller.thread.clone(),
            tool: tool.into(),
            trace_id,
            forgotten: SetOnce::new(),
            progress: Mutex::default(),
        })
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }
}

impl Progress {
    /// Ends the stage that the call is in, and begins the next, if there is one.
    pub fn enter(&mut self, next: Option<Stage>) {
        // A cancelled call may still get its reply.
        if self.end.is_some() || (self.current.is_none() && next.is_none()) {
            return;
        }
        let now = Instant::now();
        if let Some((stage, since)) = self.current {
            let time = self.stages[stage as usize].get_or_insert(StageTime {
                first_began: since,
                total: Duration::ZERO,
            });
            time.total += now - since;
        }
        self.current = next.map(|stage| (stage, now));
    }

    pub fn was_sent(&self) -> bool {
        self.sends > 0
    }

    /// What the call is doing, for its caller. `None` once it has been sent, or has ended.
    pub fn wait_before_sending(&self) -> Option<&'static str> {
        let wait = match self.current.map(|(stage, _)| stage) {
            _ if self.was_sent() || self.end.is_some() => return None,
            Some(Stage::Hook) => "waiting to be checked",
            Some(Stage::Confirm) => "waiting for a person to confirm it",
            Some(Stage::Queue | Stage::StartQueue) => "waiting for its turn",
            Some(Stage::List | Stage::Connect | Stage::Server) | None => {
                "waiting for its server to start"
            }
        };
        Some(wait)
    }

    /// `None` unless the call has been through that stage.
    pub fn time_in(&self, stage: Stage) -> Option<StageTime> {
        self.stages[stage as usize]
    }

    /// The part of the record that the audit log and the admin API show alike.
    pub fn details(&mut self, record: &CallRecord) -> CallDetails {
        // This brings the stage that is under way up to date.
        self.enter(self.current.map(|(stage, _)| stage));
        let spent_in = |stage| {
            milliseconds(
                self.time_in(stage)
                    .map(|time| time.total)
                    .unwrap_or_default(),
            )
        };
        let end = self.end.as_ref();
        CallDetails {
            id: record.id.to_string(),
            profile: record.profile.clone(),
            user: record.owner.user.clone(),
            thread: record.thread.clone(),
            server: self.server.as_ref().map(|server| server.name.clone()),
            tool: record.tool.to_string(),
            session: self.session.map(|session| session.to_string()),
            outcome: end.map(|end| end.outcome.into()),
            code: end.and_then(|end| end.code).map(Into::into),
            error: self.error.clone(),
            rpc_code: self.rpc_code.map(|code| code.to_string()),
            sent: self.was_sent() || self.is_later_round,
            answered: self.is_answered,
            tried: self.is_trial,
            joined: self.joined.map(|id| id.to_string()),
            new_session: self.time_in(Stage::Connect).is_some(),
            trace_id: record.trace_id.clone(),
            duration_ms: milliseconds(
                end.map_or_else(|| record.began.elapsed(), |end| end.duration),
            ),
            list_ms: spent_in(Stage::List),
            hook_ms: spent_in(Stage::Hook),
            confirm_ms: self
                .time_in(Stage::Confirm)
                .map(|time| milliseconds(time.total)),
            consent: self.consent.clone(),
            queue_ms: spent_in(Stage::Queue),
            start_queue_ms: spent_in(Stage::StartQueue),
            connect_ms: spent_in(Stage::Connect),
            server_ms: spent_in(Stage::Server),
        }
    }
}

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CallDetails {
    pub id: String,
    pub profile: Arc<str>,
    pub user: Arc<str>,
    pub thread: Arc<str>,
    pub server: Option<String>,
    /// The listed name.
    pub tool: String,
    pub session: Option<String>,
    /// Not set while it is in flight.
    #[schemars(with = "Option<CallOutcome>")]
    pub outcome: Option<&'static str>,
    pub code: Option<&'static str>,
    /// The proxy's own words.
    pub error: Option<String>,
    /// The code of the JSON-RPC error that it ended in.
    pub rpc_code: Option<String>,
    /// Whether the request went out to the server. If not, it has not run.
    pub sent: bool,
    /// Whether the server has replied, whatever became of that reply.
    pub answered: bool,
    /// Whether an operator has made the call, with `POST /calls`.
    pub tried: bool,
    /// The id of the earlier call whose end it has waited for or was given.
    pub joined: Option<String>,
    /// Whether the call had to wait for its session to open.
    pub new_session: bool,
    pub trace_id: Option<String>,
    pub duration_ms: f64,
    pub list_ms: f64,
    pub hook_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirm_ms: Option<f64>,
    #[serde(flatten)]
    pub consent: Option<Box<Consent>>,
    pub queue_ms: f64,
    pub start_queue_ms: f64,
    pub connect_ms: f64,
    pub server_ms: f64,
}

/// The time of day at an earlier instant. Working it out when asked spares each call a look at the clock.
pub fn wall_time(instant: Instant) -> SystemTime {
    SystemTime::now() - instant.elapsed()
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
