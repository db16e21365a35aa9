//! Opens links to one server, finding out how it speaks and remembering that.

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

/// A legacy server may never answer `server/discover`, so with other eras left to try, it gets only so long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// What all links share.
pub struct BackendServices {
    pub http_client: Arc<HttpClient>,
    pub store: Store,
    /// Shutdown waits for these, which end the processes and remote sessions.
    pub tasks: TaskTracker,
    pub memory: Arc<MemoryBudget>,
}

impl BackendServices {
    pub fn new(http_client: Arc<HttpClient>, store: Store) -> Arc<Self> {
        Arc::new(Self {
            http_client,
            store,
            tasks: TaskTracker::new(),
            memory: MemoryBudget::for_each(0),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Workspace {
    pub folder: PathBuf,
    pub temp: PathBuf,
}

/// What one link is opened for.
pub struct ConnectOptions {
    /// Tried first, on a server that may speak both.
    pub prefers_legacy: bool,
    /// Whether it belongs to one client, and so may be asked for that client's roots.
    pub has_owner: bool,
    /// Whether the shared lists come from it, so that it must hear of their changes.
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
    /// And perhaps the legacy era too.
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

pub struct Connector {
    pub name: String,
    pub connection: ConnectionConfig,
    pub secrets: Redactor,
    pub tokens: Option<Arc<Tokens>>,
    pub stderr: Tail,
    pub speaks: Mutex<KnownProtocol>,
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
        let (store, http_client) = (services.store.clone(), services.http_client.clone());
        let tokens = connection
            .remote()
            .and_then(|remote| Tokens::new(name, remote, store, http_client));
        let (stderr, speaks, share) = Default::default();
        Arc::new(Self {
            name: name.into(),
            connection,
            secrets,
            tokens,
            stderr,
            speaks,
            share,
            services,
        })
    }

    /// Whether legacy callers should get links of their own, so that the server treats them as it would directly.
    pub fn may_speak_both(&self) -> bool {
        self.connection.protocol == Protocol::Auto
            && self.connection.remote().is_some()
            && *self.speaks.lock() == KnownProtocol::Modern
    }

    /// Cancel safe: whatever was started is ended.
    pub async fn open(
        self: &Arc<Self>,
        options: &ConnectOptions,
    ) -> Result<ServerConnection, Failure> {
        let mut attempts = VecDeque::from(self.attempts(options));
        let mut errors: Vec<(Variant, HandshakeError)> = Vec::new();
        while let Some(variant) = attempts.pop_front() {
            let is_probe = variant == Variant::Modern && !attempts.is_empty();
            let timeout = if is_probe {
                PROBE_TIMEOUT.min(options.timeout / 3)
            } else {
                Duration::MAX
            };
            let error = match tokio::time::timeout(timeout, self.attempt(variant, options)).await {
                Ok(Ok(connection)) => {
                    let refused_legacy = errors
                        .iter()
                        .any(|it| matches!(it, (Variant::Legacy, HandshakeError::Refused(_))));
                    self.remember(variant, options, refused_legacy);
                    return Ok(connection);
                }
                Ok(Err(HandshakeError::Final(failure))) => return Err(self.shown(failure)),
                Ok(Err(error)) => error,
                Err(_) => {
                    // It may just be slow to start: the modern era gets the rest of the time if nothing else works.
                    attempts.push_back(variant);
                    continue;
                }
            };
            errors.push((variant, error));
        }
        // A refusal may only mean the wrong era; a break says more. Of refusals, the legacy era's is the plainest.
        let telling = errors.into_iter().min_by_key(|(variant, error)| {
            (
                matches!(error, HandshakeError::Refused(_)),
                *variant != Variant::Legacy,
            )
        });
        Err(self.shown(
            telling
                .expect("there is always an attempt")
                .1
                .into_failure(),
        ))
    }

    fn attempts(&self, options: &ConnectOptions) -> Vec<Variant> {
        use Variant::{Legacy, Modern, Sse};
        let remote = self.connection.remote();
        let order = match *self.speaks.lock() {
            KnownProtocol::Sse => [Sse, Modern, Legacy],
            KnownProtocol::Legacy => [Legacy, Modern, Sse],
            // On stdio, `server/discover` crashes or stalls some legacy servers.
            KnownProtocol::Unknown if remote.is_none() => [Legacy, Modern, Sse],
            KnownProtocol::Modern if options.prefers_legacy => [Legacy, Modern, Sse],
            KnownProtocol::Unknown | KnownProtocol::Modern | KnownProtocol::ModernOnly => {
                [Modern, Legacy, Sse]
            }
        };
        let kind = remote.map_or(Some(RemoteKind::Http), |remote| remote.kind);
        let is_allowed = |variant: &Variant| match variant {
            Modern => self.connection.protocol != Protocol::Legacy && kind != Some(RemoteKind::Sse),
            Legacy => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Sse),
            Sse => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Http),
        };
        order.into_iter().filter(is_allowed).collect()
    }

    /// Each attempt has a process of its own, since some servers keep to the era of their first message.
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
        let _closer = channel.closing.clone().drop_guard();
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
            _closer,
        })
    }

    fn remember(&self, variant: Variant, options: &ConnectOptions, refused_legacy: bool) {
        let mut speaks = self.speaks.lock();
        *speaks = match variant {
            Variant::Sse => KnownProtocol::Sse,
            Variant::Legacy if options.prefers_legacy => *speaks,
            Variant::Legacy => KnownProtocol::Legacy,
            Variant::Modern if refused_legacy || *speaks == KnownProtocol::ModernOnly => {
                KnownProtocol::ModernOnly
            }
            Variant::Modern => KnownProtocol::Modern,
        };
    }

    /// Whatever went wrong in a handshake, no caller's request was sent.
    fn shown(&self, failure: Failure) -> Failure {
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

    /// The server's own words, fit to be logged and shown.
    pub fn redact(&self, text: &str) -> String {
        printable(&self.secrets.redact(text))
    }
}
