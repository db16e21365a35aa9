//! The Streamable HTTP transport, which serves legacy and modern clients on the same path.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::ACCEPT;
use http::{HeaderValue, StatusCode};
use tokio::sync::mpsc;

use super::body::{self, Body};
use super::{AdmittedRequest, Frontend, Refusal, Router, mirrored_headers};
use crate::http::server::{self, KEEP_ALIVE, Response};
use crate::relay::{Client, TransportInfo};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Era, ErrorCode, Frame, Framing, Json, Message, Method, Object, Oversized, Reply, Revision,
    RpcError, headers,
};

/// How many messages may wait for a client to read its standing stream.
pub(super) const STREAM_QUEUE: usize = 256;
const REQUEST_CANCELLED: ErrorCode = ErrorCode(-32800);

/// The form of the HTTP response that carries a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplyFormat {
    Json,
    Stream,
    /// JSON, unless another message precedes the reply or the reply is slow.
    Either,
}

impl Frontend {
    /// Serves a POST, which holds one message or a batch.
    pub(super) async fn post(
        &self,
        mut transport: TransportInfo,
        body: Body,
        router: Option<&Router<'_>>,
    ) -> Result<Response, Refusal> {
        let bytes = match self.read_body(&transport, body).await? {
            Frame::Whole(bytes) => bytes,
            Frame::Oversized(oversized) => {
                return Err(self.refuse_oversized(&transport, oversized));
            }
        };
        if let Some(members) = Message::parse_batch(&bytes) {
            transport.client = self.session_client(&transport, &Json::NULL)?;
            if let Some(router) = router
                && let Some(response) =
                    Box::pin(router.route_batch(&transport, &members, &bytes)).await?
            {
                return Ok(response);
            }
            let batch = self.accept_batch(&transport, members, &bytes, Framing::Bare)?;
            drop(bytes);
            // The batch runs on its own task, because a legacy client's disconnect cancels nothing.
            let replies = tokio::spawn(batch).await.ok().flatten();
            return Ok(match replies {
                Some(replies) => server::with_body(StatusCode::OK, headers::JSON, replies),
                None => server::empty(StatusCode::ACCEPTED),
            });
        }
        let mut message = super::parse(&bytes).await?;
        let is_lasting =
            matches!(&message, Message::Request(request) if request.method == Method::Listen);
        if is_lasting && !bytes.is_counted() {
            // The request would keep its connection's whole read buffer in memory.
            message = Message::parse(Bytes::copy_from_slice(&bytes))?;
            transport.headers = server::detached_headers(&transport.headers);
        }
        let new_session = self
            .find_client(&mut transport, &message)?
            .map(|client| (client, transport.clone()));
        if let Some(router) = router
            && let Some(response) =
                Box::pin(router.route_message(&transport, &message, &bytes)).await?
        {
            return Ok(response);
        }
        let reply_format = negotiate_reply_format(&transport, &message);
        let Some(admitted) = self.accept(transport, message, &bytes)? else {
            return Ok(server::empty(StatusCode::ACCEPTED));
        };
        drop(bytes);
        let may_own_sessions = new_session.is_some() && {
            let snapshot = self
                .relay
                .catalog
                .snapshot_for(&admitted.response.caller().id);
            snapshot.gives_clients_own_sessions()
        };
        let pending = PendingHttpResponse {
            admitted: Some(admitted),
        };
        let mut response = pending.respond(reply_format).await;
        if is_lasting && response.status().is_success() {
            response = server::lasting(response);
        }
        if let Some((client, transport)) = new_session
            && let Some(session_id) =
                self.relay
                    .clients
                    .issue_session_id(&client, &transport, may_own_sessions)
            && let Ok(value) = HeaderValue::try_from(session_id)
        {
            response.headers_mut().insert(headers::SESSION_ID, value);
        }
        Ok(response)
    }

    /// Refuses a POST whose body exceeded a memory limit, in the revision that its headers name.
    fn refuse_oversized(&self, transport: &TransportInfo, oversized: Oversized) -> Refusal {
        let sender = self.session_client(transport, &Json::NULL).ok().flatten();
        let revision = transport
            .headers
            .get(headers::PROTOCOL_VERSION)
            .and_then(|version| version.to_str().ok()?.parse().ok());
        body::oversized(
            oversized,
            sender.as_deref(),
            revision.unwrap_or(Revision::LAST_LEGACY),
        )
    }

