//! Servers that hold no state: a few processes for everyone, or a remote server with no sessions.

use std::collections::HashSet;

use futures_util::future::join_all;
use tokio::task::JoinHandle;

use crate::rig::*;

async fn serve(rig: &Rig, script: Value, settings: Value) -> (Puppet, Proxy) {
    let puppet = rig.puppet(script).await;
    let entry = puppet.entry_with(with(json!({"stateless": true}), settings));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"queueTimeout": "1m"}))
        .await;
    proxy.client().names().await;
    (puppet, proxy)
}

/// A call that keeps its process from reading until the gate is open.
fn block(client: &Client, gate: &str) -> JoinHandle<Reply> {
    client.start_call("s__t", json!({"block": true, "gate": gate}))
}

async fn pids_of(calls: impl IntoIterator<Item = JoinHandle<Reply>>) -> HashSet<Value> {
    let replies = join_all(calls).await.into_iter();
    replies
        .map(|it| it.unwrap().seen()["pid"].clone())
        .collect()
}

#[tokio::test]
async fn a_server_that_overlaps_its_calls_gets_them_all_at_once_and_gives_no_notices() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({"maxSessions": 1})).await;
    let users = Vec::from_iter((0..20).map(|user| proxy.user(&user.to_string())));
    let calls = Vec::from_iter(
        users
            .iter()
            .map(|it| it.start_call("s__t", json!({"gate": "go"}))),
    );
    puppet.until("tools/call", 20).await;
    puppet.open("go");
    let pid = pids_of(calls).await.into_iter().next().unwrap();

    signal(&pid, Signal::KILL);
    proxy.until_metric("sessions", 0.0).await;
    assert_eq!(users[0].reset("s__t").await, "");
}

#[tokio::test]
async fn a_server_that_blocks_gets_a_process_for_each_call_and_gives_them_back() {
    let rig = Rig::new();
    let settings = json!({"maxSessions": 4, "warm": 2, "idleTimeout": "300ms"});
    let (puppet, proxy) = serve(&rig, json!({}), settings).await;
    let calls = Vec::from_iter((0..9).map(|user| block(&proxy.user(&user.to_string()), "go")));
    puppet.until("tools/call", 4).await;
    proxy.until_metric("queue_length", 5.0).await;
    puppet.open("go");
    assert_eq!(pids_of(calls).await.len(), 4);
    assert_eq!(puppet.count("tools/call"), 9);

    proxy.until_metric("sessions", 2.0).await;
    assert_eq!(proxy.metric("evictions_total", "capacity").await, 0.0);
}

#[tokio::test]
async fn users_take_turns_at_a_process_that_blocks() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({"maxSessions": 1})).await;
    let mut calls = vec![block(&proxy.user("first"), "go")];
    puppet.until("tools/call", 1).await;
    for (waiting, user) in (1..).zip(["a", "a", "a", "b"]) {
        calls.push(
            proxy
                .user(user)
                .start_call("s__t", json!({"block": true, "by": user})),
        );
        proxy.until_metric("queue_length", waiting.into()).await;
    }
    puppet.open("go");
    pids_of(calls).await;
    let calls = puppet.events("tools/call");
    let order = calls[1..]
        .iter()
        .map(|it| &it["message"]["params"]["arguments"]["by"]);
    assert_eq!(Vec::from_iter(order), ["a", "b", "a", "a"]);
}

#[tokio::test]
async fn a_hang_or_a_crash_costs_only_the_call_in_that_process() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({})).await;
    let given_up = block(&proxy.user("ann"), "never");
    puppet.until("tools/call", 1).await;
    given_up.abort();
    proxy.until_metric("calls_in_flight", 0.0).await;

    let doomed = block(&proxy.user("bob"), "never");
    puppet.until("tools/call", 2).await;
    let survivor = block(&proxy.user("eve"), "go");
    puppet.until("tools/call", 3).await;
    signal(&puppet.events("tools/call")[1]["pid"], Signal::KILL);
    assert_eq!(
        doomed.await.unwrap().failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
    puppet.open("go");
    assert_eq!(survivor.await.unwrap().reset(), "");
    assert_eq!(puppet.count("tools/call"), 3);
}

