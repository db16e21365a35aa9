//! Streamable HTTP, in both eras on one path.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::ACCEPT;
use http::{HeaderValue, StatusCode};
use tokio::sync::mpsc;

use super::admission::Admission;
use super::body::{self, Body};
use super::{AdmittedRequest, Frontend, Refusal, mirrored_headers};
use crate::http::server::{self, KEEP_ALIVE, Response};
use crate::relay::{Client, TransportInfo};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Era, ErrorCode, Frame, Framing, Json, Message, Method, Object, Reply, Revision, headers,
};

/// Messages that may wait for a client to read its standing stream.
pub(super) const STREAM_QUEUE: usize = 256;
const REQUEST_CANCELLED: ErrorCode = ErrorCode(-32800);

/// How a client wants a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplyFormat {
    Json,
    Stream,
    /// JSON, unless there is more to say or the reply takes long.
    Either,
}

impl Frontend {
    pub(super) async fn post(
        &self,
        mut transport: TransportInfo,
        body: Body,
    ) -> Result<Response, Refusal> {
        let bytes = match self.read_body(&transport.headers, body).await? {
            Frame::Whole(bytes) => bytes,
            Frame::Oversized(outline, excess) => {
                let sender = self.session(&transport, &Json::NULL).ok().flatten();
                let revision = transport
                    .headers
                    .get(headers::PROTOCOL_VERSION)
                    .and_then(|it| it.to_str().ok()?.parse().ok());
                return Err(body::oversized(
                    outline,
                    excess,
                    sender.as_deref(),
                    revision.unwrap_or(Revision::LAST_LEGACY),
                ));
            }
        };
        if let Some(members) = Message::parse_batch(&bytes) {
            transport.client = self.session(&transport, &Json::NULL)?;
            // Spawned, because a legacy client's hanging up cancels nothing.
            return Ok(
                match tokio::spawn(self.accept_batch(&transport, members, Framing::Bare)?)
                    .await
                    .ok()
                    .flatten()
                {
                    Some(replies) => server::full(StatusCode::OK, headers::JSON, replies),
                    None => server::empty(StatusCode::ACCEPTED),
                },
            );
        }
        let message = super::parse(bytes).await?;
        let greeter = self
            .find_client(&mut transport, &message)?
            .map(|client| (client, transport.clone()));
        let wants = wants(&transport, &message);
        let Some(admitted) = self.accept(transport, message)? else {
            return Ok(server::empty(StatusCode::ACCEPTED));
        };
        let mut response = Call {
            admitted: Some(admitted),
            admission: self.admission.clone(),
        }
        .respond(wants)
        .await;
        let session_id = greeter
            .and_then(|(client, transport)| self.relay.clients.session_id(&client, &transport));
        response.headers_mut().extend(
            session_id
                .and_then(|id| HeaderValue::try_from(id).ok())
                .map(|id| (headers::SESSION_ID, id)),
        );
        Ok(response)
    }

    /// Ties a legacy message to its client. Returns the client if it is new.
    fn find_client(
        &self,
        transport: &mut TransportInfo,
        message: &Message,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Message::Request(request) = message else {
            transport.client = self.session(transport, &Json::NULL)?;
            return Ok(None);
        };
        let bad = |reply| {
            Refusal::of(
                StatusCode::BAD_REQUEST,
                Rejection::Headers,
                request.id.clone(),
                reply,
            )
        };
        match mirrored_headers::check(&transport.headers, request).map_err(bad)? {
            Era::Modern => Ok(None),
            Era::Legacy if request.method == Method::Initialize => Ok(Some(
                transport.client.insert(self.relay.clients.create()).clone(),
            )),
            Era::Legacy => {
                let text = "Mcp-Session-Id is missing: send initialize first, or make a request of revision 2026-07-28.";
                let missing = || bad(Reply::error(ErrorCode::INVALID_REQUEST, text));
                transport.client = Some(self.session(transport, &request.id)?.ok_or_else(missing)?);
                Ok(None)
            }
        }
    }

    /// The client that the session id names, if there is an id.
    fn session(
        &self,
        transport: &TransportInfo,
        request_id: &Json,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Some(id) = transport.headers.get(headers::SESSION_ID) else {
            return Ok(None);
        };
        id.to_str()
            .ok()
            .and_then(|id| self.relay.clients.resume(id, transport))
            .map(Some)
            .ok_or_else(|| unknown_session(request_id))
    }

    pub(super) fn delete(&self, transport: TransportInfo) -> Result<Response, Refusal> {
        if let Some(client) = self.session(&transport, &Json::NULL)? {
            self.relay.disconnect_client(&client);
        }
        Ok(server::empty(StatusCode::OK))
    }

