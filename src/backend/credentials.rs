//! What a message to a server carries on its caller's behalf.

use std::sync::Arc;

use http::HeaderMap;

use crate::auth::Tokens;
use crate::caller::Owner;
use crate::config::Redactor;
use crate::scope::Scope;

/// A caller's own means of reaching a server.
#[derive(Clone)]
pub struct Access {
    /// They replace the configured headers of the same names.
    pub headers: HeaderMap,
    /// Set if each user has OAuth tokens of her own.
    pub tokens: Option<Arc<Tokens>>,
    /// The caller's secrets that the server is given, in headers or in any other way.
    pub secrets: Redactor,
}

/// These travel with a request, and with its cancellation and the answers to its questions. Two
/// requests on one session may have different rights, even if both are one user's.
///
/// The default is for the session's own upkeep, such as its handshake and its pings.
#[derive(Clone, Default)]
pub struct Credentials {
    /// They replace any other headers of the same names.
    pub headers: HeaderMap,
    pub access: Option<Arc<Access>>,
    /// Whose cookies it carries, if several scopes share the connection.
    pub scope: Option<Arc<Scope>>,
}

impl Credentials {
    /// Whom what the connection keeps for these requests counts against.
    pub fn owner(&self) -> Owner {
        self.scope.as_deref().unwrap_or(&Scope::default()).owner()
    }
}
