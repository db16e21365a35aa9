//! A session that holds a caller's state is never replaced without her being told, once.

use futures_util::future::join_all;

use crate::rig::*;

/// Kills the process of the caller's session with `s`, and waits until the proxy has noticed.
async fn crash(proxy: &Proxy, client: &Client) {
    let before = proxy.metric("evictions_total", "disconnected").await;
    signal(&client.pid("s__t").await, Signal::KILL);
    let has_noticed = async || proxy.metric("evictions_total", "disconnected").await > before;
    until("the crash", has_noticed).await;
}

async fn assert_told_once(client: &Client, reason: &str) {
    let first = client.call("s__t", json!({})).await;
    assert_eq!(first.reset(), "notice", "{first:?}");
    assert!(
        first.seen().is_object() && first.raw.contains(reason),
        "{first:?}"
    );
    assert_eq!(client.reset("s__t").await, "");
}

#[tokio::test]
async fn each_way_of_losing_a_session_is_told_once_with_its_reason() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.thread("t");
    assert_eq!(client.reset("s__t").await, "");

    crash(&proxy, &client).await;
    assert_eq!(proxy.thread("new").reset("s__t").await, "");
    assert_told_once(&client, "exited").await;

    let reconfigure = async |settings| {
        rig.configure(json!({"s": puppet.entry_with(settings)}), json!({}));
        proxy.reload().await;
    };
    for (settings, reason) in [
        (json!({"idleTimeout": "50ms"}), "unused"),
        (json!({"maxLifetime": "50ms"}), "greatest age"),
        (json!({"maxSessions": 1}), "make room"),
    ] {
        let pid = client.pid("s__t").await;
        reconfigure(settings).await;
        proxy.thread("new").pid("s__t").await;
        until_gone(&pid).await;
        reconfigure(json!({})).await;
        assert_told_once(&client, reason).await;
    }
    reconfigure(json!({"env": {"MODE": "other"}})).await;
    assert_told_once(&client, "settings").await;
    assert!(proxy.metric("session_resets_total", "").await >= 5.0);
}

#[tokio::test]
async fn a_remote_server_that_has_forgotten_a_session_is_a_reset_unless_it_has_none() {
    for (era, expected) in [("legacy", "notice"), ("modern", "")] {
        let rig = Rig::new();
        let mut puppet = rig.puppet(json!({"transport": "http", "era": era})).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        proxy.thread("t").pid("s__t").await;
        puppet.stop().await;
        puppet.start().await;
        assert_eq!(proxy.thread("t").reset("s__t").await, expected);
        assert_eq!(puppet.count("tools/call"), 2);
    }
}