    /// Sets `transport.client` for a legacy message. Returns the client only if it is new.
    fn find_client(
        &self,
        transport: &mut TransportInfo,
        message: &Message,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Message::Request(request) = message else {
            transport.client = self.session_client(transport, &Json::NULL)?;
            return Ok(None);
        };
        let bad_request = |reply: RpcError| {
            Refusal::with_reply(
                StatusCode::BAD_REQUEST,
                Rejection::Headers,
                request.id.clone(),
                reply,
            )
        };
        match mirrored_headers::check(&transport.headers, request).map_err(bad_request)? {
            Era::Modern => Ok(None),
            Era::Legacy if request.method == Method::Initialize => {
                let client = self.relay.clients.create();
                transport.client = Some(client.clone());
                Ok(Some(client))
            }
            Era::Legacy => {
                let text = "Mcp-Session-Id is missing: send initialize first, or make a request of revision 2026-07-28.";
                let missing = || bad_request(RpcError::new(ErrorCode::INVALID_REQUEST, text));
                let client = self
                    .session_client(transport, &request.id)?
                    .ok_or_else(missing)?;
                transport.client = Some(client);
                Ok(None)
            }
        }
    }

    /// Returns the client that the session id names, or `None` if the request has no session id.
    fn session_client(
        &self,
        transport: &TransportInfo,
        request_id: &Json,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Some(id) = transport.headers.get(headers::SESSION_ID) else {
            return Ok(None);
        };
        let id = str::from_utf8(id.as_bytes()).ok();
        let client = id.and_then(|id| self.relay.clients.resume(id, transport));
        match client {
            Some(client) => Ok(Some(client)),
            None => Err(Refusal::unknown_session(request_id)),
        }
    }

    /// Ends a legacy client's session.
    pub(super) async fn delete(
        &self,
        transport: TransportInfo,
        router: Option<&Router<'_>>,
    ) -> Result<Response, Refusal> {
        if let Some(client) = self.session_client(&transport, &Json::NULL)? {
            self.relay.disconnect_client(&client);
        }
        if let Some(router) = router {
            router.tell_all(&transport, None).await;
        }
        Ok(server::empty(StatusCode::OK))
    }

    /// Serves a legacy client's GET, whose stream carries messages that no POST's response does.
    pub(super) async fn open_standing_stream(
        &self,
        mut transport: TransportInfo,
        router: Option<&Router<'_>>,
    ) -> Result<Response, Refusal> {
        let client = self
            .session_client(&transport, &Json::NULL)?
            .ok_or_else(|| Refusal::unknown_session(&Json::NULL))?;
        transport.client = Some(client.clone());
        transport.headers = server::detached_headers(&transport.headers);
        if let Some(router) = router
            && let Some(response) = router.route_stream(&transport).await?
        {
            return Ok(response);
        }
        let invalid = |reply: RpcError| {
            Refusal::with_reply(
                StatusCode::BAD_REQUEST,
                Rejection::Headers,
                Json::NULL,
                reply,
            )
        };
        let caller = self
            .relay
            .identifier
            .identify_without_terms(transport, &Object::default())
            .map_err(invalid)?;
        let permit = self.admission.admit_stream(caller.id.owner())?;
        let (sender, mut messages) = mpsc::channel(STREAM_QUEUE);
        client.attach(sender);
        // This future holds the permit, and ends the stream when the proxy drains.
        let list_changes = self
            .relay
            .clone()
            .send_list_changes(caller)
            .map(move |()| drop(permit));
        let messages = stream::poll_fn(move |context| messages.poll_recv(context))
            .map(|message| message.encode(Framing::Event));
        // Some intermediaries hold back the headers until the body starts, so a comment goes first.
        let comment = stream::iter([Bytes::from_static(b":\n\n")]);
        let events = comment.chain(messages.take_until(list_changes));
        Ok(server::lasting(server::event_stream(events)))
    }
}

