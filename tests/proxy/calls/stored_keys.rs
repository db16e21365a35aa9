//! Idempotency keys and their results in the store: what they survive, and when they go.

use super::idempotency::keyed;
use crate::rig::*;

#[tokio::test]
async fn after_a_kill_a_retry_gets_its_result_or_unknown_and_nothing_runs_again() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"auditLog": "stderr"}))
        .await;
    let client = proxy.client();
    let first = keyed(&client, "done", json!({})).await;
    tokio::select! {
        _ = keyed(&client, "cut", json!({"gate": "never"})) => panic!("the call ended"),
        () = puppet.until("tools/call", 2) => {}
    }
    assert!(!proxy.log().contains("replay"));
    proxy.stop(Signal::KILL).await;

    let proxy = rig.start().await;
    let client = proxy.client();
    assert_eq!(keyed(&client, "done", json!({})).await.raw, first.raw);
    assert_eq!(
        keyed(&client, "cut", json!({"gate": "never"}))
            .await
            .failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
    assert_eq!(keyed(&client, "cut", json!({})).await.code(), -32602);
    assert_eq!(puppet.count("tools/call"), 2);
    until("both replays to be audited", async || {
        proxy.log().matches(r#""replay":true"#).count() == 2
    })
    .await;
}

#[tokio::test]
async fn two_processes_on_one_state_run_each_key_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxies = [
        rig.serve(json!({"s": puppet.entry()}), json!({})).await,
        rig.start().await,
    ];
    let attempts = (0..80).map(async |number: usize| {
        keyed(
            &proxies[number % 2].client(),
            &(number / 4).to_string(),
            json!({}),
        )
        .await
    });
    for reply in futures_util::future::join_all(attempts).await {
        assert!(!reply.raw.contains("not_sent"), "{reply:?}");
    }
    assert_eq!(puppet.count("tools/call"), 20);
}

#[tokio::test]
async fn a_keyed_call_needs_a_store_that_exists_but_not_one_that_never_did() {
    for (obstacle, failure, runs) in [
        ("state/state.db", "MCP_SERVER_UNAVAILABLE unknown", 1),
        ("state", "", 2),
    ] {
        let rig = Rig::new();
        rig.write(
            obstacle,
            "This is neither a database nor a folder. ".repeat(10),
        );
        let puppet = rig.puppet(json!({})).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        for _ in 0..2 {
            assert_eq!(
                keyed(&proxy.client(), "k", json!({})).await.failure(),
                failure
            );
        }
        proxy.client().pid("s__t").await;
        assert_eq!(puppet.count("tools/call"), runs);
    }
}

#[tokio::test]
async fn a_call_that_a_locked_store_held_back_runs_when_it_is_asked_for_again() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    keyed(&proxy.client(), "early", json!({})).await.seen();
    let other_process = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    other_process.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(
        keyed(&proxy.client(), "k", json!({})).await.failure(),
        "MCP_SERVER_UNAVAILABLE unknown"
    );
    drop(other_process);
    until("the call", async || {
        keyed(&proxy.client(), "k", json!({}))
            .await
            .failure()
            .is_empty()
    })
    .await;
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn a_result_that_has_no_room_is_dropped_and_a_key_goes_after_its_ttl() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry()});
    let proxy = rig
        .serve(
            servers.clone(),
            json!({"idempotency": {"maxBytes": 10_000}}),
        )
        .await;
    let call = async |key: &str| {
        keyed(&proxy.client(), key, json!({"bytes": 4000}))
            .await
            .failure()
    };
    for key in ["a", "b", "c"] {
        assert_eq!(call(key).await, "");
    }
    until("the oldest result to go", async || {
        call("a").await == "MCP_RESULT_TOO_LARGE unknown"
    })
    .await;
    assert_eq!(
        (call("c").await, puppet.count("tools/call")),
        (String::new(), 3)
    );

    rig.configure(servers, json!({"idempotency": {"ttl": "1ms"}}));
    proxy.reload().await;
    until("a key to expire", async || {
        call("d").await.is_empty() && puppet.count("tools/call") >= 5
    })
    .await;
}

#[tokio::test]
async fn the_result_of_a_user_who_was_removed_during_her_call_is_not_stored() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let client = proxy.user("u").header("idempotency-key", "k");
    let call = client.start_call("s__t", json!({"gate": "open"}));
    puppet.until("tools/call", 1).await;
    proxy.admin("DELETE", "/users/u", Value::Null).await;
    puppet.open("open");
    call.await.unwrap().seen();
    let retry = client.call("s__t", json!({"gate": "open"})).await;
    assert_eq!(retry.failure(), "MCP_RESULT_TOO_LARGE unknown");
}

#[tokio::test]
async fn a_call_whose_row_has_gone_while_it_ran_does_not_run_again() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client();
    let call = async || keyed(&client, "k", json!({"gate": "go"})).await.seen();
    let sweep = async {
        puppet.until("tools/call", 1).await;
        let store = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
        assert_eq!(store.execute("DELETE FROM calls", []), Ok(1));
        puppet.open("go");
    };
    let (first, ()) = tokio::join!(call(), sweep);
    assert_eq!(call().await, first);
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn a_commit_ends_by_emptying_the_journal_which_unlike_its_removal_is_synced() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    keyed(&proxy.client(), "k", json!({})).await.seen();
    proxy.stop(Signal::TERM).await;
    let journal = std::fs::read(rig.folder.join("state/state.db-journal"));
    assert_eq!(journal.unwrap(), b"");
}
