//! A call's record says what really became of the call, and the API says only what is known.

use crate::rig::*;

async fn get(proxy: &Proxy, path: &str) -> Value {
    proxy.admin("GET", path, Value::Null).await.1
}

async fn post(proxy: &Proxy, path: &str) -> Value {
    proxy.admin("POST", path, Value::Null).await.1
}

/// These fields of the newest call's record.
async fn latest(proxy: &Proxy, fields: &[&str]) -> Value {
    let calls = get(proxy, "/calls").await;
    fields.iter().map(|field| calls[0][field].clone()).collect()
}

#[tokio::test]
async fn a_record_tells_a_call_that_never_left_from_one_that_was_turned_away_or_answered() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let busy = OddServer::start(|seen| seen.is("tools/call").then(|| respond(429, &[], ""))).await;
    let servers = json!({"s": puppet.entry(), "busy": busy.entry()});
    let proxy = rig.serve(servers, json!({})).await;
    let fate = async || latest(&proxy, &["outcome", "sent", "answered", "rpcCode", "tried"]).await;
    let client = proxy.client();

    client
        .call("s__t", json!({"error": {"code": 4711, "message": "no"}}))
        .await;
    assert_eq!(
        fate().await,
        json!(["rpc_error", true, true, "4711", false])
    );
    client.call("s__t", json!({"exit": true})).await;
    assert_eq!(fate().await, json!(["unknown", true, false, null, false]));
    client.call("busy__t", json!({})).await;
    assert_eq!(fate().await, json!(["not_sent", true, false, null, false]));
    proxy
        .admin("POST", "/calls", json!({"tool": "s__t", "user": "ops"}))
        .await;
    assert_eq!(fate().await, json!(["ok", true, true, null, true]));

    post(&proxy, "/servers/s/pause").await;
    let held = client.start_call("s__t", json!({}));
    proxy.until_metric("queue_length", 1.0).await;
    assert_eq!(
        latest(&proxy, &["sent", "answered"]).await,
        json!([false, false])
    );
    post(&proxy, "/servers/s/resume").await;
    held.await.unwrap().seen();
}

#[tokio::test]
async fn the_waits_for_a_first_list_and_for_a_turn_to_start_have_their_own_names() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"gates": {"tools/list": "listed"}})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxStarting": 1}))
        .await;
    let is_waiting_for = async |field| latest(&proxy, &[field]).await[0].as_f64() > Some(0.0);

    let first = proxy.client().start_call("s__t", json!({}));
    until("the wait for the list", async || {
        is_waiting_for("listMs").await
    })
    .await;
    puppet.open("listed");
    first.await.unwrap().seen();

    puppet.rescript(json!({"gates": {"initialize": "started"}}));
    let starting = proxy.thread("a").start_call("s__t", json!({}));
    until("a start", async || {
        latest(&proxy, &["thread", "newSession"]).await == json!(["a", true])
    })
    .await;
    let queued = proxy.thread("b").start_call("s__t", json!({}));
    until("the wait for a turn", async || {
        let calls = get(&proxy, "/calls").await;
        calls
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["startQueueMs"].as_f64() > Some(0.0))
    })
    .await;
    puppet.open("started");
    starting.await.unwrap().seen();
    queued.await.unwrap().seen();
    assert!(!is_waiting_for("listMs").await);
}

#[tokio::test]
async fn a_retry_names_the_call_that_it_has_joined() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let start = || {
        let (client, key) = (proxy.client(), json!({"mcp-sidecar/idempotencyKey": "k"}));
        tokio::spawn(async move { client.call_with("s__t", json!({"gate": "g"}), key).await })
    };
    let first = start();
    until("the call", async || {
        latest(&proxy, &["sent"]).await == json!([true])
    })
    .await;
    let id = latest(&proxy, &["id"]).await;
    let retry = start();
    until("the retry", async || {
        latest(&proxy, &["joined"]).await == id
    })
    .await;
    puppet.open("g");
    assert_eq!(first.await.unwrap().text(), retry.await.unwrap().text());
    assert_eq!(
        latest(&proxy, &["replay", "sent"]).await,
        json!([true, false])
    );
}

