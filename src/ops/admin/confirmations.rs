//! The routes about the calls that wait for an operator to agree.

use std::sync::Arc;
use std::time::SystemTime;

use http::StatusCode;
use http::header::CACHE_CONTROL;
use humantime::format_rfc3339_millis;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{ApiRequest, ApiResult, Error, bad_request, not_found, ok};
use crate::caller::MAX_NAME_BYTES;
use crate::config::Confirmer;
use crate::http::server::{self, ResponseExt};
use crate::ops::Ops;
use crate::relay::{ConfirmationRequest, Decision};
use crate::telemetry::id::CallId;
use crate::telemetry::record::{Consent, wall_time};
use crate::wire::headers;

const MAX_REASON_BYTES: usize = 1000;
/// Of each call's arguments. A list has up to a thousand calls, and the page asks for it often.
const MAX_LISTED_BYTES: usize = 32 << 10;

/// A call that waits for an operator to agree.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Confirmation {
    /// That of the call's record.
    id: String,
    tenant: Option<Arc<str>>,
    profile: Arc<str>,
    user: Arc<str>,
    thread: Arc<str>,
    server: String,
    /// The listed name.
    tool: String,
    /// Text, because a reader that parsed them could round a number or drop a key. Nothing is masked.
    arguments: String,
    /// Whether `arguments` is only their start.
    arguments_cut: bool,
    arguments_bytes: usize,
    started_at: String,
    expires_at: String,
}

impl Ops {
    pub(super) async fn list_confirmations(&self, _: &ApiRequest) -> ApiResult {
        let questions = self.relay.confirmations.waiting();
        ok(&questions
            .iter()
            .map(|question| report(question))
            .collect::<Vec<_>>())
    }

    /// The very bytes that the call holds, so that looking at a large one takes no memory.
    pub(super) async fn show_arguments(&self, request: &ApiRequest) -> ApiResult {
        let id = request.segment("id");
        let questions = self.relay.confirmations.waiting();
        let wanted = CallId::parse(id);
        let question = questions.iter().find(|it| Some(it.record.id) == wanted);
        let arguments = question.ok_or_else(|| not_waiting(id))?.arguments.clone();
        let response = server::with_body(StatusCode::OK, headers::JSON, arguments.into_bytes());
        Ok(response.with(CACHE_CONTROL, "no-store"))
    }

    pub(super) async fn approve_call(&self, request: &ApiRequest) -> ApiResult {
        let consent = Consent {
            confirmed_by: Confirmer::Operator,
            confirmer_name: read_remark(request, "name", MAX_NAME_BYTES)?,
        };
        self.decide(request.segment("id"), Decision::Yes(consent))
    }

    pub(super) async fn deny_call(&self, request: &ApiRequest) -> ApiResult {
        let reason = read_remark(request, "reason", MAX_REASON_BYTES)?;
        self.decide(request.segment("id"), Decision::No(reason))
    }

    fn decide(&self, id: &str, decision: Decision) -> ApiResult {
        if !CallId::parse(id).is_some_and(|id| self.relay.confirmations.decide(id, decision)) {
            return Err(not_waiting(id));
        }
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}

fn not_waiting(id: &str) -> Error {
    not_found(format!(
        "no call {id:?} is waiting; it has been decided, cancelled or timed out"
    ))
}

/// Reads a body that is empty, or has just this one text.
fn read_remark(request: &ApiRequest, key: &str, max_bytes: usize) -> Result<Option<String>, Error> {
    let mut body = request.object()?;
    match body.remove(key).unwrap_or_default() {
        Value::Null if body.is_empty() => Ok(None),
        Value::String(text) if body.is_empty() && text.len() <= max_bytes => {
            Ok(Some(text).filter(|text| !text.is_empty()))
        }
        _ => Err(bad_request(format!(
            "expected no body, or only `{key}` with text of at most {max_bytes} bytes"
        ))),
    }
}

fn report(question: &ConfirmationRequest) -> Confirmation {
    let record = &question.record;
    let expires_at = SystemTime::now() + question.expires.saturating_duration_since(Instant::now());
    let (arguments, is_cut) = question.shown_arguments(MAX_LISTED_BYTES);
    Confirmation {
        id: record.id.to_string(),
        tenant: record.owner.tenant.clone(),
        profile: record.profile.clone(),
        user: record.owner.user.clone(),
        thread: record.thread.clone(),
        server: question.server.clone(),
        tool: question.tool.clone(),
        arguments,
        arguments_cut: is_cut,
        arguments_bytes: question.arguments.text().len(),
        started_at: format_rfc3339_millis(wall_time(record.began)).to_string(),
        expires_at: format_rfc3339_millis(expires_at).to_string(),
    }
}
