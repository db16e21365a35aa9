//! The transports that clients connect over: Streamable HTTP, HTTP+SSE and stdio.

mod access;
mod admission;
mod body;
mod duplex;
mod hop;
mod mirrored_headers;
mod refusal;
mod routing;
mod sign_in;
mod sse;
pub mod stdio;
mod streamable;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::ALLOW;
use http::{Method as Verb, StatusCode};
use tokio_rustls::rustls::ServerConfig;

use self::admission::{Admission, ConnectionPermit, RequestPermit};
use self::body::Body;
use self::refusal::Refusal;
pub use self::routing::Passed;
use self::routing::Router;
use crate::auth::Authenticator;
use crate::http::server::{self, Handler, Request, Response, ResponseExt, Site};
use crate::relay::{Relay, ResponseStream, TransportInfo};
use crate::replicas::Replicas;
use crate::services::Services;
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    CountedBytes, ErrorCode, Frame, Framing, Malformed, Message, Method, Reply, Revision, RpcError,
    headers,
};

/// Authenticates and admits clients' messages, and passes them to the relay.
pub struct Frontend {
    relay: Arc<Relay>,
    services: Arc<Services>,
    replicas: Option<Arc<Replicas>>,
    admission: Admission,
    authenticator: Authenticator,
    site: Site,
    sse_connections: sse::SseConnections,
}

/// Parses a client's message. A malformed response becomes an error response, so that the server
/// request that it answers still ends.
async fn parse(bytes: &CountedBytes) -> Result<Message, Refusal> {
    match Frame::Whole(bytes.clone()).parse_offloaded().await {
        Err(Malformed::Response { id, reason }) => Ok(Message::Response {
            id,
            reply: Reply::error(ErrorCode::INVALID_REQUEST, reason),
        }),
        parsed => Ok(parsed?),
    }
}

/// Splits `/servers/NAME/mcp` into the name and `mcp`. Any other path names no server.
fn split_off_server(path: &str) -> (Option<&str>, &str) {
    match path
        .strip_prefix("/servers/")
        .and_then(|rest| rest.split_once('/'))
    {
        Some((server, endpoint)) if endpoint.starts_with("mcp") => (Some(server), endpoint),
        _ => (None, path),
    }
}

/// A request that is being served. It counts towards `maxRequests` until it is dropped.
struct AdmittedRequest {
    response: ResponseStream,
    _permit: Option<RequestPermit>,
}

/// The encoded reply to one member of a batch, if it gets one.
async fn reply_in_batch(
    member: Result<Option<Box<AdmittedRequest>>, Box<Message>>,
) -> Option<Bytes> {
    match member {
        Ok(Some(mut admitted)) => {
            let reply = admitted.response.reply().await?;
            Some(admitted.response.encode(reply, Framing::Bare))
        }
        Ok(None) => None,
        Err(refusal) => Some(refusal.encode(Framing::Bare)),
    }
}

impl Frontend {
    pub fn new(
        relay: Arc<Relay>,
        replicas: Option<Arc<Replicas>>,
        is_on_loopback: bool,
    ) -> Arc<Self> {
        let services = relay.services.clone();
        let site = Site {
            is_on_loopback,
            has_page: false,
        };
        Arc::new(Self {
            admission: Admission::new(relay.clone(), services.clone()),
            authenticator: Authenticator::new(services.http_client.clone()),
            relay,
            services,
            replicas,
            site,
            sse_connections: Default::default(),
        })
    }

