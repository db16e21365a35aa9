//! What a server learns of the one client that owns its session, and clients that won't wait.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::rig::*;

/// A modern client of `serve --stdio`.
struct StdioClient {
    proxy: Child,
    replies: Lines<BufReader<ChildStdout>>,
    capabilities: Value,
}

impl StdioClient {
    fn start(rig: &Rig, capabilities: Value) -> Self {
        let mut command = rig.command(&["serve", "--stdio"]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut proxy = command.spawn().unwrap();
        let replies = BufReader::new(proxy.stdout.take().unwrap()).lines();
        Self {
            proxy,
            replies,
            capabilities,
        }
    }

    async fn call(&mut self, params: Value) -> Value {
        let mut message = Client::new("").message("tools/call", params);
        message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
            self.capabilities.clone();
        let stdin = self.proxy.stdin.as_mut().unwrap();
        stdin
            .write_all(format!("{message}\n").as_bytes())
            .await
            .unwrap();
        let reply = self.replies.next_line().await.unwrap().unwrap();
        serde_json::from_str::<Value>(&reply).unwrap()["result"].take()
    }
}

fn declared(puppet: &Puppet) -> Value {
    puppet.events("initialize").pop().unwrap()["message"]["params"]["capabilities"].take()
}

fn roots() -> Value {
    json!({"roots": [{"uri": "file:///project"}]})
}

/// What the puppet had been told of its roots when the call came.
fn roots_at_call(result: &Value) -> Value {
    let seen: Value = serde_json::from_str(result["content"][0]["text"].as_str().unwrap()).unwrap();
    seen["roots"].clone()
}

#[tokio::test]
async fn the_sole_clients_capabilities_are_declared_as_they_are() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    rig.configure(json!({"s": puppet.entry()}), json!({}));
    let capabilities = json!({"sampling": {"tools": {}}});
    StdioClient::start(&rig, capabilities.clone())
        .call(json!({"name": "s__t"}))
        .await;
    assert_eq!(declared(&puppet), capabilities);
    assert_eq!(puppet.count("start"), 1);
}

#[tokio::test]
async fn only_a_shared_session_declares_what_the_entry_says() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let settings = json!({"isolation": "client", "clientCapabilities": {"sampling": {}}});
    let proxy = rig
        .serve(json!({"s": puppet.entry_with(settings)}), json!({}))
        .await;
    proxy.client().pid("s__t").await;
    assert_eq!(declared(&puppet), json!({"sampling": {}}));
    proxy.client().in_era(Legacy).await.pid("s__t").await;
    assert_eq!(declared(&puppet), json!({}));
}

#[tokio::test]
async fn a_modern_clients_roots_reach_a_legacy_server_before_the_first_call() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"wantsRoots": true})).await;
    rig.configure(json!({"s": puppet.entry()}), json!({}));
    let mut client = StdioClient::start(&rig, json!({"roots": {}}));

    let asked = client.call(json!({"name": "s__t"})).await;
    assert_eq!(asked["inputRequests"]["question"]["method"], "roots/list");
    assert_eq!(puppet.count("tools/call"), 0);
    let answer = json!({"name": "s__t", "requestState": asked["requestState"], "inputResponses": {"question": roots()}});
    assert_eq!(roots_at_call(&client.call(answer).await), roots());
    assert_eq!(
        roots_at_call(&client.call(json!({"name": "s__t"})).await),
        roots()
    );
}

#[tokio::test]
async fn a_legacy_clients_roots_win_the_race_with_its_first_call() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"wantsRoots": true})).await;
    let entry = puppet.entry_with(json!({"isolation": "client"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.client().answering(roots()).in_era(Legacy).await;
    assert_eq!(
        roots_at_call(client.call("s__t", json!({})).await.result()),
        roots()
    );

    let silent = proxy.client().answering(Value::Null).in_era(Legacy).await;
    assert_eq!(
        roots_at_call(silent.call("s__t", json!({})).await.result()),
        Value::Null
    );
}

#[tokio::test]
async fn a_client_that_gives_up_gets_its_lists_without_the_slow_server() {
    let rig = Rig::new();
    let quick = rig.puppet(json!({})).await;
    let slow = rig.puppet(json!({"gates": {"initialize": "go"}})).await;
    let servers =
        json!({"quick": quick.entry(), "slow": slow.entry_with(json!({"connectTimeout": "1h"}))});
    let proxy = rig.serve(servers, json!({"discoveryWait": "1h"})).await;
    proxy.client().pid("quick__t").await;

    let patient = tokio::spawn({
        let client = proxy.client();
        async move { client.names().await }
    });
    for name in ["claude-code", "codex-mcp-client"] {
        let params = json!({"_meta": {"io.modelcontextprotocol/clientInfo": {"name": name, "version": "1"}}});
        for method in ["server/discover", "prompts/list", "resources/list"] {
            proxy
                .client()
                .request(method, params.clone())
                .await
                .result();
        }
        let list = proxy.client().request("tools/list", params).await;
        assert_eq!(list.result()["tools"].as_array().unwrap().len(), 1);

        let legacy = proxy.client().greet_as(name, "2025-06-18").await;
        assert_eq!(legacy.names().await, ["quick__t"]);
    }
    slow.open("go");
    assert_eq!(patient.await.unwrap(), ["quick__t", "slow__t"]);
}

#[tokio::test]
async fn forgetting_a_user_drops_her_captured_calls_and_nobody_elses() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry_with(json!({"isolation": "shared"}))});
    let proxy = rig.serve(servers, json!({"captureCalls": true})).await;
    let (ann, bob) = (proxy.user("ann"), proxy.user("bob"));
    ann.call("s__t", json!({"diary": "ann's words"})).await;
    bob.call("s__t", json!({"diary": "bob's words"})).await;
    let running = ann.start_call("s__t", json!({"diary": "ann's words", "gate": "go"}));
    puppet.until("tools/call", 3).await;
    let calls = proxy.admin("GET", "/calls", Value::Null).await.1;

    assert_eq!(
        proxy.admin("DELETE", "/users/ann", Value::Null).await.0,
        204
    );
    puppet.open("go");
    running.await.unwrap();
    let mut shown = String::new();
    for call in calls.as_array().unwrap() {
        let path = format!("/calls/{}", call["id"].as_str().unwrap());
        shown += &proxy.admin("GET", &path, Value::Null).await.1.to_string();
    }
    assert!(shown.contains("bob's words") && !shown.contains("ann's words"));
}
