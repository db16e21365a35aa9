//! Opens links to one server, finding out how it speaks and remembering that.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

use super::handshake::{self, Miss};
use super::http::{self, Flavor};
use super::stderr::Tail;
use super::switchboard::Unprompted;
use super::{Forwarded, Link, child, watch};
use crate::auth::Tokens;
use crate::config::{Connection, Endpoint, Protocol, Redactor, RemoteKind};
use crate::store::Store;
use crate::telemetry::logs::printable;
use crate::web::Web;
use crate::wire::{Code, Era, Failure, Room, Share};

/// A legacy server may never answer `server/discover`, so with other eras left to try, it gets only so long.
const PROBE_PATIENCE: Duration = Duration::from_secs(10);

/// What all links share.
pub struct Environment {
    pub web: Arc<Web>,
    pub store: Store,
    /// Shutdown waits for these, which end the processes and remote sessions.
    pub tasks: TaskTracker,
    pub room: Arc<Room>,
}

impl Environment {
    pub fn new(web: Arc<Web>, store: Store) -> Arc<Self> {
        Arc::new(Self {
            web,
            store,
            tasks: TaskTracker::new(),
            room: Room::for_each(0),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Workspace {
    pub folder: PathBuf,
    pub temp: PathBuf,
}

/// What one link is opened for.
pub struct Purpose {
    /// Tried first, on a server that may speak both.
    pub prefers_legacy: bool,
    /// Whether it belongs to one client, and so may be asked for that client's roots.
    pub has_owner: bool,
    /// Whether the shared lists come from it, so that it must hear of their changes.
    pub serves_lists: bool,
    pub credentials: Forwarded,
    pub workspace: Option<Workspace>,
    pub patience: Duration,
    pub unprompted: Unprompted,
}

/// What is known of how a server speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Speaks {
    #[default]
    Unknown,
    Legacy,
    Sse,
    /// And perhaps the legacy era too.
    Modern,
    ModernOnly,
}

impl Speaks {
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
    pub connection: Connection,
    pub secrets: Redactor,
    pub tokens: Option<Arc<Tokens>>,
    pub stderr: Tail,
    pub speaks: Mutex<Speaks>,
    pub(super) share: Arc<Share>,
    pub(super) environment: Arc<Environment>,
}

impl Connector {
    pub fn new(
        name: &str,
        connection: Connection,
        secrets: Redactor,
        environment: Arc<Environment>,
    ) -> Arc<Self> {
        let (store, web) = (environment.store.clone(), environment.web.clone());
        let tokens = connection
            .remote()
            .and_then(|remote| Tokens::new(name, remote, store, web));
        let (stderr, speaks, share) = Default::default();
        Arc::new(Self {
            name: name.into(),
            connection,
            secrets,
            tokens,
            stderr,
            speaks,
            share,
            environment,
        })
    }

    /// Whether legacy callers should get links of their own, so that the server treats them as it would directly.
    pub fn may_speak_both(&self) -> bool {
        self.connection.protocol == Protocol::Auto
            && self.connection.remote().is_some()
            && *self.speaks.lock() == Speaks::Modern
    }

    /// Cancel safe: whatever was started is ended.
    pub async fn open(self: &Arc<Self>, purpose: &Purpose) -> Result<Link, Failure> {
        let mut attempts = VecDeque::from(self.attempts(purpose));
        let mut misses: Vec<(Flavor, Miss)> = Vec::new();
        while let Some(flavor) = attempts.pop_front() {
            let is_probe = flavor == Flavor::Modern && !attempts.is_empty();
            let patience = if is_probe {
                PROBE_PATIENCE.min(purpose.patience / 3)
            } else {
                Duration::MAX
            };
            let miss = match tokio::time::timeout(patience, self.attempt(flavor, purpose)).await {
                Ok(Ok(link)) => {
                    let refused_legacy = misses
                        .iter()
                        .any(|it| matches!(it, (Flavor::Legacy, Miss::Refused(_))));
                    self.remember(flavor, purpose, refused_legacy);
                    return Ok(link);
                }
                Ok(Err(Miss::Final(failure))) => return Err(self.shown(failure)),
                Ok(Err(miss)) => miss,
                Err(_) => {
                    // It may just be slow to start: the modern era gets the rest of the time if nothing else works.
                    attempts.push_back(flavor);
                    continue;
                }
            };
            misses.push((flavor, miss));
        }
        // A refusal may only mean the wrong era; a break says more. Of refusals, the legacy era's is the plainest.
        let telling = misses.into_iter().min_by_key(|(flavor, miss)| {
            (matches!(miss, Miss::Refused(_)), *flavor != Flavor::Legacy)
        });
        Err(self.shown(
            telling
                .expect("there is always an attempt")
                .1
                .into_failure(),
        ))
    }

    fn attempts(&self, purpose: &Purpose) -> Vec<Flavor> {
        use Flavor::{Legacy, Modern, Sse};
        let remote = self.connection.remote();
        let order = match *self.speaks.lock() {
            Speaks::Sse => [Sse, Modern, Legacy],
            Speaks::Legacy => [Legacy, Modern, Sse],
            // On stdio, `server/discover` crashes or stalls some legacy servers.
            Speaks::Unknown if remote.is_none() => [Legacy, Modern, Sse],
            Speaks::Modern if purpose.prefers_legacy => [Legacy, Modern, Sse],
            Speaks::Unknown | Speaks::Modern | Speaks::ModernOnly => [Modern, Legacy, Sse],
        };
        let kind = remote.map_or(Some(RemoteKind::Http), |remote| remote.kind);
        let is_allowed = |flavor: &Flavor| match flavor {
            Modern => self.connection.protocol != Protocol::Legacy && kind != Some(RemoteKind::Sse),
            Legacy => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Sse),
            Sse => self.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Http),
        };
        order.into_iter().filter(is_allowed).collect()
    }

    /// Each attempt has a process of its own, since some servers keep to the era of their first message.
    async fn attempt(self: &Arc<Self>, flavor: Flavor, purpose: &Purpose) -> Result<Link, Miss> {
        let channel = match &self.connection.endpoint {
            Endpoint::Program(program) => {
                child::spawn(self, program, purpose).map_err(Miss::Final)?
            }
            Endpoint::Remote(remote) => {
                http::channel(self, remote, purpose, flavor).map_err(Miss::Final)?
            }
        };
        let _closer = channel.closing.clone().drop_guard();
        if flavor == Flavor::Sse {
            http::connect_sse(&channel)
                .await
                .map_err(|failure| Miss::of(&channel, failure))?;
        }
        let terms = match flavor {
            Flavor::Modern => handshake::modern(&channel).await?,
            Flavor::Legacy | Flavor::Sse => handshake::legacy(&channel, purpose.has_owner).await?,
        };
        if flavor == Flavor::Modern && purpose.serves_lists && terms.features.list_changes {
            watch::follow_lists(&channel, purpose.unprompted.clone()).await;
        }
        Ok(Link {
            channel,
            terms,
            log_level: Mutex::default(),
            unsubscribing: Arc::default(),
            _closer,
        })
    }

    fn remember(&self, flavor: Flavor, purpose: &Purpose, refused_legacy: bool) {
        let mut speaks = self.speaks.lock();
        *speaks = match flavor {
            Flavor::Sse => Speaks::Sse,
            Flavor::Legacy if purpose.prefers_legacy => *speaks,
            Flavor::Legacy => Speaks::Legacy,
            Flavor::Modern if refused_legacy || *speaks == Speaks::ModernOnly => Speaks::ModernOnly,
            Flavor::Modern => Speaks::Modern,
        };
    }

    /// Whatever went wrong in a handshake, no caller's request was sent.
    fn shown(&self, failure: Failure) -> Failure {
        let is_specific = matches!(failure.code, Code::AuthRequired | Code::RateLimited);
        let code = if is_specific {
            failure.code
        } else {
            Code::ServerUnavailable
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