#[tokio::test]
async fn a_task_and_a_calls_next_round_go_to_the_process_that_began_them() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({"era": "modern"}), json!({})).await;
    let blocker = block(&proxy.user("ann"), "go");
    puppet.until("tools/call", 1).await;
    let client = proxy.user("bob").answering(json!({}));
    let task = json!({"result": {"resultType": "task", "taskId": "1", "status": "working"}});
    let task = client.call("s__t", task).await.result()["taskId"].clone();
    let mut round = json!({"name": "s__t", "arguments": {"ask": question()}});
    round["requestState"] =
        client.request("tools/call", round.clone()).await.result()["requestState"].clone();
    puppet.open("go");
    let oldest = blocker.await.unwrap().seen()["pid"].clone();

    let polled = client.request("tasks/get", json!({"taskId": task})).await;
    assert_eq!(polled.result()["taskId"], task);
    client.request("tools/call", round).await.result();
    let calls = puppet.events("tools/call");
    assert_ne!(calls[1]["pid"], oldest);
    assert_eq!(puppet.events("tasks/get")[0]["pid"], calls[1]["pid"]);
    assert_eq!(calls[3]["pid"], calls[2]["pid"]);
}

#[tokio::test]
async fn a_tool_that_asks_gets_a_process_to_itself_so_that_its_question_finds_its_caller() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({})).await;
    let client = |user: &str| {
        proxy
            .user(user)
            .answering(json!({"action": "accept", "content": {"by": user}}))
    };
    let given_up = proxy
        .user("gone")
        .start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 1).await;
    given_up.abort();
    // The first time, the tool isn't yet known to ask.
    for (gate, calls_by_then) in [("first", 4), ("second", 7)] {
        let users = ["a", "b", "c"];
        let calls = users
            .map(|user| client(user).start_call("s__t", json!({"gate": gate, "ask": question()})));
        puppet.until("tools/call", calls_by_then).await;
        puppet.open(gate);
        for (user, reply) in users.iter().zip(join_all(calls).await) {
            assert_eq!(
                reply.unwrap().seen()["answer"]["result"]["content"]["by"],
                *user
            );
        }
    }
}

#[tokio::test]
async fn calls_that_wait_during_a_reload_go_to_the_changed_server() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({"maxSessions": 1})).await;
    let running = block(&proxy.user("ann"), "go");
    puppet.until("tools/call", 1).await;
    let waiting = block(&proxy.user("bob"), "go");
    proxy.until_metric("queue_length", 1.0).await;
    let entry = puppet.entry_with(json!({"stateless": true, "env": {"MODE": "new"}}));
    rig.configure(json!({"s": entry}), json!({}));
    proxy.reload().await;
    puppet.open("go");
    assert_eq!(running.await.unwrap().seen()["env"]["MODE"], Value::Null);
    assert_eq!(waiting.await.unwrap().seen()["env"]["MODE"], "new");
}

#[tokio::test]
async fn tenants_values_workspaces_and_projects_still_keep_processes_apart() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let plain = puppet.entry_with(json!({"stateless": true}));
    let keyed = with(plain.clone(), json!({"env": {"WHO": "${caller:user}"}}));
    let servers = json!({"plain": plain, "keyed": keyed});
    let proxy = rig.serve(servers, json!({"auth": tenant_keys()})).await;
    let callers = [("acme", "ann"), ("acme", "bob"), ("globex", "ann")];
    for (tool, expected) in [("plain__t", 2), ("keyed__t", 3)] {
        let mut pids = HashSet::new();
        for (tenant, user) in callers {
            pids.insert(proxy.member(tenant, user).pid(tool).await);
        }
        assert_eq!(pids.len(), expected);
    }

    let proxy = rig
        .serve(json!({"s": plain}), json!({"workspaces": {"root": "work"}}))
        .await;
    assert_ne!(
        proxy.thread("a").pid("s__t").await,
        proxy.thread("b").pid("s__t").await
    );

    let laptop = Laptop::new();
    laptop.configure(json!({"s": plain}), json!({}));
    let (mut windows, mut pids) = (Vec::new(), Vec::new());
    for project in ["a", "a", "b"] {
        let mut window = laptop.window(project, &[]).await;
        pids.push(window.seen("s__t").await["pid"].clone());
        windows.push(window);
    }
    assert!(pids[0] == pids[1] && pids[0] != pids[2]);
}

#[tokio::test]
async fn a_modern_remote_server_takes_no_place_and_limits_each_scopes_calls_apart() {
    let rig = Rig::new();
    let local = rig.puppet(json!({})).await;
    let remote = rig
        .puppet(json!({"transport": "http", "era": "modern"}))
        .await;
    let servers = json!({
        "s": local.entry(),
        "r": remote.entry_with(json!({"maxConcurrentCalls": 1})),
        "keyed": remote.entry_with(json!({"headers": {"x-who": "${caller:user}"}, "protocol": "modern"})),
    });
    let proxy = rig
        .serve(servers, json!({"maxSessions": 2, "queueTimeout": "1m"}))
        .await;
    proxy.client().names().await;
    let pid = proxy.user("ann").pid("s__t").await;
    let mut calls = Vec::new();
    for user in (0..10).map(|user| proxy.user(&user.to_string())) {
        calls.extend(
            ["r__t", "r__t", "keyed__t"].map(|tool| user.start_call(tool, json!({"gate": "go"}))),
        );
    }
    remote.until("tools/call", 20).await;
    proxy.until_metric("queue_length", 10.0).await;
    remote.open("go");
    pids_of(calls).await;
    assert_eq!(proxy.user("ann").pid("s__t").await, pid);
    assert_eq!(
        proxy.metric("sessions", "").await,
        proxy.metric("sessions", "\"s\"").await
    );
}

