//! One connection to one server, over any transport and in either era.
//!
//! A [`Connector`] opens a [`ServerConnection`]; a request on it is an [`Exchange`]. Beneath, a `Channel` carries messages
//! and its `MessageRouter` decides whom each incoming one is for.

mod caller;
mod channel;
mod child;
mod connector;
mod exchange;
mod handshake;
mod outstanding;
mod pipe;
mod remote;
mod router;
mod server_request;
mod stderr;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::sync::DropGuard;

pub use self::caller::{Audience, CallerContext, CallerId};
use self::channel::Channel;
pub use self::connector::{BackendServices, ConnectOptions, Connector, KnownProtocol, Workspace};
pub use self::exchange::{Event, Exchange, ServerMessage};
pub use self::handshake::{Features, Negotiated};
pub use self::router::InputState;
pub use self::server_request::ServerRequest;
pub use self::watch::{Topic, Watch};
use crate::config::NamedHeader;
use crate::wire::headers::{self, ParamHeader};
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Era, Failure, Json, Message, Method, Object, Reply, era};

/// What the proxy says it can answer when it asks on its own behalf. Some servers list more tools for it.
const OWN_CAPABILITIES: Json = Json::literal(concat!(
    r#"{"elicitation":{"form":{},"url":{}},"sampling":{},"#,
    r#""extensions":{"io.modelcontextprotocol/ui":{"mimeTypes":["text/html;profile=mcp-app"]}}}"#
));

/// Headers that go with a request on a caller's behalf.
pub type ForwardedHeaders = Vec<(NamedHeader, HeaderValue)>;

/// Dropping a link closes it.
pub struct ServerConnection {
    channel: Arc<Channel>,
    pub negotiated: Negotiated,
    log_level: Mutex<Option<LogLevel>>,
    /// Read-locked by each `resources/unsubscribe` under way.
    unsubscribing: Arc<RwLock<()>>,
    _closer: DropGuard,
}

/// On whose behalf a request is sent. The default is the proxy's own.
#[derive(Clone, Copy, Default)]
pub struct RequestOptions<'a> {
    pub capabilities: Option<&'a Json>,
    pub log_level: Option<LogLevel>,
    pub forwarded: &'a [(NamedHeader, HeaderValue)],
    pub marked_params: &'a [ParamHeader],
}

impl ServerConnection {
    pub fn era(&self) -> Era {
        self.negotiated.revision.era()
    }

    /// Queues a request. Dropping the exchange withdraws it or, once it has left, cancels it.
    ///
    /// The server's notes and questions are passed on only for a request with a `caller_context`.
    pub fn send(
        &self,
        method: Method,
        mut params: Object,
        options: RequestOptions,
        caller_context: Option<CallerContext>,
    ) -> Exchange {
        let headers = self.prepare_request(&mut params, options);
        Exchange::start(&self.channel, method, params, headers, caller_context)
    }

    /// Fits a request to the server's era and transport, and gives the headers that go with it.
    fn prepare_request(&self, params: &mut Object, options: RequestOptions) -> HeaderMap {
        era::adapt_request(
            params,
            self.era(),
            options.capabilities.unwrap_or(&OWN_CAPABILITIES),
            options.log_level,
        );
        let mut extra = HeaderMap::new();
        if self.channel.has_headers() {
            extra.extend(
                options
                    .forwarded
                    .iter()
                    .map(|(header, value)| (header.name.clone(), value.clone())),
            );
            for param in options
                .marked_params
                .iter()
                .filter(|_| self.era() == Era::Modern)
            {
                extra.extend(
                    param
                        .value(params)
                        .map(|value| (param.name.clone(), headers::encode(&value))),
                );
            }
        } else if !options.forwarded.is_empty() {
            let mut object = Object::default();
            for (header, value) in options.forwarded {
                object.push(
                    &header.spelling,
                    &*String::from_utf8_lossy(value.as_bytes()),
                );
            }
            params
                .object_or_insert(meta::META)
                .set(meta::HEADERS, object);
        }
        extra
    }

    pub async fn request(&self, method: Method, params: Object) -> Result<Reply, Failure> {
        self.send(method, params, RequestOptions::default(), None)
            .reply()
            .await
    }

    pub fn notify(&self, method: Method) {
        self.channel.send_detached(
            Message::Notification {
                method,
                params: Object::default(),
            },
            HeaderMap::new(),
        );
    }

    /// A legacy server has one level for the whole session, so it gets the lowest that any caller has asked for.
    pub async fn lower_log_level(&self, level: LogLevel) {
        const TIMEOUT: Duration = Duration::from_secs(2);
        if self.era() == Era::Modern || !self.negotiated.features.logging {
            return;
        }
        if self.log_level.lock().is_none_or(|current| level < current) {
            *self.log_level.lock() = Some(level);
            let request = self.request(
                Method::SetLogLevel,
                Object::default().with("level", Json::of(&level)),
            );
            let _ = tokio::time::timeout(TIMEOUT, request).await;
        }
    }

    /// Whether the server says anything at all within `timeout`, when prodded.
    pub async fn probe(&self, timeout: Duration) -> bool {
        let heard = self.channel.router.messages_heard();
        let method = if self.era() == Era::Modern {
            Method::Discover
        } else {
            Method::Ping
        };
        let ended = tokio::time::timeout(timeout, self.request(method, Object::default()))
            .await
            .is_ok();
        ended || self.channel.router.messages_heard() != heard
    }

    pub fn is_lost(&self) -> bool {
        self.channel.is_lost()
    }

    pub async fn lost(&self) {
        self.channel.lost().await;
    }

    /// Fails what is in flight, and returns once the process is gone or the remote session ended.
    pub async fn close(&self) {
        self.channel.close().await;
    }

    pub fn pid(&self) -> Option<u32> {
        self.channel.pid()
    }
}
