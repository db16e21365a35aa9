//! The last step of a call: finish its record, and hand that to the metrics, the logs, the trace and
//! the audit log.

use std::sync::Arc;

use http::header::AUTHORIZATION;

use super::tool_call::ToolCall;
use crate::catalog::{CallTarget, Item, Server, Snapshot};
use crate::config::Redactor;
use crate::relay::Relay;
use crate::relay::client::Caller;
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, clipped};
use crate::telemetry::audit::AuditDetails;
use crate::telemetry::call::{CallEnd, CallOutcome};
use crate::telemetry::capture::Capture;
use crate::telemetry::metrics::ServerMetrics;
use crate::telemetry::record::CallRecord;
use crate::telemetry::traces::Span;
use crate::wire::{Failure, FailureCode, Json, Outcome, Reply, era};

/// A failure may quote a server or a hook at length, and a thousand records are kept.
const MAX_ERROR_BYTES: usize = 1024;

/// Follows one call from its start, and makes its reply.
pub struct CallRecorder {
    record: Arc<CallRecord>,
    target: Target,
    /// `None` once the work that outlives this request has taken it over.
    report: Option<Report>,
}

/// What is reported of a call when its recorder is dropped. So a call that is given up midway is
/// recorded too, as cancelled.
struct Report {
    relay: Arc<Relay>,
    caller: Arc<Caller>,
    span: Option<Arc<Span>>,
    outcome: CallOutcome,
    code: Option<FailureCode>,
    error: Option<String>,
    /// Gathered only while there is an audit log.
    audit: Option<Box<AuditDetails>>,
}

/// What is known of where the call goes.
#[derive(Clone)]
enum Target {
    Unknown,
    /// The tool is in no list. Its name is only the client's word, so it is no metric label.
    Unlisted(Arc<ServerMetrics>, String),
    Listed(CallTarget),
}

impl CallRecorder {
    pub fn start(request: &RequestContext, call: &ToolCall) -> Self {
        let relay = &request.relay;
        let arguments = || call.params.get("arguments").unwrap_or(Json::EMPTY_OBJECT);
        let audit = relay.audit.load().is_some().then(|| {
            Box::new(AuditDetails {
                arguments: arguments(),
                result_bytes: 0,
            })
        });
        let trace_id = request.span.as_deref().map(Span::trace_id);
        let record = request
            .record
            .get_or_init(|| CallRecord::new(&request.caller.id, clipped(&call.name), trace_id));
        let mut progress = record.progress();
        progress.is_later_round = era::is_later_round(&call.params);
        progress.is_trial = request.caller.is_trial;
        if request.snapshot.settings.capture_calls {
            progress.capture = Some(Box::new(Capture::InFlight {
                arguments: arguments(),
                secrets: known_secrets(request),
            }));
        }
        drop(progress);
        relay.calls.begin(record.clone());
        Self {
            record: record.clone(),
            target: Target::Unknown,
            report: Some(Report {
                relay: relay.clone(),
                caller: request.caller.clone(),
                span: request.span.clone(),
                outcome: CallOutcome::Cancelled,
                code: None,
                error: None,
                audit,
            }),
        }
    }

    pub fn record(&self) -> &Arc<CallRecord> {
        &self.record
    }

    /// Returns the recorder that reports the call from now on. This one only makes the reply.
    pub fn hand_over(&mut self) -> Self {
        Self {
            record: self.record.clone(),
            target: self.target.clone(),
            report: self.report.take(),
        }
    }

    pub fn set_target(&mut self, target: CallTarget) {
        self.aim_at(Target::Listed(target));
    }

    pub fn set_unlisted_target(&mut self, server: &Server, name: &str) {
        let tool = server.unprefixed(clipped(name));
        let metrics = server.controls.metrics.clone();
        self.aim_at(Target::Unlisted(metrics, tool.into()));
    }

    /// Notes that the call is a retry, with the server and the tool of its stored result.
    pub fn set_replayed(&mut self, snapshot: &Snapshot, target: Option<(String, String)>) {
        self.record.progress().is_replay = true;
        if let Some((server, own_name)) = target
            && let Some(server) = snapshot.entry(&server)
        {
            // The tool may be in no list any more.
            let tool = Item {
                name: own_name.clone(),
                own_name,
                ..Item::default()
            };
            self.set_target(CallTarget {
                server: server.controls.metrics.clone(),
                tool: tool.into(),
            });
        }
    }

    /// Notes that the call is a retry, which waits for the end of this `earlier` one.
    pub fn set_joined(&mut self, earlier: &CallRecord) {
        let mut progress = self.record.progress();
        progress.is_replay = true;
        progress.joined = Some(earlier.id);
    }

    /// The first target that is set stands.
    fn aim_at(&mut self, target: Target) {
        if let (Target::Unknown, Some(server)) = (&self.target, target.server()) {
            server.calls_in_flight.inc();
            self.record.progress().server = Some(server.clone());
            self.target = target;
        }
    }

