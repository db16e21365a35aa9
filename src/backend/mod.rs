//! One connection to one server, over any transport and in either era.
//!
//! [`connect`] opens a [`ServerConnection`], and each request on it is an [`Exchange`]. Three layers
//! make up a connection:
//!
//! | Layer | Speaks | Knows of |
//! |---|---|---|
//! | [`ServerConnection`] | MCP | What the handshake agreed, and how to fit a request to that era |
//! | `RpcClient` | JSON-RPC | Ids, and through its `MessageRouter` whom each incoming message is for |
//! | `Transport` | Bytes | A process's pipes in `stdio`, or HTTP in `remote` |
//!
//! A [`Connector`] outlives them. It has what all connections to one server share, such as its
//! tokens and the era that it was found to speak.

mod caller;
mod capabilities;
mod connect;
mod connector;
mod credentials;
mod endpoints;
mod exchange;
mod handshake;
mod incoming;
mod launch;
mod quick_losses;
mod remote;
mod roots;
mod router;
mod rpc;
mod server_message;
mod stdio;
mod task;
mod watch;
mod workspace;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::sync::DropGuard;

pub use self::caller::{Audience, CallerContext};
pub use self::connect::connect;
pub use self::connector::{ConnectOptions, Connector, KnownProtocol};
pub use self::credentials::Access;
use self::credentials::Credentials;
pub use self::exchange::{Event, Exchange};
pub use self::handshake::{Features, Negotiated};
pub use self::launch::{Command, Launch, Target};
use self::remote::forgotten;
pub use self::roots::{Roots, RootsState};
pub use self::router::InputState;
use self::rpc::RpcClient;
pub use self::server_message::{ServerMessage, ServerRequest};
pub use self::task::TaskAddress;
pub use self::watch::{Topic, Watch, WatchError};
pub use self::workspace::{Workspace, remove_workspaces};
use crate::clock;
use crate::config::{NamedHeader, Redactor};
use crate::scope::Scope;
use crate::telemetry::logs::printable;
use crate::wire::headers::{self, ParamHeader};
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Era, Failure, Json, Message, Method, Object, Reply, era};

/// The W3C format asks no one to pass on more.
const MAX_TRACE_HEADER_BYTES: usize = 512;

/// Headers that go with a request on a caller's behalf.
pub type ForwardedHeaders = Vec<(NamedHeader, HeaderValue)>;

/// A connection to a server that has completed its handshake. Dropping the connection closes it.
pub struct ServerConnection {
    /// Random, so that no other process has the same.
    id: u64,
    rpc: Arc<RpcClient>,
    pub negotiated: Negotiated,
    /// The lowest log level that the proxy has asked a legacy server for.
    log_level: Mutex<Option<LogLevel>>,
    /// Each `resources/unsubscribe` in flight holds a read lock, so that a new subscription can
    /// wait for all of them to end.
    unsubscribing: Arc<RwLock<()>>,
    /// Held while the server is asked whether it still knows the session.
    probing: Arc<tokio::sync::Mutex<()>>,
    _closer: DropGuard,
}

/// What a request carries on its caller's behalf. The default suits the proxy's own requests.
#[derive(Clone, Copy, Default)]
pub struct RequestOptions<'a> {
    pub capabilities: Option<&'a Json>,
    pub log_level: Option<LogLevel>,
    pub access: Option<&'a Arc<Access>>,
    pub forwarded: &'a [(NamedHeader, HeaderValue)],
    /// The caller's scope, if that isn't the one that the connection was opened for.
    pub scope: Option<&'a Arc<Scope>>,
    /// The tool's arguments that a modern HTTP server also expects as headers.
    pub header_params: &'a [ParamHeader],
}

impl ServerConnection {
    pub fn era(&self) -> Era {
        self.negotiated.revision.era()
    }

    /// Whether one client has the session to itself, and is served no other server.
    pub fn is_direct(&self) -> bool {
        self.rpc.direct_owner.is_some()
    }

    /// A modern remote server keeps nothing for a connection.
    pub fn is_sessionless(&self) -> bool {
        self.era() == Era::Modern && self.rpc.is_http()
    }

    /// Drops the cookies of the chosen ones among the scopes that share the connection.
    pub fn forget_scopes(&self, choose: &dyn Fn(&Scope) -> bool) {
        self.rpc.transport.forget_scopes(choose);
    }

    /// Queues a request. Dropping the exchange withdraws the request, or cancels it if it has
    /// already been sent.
    ///
    /// Notifications and server requests are passed on only if there is a `caller_context`.
    pub fn send(
        &self,
        method: Method,
        mut params: Object,
        options: RequestOptions,
        caller_context: Option<CallerContext>,
    ) -> Exchange {
        let credentials = self.prepare_request(&mut params, options);
        Exchange::start(&self.rpc, method, params, credentials, caller_context)
    }

    /// Adapts a request to the server's era and transport, and returns what to send with it.
    fn prepare_request(&self, params: &mut Object, options: RequestOptions) -> Credentials {
        let rpc = &self.rpc;
        let callers = options.capabilities.filter(|_| !self.is_direct());
        era::adapt_request(
            params,
            self.era(),
            callers.unwrap_or(&rpc.capabilities),
            &rpc.client_info,
            options.log_level,
        );
        if self.rpc.is_http() {
            if let Some(access) = options.access {
                self.rpc.keep_up_with(access);
            }
            return self.http_credentials(params, options);
        }
        // Stdio has no headers, so the forwarded ones travel in `_meta`.
        if !options.forwarded.is_empty() {
            let mut forwarded = Object::default();
            for (header, value) in options.forwarded {
                let text = String::from_utf8_lossy(value.as_bytes());
                forwarded.push(&header.spelling, &*text);
            }
            params
                .object_or_insert(meta::META)
                .set(meta::HEADERS, forwarded);
        }
        Credentials::default()
    }

