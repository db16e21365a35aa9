//! The caller behind a request, as far as a connection needs to know.

use std::sync::Weak;
use std::time::Duration;

use crate::caller::CallerId;

/// What the router needs to pass a server's messages on to the caller behind a request.
pub struct CallerContext {
    pub id: CallerId,
    /// How long the request may live on at the server once it is abandoned.
    pub linger: Duration,
    pub audience: Audience,
}

/// Who would receive a server request that is passed on with a caller's request.
pub enum Audience {
    Nobody,
    Caller,
    /// Callers that join and leave while the request runs. Each holds a strong reference to this
    /// value, and the request itself holds one more.
    Waiters(Weak<()>),
}

impl Audience {
    /// Whether anyone would receive a server request now.
    pub fn is_present(&self) -> bool {
        match self {
            Self::Nobody => false,
            Self::Caller => true,
            Self::Waiters(presence) => presence.strong_count() > 1,
        }
    }
}
