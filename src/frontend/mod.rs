//! Clients in: Streamable HTTP, HTTP+SSE and stdio.

mod access;
mod admission;
mod body;
mod duplex;
mod mirrored_headers;
mod sse;
pub mod stdio;
mod streamable;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::ALLOW;
use http::{Method as Verb, StatusCode};

use self::admission::{Admission, Permit};
use self::body::Body;
use crate::auth::Authenticator;
use crate::http::server::{self, Handler, Request, Response, ResponseExt, Site};
use crate::relay::{self, Relay, TransportInfo};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    ErrorCode, Frame, Framing, Json, Malformed, Message, Method, Reply, Revision, headers,
};

pub struct Frontend {
    relay: Arc<Relay>,
    admission: Admission,
    authenticator: Authenticator,
    site: Site,
    sse_clients: sse::SseConnections,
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
struct AdmittedRequest {
    response: relay::Response,
    _permit: Permit,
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

impl Frontend {
    pub fn new(relay: Arc<Relay>, authenticator: Authenticator, is_on_loopback: bool) -> Arc<Self> {
        let (admission, site) = (
            Admission(relay.clone()),
            Site {
                is_on_loopback,
                has_page: false,
            },
        );
        Arc::new(Self {
            relay,
            admission,
            authenticator,
            site,
            sse_clients: Default::default(),
        })
    }

    /// Takes in one message, from any transport. Only a request has anything to serve.
    fn accept(
        &self,
        transport: TransportInfo,
        message: Message,
    ) -> Result<Option<Box<AdmittedRequest>>, Refusal> {
        let request = match message {
            Message::Request(request) => request,
            Message::Response { id, reply } => {
                if let Some(client) = transport.client {
                    client.answer(&id, reply);
                }
                return Ok(None);
            }
            Message::Notification { method, params } => {
                if let Ok(caller) = self.relay.identify_without_terms(transport, &params) {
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
        if let Some(client) = transport
            .client
            .as_ref()
            .filter(|_| mirrored_headers::is_initialize(&request))
        {
            client.initialize(&request.params).map_err(invalid)?;
        }
        // A legacy client may ping before it has said `initialize`.
        let caller = if request.method == Method::Ping && !mirrored_headers::names_version(&request)
        {
            self.relay
                .identify_without_terms(transport, &request.params)
        } else {
            self.relay.identify(transport, &request.params)
        };
        let caller = caller.map_err(invalid)?;
        let _permit = self
            .admission
            .admit()
            .map_err(|limit| admission::overloaded(&request, caller.revision, limit))?;
        Ok(Some(Box::new(AdmittedRequest {
            response: self.relay.serve(caller, request),
            _permit,
        })))
    }

    /// Serves a batch, and gives the array of its replies, if it has any.
    fn accept_batch(
        &self,
        transport: &TransportInfo,
        members: Vec<Result<Message, Malformed>>,
        framing: Framing,
    ) -> Result<impl Future<Output = Option<Bytes>> + use<>, Refusal> {
        if transport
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
        let accept = |member: Result<_, Malformed>| self.accept(transport.clone(), member?);
        let accepted: Vec<_> = members
            .into_iter()
            .map(|member| accept(member).map_err(|it| self.refused(it)))
            .collect();
        let admission = self.admission.clone();
        Ok(async move {
            let replies = join_all(accepted.into_iter().map(async |member| match member {
                Ok(Some(mut it)) => {
                    Some(admission.encode(it.response.reply().await?, &it.response, Framing::Bare))
                }
                Ok(None) => None,
                Err(refusal) => Some(refusal.encode(Framing::Bare)),
            }));
            let batch = framing.batch(replies.await.into_iter().flatten().collect())?;
            // Its members have just been counted, and are gone now.
            Some(
                admission
                    .0
                    .catalog
                    .memory()
                    .hold(batch.clone())
                    .unwrap_or(batch),
            )
        })
    }

    /// Counts a refusal, and gives the message that tells the client.
    fn refused(&self, refusal: Refusal) -> Message {
        self.relay.metrics.rejected(refusal.reason);
        *refusal.message
    }

    fn refuse(&self, refusal: Refusal) -> Response {
        server::full(
            refusal.status,
            headers::JSON,
            self.refused(refusal).encode(Framing::Bare),
        )
    }

    async fn route(self: &Arc<Self>, request: http::Request<Body>) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().trim_end_matches('/');
        if let Some(resource) = path.strip_prefix(access::METADATA_PATH) {
            return Ok(self.resource_metadata(&head.headers, resource));
        }
        let mut parts = path.trim_start_matches('/').splitn(2, '/');
        let (Some(endpoint @ ("mcp" | "sse" | "messages")), profile) = (parts.next(), parts.next())
        else {
            return Ok(server::text(
                StatusCode::NOT_FOUND,
                "MCP is served at /mcp.\n",
            ));
        };
        let transport = match self.authenticate(head.headers, path, profile).await {
            Ok(transport) => transport,
            Err(response) => return Ok(*response),
        };
        match (endpoint, head.method) {
            ("mcp", Verb::POST) => self.post(transport, body).await,
            ("mcp", Verb::GET) if transport.headers.contains_key(headers::SESSION_ID) => {
                self.open_standing_stream(transport)
            }
            ("mcp", Verb::DELETE) if transport.headers.contains_key(headers::SESSION_ID) => {
                self.delete(transport)
            }
            ("sse", Verb::GET) => self.open_sse(transport),
            ("messages", Verb::POST) => {
                Box::pin(self.post_sse(transport, head.uri.query(), body)).await
            }
            _ => Ok(server::empty(StatusCode::METHOD_NOT_ALLOWED)
                .with(ALLOW, if endpoint == "sse" { "GET" } else { "POST" })),
        }
    }
}

impl Handler for Frontend {
    type Permit = Permit;

    fn admit(&self) -> Option<Permit> {
        self.admission.connect()
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let request = request.map(Body::from);
        let cors = match self.check_site(request.headers()) {
            Ok(cors) => cors,
            Err(refusal) => return self.refuse(refusal),
        };
        let mut response = if request.method() == Verb::OPTIONS {
            server::empty(StatusCode::NO_CONTENT)
        } else {
            self.route(request)
                .await
                .unwrap_or_else(|refusal| self.refuse(refusal))
        };
        response.headers_mut().extend(cors);
        response
    }
}