    /// Beside the caller's own headers, a modern server gets those that mirror marked arguments.
    fn http_credentials(&self, params: &Object, options: RequestOptions) -> Credentials {
        let mut extra = HeaderMap::new();
        for (header, value) in options.forwarded {
            extra.insert(&header.name, value.clone());
        }
        // Gateways and a server's HTTP instrumentation look for the trace here, and not in `_meta`.
        for key in [meta::TRACEPARENT, meta::TRACESTATE] {
            let value =
                meta::get(params, key).filter(|value| value.text().len() <= MAX_TRACE_HEADER_BYTES);
            if let Some(value) =
                value.and_then(|value| HeaderValue::from_str(&value.as_str()?).ok())
            {
                extra.insert(key, value);
            }
        }
        if self.era() == Era::Modern {
            for param in options.header_params {
                if let Some(value) = param.value(params) {
                    extra.append(param.name.clone(), headers::encode(&value));
                }
            }
        }
        Credentials {
            headers: extra,
            access: options.access.cloned(),
            scope: options.scope.cloned(),
        }
    }

    /// Sends a request on the proxy's own behalf, and waits for the reply.
    pub async fn request(&self, method: Method, params: Object) -> Result<Reply, Failure> {
        self.send(method, params, RequestOptions::default(), None)
            .reply()
            .await
    }

    /// Passes on a notification of the client that owns the session.
    pub fn notify(&self, method: Method, params: Object) {
        let notification = Message::Notification { method, params };
        self.rpc.send_detached(notification, Credentials::default());
    }

    /// `None` unless this is a legacy server whose session is owned by a client with roots.
    pub fn roots(&self) -> Option<&Roots> {
        self.rpc
            .roots
            .as_deref()
            .filter(|_| self.era() == Era::Legacy)
    }

    /// Tells the server to ask for the roots again. It gets `known`, or else the client's answer.
    pub fn announce_roots(&self, known: Option<Object>) {
        let Some(roots) = self.roots() else { return };
        roots.set_known(known);
        self.notify(Method::RootsChanged, Object::default());
    }

    /// Lowers a legacy server's log level to `level`. Such a server has one level for the whole
    /// session, so it gets the lowest that any caller has asked for.
    pub async fn lower_log_level(&self, level: LogLevel, access: Option<&Arc<Access>>) {
        const TIMEOUT: Duration = Duration::from_secs(2);
        if self.era() == Era::Modern || !self.negotiated.features.logging {
            return;
        }
        if self.log_level.lock().is_none_or(|current| level < current) {
            *self.log_level.lock() = Some(level);
            let params = Object::default().with("level", Json::of(&level));
            let options = RequestOptions {
                access,
                ..RequestOptions::default()
            };
            let request = self
                .send(Method::SetLogLevel, params, options, None)
                .reply();
            let _ = tokio::time::timeout(TIMEOUT, request).await;
        }
    }

    /// Sends a harmless request, and returns whether that request ends or the server sends any
    /// other message within `timeout`.
    pub async fn probe(&self, timeout: Duration) -> bool {
        let heard_before = self.rpc.router.messages_received();
        let method = if self.era() == Era::Modern {
            Method::Discover
        } else {
            Method::Ping
        };
        let request = self.request(method, Object::default());
        let has_ended = clock::timeout(timeout, request).await.is_ok();
        has_ended || self.rpc.router.messages_received() != heard_before
    }

    /// Takes the end of a request. If that may mean that a remote server has forgotten the session,
    /// it finds out in the background.
    pub fn check_session_after(&self, end: &Result<Reply, Failure>, options: RequestOptions) {
        if let Some(error) = forgotten::SuspectError::of(end)
            && self.era() == Era::Legacy
            && self.rpc.is_http()
            && let Ok(probing) = self.probing.clone().try_lock_owned()
        {
            let credentials = self.http_credentials(&Object::default(), options);
            let probe = forgotten::probe(self.rpc.clone(), credentials, error);
            self.rpc.spawn(async move {
                probe.await;
                drop(probing);
            });
        }
    }

    /// Whether the server may still be working on a task, or on a call that was given up.
    pub fn has_unfinished_work(&self) -> bool {
        self.rpc.router.has_unfinished_work()
    }

    pub fn has_answered_a_call(&self) -> bool {
        self.rpc.router.has_answered_a_call()
    }

    /// Whether the connection can take no new requests.
    pub fn is_lost(&self) -> bool {
        self.rpc.is_lost()
    }

    /// Completes once the connection can take no new requests.
    pub async fn lost(&self) {
        self.rpc.lost().await;
    }

    /// Fails the requests in flight, and returns once the process is gone or the remote session has
    /// ended.
    pub async fn close(&self) {
        self.rpc.close().await;
        if let Some(cause) = self.rpc.crash.get() {
            let mut crashes = self.rpc.connector.crashes.lock();
            let earlier = crashes.take().map_or(0, |(count, _)| count);
            *crashes = Some((earlier + 1, cause.clone()));
        }
    }

    /// The secrets that the server is given for a caller with this access.
    pub fn secrets(&self, access: Option<&Access>) -> Redactor {
        self.rpc.connector.secrets(access)
    }

    /// Makes a text that the server has sent for such a request fit to be logged and shown.
    pub fn redact(&self, options: RequestOptions, text: &str) -> String {
        let access = options.access.map(Arc::as_ref);
        printable(&self.rpc.connector.mask_secrets(access, text))
    }

    pub fn pid(&self) -> Option<u32> {
        self.rpc.pid()
    }
}
