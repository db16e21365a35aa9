//! The error for a value that a key can't take.

/// Says what is wrong, and if possible what to write instead. It never repeats the value, which
/// could be a secret. The reader adds the key's path and its place in the file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(String);

impl From<String> for InvalidValue {
    fn from(explanation: String) -> Self {
        Self(explanation)
    }
}

impl From<&str> for InvalidValue {
    fn from(explanation: &str) -> Self {
        Self(explanation.into())
    }
}
