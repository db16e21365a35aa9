//! Makes the routes about what is in a replica's memory work from any replica. The other routes
//! change the store, which every replica follows.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode, Uri};
use http_body_util::BodyExt;
use serde_json::Value;

use super::calls::failed_call;
use super::router::{Merge, Reach, Route};
use super::routes::AMONG_REPLICAS;
use super::sessions::Closed;
use super::{ApiRequest, ApiResult, Error, Query, bad_request, ok, run_to_its_end};
use crate::caller::{DEFAULT, Owner};
use crate::http::server::{self, Request, Response};
use crate::ops::Ops;
use crate::replicas::{Home, HopError, PassedRequest, Peer, Replicas};

/// Where a replica's MCP listener takes the admin requests that other replicas pass to it.
pub const PASSED_PREFIX: &str = "/.replica/";

type Fetched = http::Response<Bytes>;

impl Ops {
    /// Serves a request that another replica has authenticated and passed here.
    pub async fn serve_passed(self: Arc<Self>, request: Request) -> Response {
        let served = async move {
            let (route, request) = AMONG_REPLICAS.read(request, PASSED_PREFIX).await?;
            route.serve(&self, &request).await
        };
        run_to_its_end(async { served.await.unwrap_or_else(Response::from) }).await
    }

    pub(super) async fn serve_among_replicas(
        &self,
        route: &Route,
        request: &ApiRequest,
    ) -> ApiResult {
        match (&self.replicas, route.reach) {
            (None, _) | (_, Reach::Here) => route.serve(self, request).await,
            (Some(replicas), Reach::Home | Reach::CallAtHome) => {
                self.serve_at_home(replicas, route, request).await
            }
            (Some(replicas), Reach::All(merge)) => {
                self.serve_everywhere(replicas, merge, route, request).await
            }
        }
    }

    async fn serve_at_home(
        &self,
        replicas: &Replicas,
        route: &Route,
        request: &ApiRequest,
    ) -> ApiResult {
        let (uri, headers) = (passed_uri(request)?, HeaderMap::new());
        let home = &home_of(request);
        if let Some(peer) = replicas.home_of(home).await
            && let Some(answer) = replicas
                .pass_home(&peer, home, &passed(request, &uri, &headers))
                .await
        {
            let response = async { answer?.read().await };
            return match response.await {
                Ok(response) => Ok(server::relayed(response)),
                Err(error) if route.reach == Reach::CallAtHome => failed_call(&error.into()),
                Err(error) => Err(no_answer(&peer, &error)),
            };
        }
        route.serve(self, request).await
    }

    async fn serve_everywhere(
        &self,
        replicas: &Replicas,
        merge: Merge,
        route: &Route,
        request: &ApiRequest,
    ) -> ApiResult {
        let (uri, headers) = (passed_uri(request)?, HeaderMap::new());
        let passed = passed(request, &uri, &headers);
        let peers = replicas.peers();
        let asking = join_all(peers.iter().map(|peer| peer.fetch(&passed)));
        let (own, others) = tokio::join!(route.serve(self, request), asking);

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
            _ => merge.apply(request, responses),
        }
    }
}

/// The home of whomever a request is about. If it names them wrongly, any replica can say so.
fn home_of(request: &ApiRequest) -> Home {
    let body = request.object().unwrap_or_default();
    let in_body = |key| body.get(key).and_then(Value::as_str);
    let owner = Owner {
        tenant: request
            .query(Query::Tenant)
            .or(in_body("tenant"))
            .map(Arc::from),
        user: in_body("user").unwrap_or(DEFAULT).into(),
    };
    Home::new(owner, in_body("thread").unwrap_or(DEFAULT), None)
}

impl Merge {
    /// This replica's own response comes first.
    fn apply(self, request: &ApiRequest, mut responses: Vec<Fetched>) -> ApiResult {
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
            (Self::CallLists, None) => {
                let mut calls: Vec<Value> = responses.iter().flat_map(items).collect();
                calls.sort_by(|one, other| {
                    other["startedAt"].as_str().cmp(&one["startedAt"].as_str())
                });
                calls.truncate(request.count(Query::Limit)?.unwrap_or(usize::MAX));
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
                return ok(&Closed {
                    closed: counts.sum::<u64>() as usize,
                });
            }
        };
        Ok(server::relayed(responses.swap_remove(chosen)))
    }
}

fn passed_uri(request: &ApiRequest) -> Result<Uri, Error> {
    let uri = format!("{}{}", PASSED_PREFIX.trim_end_matches('/'), request.target);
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
