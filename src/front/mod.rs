//! Clients in: Streamable HTTP, HTTP+SSE and stdio.

mod body;
mod budget;
mod duplex;
mod gate;
mod mirror;
mod sse;
pub mod stdio;
mod streamable;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::ALLOW;
use http::{Method as Verb, StatusCode};

use self::body::Body;
use self::budget::{Budget, Place};
use crate::auth::Authenticator;
use crate::httpd::{self, Handler, Request, Response, ResponseExt, Site};
use crate::relay::{self, Arrival, Relay};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    ErrorCode, Frame, Framing, Json, Malformed, Message, Method, Reply, Revision, headers,
};

pub struct Front {
    relay: Arc<Relay>,
    budget: Budget,
    authenticator: Authenticator,
    site: Site,
    sse_clients: sse::Connections,
}

/// A client's malformed answer still ends the question, as an error.
async fn parse(bytes: Bytes) -> Result<Message, Refusal> {
    match Frame::Whole(bytes).parse_aside().await {
        Err(Malformed::Response { id, reason }) => Ok(Message::Response {
            id,
            reply: Reply::error(ErrorCode::INVALID_REQUEST, reason),
        }),
        parsed => Ok(parsed?),
    }
}

/// A request that has been admitted.
struct Serving {
    response: relay::Response,
    _place: Place,
}

/// A request that is turned away before it is served.
struct Refusal {
    status: StatusCode,
    reason: Rejection,
    message: Box<Message>,
}

impl Refusal {
    fn new(status: StatusCode, reason: Rejection, text: impl Into<String>) -> Self {
        Self::of(
            status,
            reason,
            Json::NULL,
            Reply::error(ErrorCode::INVALID_REQUEST, text.into()),
        )
    }

    fn of(status: StatusCode, reason: Rejection, id: Json, reply: Reply) -> Self {
        Self {
            status,
            reason,
            message: Box::new(Message::Response { id, reply }),
        }
    }
}

impl From<Malformed> for Refusal {
    fn from(error: Malformed) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            reason: Rejection::Malformed,
            message: Box::new(error.response()),
        }
    }
}

impl Front {
    pub fn new(relay: Arc<Relay>, authenticator: Authenticator, is_on_loopback: bool) -> Arc<Self> {
        let (budget, site) = (
            Budget(relay.clone()),
            Site {
                is_on_loopback,
                has_page: false,
            },
        );
        Arc::new(Self {
            relay,
            budget,
            authenticator,
            site,
            sse_clients: Default::default(),
        })
    }

    /// Takes in one message, from any transport. Only a request has anything to serve.
    fn accept(&self, arrival: Arrival, message: Message) -> Result<Option<Box<Serving>>, Refusal> {
        let request = match message {
            Message::Request(request) => request,
            Message::Response { id, reply } => {
                if let Some(client) = arrival.client {
                    client.answer(&id, reply);
                }
                return Ok(None);
            }
            Message::Notification { method, params } => {
                if let Ok(caller) = self.relay.identify_plainly(arrival, &params) {
                    self.relay.notify(&caller, &method, &params);
                }
                return Ok(None);
            }
        };
        let invalid = |reply| {
            Refusal::of(
                StatusCode::BAD_REQUEST,
                Rejection::Malformed,
                request.id.clone(),
                reply,
            )
        };
        if let Some(client) = arrival
            .client
            .as_ref()
            .filter(|_| mirror::is_greeting(&request))
        {
            client.greet(&request.params).map_err(invalid)?;
        }
        // A legacy client may ping before it has said `initialize`.
        let caller = if request.method == Method::Ping && !mirror::names_version(&request) {
            self.relay.identify_plainly(arrival, &request.params)
        } else {
            self.relay.identify(arrival, &request.params)
        };
        let caller = caller.map_err(invalid)?;
        let _place = self
            .budget
            .admit()
            .map_err(|limit| budget::overloaded(&request, caller.revision, limit))?;
        Ok(Some(Box::new(Serving {
            response: self.relay.serve(caller, request),
            _place,
        })))
    }

