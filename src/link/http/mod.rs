//! Remote servers: Streamable HTTP in both eras, and the older HTTP+SSE.

mod request;
mod status;
mod streams;

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use url::Url;

use self::request::Outgoing;
pub use self::streams::{connect_sse, keep_session};
use super::channel::{Channel, Delivery, Transport};
use super::{Connector, Purpose};
use crate::config::Remote;
use crate::web::Target;
use crate::wire::{Failure, Frame, Message, Outcome, Revision, Ticket, headers};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Modern,
    Legacy,
    /// Replies come on one standing stream, and requests go to the address that it names.
    Sse,
}

pub struct Http {
    flavor: Flavor,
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
    purpose: &Purpose,
    flavor: Flavor,
) -> Result<Arc<Channel>, Failure> {
    let mut fixed_headers = remote.headers.clone();
    for (header, value) in &purpose.credentials {
        fixed_headers.insert(&header.name, value.clone());
    }
    let http = Http {
        flavor,
        target: target(connector, &remote.url)?,
        endpoint: OnceLock::new(),
        fixed_headers,
        session_id: OnceLock::new(),
        revision: if flavor == Flavor::Modern {
            Revision::MODERN.into()
        } else {
            OnceLock::new()
        },
    };
    Ok(Channel::new(
        connector,
        purpose,
        Transport::Http(Box::new(http)),
    ))
}

fn target(connector: &Connector, url: &Url) -> Result<Target, Failure> {
    connector
        .environment
        .web
        .target(url)
        .map_err(|trouble| Failure::unavailable(trouble.to_string()))
}

impl Http {
    pub fn is_modern(&self) -> bool {
        self.flavor == Flavor::Modern
    }

    fn endpoint(&self) -> &Target {
        self.endpoint.get().map_or(&self.target, Box::as_ref)
    }

    /// Adds the headers that mirror a modern request.
    pub fn mirror(&self, message: &Message, extra: &mut HeaderMap) {
        if let (Flavor::Modern, Message::Request(request)) = (self.flavor, message) {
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
    ticket: Ticket,
    request: Option<u64>,
) -> Delivery {
    async move {
        let Some(http) = channel.http() else {
            return Ok(());
        };
        let outgoing = Outgoing {
            method: Method::POST,
            target: http.endpoint(),
            headers: &headers,
            ticket: Some(&ticket),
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
        if let (Flavor::Legacy, None) = (http.flavor, http.revision.get())
            && let Some(id) = response.headers.get(headers::SESSION_ID)
        {
            // Copied, or it would keep the connection's whole read buffer for as long as the session lives.
            http.session_id
                .get_or_init(|| HeaderValue::from_bytes(id.as_bytes()).unwrap_or(id.clone()));
        }
        let Some(id) = request.filter(|_| http.flavor != Flavor::Sse) else {
            Box::pin(response.discard()).await;
            return Ok(());
        };
        if streams::is_event_stream(&response) {
            return Box::pin(streams::read_reply(&channel, http, &headers, response, id)).await;
        }
        let body = response.read(channel.claim()).await;
        let body =
            body.map_err(|trouble| Failure::disconnected(Outcome::Unknown, trouble.to_string()))?;
        channel
            .receive(Frame::Whole(body.map_err(Failure::too_large)?), Some(id))
            .await;
        if channel.board.is_waiting(id) {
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
