//! Each bound binds, whatever the servers and the machine do.

use crate::rig::*;

#[tokio::test]
async fn processes_that_are_being_ended_count_too() {
    for (entry, sidecar) in [
        (json!({}), json!({"maxSessions": 2})),
        (json!({"maxSessions": 2}), json!({})),
    ] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({"stubborn": true})).await;
        let proxy = rig
            .serve(json!({"s": puppet.entry_with(entry)}), sidecar)
            .await;
        for thread in 0..12 {
            proxy.thread(&thread.to_string()).pid("s__t").await;
        }
        assert!(puppet.running() <= 6);
    }
}

#[tokio::test]
async fn a_frozen_server_is_replaced_while_a_call_is_still_waiting_for_it() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"callTimeout": "1s", "connectTimeout": "3s"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.client();
    let frozen = client.pid("s__t").await;
    signal(&frozen, Signal::STOP);
    // With its key, the call goes on after its caller has timed out.
    let keyed = client.call_with(
        "s__t",
        json!({}),
        json!({"mcp-sidecar/idempotencyKey": "k"}),
    );
    assert_eq!(keyed.await.failure(), "MCP_TOOL_TIMEOUT unknown");
    proxy.until_metric("evictions_total", 1.0).await;
    assert_ne!(client.pid("s__t").await, frozen);
    signal(&frozen, Signal::CONT);
    until_gone(&frozen).await;
}

#[tokio::test]
async fn a_reply_that_came_while_the_proxy_was_suspended_is_not_timed_out() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "1s"}))}),
            json!({}),
        )
        .await;
    let call = proxy
        .client()
        .start_call("s__t", json!({"gate": "go", "bytes": 300_000}));
    puppet.until("tools/call", 1).await;
    proxy.signal(Signal::STOP);
    puppet.open("go");
    // What is waited for is the passing of the timeout itself.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    proxy.signal(Signal::CONT);
    assert_eq!(call.await.unwrap().text().len(), 300_000);
}

#[tokio::test]
async fn a_store_that_is_locked_at_the_start_is_opened_once_it_is_free() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let first = rig.serve(json!({}), json!({})).await;
    let entry = puppet.entry_with(json!({"name": "added"}));
    assert_eq!(first.admin("POST", "/servers", entry).await.0, 201);
    first.stop(Signal::TERM).await;

    let other_process = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    other_process.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let proxy = rig.start().await;
    assert!(proxy.client().names().await.is_empty());
    drop(other_process);
    proxy.client().until_names(&["added__t"]).await;
}

#[tokio::test]
async fn only_so_many_processes_start_at_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxStarting": 2}))
        .await;
    proxy.client().names().await;
    puppet.rescript(json!({"gates": {"initialize": "go"}}));
    let calls =
        ["a", "b", "c", "d", "e"].map(|thread| proxy.thread(thread).start_call("s__t", json!({})));
    proxy.until_metric("queue_length", 3.0).await;
    puppet.open("go");
    for call in calls {
        call.await.unwrap().seen();
    }
    assert_eq!(proxy.metric("queue_wait_seconds_count", "").await, 3.0);
}