    /// Records how the call ended, and returns the reply for the client.
    pub fn finish(mut self, result: Result<Reply, CallError>) -> Reply {
        let reply = match result {
            Ok(reply) => reply,
            Err(CallError::Invalid(error)) => {
                self.report
                    .iter_mut()
                    .for_each(|it| it.set_error(error.message()));
                error.into()
            }
            Err(CallError::Failed(failure) | CallError::Declined(failure)) => {
                return self.fail(failure);
            }
        };
        let Some(report) = &mut self.report else {
            return reply;
        };
        report.outcome = CallOutcome::of_reply(&reply);
        if let Some(audit) = &mut report.audit {
            audit.result_bytes = reply.payload().to_json().text().len();
        }
        let mut progress = self.record.progress();
        if let Reply::Error(error) = &reply {
            progress.rpc_code = error.decode("code");
        }
        // A replay has had no session, so the secrets that its result may hold are not known.
        if !progress.is_replay
            && let Some(capture) = &mut progress.capture
        {
            capture.end(Some(&reply.payload().to_json()));
        }
        reply
    }

    fn fail(&mut self, mut failure: Failure) -> Reply {
        // Whatever became of this round, the call's first one has run.
        if self.record.progress().is_later_round {
            failure.outcome = Outcome::Unknown;
        }
        if let Some(report) = &mut self.report {
            report.outcome = failure.outcome.into();
            report.code = Some(failure.code);
            // A link for signing in is for its user alone.
            let mut link = Redactor::default();
            link.add(failure.sign_in_url.as_deref().unwrap_or_default());
            report.set_error(&link.redact(&failure.cause));
        }
        let server = self.target.server().map(|server| server.name.as_str());
        failure.tool_result(server, self.target.own_name(), &self.record.id.to_string())
    }
}

impl Report {
    fn set_error(&mut self, text: &str) {
        self.error = Some(text[..text.floor_char_boundary(MAX_ERROR_BYTES)].into());
    }

    fn end(&mut self, record: &CallRecord) -> CallEnd {
        let mut progress = record.progress();
        let end = CallEnd {
            outcome: self.outcome,
            code: self.code,
            is_replay: progress.is_replay,
            duration: record.began.elapsed(),
        };
        progress.enter(None);
        progress.end = Some(end);
        progress.error = self.error.take();
        if let Some(capture) = &mut progress.capture {
            capture.end(None);
        }
        end
    }
}

/// The secrets that are known before the call has a session.
fn known_secrets(request: &RequestContext) -> Redactor {
    let mut secrets = Redactor::default();
    let upstreams = request.snapshot.entries.iter().flat_map(|it| it.upstream());
    secrets.extend(upstreams.map(|upstream| upstream.connector.secrets(None)));
    let credential = request.caller.headers.get(AUTHORIZATION);
    let credential = credential.and_then(|value| value.to_str().ok());
    secrets.add(credential.unwrap_or_default());
    secrets
}

impl Drop for CallRecorder {
    fn drop(&mut self) {
        let Some(report) = &mut self.report else {
            return;
        };
        let is_own_failure = report.error.is_some();
        let end = report.end(&self.record);
        let relay = &report.relay;
        let server = self.target.server().map(|server| server.name.as_str());
        let tool = self.target.listed_tool();
        relay.calls.end(self.record.id);
        match is_own_failure && !end.is_interim() {
            true => relay.calls.log_failure(&self.record),
            false => end.log(server),
        }
        if let Some(server) = self.target.server() {
            server.calls_in_flight.dec();
            if !end.is_interim() {
                server.record(end, tool.map(|it| (&*it.own_name, &it.counters)));
            }
        }
        if let (Some(tracer), Some(span)) = (&relay.tracer, &report.span) {
            let names = server.zip(tool.map(|tool| &*tool.name));
            tracer.record(span, &self.record, end, names);
        }
        if let Some(details) = &mut report.audit
            && let Some(log) = &*relay.audit.load()
        {
            let credential = report.caller.id.credential.as_deref();
            log.record_call(&self.record, credential, details);
        }
    }
}

impl Target {
    fn server(&self) -> Option<&Arc<ServerMetrics>> {
        match self {
            Self::Unknown => None,
            Self::Unlisted(server, _) => Some(server),
            Self::Listed(target) => Some(&target.server),
        }
    }

    /// The tool's name at its server.
    fn own_name(&self) -> Option<&str> {
        match self {
            Self::Unknown => None,
            Self::Unlisted(_, name) => Some(name),
            Self::Listed(target) => Some(&target.tool.own_name),
        }
    }

    fn listed_tool(&self) -> Option<&Item> {
        match self {
            Self::Listed(target) => Some(&target.tool),
            Self::Unknown | Self::Unlisted(..) => None,
        }
    }
}
