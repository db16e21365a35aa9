//! What a client's bearer token proves, or why it proves nothing.

use std::sync::Arc;

/// What the id of a JWT's credential starts with.
pub(super) const JWT_ID_PREFIX: &str = "jwt:";

/// Who a client has proved to be, and which profiles the client may use.
#[derive(Clone, Debug, Default)]
pub struct Credential {
    /// Tells credentials apart without revealing them, and stays the same when a JWT is renewed.
    /// `None` when `auth` is off.
    pub id: Option<Arc<str>>,
    pub tenant: Option<Arc<str>>,
    /// `None` for an application's credential. An application may name its own users.
    pub user: Option<Arc<str>>,
    /// The profiles that the credential may use. `None` means all of them.
    pub(super) profiles: Option<Arc<[String]>>,
}

impl Credential {
    /// What a legacy client's session is tied to, beside its tenant. A tenant's keys for the same
    /// user are alike here, so that a session outlives the rotation of its key.
    pub fn session_holder(&self) -> Option<Arc<str>> {
        let is_key = |id: &Arc<str>| !id.starts_with(JWT_ID_PREFIX);
        match self.tenant.is_some() && self.id.as_ref().is_some_and(is_key) {
            true => (self.user.as_ref()).map(|user| format!("user:{user}").into()),
            false => self.id.clone(),
        }
    }

    /// Whether the credential may use `profile`.
    pub fn allows_profile(&self, profile: &str) -> bool {
        self.profiles
            .as_ref()
            .is_none_or(|profiles| profiles.iter().any(|name| name == profile))
    }
}

/// Why a request's bearer token was not accepted.
#[derive(Debug, thiserror::Error)]
pub enum Unauthorized {
    #[error("a bearer token is required")]
    Missing,
    #[error("the bearer token is not accepted: {0}")]
    Invalid(&'static str),
    #[error("the bearer token can't be checked, because the issuer's keys can't be fetched")]
    NoKeys,
}
