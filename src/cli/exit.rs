//! How a command fails.

use crate::app::AppError;

/// Why a command didn't succeed. The text is empty if the command has already printed why.
pub enum Exit {
    /// A call or a server failed.
    Failed(String),
    /// The usage or the config is bad.
    Misuse(String),
}

impl From<std::io::Error> for Exit {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<AppError> for Exit {
    fn from(error: AppError) -> Self {
        if error.is_in_config() {
            Self::Misuse(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}
