//! The routes about tool calls: the recent ones, and trying one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::VariantNames;

use super::search::{Search, has_names};
use super::{
    ApiResult, Error, bad_request, not_found, ok, read_count, read_query, scope_name, tenant_name,
};
use crate::catalog::OwnTool;
use crate::ops::Ops;
use crate::ops::report::CallReport;
use crate::relay::{Client, TransportInfo};
use crate::telemetry::call::CallOutcome;
use crate::telemetry::capture::CapturedText;
use crate::telemetry::id::CallId;
use crate::wire::{
    Failure, Json, Message, Method, Object, Reply, Request, Revision, RpcError, meta,
};

/// Two more values for the filter `outcome`.
const IN_FLIGHT: &str = "in_flight";
const FAILED: &str = "failed";
const ID_DIGITS: usize = 16;

/// The body of `POST /calls`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TryRequest {
    tool: String,
    arguments: Option<Json>,
    tenant: Option<String>,
    profile: Option<String>,
    user: Option<String>,
    thread: Option<String>,
}

#[derive(Serialize)]
struct CapturedCall {
    #[serde(flatten)]
    call: CallReport,
    #[serde(flatten)]
    captured: Option<CapturedText>,
}

impl Ops {
    pub(super) fn list_calls(&self, query: Option<&str>) -> ApiResult {
        let filter = CallFilter::parse(query)?;
        let records = self.relay.calls.newest_first();
        let reports = records.iter().map(|record| CallReport::from(&**record));
        let chosen = reports.filter(|report| filter.matches(report));
        ok(&chosen.take(filter.limit).collect::<Vec<_>>())
    }

    pub(super) fn show_call(&self, id: &str) -> ApiResult {
        let records = self.relay.calls.newest_first();
        let wanted = CallId::parse(id);
        let record = records.iter().find(|record| Some(record.id) == wanted);
        let record = record
            .ok_or_else(|| not_found(format!("there is no call {id:?} among the recent ones; look for it in the proxy's log or the audit log")))?;
        let captured = record.progress().capture.as_ref().map(|it| it.text());
        ok(&CapturedCall {
            call: CallReport::from(&**record),
            captured: captured.filter(|_| self.catalog.settings().capture_calls),
        })
    }

    /// Makes a real call, through all the checks that a client's would meet.
    pub(super) async fn try_tool(&self, body: &[u8]) -> ApiResult {
        let request: TryRequest = serde_json::from_slice(body).map_err(bad_request)?;
        let tenant = tenant_name(request.tenant)?;
        let profile = scope_name("profile", request.profile)?;
        self.open_profile(&profile, tenant.as_ref())?;
        let mut params = Object::default()
            .with("name", request.tool.as_str())
            .with("arguments", request.arguments.unwrap_or(Json::EMPTY_OBJECT));
        let scope = params.object_or_insert(meta::META);
        scope.set(meta::USER, &*scope_name("user", request.user)?);
        scope.set(meta::THREAD, &*scope_name("thread", request.thread)?);

        let clients = &self.relay.clients;
        let client = clients.connect();
        let mut transport = TransportInfo::local(profile, client.clone());
        transport.credential.tenant = tenant;
        let reply = self.call_as(&client, transport, params).await;
        self.relay.disconnect_client(&client);
        call_response(&reply.unwrap_or_else(Reply::from))
    }

    async fn call_as(
        &self,
        client: &Arc<Client>,
        transport: TransportInfo,
        mut params: Object,
    ) -> Result<Reply, RpcError> {
        let terms = json!({"protocolVersion": Revision::LAST_LEGACY.as_str(), "capabilities": {}});
        client.initialize(&Object::of(&terms), false)?;
        let mut caller = self.relay.identifier.identify(transport, &params)?;
        caller.is_trial = true;
        if self.catalog.snapshot_for(&caller.id).profile.search {
            params = OwnTool::wrap_call(params);
        }
        let request = Request {
            id: Json::of(&1),
            method: Method::CallTool,
            params,
        };
        match self.relay.serve(caller, request).reply().await {
            Some(Message::Response { reply, .. }) => Ok(reply),
            _ => Ok(Reply::empty()),
        }
    }
}

fn call_response(reply: &Reply) -> ApiResult {
    let key = match reply {
        Reply::Result(_) => "result",
        Reply::Error(_) => "error",
    };
    ok(&Object::default()
        .with(key, reply.payload().to_json())
        .to_json())
}

/// The answer to `POST /calls` if the call has failed on its way to the caller's home.
pub(super) fn failed_call(failure: &Failure) -> ApiResult {
    call_response(&failure.reply(&Method::CallTool, None, None))
}

pub(super) struct CallFilter {
    /// The tenant, profile, user, thread, server and tool, in that order. `None` matches any value.
    names: [Option<String>; 6],
    outcome: Option<String>,
    search: Search,
    pub limit: usize,
}

impl CallFilter {
    pub(super) fn parse(query: Option<&str>) -> Result<Self, Error> {
        let keys = [
            "tenant", "profile", "user", "thread", "server", "tool", "outcome", "search", "limit",
        ];
        let [names @ .., outcome, search, limit] = read_query(query, keys)?;
        let outcomes = [CallOutcome::VARIANTS, &[IN_FLIGHT, FAILED]].concat();
        if outcome
            .as_deref()
            .is_some_and(|outcome| !outcomes.contains(&outcome))
        {
            return Err(bad_request(format!(
                "outcome: expected one of {}",
                outcomes.join(", ")
            )));
        }
        Ok(Self {
            names,
            outcome,
            search: Search::new(search.map(|text| quoted_id(&text).unwrap_or(text))),
            limit: read_count("limit", limit)?.unwrap_or(usize::MAX),
        })
    }

    fn matches(&self, report: &CallReport) -> bool {
        let call = &report.details;
        let names = [
            report.tenant.as_deref().unwrap_or_default(),
            &call.profile,
            &call.user,
            &call.thread,
            call.server.as_deref().unwrap_or_default(),
            &call.tool,
        ];
        let has_outcome = match self.outcome.as_deref() {
            None => true,
            Some(FAILED) => report.has_failed(),
            Some(wanted) => call.outcome.unwrap_or(IN_FLIGHT) == wanted,
        };
        let texts = [
            &call.id,
            call.code.unwrap_or_default(),
            call.error.as_deref().unwrap_or_default(),
        ];
        let text = || [&names[..], &texts].concat().join("\n");
        has_names(&self.names, &names) && has_outcome && self.search.matches(text)
    }
}

/// The id in a pasted failure, which has it as `(call 3f9c…)`.
fn quoted_id(text: &str) -> Option<String> {
    let words = Vec::from_iter(text.split(|letter: char| !letter.is_ascii_alphanumeric()));
    let mut pairs = words.windows(2).filter(|pair| pair[0] == "call");
    let quoted = pairs.rfind(|pair| pair[1].len() == ID_DIGITS && CallId::parse(pair[1]).is_some());
    Some(quoted?[1].into())
}
