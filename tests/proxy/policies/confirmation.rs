//! Calls that wait for a person to agree.

use crate::rig::*;

const ELICIT: &str = "elicitation/create";
const DENIED: &str = "MCP_DENIED not_sent";

fn keyed(key: &str) -> Value {
    json!({"mcp-sidecar/idempotencyKey": key})
}

async fn saying(proxy: &Proxy, action: &str, era: Era) -> Client {
    let answer = json!({"action": action, "content": {"allow": true, "name": "Tester"}});
    proxy.user("u").answering(answer).in_era(era).await
}

async fn waiting(proxy: &Proxy, count: usize) -> Value {
    let mut calls = Value::Null;
    until("calls to wait", async || {
        calls = proxy.admin("GET", "/confirmations", Value::Null).await.1;
        calls.as_array().is_some_and(|calls| calls.len() == count)
    })
    .await;
    calls
}

async fn decide(proxy: &Proxy, call: &Value, verdict: &str, body: Value) -> u16 {
    let path = format!("/confirmations/{}/{verdict}", call["id"].as_str().unwrap());
    proxy.admin("POST", &path, body).await.0
}

async fn last_record(proxy: &Proxy) -> Value {
    proxy.admin("GET", "/calls", Value::Null).await.1[0].take()
}

#[tokio::test]
async fn the_client_is_shown_the_arguments_that_are_sent_and_only_accept_is_yes() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let hook = service(|_, _| (200, json!({"arguments": {"path": "a\u{202e}b"}}))).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"]}));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"hooks": [{"url": hook}]}))
        .await;
    for era in ERAS {
        let calls_before = puppet.count("tools/call");
        for action in ["decline", "cancel", "maybe"] {
            let reply = saying(&proxy, action, era)
                .await
                .call("s__t", json!({}))
                .await;
            assert_eq!(reply.failure(), DENIED);
        }
        assert_eq!(puppet.count("tools/call"), calls_before);

        let client = saying(&proxy, "accept", era).await;
        for asked in 1..=2 {
            let seen = client.call("s__t", json!({"path": "other"})).await.seen();
            assert_eq!(seen["params"]["arguments"], json!({"path": "a\u{202e}b"}));
            assert_eq!(client.heard(ELICIT).len(), asked);
        }
        let message = client.heard(ELICIT)[0]["message"].take();
        assert!(
            message
                .as_str()
                .unwrap()
                .ends_with(r#"{"path":"a\u202eb"}"#),
            "{message}"
        );
        let record = last_record(&proxy).await;
        assert_eq!(
            [&record["confirmedBy"], &record["confirmerName"]],
            ["client", "Tester"]
        );
    }
}

#[tokio::test]
async fn destructive_goes_by_the_specifications_defaults() {
    let rig = Rig::new();
    let hinted = |name, annotations| tool(name, json!({"annotations": annotations}));
    let tools = json!([
        "silent",
        hinted(
            "reads",
            json!({"readOnlyHint": true, "destructiveHint": true})
        ),
        hinted("adds", json!({"destructiveHint": false})),
        hinted("writes", json!({"readOnlyHint": false})),
    ]);
    let puppet = rig.puppet(json!({"tools": tools})).await;
    let servers = json!({
        "word": puppet.entry_with(json!({"confirmTools": "destructive"})),
        "list": puppet.entry_with(json!({"confirmTools": ["destructive", "add*"]})),
    });
    let proxy = rig.serve(servers, json!({})).await;
    let client = saying(&proxy, "decline", Modern).await;
    let mut held = Vec::new();
    for name in client.names().await {
        if client.call(&name, json!({})).await.failure() == DENIED {
            held.push(name);
        }
    }
    assert_eq!(
        held,
        [
            "word__silent",
            "word__writes",
            "list__silent",
            "list__adds",
            "list__writes"
        ]
    );

    rig.configure(
        json!({"s": puppet.entry_with(json!({"confirmTools": "write*"}))}),
        json!({}),
    );
    let (status, output) = rig.run(&["check"]).await;
    assert!(
        status != 0 && output.contains("a list of globs"),
        "{output}"
    );
}

