//! What every store must do. Each test runs on SQLite, and on PostgreSQL if that is installed.

#[path = "../../../tests/support/postgres.rs"]
#[allow(dead_code)]
mod postgres;

mod calls;
mod changes;
mod keys;
mod records;

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{FusedFuture, join_all};

use self::postgres::TestPostgres;
use super::calls::{Calls, Claim, ResultVersion, StoredEnd};
use super::{Change, ChangeReader, Location, StateKeys, Store};
use crate::caller::{Owner, Users};
use crate::config::{Idempotency, StoreUrl};

/// From `current`, or `current previous`.
pub fn keys(given: &str) -> StateKeys {
    let (current, previous) = given.split_once(' ').unzip();
    StateKeys {
        current: current.unwrap_or(given).into(),
        previous: previous.map(String::from),
    }
}

enum TestDatabase {
    Sqlite(tempfile::TempDir),
    Postgres(TestPostgres),
}

impl TestDatabase {
    fn each() -> impl Iterator<Item = Self> {
        let sqlite = Self::Sqlite(tempfile::tempdir().unwrap());
        std::iter::once(sqlite).chain(TestPostgres::start().map(Self::Postgres))
    }

    /// Each store has connections of its own, as another process would.
    async fn open_with(&self, state: &str, state_key: Option<&str>) -> Store {
        let keys = state_key.map(keys);
        match self {
            Self::Sqlite(folder) => {
                Store::open(
                    Location::Folder(Some(folder.path()), &[]),
                    state,
                    keys.as_ref(),
                )
                .await
            }
            Self::Postgres(server) => {
                let url = StoreUrl::parse(&server.url()).unwrap();
                Store::open(Location::Postgres(&url), state, keys.as_ref()).await
            }
        }
    }

    async fn open(&self) -> Store {
        self.open_with("a", None).await
    }
}

const SETTINGS: Idempotency = Idempotency {
    ttl: Duration::from_secs(600),
    max_bytes: 1000,
};

/// `None` if the key is taken.
async fn claim_for(
    calls: &Calls,
    user: &str,
    key: u8,
    follows: Option<ResultVersion>,
    lifetime: Duration,
) -> Option<Claim> {
    let claim = Claim::new([key; 32], &Owner::user(user), [0; 32], follows, lifetime);
    calls.claim(&claim).await.unwrap().then_some(claim)
}

async fn claim(
    calls: &Calls,
    user: &str,
    key: u8,
    follows: Option<ResultVersion>,
) -> Option<Claim> {
    claim_for(calls, user, key, follows, SETTINGS.ttl).await
}

pub async fn run(calls: &Calls, user: &str, key: u8, result: &str) {
    let claim = claim(calls, user, key, None).await.unwrap();
    assert!(finish(calls, &claim, result, SETTINGS).await);
}

async fn finish(calls: &Calls, claim: &Claim, result: &str, settings: Idempotency) -> bool {
    let owner = super::key::parse_owner(&claim.owner).unwrap();
    let finished = calls.finish(claim, &owner, result.into(), settings);
    finished.await.unwrap()
}

/// What a retry would find, in a word.
async fn found(calls: &Calls, key: u8) -> String {
    match calls.find([key; 32]).await.unwrap().map(|call| call.end) {
        None => "free".into(),
        Some(StoredEnd::Open) => "open".into(),
        Some(StoredEnd::Dropped) => "dropped".into(),
        Some(StoredEnd::Result(result)) => String::from_utf8(result.bytes).unwrap(),
    }
}
