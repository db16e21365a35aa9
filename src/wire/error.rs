//! JSON-RPC errors: those that the proxy sends, and those that it is sent.

use std::borrow::Cow;

use rmcp::model::{ErrorCode, ErrorData};

/// An error with which the proxy refuses a request that is itself at fault.
#[derive(Clone, Debug)]
pub struct RpcError(pub(super) Box<ErrorData>);

impl RpcError {
    pub fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        ErrorData::new(code, message, None).into()
    }

    pub fn invalid_params(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorCode::INVALID_PARAMS, message)
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn header_mismatch(header: &str) -> Self {
        let message = format!("Header mismatch: {header} is missing or differs from the body.");
        Self::new(ErrorCode::HEADER_MISMATCH, message)
    }
}

impl From<ErrorData> for RpcError {
    fn from(error: ErrorData) -> Self {
        Self(Box::new(error))
    }
}

/// The error with which a server or a client has answered, cut to a length that can be shown.
#[derive(Debug, thiserror::Error)]
#[error("{message} (error {code})")]
pub struct PeerError {
    pub(super) code: i64,
    pub(super) message: String,
}