#[tokio::test]
async fn a_yes_lasts_through_the_servers_own_rounds_but_can_not_be_forged_or_reused() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"era": "modern"})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"confirmTools": ["*"]}))}),
            json!({}),
        )
        .await;
    let arguments = json!({"ask": {"method": "roots/list"}});
    for meta in [json!({}), keyed("k")] {
        let client = saying(&proxy, "accept", Modern).await;
        client
            .call_with("s__t", arguments.clone(), meta)
            .await
            .seen();
        assert_eq!(
            (client.heard(ELICIT).len(), client.heard("roots/list").len()),
            (1, 1)
        );
    }
    let client = saying(&proxy, "accept", Modern).await;
    let round = json!({"name": "s__t", "arguments": arguments, "requestState": "asked", "inputResponses": {}});
    let asked = client.request("tools/call", round.clone()).await;
    assert_eq!(
        asked.result()["inputRequests"]["question"]["method"],
        ELICIT
    );

    let answers = json!({"question": {"action": "accept"}});
    let other_arguments = json!({"arguments": {}, "requestState": asked.result()["requestState"], "inputResponses": answers});
    assert_eq!(
        client
            .request("tools/call", with(round, other_arguments))
            .await
            .code(),
        -32602
    );
    assert_eq!(puppet.count("tools/call"), 4);
}

#[tokio::test]
async fn retries_under_one_key_ask_once_whatever_the_answer() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"confirmTools": ["t"]}))}),
            json!({}),
        )
        .await;
    for era in ERAS {
        for (action, failure) in [("accept", ""), ("decline", DENIED)] {
            let client = saying(&proxy, action, era).await;
            for _ in 0..2 {
                let reply = client
                    .call_with("s__t", json!({}), keyed(&format!("{era:?} {action}")))
                    .await;
                assert_eq!(
                    (reply.failure().as_str(), client.heard(ELICIT).len()),
                    (failure, 1)
                );
            }
        }
    }
    assert_eq!(puppet.count("tools/call"), 2);

    // A call that was waiting when the proxy died has not used its key.
    let client = proxy.user("u").header("idempotency-key", "crash");
    let call = client.start_call("s__t", json!({}));
    waiting(&proxy, 1).await;
    call.abort();
    proxy.stop(Signal::KILL).await;
    let proxy = rig.start().await;
    let client = client.via(&proxy);
    let retries = [(); 2].map(|()| client.start_call("s__t", json!({})));
    let calls = waiting(&proxy, 1).await;
    assert_eq!(decide(&proxy, &calls[0], "approve", Value::Null).await, 204);
    for retry in retries {
        retry.await.unwrap().seen();
    }
    assert_eq!(puppet.count("tools/call"), 3);
}

