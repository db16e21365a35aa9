//! Why the proxy answers a request by itself, and not with a server's reply.

use crate::wire::{Failure, Method, Object, Reply, RpcError};

/// A client's own text is cut to this many bytes before it is repeated or logged.
const MAX_QUOTED_BYTES: usize = 256;

pub enum RequestError {
    /// The request itself is at fault.
    Invalid(RpcError),
    /// The request is sound, but the proxy could not get the server's reply to it.
    Failed { server: String, failure: Failure },
}

impl RequestError {
    pub fn failed(server: &str, failure: Failure) -> Self {
        Self::Failed {
            server: server.into(),
            failure,
        }
    }

    pub fn into_reply(self, method: &Method) -> Reply {
        match self {
            Self::Invalid(error) => error.into(),
            Self::Failed { server, failure } => failure.reply(method, Some(&server), None),
        }
    }
}

impl From<RpcError> for RequestError {
    fn from(error: RpcError) -> Self {
        Self::Invalid(error)
    }
}

/// Like `RequestError`, where the server's name is known from elsewhere.
#[derive(Clone)]
pub enum CallError {
    /// The request itself is at fault. The client gets a JSON-RPC error.
    Invalid(RpcError),
    /// The proxy refused the call or lost it. The client gets a result that the model can read.
    Failed(Failure),
    /// A person has said no. A retry with the same idempotency key is told so, and doesn't ask again.
    Declined(Failure),
}

impl From<RpcError> for CallError {
    fn from(error: RpcError) -> Self {
        Self::Invalid(error)
    }
}

impl From<Failure> for CallError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Reads a parameter that must be a string.
pub fn text_param(params: &Object, key: &str) -> Result<String, RpcError> {
    let missing = || RpcError::invalid_params(format!("params.{key} must be a string."));
    params.str(key).map(String::from).ok_or_else(missing)
}

/// Cuts a client's own text to a length that is safe to repeat or log.
pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)]
}