    /// Serves a batch, and gives the array of its replies, if it has any.
    fn accept_batch(
        &self,
        arrival: &Arrival,
        members: Vec<Result<Message, Malformed>>,
        framing: Framing,
    ) -> Result<impl Future<Output = Option<Bytes>> + use<>, Refusal> {
        if arrival
            .client
            .as_ref()
            .and_then(|client| client.revision())
            .is_none_or(|it| it > Revision::Mar2025)
        {
            let text =
                "Batches are allowed only in a session of protocol revision 2025-03-26 or earlier.";
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                Rejection::Malformed,
                text,
            ));
        }
        let accept = |member: Result<_, Malformed>| self.accept(arrival.clone(), member?);
        let accepted: Vec<_> = members
            .into_iter()
            .map(|member| accept(member).map_err(|it| self.refused(it)))
            .collect();
        let budget = self.budget.clone();
        Ok(async move {
            let replies = join_all(accepted.into_iter().map(async |member| match member {
                Ok(Some(mut it)) => {
                    Some(budget.encode(it.response.reply().await?, &it.response, Framing::Bare))
                }
                Ok(None) => None,
                Err(refusal) => Some(refusal.encode(Framing::Bare)),
            }));
            let batch = framing.batch(replies.await.into_iter().flatten().collect())?;
            // Its members have just been counted, and are gone now.
            Some(budget.0.catalog.room().hold(batch.clone()).unwrap_or(batch))
        })
    }

    /// Counts a refusal, and gives the message that tells the client.
    fn refused(&self, refusal: Refusal) -> Message {
        self.relay.metrics.rejected(refusal.reason);
        *refusal.message
    }

    fn refuse(&self, refusal: Refusal) -> Response {
        httpd::full(
            refusal.status,
            headers::JSON,
            self.refused(refusal).encode(Framing::Bare),
        )
    }

    async fn route(self: &Arc<Self>, request: http::Request<Body>) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().trim_end_matches('/');
        if let Some(resource) = path.strip_prefix(gate::METADATA_PATH) {
            return Ok(self.resource_metadata(&head.headers, resource));
        }
        let mut parts = path.trim_start_matches('/').splitn(2, '/');
        let (Some(endpoint @ ("mcp" | "sse" | "messages")), profile) = (parts.next(), parts.next())
        else {
            return Ok(httpd::text(
                StatusCode::NOT_FOUND,
                "MCP is served at /mcp.\n",
            ));
        };
        let arrival = match self.let_in(head.headers, path, profile).await {
            Ok(arrival) => arrival,
            Err(response) => return Ok(*response),
        };
        match (endpoint, head.method) {
            ("mcp", Verb::POST) => self.post(arrival, body).await,
            ("mcp", Verb::GET) if arrival.headers.contains_key(headers::SESSION_ID) => {
                self.open_standing_stream(arrival)
            }
            ("mcp", Verb::DELETE) if arrival.headers.contains_key(headers::SESSION_ID) => {
                self.delete(arrival)
            }
            ("sse", Verb::GET) => self.open_sse(arrival),
            ("messages", Verb::POST) => {
                Box::pin(self.post_sse(arrival, head.uri.query(), body)).await
            }
            _ => Ok(httpd::empty(StatusCode::METHOD_NOT_ALLOWED)
                .with(ALLOW, if endpoint == "sse" { "GET" } else { "POST" })),
        }
    }
}

impl Handler for Front {
    type Admission = Place;

    fn admit(&self) -> Option<Place> {
        self.budget.connect()
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let request = request.map(Body::from);
        let cors = match self.check_site(request.headers()) {
            Ok(cors) => cors,
            Err(refusal) => return self.refuse(refusal),
        };
        let mut response = if request.method() == Verb::OPTIONS {
            httpd::empty(StatusCode::NO_CONTENT)
        } else {
            self.route(request)
                .await
                .unwrap_or_else(|refusal| self.refuse(refusal))
        };
        response.headers_mut().extend(cors);
        response
    }
}