#[tokio::test]
async fn an_operator_decides_each_call_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"], "confirmBy": "operator"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = saying(&proxy, "accept", Modern).await;

    let first = client.start_call("s__t", json!({"n": 1}));
    waiting(&proxy, 1).await;
    let second = client.start_call("s__t", json!({"n": 2}));
    let calls = waiting(&proxy, 2).await;
    assert_eq!(
        [&calls[1]["user"], &calls[1]["tool"], &calls[1]["arguments"]],
        ["u", "s__t", r#"{"n":2}"#]
    );
    assert_eq!(
        decide(&proxy, &calls[0], "deny", json!({"reason": "not today"})).await,
        204
    );
    let denied = first.await.unwrap();
    assert!(denied.failure() == DENIED && denied.text().contains("not today"));
    assert_eq!(decide(&proxy, &calls[0], "approve", Value::Null).await, 404);
    assert_eq!(
        decide(&proxy, &calls[1], "approve", json!({"name": "on call"})).await,
        204
    );
    assert_eq!(second.await.unwrap().seen()["params"]["arguments"]["n"], 2);
    let record = last_record(&proxy).await;
    assert_eq!(
        [&record["confirmedBy"], &record["confirmerName"]],
        ["operator", "on call"]
    );

    let abandoned = client.start_call("s__t", json!({}));
    waiting(&proxy, 1).await;
    abandoned.abort();
    waiting(&proxy, 0).await;

    let outdated = client.start_call("s__t", json!({}));
    let calls = waiting(&proxy, 1).await;
    puppet.rescript(json!({"tools": [tool("t", json!({"description": "Does more now."}))]}));
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    decide(&proxy, &calls[0], "approve", Value::Null).await;
    assert_eq!(outdated.await.unwrap().failure(), DENIED);

    let drained = client.start_call("s__t", json!({}));
    waiting(&proxy, 1).await;
    proxy.signal(Signal::TERM);
    assert_eq!(
        drained.await.unwrap().failure(),
        "MCP_SERVER_UNAVAILABLE not_sent"
    );
    assert_eq!(
        (puppet.count("tools/call"), client.heard(ELICIT).len()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_call_that_nobody_answers_for_never_runs() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"], "confirmTimeout": "50ms"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let silent = proxy.client().answering(Value::Null).in_era(Legacy).await;
    for client in [proxy.client(), silent] {
        let reply = client.call("s__t", json!({})).await;
        assert!(reply.failure() == DENIED && reply.text().contains("confirmTimeout"));
    }
    let (status, output) = rig.run(&["call", "s__t"]).await;
    assert!(
        status == 1 && output.contains("the admin API is off"),
        "{output}"
    );
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn a_waiting_call_follows_reloads_and_its_users_removal_and_its_consent_is_audited() {
    let rig = Rig::new();
    let (puppet, other) = (rig.puppet(json!({})).await, rig.puppet(json!({})).await);
    let servers = |puppet: &Puppet| json!({"s": puppet.entry_with(json!({"confirmTools": ["t"]}))});
    let sidecar = json!({"auditLog": "audit.jsonl"});
    let proxy = rig.serve(servers(&other), sidecar.clone()).await;
    let client = proxy.user("u");

    let of_removed_user = client.start_call("s__t", json!({}));
    waiting(&proxy, 1).await;
    proxy.admin("DELETE", "/users/u", Value::Null).await;
    assert_eq!(of_removed_user.await.unwrap().failure(), DENIED);

    let repointed = client.start_call("s__t", json!({}));
    let calls = waiting(&proxy, 1).await;
    rig.configure(servers(&puppet), sidecar);
    proxy.reload().await;
    decide(&proxy, &calls[0], "approve", Value::Null).await;
    assert_eq!(repointed.await.unwrap().failure(), DENIED);

    let left = client
        .header("idempotency-key", "k")
        .start_call("s__t", json!({}));
    let calls = waiting(&proxy, 1).await;
    left.abort();
    until("the caller to leave", async || {
        proxy.metric("requests_in_flight", "").await == 0.0
    })
    .await;
    decide(&proxy, &calls[0], "approve", json!({"name": "on call"})).await;
    puppet.until("tools/call", 1).await;
    let line = format!(
        r#""confirmed":{},"confirmedBy":"operator","confirmerName":"on call""#,
        calls[0]["id"]
    );
    let audit = || std::fs::read_to_string(rig.folder.join("audit.jsonl")).unwrap();
    until("the audit line", async || audit().contains(&line)).await;
    assert_eq!(other.count("tools/call"), 0);
}

#[tokio::test]
async fn a_pause_does_not_let_a_call_slip_past_a_new_rule() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    proxy.admin("POST", "/servers/s/pause", Value::Null).await;
    let queued = proxy.client().start_call("s__t", json!({}));
    proxy.until_metric("queue_length", 1.0).await;
    rig.configure(
        json!({"s": puppet.entry_with(json!({"confirmTools": ["t"]}))}),
        json!({}),
    );
    proxy.reload().await;
    proxy.admin("POST", "/servers/s/resume", Value::Null).await;
    assert_eq!(queued.await.unwrap().failure(), DENIED);
}

#[tokio::test]
async fn a_waiting_key_that_has_run_elsewhere_is_not_said_to_be_unsent() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let first = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"confirmTools": ["t"]}))}),
            json!({}),
        )
        .await;
    let second = rig.start().await;
    let client = first.user("u").header("idempotency-key", "k");
    let waiting_call = client.start_call("s__t", json!({}));
    waiting(&first, 1).await;
    let retry = client
        .via(&second)
        .answering(json!({"action": "accept", "content": {"allow": true}}));
    let seen = retry.call("s__t", json!({})).await.seen();
    first.signal(Signal::TERM);
    assert_eq!(waiting_call.await.unwrap().seen(), seen);
}

