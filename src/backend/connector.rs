//! What all connections to one server share, and what each is opened with.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use super::endpoints::Endpoints;
use super::quick_losses::QuickLosses;
use super::router::UnsolicitedHandler;
use super::{Access, Launch};
use crate::auth::Tokens;
use crate::config::{ConnectionConfig, Protocol, Redactor, ServerConfig};
use crate::install::{InterimRun, Tree};
use crate::platform::process_limit::ProcessLimit;
use crate::sandbox::Caches;
use crate::scope::KeySlot;
use crate::services::Services;
use crate::telemetry::metrics::EndpointReport;
use crate::wire::{Era, Hello, Object, Share};

const STDERR_TAIL_LINES: usize = 30;
const QUOTED_STDERR_BYTES: usize = 800;

/// What one connection is opened for.
#[derive(Clone)]
pub struct ConnectOptions {
    pub key: KeySlot,
    /// `None` if callers share the connection.
    pub owner: Option<Arc<Hello>>,
    /// Whether all who could be told why its process has ended may read that process's stderr.
    pub shows_stderr: bool,
    pub launch: Arc<Launch>,
    /// What is run in place of the command's launcher.
    pub tree: Option<Arc<Tree>>,
    /// Kept for as long as the process runs.
    pub interim: Option<Arc<InterimRun>>,
    pub access: Option<Arc<Access>>,
    pub timeout: Duration,
    pub on_unsolicited: UnsolicitedHandler,
}

impl ConnectOptions {
    pub fn running(&self, tree: Option<Arc<Tree>>) -> Self {
        Self {
            tree,
            ..self.clone()
        }
    }

    /// Whether to try the legacy era first on a server that may speak both.
    pub(super) fn prefers_legacy(&self) -> bool {
        self.key.get().is_some_and(|key| key.is_for_legacy)
    }

    /// The roots with which the proxy answers for a project's clients, if no one of them owns the
    /// connection.
    pub(super) fn project_roots(&self) -> Option<Object> {
        let folder = self.launch.project.as_ref();
        let folder = folder.filter(|_| self.owner.is_none())?;
        let uri = Url::from_file_path(folder).ok()?;
        Some(Object::of(&json!({"roots": [{"uri": uri.as_str()}]})))
    }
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

/// The state that all connections to one server share.
pub struct Connector {
    pub name: String,
    pub connection: ConnectionConfig,
    secrets: Redactor,
    /// With `oauth.perUser`, these are never sent. Each user's are made from them.
    pub tokens: Option<Arc<Tokens>>,
    /// The last lines of all its processes.
    pub stderr: StderrTail,
    /// How many of its processes have ended unasked after their handshake, and how the last did.
    pub crashes: Mutex<Option<(u32, String)>>,
    pub known_protocol: Mutex<KnownProtocol>,
    pub sandbox_caches: Caches,
    pub processes: Arc<ProcessLimit>,
    /// Set if it is a remote server.
    pub(super) endpoints: Option<Arc<Endpoints>>,
    pub quick_losses: QuickLosses,
    /// The memory of this server's messages while they are being read.
    pub(super) share: Arc<Share>,
    pub(super) services: Arc<Services>,
}

impl Connector {
    pub fn new(
        config: &ServerConfig,
        connection: ConnectionConfig,
        services: Arc<Services>,
    ) -> Arc<Self> {
        let http_client = match connection.remote() {
            Some(remote) => services.http_client.for_server(remote),
            None => services.http_client.clone(),
        };
        let remote = connection.remote();
        Arc::new(Self {
            name: config.name.clone(),
            endpoints: remote.map(|remote| Endpoints::new(remote, http_client.clone())),
            quick_losses: QuickLosses::default(),
            connection,
            secrets: config.secrets.clone(),
            tokens: Tokens::new(config, services.store.tokens.clone(), http_client),
            stderr: StderrTail::default(),
            crashes: Mutex::default(),
            known_protocol: Mutex::default(),
            sandbox_caches: Caches::default(),
            processes: ProcessLimit::unlimited(),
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

    /// Whether it is known to be a modern remote server, which keeps nothing for a connection.
    pub fn is_sessionless(&self) -> bool {
        self.connection.remote().is_some()
            && (self.connection.protocol == Protocol::Modern
                || self.known_protocol.lock().era() == Some(Era::Modern))
    }

    /// Empty unless the server has several endpoints.
    pub fn report_endpoints(&self) -> Vec<EndpointReport> {
        self.endpoints.iter().flat_map(|it| it.report()).collect()
    }

    pub fn endpoint_warnings(&self) -> Vec<String> {
        let warnings = self.endpoints.iter().flat_map(|it| it.warnings());
        warnings.map(|it| self.mask_secrets(None, &it)).collect()
    }

    /// The OAuth tokens to send for a caller with this access.
    pub(super) fn tokens_for<'a>(&'a self, access: Option<&'a Access>) -> Option<&'a Arc<Tokens>> {
        access
            .and_then(|access| access.tokens.as_ref())
            .or(self.tokens.as_ref())
    }

    /// Masks the secrets of the entry and of its caller, and the OAuth token that is in use.
    pub(super) fn mask_secrets(&self, access: Option<&Access>, text: &str) -> String {
        self.secrets(access).redact(text)
    }

    pub fn secrets(&self, access: Option<&Access>) -> Redactor {
        let mut secrets = self.secrets.clone();
        secrets.extend(access.map(|access| access.secrets.clone()));
        secrets.extend(self.tokens_for(access).map(|tokens| tokens.redactor()));
        secrets
    }
}

/// The last lines of a stderr.
#[derive(Default)]
pub struct StderrTail(Mutex<VecDeque<String>>);

impl StderrTail {
    pub fn lines(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }

    /// As many of the last lines as fit in a failure's message. `None` if there are none.
    pub(super) fn quote(&self) -> Option<String> {
        let text = self.lines().join(" | ");
        let start = text.ceil_char_boundary(text.len().saturating_sub(QUOTED_STDERR_BYTES));
        let ellipsis = if start > 0 { "…" } else { "" };
        (!text.is_empty()).then(|| format!("{ellipsis}{}", &text[start..]))
    }

    pub(super) fn push(&self, line: String) {
        let mut lines = self.0.lock();
        if lines.len() == STDERR_TAIL_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}
