//! What all connections to one server share, and what each is opened with.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use url::Url;

use super::router::UnsolicitedHandler;
use super::{FilledEntry, ForwardedHeaders};
use crate::auth::Tokens;
use crate::caller::{CallerId, Owner, Window};
use crate::config::{ConnectionConfig, Protocol, Redactor, ServerConfig};
use crate::http::client::HttpClient;
use crate::platform::process_limit::ProcessLimit;
use crate::sandbox::Caches;
use crate::services::Services;
use crate::wire::{Era, Failure, Json, Object, Share};

const STDERR_TAIL_LINES: usize = 30;

/// A scope's folder, and those in it that a stdio server's process uses.
#[derive(Clone, Debug)]
pub struct Workspace {
    pub folder: PathBuf,
    pub cwd: PathBuf,
    pub temp: PathBuf,
}

/// What one connection is opened for.
pub struct ConnectOptions {
    /// Whether to try the legacy era first on a server that may speak both.
    pub prefers_legacy: bool,
    /// What the client that owns the connection has declared. `None` if callers share it.
    pub owner_capabilities: Option<Json>,
    /// Whether lists come from this connection, so that it must follow their changes.
    pub serves_lists: bool,
    pub credentials: ForwardedHeaders,
    pub entry: Option<Arc<FilledEntry>>,
    /// `None` for a warm session.
    pub owner: Option<Owner>,
    pub workspace: Option<Workspace>,
    /// Whose environment a process gets, in place of the proxy's.
    pub window: Option<Arc<Window>>,
    /// The folder of the windows that the connection is for.
    pub project: Option<Arc<Path>>,
    pub timeout: Duration,
    pub on_unsolicited: UnsolicitedHandler,
    pub describe_scope: DescribeScope,
}

/// Whose session a process is. `None` while it is warm.
pub type DescribeScope = Arc<dyn Fn() -> Option<ScopeNames> + Send + Sync>;

pub struct ScopeNames {
    pub tenant: Option<String>,
    pub profile: String,
    pub user: String,
    pub thread: String,
}

impl ConnectOptions {
    /// The roots with which the proxy answers for a project's windows, if no one of them owns the
    /// connection.
    pub(super) fn project_roots(&self) -> Option<Object> {
        let folder = self
            .project
            .as_ref()
            .filter(|_| self.owner_capabilities.is_none())?;
        let uri = Url::from_file_path(folder).ok()?;
        Some(Object::of(
            &serde_json::json!({"roots": [{"uri": uri.as_str()}]}),
        ))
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
    pub state_name: String,
    pub connection: ConnectionConfig,
    secrets: Redactor,
    /// With `oauth.perUser`, these are never sent. Each user's are made from them.
    pub tokens: Option<Arc<Tokens>>,
    pub stderr: StderrTail,
    pub known_protocol: Mutex<KnownProtocol>,
    pub sandbox_caches: Caches,
    pub processes: Arc<ProcessLimit>,
    pub(super) http_client: Arc<HttpClient>,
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
        Arc::new(Self {
            name: config.name.clone(),
            state_name: config.state_name(),
            connection,
            secrets: config.secrets.clone(),
            tokens: Tokens::new(config, services.store.tokens.clone(), http_client.clone()),
            stderr: StderrTail::default(),
            known_protocol: Mutex::default(),
            sandbox_caches: Caches::default(),
            processes: ProcessLimit::unlimited(),
            http_client,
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

    /// Fills the entry in for a caller, whose request has these headers.
    pub async fn fill(
        &self,
        caller: &CallerId,
        headers: &HeaderMap,
    ) -> Result<Arc<FilledEntry>, Failure> {
        let user_tokens = self
            .tokens
            .as_deref()
            .filter(|tokens| tokens.settings().per_user);
        FilledEntry::new(
            &self.connection,
            user_tokens,
            &self.services,
            caller,
            headers,
        )
        .await
    }

    /// The OAuth tokens to send for a caller with this entry.
    pub(super) fn tokens_for<'a>(
        &'a self,
        entry: Option<&'a FilledEntry>,
    ) -> Option<&'a Arc<Tokens>> {
        entry
            .and_then(|entry| entry.tokens.as_ref())
            .or(self.tokens.as_ref())
    }

    /// Masks the secrets of the entry and of its caller, and the OAuth token that is in use.
    pub(super) fn mask_secrets(&self, entry: Option<&FilledEntry>, text: &str) -> String {
        self.secrets(entry).redact(text)
    }

    pub fn secrets(&self, entry: Option<&FilledEntry>) -> Redactor {
        let mut secrets = self.secrets.clone();
        secrets.extend(entry.map(|entry| entry.secrets.clone()));
        secrets.extend(self.tokens_for(entry).map(|tokens| tokens.redactor()));
        secrets
    }
}

/// The last lines on the stderr of all of a server's processes.
#[derive(Default)]
pub struct StderrTail(Mutex<VecDeque<String>>);

impl StderrTail {
    pub fn lines(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }

    pub(super) fn push(&self, line: String) {
        let mut lines = self.0.lock();
        if lines.len() == STDERR_TAIL_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}
