//! The state that outlives the process.
//!
//! [`Store`] has one part for each purpose, so that a module can be handed just the part that it
//! needs. A database provides those parts by implementing the traits in `traits.rs`.

mod error;
mod sqlite;
mod table;
mod traits;

use std::path::Path;
use std::sync::Arc;

pub use self::error::StoreError;
use self::sqlite::Sqlite;
pub use self::table::Table;
use self::traits::RecordKind;
pub use self::traits::{Coordinator, SecretStore};

#[derive(Clone)]
pub struct Store {
    /// The entries that were added through the admin API.
    pub servers: Table,
    /// Each server's last lists, which are served at start until the server has been asked.
    pub listings: Table,
    /// The tool definitions that an operator has approved.
    pub pins: Table,
    /// OAuth tokens.
    pub tokens: Table,
    pub secrets: Arc<dyn SecretStore>,
    pub coordinator: Arc<dyn Coordinator>,
}

impl Store {
    /// Opens the state of one config file.
    ///
    /// The proxy can serve without a store, so this never fails. A store that can't be opened
    /// refuses each use with the reason.
    pub fn open(folder: Option<&Path>, config: &Path) -> Self {
        Self::on(match folder {
            Some(folder) => Sqlite::open(folder, config),
            None => Sqlite::unavailable(StoreError::NoFolder),
        })
    }

    /// A store that keeps nothing, for trying an entry out.
    pub fn none() -> Self {
        Self::on(Sqlite::unavailable(StoreError::NotUsed))
    }

    fn on(database: Sqlite) -> Self {
        let database = Arc::new(database);
        let table = |kind| Table::new(database.clone(), kind);
        Self {
            servers: table(RecordKind::Servers),
            listings: table(RecordKind::Listings),
            pins: table(RecordKind::Pins),
            tokens: table(RecordKind::Tokens),
            secrets: database.clone(),
            coordinator: database,
        }
    }

    /// Why the store could not be opened, if it could not.
    pub fn error(&self) -> Option<StoreError> {
        self.coordinator.open_error()
    }
}