    pub(super) fn open_standing_stream(
        &self,
        mut transport: TransportInfo,
    ) -> Result<Response, Refusal> {
        let client = self
            .session(&transport, &Json::NULL)?
            .ok_or_else(|| unknown_session(&Json::NULL))?;
        transport.client = Some(client.clone());
        let invalid = |reply| {
            Refusal::of(
                StatusCode::BAD_REQUEST,
                Rejection::Headers,
                Json::NULL,
                reply,
            )
        };
        let caller = self
            .relay
            .identify_without_terms(transport, &Object::default())
            .map_err(invalid)?;
        let permit = self.admission.admit_stream()?;
        let (sender, mut messages) = mpsc::channel(STREAM_QUEUE);
        client.attach(sender);
        let announce = self
            .relay
            .clone()
            .send_list_changes(caller)
            .map(move |()| drop(permit));
        let messages = stream::poll_fn(move |context| messages.poll_recv(context))
            .map(|message| message.encode(Framing::Event));
        // Some intermediaries pass a response's headers on only with its first bytes.
        Ok(server::events(
            stream::iter([Bytes::from_static(b":\n\n")]).chain(messages.take_until(announce)),
        ))
    }
}

pub(super) fn unknown_session(request_id: &Json) -> Refusal {
    let reply = Reply::error(
        ErrorCode::INVALID_REQUEST,
        "Session not found: send initialize again.",
    );
    Refusal::of(
        StatusCode::NOT_FOUND,
        Rejection::UnknownSession,
        request_id.clone(),
        reply,
    )
}

/// A client that accepts anything may not know what a stream is, so it gets one only by name.
fn wants(transport: &TransportInfo, message: &Message) -> ReplyFormat {
    let accepts = |kind| {
        transport
            .headers
            .get_all(ACCEPT)
            .iter()
            .any(|value| value.to_str().is_ok_and(|it| it.contains(kind)))
    };
    match (accepts(headers::EVENT_STREAM), message) {
        (true, _) if accepts(headers::JSON) || accepts("*/*") => ReplyFormat::Either,
        (true, _) => ReplyFormat::Stream,
        (false, Message::Request(request)) if request.method == Method::Listen => {
            ReplyFormat::Either
        }
        (false, _) => ReplyFormat::Json,
    }
}

/// A request being answered on its own HTTP response.
struct Call {
    /// `None` only while it is dropped.
    admitted: Option<Box<AdmittedRequest>>,
    admission: Admission,
}

impl Call {
    async fn respond(mut self, wants: ReplyFormat) -> Response {
        let first = match wants {
            ReplyFormat::Json => self.next(true).await,
            ReplyFormat::Either => tokio::time::timeout(KEEP_ALIVE, self.next(false))
                .await
                .ok()
                .flatten(),
            ReplyFormat::Stream => None,
        };
        let first = match first {
            Some(reply @ Message::Response { .. }) => {
                return server::full(
                    self.status(&reply),
                    headers::JSON,
                    self.encode(reply, Framing::Bare),
                );
            }
            first => first.map(|first| self.encode(first, Framing::Event)),
        };
        if let Some(admitted) = &mut self.admitted {
            admitted.response.detach();
        }
        let rest = stream::unfold(self, async |mut call| {
            let message = call.next(false).await?;
            Some((call.encode(message, Framing::Event), call))
        });
        server::events(stream::iter(first).chain(rest))
    }

    /// A cancelled request gets a reply too: a response that ends without one hangs some clients.
    async fn next(&mut self, only_the_reply: bool) -> Option<Message> {
        let response = &mut self
            .admitted
            .as_mut()
            .filter(|admitted| !admitted.response.is_over())?
            .response;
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
            .map(|admitted| self.admission.encode(message, &admitted.response, framing))
            .unwrap_or_default()
    }

    fn is_modern(&self) -> bool {
        self.admitted
            .as_ref()
            .is_some_and(|admitted| admitted.response.caller().era() == Era::Modern)
    }

    fn status(&self, message: &Message) -> StatusCode {
        let (Message::Response { reply, .. }, true) = (message, self.is_modern()) else {
            return StatusCode::OK;
        };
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

/// Hanging up is how a modern client cancels. The legacy revisions say that it must not be taken so.
impl Drop for Call {
    fn drop(&mut self) {
        let goes_on = !self.is_modern();
        if let Some(mut admitted) = self
            .admitted
            .take()
            .filter(|admitted| goes_on && !admitted.response.is_over())
        {
            tokio::spawn(async move { admitted.response.reply().await.is_some() });
        }
    }
}
