//! Session keys, which decide which callers share a session.

use std::sync::{Arc, LazyLock, OnceLock};

use crate::caller::{CallerId, DEFAULT, Owner};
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
}

impl Scope {
    pub fn of(caller: &CallerId, isolation: Isolation) -> Self {
        let part = |name: &Arc<str>, min_isolation: Isolation| {
            let is_distinct = isolation >= min_isolation && &**name != DEFAULT;
            is_distinct.then(|| name.clone())
        };
        Self {
            tenant: caller.tenant.clone(),
            profile: part(&caller.profile, Isolation::User),
            user: part(&caller.user, Isolation::User),
            thread: part(&caller.thread, Isolation::Thread),
            client: caller.client.filter(|_| isolation == Isolation::Client),
        }
    }

    pub fn of_profile(profile: &Arc<str>, tenant: Option<Arc<str>>) -> Self {
        Self {
            tenant,
            profile: Some(profile.clone()),
            ..Self::default()
        }
    }

    /// The scope of a client that names no user and no thread.
    pub fn of_client(profile: &Arc<str>, client: u128) -> Self {
        Self {
            profile: (&**profile != DEFAULT).then(|| profile.clone()),
            client: Some(client),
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

    /// A scope beside this one that no caller can be in, since no thread has an empty name.
    pub fn without_callers(&self) -> Self {
        Self {
            thread: Some("".into()),
            client: None,
            ..self.clone()
        }
    }

    pub fn has_callers(&self) -> bool {
        self.thread.as_deref() != Some("")
    }

    /// The name `default`, without an allocation.
    pub fn default_name() -> Arc<str> {
        static NAME: LazyLock<Arc<str>> = LazyLock::new(|| DEFAULT.into());
        NAME.clone()
    }

    /// The user that the scope's sessions count against.
    pub fn owner(&self) -> Owner {
        Owner {
            tenant: self.tenant.clone(),
            user: self.user.clone().unwrap_or_else(Self::default_name),
        }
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

    pub fn named_thread(&self) -> Option<Arc<str>> {
        self.thread.clone()
    }

    pub fn thread(&self) -> &str {
        self.thread.as_deref().unwrap_or(DEFAULT)
    }
}

/// Identifies a session in the pool, which holds one for each key unless its server is stateless.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct SessionKey {
    /// Stands for the server, and for all that the session is opened with.
    pub launch: u128,
    pub scope: Scope,
    /// A server that speaks both eras has a second session for legacy callers.
    pub is_for_legacy: bool,
    /// What the client has declared, if the scope is one client's and `launch` doesn't stand for that.
    pub capabilities: Option<Json>,
}

/// A session's key. A warm session has none until a scope takes it.
pub type KeySlot = Arc<OnceLock<SessionKey>>;
