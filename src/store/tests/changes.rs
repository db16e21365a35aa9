//! The log of changes, and the upgrade that brings it.

use super::*;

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
async fn a_database_of_format_2_is_upgraded_and_an_older_replicas_writes_are_followed() {
    let Some(server) = TestPostgres::start() else {
        return;
    };
    let add_secret = |name: &str| {
        server.sql(&format!(
            r#"INSERT INTO mcp_sidecar_records (state, kind, owner, name, value) VALUES ('a', 'secrets', '[null,"ann"]', '{name}', '7')"#
        ))
    };
    server.sql(crate::store::postgres::FORMAT_2);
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
