//! Remote servers: Streamable HTTP in both eras, and the older HTTP+SSE.

mod request;
mod status;
mod streams;

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use url::Url;

use self::request::Outgoing;
pub use self::streams::{connect_sse, keep_session};
use super::channel::{Channel, Delivery, Transport};
use super::ticket::Ticket;
use super::{Connector, Purpose};
use crate::config::Remote;
use crate::web;
use crate::wire::{Failure, Frame, Message, Outcome, Revision, headers};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Modern,
    Legacy,
    /// Replies come on one standing stream, and requests go to the address that it names.
    Sse,
}

pub struct Http {
    flavor: Flavor,
    client: reqwest::Client,
    url: Url,
    /// Where POSTs go, if an `endpoint` event or a redirect has said so.
    endpoint: OnceLock<Url>,
    /// The configured headers, and the credentials of a session that belongs to one caller.
    fixed_headers: HeaderMap,
    session_id: OnceLock<HeaderValue>,
    pub revision: OnceLock<Revision>,
}

pub fn channel(connector: &Arc<Connector>, remote: &Remote, purpose: &Purpose, flavor: Flavor) -> Arc<Channel> {
    let mut fixed_headers = remote.headers.clone();
    for (header, value) in &purpose.credentials {
        fixed_headers.insert(&header.name, value.clone());
    }
    let http = Http {
        flavor,
        client: connector.environment.web.client(&remote.url).clone(),
        url: remote.url.clone(),
        endpoint: OnceLock::new(),
        fixed_headers,
        session_id: OnceLock::new(),
        revision: if flavor == Flavor::Modern { Revision::MODERN.into() } else { OnceLock::new() },
    };
    Channel::new(connector, purpose, Transport::Http(Box::new(http)))
}

impl Http {
    pub fn is_modern(&self) -> bool {
        self.flavor == Flavor::Modern
    }

    fn session_headers(&self, accept: &'static str) -> HeaderMap {
        let mut all = HeaderMap::with_capacity(self.fixed_headers.len() + 8);
        all.extend(self.fixed_headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        all.insert(ACCEPT, HeaderValue::from_static(accept));
        all.extend(self.session_id.get().map(|id| (headers::SESSION_ID, id.clone())));
        all.extend(self.revision.get().map(|it| (headers::PROTOCOL_VERSION, HeaderValue::from_static(it.as_str()))));
        all
    }

    /// The headers of a POST. Those in `extra` win over the configured ones.
    pub fn headers(&self, message: &Message, extra: HeaderMap) -> HeaderMap {
        let mut all = self.session_headers(headers::ACCEPT_BOTH);
        all.insert(CONTENT_TYPE, HeaderValue::from_static(headers::JSON));
        if let (Flavor::Modern, Message::Request(request)) = (self.flavor, message) {
            all.insert(headers::METHOD, headers::encode(request.method.as_ref()));
            let subject = request.method.subject_key().and_then(|key| request.params.str(key));
            all.extend(subject.map(|subject| (headers::NAME, headers::encode(&subject))));
        }
        all.extend(extra);
        all
    }
}

/// Posts a message and, if it is the request `request`, reads what comes back into its mailbox.
pub fn post(channel: Arc<Channel>, headers: HeaderMap, ticket: Ticket, request: Option<u64>) -> Delivery {
    async move {
        let Some(http) = channel.http() else { return Ok(()) };
        let url = http.endpoint.get().unwrap_or(&http.url);
        let outgoing = Outgoing { method: http::Method::POST, url, headers, ticket: Some(&ticket) };
        let response = request::send(&channel, http, outgoing).await?;
        if !response.status().is_success() {
            return Box::pin(status::interpret(&channel, http, response, request)).await;
        }
        if let (Flavor::Legacy, Some(id), None) =
            (http.flavor, response.headers().get(headers::SESSION_ID), http.revision.get())
        {
            // Copied, or it would keep the connection's whole read buffer for as long as the session lives.
            http.session_id.get_or_init(|| HeaderValue::from_bytes(id.as_bytes()).unwrap_or(id.clone()));
        }
        let Some(id) = request.filter(|_| http.flavor != Flavor::Sse) else {
            web::discard(response).await;
            return Ok(());
        };
        if streams::is_event_stream(&response) {
            return Box::pin(streams::read_reply(&channel, http, response, id)).await;
        }
        let status = response.status();
        let broke = |cause| Failure::disconnected(Outcome::Unknown, format!("the connection broke: {cause}"));
        let body = web::read_body(response, channel.claim()).await.map_err(broke)?;
        channel.receive(Frame::Whole(body.map_err(Failure::too_large)?), Some(id)).await;
        match channel.board.is_waiting(id) {
            true => {
                Err(Failure::disconnected(Outcome::Unknown, format!("it answered {status} with no JSON-RPC reply")))
            }
            false => Ok(()),
        }
    }
    .boxed()
}
