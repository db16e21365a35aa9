//! What one user does costs no other user a call or a session.

use crate::rig::*;

#[tokio::test]
async fn a_session_that_cannot_start_cools_off_only_its_own_scope() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"diesBeside": "BROKEN"})).await;
    rig.write("w/alice/default/BROKEN", "");
    let entry = puppet.entry_with(json!({"required": true}));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"workspaces": {"root": "w"}}))
        .await;
    for thread in ["a", "b", "c"] {
        let refused = proxy.user("alice").call("s__t", json!({})).await;
        assert_eq!(refused.failure(), "MCP_SERVER_UNAVAILABLE not_sent");
        assert_eq!(proxy.get("readyz").await.0, 200);
        proxy
            .user("bob")
            .header("x-mcp-thread", thread)
            .pid("s__t")
            .await;
    }
    assert!(proxy.admin("GET", "/servers/s", Value::Null).await.1["lastError"].is_null());
}

#[tokio::test]
async fn sessions_that_keep_dying_cool_off_their_scope() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let crash = async || {
        proxy
            .user("alice")
            .call("s__t", json!({"exit": true}))
            .await
    };
    for _ in 0..3 {
        assert_eq!(crash().await.failure(), "MCP_CONNECTION_CLOSED unknown");
    }
    until("a cool-off", async || {
        crash().await.text().contains("sessions in a row")
    })
    .await;
    proxy.user("bob").pid("s__t").await;
}

#[tokio::test]
async fn a_user_who_does_not_read_is_the_only_one_refused() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": [{"name": "t", "description": "x".repeat(50_000), "inputSchema": {"type": "object"}}]})).await;
    let limits = json!({"maxMessageBytes": 12_000_000, "maxBytesInFlight": 20_000_000});
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"isolation": "shared"}))}),
            limits,
        )
        .await;
    let alice = proxy.user("alice");
    let large = json!({"bytes": 11_000_000});
    let unread = [
        alice.call_unread("s__t", large.clone()).await,
        alice.call_unread("s__t", large).await,
    ];

    assert_eq!(
        alice.call("s__t", json!({})).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    let bob = proxy.user("bob");
    assert_eq!(bob.names().await, ["s__t"]);
    let sizeable = json!({"pad": "x".repeat(1_000_000), "bytes": 2_000_000});
    assert_eq!(bob.call("s__t", sizeable).await.text().len(), 2_000_000);
    drop(unread);
    proxy.until_metric("bytes_in_flight", 0.0).await;
}

#[tokio::test]
async fn small_notifications_that_nobody_reads_count_against_their_user() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let limit = 1_000_000.0;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"perUser": {"maxBytesInFlight": limit}}),
        )
        .await;
    let alice = proxy.user("alice").in_era(Legacy).await;
    let unread = alice.call_unread("s__t", json!({"flood": 100_000})).await;
    let held = async || proxy.metric("bytes_in_flight", "").await;
    until("her queue to fill", async || held().await > 0.9 * limit).await;
    proxy.user("bob").pid("s__t").await;
    assert!(held().await <= limit + 20_000.0);
    drop(unread);
}

#[tokio::test]
async fn a_user_who_fills_max_requests_shuts_nobody_else_out() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxRequests": 4}))
        .await;
    let alice = proxy.user("alice");
    let _calls = [(); 4].map(|()| alice.start_call("s__t", json!({"gate": "never"})));
    puppet.until("tools/call", 4).await;
    assert_eq!(
        alice.call("s__t", json!({})).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    proxy.user("bob").pid("s__t").await;
}

#[tokio::test]
async fn neither_new_threads_nor_resource_lists_cost_a_quiet_user_her_session() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxSessions": 4}))
        .await;
    let pid = proxy.user("quiet").pid("s__t").await;
    for number in 0..8 {
        let name = number.to_string();
        proxy
            .user("noisy")
            .header("x-mcp-thread", &name)
            .pid("s__t")
            .await;
        proxy
            .user(&name)
            .request("resources/list", json!({}))
            .await
            .result();
    }
    assert_eq!(proxy.user("quiet").pid("s__t").await, pid);
}

#[tokio::test]
async fn a_callers_own_lists_outlive_a_change_in_another_server() {
    let rig = Rig::new();
    let (own, other) = (rig.puppet(json!({})).await, rig.puppet(json!({})).await);
    let servers =
        json!({"own": own.entry(), "other": other.entry_with(json!({"isolation": "shared"}))});
    let proxy = rig.serve(servers, json!({})).await;
    let list = async || {
        proxy
            .user("ann")
            .request("resources/list", json!({}))
            .await
            .raw
    };
    proxy.user("ann").pid("own__t").await;
    let before = list().await;
    other.rescript(json!({"tools": ["t", "u"]}));
    proxy
        .admin("POST", "/servers/other/refresh", Value::Null)
        .await;
    assert_eq!(list().await, before);
    assert_eq!(own.count("resources/list"), 2);
}
