//! Calls with an idempotency key.

use tokio::io::AsyncWriteExt;

use crate::rig::*;

pub async fn keyed(client: &Client, key: &str, arguments: Value) -> Reply {
    client
        .call_with(
            "s__t",
            arguments,
            json!({"mcp-sidecar/idempotencyKey": key}),
        )
        .await
}

#[tokio::test]
async fn a_caller_that_timed_out_gets_the_result_later_and_the_tool_runs_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "300ms", "isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let arguments = json!({"gate": "go", "bytes": 3});
    for era in ERAS {
        assert_eq!(
            keyed(&proxy.client().in_era(era).await, "k", arguments.clone())
                .await
                .failure(),
            "MCP_TOOL_TIMEOUT unknown"
        );
    }
    puppet.open("go");
    until("the result", async || {
        keyed(&proxy.client(), "k", json!({"bytes": 3, "gate": "go"}))
            .await
            .text()
            == "xxx"
    })
    .await;
    assert_eq!(
        (
            puppet.count("tools/call"),
            puppet.count("notifications/cancelled")
        ),
        (1, 0)
    );

    assert_eq!(keyed(&proxy.client(), "k", json!({})).await.code(), -32602);
    until("another caller's own call", async || {
        keyed(&proxy.thread("other"), "k", arguments.clone())
            .await
            .text()
            == "xxx"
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
    until("the hang-up", async || {
        proxy.metric("requests_in_flight", "").await == 0.0
    })
    .await;
    proxy.thread("other").pid("s__t").await;
    assert_eq!(puppet.count("notifications/cancelled"), 0);

    client
        .notify("notifications/cancelled", json!({"requestId": 1}))
        .await;
    puppet.until("notifications/cancelled", 1).await;
    assert!(
        keyed(&client, "k", json!({"gate": "never"}))
            .await
            .failure()
            .ends_with("unknown")
    );
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn a_call_that_was_not_sent_frees_its_key() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"accepts": []}));
    assert_eq!(
        keyed(&proxy.client(), "k", json!({})).await.failure(),
        "MCP_AUTH_REQUIRED not_sent"
    );
    puppet.rescript(json!({"accepts": null}));
    keyed(&proxy.client(), "k", json!({})).await.seen();
}

#[tokio::test]
async fn a_retry_is_not_refused_by_the_rate_limit_as_if_nothing_had_run() {
    let rig = Rig::new();
    let profiles = json!({"profiles": {"default": {"rateLimit": {"perSecond": 0.001}}}});
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), profiles)
        .await;
    assert_eq!(
        keyed(&proxy.client(), "k", json!({})).await.seen(),
        keyed(&proxy.client(), "k", json!({})).await.seen()
    );
    assert_eq!(
        keyed(&proxy.client(), "new", json!({})).await.failure(),
        "MCP_RATE_LIMITED not_sent"
    );
}

#[tokio::test]
async fn a_legacy_client_cancels_a_call_whose_scope_was_in_its_meta() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().in_era(Legacy).await;
    let meta = json!({"mcp-sidecar/idempotencyKey": "k", "mcp-sidecar/thread": "t"});
    tokio::join!(
        client.call_with("s__t", json!({"gate": "never"}), meta),
        async {
            puppet.until("tools/call", 1).await;
            client
                .notify("notifications/cancelled", json!({"requestId": 1}))
                .await;
        }
    );
    puppet.until("notifications/cancelled", 1).await;
}

#[tokio::test]
async fn a_retry_gets_its_result_even_when_the_tool_can_no_longer_be_reached() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let first = keyed(&proxy.client(), "k", json!({})).await.seen();
    for servers in [json!({"s": {"command": "no-such-program"}}), json!({})] {
        rig.configure(servers, json!({}));
        proxy.reload().await;
        assert_eq!(keyed(&proxy.client(), "k", json!({})).await.seen(), first);
    }
}

#[tokio::test]
async fn a_retry_is_put_down_to_its_server_even_while_that_is_disabled() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let first = keyed(&proxy.client(), "k", json!({"exit": true})).await;
    assert_eq!(first.failure(), "MCP_CONNECTION_CLOSED unknown");
    rig.configure(
        json!({"s": puppet.entry_with(json!({"enabled": false}))}),
        json!({}),
    );
    proxy.reload().await;
    let retry = keyed(&proxy.client(), "k", json!({"exit": true})).await;
    // Each request has a record of its own.
    let without_id = |reply: &Reply| {
        let id = &reply.result()["_meta"]["mcp-sidecar/error"]["callId"];
        reply.json.to_string().replace(id.as_str().unwrap(), "")
    };
    assert_eq!(without_id(&retry), without_id(&first));
    assert_eq!(
        proxy
            .metric(
                "tool_calls_total",
                r#"outcome="unknown",server="s",tool="t""#
            )
            .await,
        2.0
    );
}

#[tokio::test]
async fn a_question_whose_reply_was_lost_is_asked_again_and_no_round_runs_twice() {
    for (era, rounds) in [("legacy", 1), ("modern", 2)] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({"era": era})).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        let (client, arguments) = (
            proxy.client().answering(json!({"roots": []})),
            json!({"ask": {"method": "roots/list"}}),
        );
        let params = json!({"name": "s__t", "arguments": arguments, "_meta": {"mcp-sidecar/idempotencyKey": "k"}});
        for _lost in 0..2 {
            assert_eq!(
                client.request("tools/call", params.clone()).await.result()["resultType"],
                "input_required"
            );
        }
        for _ in 0..2 {
            assert_eq!(
                keyed(&client, "k", arguments.clone()).await.seen()["answer"]["result"],
                json!({"roots": []})
            );
        }
        assert_eq!(puppet.count("tools/call"), rounds);
    }
}

