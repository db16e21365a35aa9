//! What every store must do. Each test runs on SQLite, and on PostgreSQL if that is installed.

#[path = "../../tests/support/postgres.rs"]
#[allow(dead_code)]
mod postgres;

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

#[tokio::test]
async fn records_belong_to_one_state_and_keep_their_order_when_edited() {
    for database in TestDatabase::each() {
        let (one, other) = tokio::join!(database.open(), database.open_with("b", None));
        let (one, other) = (one.servers, other.servers);
        for (server, value) in [("z", 1), ("a", 2), ("z", 3)] {
            one.put(server, &value).await.unwrap();
        }
        one.put("unreadable", &"no number").await.unwrap();
        assert_eq!(
            one.all::<u8>().await.unwrap(),
            [("z".into(), 3), ("a".into(), 2)]
        );
        assert_eq!(other.all::<u8>().await.unwrap(), []);
    }
}

#[tokio::test]
async fn records_are_removed_by_owner_by_name_or_by_both() {
    for database in TestDatabase::each() {
        let store = database.open().await;
        let tokens = &store.tokens;
        let [ann, bob, eve] = ["ann", "bob", "eve'\0"].map(|user| tokens.of(&Owner::user(user)));
        for table in [&ann, &bob, &eve] {
            for name in ["x", "y", "z"] {
                table.put(name, &0).await.unwrap();
            }
        }
        assert!(ann.remove("x").await.unwrap());
        assert!(!ann.remove("x").await.unwrap());
        store
            .remove_users(&Users::One(Owner::user("bob")))
            .await
            .unwrap();
        tokens.forget("y").await;
        for (table, left) in [(ann, &["z"][..]), (bob, &[]), (eve, &["x", "z"])] {
            let records = table.all::<u8>().await.unwrap();
            assert!(records.iter().map(|(name, _)| name).eq(left), "{records:?}");
        }
    }
}

#[tokio::test]
async fn a_trim_takes_the_oldest_records_of_whoever_has_the_most() {
    for database in TestDatabase::each() {
        let table = database.open().await.sessions;
        let [ann, bob] = ["ann", "bob"].map(Owner::user);
        let first = [
            (&ann, "a"),
            (&ann, "gone"),
            (&bob, "x"),
            (&bob, "y"),
            (&bob, "z"),
        ];
        let first = first
            .into_iter()
            .map(|(owner, name)| (owner, name, Some(0)));
        table.write_many(first).await.unwrap();
        let second = [(&ann, "gone", None), (&bob, "x", Some(1))];
        table.write_many(second.into_iter()).await.unwrap();
        table.trim(3).await.unwrap();
        assert_eq!(table.of(&ann).all().await.unwrap(), [("a".into(), 0)]);
        assert_eq!(
            table.of(&bob).all().await.unwrap(),
            [("z".into(), 0), ("x".into(), 1)]
        );
    }
}

#[tokio::test]
async fn updates_from_two_connections_lose_nothing() {
    for database in TestDatabase::each() {
        let count_to_ten = async || {
            let table = database.open().await.servers;
            for _ in 0..10 {
                let increment = |count: Option<u8>| Ok::<_, ()>(count.unwrap_or(0) + 1);
                table.update("s", increment).await.unwrap().unwrap();
            }
        };
        tokio::join!(count_to_ten(), count_to_ten());
        assert_eq!(
            database.open().await.servers.get::<u8>("s").await.unwrap(),
            Some(20)
        );
    }
}

#[tokio::test]
async fn a_tenants_users_are_paged_and_removed_without_those_of_a_similar_tenant() {
    for database in TestDatabase::each() {
        let store = database.open().await;
        let own = ["a/ ", "a/B", "a/a", "a/a b", "a/z\"", "a/é"].map(Owner::user);
        let others = ["a", "A/a", "aa/a", "a\",/a", "a/default"].map(Owner::user);
        let tables = [&store.secrets, &store.tokens, &store.sessions];
        for (owner, table) in own.iter().chain(&others).zip(tables.iter().cycle()) {
            table.of(owner).put("x", &0).await.unwrap();
            store.tokens.of(owner).put("y", &0).await.unwrap();
        }
        let mut listed = Vec::new();
        loop {
            let page = store.users(&own[0].tenant, listed.last(), 2).await.unwrap();
            if page.is_empty() {
                break;
            }
            listed.extend(page);
        }
        listed.sort();
        assert_eq!(listed, own);

        let tenant = Users::OfTenant("a".into());
        store.remove_users(&tenant).await.unwrap();
        for owner in own.iter().chain(&others) {
            let left = store.tokens.of(owner).names().await.unwrap();
            assert_eq!(left.is_empty(), tenant.include(owner), "{owner:?}");
        }
    }
}

