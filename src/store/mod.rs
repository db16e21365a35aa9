//! The state that outlives the process.
//!
//! [`Store`] has one part for each purpose, so that a module can be handed just the part that it
//! needs. A database provides those parts by implementing the traits in `traits.rs`.

pub mod calls;
mod cipher;
mod error;
mod key;
mod sqlite;
mod table;
mod traits;

use std::path::Path;
use std::sync::Arc;

use self::calls::Calls;
use self::cipher::Cipher;
pub use self::error::StoreError;
use self::key::RecordKind;
use self::sqlite::Sqlite;
pub use self::table::Table;
pub use self::traits::{CallKey, Coordinator};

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
    pub calls: Arc<Calls>,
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
        let database = Arc::new(database);
        // Keys that are in a file can't be done without, or a call could run twice. With no file,
        // there are none from before.
        let calls = match database.is_absent() {
            true => Calls::new(Arc::new(Sqlite::in_memory()), Cipher::default(), true),
            false => Calls::new(database.clone(), cipher.clone(), false),
        };
        Self::on(database, &cipher, calls)
    }

    /// A store that keeps nothing, for trying an entry out.
    pub fn none() -> Self {
        let database = Arc::new(Sqlite::unavailable(StoreError::NotUsed));
        let calls = Calls::new(database.clone(), Cipher::default(), false);
        Self::on(database, &Cipher::default(), calls)
    }

    fn on(database: Arc<Sqlite>, cipher: &Cipher, calls: Calls) -> Self {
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
            calls: Arc::new(calls),
            coordinator: database,
        }
    }

    /// Why the store could not be opened, if it could not.
    pub fn error(&self) -> Option<StoreError> {
        self.coordinator.open_error()
    }
}