#[tokio::test]
async fn each_conversation_that_has_used_a_shared_session_is_told() {
    let rig = Rig::new();
    let entry = rig
        .puppet(json!({}))
        .await
        .entry_with(json!({"isolation": "shared"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let legacy = proxy.client().in_era(Legacy).await;
    let callers = [proxy.user("ann"), proxy.thread("t"), legacy, proxy.client()];
    for caller in &callers {
        caller.pid("s__t").await;
    }
    crash(&proxy, &callers[0]).await;
    assert_eq!(proxy.user("new").reset("s__t").await, "");
    assert_eq!(proxy.client().in_era(Legacy).await.reset("s__t").await, "");
    for caller in &callers {
        assert_told_once(caller, "exited").await;
    }
}

#[tokio::test]
async fn a_call_that_must_not_run_on_a_blank_session_is_refused_and_the_next_runs() {
    let rig = Rig::new();
    let destructive = tool("wipe", json!({"annotations": {"destructiveHint": true}}));
    let puppet = rig.puppet(json!({"tools": ["t", destructive]})).await;
    for (settings, name, tool) in [
        (json!({}), "test", "s__wipe"),
        (json!({"onReset": "refuse"}), "test", "s__t"),
        (json!({}), "claude-code", "s__t"),
        (json!({}), "Visual Studio Code - Insiders", "s__t"),
    ] {
        let proxy = rig
            .serve(json!({"s": puppet.entry_with(settings)}), json!({}))
            .await;
        let client = proxy.client().greet_as(name, "2025-11-25").await;
        crash(&proxy, &client).await;
        let calls = puppet.count("tools/call");
        assert_eq!(client.reset(tool).await, "refusal");
        assert_eq!(puppet.count("tools/call"), calls);
        assert_eq!(client.reset(tool).await, "");

        // The next proxy has only the session id to know the client by.
        proxy.stop(Signal::TERM).await;
        let proxy = rig.start().await;
        assert_eq!(client.via(&proxy).reset(tool).await, "refusal");
    }
}

#[tokio::test]
async fn calls_that_were_made_together_are_refused_together() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"onReset": "refuse"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.thread("t");
    crash(&proxy, &client).await;
    puppet.rescript(json!({"gates": {"initialize": "go"}}));
    let calls = [(); 3].map(|()| client.start_call("s__t", json!({})));
    proxy.until_metric("calls_in_flight", 3.0).await;
    puppet.open("go");
    for reply in join_all(calls).await {
        assert_eq!(reply.unwrap().reset(), "refusal");
    }
    assert_eq!(client.reset("s__t").await, "");
}

#[tokio::test]
async fn the_notice_waits_for_a_result_that_can_carry_it_and_leaves_the_rest_alone() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.thread("t");
    crash(&proxy, &client).await;
    let error = json!({"error": {"code": -32602, "message": "no"}});
    assert_eq!(client.call("s__t", error).await.code(), -32602);

    let (block, structured) = (r#"{ "type":"text", "text":"\u0031" }"#, r#"{"n": 1.0}"#);
    let raw = format!(r#"{{"content":[{block}],"structuredContent":{structured}}}"#);
    let reply = client.call("s__t", json!({"raw": raw})).await;
    assert_eq!(reply.reset(), "notice");
    assert!(reply.raw.contains(block) && reply.raw.contains(structured));
}

#[tokio::test]
async fn no_notice_follows_a_failure_that_has_told_or_a_close_by_the_api() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    for user in ["crashed", "closed", "forgotten"] {
        for thread in ["now", "later"] {
            let client = proxy.user(user).header("x-mcp-thread", thread);
            client.pid("s__t").await;
            if user == "crashed" {
                let reply = client.call("s__t", json!({"exit": true})).await;
                assert!(reply.text().contains("The session is gone"), "{reply:?}");
            }
        }
    }
    proxy
        .admin("DELETE", "/sessions?user=closed", Value::Null)
        .await;
    proxy.admin("DELETE", "/users/forgotten", Value::Null).await;
    let assert_untold = async |proxy: &Proxy, thread| {
        for user in ["crashed", "closed", "forgotten"] {
            let client = proxy.user(user).header("x-mcp-thread", thread);
            assert_eq!(client.reset("s__t").await, "", "{user} {thread}");
        }
    };
    assert_untold(&proxy, "now").await;
    proxy.stop(Signal::TERM).await;
    assert_untold(&rig.start().await, "later").await;
}

#[tokio::test]
async fn after_a_restart_or_a_kill_the_callers_who_can_be_recognised_are_told() {
    for stop in [Signal::TERM, Signal::KILL] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        let known = [
            proxy.client().in_era(Legacy).await,
            proxy.user("ann"),
            proxy.thread("t"),
        ];
        for client in known.iter().chain([&proxy.client()]) {
            client.pid("s__t").await;
        }
        proxy.stop(stop).await;
        let proxy = rig.start().await;
        for client in &known {
            assert_told_once(&client.via(&proxy), "ended with the proxy").await;
        }
        for stranger in [proxy.client(), proxy.user("bob")] {
            assert_eq!(stranger.reset("s__t").await, "");
        }
    }
}

#[tokio::test]
async fn a_window_is_told_when_its_background_proxy_was_replaced() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let mut window = laptop.window("a", &[]).await;
    for is_killed in [false, true] {
        assert_eq!(window.call("s__t", json!({})).await.reset(), "");
        let pid = laptop.status().await["pid"].clone();
        signal(
            &pid,
            if is_killed {
                Signal::KILL
            } else {
                Signal::TERM
            },
        );
        until_gone(&pid).await;
        assert_eq!(window.call("s__t", json!({})).await.reset(), "notice");
    }
    let mut other = laptop.window("a", &[]).await;
    assert_eq!(other.call("s__t", json!({})).await.reset(), "");
}

