//! Opens connections to one server, and finds out and remembers which protocol it speaks.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

use super::handshake::{self, HandshakeError};
use super::remote::{self, Variant};
use super::router::UnsolicitedHandler;
use super::stderr::Tail;
use super::{ForwardedHeaders, ServerConnection, child, watch};
use crate::auth::Tokens;
use crate::config::{ConnectionConfig, Endpoint, Protocol, Redactor, RemoteKind};
use crate::http::client::HttpClient;
use crate::store::Store;
use crate::telemetry::logs::printable;
use crate::wire::{Era, Failure, FailureCode, MemoryBudget, ServerShare};

/// A legacy server may never answer `server/discover`, so the wait for an answer is limited while
/// there are other variants left to try.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// That wait is also at most the time allowed for connecting, divided by this number.
const PROBE_TIMEOUT_DIVISOR: u32 = 3;

/// The services that all connections share.
pub struct BackendServices {
    pub http_client: Arc<HttpClient>,
    pub store: Store,
    /// The tasks that end processes and remote sessions. Shutdown waits for them.
    pub tasks: TaskTracker,
    pub memory: Arc<MemoryBudget>,
}

impl BackendServices {
    pub fn new(http_client: Arc<HttpClient>, store: Store) -> Arc<Self> {
        Arc::new(Self {
            http_client,
            store,
            tasks: TaskTracker::new(),
            memory: MemoryBudget::with_message_limit(0),
        })
    }
}

/// The working folder and the temporary folder of a stdio server's process.
#[derive(Clone, Debug)]
pub struct Workspace {
    pub folder: PathBuf,
    pub temp: PathBuf,
}

/// What one connection is opened for.
pub struct ConnectOptions {
    /// Whether to try the legacy era first on a server that may speak both.
    pub prefers_legacy: bool,
    /// Whether the connection belongs to one client, so that the server may ask for that client's
    /// roots.
    pub has_owner: bool,
    /// Whether the shared lists come from this connection, so that it must follow their changes.
    pub serves_lists: bool,
    pub credentials: ForwardedHeaders,
    pub workspace: Option<Workspace>,
    pub timeout: Duration,
    pub on_unsolicited: UnsolicitedHandler,
}

/// What is known of how a server speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum KnownProtocol {
    #[default]
    Unknown,
    Legacy,
    Sse,
    /// The server speaks the modern era, and perhaps the legacy era too.
    Modern,
    ModernOnly,
}

impl KnownProtocol {
    pub fn era(self) -> Option<Era> {
        match self {
            Self::Unknown => None,
            Self::Legacy | Self::Sse => Some(Era::Legacy),
            Self::Modern | Self::ModernOnly => Some(Era::Modern),
        }
    }
}

/// Opens connections to one server, and holds the state that those connections share.
pub struct Connector {
    pub name: String,
    pub connection: ConnectionConfig,
    pub secrets: Redactor,
    pub tokens: Option<Arc<Tokens>>,
    pub stderr: Tail,
    pub known_protocol: Mutex<KnownProtocol>,
    /// This server's share of the memory budget.
    pub(super) share: Arc<ServerShare>,
    pub(super) services: Arc<BackendServices>,
}

impl Connector {
    pub fn new(
        name: &str,
        connection: ConnectionConfig,
        secrets: Redactor,
        services: Arc<BackendServices>,
    ) -> Arc<Self> {
        let store = services.store.clone();
        let http_client = services.http_client.clone();
        let tokens = connection
            .remote()
            .and_then(|remote| Tokens::new(name, remote, store, http_client));
        Arc::new(Self {
            name: name.into(),
            connection,
            secrets,
            tokens,
            stderr: Tail::default(),
            known_protocol: Mutex::default(),
            share: Arc::default(),
            services,
        })
    }

    /// Whether the server may speak both eras. If so, legacy callers should get connections of
    /// their own, so that the server treats them as it would without the proxy.
    pub fn may_speak_both(&self) -> bool {
        self.connection.protocol == Protocol::Auto
            && self.connection.remote().is_some()
            && *self.known_protocol.lock() == KnownProtocol::Modern
    }

    /// Opens a connection, trying each allowed variant of the protocol until one works.
    ///
    /// This method is cancel safe: dropping the future ends any process or session that it started.
    pub async fn open(
        self: &Arc<Self>,
        options: &ConnectOptions,
    ) -> Result<ServerConnection, Failure> {
        let mut remaining = VecDeque::from(self.variants_to_try(options));
        let mut errors: Vec<(Variant, HandshakeError)> = Vec::new();
        while let Some(variant) = remaining.pop_front() {
            let is_probe = variant == Variant::Modern && !remaining.is_empty();
            let timeout = if is_probe {
                PROBE_TIMEOUT.min(options.timeout / PROBE_TIMEOUT_DIVISOR)
            } else {
                Duration::MAX
            };
            let error = match tokio::time::timeout(timeout, self.attempt(variant, options)).await {
                Ok(Ok(connection)) => {
                    let refused_legacy = errors.iter().any(|failed| {
                        matches!(failed, (Variant::Legacy, HandshakeError::Refused(_)))
                    });
                    self.remember(variant, options, refused_legacy);
                    return Ok(connection);
                }
                Ok(Err(HandshakeError::Final(failure))) => {
                    return Err(self.connect_failure(failure));
                }
                Ok(Err(error)) => error,
                Err(_) => {
                    // The server may just be slow to start, so the modern era gets the rest of the
                    // time if nothing else works.
                    remaining.push_back(variant);
                    continue;
                }
            };
            errors.push((variant, error));
        }
        let failure = most_informative(errors).into_failure();
        Err(self.connect_failure(failure))
    }

