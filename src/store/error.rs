//! Why the store can't be used.

use std::error::Error;
use std::io;
use std::sync::Arc;

use crate::config::explain_tls_error;

/// It can be cloned because a store that failed to open gives the same error to every user.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the state store is unavailable: there is no home folder; give --state-dir")]
    NoFolder,
    #[error("the state store is unavailable: it is not used here")]
    NotUsed,
    #[error(
        "`state rekey` has not finished. Set MCP_SIDECAR_STATE_KEY and MCP_SIDECAR_PREVIOUS_STATE_KEY as they \
         were for it, and run it again"
    )]
    UnfinishedRekey,
    #[error("the state store is unavailable: {place}: {cause}")]
    Open { place: String, cause: Arc<Cause> },
    #[error("the state store is unavailable: {0}")]
    Access(Arc<Cause>),
}

impl StoreError {
    /// Whether the state is there, but this process lacks its key or can't tell which it is.
    pub fn needs_operator(&self) -> bool {
        let Self::Open { cause, .. } = self else {
            return false;
        };
        matches!(
            **cause,
            Cause::NoKey | Cause::WrongKey | Cause::SeveralOrphans(_)
        )
    }

    /// Whether the file could not be opened only for now: another process has it locked, or its
    /// disk is full or failing.
    pub fn may_pass(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        use rusqlite::ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, SystemIoFailure};
        let Self::Open { cause, .. } = self else {
            return false;
        };
        match &**cause {
            Cause::Io(error) => matches!(error.kind(), QuotaExceeded | StorageFull),
            Cause::Sqlite(error) => matches!(
                error.sqlite_error_code(),
                Some(CannotOpen | DatabaseBusy | DiskFull | SystemIoFailure)
            ),
            _ => false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("{0}")]
    Postgres(String),
    #[error("it did not answer in time")]
    Timeout,
    /// serde's own message is not shown, because it could quote a token.
    #[error("a record is not in the expected format")]
    Format(#[from] serde_json::Error),
    #[error("the file is corrupt; move it away to start afresh")]
    Corrupt,
    #[error("its format ({0}) is from a newer mcp-sidecar; upgrade to use it")]
    NewerFormat(u32),
    #[error("it is encrypted; set MCP_SIDECAR_STATE_KEY to its key")]
    NoKey,
    #[error(
        "MCP_SIDECAR_STATE_KEY is not the key that it was encrypted with, nor is MCP_SIDECAR_PREVIOUS_STATE_KEY; nothing was changed"
    )]
    WrongKey,
    #[error(
        "several configs that are gone have left a state with this config's servers. To go on with \
         one, run one of these with the same --config and --state-dir:{}\n\
         To start afresh, set `sidecar.stateName`",
        copy_commands(.0)
    )]
    SeveralOrphans(Vec<String>),
    #[error("another write in its transaction failed")]
    RolledBack,
    #[error("its thread has ended")]
    ThreadEnded,
}

fn copy_commands(states: &[String]) -> String {
    let command = |state: &String| {
        format!(
            "\n  mcp-sidecar state copy --from {}",
            shell_words::quote(state)
        )
    };
    states.iter().map(command).collect()
}

impl<E: Into<Cause>> From<E> for StoreError {
    fn from(error: E) -> Self {
        Self::Access(Arc::new(error.into()))
    }
}

/// A database error's detail is left out, because it may quote a row.
impl From<tokio_postgres::Error> for Cause {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Postgres(match (error.as_db_error(), error.source()) {
            (Some(reported), _) => reported.message().into(),
            (None, Some(cause)) => format!("{error}: {}", explain_tls_error(cause)),
            (None, None) => error.to_string(),
        })
    }
}