/// Chooses the format from `Accept`. A client that accepts `*/*` may not understand event streams,
/// so it gets one only if it names that media type or its request is a `Method::Listen`.
fn negotiate_reply_format(transport: &TransportInfo, message: &Message) -> ReplyFormat {
    let values = transport.headers.get_all(ACCEPT);
    // Nearly every client sends just this, and a search takes ten times as long as a comparison.
    if values.iter().any(|value| value == headers::ACCEPT_BOTH) {
        return ReplyFormat::Either;
    }
    let accepts = |media_type| {
        let mut texts = values.iter().flat_map(HeaderValue::to_str);
        texts.any(|types| types.contains(media_type))
    };
    if accepts(headers::EVENT_STREAM) {
        if accepts(headers::JSON) || accepts("*/*") {
            return ReplyFormat::Either;
        }
        return ReplyFormat::Stream;
    }
    match message {
        Message::Request(request) if request.method == Method::Listen => ReplyFormat::Either,
        _ => ReplyFormat::Json,
    }
}

/// One request's HTTP response, from admission until the reply is sent or the client disconnects.
struct PendingHttpResponse {
    /// This is `None` only during `drop`.
    admitted: Option<Box<AdmittedRequest>>,
}

impl PendingHttpResponse {
    /// Responds with plain JSON if the reply is the first message, and otherwise with a stream.
    async fn respond(mut self, reply_format: ReplyFormat) -> Response {
        let first = match reply_format {
            ReplyFormat::Json => self.next(true).await,
            ReplyFormat::Either => tokio::time::timeout(KEEP_ALIVE, self.next(false))
                .await
                .ok()
                .flatten(),
            ReplyFormat::Stream => None,
        };
        let first = match first {
            Some(reply @ Message::Response { .. }) => return self.respond_with_json(reply),
            first => first.map(|message| self.encode(message, Framing::Event)),
        };
        if let Some(admitted) = &mut self.admitted {
            admitted.response.detach();
        }
        let rest = stream::unfold(self, async |mut pending| {
            let message = pending.next(false).await?;
            Some((pending.encode(message, Framing::Event), pending))
        });
        server::event_stream(stream::iter(first).chain(rest))
    }

    fn respond_with_json(&self, message: Message) -> Response {
        let status = self.status(&message);
        match (&message, &self.admitted) {
            (Message::Response { reply, .. }, Some(admitted))
                if reply.payload().has_parts_to_share() =>
            {
                server::with_parts(
                    status,
                    headers::JSON,
                    admitted.response.encode_in_parts(message),
                )
            }
            _ => server::with_body(status, headers::JSON, self.encode(message, Framing::Bare)),
        }
    }

    /// Returns the next message, or `None` after the reply. A cancelled request gets a reply too,
    /// because a response that ends without one hangs some clients.
    async fn next(&mut self, only_the_reply: bool) -> Option<Message> {
        let admitted = self.admitted.as_mut()?;
        let response = &mut admitted.response;
        if response.is_over() {
            return None;
        }
        let message = if only_the_reply {
            response.reply().await
        } else {
            response.next().await
        };
        let reply = || Reply::error(REQUEST_CANCELLED, "The request was cancelled.");
        Some(message.unwrap_or_else(|| Message::Response {
            id: response.id().clone(),
            reply: reply(),
        }))
    }

    fn encode(&self, message: Message, framing: Framing) -> Bytes {
        self.admitted
            .as_ref()
            .map(|admitted| admitted.response.encode(message, framing))
            .unwrap_or_default()
    }

    fn is_modern(&self) -> bool {
        self.admitted
            .as_ref()
            .is_some_and(|admitted| admitted.response.caller().era() == Era::Modern)
    }

    /// Returns the HTTP status for a reply. Only modern clients get anything other than 200.
    fn status(&self, message: &Message) -> StatusCode {
        let Message::Response { reply, .. } = message else {
            return StatusCode::OK;
        };
        if !self.is_modern() {
            return StatusCode::OK;
        }
        match reply.error_code() {
            Some(ErrorCode::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
            Some(
                ErrorCode::HEADER_MISMATCH
                | ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY
                | ErrorCode::UNSUPPORTED_PROTOCOL_VERSION,
            ) => StatusCode::BAD_REQUEST,
            _ => StatusCode::OK,
        }
    }
}

/// A modern client cancels a request by disconnecting. The legacy revisions forbid treating a
/// disconnect as a cancellation, so a legacy client's request runs on to its reply.
impl Drop for PendingHttpResponse {
    fn drop(&mut self) {
        let is_legacy = !self.is_modern();
        if let Some(mut admitted) = self.admitted.take()
            && is_legacy
            && !admitted.response.is_over()
        {
            tokio::spawn(async move {
                admitted.response.outlive_client().await;
            });
        }
    }
}
