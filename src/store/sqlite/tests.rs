use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use rusqlite::Connection;
use serde_json::Value;

use super::file::StateFile;
use super::migrations::MIGRATIONS;
use crate::caller::Owner;
use crate::config::Idempotency;
use crate::store::Store;
use crate::store::calls::{CallEnd, Calls, ResultVersion};
use crate::store::cipher::Cipher;

const CONFIG: &str = "/a.json";

fn open(folder: &Path, state_key: Option<&str>) -> Store {
    Store::open(Some(folder), CONFIG.as_ref(), state_key)
}

fn state_file(folder: &Path, state_key: Option<&str>) -> StateFile {
    StateFile {
        folder: folder.into(),
        state: CONFIG.into(),
        cipher: Cipher::new(state_key),
    }
}

/// The bytes of every file in the folder.
fn contents(folder: &Path) -> Vec<u8> {
    let files = std::fs::read_dir(folder).unwrap();
    files
        .flat_map(|file| std::fs::read(file.unwrap().path()).unwrap())
        .collect()
}

fn holds(folder: &Path, text: &str) -> bool {
    memchr::memmem::find(&contents(folder), text.as_bytes()).is_some()
}

/// The released file, with enough tokens of all sizes to fill many pages.
fn format_1() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut dump = include_str!("../../../tests/state/v1.sql").replace("CONFIG", CONFIG);
    for size in 1..200 {
        let token = "MARKER".repeat(size * 7 % 1000);
        dump += &format!(
            "INSERT INTO records VALUES (NULL, '{CONFIG}', 'tokens', 's{size}', '\"{token}\"');"
        );
    }
    dump += "INSERT INTO records VALUES (NULL, '/b.json', 'servers', 'other', '7');";
    let connection = Connection::open(folder.path().join("state.db")).unwrap();
    connection
        .execute_batch(&format!("PRAGMA secure_delete = ON; BEGIN; {dump} COMMIT"))
        .unwrap();
    folder
}

#[tokio::test]
async fn format_1_is_encrypted_with_no_plain_copy_at_once_or_later() {
    for keys in [&[Some("key")][..], &[None, Some("key")]] {
        let folder = format_1();
        for &key in keys {
            let store = open(folder.path(), key);
            assert_eq!(store.tokens.all::<Value>().await.unwrap().len(), 200);
            assert_eq!(
                store.tokens.get("s1").await.unwrap(),
                Some("MARKER".repeat(7))
            );
            assert_eq!(
                store.keys.get("session-key").await.unwrap(),
                Some("00".repeat(32))
            );
            for secret in ["MARKER", "refreshToken", "127.0.0.1:9"] {
                assert_eq!(holds(folder.path(), secret), key.is_none(), "{secret}");
            }
        }
        let other = Store::open(Some(folder.path()), "/b.json".as_ref(), None);
        assert_eq!(other.servers.get("other").await.unwrap(), Some(7));
        assert_eq!(
            other.keys.get("session-key").await.unwrap(),
            Some("00".repeat(32))
        );
    }
}

#[test]
fn a_failed_migration_leaves_format_1_as_it_was() {
    let folder = format_1();
    let before = contents(folder.path());
    let failing = [MIGRATIONS, &["SELECT no_such_column"]].concat();
    assert!(
        state_file(folder.path(), Some("key"))
            .connect(&failing, Duration::ZERO)
            .is_err()
    );
    assert!(contents(folder.path()) == before);
}

#[tokio::test]
async fn a_wrong_or_missing_key_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path(), Some("right"))
        .tokens
        .put("s", &7)
        .await
        .unwrap();
    let before = contents(folder.path());
    for key in [None, Some("wrong")] {
        let store = open(folder.path(), key);
        assert!(store.error().unwrap().is_about_key());
        assert!(store.tokens.put("s", &8).await.is_err());
    }
    assert!(contents(folder.path()) == before);
    assert_eq!(
        open(folder.path(), Some("right"))
            .tokens
            .get("s")
            .await
            .unwrap(),
        Some(7)
    );
}

#[tokio::test]
async fn a_secret_that_is_moved_to_another_user_does_not_open() {
    let folder = tempfile::tempdir().unwrap();
    let secrets = open(folder.path(), Some("key")).secrets;
    secrets
        .of(&Owner::user("ann"))
        .put("token", &7)
        .await
        .unwrap();
    let connection = Connection::open(folder.path().join("state.db")).unwrap();
    connection
        .execute_batch("UPDATE records SET owner = replace(owner, 'ann', 'eve')")
        .unwrap();
    assert!(
        secrets
            .of(&Owner::user("eve"))
            .get::<u8>("token")
            .await
            .is_err()
    );
}

#[tokio::test]
async fn an_older_release_leaves_a_newer_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let later = [MIGRATIONS, &["ALTER TABLE records ADD COLUMN note TEXT"]].concat();
    state_file(folder.path(), None)
        .connect(&later, Duration::ZERO)
        .unwrap();
    let before = contents(folder.path());
    assert!(
        open(folder.path(), None)
            .error()
            .unwrap()
            .to_string()
            .contains("newer")
    );
    assert!(contents(folder.path()) == before);
}

#[tokio::test]
async fn records_belong_to_one_config_and_keep_their_order_when_edited() {
    let folder = tempfile::tempdir().unwrap();
    let open = |config: &str| Store::open(Some(folder.path()), config.as_ref(), None).servers;
    let one = open("/a.json");
    let other = open("/b.json");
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

#[tokio::test]
async fn updates_from_two_connections_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let open = || open(folder.path(), None).servers;
    let count_to_ten = async || {
        let table = open();
        for _ in 0..10 {
            let increment = |count: Option<u8>| Ok::<_, ()>(count.unwrap_or(0) + 1);
            table.update("s", increment).await.unwrap().unwrap();
        }
    };
    tokio::join!(count_to_ten(), count_to_ten());
    assert_eq!(open().get::<u8>("s").await.unwrap(), Some(20));
}

