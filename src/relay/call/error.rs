//! Why a tool call ends without a server's reply.

use crate::wire::{Failure, RpcError};

pub enum CallError {
    /// The request itself is at fault. The client gets a JSON-RPC error.
    Invalid(RpcError),
    /// The proxy refused the call or lost it. The client gets a result that the model can read.
    Failed(Failure),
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
