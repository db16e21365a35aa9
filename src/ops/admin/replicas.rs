//! Makes the routes about what is in a replica's memory work from any replica. The other routes
//! change the store, which every replica follows.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::calls::{CallFilter, failed_call};
use super::{ApiRequest, ApiResult, Error, bad_request, ok, read_query, run_to_its_end};
use crate::caller::{DEFAULT, Owner};
use crate::http::server::{self, Request, Response};
use crate::ops::Ops;
use crate::replicas::{Home, HopError, PassedRequest, Peer, Replicas};

/// Where a replica's MCP listener takes the admin requests that other replicas pass to it.
pub const PASSED_PREFIX: &str = "/.replica/";

type Fetched = http::Response<Bytes>;

/// Which replicas a request concerns.
enum Reach {
    Here,
    Home(Home),
    All(Merge),
}

/// How the responses of all replicas become one.
#[derive(Clone, Copy)]
pub(super) enum Merge {
    SessionLists,
    /// With the most calls that were asked for.
    CallLists(usize),
    ConfirmationLists,
    ClosedCounts,
    /// One replica has what was asked for, and the others answer 404.
    FromItsHolder,
    AllMustSucceed,
}

impl Ops {
    /// Serves a request that another replica has authenticated and passed here.
    pub async fn serve_passed(self: Arc<Self>, request: Request) -> Response {
        let served = async move {
            let request = ApiRequest::read(request, PASSED_PREFIX).await?;
            match request.segments()[..] {
                ["sync", ..] => self.serve_sync(&request).await,
                _ => self.route(&request).await,
            }
        };
        run_to_its_end(async { served.await.unwrap_or_else(Response::from) }).await
    }

    pub(super) async fn route_among_replicas(&self, request: &ApiRequest) -> ApiResult {
        let Some(replicas) = &self.replicas else {
            return self.route(request).await;
        };
        match reach_of(request) {
            Reach::Here => self.route(request).await,
            Reach::Home(home) => self.route_at_home(replicas, &home, request).await,
            Reach::All(merge) => {
                self.route_everywhere(replicas, merge, request, self.route(request))
                    .await
            }
        }
    }

    async fn route_at_home(
        &self,
        replicas: &Replicas,
        home: &Home,
        request: &ApiRequest,
    ) -> ApiResult {
        let (uri, headers) = (passed_uri(request)?, HeaderMap::new());
        if let Some(peer) = replicas.home_of(home).await
            && let Some(answer) = replicas
                .pass_home(&peer, home, &passed(request, &uri, &headers))
                .await
        {
            let response = async { answer?.read().await };
            return match response.await {
                Ok(response) => Ok(server::relayed(response)),
                // Unlike any other request, a tool call is not safe to repeat.
                Err(error) if request.segments()[..] == ["calls"] => failed_call(&error.into()),
                Err(error) => Err(no_answer(&peer, &error)),
            };
        }
        self.route(request).await
    }

    /// `own` is this replica's part.
    pub(super) async fn route_everywhere(
        &self,
        replicas: &Replicas,
        merge: Merge,
        request: &ApiRequest,
        own: impl Future<Output = ApiResult>,
    ) -> ApiResult {
        let (uri, headers) = (passed_uri(request)?, HeaderMap::new());
        let passed = passed(request, &uri, &headers);
        let peers = replicas.peers();
        let asking = join_all(peers.iter().map(|peer| peer.fetch(&passed)));
        let (own, others) = tokio::join!(own, asking);

        let mut responses = vec![collect(own.unwrap_or_else(Response::from)).await];
        let mut silence = None;
        for (peer, response) in peers.iter().zip(others) {
            match response {
                Ok(response) => responses.push(response),
                Err(error) => silence = Some(no_answer(peer, &error)),
            }
        }
        // Once the holder has answered, and perhaps acted, the others' silence changes nothing.
        let is_settled = matches!(merge, Merge::FromItsHolder)
            && responses
                .iter()
                .any(|response| response.status().is_success());
        match silence {
            Some(error) if !is_settled => Err(error),
            _ => merge.apply(responses),
        }
    }
}

