//! Whom a request is from.

use std::sync::Arc;

/// The longest name of a user or a thread.
pub const MAX_NAME_BYTES: usize = 256;

/// Tells callers apart, and says nothing else about them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallerId {
    /// Names the key or JWT subject that the caller signed in with. `None` without `auth`.
    pub credential: Option<Arc<str>>,
    pub profile: Arc<str>,
    pub user: Arc<str>,
    pub thread: Arc<str>,
    /// Each legacy client is a caller of its own.
    pub client: Option<u128>,
}

/// The user that a session, a place in a queue or a stored result is counted against.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner(Arc<str>);

impl Owner {
    pub fn user(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

impl CallerId {
    pub fn owner(&self) -> Owner {
        Owner::user(self.user.clone())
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
        let parts = serde_json::json!([
            purpose,
            self.credential,
            self.profile,
            self.user,
            self.thread
        ]);
        parts.to_string()
    }
}

#[cfg(test)]
impl CallerId {
    pub fn for_test(user: &str) -> Self {
        Self {
            credential: None,
            profile: "default".into(),
            user: user.into(),
            thread: "default".into(),
            client: None,
        }
    }
}
