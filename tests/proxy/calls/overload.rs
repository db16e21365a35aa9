//! `not_sent` stays true when a gateway is in between, and when the proxy is short of room.

use crate::rig::*;

fn key(text: &str) -> Value {
    json!({"mcp-sidecar/idempotencyKey": text})
}

fn question(length: usize) -> Value {
    let params = json!({"message": "?".repeat(length), "requestedSchema": {"type": "object", "properties": {}}});
    json!({"method": "elicitation/create", "params": params})
}

#[tokio::test]
async fn a_status_that_can_follow_the_work_is_unknown_and_keeps_the_key() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "faultPage": "<h1>Invalid session</h1>"}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let statuses = [408, 409, 422, 499, 400];
    for status in statuses {
        for _ in 0..2 {
            let client = proxy.client();
            let reply =
                client.call_with("s__t", json!({"fault": status}), key(&status.to_string()));
            assert_eq!(
                reply.await.failure(),
                "MCP_CONNECTION_CLOSED unknown",
                "{status}"
            );
        }
    }
    assert_eq!(puppet.count("tools/call"), statuses.len());
}

#[tokio::test]
async fn at_max_requests_a_retry_is_unknown_and_a_held_call_gets_its_answer() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxRequests": 1}))
        .await;
    let client = proxy.client().answering(json!({}));
    client.call_with("s__t", json!({}), key("k")).await.seen();
    let mut held = json!({"name": "s__t", "arguments": {"ask": question(1)}});
    held["requestState"] =
        client.request("tools/call", held.clone()).await.result()["requestState"].clone();
    held["inputResponses"] = json!({"question": {"action": "accept"}});
    let _blocker = client.start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 3).await;

    assert_eq!(
        client.call("s__t", json!({})).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    assert_eq!(
        client
            .call_with("s__t", json!({}), key("k"))
            .await
            .failure(),
        "MCP_OVERLOADED unknown"
    );
    assert_eq!(
        client.request("tools/call", held).await.seen()["answer"]["result"]["action"],
        "accept"
    );
}

#[tokio::test]
async fn at_max_bytes_in_flight_a_large_retry_is_unknown() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let limits = json!({"maxMessageBytes": 300_000, "maxBytesInFlight": 300_000});
    let proxy = rig.serve(json!({"s": puppet.entry()}), limits).await;
    let client = proxy.client();
    let large = json!({"pad": "x".repeat(200_000), "bytes": 1});
    assert_eq!(
        client
            .call_with("s__t", large.clone(), key("k"))
            .await
            .text(),
        "x"
    );
    let _blocker = client.start_call("s__t", with(large.clone(), json!({"gate": "never"})));
    puppet.until("tools/call", 2).await;

    assert_eq!(
        client.call("s__t", large.clone()).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    assert_eq!(
        client.call_with("s__t", large, key("k")).await.failure(),
        "MCP_OVERLOADED unknown"
    );
}

#[tokio::test]
async fn a_stale_request_state_leaves_its_key_free() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let stale = json!({"name": "s__t", "arguments": {}, "requestState": "old", "_meta": key("k")});
    assert_eq!(
        proxy.client().request("tools/call", stale).await.code(),
        -32602
    );
    proxy
        .client()
        .call_with("s__t", json!({}), key("k"))
        .await
        .seen();
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn a_reply_without_room_is_recorded_as_lost_and_a_question_without_room_is_refused() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let sidecar = json!({"perUser": {"maxBytesInFlight": 50_000}, "auditLog": "audit.log"});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let reply = proxy.client().call("s__t", json!({"bytes": 200_000})).await;
    assert_eq!(reply.failure(), "MCP_RESULT_TOO_LARGE unknown");
    let audit = || std::fs::read_to_string(rig.folder.join("audit.log")).unwrap();
    until("the audit line", async || {
        audit().contains(r#""outcome":"unknown""#)
    })
    .await;

    for era in ERAS {
        let client = proxy.client().answering(json!({})).in_era(era).await;
        let padded = json!({"ask": question(30_000), "result": {"content": []}});
        assert_eq!(client.call("s__t", padded).await.failure(), "");
    }
    let refusals = puppet.events("answer");
    let reasons: Vec<_> = refusals
        .iter()
        .map(|answer| &answer["message"]["error"]["message"])
        .collect();
    assert_eq!(reasons, ["The proxy has no room for this request."; 2]);
}