    /// Handles one message from any transport. Returns `None` for a response or a notification,
    /// which get no reply.
    fn accept(
        &self,
        transport: TransportInfo,
        message: Message,
        body: &CountedBytes,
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
                if let Ok(caller) = self
                    .relay
                    .identifier
                    .identify_without_terms(transport, &params)
                {
                    self.relay.notify(caller, method, params);
                }
                return Ok(None);
            }
        };
        let invalid = |reply: RpcError| {
            Refusal::with_reply(
                StatusCode::BAD_REQUEST,
                Rejection::Malformed,
                request.id.clone(),
                reply,
            )
        };
        if let Some(client) = &transport.client
            && mirrored_headers::is_initialize(&request)
        {
            let is_direct = transport.only_server.is_some();
            client
                .initialize(&request.params, is_direct)
                .map_err(invalid)?;
        }
        // A legacy client may ping before it has sent `initialize`.
        let is_legacy_ping =
            request.method == Method::Ping && !mirrored_headers::names_version(&request);
        let caller = if is_legacy_ping {
            self.relay
                .identifier
                .identify_without_terms(transport, &request.params)
        } else {
            self.relay.identifier.identify(transport, &request.params)
        };
        let caller = caller.map_err(invalid)?;
        let permit = match self.admission.admit_request(caller.id.account(), body) {
            Ok(permit) => Some(permit),
            // The held call is already under way, and its answer can only help it to end.
            Err(_) if self.relay.continues_held_call(&caller, &request) => None,
            Err(limit) => {
                let may_follow_a_call = admission::may_follow_a_call(&request, &caller.headers);
                return Err(admission::overloaded(
                    &request,
                    caller.revision,
                    limit,
                    may_follow_a_call,
                ));
            }
        };
        Ok(Some(Box::new(AdmittedRequest {
            response: self.relay.serve(caller, request),
            _permit: permit,
        })))
    }

    /// Starts serving a batch. The future yields the encoded array of replies, if there are any.
    fn accept_batch(
        &self,
        transport: &TransportInfo,
        members: Vec<Result<Message, Malformed>>,
        body: &CountedBytes,
        framing: Framing,
    ) -> Result<impl Future<Output = Option<Bytes>> + use<>, Refusal> {
        let revision = transport
            .client
            .as_ref()
            .and_then(|client| client.revision());
        if revision.is_none_or(|revision| revision > Revision::Mar2025) {
            let text =
                "Batches are allowed only in a session of protocol revision 2025-03-26 or earlier.";
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                Rejection::Malformed,
                text,
            ));
        }
        let accept = |member: Result<_, Malformed>| self.accept(transport.clone(), member?, body);
        let accepted: Vec<_> = members
            .into_iter()
            .map(|member| accept(member).map_err(|refusal| self.record_refusal(refusal)))
            .collect();
        let services = self.services.clone();
        let sender = transport.sender();
        Ok(async move {
            let replies = join_all(accepted.into_iter().map(reply_in_batch));
            let batch = framing.batch(replies.await.into_iter().flatten().collect())?;
            Some(services.memory.hold_encoded(batch, &sender))
        })
    }

    /// Counts a refusal in the metrics, and returns the message to send to the client.
    fn record_refusal(&self, refusal: Refusal) -> Box<Message> {
        self.services.metrics.rejected(refusal.reason);
        refusal.message
    }

    /// Counts a refusal in the metrics, and returns it as an HTTP response.
    fn refuse(&self, mut refusal: Refusal) -> Response {
        // The session or the profile may well exist, and a 404 would have the client give it up.
        if refusal.status == StatusCode::NOT_FOUND && self.awaits_shared_state() {
            let text = "The proxy has not reached its state store yet; try again.";
            refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, refusal.reason, text);
        }
        server::with_body(
            refusal.status,
            headers::JSON,
            self.record_refusal(refusal).encode(Framing::Bare),
        )
    }

    /// Whether this replica has yet to read the session key and the profiles that the others have.
    fn awaits_shared_state(&self) -> bool {
        let store = &self.services.store;
        store.is_shared() && (store.error().is_some() || self.relay.sealer.is_provisional())
    }

    /// Serves what needs no credential, or authenticates the request and passes it to its endpoint.
    async fn route(self: &Arc<Self>, request: http::Request<Body>) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let router = self.router(&head.method, &head.uri, &head.extensions);
        let router = router.as_ref();
        let path = head.uri.path().trim_end_matches('/');
        if let Some(resource) = path.strip_prefix(access::METADATA_PATH) {
            return Ok(self.resource_metadata(&head.headers, resource));
        }
        if path.contains("/oauth/")
            && let Some(page) = Box::pin(self.sign_in_page(&head, router)).await
        {
            return Ok(page);
        }
        let (only_server, endpoint_path) = split_off_server(path);
        let mut parts = endpoint_path.trim_start_matches('/').splitn(2, '/');
        let Some(endpoint @ ("mcp" | "sse" | "messages")) = parts.next() else {
            return Ok(server::text(
                StatusCode::NOT_FOUND,
                "MCP is served at /mcp.\n",
            ));
        };
        let profile = parts.next();
        let mut transport = match self.authenticate(head.headers, path, profile).await {
            Ok(transport) => transport,
            Err(response) => return Ok(*response),
        };
        if let Some(server) = only_server {
            self.restrict_to(server, &mut transport)?;
        }
        let has_session = || transport.headers.contains_key(headers::SESSION_ID);
        match (endpoint, &head.method) {
            ("mcp", &Verb::POST) => self.post(transport, body, router).await,
            ("mcp", &Verb::GET) if has_session() => {
                Box::pin(self.open_standing_stream(transport, router)).await
            }
            ("mcp", &Verb::DELETE) if has_session() => {
                Box::pin(self.delete(transport, router)).await
            }
            ("sse", &Verb::GET) => Box::pin(self.open_sse(transport, router)).await,
            ("messages", &Verb::POST) => {
                Box::pin(self.post_sse(transport, head.uri.query(), body, router)).await
            }
            _ => {
                let allowed = if endpoint == "sse" { "GET" } else { "POST" };
                Ok(server::empty(StatusCode::METHOD_NOT_ALLOWED).with(ALLOW, allowed))
            }
        }
    }
}

impl Handler for Frontend {
    type Permit = ConnectionPermit;

    fn admit(&self) -> Option<ConnectionPermit> {
        self.admission.admit_connection()
    }

    fn tls(&self) -> Option<Arc<ServerConfig>> {
        Some(self.relay.settings().tls.as_ref()?.config.clone())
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
