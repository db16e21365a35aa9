//! Session keys, which decide which callers share a session.

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use crate::backend::{FilledEntry, ForwardedHeaders, ScopeNames, ValuesDigest};
use crate::caller::{CallerId, DEFAULT, Owner, Window};
use crate::config::Isolation;
use crate::wire::Json;

/// The parts of a caller's identity that separate its sessions from other callers' sessions. A part
/// is `None` if its name is `default` or if the server's `isolation` ignores it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    /// Tenants share no session, whatever `isolation` says.
    tenant: Option<Arc<str>>,
    profile: Option<Arc<str>>,
    user: Option<Arc<str>>,
    thread: Option<Arc<str>>,
    pub client: Option<u128>,
    /// The folder of the windows that it is for.
    pub project: Option<Arc<Path>>,
}

impl Scope {
    pub fn of(caller: &CallerId, isolation: Isolation) -> Self {
        let part = |name: &Arc<str>, min_isolation: Isolation| {
            let is_distinct = isolation >= min_isolation && &**name != DEFAULT;
            is_distinct.then(|| name.clone())
        };
        // A window is to its servers what a thread is to a platform's.
        let window = caller
            .window
            .as_ref()
            .filter(|_| isolation > Isolation::Shared);
        let least_for_client = if window.is_some() {
            Isolation::Thread
        } else {
            Isolation::Client
        };
        Self {
            project: window.map(|window| window.folder.clone()),
            tenant: caller.tenant.clone(),
            profile: part(&caller.profile, Isolation::User),
            user: part(&caller.user, Isolation::User),
            thread: part(&caller.thread, Isolation::Thread),
            client: caller.client.filter(|_| isolation >= least_for_client),
        }
    }

    pub fn of_profile(profile: &Arc<str>, tenant: Option<Arc<str>>) -> Self {
        Self {
            tenant,
            profile: Some(profile.clone()),
            ..Self::default()
        }
    }

    /// This scope, in the profile of `outer` if that has one.
    pub fn within(mut self, outer: &Self) -> Self {
        if outer.profile.is_some() {
            self.profile.clone_from(&outer.profile);
        }
        self
    }

    /// The name `default`, without an allocation.
    pub fn default_name() -> Arc<str> {
        static NAME: LazyLock<Arc<str>> = LazyLock::new(|| DEFAULT.into());
        NAME.clone()
    }

    pub(super) fn names(&self) -> ScopeNames {
        ScopeNames {
            tenant: self.tenant().map(String::from),
            profile: self.profile().into(),
            user: self.user().into(),
            thread: self.thread().into(),
        }
    }

    /// The user that the scope's sessions count against.
    pub fn owner(&self) -> Owner {
        Owner {
            tenant: self.tenant.clone(),
            user: self.user.clone().unwrap_or_else(Self::default_name),
        }
    }

    /// False if the scope is another user's.
    pub fn includes(&self, owner: &Owner) -> bool {
        self.tenant == owner.tenant && self.user.as_ref().is_none_or(|own| *own == owner.user)
    }

    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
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

/// Identifies a session in the pool, which holds at most one session for each key.
#[derive(Clone, Default)]
pub struct SessionKey {
    /// The upstream's id. It tells servers apart, and also tells a server's connection from the one
    /// that it had before a reload.
    pub upstream: u64,
    pub scope: Scope,
    /// A server that speaks both eras has a second session for legacy callers.
    pub is_for_legacy: bool,
    /// Set for a server that answers only to a caller's forwarded headers, so that nobody else gets
    /// this session.
    pub credentials: ForwardedHeaders,
    /// Set if the server's entry is filled in for each caller.
    pub entry: Option<Arc<FilledEntry>>,
    /// What the client has declared, if the scope is one client's.
    pub capabilities: Option<Json>,
    /// Whether what this session lists may be shown to everyone. It follows from the other fields.
    pub is_public: bool,
    /// Whose environment a new process gets. Keys that differ only in this are equal.
    pub window: Option<Arc<Window>>,
}

impl SessionKey {
    /// Whether the session is opened with something of its caller's own.
    pub fn is_personal(&self) -> bool {
        !self.credentials.is_empty() || self.entry.is_some()
    }

    /// Whether a session that was opened for nobody in particular would do for this key.
    pub fn can_use_warm_session(&self) -> bool {
        !self.is_public && !self.is_for_legacy && !self.is_personal() && self.window.is_none()
    }

    fn entry_digest(&self) -> Option<&ValuesDigest> {
        self.entry.as_ref().map(|entry| &entry.session_digest)
    }
}

impl PartialEq for SessionKey {
    fn eq(&self, other: &Self) -> bool {
        self.upstream == other.upstream
            && self.scope == other.scope
            && self.is_for_legacy == other.is_for_legacy
            && self.credentials == other.credentials
            && self.entry_digest() == other.entry_digest()
            && self.capabilities == other.capabilities
    }
}

impl Eq for SessionKey {}

impl Hash for SessionKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.upstream, &self.scope, self.is_for_legacy).hash(state);
        for (_, value) in &self.credentials {
            value.hash(state);
        }
        if let Some(digest) = self.entry_digest() {
            digest.hash(state);
        }
    }
}
