//! The routes about tool calls: the recent ones, and trying one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::VariantNames;

use super::request::{ApiRequest, Query, scope_name, tenant_name};
use super::search::Search;
use super::{ApiResult, Error, bad_request, not_found, ok};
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
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TryRequest {
    tool: String,
    arguments: Option<Json>,
    tenant: Option<String>,
    profile: Option<String>,
    user: Option<String>,
    thread: Option<String>,
}

#[derive(Serialize, schemars::JsonSchema)]
pub struct CapturedCall {
    #[serde(flatten)]
    call: CallReport,
    #[serde(flatten)]
    captured: Option<CapturedText>,
}

/// As a client would have got it.
#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CallAnswer {
    Result(Json),
    Error(Json),
}

impl Ops {
    pub(super) async fn list_calls(&self, request: &ApiRequest) -> ApiResult {
        let filter = CallFilter::new(request)?;
        let limit = request.count(Query::Limit)?.unwrap_or(usize::MAX);
        let records = self.relay.calls.newest_first();
        let reports = records.iter().map(|record| CallReport::from(&**record));
        let chosen = reports.filter(|report| filter.matches(report));
        ok(&chosen.take(limit).collect::<Vec<_>>())
    }

    pub(super) async fn show_call(&self, request: &ApiRequest) -> ApiResult {
        let id = request.segment("id");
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
    pub(super) async fn try_tool(&self, request: &ApiRequest) -> ApiResult {
        let request: TryRequest = serde_json::from_slice(&request.body).map_err(bad_request)?;
        let tenant = tenant_name(request.tenant.as_deref())?;
        let profile = scope_name("profile", request.profile.as_deref())?;
        self.open_profile(&profile, tenant.as_ref())?;
        let mut params = Object::default()
            .with("name", request.tool.as_str())
            .with("arguments", request.arguments.unwrap_or(Json::EMPTY_OBJECT));
        let scope = params.object_or_insert(meta::META);
        scope.set(meta::USER, &*scope_name("user", request.user.as_deref())?);
        scope.set(
            meta::THREAD,
            &*scope_name("thread", request.thread.as_deref())?,
        );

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
    ok(&match reply {
        Reply::Result(result) => CallAnswer::Result(result.to_json()),
        Reply::Error(error) => CallAnswer::Error(error.to_json()),
    })
}

/// The answer to `POST /calls` if the call has failed on its way to the caller's home.
pub(super) fn failed_call(failure: &Failure) -> ApiResult {
    call_response(&failure.reply(&Method::CallTool, None, None))
}

struct CallFilter<'a> {
    request: &'a ApiRequest,
    search: Search,
}

impl<'a> CallFilter<'a> {
    fn new(request: &'a ApiRequest) -> Result<Self, Error> {
        let outcomes = [CallOutcome::VARIANTS, &[IN_FLIGHT, FAILED]].concat();
        if (request.query(Query::Outcome)).is_some_and(|outcome| !outcomes.contains(&outcome)) {
            let outcomes = outcomes.join(", ");
            return Err(bad_request(format!("outcome: expected one of {outcomes}")));
        }
        let words = request.query(Query::Search);
        let search = Search::new(words.and_then(quoted_id).or(words));
        Ok(Self { request, search })
    }

    fn matches(&self, report: &CallReport) -> bool {
        let call = &report.details;
        let names = [
            (Query::Tenant, report.tenant.as_deref().unwrap_or_default()),
            (Query::Profile, &call.profile),
            (Query::User, &call.user),
            (Query::Thread, &call.thread),
            (Query::Server, call.server.as_deref().unwrap_or_default()),
            (Query::Tool, &call.tool),
        ];
        let has_outcome = match self.request.query(Query::Outcome) {
            None => true,
            Some(FAILED) => report.has_failed(),
            Some(wanted) => call.outcome.unwrap_or(IN_FLIGHT) == wanted,
        };
        let texts = [
            &call.id,
            call.code.unwrap_or_default(),
            call.error.as_deref().unwrap_or_default(),
        ];
        let text = || {
            [&names.map(|(_, name)| name)[..], &texts]
                .concat()
                .join("\n")
        };
        self.request.selects(&names) && has_outcome && self.search.matches(text)
    }
}

/// The id in a pasted failure, which has it as `(call 3f9c…)`.
fn quoted_id(text: &str) -> Option<&str> {
    let words = Vec::from_iter(text.split(|letter: char| !letter.is_ascii_alphanumeric()));
    let mut pairs = words.windows(2).filter(|pair| pair[0] == "call");
    let quoted = pairs.rfind(|pair| pair[1].len() == ID_DIGITS && CallId::parse(pair[1]).is_some());
    Some(quoted?[1])
}
