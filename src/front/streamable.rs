//! Streamable HTTP, in both eras on one path.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::ACCEPT;
use http::{HeaderValue, StatusCode};
use tokio::sync::mpsc;

use super::body::{self, Body};
use super::budget::Budget;
use super::{Front, Refusal, Serving, mirror};
use crate::httpd::{self, KEEP_ALIVE, Response};
use crate::relay::{Arrival, Client};
use crate::telemetry::metrics::Rejection;
use crate::wire::{
    Era, ErrorCode, Frame, Framing, Json, Message, Method, Object, Reply, Revision, headers,
};

/// Messages that may wait for a client to read its standing stream.
pub(super) const STREAM_QUEUE: usize = 256;
const REQUEST_CANCELLED: ErrorCode = ErrorCode(-32800);

/// How a client wants a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wants {
    Json,
    Stream,
    /// JSON, unless there is more to say or the reply takes long.
    Either,
}

impl Front {
    pub(super) async fn post(&self, mut arrival: Arrival, body: Body) -> Result<Response, Refusal> {
        let bytes = match self.read_body(&arrival.headers, body).await? {
            Frame::Whole(bytes) => bytes,
            Frame::Oversized(outline, excess) => {
                let sender = self.session(&arrival, &Json::NULL).ok().flatten();
                let revision = arrival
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
            arrival.client = self.session(&arrival, &Json::NULL)?;
            // Spawned, because a legacy client's hanging up cancels nothing.
            return Ok(
                match tokio::spawn(self.accept_batch(&arrival, members, Framing::Bare)?)
                    .await
                    .ok()
                    .flatten()
                {
                    Some(replies) => httpd::full(StatusCode::OK, headers::JSON, replies),
                    None => httpd::empty(StatusCode::ACCEPTED),
                },
            );
        }
        let message = super::parse(bytes).await?;
        let greeter = self
            .find_client(&mut arrival, &message)?
            .map(|client| (client, arrival.clone()));
        let wants = wants(&arrival, &message);
        let Some(serving) = self.accept(arrival, message)? else {
            return Ok(httpd::empty(StatusCode::ACCEPTED));
        };
        let mut response = Call {
            serving: Some(serving),
            budget: self.budget.clone(),
        }
        .respond(wants)
        .await;
        let session_id =
            greeter.and_then(|(client, arrival)| self.relay.clients.session_id(&client, &arrival));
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
        arrival: &mut Arrival,
        message: &Message,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Message::Request(request) = message else {
            arrival.client = self.session(arrival, &Json::NULL)?;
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
        match mirror::check(&arrival.headers, request).map_err(bad)? {
            Era::Modern => Ok(None),
            Era::Legacy if request.method == Method::Initialize => Ok(Some(
                arrival.client.insert(self.relay.clients.create()).clone(),
            )),
            Era::Legacy => {
                let text = "Mcp-Session-Id is missing: send initialize first, or make a request of revision 2026-07-28.";
                let missing = || bad(Reply::error(ErrorCode::INVALID_REQUEST, text));
                arrival.client = Some(self.session(arrival, &request.id)?.ok_or_else(missing)?);
                Ok(None)
            }
        }
    }

    /// The client that the session id names, if there is an id.
    fn session(
        &self,
        arrival: &Arrival,
        request_id: &Json,
    ) -> Result<Option<Arc<Client>>, Refusal> {
        let Some(id) = arrival.headers.get(headers::SESSION_ID) else {
            return Ok(None);
        };
        id.to_str()
            .ok()
            .and_then(|id| self.relay.clients.resume(id, arrival))
            .map(Some)
            .ok_or_else(|| unknown_session(request_id))
    }

    pub(super) fn delete(&self, arrival: Arrival) -> Result<Response, Refusal> {
        if let Some(client) = self.session(&arrival, &Json::NULL)? {
            self.relay.dismiss(&client);
        }
        Ok(httpd::empty(StatusCode::OK))
    }

    pub(super) fn open_standing_stream(&self, mut arrival: Arrival) -> Result<Response, Refusal> {
        let client = self
            .session(&arrival, &Json::NULL)?
            .ok_or_else(|| unknown_session(&Json::NULL))?;
        arrival.client = Some(client.clone());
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
            .identify_plainly(arrival, &Object::default())
            .map_err(invalid)?;
        let place = self.budget.admit_stream()?;
        let (sender, mut messages) = mpsc::channel(STREAM_QUEUE);
        client.attach(sender);
        let announce = self
            .relay
            .clone()
            .announce_lists(caller)
            .map(move |()| drop(place));
        let messages = stream::poll_fn(move |context| messages.poll_recv(context))
            .map(|message| message.encode(Framing::Event));
        // Some intermediaries pass a response's headers on only with its first bytes.
        Ok(httpd::events(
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
fn wants(arrival: &Arrival, message: &Message) -> Wants {
    let accepts = |kind| {
        arrival
            .headers
            .get_all(ACCEPT)
            .iter()
            .any(|value| value.to_str().is_ok_and(|it| it.contains(kind)))
    };
    match (accepts(headers::EVENT_STREAM), message) {
        (true, _) if accepts(headers::JSON) || accepts("*/*") => Wants::Either,
        (true, _) => Wants::Stream,
        (false, Message::Request(request)) if request.method == Method::Listen => Wants::Either,
        (false, _) => Wants::Json,
    }
}

/// A request being answered on its own HTTP response.
struct Call {
    /// `None` only while it is dropped.
    serving: Option<Box<Serving>>,
    budget: Budget,
}

impl Call {
    async fn respond(mut self, wants: Wants) -> Response {
        let first = match wants {
            Wants::Json => self.next(true).await,
            Wants::Either => tokio::time::timeout(KEEP_ALIVE, self.next(false))
                .await
                .ok()
                .flatten(),
            Wants::Stream => None,
        };
        let first = match first {
            Some(reply @ Message::Response { .. }) => {
                return httpd::full(
                    self.status(&reply),
                    headers::JSON,
                    self.encode(reply, Framing::Bare),
                );
            }
            first => first.map(|first| self.encode(first, Framing::Event)),
        };
        if let Some(serving) = &mut self.serving {
            serving.response.detach();
        }
        let rest = stream::unfold(self, async |mut call| {
            let message = call.next(false).await?;
            Some((call.encode(message, Framing::Event), call))
        });
        httpd::events(stream::iter(first).chain(rest))
    }

    /// A cancelled request gets a reply too: a response that ends without one hangs some clients.
    async fn next(&mut self, only_the_reply: bool) -> Option<Message> {
        let response = &mut self
            .serving
            .as_mut()
            .filter(|serving| !serving.response.is_over())?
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
        self.serving
            .as_ref()
            .map(|serving| self.budget.encode(message, &serving.response, framing))
            .unwrap_or_default()
    }

    fn is_modern(&self) -> bool {
        self.serving
            .as_ref()
            .is_some_and(|serving| serving.response.caller().era() == Era::Modern)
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
        if let Some(mut serving) = self
            .serving
            .take()
            .filter(|serving| goes_on && !serving.response.is_over())
        {
            tokio::spawn(async move { serving.response.reply().await.is_some() });
        }
    }
}