#[tokio::test]
async fn a_new_secret_is_a_reset_but_strangers_with_their_own_values_are_new() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"env": {"KEY": "${header:X-Key}"}}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    for (client, expected) in [(proxy.user("ann"), "notice"), (proxy.client(), "")] {
        let with_key = |key| client.clone().header("x-key", key);
        assert_eq!(with_key("one").reset("s__t").await, "");
        assert_eq!(with_key("two").reset("s__t").await, expected);
        assert_eq!(with_key("one").reset("s__t").await, "");
    }
}

#[tokio::test]
async fn a_thread_may_be_named_where_the_config_says() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let sidecar = json!({"threadFrom": ["_meta.vscode.conversationId", "X-Chat"]});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let (meta, none) = (json!({"vscode.conversationId": "meta"}), json!({}));
    let in_chat = proxy.client().header("x-chat", "header");
    for (client, meta, thread) in [
        (proxy.thread("own"), &meta, "own"),
        (in_chat.clone(), &meta, "meta"),
        (in_chat, &none, "header"),
    ] {
        let seen = client
            .call_with("s__t", json!({}), meta.clone())
            .await
            .seen();
        assert_eq!(seen["pid"], proxy.thread(thread).pid("s__t").await);
        let key = "vscode.conversationId";
        assert_eq!(seen["params"]["_meta"][key], meta[key]);
    }
    let empty = json!({"vscode.conversationId": ""});
    let refusal = proxy.client().call_with("s__t", json!({}), empty).await;
    assert!(refusal.code() == -32602 && refusal.raw.contains("vscode.conversationId"));
}

#[tokio::test]
async fn a_lost_tasks_id_never_leads_to_another_task_with_the_same_id() {
    for settings in [json!({"isolation": "shared"}), json!({"stateless": true})] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        let proxy = rig
            .serve(json!({"s": puppet.entry_with(settings)}), json!({}))
            .await;
        let begin = async |client: &Client| {
            let task = json!({"result": {"task": {"taskId": "1"}}});
            client.call("s__t", task).await.result()["task"].clone()
        };
        let (ann, bob) = (proxy.user("ann"), proxy.user("bob"));
        let lost = begin(&ann).await;
        crash(&proxy, &ann).await;
        ann.request("tasks/get", lost.clone()).await.result();

        let other = begin(&bob).await;
        for (method, earlier) in [("tasks/get", 1), ("tasks/cancel", 0)] {
            assert!(
                ann.request(method, lost.clone())
                    .await
                    .raw
                    .contains("MCP_SESSION_RESET")
            );
            assert_eq!(puppet.count(method), earlier);
        }
        bob.request("tasks/get", other).await.result();
    }
}

#[tokio::test]
async fn a_keyed_call_whose_caller_has_hung_up_has_told_nobody() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.thread("t");
    crash(&proxy, &client).await;
    let (caller, key) = (client.clone(), json!({"mcp-sidecar/idempotencyKey": "k"}));
    let keyed =
        tokio::spawn(async move { caller.call_with("s__t", json!({"gate": "go"}), key).await });
    puppet.until("tools/call", 2).await;
    keyed.abort();
    proxy.until_metric("requests_in_flight", 0.0).await;
    puppet.open("go");
    proxy.until_metric("calls_in_flight", 0.0).await;
    assert_told_once(&client, "exited").await;
}

#[tokio::test]
async fn a_notice_that_the_model_cannot_have_read_is_given_again() {
    let rig = Rig::new();
    let reader = tool("read", json!({"annotations": {"readOnlyHint": true}}));
    let puppet = rig
        .puppet(json!({"tools": [tool("t", json!({})), reader]}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.user("ann").in_era(Legacy).await;

    crash(&proxy, &client).await;
    let trial = json!({"tool": "s__t", "user": "ann"});
    assert_eq!(proxy.admin("POST", "/calls", trial).await.0, 200);
    assert_told_once(&client, "exited").await;

    crash(&proxy, &client).await;
    let before = puppet.count("tools/call");
    let connections = async || proxy.metric("client_connections", "").await;
    let unread = client.start_call("s__read", json!({"gate": "go"}));
    puppet.until("tools/call", before + 1).await;
    let open = connections().await;
    unread.abort();
    until("the hang-up", async || connections().await < open).await;
    puppet.open("go");
    proxy.until_metric("calls_in_flight", 0.0).await;
    assert_told_once(&client, "exited").await;
}
