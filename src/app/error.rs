//! Why the proxy can't start, or can't take a new config.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::config::{ConfigError, ExposureError, InvalidValue};
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum AppError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Exposure(#[from] ExposureError),
    #[error(transparent)]
    State(StoreError),
    #[error("MCP_SIDECAR_STORE: {0}")]
    StoreUrl(InvalidValue),
    #[error("sidecar.auditLog: can't open {}: {error}", .path.display())]
    AuditLog { path: PathBuf, error: io::Error },
    #[error(
        "can't listen on {address}: {error}; is another proxy running? Choose another address \
         with {flag}"
    )]
    Bind {
        address: SocketAddr,
        flag: &'static str,
        error: io::Error,
    },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl AppError {
    /// Whether the remedy is to change the config or the environment.
    pub fn is_in_config(&self) -> bool {
        matches!(
            self,
            Self::Config(_)
                | Self::Exposure(_)
                | Self::State(_)
                | Self::StoreUrl(_)
                | Self::AuditLog { .. }
        )
    }
}
