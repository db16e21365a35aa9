//! Records, their owners and their locks.

use super::*;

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
