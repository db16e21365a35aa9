//! How a tool call has ended, as the metrics, the trace and the logs take it.

use std::sync::OnceLock;
use std::time::Duration;

use prometheus::IntCounter;
use strum::{EnumCount, IntoStaticStr, VariantNames};

use crate::wire::{FailureCode, Json, Outcome, Reply};

#[derive(Clone, Copy)]
pub struct CallEnd {
    pub outcome: CallOutcome,
    /// Set if the call ended in one of the proxy's own failures.
    pub code: Option<FailureCode>,
    /// Whether the call ran nothing, and was given the end of an earlier one.
    pub is_replay: bool,
    pub duration: Duration,
}

/// One tool's call counters, indexed by outcome. Each series is created by its first call, because
/// six series for each of thousands of tools would swamp Prometheus.
#[derive(Default)]
pub struct ToolCounters(pub(super) [OnceLock<IntCounter>; CallOutcome::COUNT]);

/// How a tool call ended.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantNames, schemars::JsonSchema,
)]
#[strum(serialize_all = "snake_case")]
#[schemars(rename_all = "snake_case")]
pub enum CallOutcome {
    Ok,
    ToolError,
    RpcError,
    Cancelled,
    NotSent,
    Unknown,
}

impl CallOutcome {
    pub fn of_reply(reply: &Reply) -> Self {
        match reply {
            Reply::Result(result) if result.get("isError") == Some(Json::TRUE) => Self::ToolError,
            Reply::Result(_) => Self::Ok,
            Reply::Error(_) => Self::RpcError,
        }
    }
}

impl From<Outcome> for CallOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::NotSent => Self::NotSent,
            Outcome::Unknown => Self::Unknown,
        }
    }
}

impl CallEnd {
    /// Whether the request has only been told to go on waiting, which ends no call.
    pub fn is_interim(&self) -> bool {
        matches!(
            self.code,
            Some(FailureCode::StillRunning | FailureCode::EarlierCall)
        )
    }

    /// `None` if the call says nothing about its server's health.
    pub fn has_server_replied(&self) -> Option<bool> {
        use FailureCode::{ConnectionClosed, ServerUnavailable, ToolTimeout};
        match self.code {
            _ if self.is_replay || self.outcome == CallOutcome::Cancelled => None,
            None => Some(true),
            Some(ConnectionClosed | ServerUnavailable | ToolTimeout) => Some(false),
            Some(_) => None,
        }
    }

    pub fn log(&self, server: Option<&str>) {
        tracing::debug!(
            server,
            outcome = <&str>::from(self.outcome),
            replay = self.is_replay,
            took = ?self.duration,
            "call ended"
        );
    }
}
