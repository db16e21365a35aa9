use super::file::{self, MIGRATIONS, connect};
use super::select;
use crate::store::Store;

#[tokio::test]
async fn a_migration_keeps_the_records_and_an_older_release_then_leaves_the_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Store::open(Some(folder.path()), "/a.json".as_ref());
    open().servers.put("s", &7).await.unwrap();

    let later = [MIGRATIONS, &["ALTER TABLE records ADD COLUMN note TEXT"]].concat();
    let connection = connect(folder.path(), &later, std::time::Duration::ZERO).unwrap();
    let record = select(&connection, ("/a.json", "servers", "s")).unwrap();
    assert_eq!(record.as_deref(), Some("7"));

    let path = folder.path().join(file::NAME);
    let before = std::fs::read(&path).unwrap();
    assert!(open().error().unwrap().to_string().contains("newer"));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

#[tokio::test]
async fn records_belong_to_one_config_and_keep_their_order_when_edited() {
    let folder = tempfile::tempdir().unwrap();
    let open = |config: &str| Store::open(Some(folder.path()), config.as_ref()).servers;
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
    let open = || Store::open(Some(folder.path()), "/a.json".as_ref()).servers;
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