async fn new_reader(store: &Store) -> ChangeReader {
    let mut reader = store.change_reader();
    assert_eq!(reader.next().await.unwrap(), [Change::Everything]);
    reader
}

#[tokio::test]
async fn the_log_has_the_latest_change_of_each_record_that_others_must_follow() {
    for database in TestDatabase::each() {
        let (writer, ann) = (database.open().await, Owner::user("acme/ann"));
        let mut reader = new_reader(&database.open().await).await;
        writer.servers.put("s", &1).await.unwrap();
        writer.secrets.of(&ann).put("t", &1).await.unwrap();
        writer.listings.put("s", &1).await.unwrap();
        writer.sessions.of(&ann).put("s", &1).await.unwrap();
        run(&writer.calls, "ann", 1, "{}").await;
        let other_state = database.open_with("b", None).await;
        other_state.pins.put("s", &1).await.unwrap();
        writer.servers.remove("s").await.unwrap();
        let tenant = Users::OfTenant("acme".into());
        writer.log_forgotten(&tenant).await.unwrap();

        let secret = Change::Secret(ann, "t".into());
        assert_eq!(
            reader.next().await.unwrap(),
            [secret, Change::Servers, Change::Forgotten(tenant)]
        );
        assert_eq!(reader.next().await.unwrap(), []);
        let rows = &writer.vault.database;
        rows.remove_changes_before(i64::MAX).await.unwrap();
        assert_eq!(rows.latest_revision().await.unwrap(), 0);
        writer.pauses.put("s", &true).await.unwrap();
        assert_eq!(reader.next().await.unwrap(), [Change::Pauses]);
    }
}

#[tokio::test]
async fn a_reader_misses_none_of_the_changes_that_are_made_at_once() {
    for database in TestDatabase::each() {
        let stores = [database.open().await, database.open().await];
        let mut reader = new_reader(&stores[0]).await;
        let names = Vec::from_iter((0..200).map(|number| number.to_string()));
        let writes = names.iter().zip(stores.iter().cycle());
        let writing = join_all(writes.map(|(name, store)| store.profiles.put(name, &0)));
        let mut writing = Box::pin(writing).fuse();
        let mut seen = 0;
        loop {
            let is_last_round = writing.is_terminated();
            let mut reading = pin!(reader.next());
            seen += tokio::select! {
                changes = &mut reading => changes.unwrap().len(),
                _ = &mut writing => reading.await.unwrap().len(),
            };
            if is_last_round {
                break;
            }
        }
        assert_eq!(seen, names.len());
    }
}

#[tokio::test]
async fn a_key_is_rotated_under_processes_that_have_the_old_one_or_both() {
    for database in TestDatabase::each() {
        let old = database.open_with("a", Some("old")).await;
        let both = database.open_with("a", Some("new old")).await;
        let asleep = database.open_with("a", Some("new old")).await;
        let users = Vec::from_iter((1..40).map(|number| Owner::user(format!("u{number}"))));
        for (key, user) in (1..).zip(&users) {
            both.secrets.of(user).put("t", &key).await.unwrap();
            run(&both.calls, "ann", key, "{result}").await;
        }
        both.servers.put("s", &1).await.unwrap();
        assert_eq!(old.servers.get("s").await.unwrap(), Some(1));

        assert_eq!(both.rekey().await.unwrap(), 2 * users.len() + 2);
        assert_eq!(both.rekey().await.unwrap(), 0);
        asleep.tokens.put("late", &1).await.unwrap();
        // With only the old key, records don't pass for deleted, and none is written any more.
        assert!(old.servers.all::<u8>().await.is_err());
        assert!(old.servers.put("s", &2).await.is_err());
        assert!(old.tokens.is_locked_out().await && !both.tokens.is_locked_out().await);

        let new = database.open_with("a", Some("new")).await;
        assert_eq!(new.tokens.get("late").await.unwrap(), Some(1));
        for (key, user) in (1..).zip(&users) {
            assert_eq!(new.secrets.of(user).get("t").await.unwrap(), Some(key));
            assert_eq!(found(&new.calls, key).await, "{result}");
        }
        let refused = database.open_with("a", Some("old")).await;
        assert!(refused.error().unwrap().needs_operator());
    }
}

