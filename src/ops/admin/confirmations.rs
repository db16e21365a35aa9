//! The routes about the calls that wait for an operator to agree.

use std::time::SystemTime;

use http::StatusCode;
use humantime::format_rfc3339_millis;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{ApiRequest, ApiResult, Error, bad_request, ok};
use crate::caller::MAX_NAME_BYTES;
use crate::config::Confirmer;
use crate::http::server;
use crate::ops::Ops;
use crate::relay::{Decision, Question};
use crate::telemetry::record::{CallId, Consent, wall_time};

const MAX_REASON_BYTES: usize = 1000;

/// The body of an approval or a denial.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Remarks {
    /// Who approves, for the record.
    name: Option<String>,
    /// Why the call is denied, for the model.
    reason: Option<String>,
}

impl Ops {
    pub(super) fn list_confirmations(&self) -> ApiResult {
        let questions = self.relay.confirmations.waiting();
        ok(&questions
            .iter()
            .map(|question| report(question))
            .collect::<Vec<_>>())
    }

    pub(super) fn approve_call(&self, id: &str, request: &ApiRequest) -> ApiResult {
        let consent = Consent {
            confirmed_by: Confirmer::Operator,
            confirmer_name: bounded("name", Remarks::read(request)?.name, MAX_NAME_BYTES)?,
        };
        self.decide(id, Decision::Yes(consent))
    }

    pub(super) fn deny_call(&self, id: &str, request: &ApiRequest) -> ApiResult {
        let reason = bounded("reason", Remarks::read(request)?.reason, MAX_REASON_BYTES)?;
        self.decide(id, Decision::No(reason))
    }

    fn decide(&self, id: &str, decision: Decision) -> ApiResult {
        if !CallId::parse(id).is_some_and(|id| self.relay.confirmations.decide(id, decision)) {
            let message =
                format!("no call {id:?} is waiting; it has been decided, cancelled or timed out");
            return Err(Error(StatusCode::NOT_FOUND, message));
        }
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}

impl Remarks {
    fn read(request: &ApiRequest) -> Result<Self, Error> {
        serde_json::from_value(request.object()?.into()).map_err(bad_request)
    }
}

fn bounded(field: &str, text: Option<String>, max_bytes: usize) -> Result<Option<String>, Error> {
    match text {
        Some(text) if text.len() > max_bytes => Err(bad_request(format!(
            "{field}: expected at most {max_bytes} bytes"
        ))),
        text => Ok(text.filter(|text| !text.is_empty())),
    }
}

/// The arguments are text, because a reader that parsed them could round a number or drop a key.
fn report(question: &Question) -> Value {
    let record = &question.record;
    let expires_at = SystemTime::now() + question.expires.saturating_duration_since(Instant::now());
    json!({
        "id": record.id.to_string(),
        "tenant": record.owner.tenant,
        "profile": record.profile,
        "user": record.owner.user,
        "thread": record.thread,
        "server": question.server,
        "tool": question.tool,
        "arguments": question.arguments,
        "startedAt": format_rfc3339_millis(wall_time(record.began)).to_string(),
        "expiresAt": format_rfc3339_millis(expires_at).to_string(),
    })
}