    /// Returns the variants that the config allows, the most promising first.
    fn variants_to_try(&self, options: &ConnectOptions) -> Vec<Variant> {
        use Variant::{Legacy, Modern, Sse};
        let remote = self.connection.remote();
        let order = match *self.known_protocol.lock() {
            KnownProtocol::Sse => [Sse, Modern, Legacy],
            KnownProtocol::Legacy => [Legacy, Modern, Sse],
            // On stdio, `server/discover` crashes or stalls some legacy servers.
            KnownProtocol::Unknown if remote.is_none() => [Legacy, Modern, Sse],
            KnownProtocol::Modern if options.prefers_legacy => [Legacy, Modern, Sse],
            KnownProtocol::Unknown | KnownProtocol::Modern | KnownProtocol::ModernOnly => {
                [Modern, Legacy, Sse]
            }
        };
        // A stdio server has the same variants as a Streamable HTTP one.
        let kind = remote.map_or(Some(RemoteKind::Http), |remote| remote.kind);
        let is_allowed = |variant: &Variant| match variant {
            Modern => self.connection.protocol != Protocol::Legacy && kind != Some(RemoteKind::Sse),
            Legacy => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Sse),
            Sse => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Http),
        };
        order.into_iter().filter(is_allowed).collect()
    }

    /// Connects and shakes hands in one variant. Each attempt starts a process of its own, since
    /// some servers keep to the era of their first message.
    async fn attempt(
        self: &Arc<Self>,
        variant: Variant,
        options: &ConnectOptions,
    ) -> Result<ServerConnection, HandshakeError> {
        let channel = match &self.connection.endpoint {
            Endpoint::Program(program) => {
                child::spawn(self, program, options).map_err(HandshakeError::Final)?
            }
            Endpoint::Remote(remote) => {
                remote::channel(self, remote, options, variant).map_err(HandshakeError::Final)?
            }
        };
        let closer = channel.closing.clone().drop_guard();
        if variant == Variant::Sse {
            remote::connect_sse(&channel)
                .await
                .map_err(|failure| HandshakeError::of(&channel, failure))?;
        }
        let negotiated = match variant {
            Variant::Modern => handshake::modern(&channel).await?,
            Variant::Legacy | Variant::Sse => {
                handshake::legacy(&channel, options.has_owner).await?
            }
        };
        if variant == Variant::Modern && options.serves_lists && negotiated.features.list_changes {
            watch::follow_lists(&channel, options.on_unsolicited.clone()).await;
        }
        Ok(ServerConnection {
            channel,
            negotiated,
            log_level: Mutex::default(),
            unsubscribing: Arc::default(),
            _closer: closer,
        })
    }

    /// Updates what is known of the server's protocol after a handshake in `variant` succeeded.
    fn remember(&self, variant: Variant, options: &ConnectOptions, refused_legacy: bool) {
        let mut known_protocol = self.known_protocol.lock();
        *known_protocol = match variant {
            Variant::Sse => KnownProtocol::Sse,
            Variant::Legacy if options.prefers_legacy => *known_protocol,
            Variant::Legacy => KnownProtocol::Legacy,
            Variant::Modern if refused_legacy || *known_protocol == KnownProtocol::ModernOnly => {
                KnownProtocol::ModernOnly
            }
            Variant::Modern => KnownProtocol::Modern,
        };
    }

    /// Turns a handshake's failure into the one that callers see. Whatever went wrong in the
    /// handshake, no caller's request was sent.
    fn connect_failure(&self, failure: Failure) -> Failure {
        let is_specific = matches!(
            failure.code,
            FailureCode::AuthRequired | FailureCode::RateLimited
        );
        let code = if is_specific {
            failure.code
        } else {
            FailureCode::ServerUnavailable
        };
        Failure {
            retry_after: failure.retry_after,
            ..Failure::not_sent(code, self.redact(&failure.cause))
        }
    }

    /// Masks secrets and escapes control characters in a server's text, so that the text can be
    /// logged and shown.
    pub fn redact(&self, text: &str) -> String {
        printable(&self.secrets.redact(text))
    }
}

/// Chooses which error to report when every attempt has failed.
///
/// A refusal may only mean that the era was wrong, so a handshake that broke off says more. Among
/// errors of one kind, the legacy era's is the plainest.
fn most_informative(errors: Vec<(Variant, HandshakeError)>) -> HandshakeError {
    let best = errors.into_iter().min_by_key(|(variant, error)| {
        let is_refusal = matches!(error, HandshakeError::Refused(_));
        (is_refusal, *variant != Variant::Legacy)
    });
    let (_, error) = best.expect("there is always an attempt");
    error
}