#[tokio::test]
async fn a_rekey_that_is_cut_short_is_noticed_by_whoever_lacks_the_previous_key() {
    for database in TestDatabase::each() {
        let both = {
            database.open_with("a", Some("old")).await;
            database.open_with("a", Some("new old")).await
        };
        for number in 0..100 {
            both.servers.put(&number.to_string(), &0).await.unwrap();
        }
        let has_begun = async {
            while !both.vault.cipher.is_current_key_in_force() {
                both.vault.follow_key().await.unwrap();
            }
        };
        tokio::select! {
            _ = both.rekey() => unreachable!("it has a hundred values to move"),
            () = has_begun => {}
        }
        for keys in ["new", "newer new"] {
            assert!(
                database
                    .open_with("a", Some(keys))
                    .await
                    .lacks_previous_key()
                    .await
            );
        }
        assert!(!both.lacks_previous_key().await);
        both.rekey().await.unwrap();
        assert!(
            !database
                .open_with("a", Some("new"))
                .await
                .lacks_previous_key()
                .await
        );
    }
}

#[tokio::test]
async fn a_call_that_ends_after_its_user_was_removed_keeps_its_key_but_no_result() {
    for database in TestDatabase::each() {
        let store = database.open().await;
        let hers = claim(&store.calls, "ann", 1, None).await.unwrap();
        let his = claim(&store.calls, "bob", 2, None).await.unwrap();
        let ann = crate::caller::Users::One(Owner::user("ann"));
        store.remove_users(&ann).await.unwrap();
        assert!(!finish(&store.calls, &hers, "{result}", SETTINGS).await);
        assert!(finish(&store.calls, &his, "{result}", SETTINGS).await);
        assert_eq!(found(&store.calls, 1).await, "dropped");
    }
}

#[tokio::test]
async fn results_that_wait_for_the_store_give_way_where_a_tenant_has_too_many() {
    let calls = Store::none().calls;
    calls.limit_unstored(32);
    for key in 0..5 {
        let owner = Owner::user(if key == 0 { "quiet/u" } else { "noisy/u" });
        let claim = Claim::new([key; 32], &owner, [0; 32], None, SETTINGS.ttl);
        let finished = calls.finish(&claim, &owner, vec![b'{'; 10], SETTINGS);
        assert!(finished.await.is_err());
    }
    let kept = join_all((0..5).map(|key| found(&calls, key))).await;
    let is_kept = Vec::from_iter(kept.iter().map(|it| it != "dropped"));
    assert_eq!(is_kept, [true, false, false, true, true]);
}

#[tokio::test]
async fn a_lock_has_one_holder_at_a_time_even_if_some_give_up() {
    for database in TestDatabase::each() {
        let stores = [database.open().await, database.open().await];
        drop(stores[0].tokens.lock("s").now_or_never());
        let increment = async |store: &Store| {
            let _lock = store.tokens.lock("s").await.unwrap();
            let count: Option<u8> = store.tokens.get("s").await.unwrap();
            store
                .tokens
                .put("s", &(count.unwrap_or(0) + 1))
                .await
                .unwrap();
        };
        join_all(stores.iter().cycle().take(8).map(increment)).await;
        assert_eq!(stores[0].tokens.get("s").await.unwrap(), Some(8));
    }
}

