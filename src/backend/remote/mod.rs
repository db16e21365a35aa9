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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Modern,
    Legacy,
    /// Replies come on one standing stream, and requests go to the address that it names.
    Sse,
}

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
    let http = Http {
        variant,
        target: target(connector, &remote.url)?,
        endpoint: OnceLock::new(),
        fixed_headers,
        session_id: OnceLock::new(),
        revision: if variant == Variant::Modern {
            Revision::MODERN.into()
        } else {
            OnceLock::new()
        },
    };
    Ok(Channel::new(
        connector,
        options,
        Transport::Http(Box::new(http)),
    ))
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

    /// Adds the headers that mirror a modern request.
    pub fn add_mirrored_headers(&self, message: &Message, extra: &mut HeaderMap) {
        if let (Variant::Modern, Message::Request(request)) = (self.variant, message) {
            extra.insert(headers::METHOD, headers::encode(request.method.as_ref()));
            let subject = request
                .method
                .subject_key()
                .and_then(|key| request.params.str(key));
            extra.extend(subject.map(|subject| (headers::NAME, headers::encode(&subject))));
        }
    }

    fn headers(&self, method: &Method, extra: &HeaderMap) -> HeaderMap {
        const STANDARD: usize = 8;
        let mut all = HeaderMap::with_capacity(STANDARD + self.fixed_headers.len() + extra.len());
        if method == Method::POST {
            all.insert(
                CONTENT_TYPE,
                const { HeaderValue::from_static(headers::JSON) },
            );
        }
        all.extend(
            self.session_id
                .get()
                .map(|id| (headers::SESSION_ID, id.clone())),
        );
        all.extend(self.revision.get().map(|it| {
            (
                headers::PROTOCOL_VERSION,
                HeaderValue::from_static(it.as_str()),
            )
        }));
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
}

/// Posts a message and, if it is the request `request`, reads what comes back into its mailbox.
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
        let outgoing = HttpRequest {
            method: Method::POST,
            target: http.endpoint(),
            headers: &headers,
            slot: Some(&slot),
        };
        let (response, moved) = request::send(&channel, http, outgoing).await?;
        let status = response.status;
        if !status.is_success() {
            return Box::pin(status::interpret(&channel, http, response, request)).await;
        }
        if let Some(moved) = moved {
            http.endpoint.get_or_init(|| moved);
        }
        // The revision is unknown only until the reply to `initialize`.
        if let (Variant::Legacy, None) = (http.variant, http.revision.get())
            && let Some(id) = response.headers.get(headers::SESSION_ID)
        {
            // Copied, or it would keep the connection's whole read buffer for as long as the session lives.
            http.session_id
                .get_or_init(|| HeaderValue::from_bytes(id.as_bytes()).unwrap_or(id.clone()));
        }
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
        channel
            .receive(Frame::Whole(body.map_err(Failure::too_large)?), Some(id))
            .await;
        if channel.router.is_waiting(id) {
            Err(Failure::disconnected(
                Outcome::Unknown,
                format!("it answered {status} with no JSON-RPC reply"),
            ))
        } else {
            Ok(())
        }
    }
    .boxed()
}