#[tokio::test]
async fn scopes_that_share_a_connection_have_their_own_cookies_until_they_are_closed() {
    let server = OddServer::start(|seen| {
        let mut result = match seen.message["method"].as_str()? {
            "server/discover" => {
                json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
            }
            "tools/list" => json!({"tools": [tool("t", json!({}))]}),
            _ => json!({"content": [{"type": "text", "text": seen.header("cookie")}]}),
        };
        result["resultType"] = "complete".into();
        let cookie = format!(
            "by={}",
            seen.message["params"]["arguments"]["by"]
                .as_str()
                .unwrap_or("proxy")
        );
        let reply = json!({"jsonrpc": "2.0", "id": seen.message["id"], "result": result});
        Some(respond(200, &[("set-cookie", &cookie)], reply.to_string()))
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    proxy.client().names().await;
    let cookies = async || {
        let mut sent = Vec::new();
        for user in ["ann", "bob", "eve"] {
            sent.push(
                proxy
                    .user(user)
                    .call("s__t", json!({"by": user}))
                    .await
                    .text()
                    .to_owned(),
            );
        }
        sent
    };
    assert_eq!(cookies().await, ["", "", ""]);
    assert_eq!(cookies().await, ["by=ann", "by=bob", "by=eve"]);
    proxy
        .admin("DELETE", "/sessions?user=ann", Value::Null)
        .await;
    proxy.admin("DELETE", "/users/bob", Value::Null).await;
    assert_eq!(cookies().await, ["", "", "by=eve"]);
    assert_eq!(server.seen("server/discover").len(), 1);
}

#[tokio::test]
async fn a_remote_server_that_goes_back_to_sessions_gets_one_for_each_scope() {
    let rig = Rig::new();
    let mut puppet = rig
        .puppet(json!({"transport": "http", "era": "modern"}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.stop().await;
    puppet.rescript(json!({"era": "legacy"}));
    puppet.start().await;
    proxy.admin("DELETE", "/sessions", Value::Null).await;
    let mut sessions = HashSet::new();
    for client in [proxy.user("ann"), proxy.user("bob"), proxy.client()] {
        let seen = client.call("s__t", json!({})).await.seen();
        sessions.insert(seen["headers"]["mcp-session-id"].to_string());
    }
    assert_eq!(sessions.len(), 3);
}

#[tokio::test]
async fn two_processes_that_issue_the_same_request_state_each_get_their_own_callers_answer() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({"era": "modern"}), json!({})).await;
    let asking =
        json!({"name": "s__t", "arguments": {"block": true, "gate": "go", "ask": question()}});
    let [ann, bob] = ["ann", "bob"].map(|user| proxy.user(user).answering(json!({})));
    let second = async {
        puppet.until("tools/call", 1).await;
        bob.request("tools/call", asking.clone()).await
    };
    let opening = async {
        puppet.until("tools/call", 2).await;
        puppet.open("go");
    };
    tokio::join!(ann.request("tools/call", asking.clone()), second, opening);

    let first_rounds = puppet.events("tools/call");
    let answer = with(
        asking,
        json!({"requestState": "asked", "inputResponses": {"q": {}}}),
    );
    for (client, first) in [(&bob, &first_rounds[1]), (&ann, &first_rounds[0])] {
        let reply = client.request("tools/call", answer.clone()).await;
        assert_eq!(reply.seen()["pid"], first["pid"]);
    }
}

#[tokio::test]
async fn one_users_open_questions_do_not_keep_another_from_the_tool() {
    let rig = Rig::new();
    let (_puppet, proxy) = serve(&rig, json!({}), json!({})).await;
    let accept = json!({"action": "accept"});
    let arguments = json!({"ask": question()});
    for thread in 0..8 {
        let ann = proxy
            .user("ann")
            .header("x-mcp-thread", &thread.to_string());
        let asking = json!({"name": "s__t", "arguments": arguments});
        let asked = ann
            .answering(accept.clone())
            .request("tools/call", asking)
            .await;
        assert_eq!(asked.result()["resultType"], "input_required");
    }
    let reply = proxy
        .user("bob")
        .answering(accept)
        .call("s__t", arguments)
        .await;
    assert_eq!(reply.seen()["answer"]["result"]["action"], "accept");
}