#[tokio::test]
async fn a_state_that_gets_a_key_keeps_everything_and_opens_only_with_that_key() {
    for database in TestDatabase::each() {
        let keyless = database.open().await;
        keyless.servers.put("s", &"MARKER").await.unwrap();
        for key in 0..40 {
            run(&keyless.calls, "ann", key, "{MARKER}").await;
        }

        let store = database.open_with("a", Some("right")).await;
        assert_eq!(
            store.servers.get("s").await.unwrap(),
            Some("MARKER".to_owned())
        );
        for key in 0..40 {
            assert_eq!(found(&store.calls, key).await, "{MARKER}");
            assert!(keyless.calls.find([key; 32]).await.is_err());
        }
        assert!(keyless.servers.all::<String>().await.is_err());
        for key in [None, Some("wrong")] {
            let store = database.open_with("a", key).await;
            assert!(store.error().unwrap().needs_operator());
            assert!(store.servers.put("s", &8).await.is_err());
        }
        assert!(database.open_with("b", None).await.error().is_none());
    }
}

#[tokio::test]
async fn a_database_of_format_2_is_upgraded_and_an_older_replicas_writes_are_followed() {
    let Some(server) = TestPostgres::start() else {
        return;
    };
    let add_secret = |name: &str| {
        server.sql(&format!(
            r#"INSERT INTO mcp_sidecar_records (state, kind, owner, name, value) VALUES ('a', 'secrets', '[null,"ann"]', '{name}', '7')"#
        ))
    };
    server.sql(super::postgres::FORMAT_2);
    server.sql("UPDATE mcp_sidecar_format SET version = 2");
    add_secret("before");

    let url = StoreUrl::parse(&server.url()).unwrap();
    let (store, ann) = (
        Store::open(Location::Postgres(&url), "a", None).await,
        Owner::user("ann"),
    );
    assert_eq!(store.secrets.of(&ann).get("before").await.unwrap(), Some(7));
    let mut reader = new_reader(&store).await;
    add_secret("after");
    assert_eq!(
        reader.next().await.unwrap(),
        [Change::Secret(ann, "after".into())]
    );
}