fn reach_of(request: &ApiRequest) -> Reach {
    match (&request.method, &request.segments()[..]) {
        (&Method::GET, ["sessions"]) => Reach::All(Merge::SessionLists),
        (&Method::DELETE, ["sessions"]) => Reach::All(Merge::ClosedCounts),
        (&Method::GET, ["calls"]) => match CallFilter::parse(request.query.as_deref()) {
            Ok(filter) => Reach::All(Merge::CallLists(filter.limit)),
            Err(_) => Reach::Here,
        },
        (&Method::GET, ["confirmations"]) => Reach::All(Merge::ConfirmationLists),
        (&Method::DELETE, ["sessions", _])
        | (&Method::GET, ["calls", _] | ["confirmations", _, "arguments"])
        | (&Method::POST, ["confirmations", _, _]) => Reach::All(Merge::FromItsHolder),
        (&Method::POST, ["servers", _, "refresh"]) => Reach::All(Merge::AllMustSucceed),
        (&Method::POST, ["sessions" | "calls"] | ["servers", _, "login" | "logout", ..]) => {
            Reach::Home(home_of(request))
        }
        _ => Reach::Here,
    }
}

/// The home of whomever a request is about. If it names them wrongly, any replica can say so.
fn home_of(request: &ApiRequest) -> Home {
    let body = request.object().unwrap_or_default();
    let in_body = |key| body.get(key).and_then(Value::as_str);
    let [_, tenant] =
        read_query(request.query.as_deref(), ["profile", "tenant"]).unwrap_or_default();
    let owner = Owner {
        tenant: tenant.as_deref().or(in_body("tenant")).map(Arc::from),
        user: in_body("user").unwrap_or(DEFAULT).into(),
    };
    Home::new(owner, in_body("thread").unwrap_or(DEFAULT), None)
}

impl Merge {
    /// This replica's own response comes first.
    fn apply(self, mut responses: Vec<Fetched>) -> ApiResult {
        let position = |is_success| {
            responses
                .iter()
                .position(|response| response.status().is_success() == is_success)
        };
        let chosen = match (self, position(false)) {
            (Self::FromItsHolder, _) => position(true).unwrap_or(0),
            (_, Some(failed)) => return Err(refusal(&responses[failed])),
            (Self::AllMustSucceed, None) => 0,
            (Self::SessionLists, None) => {
                let mut sessions: Vec<Value> = responses.iter().flat_map(items).collect();
                let order = ["server", "tenant", "profile", "user", "thread"];
                sessions.sort_by_cached_key(|session| {
                    order.map(|key| session[key].as_str().map(String::from))
                });
                return ok(&sessions);
            }
            (Self::CallLists(limit), None) => {
                let mut calls: Vec<Value> = responses.iter().flat_map(items).collect();
                calls.sort_by(|one, other| {
                    other["startedAt"].as_str().cmp(&one["startedAt"].as_str())
                });
                calls.truncate(limit);
                return ok(&calls);
            }
            (Self::ConfirmationLists, None) => {
                let mut calls: Vec<Value> = responses.iter().flat_map(items).collect();
                calls.sort_by_cached_key(|call| call["startedAt"].as_str().map(String::from));
                return ok(&calls);
            }
            (Self::ClosedCounts, None) => {
                let counts = responses
                    .iter()
                    .filter_map(|response| parse(response)["closed"].as_u64());
                return ok(&json!({"closed": counts.sum::<u64>()}));
            }
        };
        Ok(server::relayed(responses.swap_remove(chosen)))
    }
}

fn passed_uri(request: &ApiRequest) -> Result<Uri, Error> {
    let query = request.query.as_ref().map(|query| format!("?{query}"));
    let uri = format!(
        "{PASSED_PREFIX}{}{}",
        request.path,
        query.unwrap_or_default()
    );
    uri.parse().map_err(bad_request)
}

fn passed<'a>(request: &'a ApiRequest, uri: &'a Uri, headers: &'a HeaderMap) -> PassedRequest<'a> {
    PassedRequest {
        method: &request.method,
        uri,
        headers,
        body: Some(request.body.clone()).filter(|body| !body.is_empty()),
    }
}

async fn collect(response: Response) -> Fetched {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap_or_default();
    Fetched::from_parts(head, body.to_bytes())
}

fn parse(response: &Fetched) -> Value {
    serde_json::from_slice(response.body()).unwrap_or_default()
}

fn items(response: &Fetched) -> Vec<Value> {
    serde_json::from_slice(response.body()).unwrap_or_default()
}

fn refusal(response: &Fetched) -> Error {
    let message = parse(response)["error"].as_str().map(String::from);
    Error(response.status(), message.unwrap_or_default())
}

fn no_answer(peer: &Peer, error: &HopError) -> Error {
    let address = &peer.member.address;
    Error(
        StatusCode::BAD_GATEWAY,
        format!("the replica at {address} did not answer, so try again: {error}"),
    )
}