#[tokio::test]
async fn a_pasted_failure_finds_its_call_and_a_forgotten_id_points_to_the_logs() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let failed = proxy.client().call("s__t", json!({"exit": true})).await;
    let id = latest(&proxy, &["id"]).await[0].clone();
    proxy
        .user("other")
        .call("s__t", json!({"exit": true}))
        .await;

    let pasted: String = url::form_urlencoded::byte_serialize(failed.text().as_bytes()).collect();
    let found = get(&proxy, &format!("/calls?search={pasted}")).await;
    assert_eq!(json!([found[0]["id"], found[1]]), json!([id, null]));
    let unknown = get(&proxy, "/calls/0123456789abcdef").await;
    assert!(unknown["error"].as_str().unwrap().contains("audit log"));
}

#[tokio::test]
async fn calls_that_wait_for_a_paused_server_fail_as_soon_as_it_is_disabled_or_their_user_is_forgotten()
 {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({}), json!({})).await;
    let entry = puppet.entry_with(json!({"name": "s", "callTimeout": "1h"}));
    proxy.admin("POST", "/servers", entry).await;
    proxy.client().until_names(&["s__t"]).await;
    post(&proxy, "/servers/s/pause").await;
    let [ann, bob] = ["ann", "bob"].map(|user| proxy.user(user).start_call("s__t", json!({})));
    proxy.until_metric("queue_length", 2.0).await;

    proxy.admin("DELETE", "/users/ann", Value::Null).await;
    assert_eq!(ann.await.unwrap().failure(), "MCP_DENIED not_sent");
    assert!(!bob.is_finished());
    proxy
        .admin("PATCH", "/servers/s", json!({"enabled": false}))
        .await;
    assert_eq!(bob.await.unwrap().failure(), "MCP_DENIED not_sent");

    let enabled = proxy
        .admin("PATCH", "/servers/s", json!({"enabled": true}))
        .await;
    assert_eq!(enabled.1["paused"], true);
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn the_status_has_what_the_config_ignores_or_hides() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({}), json!({})).await;
    proxy
        .admin("POST", "/servers", puppet.entry_with(json!({"name": "s"})))
        .await;
    proxy.admin("PUT", "/profiles/p", json!({})).await;
    assert_eq!(get(&proxy, "/status").await["configWarnings"], json!([]));

    let entry = puppet.entry_with(json!({"timeout_ms": 5}));
    rig.configure(json!({"s": entry}), json!({"profiles": {"p": {}}}));
    proxy.reload().await;
    let status = get(&proxy, "/status").await;
    let warnings = status["configWarnings"].as_array().unwrap();
    assert_eq!(warnings.len(), 3, "{status}");
    for (warning, part) in warnings.iter().zip([
        "`timeout_ms`",
        r#"server "s" hides"#,
        r#"profile "p" hides"#,
    ]) {
        assert!(warning.as_str().unwrap().contains(part), "{warning}");
    }
    proxy.client().until_names(&["s__t"]).await;
}

#[tokio::test]
async fn a_server_that_nobody_has_reached_is_not_said_to_work() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry(), "own": {"url": "http://127.0.0.1:9/${caller:user}"}});
    let proxy = rig.serve(servers, json!({})).await;
    proxy.client().pid("s__t").await;
    assert_eq!(get(&proxy, "/servers/s").await["checked"], true);
    proxy.stop(Signal::TERM).await;

    let proxy = rig.start().await;
    proxy.client().names().await;
    let server = get(&proxy, "/servers/s").await;
    assert_eq!(
        json!([server["state"], server["checked"]]),
        json!(["idle", false])
    );
    let refreshed = post(&proxy, "/servers/own/refresh").await;
    assert_eq!(
        json!([refreshed["ok"], refreshed["checked"]]),
        json!([false, false])
    );
}

#[tokio::test]
async fn a_store_that_can_be_read_but_takes_no_keys_is_down_until_it_takes_them_again() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.until_metric("store_up", 1.0).await;
    let file = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    let refuse = "CREATE TRIGGER full BEFORE INSERT ON calls BEGIN SELECT RAISE(FAIL, 'full'); END";
    file.execute_batch(refuse).unwrap();
    let key = json!({"mcp-sidecar/idempotencyKey": "k"});
    proxy
        .client()
        .call_with("s__t", json!({}), key)
        .await
        .failure();
    proxy.until_metric("store_up", 0.0).await;
    file.execute_batch("DROP TRIGGER full").unwrap();
    proxy.until_metric("store_up", 1.0).await;
}
