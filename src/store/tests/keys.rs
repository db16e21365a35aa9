//! Encryption, and the rotation of its key.

use super::*;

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
