//! Calls with an idempotency key.

use crate::rig::*;

async fn keyed(client: &Client, key: &str, arguments: Value) -> Reply {
    client.call_with("s__t", arguments, json!({"mcp-sidecar/idempotencyKey": key})).await
}

#[tokio::test]
async fn a_caller_that_timed_out_gets_the_result_later_and_the_tool_runs_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry_with(json!({"callTimeout": "300ms", "isolation": "shared"}))}), json!({}))
        .await;
    let arguments = json!({"gate": "go", "bytes": 3});
    for era in ERAS {
        assert_eq!(
            keyed(&proxy.client().in_era(era).await, "k", arguments.clone()).await.failure(),
            "MCP_TOOL_TIMEOUT unknown"
        );
    }
    puppet.open("go");
    until("the result", async || keyed(&proxy.client(), "k", json!({"bytes": 3, "gate": "go"})).await.text() == "xxx")
        .await;
    assert_eq!((puppet.count("tools/call"), puppet.count("notifications/cancelled")), (1, 0));

    assert_eq!(keyed(&proxy.client(), "k", json!({})).await.code(), -32602);
    until("another caller's own call", async || {
        keyed(&proxy.thread("other"), "k", arguments.clone()).await.text() == "xxx"
    })
    .await;
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn it_outlives_a_hang_up_but_not_a_cancellation_and_unknown_stays_unknown() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client();
    tokio::select! {
        _ = keyed(&client, "k", json!({"gate": "never"})) => panic!("the call ended"),
        () = puppet.until("tools/call", 1) => {}
    }
    until("the hang-up", async || proxy.metric("requests_in_flight", "").await == 0.0).await;
    client.pid("s__t").await;
    assert_eq!(puppet.count("notifications/cancelled"), 0);

    client.notify("notifications/cancelled", json!({"requestId": 1})).await;
    puppet.until("notifications/cancelled", 1).await;
    assert!(keyed(&client, "k", json!({"gate": "never"})).await.failure().ends_with("unknown"));
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn a_call_that_was_not_sent_frees_its_key() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"accepts": []}));
    assert_eq!(keyed(&proxy.client(), "k", json!({})).await.failure(), "MCP_AUTH_REQUIRED not_sent");
    puppet.rescript(json!({"accepts": null}));
    keyed(&proxy.client(), "k", json!({})).await.seen();
}

#[tokio::test]
async fn a_retry_is_not_refused_by_the_rate_limit_as_if_nothing_had_run() {
    let rig = Rig::new();
    let profiles = json!({"profiles": {"default": {"rateLimit": {"perSecond": 0.001}}}});
    let proxy = rig.serve(json!({"s": rig.puppet(json!({})).await.entry()}), profiles).await;
    assert_eq!(
        keyed(&proxy.client(), "k", json!({})).await.seen(),
        keyed(&proxy.client(), "k", json!({})).await.seen()
    );
    assert_eq!(keyed(&proxy.client(), "new", json!({})).await.failure(), "MCP_RATE_LIMITED not_sent");
}

#[tokio::test]
async fn a_legacy_client_cancels_a_call_whose_scope_was_in_its_meta() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().in_era(Legacy).await;
    let meta = json!({"mcp-sidecar/idempotencyKey": "k", "mcp-sidecar/thread": "t"});
    tokio::join!(client.call_with("s__t", json!({"gate": "never"}), meta), async {
        puppet.until("tools/call", 1).await;
        client.notify("notifications/cancelled", json!({"requestId": 1})).await;
    });
    puppet.until("notifications/cancelled", 1).await;
}
