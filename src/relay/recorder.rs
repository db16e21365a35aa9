//! The metrics, span and audit line of one tool call. A call that is dropped midway counts as cancelled.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use sha2::{Digest, Sha256};

use super::Relay;
use super::caller::Caller;
use super::job::clipped;
use crate::backend::CallerId;
use crate::catalog::{Item, Route};
use crate::telemetry::audit::AuditRecord;
use crate::telemetry::metrics::{CallOutcome, ServerMetrics};
use crate::telemetry::traces::Span;
use crate::wire::{Failure, FailureCode, Json, Method, Object, Outcome, Reply};

pub(super) struct CallRecorder {
    began: Instant,
    server: Option<Arc<ServerMetrics>>,
    tool: Option<Arc<Item>>,
    outcome: CallOutcome,
    audit: Option<Box<Audit>>,
}

/// Whom a call is put down to. Unlike its route, this keeps nothing of a server alive.
#[derive(Clone)]
pub(super) struct Target {
    pub server: Arc<ServerMetrics>,
    tool: Arc<Item>,
}

impl From<&Route> for Target {
    fn from(route: &Route) -> Self {
        Self {
            server: route.server.metrics.clone(),
            tool: route.item.clone(),
        }
    }
}

struct Audit {
    relay: Arc<Relay>,
    caller: CallerId,
    name: String,
    arguments: Json,
    code: Option<FailureCode>,
    result_bytes: usize,
}

impl CallRecorder {
    pub fn open(relay: &Arc<Relay>, caller: &Caller, name: &str, params: &Object) -> Self {
        let audit = relay.audit.load().is_some().then(|| {
            let (name, arguments) = (
                clipped(name).into(),
                params.get("arguments").unwrap_or(Json::EMPTY_OBJECT),
            );
            Box::new(Audit {
                relay: relay.clone(),
                caller: caller.id.clone(),
                name,
                arguments,
                code: None,
                result_bytes: 0,
            })
        });
        Self {
            began: Instant::now(),
            server: None,
            tool: None,
            outcome: CallOutcome::Cancelled,
            audit,
        }
    }

    pub fn routed(&mut self, Target { server, tool }: Target, span: Option<&mut Span>) {
        if let Some(span) = span {
            span.name(&Method::CallTool, &tool.name);
            span.set("mcp_sidecar.server", &server.name);
        }
        self.unlisted(server);
        self.tool = Some(tool);
    }

    /// The call is for this server, though its tool is in no list, and so can't be a label.
    pub fn unlisted(&mut self, server: Arc<ServerMetrics>) {
        server.calls_in_flight.inc();
        self.server = Some(server);
    }

    pub fn server(&self) -> Option<&str> {
        self.server.as_ref().map(|server| server.name.as_str())
    }

    pub fn tool(&self) -> Option<&str> {
        self.tool.as_ref().map(|tool| tool.own_name.as_str())
    }

    pub fn close(&mut self, ended: Result<&Reply, &Failure>, span: Option<&mut Span>) {
        self.outcome = match ended {
            Ok(Reply::Result(result)) if result.get("isError") == Some(Json::TRUE) => {
                CallOutcome::ToolError
            }
            Ok(Reply::Result(_)) => CallOutcome::Ok,
            Ok(Reply::Error(_)) => CallOutcome::RpcError,
            Err(Failure {
                outcome: Outcome::NotSent,
                ..
            }) => CallOutcome::NotSent,
            Err(Failure {
                outcome: Outcome::Unknown,
                ..
            }) => CallOutcome::Unknown,
        };
        let code = ended.err().map(|failure| failure.code);
        if let Some(audit) = &mut self.audit {
            (audit.code, audit.result_bytes) = (
                code,
                ended.map_or(0, |reply| reply.payload().to_json().text().len()),
            );
        }
        if let Some(span) = span {
            span.set("mcp_sidecar.outcome", self.outcome.into());
            let kind = code
                .map(<&str>::from)
                .or((self.outcome == CallOutcome::ToolError).then_some("tool_error"));
            if let Some(kind) = kind {
                span.fail(kind);
            }
        }
    }
}

impl Drop for CallRecorder {
    fn drop(&mut self) {
        let (took, outcome) = (self.began.elapsed(), <&str>::from(self.outcome));
        if let Some(server) = &self.server {
            let (tool, counters) = match &self.tool {
                Some(tool) => (tool.own_name.as_str(), &tool.counters),
                None => ("", &Default::default()),
            };
            server.calls_in_flight.dec();
            server.duration.observe(took.as_secs_f64());
            server.called(tool, counters, self.outcome);
            tracing::debug!(server = server.name, tool, outcome, ?took, "call ended");
        }
        let Some(audit) = &self.audit else { return };
        let Some(log) = &*audit.relay.audit.load() else {
            return;
        };
        log.record(&AuditRecord {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            profile: &audit.caller.profile,
            user: &audit.caller.user,
            thread: &audit.caller.thread,
            credential: audit.caller.credential.as_deref(),
            server: self.server(),
            tool: &audit.name,
            outcome,
            code: audit.code.map(<&str>::from),
            duration_ms: took.as_micros() as f64 / 1000.0,
            arguments_bytes: audit.arguments.text().len(),
            result_bytes: audit.result_bytes,
            arguments_sha256: &hex::encode(Sha256::digest(audit.arguments.text())),
        });
    }
}
