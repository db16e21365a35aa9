//! Follows the store's log of changes.
//!
//! This is the only way in which a change takes effect in a process's memory, whoever has made it.
//! So a process that was frozen or cut off catches up just by reading on.

use std::time::{Duration, SystemTime};

use super::key::{RecordKey, RecordKind, parse_owner, parse_users};
use super::traits::Revision;
use super::{Store, StoreError, Vault};
use crate::caller::{Owner, Users};

/// How long a change stays in the log.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const TRIM_INTERVAL: Duration = Duration::from_secs(3600);
const PAGE: u32 = 1000;

/// What is to be read from the store again.
#[derive(Debug, PartialEq)]
pub enum Change {
    /// The log can't tell: this reader is new, or has been away for longer than the log reaches.
    Everything,
    Servers,
    Profile(String),
    /// By the server's state name.
    Pins(String),
    Pauses,
    /// The session key, or the key that the state is under.
    Keys,
    /// A server's tokens, by its state name: a user's, or those that all share.
    Tokens(Option<Owner>, String),
    Secret(Owner, String),
    /// All that is in memory of them is to be dropped.
    Forgotten(Users),
}

/// One reader's place in the log.
pub struct ChangeReader {
    vault: Vault,
    /// The last change that was read, and when it was known to be the last.
    place: Option<(Revision, SystemTime)>,
    trimmed_at: SystemTime,
}

impl Store {
    pub fn change_reader(&self) -> ChangeReader {
        ChangeReader {
            // If there is no file, the pauses have a log in memory.
            vault: self.pauses.vault.clone(),
            place: None,
            trimmed_at: SystemTime::now() - TRIM_INTERVAL,
        }
    }

    /// Has every process forget these users, as soon as it reads the log.
    pub async fn log_forgotten(&self, users: &Users) -> Result<(), StoreError> {
        let key = RecordKey::of_forgotten(users);
        self.vault.database.log_change(key).await
    }
}

impl ChangeReader {
    /// The next changes, oldest first. There are none once the reader has caught up.
    pub async fn next(&mut self) -> Result<Vec<Change>, StoreError> {
        let (database, now) = (&self.vault.database, SystemTime::now());
        let age = |time| now.duration_since(time).unwrap_or_default();
        let Some((seen, _)) = self.place.filter(|&(_, at)| age(at) < RETENTION) else {
            let latest = database.latest_revision().await?;
            self.vault.follow_key().await?;
            self.place = Some((latest, now));
            return Ok(vec![Change::Everything]);
        };
        if age(self.trimmed_at) >= TRIM_INTERVAL {
            self.trimmed_at = now;
            let oldest = age(SystemTime::UNIX_EPOCH).saturating_sub(RETENTION);
            let _ = (database.remove_changes_before(oldest.as_micros() as Revision)).await;
        }

        let rows = database.changes_after(seen, PAGE).await?;
        let latest = rows.last().map_or(seen, |(revision, _)| *revision);
        let mut changes: Vec<_> = rows.into_iter().filter_map(|(_, key)| read(key)).collect();
        changes.dedup();
        if changes.contains(&Change::Keys) {
            self.vault.follow_key().await?;
        }
        self.place = Some((latest, now));
        Ok(changes)
    }
}

fn read(RecordKey { kind, owner, name }: RecordKey) -> Option<Change> {
    Some(match kind {
        RecordKind::Servers => Change::Servers,
        RecordKind::Profiles => Change::Profile(name),
        RecordKind::Pins => Change::Pins(name),
        RecordKind::Pauses => Change::Pauses,
        RecordKind::Keys => Change::Keys,
        RecordKind::Tokens => Change::Tokens(parse_owner(&owner), name),
        RecordKind::Secrets => Change::Secret(parse_owner(&owner)?, name),
        RecordKind::Forgotten => Change::Forgotten(parse_users(&owner)?),
        RecordKind::Listings
        | RecordKind::Vectors
        | RecordKind::Sessions
        | RecordKind::Detached
        | RecordKind::Calls => {
            return None;
        }
    })
}
