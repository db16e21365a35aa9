//! The last step of a call: make its `CallFinished`, and hand that to the metrics, the trace and
//! the audit log.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::tool_call::ToolCall;
use crate::catalog::{CallTarget, Server};
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, clipped};
use crate::telemetry::audit::AuditDetails;
use crate::telemetry::call::{CallFinished, CallOutcome, ListedTool, ToolCounters};
use crate::telemetry::metrics::ServerMetrics;
use crate::wire::{FailureCode, Json, Method, Reply};

/// Follows one call from its start. It reports when it is dropped, so a call that is given up
/// midway is recorded too, as cancelled.
pub struct CallRecorder<'a> {
    request: &'a RequestContext,
    began: Instant,
    target: Target,
    outcome: CallOutcome,
    code: Option<FailureCode>,
    is_replay: bool,
    /// Gathered only while there is an audit log.
    audit: Option<Box<AuditDetails>>,
}

/// What is known of where the call goes.
enum Target {
    Unknown,
    /// The server has no list. The tool's name is only the client's word, so it is no metric label.
    Unlisted(Arc<ServerMetrics>, String),
    Listed(CallTarget),
    /// The tool of a stored result, which may be in no list any more.
    Earlier(Box<EarlierTool>),
}

struct EarlierTool {
    server: Arc<ServerMetrics>,
    own_name: String,
    counters: OnceLock<Arc<ToolCounters>>,
}

impl<'a> CallRecorder<'a> {
    pub fn start(request: &'a RequestContext, call: &ToolCall) -> Self {
        let audit = request.relay.audit.load().is_some().then(|| {
            Box::new(AuditDetails {
                requested_name: clipped(&call.name).into(),
                arguments: call.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT),
                result_bytes: 0,
            })
        });
        Self {
            request,
            began: Instant::now(),
            target: Target::Unknown,
            outcome: CallOutcome::Cancelled,
            code: None,
            is_replay: false,
            audit,
        }
    }

    /// The first target that is set stands.
    pub fn set_target(&mut self, target: CallTarget) {
        if let Target::Unknown = self.target {
            target.server.calls_in_flight.inc();
            self.target = Target::Listed(target);
        }
    }

    pub fn set_unlisted_target(&mut self, server: &Server, name: &str) {
        if let Target::Unknown = self.target {
            server.metrics.calls_in_flight.inc();
            let tool = server.unprefixed(clipped(name));
            self.target = Target::Unlisted(server.metrics.clone(), tool.into());
        }
    }

    /// Notes that the call is a retry, with the server and the tool of its stored result.
    pub fn set_replayed(&mut self, target: Option<(String, String)>) {
        self.is_replay = true;
        if let (Target::Unknown, Some((server, own_name))) = (&self.target, target)
            && let Some(server) = self.request.shared_view().server(&server)
        {
            server.metrics.calls_in_flight.inc();
            self.target = Target::Earlier(Box::new(EarlierTool {
                server: server.metrics.clone(),
                own_name,
                counters: OnceLock::new(),
            }));
        }
    }

    /// Records how the call ended, and returns the reply for the client.
    pub fn finish(mut self, result: Result<Reply, CallError>) -> Reply {
        let reply = match result {
            Ok(reply) => reply,
            Err(CallError::Invalid(error)) => error.into(),
            Err(CallError::Failed(failure)) => {
                self.outcome = failure.outcome.into();
                self.code = Some(failure.code);
                let server = self.target.server().map(|server| server.name.as_str());
                return failure.reply(&Method::CallTool, server, self.target.own_name());
            }
        };
        self.outcome = CallOutcome::of_reply(&reply);
        if let Some(audit) = &mut self.audit {
            audit.result_bytes = reply.payload().to_json().text().len();
        }
        reply
    }
}

impl Drop for CallRecorder<'_> {
    fn drop(&mut self) {
        let server = self.target.server();
        let call = CallFinished {
            caller: &self.request.caller.id,
            server: server.map(|server| server.name.as_str()),
            tool: self.target.listed_tool(),
            outcome: self.outcome,
            code: self.code,
            is_replay: self.is_replay,
            duration: self.began.elapsed(),
        };
        call.log();
        if let Some(server) = server {
            server.calls_in_flight.dec();
            server.record(&call);
        }
        if let Some(span) = &self.request.span {
            span.record(&call);
        }
        if let Some(details) = &self.audit
            && let Some(log) = &*self.request.relay.audit.load()
        {
            log.record(&call, details);
        }
    }
}

impl Target {
    fn server(&self) -> Option<&ServerMetrics> {
        match self {
            Self::Unknown => None,
            Self::Unlisted(server, _) => Some(server),
            Self::Listed(target) => Some(&target.server),
            Self::Earlier(tool) => Some(&tool.server),
        }
    }

    /// The tool's name at its server.
    fn own_name(&self) -> Option<&str> {
        match self {
            Self::Unknown => None,
            Self::Unlisted(_, name) => Some(name),
            Self::Listed(target) => Some(&target.tool.own_name),
            Self::Earlier(tool) => Some(&tool.own_name),
        }
    }

    fn listed_tool(&self) -> Option<ListedTool<'_>> {
        let (name, own_name, counters) = match self {
            Self::Listed(CallTarget { tool, .. }) => (&tool.name, &tool.own_name, &tool.counters),
            Self::Earlier(tool) => (&tool.own_name, &tool.own_name, &tool.counters),
            Self::Unknown | Self::Unlisted(..) => return None,
        };
        Some(ListedTool {
            name,
            own_name,
            counters,
        })
    }
}
