//! The record of each call, as the admin API, the logs and the audit log give it.

use crate::rig::*;

async fn calls(proxy: &Proxy, query: &str) -> Vec<Value> {
    let (status, calls) = proxy
        .admin("GET", &format!("/calls?{query}"), Value::Null)
        .await;
    assert_eq!(status, 200, "{calls}");
    calls.as_array().unwrap().clone()
}

async fn show(proxy: &Proxy, call: &Value) -> Value {
    let path = format!("/calls/{}", call["id"].as_str().unwrap());
    proxy.admin("GET", &path, Value::Null).await.1
}

/// The stages in which a call has spent any time.
fn stages(call: &Value) -> Vec<&str> {
    let has_time = |stage: &&str| call[format!("{stage}Ms")].as_f64().unwrap() > 0.0;
    ["hook", "queue", "connect", "server"]
        .into_iter()
        .filter(has_time)
        .collect()
}

#[tokio::test]
async fn a_record_says_whose_call_it_is_and_what_it_has_waited_for() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "hooked"]})).await;
    let hook = service(|_, _| (200, json!({}))).await;
    let servers = json!({"s": puppet.entry_with(json!({"maxConcurrentCalls": 1}))});
    let sidecar = json!({"hooks": [{"url": hook, "tools": ["s__hooked"]}], "queueTimeout": "1m"});
    let proxy = rig.serve(servers, sidecar).await;
    let ann = proxy.user("ann");
    let first = ann.start_call("s__hooked", json!({"gate": "g", "private": "MARKER"}));
    puppet.until("tools/call", 1).await;
    let second = ann.start_call("s__t", json!({}));
    proxy.until_metric("queue_length", 1.0).await;
    let in_flight = calls(&proxy, "outcome=in_flight").await;
    assert_eq!(stages(&in_flight[0]), ["queue"]);
    assert_eq!(in_flight[1]["outcome"], Value::Null);
    let server = proxy.admin("GET", "/servers/s", Value::Null).await.1;
    assert_eq!([&server["callsInFlight"], &server["queued"]], [2, 1]);

    puppet.open("g");
    let _ = tokio::join!(first, second);
    proxy.user("bob").call("s__t", json!({})).await;
    let [second, first] = &calls(&proxy, "user=ann&server=s&outcome=ok").await[..] else {
        panic!("ann has made two calls");
    };
    assert_eq!(stages(first), ["hook", "connect", "server"]);
    assert_eq!(stages(second), ["queue", "server"]);
    assert_eq!([&first["newSession"], &second["newSession"]], [true, false]);
    let sessions = proxy
        .admin("GET", "/sessions?user=ann", Value::Null)
        .await
        .1;
    assert_eq!(first["session"], sessions[0]["id"]);
    assert!(!show(&proxy, first).await.to_string().contains("MARKER"));
    assert_eq!(calls(&proxy, "search=HOOKED+ann").await.len(), 1);
    assert_eq!(calls(&proxy, "limit=1").await[0]["user"], "bob");
    for path in ["/calls?outcome=bad", "/calls?limit=x", "/calls?users=a"] {
        assert_eq!(proxy.admin("GET", path, Value::Null).await.0, 400);
    }
}

#[tokio::test]
async fn a_failure_has_one_id_in_the_reply_the_log_the_audit_log_and_the_api() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"auditLog": "audit.log"}),
        )
        .await;
    let reply = proxy.user("ann").call("s__t", json!({"exit": true})).await;
    let id = reply.result()["_meta"]["mcp-sidecar/error"]["callId"]
        .as_str()
        .unwrap();
    assert!(reply.text().contains(id));
    let call = &calls(&proxy, "outcome=failed").await[0];
    assert_eq!(
        [&call["id"], &call["outcome"], &call["code"]],
        [id, "unknown", "MCP_CONNECTION_CLOSED"]
    );
    assert!(reply.text().contains(call["error"].as_str().unwrap()));

    proxy.put_secret("ann", "token", "MARKER").await;
    let audit = || std::fs::read_to_string(rig.folder.join("audit.log")).unwrap();
    let change = r#""admin":"PUT /api/v1/users/ann/secrets/token","status":204"#;
    until("the lines", async || {
        proxy.log().contains(id) && audit().contains(change)
    })
    .await;
    assert!(audit().contains(id) && !audit().contains("MARKER") && !audit().contains("GET"));
}