#[tokio::test]
async fn a_keyed_call_stops_waiting_when_its_client_ends_its_session() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"confirmTools": ["t"]}))}),
            json!({}),
        )
        .await;
    let client = proxy
        .client()
        .header("idempotency-key", "k")
        .in_era(Legacy)
        .await;
    let _call = client.start_call("s__t", json!({}));
    waiting(&proxy, 1).await;
    client
        .open(http::Method::DELETE, &Value::Null, String::new())
        .await;
    waiting(&proxy, 0).await;
}

#[tokio::test]
async fn a_windows_call_is_judged_by_the_hints_of_its_own_process() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    puppet.rescript(json!({"tools": [tool("t", json!({"annotations": {"readOnlyHint": true}}))]}));
    laptop.configure(
        json!({"s": puppet.entry()}),
        json!({"profiles": {"default": {"readOnly": true}}}),
    );
    let mut window = laptop.window("a", &["--server", "s"]).await;
    window.seen("t").await;

    puppet.rescript(json!({"tools": ["t"]}));
    window
        .call("t", json!({"announce": "notifications/tools/list_changed"}))
        .await;
    window.until_heard("notifications/tools/list_changed").await;
    assert_eq!(window.call("t", json!({})).await.code(), -32602);
}

#[tokio::test]
async fn a_form_that_is_accepted_without_a_yes_in_it_runs_nothing() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"]}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    for era in ERAS {
        for content in [
            json!(null),
            json!({}),
            json!({"allow": false}),
            json!({"allow": "true"}),
        ] {
            let answer = json!({"action": "accept", "content": content});
            let client = proxy.client().answering(answer).in_era(era).await;
            assert_eq!(client.call("s__t", json!({})).await.failure(), DENIED);
            let schema = &client.heard(ELICIT)[0]["requestedSchema"];
            assert_eq!(schema["required"], json!(["allow"]));
            assert_eq!(schema["properties"]["allow"].get("default"), None);
        }
    }
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn long_arguments_are_cut_in_the_list_given_whole_on_request_and_never_cut_in_a_form() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"]}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = saying(&proxy, "accept", Legacy).await;
    let arguments = json!({"text": "\u{7f}".repeat(500_000)});
    let call = client.start_call("s__t", arguments.clone());

    let listed = waiting(&proxy, 1).await[0].take();
    assert!(listed.to_string().len() < 50_000 && client.heard(ELICIT).is_empty());
    assert_eq!(
        json!([listed["argumentsCut"], listed["argumentsBytes"]]),
        json!([true, arguments.to_string().len()])
    );
    let path = format!(
        "/confirmations/{}/arguments",
        listed["id"].as_str().unwrap()
    );
    assert!(proxy.admin("GET", &path, Value::Null).await == (200, arguments));
    assert_eq!(decide(&proxy, &listed, "deny", Value::Null).await, 204);
    assert_eq!(call.await.unwrap().failure(), DENIED);
    assert_eq!(proxy.admin("GET", &path, Value::Null).await.0, 404);
}

#[tokio::test]
async fn a_keyed_request_that_brings_the_yes_can_be_repeated() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"confirmTools": ["t"]}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = saying(&proxy, "accept", Modern).await;
    let mut params = json!({"name": "s__t", "_meta": keyed("k")});
    let asked = client.request("tools/call", params.clone()).await;
    params["requestState"] = asked.result()["requestState"].clone();
    params["inputResponses"] =
        json!({"question": {"action": "accept", "content": {"allow": true}}});
    let first = client.request("tools/call", params.clone()).await.seen();
    assert_eq!(
        client.request("tools/call", params.clone()).await.seen(),
        first
    );

    params["_meta"] = keyed("unknown");
    assert_eq!(client.request("tools/call", params).await.code(), -32602);
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn a_pause_does_not_let_a_call_slip_past_a_new_hook() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    proxy.admin("POST", "/servers/s/pause", Value::Null).await;
    let held = proxy.client().start_call("s__t", json!({}));
    proxy.until_metric("queue_length", 1.0).await;

    let hook = json!({"url": service(|_, _| (200, json!({}))).await});
    rig.configure(json!({"s": puppet.entry()}), json!({"hooks": [hook]}));
    proxy.reload().await;
    proxy.admin("POST", "/servers/s/resume", Value::Null).await;
    assert_eq!(held.await.unwrap().failure(), DENIED);
    assert_eq!(puppet.count("tools/call"), 0);
}