#[tokio::test]
async fn an_older_release_leaves_a_newer_database_alone() {
    let Some(server) = TestPostgres::start() else {
        return;
    };
    let url = StoreUrl::parse(&server.url()).unwrap();
    let open = async || Store::open(Location::Postgres(&url), "a", None).await;
    assert!(open().await.error().is_none());
    server.sql("UPDATE mcp_sidecar_format SET version = 99");
    assert!(open().await.error().unwrap().to_string().contains("newer"));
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

#[tokio::test]
async fn of_many_claims_from_two_connections_each_key_is_granted_once() {
    for database in TestDatabase::each() {
        let stores = [database.open().await, database.open().await];
        let claims = (0..400)
            .map(|number| claim(&stores[number % 2].calls, "ann", (number / 4) as u8, None));
        let granted = join_all(claims).await;
        assert!(
            granted
                .chunks(4)
                .all(|tries| tries.iter().flatten().count() == 1)
        );

        let other_state = database.open_with("b", None).await;
        assert!(claim(&other_state.calls, "ann", 0, None).await.is_some());
    }
}

#[tokio::test]
async fn a_key_is_free_again_when_it_is_released_or_has_expired() {
    for database in TestDatabase::each() {
        let store = database.open_with("a", Some("key")).await;
        let in_memory = Store::open(Location::Folder(None, &[]), "a", None).await;
        for calls in [&store.calls, &in_memory.calls] {
            let unsent = claim(calls, "ann", 1, None).await.unwrap();
            assert_eq!(found(calls, 1).await, "open");
            calls.release(&unsent, SETTINGS).await.unwrap();
            assert_eq!(found(calls, 1).await, "free");

            let at_once = Idempotency {
                ttl: Duration::ZERO,
                ..SETTINGS
            };
            for _ in 0..2 {
                let claim = claim(calls, "ann", 1, None).await.unwrap();
                finish(calls, &claim, "{}", at_once).await;
                assert_eq!(found(calls, 1).await, "free");
            }
            calls.sweep(0, SETTINGS.max_bytes).await.unwrap();
        }
        let row_of_any_age = store.vault.database.find([1; 32], 0).await.unwrap();
        assert!(row_of_any_age.is_none());
    }
}

#[tokio::test]
async fn a_running_calls_key_is_not_freed_by_the_clock_and_its_result_restores_a_lost_row() {
    for database in TestDatabase::each() {
        let calls = database.open().await.calls;
        let expired = claim_for(&calls, "ann", 1, None, Duration::ZERO).await;
        calls.sweep(0, SETTINGS.max_bytes).await.unwrap();
        assert_eq!(found(&calls, 1).await, "open");
        assert!(claim(&calls, "ann", 1, None).await.is_none());

        calls.sweep(i64::MAX, SETTINGS.max_bytes).await.unwrap();
        assert_eq!(found(&calls, 1).await, "free");
        assert!(finish(&calls, &expired.unwrap(), "{}", SETTINGS).await);
        assert_eq!(found(&calls, 1).await, "{}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_sweep_takes_an_abandoned_key_but_not_one_whose_call_renews_it() {
    let calls = Store::open(Location::Folder(None, &[]), "a", None)
        .await
        .calls;
    let expired = async |key| claim_for(&calls, "ann", key, None, Duration::ZERO).await;
    let mut running = expired(1).await.unwrap();
    expired(2).await.unwrap();
    tokio::select! {
        _ = calls.keep_renewed(&mut running, SETTINGS.ttl) => {}
        () = calls.maintain(|| SETTINGS) => {}
        () = async { while found(&calls, 2).await != "free" {} } => {}
    }
    assert_eq!(found(&calls, 1).await, "open");
    assert!(finish(&calls, &running, "{}", SETTINGS).await);
}

#[tokio::test]
async fn a_write_that_is_repeated_leaves_the_keys_next_claim_alone() {
    for database in TestDatabase::each() {
        let calls = database.open().await.calls;
        let first = claim(&calls, "ann", 1, None).await.unwrap();
        calls.release(&first, SETTINGS).await.unwrap();
        let second = claim_for(&calls, "ann", 1, None, SETTINGS.ttl * 2).await;
        assert!(second.is_some());

        calls.release(&first, SETTINGS).await.unwrap();
        assert!(!finish(&calls, &first, "{}", SETTINGS).await);
        assert_eq!(found(&calls, 1).await, "open");
    }
}

#[tokio::test]
async fn a_later_round_is_granted_once_and_gives_way_to_the_earlier_result_if_it_is_not_sent() {
    for database in TestDatabase::each() {
        let calls = database.open_with("a", Some("key")).await.calls;
        run(&calls, "ann", 1, "{first}").await;
        let StoredEnd::Result(first) = calls.find([1; 32]).await.unwrap().unwrap().end else {
            panic!("no result")
        };
        let follows = || Some(first.version.clone());
        assert!(claim(&calls, "ann", 1, None).await.is_none());
        let second_round = claim(&calls, "ann", 1, follows()).await.unwrap();
        assert!(claim(&calls, "ann", 1, follows()).await.is_none());
        calls.release(&second_round, SETTINGS).await.unwrap();
        assert_eq!(found(&calls, 1).await, "{first}");
    }
}

#[tokio::test]
async fn the_oldest_results_of_whoever_has_the_most_give_way_but_their_keys_stay() {
    for database in TestDatabase::each() {
        let store = database.open().await;
        let calls = store.calls.clone();
        let result = "{".repeat(200);
        run(&calls, "quiet", 0, &result).await;
        for key in 1..=9 {
            run(&calls, "noisy", key, &result).await;
        }
        calls.sweep(0, SETTINGS.max_bytes).await.unwrap();
        let kept = join_all((0..=9).map(|key| found(&calls, key))).await;
        let expected = (0..=9).map(|key| {
            if (1..=7).contains(&key) {
                "dropped"
            } else {
                &result
            }
        });
        assert!(kept.iter().eq(expected), "{kept:?}");

        store
            .remove_users(&Users::One(Owner::user("quiet")))
            .await
            .unwrap();
        assert_eq!(
            [found(&calls, 0).await, found(&calls, 9).await],
            ["dropped", &result]
        );
    }
}
