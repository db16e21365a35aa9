//! The caller behind a request, as far as a link needs to know.

use std::sync::{Arc, Weak};
use std::time::Duration;

/// Tells callers apart, and says nothing else about them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallerId {
    pub credential: Option<Arc<str>>,
    pub profile: Arc<str>,
    pub user: Arc<str>,
    pub thread: Arc<str>,
    /// Each legacy client is a caller of its own.
    pub client: Option<u128>,
}

pub struct CallerContext {
    pub id: CallerId,
    /// How long the request may live on at the server once it is abandoned.
    pub linger: Duration,
    pub audience: Audience,
}

/// Who would hear a question that is passed on with a request.
pub enum Audience {
    Nobody,
    Caller,
    /// They come and go. Each holds a count of this, beside the one that the request holds itself.
    Waiters(Weak<()>),
}

impl Audience {
    pub(super) fn is_there(&self) -> bool {
        match self {
            Self::Nobody => false,
            Self::Caller => true,
            Self::Waiters(presence) => presence.strong_count() > 1,
        }
    }
}