#[tokio::test]
async fn a_call_that_nobody_waits_for_does_not_swallow_anothers_question() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().answering(json!({"roots": []}));
    let asking = client.start_call(
        "s__t",
        json!({"gate": "go", "ask": {"method": "roots/list"}}),
    );
    puppet.until("tools/call", 1).await;
    tokio::select! {
        _ = keyed(&client, "k", json!({"gate": "never"})) => panic!("the call ended"),
        () = puppet.until("tools/call", 2) => {}
    }
    until("the hang-up", async || {
        proxy.metric("requests_in_flight", "").await == 1.0
    })
    .await;
    puppet.open("go");
    until("the call", async || asking.is_finished()).await;
    assert_eq!(
        asking.await.unwrap().seen()["answer"]["result"],
        json!({"roots": []})
    );
}

#[tokio::test]
async fn an_open_question_outlasts_a_waiter_that_cannot_answer_but_not_a_drain() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"drainTimeout": "1h"}),
        )
        .await;
    let start = |client: Client| {
        tokio::spawn(async move {
            keyed(&client, "k", json!({"ask": {"method": "roots/list"}}))
                .await
                .seen()
        })
    };
    let asked = proxy.client().answering(Value::Null).in_era(Legacy).await;
    let first = start(asked.clone());
    until("the question", async || {
        !asked.heard("roots/list").is_empty()
    })
    .await;
    let second = start(proxy.client());
    until("both to wait", async || {
        proxy.metric("requests_in_flight", "").await == 2.0
    })
    .await;
    assert_eq!(proxy.stop(Signal::TERM).await, Some(0));
    for waiter in [first, second] {
        assert!(waiter.await.unwrap()["answer"]["error"].is_object());
    }
}

#[tokio::test]
async fn a_key_is_its_users_whatever_the_credential_and_else_the_credentials() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let keys = json!([{"key": "key-of-old", "tenant": "a"}, {"key": "key-of-new", "tenant": "a"}, {"key": "key-of-b", "tenant": "b"}]);
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"auth": {"keys": keys}}),
        )
        .await;
    for (credential, user, runs) in [
        ("old", "ann", 1),
        ("new", "ann", 1),
        ("b", "ann", 2),
        ("new", "bob", 3),
        ("old", "default", 4),
        ("old", "default", 4),
        ("new", "default", 5),
    ] {
        keyed(&proxy.member(credential, user), "k", json!({}))
            .await
            .seen();
        assert_eq!(puppet.count("tools/call"), runs, "{credential} {user}");
    }
}

#[tokio::test]
async fn the_key_may_be_a_header_unless_the_server_gets_that_header() {
    let rig = Rig::new();
    let (own, forwarding) = (
        rig.puppet(json!({})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let servers = json!({"s": own.entry(), "f": forwarding.entry_with(json!({"forwardHeaders": ["Idempotency-Key"]}))});
    let proxy = rig.serve(servers, json!({})).await;
    for era in ERAS {
        let client = proxy
            .client()
            .in_era(era)
            .await
            .header("idempotency-key", "k");
        client.call("s__t", json!({})).await.seen();
        assert_eq!(
            client.call("f__t", json!({})).await.seen()["headers"]["idempotency-key"],
            "k"
        );
    }
    keyed(&proxy.client(), "k", json!({})).await.seen();
    assert_eq!(
        [own.count("tools/call"), forwarding.count("tools/call")],
        [1, 2]
    );
}

#[tokio::test]
async fn a_retry_waits_for_a_first_attempt_that_is_still_being_checked() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let hook = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sidecar = json!({
        "hooks": [{"url": format!("http://{}", hook.local_addr().unwrap()), "timeout": "60s"}],
        "profiles": {"default": {"rateLimit": {"perSecond": 0.001}}},
    });
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let client = proxy.client();
    let call = async || keyed(&client, "k", json!({"bytes": 3})).await;
    let allow_once_both_wait = async {
        let (mut asked, _) = hook.accept().await.unwrap();
        proxy.until_metric("requests_in_flight", 2.0).await;
        let allowed = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}";
        asked.write_all(allowed).await.unwrap();
        asked
    };
    let (first, retry, _) = tokio::join!(call(), call(), allow_once_both_wait);
    assert_eq!([first.text(), retry.text()], ["xxx"; 2]);
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn its_record_says_how_it_ended_and_a_reused_request_id_does_not_cancel_it() {
    for era in ERAS {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        let sidecar = json!({"auditLog": "audit.jsonl"});
        let entry = puppet.entry_with(json!({"callTimeout": "1s"}));
        let proxy = rig.serve(json!({"s": entry}), sidecar).await;
        let client = proxy.client().in_era(era).await;
        let given_up = keyed(&client, "k", json!({"gate": "go"})).await;
        assert_eq!(given_up.failure(), "MCP_TOOL_TIMEOUT unknown");

        // Each of this client's requests has the id 1.
        client.names().await;
        client
            .notify("notifications/cancelled", json!({"requestId": 1}))
            .await;
        puppet.open("go");
        let audit = || std::fs::read_to_string(rig.folder.join("audit.jsonl")).unwrap();
        until("the audit line", async || audit().ends_with('\n')).await;
        let line: Value = serde_json::from_str(&audit()).unwrap();
        assert_eq!(line["outcome"], "ok");
        assert!(given_up.text().contains(line["id"].as_str().unwrap()));
        keyed(&client, "k", json!({"gate": "go"})).await.seen();
        assert_eq!(puppet.count("notifications/cancelled"), 0);
    }
}
