//! Remote servers: Streamable HTTP in both eras, and the older HTTP+SSE.

mod cookies;
pub mod forgotten;
mod lost_session;
mod request;
mod session;
mod status;
mod streams;

use std::sync::Arc;

use http::{Method, StatusCode};

use self::request::{Answered, HttpRequest};
pub use self::session::{Http, Variant};
pub use self::streams::{connect_sse, keep_session};
use super::Credentials;
use super::endpoints::Endpoint;
use super::rpc::{Delivery, RpcClient, Transport, TransportKind};
use crate::scope::Scope;
use crate::wire::{self, Era, Failure, Frame, Framing, Message, Outcome, SendSlot};

impl Transport for Http {
    fn kind(&self) -> TransportKind {
        TransportKind::Http(match self.variant {
            Variant::Modern => Era::Modern,
            Variant::Legacy | Variant::Sse => Era::Legacy,
        })
    }

    fn send(
        self: Arc<Self>,
        rpc: &Arc<RpcClient>,
        message: &Message,
        mut credentials: Credentials,
        request: Option<u64>,
    ) -> (SendSlot, Option<Delivery>) {
        self.add_mirrored_headers(message, &mut credentials.headers);
        let slot = SendSlot::new(message.encode(Framing::Bare));
        let posting = Posting {
            is_call: matches!(message, Message::Request(it) if it.method == wire::Method::CallTool),
            preferred: match message {
                Message::Request(it) if self.is_modern() && self.endpoints.are_several() => {
                    self.endpoints.affinity.of(it, &credentials)
                }
                _ => None,
            },
            credentials,
            slot: slot.clone(),
            request,
        };
        let rpc = rpc.clone();
        let delivery = async move { post(&rpc, &self, &posting).await };
        (slot, Some(Box::pin(delivery)))
    }

    fn forget_scopes(&self, choose: &dyn Fn(&Scope) -> bool) {
        self.cookies.forget_scopes(choose);
    }
}

/// One message to be posted.
struct Posting {
    slot: SendSlot,
    credentials: Credentials,
    /// Its id, if it is a request.
    request: Option<u64>,
    is_call: bool,
    preferred: Option<Arc<Endpoint>>,
}

/// Posts a message. The response to a request is read into that request's mailbox.
async fn post(rpc: &Arc<RpcClient>, http: &Http, posting: &Posting) -> Result<(), Failure> {
    let (credentials, request) = (&posting.credentials, posting.request);
    let http_request = HttpRequest {
        method: Method::POST,
        preferred: posting.preferred.as_ref(),
        credentials,
        slot: Some(&posting.slot),
    };
    let is_handshake = !rpc.is_established();
    let Answered {
        response,
        load,
        redirected_to,
    } = request::send(rpc, http, http_request).await?;
    let endpoint = Arc::clone(&load);
    // Any other request that lasts is a subscription, which is no work for the server.
    let _load = posting.is_call.then_some(load);
    if posting.is_call {
        endpoint.host.expect_calls();
    }
    let status = response.status;
    if !status.is_success() {
        let interpreting = status::interpret(rpc, http, credentials, response, request);
        let interpreted = Box::pin(interpreting).await;
        // A legacy server says 404 of a session, but a modern one has no such reason.
        let is_at_fault = status == StatusCode::INTERNAL_SERVER_ERROR
            || (status == StatusCode::NOT_FOUND && http.is_modern() && !is_handshake);
        if interpreted.is_err() && is_at_fault {
            endpoint.fail(status);
        }
        return interpreted;
    }
    // A later redirect may be about its own call only.
    if is_handshake && let Some(redirected_to) = redirected_to {
        http.post_target.get_or_init(|| redirected_to);
    }
    http.remember_session_id(&response.headers);
    // Only a request has a reply, and over HTTP+SSE that reply comes on the standing stream.
    let Some(id) = request.filter(|_| http.variant != Variant::Sse) else {
        Box::pin(response.discard()).await;
        return Ok(());
    };
    let note_affinity = |frame: &Frame| {
        if http.is_modern() && http.endpoints.are_several() {
            http.endpoints.affinity.note(frame, credentials, &endpoint);
        }
    };
    if streams::is_event_stream(&response) {
        let reading = streams::read_reply(rpc, http, credentials, response, id, note_affinity);
        let read = Box::pin(reading).await;
        if let Err(failure) = &read
            && !rpc.router.is_cancelled(id)
        {
            endpoint.fail(failure);
        }
        return read;
    }
    let body = response.read(rpc.reserve()).await;
    let body = body.inspect_err(|error| endpoint.fail(error));
    let body = body.map_err(|error| Failure::disconnected(Outcome::Unknown, error.to_string()))?;
    let frame = Frame::Whole(body.map_err(Failure::too_large)?);
    note_affinity(&frame);
    rpc.receive(frame, Some(id)).await;
    if !rpc.router.is_waiting(id) {
        return Ok(());
    }

    // Some servers accept a request, and send its reply on the standing stream.
    if status == StatusCode::ACCEPTED && http.has_standing_stream() && !is_handshake {
        Box::pin(http.stream_gone.cancelled()).await;
    }
    let cause = format!("it answered {status} with no JSON-RPC reply");
    Err(Failure {
        http_status: Some(status),
        ..Failure::disconnected(Outcome::Unknown, cause)
    })
}
