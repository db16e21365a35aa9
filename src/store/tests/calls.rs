//! Idempotency keys and their results.

use super::*;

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
