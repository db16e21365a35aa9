//! Hooks that see a tool's result.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::rig::*;

const WITHHELD: &str = "MCP_DENIED unknown";

fn text_result(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

/// A hook that answers with the JSON in the result's text. Returns its entry, and what it has seen.
async fn obedient_hook(more: Value) -> (Value, Arc<Mutex<Vec<Value>>>) {
    let seen = Arc::<Mutex<Vec<Value>>>::default();
    let journal = seen.clone();
    let url = service(move |_, body| {
        let body: Value = serde_json::from_str(body).unwrap();
        let answer = serde_json::from_str(body["result"]["content"][0]["text"].as_str().unwrap());
        journal.lock().push(body);
        answer.map_or((500, json!({})), |answer| (200, answer))
    });
    (with(json!({"url": url.await, "on": "result"}), more), seen)
}

fn answered_with(answer: Value) -> Value {
    json!({"result": text_result(&answer.to_string())})
}

#[tokio::test]
async fn a_hook_passes_replaces_or_withholds_a_result_before_it_is_stored_or_paged() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "other"]})).await;
    let (hook, seen) = obedient_hook(json!({"tools": ["s__t"]})).await;
    let sidecar = json!({"hooks": [hook], "profiles": {"default": {"maxResultChars": 5}}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let client = proxy.user("u");

    let passed = answered_with(json!({}));
    assert_eq!(client.call("s__t", passed.clone()).await.text(), "{}");
    let expected = json!({"server": "s", "tool": "t", "arguments": passed, "result": passed["result"], "profile": "default", "user": "u", "thread": "default"});
    assert_eq!(seen.lock().drain(..).collect::<Vec<_>>(), [expected]);
    assert_eq!(
        client
            .call("s__other", answered_with(json!({"deny": "no"})))
            .await
            .failure(),
        ""
    );

    for _ in 0..2 {
        let key = |key| json!({"mcp-sidecar/idempotencyKey": key});
        let replacing = answered_with(json!({"result": text_result("masked")}));
        assert_eq!(
            client.call_with("s__t", replacing, key("a")).await.text(),
            "maske"
        );
        let withheld = client
            .call_with(
                "s__t",
                answered_with(json!({"deny": "a card number"})),
                key("b"),
            )
            .await;
        assert_eq!(withheld.failure(), WITHHELD);
        assert!(
            withheld.text().contains("the call ran") && withheld.text().contains("a card number")
        );
    }
    assert_eq!((seen.lock().len(), puppet.count("tools/call")), (2, 4));

    let failures = [
        json!({"result": "masked"}),
        json!({"result": {"text": "masked"}}),
        json!({"arguments": {}}),
    ];
    for arguments in failures
        .map(answered_with)
        .into_iter()
        .chain([json!({"bytes": 9})])
    {
        assert_eq!(client.call("s__t", arguments).await.failure(), WITHHELD);
    }
}

#[tokio::test]
async fn a_tasks_result_is_inspected_and_paged_even_after_a_restart() {
    let rig = Rig::new();
    let (hook, seen) = obedient_hook(json!({"tools": ["*__t"]})).await;
    let replaced = answered_with(json!({"result": text_result("masked")}));
    let modern = rig.puppet(json!({"era": "modern", "results": {"tasks/get": with(json!({"taskId": "own-id"}), replaced)}})).await;
    let denied = answered_with(json!({"deny": "no"}));
    let legacy = rig
        .puppet(json!({"results": {"tasks/result": denied["result"]}}))
        .await;
    let sidecar = json!({"hooks": [hook], "profiles": {"default": {"maxResultChars": 5}}});
    let proxy = rig
        .serve(
            json!({"modern": modern.entry(), "legacy": legacy.entry()}),
            sidecar,
        )
        .await;

    let client = proxy.client().in_era(Legacy).await;
    let started = client
        .call(
            "legacy__t",
            json!({"result": {"task": {"taskId": "own-id"}}}),
        )
        .await;
    let task = json!({"taskId": started.result()["task"]["taskId"]});
    assert_eq!(
        client.request("tasks/get", task.clone()).await.result()["status"],
        "working"
    );
    let withheld = client.request("tasks/result", task).await;
    assert!(withheld.failure() == WITHHELD && withheld.text().contains("the call ran"));

    let client = proxy.client();
    let started = client
        .call(
            "modern__t",
            json!({"result": {"resultType": "task", "taskId": "own-id"}}),
        )
        .await;
    let task = json!({"taskId": started.result()["taskId"]});
    let ended = client.request("tasks/get", task.clone()).await;
    assert_eq!(ended.result()["result"]["content"][0]["text"], "maske");

    let _stream = client.listen(json!({"taskIds": [task["taskId"]]})).await;
    let announcing = json!({"announce": "notifications/tasks", "announced": denied, "result": text_result("{}")});
    client.call("modern__t", announcing).await.result();
    until("the update", async || {
        !client.heard("notifications/tasks").is_empty()
    })
    .await;
    assert_eq!(
        client.heard("notifications/tasks")[0]["result"]["isError"],
        true
    );
    assert!(seen.lock().iter().all(|request| request["tool"] == "t"));

    proxy.stop(Signal::TERM).await;
    let proxy = rig.start().await;
    let ended = proxy.client().request("tasks/get", task).await;
    assert_eq!(ended.result()["result"]["content"][0]["text"], "maske");
    assert_eq!(seen.lock().last().unwrap()["tool"], Value::Null);
}

#[tokio::test]
async fn a_hook_is_shown_just_the_headers_and_meta_keys_that_it_names() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let seen = Arc::<Mutex<Vec<Value>>>::default();
    let journal = seen.clone();
    let url = service(move |_, body| {
        let body: Value = serde_json::from_str(body).unwrap();
        journal.lock().push(json!([body["headers"], body["meta"]]));
        (200, json!({}))
    })
    .await;
    let showing = |on: &str| json!({"url": url, "on": on, "showHeaders": ["X-Run-Secret", "X-Absent"], "showMeta": ["mcp-sidecar/run"]});
    let hooks = json!({"hooks": [showing("call"), {"url": url}, showing("result")]});
    let proxy = rig.serve(json!({"s": puppet.entry()}), hooks).await;
    let client = proxy.user("u").header("x-run-secret", "MARKER-1");
    let meta = json!({"mcp-sidecar/run": {"token": "MARKER-2"}, "other": 1});
    let reply = client.call_with("s__t", json!({}), meta).await;

    let shown = json!([{"X-Run-Secret": "MARKER-1"}, {"mcp-sidecar/run": {"token": "MARKER-2"}}]);
    assert_eq!(*seen.lock(), [shown.clone(), json!([null, null]), shown]);
    assert!(!reply.raw.contains("MARKER") && !proxy.log().contains("MARKER"));
}
