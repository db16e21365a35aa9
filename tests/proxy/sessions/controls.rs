//! What an operator can do with the pool: warm sessions, sessions opened ahead, and pauses.

use crate::rig::*;

async fn sessions(proxy: &Proxy, query: &str) -> Vec<Value> {
    let (_, list) = proxy
        .admin("GET", &format!("/sessions{query}"), Value::Null)
        .await;
    list.as_array().unwrap().clone()
}

async fn until_warm(proxy: &Proxy, count: usize) -> Vec<Value> {
    let mut pids = Vec::new();
    until("warm sessions", async || {
        let warm = sessions(proxy, "")
            .await
            .into_iter()
            .filter(|session| session["state"] == "warm");
        pids = warm.map(|session| session["pid"].clone()).collect();
        pids.len() == count
    })
    .await;
    pids
}

#[tokio::test]
async fn each_warm_session_goes_to_one_new_scope_and_is_replaced() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"warm": 1}))}),
            json!({}),
        )
        .await;
    for thread in ["a", "b"] {
        let warm = until_warm(&proxy, 1).await;
        assert_eq!([proxy.thread(thread).pid("s__t").await], warm[..]);
    }
    until_warm(&proxy, 1).await;
    assert_eq!(proxy.metric("warm_hits_total", "").await, 2.0);

    rig.configure(
        json!({"s": puppet.entry_with(json!({"warm": 0}))}),
        json!({}),
    );
    proxy.reload().await;
    until_warm(&proxy, 0).await;
}

#[tokio::test]
async fn warm_is_an_error_where_the_process_depends_on_its_scope() {
    let rig = Rig::new();
    rig.configure(
        json!({"s": {"command": "cat", "warm": 1}}),
        json!({"workspaces": {"root": "w"}}),
    );
    let (status, output) = rig.run(&["check"]).await;
    assert!(
        status != 0 && output.contains("POST /api/v1/sessions"),
        "{output}"
    );
}

#[tokio::test]
async fn a_session_is_opened_ahead_and_closed_by_its_id() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"workspaces": {"root": "w"}}),
        )
        .await;
    for (body, status) in [
        (json!({"user": "u", "thread": "t"}), 202),
        (json!({"user": "u", "server": "s"}), 202),
        (json!({"server": "none"}), 404),
        (json!({"profile": "none"}), 404),
        (json!({"usr": "u"}), 400),
        (json!({"user": ""}), 400),
    ] {
        assert_eq!(proxy.admin("POST", "/sessions", body).await.0, status);
    }
    let mut opened = Vec::new();
    until("both to open", async || {
        opened = sessions(&proxy, "?user=u").await;
        opened
            .iter()
            .filter(|session| session["state"] == "idle")
            .count()
            == 2
    })
    .await;
    assert_eq!(proxy.user("u").pid("s__t").await, opened[0]["pid"]);

    assert_eq!(
        proxy.admin("DELETE", "/sessions/", Value::Null).await.0,
        404
    );
    let path = format!("/sessions/{}", opened[1]["id"].as_str().unwrap());
    assert_eq!(proxy.admin("DELETE", &path, Value::Null).await.0, 204);
    assert_eq!(proxy.admin("DELETE", &path, Value::Null).await.0, 404);
    until_gone(&opened[1]["pid"]).await;
    assert_eq!(sessions(&proxy, "?user=u").await.len(), 1);
}

#[tokio::test]
async fn a_pause_waits_for_calls_and_holds_new_ones_across_a_change_of_entry() {
    let rig = Rig::new();
    let old = rig.puppet(json!({"name": "old"})).await;
    let new = rig.puppet(json!({"name": "new"})).await;
    let proxy = rig.serve(json!({"s": old.entry()}), json!({})).await;
    let running = proxy.client().start_call("s__t", json!({"gate": "go"}));
    old.until("tools/call", 1).await;

    let meanwhile = async {
        until("the pause", async || {
            proxy.admin("GET", "/servers/s", Value::Null).await.1["paused"] == true
        })
        .await;
        let waiting = proxy.client().start_call("s__t", json!({}));
        proxy.until_metric("queue_length", 1.0).await;
        old.open("go");
        waiting.await.unwrap()
    };
    let operator = async {
        assert_eq!(
            proxy.admin("POST", "/servers/s/pause", Value::Null).await.0,
            200
        );
        assert_eq!(proxy.metric("tool_calls_total", "").await, 1.0);
        assert_eq!(running.await.unwrap().seen()["server"], "old");

        rig.configure(json!({"s": new.entry()}), json!({}));
        proxy.reload().await;
        assert_eq!(
            proxy
                .admin("POST", "/servers/s/resume", Value::Null)
                .await
                .0,
            200
        );
    };
    let (waited, ()) = tokio::join!(meanwhile, operator);
    assert_eq!(waited.seen()["server"], "new");
}

#[tokio::test]
async fn a_call_that_outwaits_a_pause_is_not_sent_even_with_a_key() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "300ms"}))}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    proxy.admin("POST", "/servers/s/pause", Value::Null).await;
    for meta in [json!({}), json!({"mcp-sidecar/idempotencyKey": "k"})] {
        let reply = proxy.client().call_with("s__t", json!({}), meta).await;
        assert_eq!(reply.failure(), "MCP_TOOL_TIMEOUT not_sent");
    }
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn a_tool_that_is_denied_during_a_pause_does_not_run() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    proxy.admin("POST", "/servers/s/pause", Value::Null).await;
    let waiting = proxy.client().start_call("s__t", json!({}));
    proxy.until_metric("queue_length", 1.0).await;

    rig.configure(
        json!({"s": puppet.entry_with(json!({"denyTools": ["t"]}))}),
        json!({}),
    );
    proxy.reload().await;
    proxy.admin("POST", "/servers/s/resume", Value::Null).await;
    assert_eq!(waiting.await.unwrap().failure(), "MCP_DENIED not_sent");
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn a_later_round_that_outwaits_a_pause_does_not_deny_the_first() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"era": "modern"})).await;
    let entry = puppet.entry_with(json!({"callTimeout": "300ms"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    proxy.client().names().await;
    proxy.admin("POST", "/servers/s/pause", Value::Null).await;
    let params = json!({"name": "s__t", "requestState": "asked"});
    let reply = proxy.client().request("tools/call", params).await;
    assert_eq!(reply.failure(), "MCP_TOOL_TIMEOUT unknown");
}

#[tokio::test]
async fn a_call_is_not_offered_one_stale_warm_session_after_another() {
    let rig = Rig::new();
    let mut puppet = rig
        .puppet(json!({"transport": "http", "noStream": true}))
        .await;
    let entry = puppet.entry_with(json!({"warm": 5}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    proxy.client().names().await;
    until_warm(&proxy, 5).await;

    puppet.stop().await;
    puppet.start().await;
    proxy.thread("new").pid("s__t").await;
    assert_eq!(puppet.count("tools/call"), 1);
}
