//! The state that outlives the process.
//!
//! [`Store`] has one part for each purpose, so that a module can be handed just the part that it
//! needs. A database provides those parts by implementing the traits in `traits.rs`.

mod cipher;
mod error;
mod key;
mod sqlite;
mod table;
mod traits;

use std::path::Path;
use std::sync::Arc;

use self::cipher::Cipher;
pub use self::error::StoreError;
use self::key::RecordKind;
use self::sqlite::Sqlite;
pub use self::table::Table;
pub use self::traits::Coordinator;

#[derive(Clone)]
pub struct Store {
    /// The entries that were added through the admin API.
    pub servers: Table,
    /// The profiles that were added through the admin API.
    pub profiles: Table,
    /// Each server's last lists, which are served at start until the server has been asked.
    pub listings: Table,
    /// The tool definitions that an operator has approved.
    pub pins: Table,
    /// OAuth tokens by server: those that everyone shares, and each user's own.
    pub tokens: Table,
    /// Each user's secrets.
    pub secrets: Table,
    /// The keys that every process using this state must agree on.
    pub keys: Table,
    pub coordinator: Arc<dyn Coordinator>,
}

impl Store {
    /// Opens the state of one config file. With a `state_key`, its secrets are encrypted.
    ///
    /// The proxy can serve without a store, so this never fails. A store that can't be opened
    /// refuses each use with the reason.
    pub fn open(folder: Option<&Path>, config: &Path, state_key: Option<&str>) -> Self {
        let cipher = Cipher::new(state_key);
        let database = match folder {
            Some(folder) => Sqlite::open(folder, config, cipher.clone()),
            None => Sqlite::unavailable(StoreError::NoFolder),
        };
        Self::on(database, &cipher)
    }

    /// A store that keeps nothing, for trying an entry out.
    pub fn none() -> Self {
        Self::on(Sqlite::unavailable(StoreError::NotUsed), &Cipher::default())
    }

    fn on(database: Sqlite, cipher: &Cipher) -> Self {
        let database = Arc::new(database);
        let table = |kind| Table {
            records: database.clone(),
            coordinator: database.clone(),
            cipher: cipher.clone(),
            kind,
            owner: String::new(),
        };
        Self {
            servers: table(RecordKind::Servers),
            profiles: table(RecordKind::Profiles),
            listings: table(RecordKind::Listings),
            pins: table(RecordKind::Pins),
            tokens: table(RecordKind::Tokens),
            secrets: table(RecordKind::Secrets),
            keys: table(RecordKind::Keys),
            coordinator: database,
        }
    }

    /// Why the store could not be opened, if it could not.
    pub fn error(&self) -> Option<StoreError> {
        self.coordinator.open_error()
    }
}
