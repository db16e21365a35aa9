//! Whom a request is from.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// The profile, user and thread of a caller that names none.
pub const DEFAULT: &str = "default";

/// The longest name of a tenant, a user or a thread.
pub const MAX_NAME_BYTES: usize = 256;

/// Tells callers apart, and says nothing else about them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallerId {
    /// Names the key or JWT subject that the caller signed in with. `None` without `auth`.
    pub credential: Option<Arc<str>>,
    /// Comes only from the credential, so a caller can't choose it.
    pub tenant: Option<Arc<str>>,
    pub profile: Arc<str>,
    pub user: Arc<str>,
    pub thread: Arc<str>,
    /// Each legacy client is a caller of its own.
    pub client: Option<u128>,
    /// Set for a caller who is served just this server, under the server's own names.
    pub only_server: Option<Arc<str>>,
    pub window: Option<Arc<Window>>,
}

/// A client application that has attached to the background proxy. Its servers run in its folder
/// and with its environment, as if it had started them itself.
pub struct Window {
    /// The id of its client.
    pub id: u128,
    /// Stays the same when it attaches to the next background proxy.
    pub lasting_id: u64,
    pub account_name: Arc<str>,
    pub folder: Arc<Path>,
    pub environment: BTreeMap<String, String>,
    /// A command, such as `call`, uses the sessions of the windows in its folder if there are any.
    pub is_command: bool,
    /// A little less than how long its client waits for a call, if that is limited.
    pub detach_after: Option<Duration>,
}

impl Window {
    /// All windows are one user's, but each answers for its own unread messages.
    pub fn account(&self) -> Owner {
        Owner {
            tenant: None,
            user: self.account_name.clone(),
        }
    }
}

impl PartialEq for Window {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Window {}

impl Hash for Window {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// The environment is left out, because it holds secrets.
impl fmt::Debug for Window {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "a window in {}", self.folder.display())
    }
}

/// `None` for the users outside of any tenant, who count as one tenant when room is shared.
pub type Tenant = Option<Arc<str>>;

/// The user that a session, a place in a queue, a secret or a stored result belongs to. Users of one
/// name in two tenants are two owners.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    pub tenant: Tenant,
    pub user: Arc<str>,
}

impl Owner {
    /// From `user`, or `tenant/user`.
    #[cfg(test)]
    pub fn user(name: impl Into<Arc<str>>) -> Self {
        let name = name.into();
        let (tenant, user) = name.split_once('/').unzip();
        Self {
            tenant: tenant.map(Arc::from),
            user: user.unwrap_or(&name).into(),
        }
    }

    /// False for the callers who name no user. They can't be told apart, so they have no secrets
    /// and no sign-ins.
    pub fn is_named(&self) -> bool {
        &*self.user != DEFAULT
    }
}

/// Whom an operator has asked to forget.
#[derive(Clone, Debug, PartialEq)]
pub enum Users {
    One(Owner),
    OfTenant(Arc<str>),
}

impl Users {
    pub fn include(&self, owner: &Owner) -> bool {
        match self {
            Self::One(user) => user == owner,
            Self::OfTenant(tenant) => owner.tenant.as_ref() == Some(tenant),
        }
    }
}

/// Something in memory that holds data of users. `relay::user_data` has the list of them all.
pub trait UserData {
    /// Drops all that is theirs.
    fn forget(&self, users: &Users);

    /// Drops what has expired. This is called every few seconds.
    fn sweep(&self) {}
}

impl CallerId {
    pub fn owner(&self) -> Owner {
        Owner {
            tenant: self.tenant.clone(),
            user: self.user.clone(),
        }
    }

    /// Whether it names a user or a thread, by which it is known in any session.
    pub fn is_named(&self) -> bool {
        &*self.user != DEFAULT || &*self.thread != DEFAULT
    }

    /// Whom its requests in flight and their memory count against.
    pub fn account(&self) -> Owner {
        let window = self.window.as_ref();
        window.map_or_else(|| self.owner(), |it| it.account())
    }

    /// The id under which to keep state that outlives one client's session.
    pub fn without_client(&self) -> Self {
        Self {
            client: None,
            ..self.clone()
        }
    }

    /// The associated data that makes a sealed value open only for this credential and scope.
    ///
    /// It is part of the format of task ids.
    pub fn binding(&self, purpose: &str) -> String {
        let mut parts = serde_json::json!([
            purpose,
            self.credential,
            self.profile,
            self.user,
            self.thread
        ]);
        if let Some(tenant) = &self.tenant {
            parts = serde_json::json!([tenant, parts]);
        }
        parts.to_string()
    }
}

#[cfg(test)]
impl CallerId {
    pub fn for_test(user: &str) -> Self {
        let Owner { tenant, user } = Owner::user(user);
        Self {
            credential: None,
            tenant,
            profile: "default".into(),
            user,
            thread: "default".into(),
            client: None,
            only_server: None,
            window: None,
        }
    }
}
