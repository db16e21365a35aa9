use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;
use serde_json::Value;

use super::file::StateFile;
use super::migrations::MIGRATIONS;
use crate::caller::Owner;
use crate::store::Store;
use crate::store::cipher::Cipher;
use crate::store::error::{Cause, StoreError};
use crate::store::tests::{keys, run};

const CONFIG: &str = "/a.json";

fn open(folder: &Path, state_key: Option<&str>) -> Store {
    Store::in_sqlite(Some(state_file(folder, state_key)))
}

fn state_file(folder: &Path, state_key: Option<&str>) -> StateFile {
    StateFile::new(folder, CONFIG, Cipher::new(state_key.map(keys).as_ref()))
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
        let other = Store::in_sqlite(Some(StateFile::new(
            folder.path(),
            "/b.json",
            Cipher::default(),
        )));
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
        assert!(store.error().unwrap().needs_operator());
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

#[test]
fn a_full_disk_is_tried_again_and_a_corrupt_file_is_not() {
    use rusqlite::ffi::{Error, SQLITE_FULL, SQLITE_IOERR_WRITE, SQLITE_NOTADB};
    let of_sqlite = |code| Cause::Sqlite(rusqlite::Error::SqliteFailure(Error::new(code), None));
    for (cause, may_pass) in [
        (Cause::Io(std::io::ErrorKind::StorageFull.into()), true),
        (of_sqlite(SQLITE_FULL), true),
        (of_sqlite(SQLITE_IOERR_WRITE), true),
        (of_sqlite(SQLITE_NOTADB), false),
        (Cause::Corrupt, false),
    ] {
        let (place, cause) = (String::new(), cause.into());
        assert_eq!(StoreError::Open { place, cause }.may_pass(), may_pass);
    }
}

#[tokio::test]
async fn results_leave_no_plain_copy_when_the_state_gets_a_key() {
    let folder = tempfile::tempdir().unwrap();
    run(&open(folder.path(), None).calls, "ann", 1, "{MARKER-old}").await;
    run(
        &open(folder.path(), Some("key")).calls,
        "ann",
        2,
        "{MARKER-new}",
    )
    .await;
    assert!(!holds(folder.path(), "MARKER"));
}
