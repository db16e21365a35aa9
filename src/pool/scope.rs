//! What keys a session.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use crate::backend::{CallerId, ForwardedHeaders};
use crate::config::{DEFAULT, Isolation};

/// A part that is `default`, or that the server's `isolation` ignores, is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    profile: Option<Arc<str>>,
    user: Option<Arc<str>>,
    thread: Option<Arc<str>>,
    pub client: Option<u128>,
}

impl Scope {
    pub fn of(caller: &CallerId, isolation: Isolation) -> Self {
        let part =
            |name: &Arc<str>, from| (isolation >= from && &**name != DEFAULT).then(|| name.clone());
        Self {
            profile: part(&caller.profile, Isolation::User),
            user: part(&caller.user, Isolation::User),
            thread: part(&caller.thread, Isolation::Thread),
            client: caller.client.filter(|_| isolation == Isolation::Client),
        }
    }

    /// The name `default`, without an allocation.
    pub fn default_name() -> Arc<str> {
        static NAME: LazyLock<Arc<str>> = LazyLock::new(|| DEFAULT.into());
        NAME.clone()
    }

    pub fn profile(&self) -> &str {
        self.profile.as_deref().unwrap_or(DEFAULT)
    }

    pub fn user(&self) -> &str {
        self.user.as_deref().unwrap_or(DEFAULT)
    }

    pub fn thread(&self) -> &str {
        self.thread.as_deref().unwrap_or(DEFAULT)
    }
}

/// A place in the pool, which holds at most one session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SessionKey {
    /// Tells servers apart, and one server's connection from the one that it had before a reload.
    pub upstream: u64,
    pub scope: Scope,
    /// A server that speaks both eras has a second session for legacy callers.
    pub is_for_legacy: bool,
    /// Set for a server that answers only to a caller's own credentials, so that nobody else gets this session.
    pub credentials: ForwardedHeaders,
}

impl SessionKey {
    /// Whether what this session lists may be shown to everyone.
    pub fn is_public(&self) -> bool {
        self.scope == Scope::default() && self.credentials.is_empty()
    }
}

impl Eq for SessionKey {}

impl Hash for SessionKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.upstream, &self.scope, self.is_for_legacy).hash(state);
        self.credentials
            .iter()
            .for_each(|(_, value)| value.hash(state));
    }
}
