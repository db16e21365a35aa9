//! What a message to a remote server carries on its caller's behalf.

use std::sync::Arc;

use http::HeaderMap;

use super::FilledEntry;

/// These travel with a request, and with its cancellation and the answers to its questions. Two
/// requests on one session may have different rights, even if both are one user's.
///
/// The default is for the session's own upkeep, such as its handshake and its pings.
#[derive(Clone, Default)]
pub struct Credentials {
    /// They replace the session's own headers of the same names.
    pub headers: HeaderMap,
    /// Set if the server has an entry for each caller. It holds the caller's OAuth tokens.
    pub entry: Option<Arc<FilledEntry>>,
}