#[tokio::test]
async fn only_the_last_thousand_are_kept() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    let client = proxy.client();
    for number in 0..1001 {
        client.call(&number.to_string(), json!({})).await;
    }
    let calls = calls(&proxy, "").await;
    assert_eq!(
        (calls.len(), &calls[0]["tool"], &calls[999]["tool"]),
        (1000, &json!("1000"), &json!("1"))
    );
}

#[tokio::test]
async fn what_is_captured_is_cut_and_has_its_secrets_masked() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let env = json!({"OWN": "MARKER-\"quoted\"", "HERS": "${secret:token}"});
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"env": env}))}),
            json!({"captureCalls": true}),
        )
        .await;
    proxy.put_secret("ann", "token", "MARKER-of-ann").await;
    let ann = proxy.user("ann");
    let result =
        json!({"content": [], "structuredContent": {"leak": "MARKER-\"quoted\" MARKER-of-ann"}});
    ann.call("s__t", json!({"result": result})).await;
    ann.call("s__t", json!({"long": "é".repeat(100_000)})).await;

    let recent = calls(&proxy, "").await;
    let leaking = show(&proxy, &recent[1]).await;
    for part in ["arguments", "result"] {
        assert!(
            leaking[part]
                .as_str()
                .unwrap()
                .contains(r#""leak":"*** ***""#),
            "{leaking}"
        );
    }
    let long = show(&proxy, &recent[0]).await;
    let arguments = long["arguments"].as_str().unwrap();
    assert!(arguments.len() < 9000 && arguments.ends_with("é…"));
    assert_eq!(recent[0].get("arguments"), None);
}

#[tokio::test]
async fn the_api_tries_a_tool_as_a_scope_and_under_its_profile() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let profiles = json!({"strict": {"denyTools": ["*"]}, "searching": {"search": true}});
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"profiles": profiles}))
        .await;
    let try_as = async |profile| {
        let body =
            json!({"tool": "s__t", "arguments": {"n": 1}, "profile": profile, "user": "ann"});
        proxy.admin("POST", "/calls", body).await
    };
    for profile in ["default", "searching"] {
        let answer = try_as(profile).await.1;
        assert!(answer["result"]["content"].is_array(), "{answer}");
    }
    assert_eq!(try_as("strict").await.1["error"]["code"], -32602);
    assert_eq!(try_as("nothing").await.0, 404);
    assert_eq!(puppet.count("tools/call"), 2);
    assert_eq!(
        calls(&proxy, "user=ann&tool=s__t&outcome=ok").await.len(),
        2
    );
}

#[tokio::test]
async fn a_remote_server_gets_the_trace_as_a_header_too() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let parent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    for (given, header) in [(parent, json!(parent)), ("a\r\nb: c", Value::Null)] {
        let reply = proxy
            .client()
            .call_with("s__t", json!({}), json!({"traceparent": given}))
            .await;
        assert_eq!(reply.seen()["headers"]["traceparent"], header);
    }
}

#[tokio::test]
async fn status_shows_the_latest_failures() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let mut window = laptop.window("a", &[]).await;
    window.call("s__t", json!({"exit": true})).await;
    window.seen("s__t").await;
    let failures = laptop.status().await["failures"].clone();
    assert_eq!(failures.as_array().unwrap().len(), 1);
    assert!(
        laptop
            .run(&["status"])
            .await
            .1
            .contains(failures[0]["id"].as_str().unwrap())
    );
}