const SETTINGS: Idempotency = Idempotency {
    ttl: Duration::from_secs(600),
    max_bytes: 1000,
};

async fn claim(calls: &Calls, user: &str, key: u8, follows: Option<ResultVersion>) -> bool {
    calls
        .claim(
            [key; 32],
            &Owner::user(user),
            [0; 32],
            follows,
            SETTINGS.ttl,
        )
        .await
        .unwrap()
}

async fn run(calls: &Calls, user: &str, key: u8, result: &str) {
    assert!(claim(calls, user, key, None).await);
    calls
        .finish([key; 32], result.into(), SETTINGS)
        .await
        .unwrap();
}

/// What a retry would find, in a word.
async fn found(calls: &Calls, key: u8) -> String {
    match calls.find([key; 32]).await.unwrap().map(|call| call.end) {
        None => "free".into(),
        Some(CallEnd::Open) => "open".into(),
        Some(CallEnd::Dropped) => "dropped".into(),
        Some(CallEnd::Result(result)) => String::from_utf8(result.bytes).unwrap(),
    }
}

#[tokio::test]
async fn of_many_claims_from_two_connections_each_key_is_granted_once() {
    let folder = tempfile::tempdir().unwrap();
    let stores = [open(folder.path(), None), open(folder.path(), None)];
    let claims =
        (0..400).map(|number| claim(&stores[number % 2].calls, "ann", (number / 4) as u8, None));
    let granted = join_all(claims).await;
    assert!(
        granted
            .chunks(4)
            .all(|tries| tries.iter().filter(|&&won| won).count() == 1)
    );

    let other_state = Store::open(Some(folder.path()), "/b.json".as_ref(), None);
    assert!(claim(&other_state.calls, "ann", 0, None).await);
}

#[tokio::test]
async fn a_key_is_free_again_when_it_is_released_or_has_expired() {
    let folder = tempfile::tempdir().unwrap();
    for calls in [
        open(folder.path(), Some("key")).calls,
        Store::open(None, CONFIG.as_ref(), None).calls,
    ] {
        assert!(claim(&calls, "ann", 1, None).await);
        assert_eq!(found(&calls, 1).await, "open");
        calls.release([1; 32], None, SETTINGS).await.unwrap();
        assert_eq!(found(&calls, 1).await, "free");

        assert!(claim(&calls, "ann", 1, None).await);
        let at_once = Idempotency {
            ttl: Duration::ZERO,
            ..SETTINGS
        };
        calls.finish([1; 32], b"{}".into(), at_once).await.unwrap();
        assert_eq!(found(&calls, 1).await, "free");
        assert!(claim(&calls, "ann", 1, None).await);
        calls.finish([1; 32], b"{}".into(), at_once).await.unwrap();
        calls.sweep(SETTINGS.max_bytes).await.unwrap();
    }
    let connection = Connection::open(folder.path().join("state.db")).unwrap();
    assert!(
        !connection
            .prepare("SELECT 1 FROM calls")
            .unwrap()
            .exists([])
            .unwrap()
    );
}

#[tokio::test]
async fn a_later_round_is_granted_once_and_gives_way_to_the_earlier_result_if_it_is_not_sent() {
    let folder = tempfile::tempdir().unwrap();
    let calls = open(folder.path(), Some("key")).calls;
    run(&calls, "ann", 1, "{first}").await;
    let CallEnd::Result(first) = calls.find([1; 32]).await.unwrap().unwrap().end else {
        panic!("no result")
    };
    let follows = || Some(first.version.clone());
    assert!(!claim(&calls, "ann", 1, None).await);
    assert!(claim(&calls, "ann", 1, follows()).await);
    assert!(!claim(&calls, "ann", 1, follows()).await);
    calls.release([1; 32], follows(), SETTINGS).await.unwrap();
    assert_eq!(found(&calls, 1).await, "{first}");
}

#[tokio::test]
async fn the_oldest_results_of_whoever_has_the_most_give_way_but_their_keys_stay() {
    let folder = tempfile::tempdir().unwrap();
    let calls = open(folder.path(), None).calls;
    let result = "{".repeat(200);
    run(&calls, "quiet", 0, &result).await;
    for key in 1..=9 {
        run(&calls, "noisy", key, &result).await;
    }
    calls.sweep(SETTINGS.max_bytes).await.unwrap();
    let kept = join_all((0..=9).map(|key| found(&calls, key))).await;
    let expected = (0..=9).map(|key| {
        if (1..=7).contains(&key) {
            "dropped"
        } else {
            &result
        }
    });
    assert!(kept.iter().eq(expected), "{kept:?}");
}

#[tokio::test]
async fn results_are_encrypted_when_the_state_gets_a_key() {
    let folder = tempfile::tempdir().unwrap();
    run(&open(folder.path(), None).calls, "ann", 1, "{MARKER-old}").await;
    let calls = open(folder.path(), Some("key")).calls;
    run(&calls, "ann", 2, "{MARKER-new}").await;
    assert_eq!(
        [found(&calls, 1).await, found(&calls, 2).await],
        ["{MARKER-old}", "{MARKER-new}"]
    );
    assert!(!holds(folder.path(), "MARKER"));
}
