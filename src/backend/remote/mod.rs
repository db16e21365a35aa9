//! Remote servers: Streamable HTTP in both eras, and the older HTTP+SSE.

mod cookies;
mod lost_session;
mod request;
mod session;
mod status;
mod streams;

use std::sync::Arc;

use http::{Method, StatusCode};

use self::request::HttpRequest;
pub use self::session::{Http, Variant};
pub use self::streams::{connect_sse, keep_session};
use super::Credentials;
use super::channel::{Channel, Delivery, Transport, TransportKind};
use crate::scope::Scope;
use crate::wire::{Era, Failure, Frame, Framing, Message, Outcome, SendSlot};

impl Transport for Http {
    fn kind(&self) -> TransportKind {
        TransportKind::Http(match self.variant {
            Variant::Modern => Era::Modern,
            Variant::Legacy | Variant::Sse => Era::Legacy,
        })
    }

    fn send(
        self: Arc<Self>,
        channel: &Arc<Channel>,
        message: &Message,
        mut credentials: Credentials,
        request: Option<u64>,
    ) -> (SendSlot, Option<Delivery>) {
        self.add_mirrored_headers(message, &mut credentials.headers);
        let slot = SendSlot::new(message.encode(Framing::Bare));
        let channel = channel.clone();
        let body = slot.clone();
        let delivery = async move { post(&channel, &self, &credentials, &body, request).await };
        (slot, Some(Box::pin(delivery)))
    }

    fn forget_scopes(&self, choose: &dyn Fn(&Scope) -> bool) {
        self.cookies.forget_scopes(choose);
    }
}

/// Posts the message in `slot`. If the message is a request, `request` is its id, and the response
/// is read into that request's mailbox.
async fn post(
    channel: &Arc<Channel>,
    http: &Http,
    credentials: &Credentials,
    slot: &SendSlot,
    request: Option<u64>,
) -> Result<(), Failure> {
    let http_request = HttpRequest {
        method: Method::POST,
        target: http.endpoint(),
        credentials,
        slot: Some(slot),
    };
    let is_handshake = !channel.is_established();
    let (response, redirected_to) = request::send(channel, http, http_request).await?;
    let status = response.status;
    if !status.is_success() {
        let interpreting = status::interpret(channel, http, credentials, response, request);
        return Box::pin(interpreting).await;
    }
    // A later redirect may be about its own call only.
    if is_handshake && let Some(redirected_to) = redirected_to {
        http.endpoint.get_or_init(|| redirected_to);
    }
    http.remember_session_id(&response.headers);
    // Only a request has a reply, and over HTTP+SSE that reply comes on the standing stream.
    let Some(id) = request.filter(|_| http.variant != Variant::Sse) else {
        Box::pin(response.discard()).await;
        return Ok(());
    };
    if streams::is_event_stream(&response) {
        let reading = streams::read_reply(channel, http, credentials, response, id);
        return Box::pin(reading).await;
    }
    let body = response.read(channel.reserve()).await;
    let body = body.map_err(|error| Failure::disconnected(Outcome::Unknown, error.to_string()))?;
    let body = body.map_err(Failure::too_large)?;
    channel.receive(Frame::Whole(body), Some(id)).await;
    if !channel.router.is_waiting(id) {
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
