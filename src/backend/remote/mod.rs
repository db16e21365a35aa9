//! Remote servers: Streamable HTTP in both eras, and the older HTTP+SSE.

mod request;
mod status;
mod streams;

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use url::Url;

use self::request::HttpRequest;
pub use self::streams::{connect_sse, keep_session};
use super::channel::{Channel, Delivery, Transport};
use super::{ConnectOptions, Connector};
use crate::config::Remote;
use crate::http::client::Target;
use crate::wire::{Failure, Frame, Message, Outcome, Revision, SendSlot, headers};

/// A combination of era and transport in which a server may be spoken to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Modern,
    Legacy,
    /// HTTP+SSE: replies come on one standing stream, and requests go to the address that the
    /// stream names.
    Sse,
}

/// The state of one session with a remote server.
pub struct Http {
    variant: Variant,
    target: Target,
    /// Where POSTs go, if an `endpoint` event or a redirect has said so.
    endpoint: OnceLock<Box<Target>>,
    /// The configured headers, and the credentials of a session that belongs to one caller.
    fixed_headers: HeaderMap,
    session_id: OnceLock<HeaderValue>,
    pub revision: OnceLock<Revision>,
}

/// Creates a channel to a remote server. Nothing is sent yet.
pub fn channel(
    connector: &Arc<Connector>,
    remote: &Remote,
    options: &ConnectOptions,
    variant: Variant,
) -> Result<Arc<Channel>, Failure> {
    let mut fixed_headers = remote.headers.clone();
    for (header, value) in &options.credentials {
        fixed_headers.insert(&header.name, value.clone());
    }
    // A legacy session learns its revision from the reply to `initialize`.
    let revision = if variant == Variant::Modern {
        OnceLock::from(Revision::MODERN)
    } else {
        OnceLock::new()
    };
    let http = Http {
        variant,
        target: target(connector, &remote.url)?,
        endpoint: OnceLock::new(),
        fixed_headers,
        session_id: OnceLock::new(),
        revision,
    };
    let transport = Transport::Http(Box::new(http));
    Ok(Channel::new(connector, options, transport))
}

fn target(connector: &Connector, url: &Url) -> Result<Target, Failure> {
    connector
        .services
        .http_client
        .target(url)
        .map_err(|error| Failure::unavailable(error.to_string()))
}

impl Http {
    pub fn is_modern(&self) -> bool {
        self.variant == Variant::Modern
    }

    fn endpoint(&self) -> &Target {
        self.endpoint.get().map_or(&self.target, Box::as_ref)
    }

    /// Adds the headers that repeat a modern request's method and the name of its subject.
    pub fn add_mirrored_headers(&self, message: &Message, extra: &mut HeaderMap) {
        if self.is_modern()
            && let Message::Request(request) = message
        {
            extra.insert(headers::METHOD, headers::encode(request.method.as_ref()));
            let subject = request
                .method
                .subject_key()
                .and_then(|key| request.params.str(key));
            if let Some(subject) = subject {
                extra.append(headers::NAME, headers::encode(&subject));
            }
        }
    }

    /// Returns the headers for one HTTP request. Those in `extra` replace the session's own.
    fn headers(&self, method: &Method, extra: &HeaderMap) -> HeaderMap {
        const STANDARD_HEADERS: usize = 8;
        let mut all =
            HeaderMap::with_capacity(STANDARD_HEADERS + self.fixed_headers.len() + extra.len());
        if method == Method::POST {
            all.insert(
                CONTENT_TYPE,
                const { HeaderValue::from_static(headers::JSON) },
            );
        }
        if let Some(id) = self.session_id.get() {
            all.insert(headers::SESSION_ID, id.clone());
        }
        if let Some(revision) = self.revision.get() {
            let version = HeaderValue::from_static(revision.as_str());
            all.insert(headers::PROTOCOL_VERSION, version);
        }
        for (name, value) in self.fixed_headers.iter().chain(extra) {
            all.insert(name, value.clone());
        }
        let accept = if method == Method::GET {
            headers::EVENT_STREAM
        } else {
            headers::ACCEPT_BOTH
        };
        all.insert(ACCEPT, HeaderValue::from_static(accept));
        all
    }

    /// Keeps the session id from a legacy server's response to `initialize`.
    fn remember_session_id(&self, response_headers: &HeaderMap) {
        // The revision is unknown only until the reply to `initialize`.
        if self.variant == Variant::Legacy
            && self.revision.get().is_none()
            && let Some(id) = response_headers.get(headers::SESSION_ID)
        {
            // The id is copied, because a clone would keep the HTTP connection's whole read buffer
            // alive for as long as the session lives.
            self.session_id
                .get_or_init(|| HeaderValue::from_bytes(id.as_bytes()).unwrap_or(id.clone()));
        }
    }
}

/// Posts the message in `slot`. If the message is a request, `request` is its id, and the response
/// is read into that request's mailbox.
pub fn post(
    channel: Arc<Channel>,
    headers: HeaderMap,
    slot: SendSlot,
    request: Option<u64>,
) -> Delivery {
    async move {
        let Some(http) = channel.http() else {
            return Ok(());
        };
        let http_request = HttpRequest {
            method: Method::POST,
            target: http.endpoint(),
            headers: &headers,
            slot: Some(&slot),
        };
        let (response, redirected_to) = request::send(&channel, http, http_request).await?;
        let status = response.status;
        if !status.is_success() {
            return Box::pin(status::interpret(&channel, http, response, request)).await;
        }
        if let Some(redirected_to) = redirected_to {
            http.endpoint.get_or_init(|| redirected_to);
        }
        http.remember_session_id(&response.headers);
        // Only a request has a reply, and over HTTP+SSE that reply comes on the standing stream.
        let Some(id) = request.filter(|_| http.variant != Variant::Sse) else {
            Box::pin(response.discard()).await;
            return Ok(());
        };
        if streams::is_event_stream(&response) {
            return Box::pin(streams::read_reply(&channel, http, &headers, response, id)).await;
        }
        let body = response.read(channel.reserve()).await;
        let body =
            body.map_err(|error| Failure::disconnected(Outcome::Unknown, error.to_string()))?;
        let body = body.map_err(Failure::too_large)?;
        channel.receive(Frame::Whole(body), Some(id)).await;
        if channel.router.is_waiting(id) {
            let cause = format!("it answered {status} with no JSON-RPC reply");
            return Err(Failure::disconnected(Outcome::Unknown, cause));
        }
        Ok(())
    }
    .boxed()
}
