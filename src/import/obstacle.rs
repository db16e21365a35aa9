//! Why one of a client's entries can't be moved to the proxy.

use crate::config::UnreadableEntry;

/// Each message completes the sentence "It stays, because …".
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error(transparent)]
    Unreadable(#[from] UnreadableEntry),
    #[error("it is switched off")]
    Disabled,
    #[error("its client must start it itself, for `{key}`")]
    WatchedByClient { key: String },
    #[error("it has neither a command nor a URL")]
    NoEndpoint,
    #[error("the proxy has no transport {0:?}")]
    UnknownTransport(String),
    #[error("its client signs in to it, by `{key}`")]
    SignsIn { key: String },
    #[error("it is remote, and its client may hold a sign-in to it")]
    MayBeSignedIn,
    #[error("it prompts for a value")]
    Prompts,
    #[error("the proxy would expand its {0}, and its client may not")]
    AmbiguousVariable(String),
    #[error("only its client knows the variable {0:?}")]
    ClientsVariable(String),
}
