//! The state that outlives the process.
//!
//! [`Store`] has one part for each purpose, so that a module can be handed just the part that it
//! needs. A database provides those parts by implementing the traits in `traits.rs`.

pub mod calls;
mod changes;
mod cipher;
pub mod copy;
mod error;
mod key;
mod postgres;
mod rekey;
mod sqlite;
mod table;
#[cfg(test)]
mod tests;
mod traits;
mod users;

use std::path::Path;
use std::sync::Arc;

use self::calls::Calls;
pub use self::changes::{Change, ChangeReader};
use self::cipher::Cipher;
pub use self::cipher::StateKeys;
pub use self::error::StoreError;
use self::key::RecordKind;
use self::postgres::Postgres;
pub use self::postgres::leases;
use self::sqlite::{Sqlite, StateFile};
pub use self::table::Table;
pub use self::traits::CallKey;
use self::traits::Database;
use crate::config::{ServerConfig, StoreUrl};

#[derive(Clone)]
pub struct Store {
    /// The entries that were added through the admin API.
    pub servers: Table,
    /// The profiles that were added through the admin API.
    pub profiles: Table,
    /// Each server's last lists, which are served at start until the server has been asked.
    pub listings: Table,
    /// The embeddings of each server's tools.
    pub vectors: Table,
    /// The tool definitions that an operator has approved.
    pub pins: Table,
    /// OAuth tokens by server: those that everyone shares, and each user's own.
    pub tokens: Table,
    /// Each user's secrets.
    pub secrets: Table,
    /// The keys that every process using this state must agree on.
    pub keys: Table,
    /// The session that each caller has last used with each server.
    pub sessions: Table,
    /// The calls that each caller has been told to come back for.
    pub detached: Table,
    /// The servers that an operator has paused.
    pub pauses: Table,
    pub calls: Arc<Calls>,
    /// Only a database that several machines can reach has leases.
    pub leases: Option<leases::Leases>,
    vault: Vault,
}

/// A database, and the keys to what is encrypted in it.
#[derive(Clone)]
struct Vault {
    database: Arc<dyn Database>,
    cipher: Cipher,
}

/// Where a store keeps its rows.
#[derive(Clone, Copy)]
pub enum Location<'a> {
    /// In SQLite, in the state folder if there is one. A new state takes over that of a config
    /// that is gone, if it has records of one of these servers.
    Folder(Option<&'a Path>, &'a [Arc<ServerConfig>]),
    Postgres(&'a StoreUrl),
}

impl Store {
    /// Opens the state of one name. With `keys`, its secrets are encrypted.
    ///
    /// The proxy can serve without a store, so this never fails. A store that can't be opened
    /// refuses each use with the reason.
    pub async fn open(location: Location<'_>, state: &str, keys: Option<&StateKeys>) -> Self {
        let cipher = Cipher::new(keys);
        match location {
            Location::Folder(folder, servers) => Self::in_sqlite(folder.map(|folder| StateFile {
                servers: servers.into(),
                ..StateFile::new(folder, state, cipher)
            })),
            Location::Postgres(url) => {
                let database = Postgres::open(url, state, cipher.clone()).await;
                Self {
                    leases: Some(leases::Leases::new(database.clone())),
                    ..Self::on(database, cipher)
                }
            }
        }
    }

    fn in_sqlite(file: Option<StateFile>) -> Self {
        let cipher = file.as_ref().map(|file| file.cipher.clone());
        let database = match file {
            Some(file) => Sqlite::open(file),
            None => Sqlite::unavailable(StoreError::NoFolder),
        };
        let is_absent = database.is_absent();
        let mut store = Self::on(Arc::new(database), cipher.unwrap_or_default());
        // Keys and pauses that are in a file can't be done without, or a call could run twice, or
        // while it shouldn't. With no file, there are none from before.
        if is_absent {
            let in_memory = Self::on(Arc::new(Sqlite::in_memory()), Cipher::default());
            store.calls = in_memory.calls;
            store.pauses = in_memory.pauses;
        }
        store
    }

    /// A store that keeps nothing, for trying an entry out.
    pub fn none() -> Self {
        Self::on(
            Arc::new(Sqlite::unavailable(StoreError::NotUsed)),
            Cipher::default(),
        )
    }

    fn on(database: Arc<dyn Database>, cipher: Cipher) -> Self {
        let vault = Vault { database, cipher };
        let table = |kind| Table {
            vault: vault.clone(),
            kind,
            owner: String::new(),
        };
        Self {
            servers: table(RecordKind::Servers),
            profiles: table(RecordKind::Profiles),
            listings: table(RecordKind::Listings),
            vectors: table(RecordKind::Vectors),
            pins: table(RecordKind::Pins),
            tokens: table(RecordKind::Tokens),
            secrets: table(RecordKind::Secrets),
            keys: table(RecordKind::Keys),
            sessions: table(RecordKind::Sessions),
            detached: table(RecordKind::Detached),
            pauses: table(RecordKind::Pauses),
            calls: Arc::new(Calls::new(vault.clone())),
            leases: None,
            vault,
        }
    }

    /// Whether several machines can reach it.
    pub fn is_shared(&self) -> bool {
        self.leases.is_some()
    }

    /// Why the store could not be opened, if it could not.
    pub fn error(&self) -> Option<StoreError> {
        self.vault.database.open_error()
    }
}
