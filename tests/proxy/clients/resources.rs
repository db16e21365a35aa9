//! Resources, prompts, completion, subscriptions and tasks.

use crate::rig::*;

async fn two_servers(rig: &Rig) -> Proxy {
    let app = json!({"name": "t", "inputSchema": {"type": "object"}, "_meta": {"ui": {"resourceUri": "ui://b/app"}}});
    let a = rig
        .puppet(json!({"name": "a", "instructions": "Use a."}))
        .await;
    let b = rig
        .puppet(json!({"name": "b", "era": "modern", "instructions": "Use b.", "tools": [app]}))
        .await;
    let proxy = rig
        .serve(json!({"a": a.entry(), "b": b.entry(), "c": a.entry_with(json!({"expose": ["tools"]}))}), json!({}))
        .await;
    proxy.client().names().await;
    proxy
}

async fn read(client: &Client, uri: &str) -> Value {
    let reply = client.request("resources/read", json!({"uri": uri})).await;
    assert_eq!(reply.result()["contents"][0]["uri"], uri);
    reply.result()["contents"][0]["text"].clone()
}

#[tokio::test]
async fn resources_prompts_and_completion_are_merged_and_routed() {
    let rig = Rig::new();
    let proxy = two_servers(&rig).await;
    for era in ERAS {
        let client = proxy.client().in_era(era).await;
        assert_eq!(
            client.listed("resources/list", "resources", "uri").await,
            ["note://a", "mcp-sidecar://b/note://a"]
        );
        assert_eq!(
            client.listed("prompts/list", "prompts", "name").await,
            ["a__greet", "b__greet"]
        );
        assert_eq!(read(&client, "note://day/5").await, r#""a" "note://day/5""#);
        assert_eq!(
            read(&client, "mcp-sidecar://b/note://day/5").await,
            r#""b" "note://day/5""#
        );
        let missing = client
            .request("resources/read", json!({"uri": "mcp-sidecar://c/note://a"}))
            .await;
        assert_eq!(missing.code(), if era == Legacy { -32002 } else { -32602 });

        let prompt = client
            .request("prompts/get", json!({"name": "b__greet"}))
            .await;
        assert_eq!(
            json!([prompt.result()["server"], prompt.result()["params"]["name"]]),
            json!(["b", "greet"])
        );
        let reference = json!({"type": "ref/resource", "uri": "mcp-sidecar://b/note://day/{n}"});
        let completed = client
            .request("completion/complete", json!({"ref": reference}))
            .await;
        assert_eq!(
            json!([
                completed.result()["server"],
                completed.result()["params"]["ref"]["uri"]
            ]),
            json!(["b", "note://day/{n}"])
        );
    }
    let instructions = proxy
        .client()
        .request("server/discover", json!({}))
        .await
        .result()["instructions"]
        .clone();
    assert!(
        instructions
            .as_str()
            .unwrap()
            .starts_with("# a\n\nUse a.\n\n# b\n\nUse b.")
    );
}

#[tokio::test]
async fn links_and_apps_lead_back_to_their_server_and_a_link_only_for_its_caller() {
    let rig = Rig::new();
    let proxy = two_servers(&rig).await;
    let links = ["note://a", "made://1"]
        .map(|uri| json!({"type": "resource_link", "name": "n", "uri": uri}));
    let reply = proxy
        .client()
        .call("b__t", json!({"result": {"content": links}}))
        .await;
    assert_eq!(
        [0, 1].map(|at| reply.result()["content"][at]["uri"].clone()),
        ["mcp-sidecar://b/note://a", "made://1"]
    );
    assert_eq!(read(&proxy.client(), "made://1").await, r#""b" "made://1""#);
    assert_eq!(
        proxy
            .thread("other")
            .request("resources/read", json!({"uri": "made://1"}))
            .await
            .code(),
        -32602
    );
    // An MCP App's page need not be in any list.
    assert_eq!(
        read(&proxy.thread("other"), "ui://b/app").await,
        r#""b" "ui://b/app""#
    );
}

#[tokio::test]
async fn each_scope_lists_the_resources_of_its_own_session() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    for client in [proxy.thread("1"), proxy.thread("2"), proxy.client()] {
        let pid = client.pid("s__t").await.to_string();
        assert_eq!(
            client.listed("resources/list", "resources", "name").await,
            [pid]
        );
    }
}

#[tokio::test]
async fn a_workspaces_resources_are_listed_in_it_even_before_its_first_call() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let sidecar = json!({"workspaces": {"root": "w"}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let ann = proxy.user("ann");
    let names = ann.listed("resources/list", "resources", "name").await;
    assert_eq!(names, [ann.pid("s__t").await.to_string()]);
}

#[tokio::test]
async fn updates_reach_only_that_sessions_subscribers_and_outlive_a_crash() {
    for (script, subscribe) in [
        (json!({}), "resources/subscribe"),
        (json!({"era": "modern"}), "subscriptions/listen"),
    ] {
        let rig = Rig::new();
        let puppet = rig.puppet(script).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        let clients = [
            proxy.thread("t"),
            proxy.thread("t").in_era(Legacy).await,
            proxy.thread("other"),
        ];
        let mut streams = Vec::new();
        for client in &clients {
            streams.push(
                client
                    .listen(json!({"resourceSubscriptions": ["note://a"]}))
                    .await,
            );
        }
        let subscriptions = puppet.count(subscribe);
        for round in 1..=2 {
            clients[0]
                .call(
                    "s__t",
                    json!({"announce": "notifications/resources/updated"}),
                )
                .await
                .seen();
            let updates = || {
                clients
                    .each_ref()
                    .map(|client| client.heard("notifications/resources/updated").len())
            };
            until("the updates", async || updates() == [round, round, 0]).await;
            clients[0].call("s__t", json!({"exit": true})).await;
            puppet.until(subscribe, subscriptions + 2 * round).await;
        }
        streams[0].abort();
        clients[1]
            .request("resources/unsubscribe", json!({"uri": "note://a"}))
            .await
            .result();
        until("an idle session", async || {
            proxy
                .admin("GET", "/sessions?thread=t", Value::Null)
                .await
                .1[0]["state"]
                == "idle"
        })
        .await;
    }
}

#[tokio::test]
async fn a_task_id_routes_back_to_its_server_and_only_for_its_caller() {
    let rig = Rig::new();
    let proxy = two_servers(&rig).await;
    let (modern, legacy) = (proxy.client(), proxy.client().in_era(Legacy).await);
    let new = modern
        .call(
            "b__t",
            json!({"result": {"resultType": "task", "taskId": "own-id"}}),
        )
        .await
        .result()["taskId"]
        .clone();
    let old = legacy
        .call("a__t", json!({"result": {"task": {"taskId": "own-id"}}}))
        .await
        .result()["task"]["taskId"]
        .clone();
    for (client, id) in [(&modern, &new), (&legacy, &old)] {
        let task = client.request("tasks/get", json!({"taskId": id})).await;
        assert_eq!(
            (&task.result()["taskId"], &task.result()["seen"]),
            (id, &json!("own-id"))
        );
    }
    assert_eq!(
        modern
            .request("tasks/update", json!({"taskId": new}))
            .await
            .result()["server"],
        "b"
    );
    assert_eq!(
        proxy
            .thread("other")
            .request("tasks/cancel", json!({"taskId": new}))
            .await
            .code(),
        -32602
    );
    assert_eq!(
        modern
            .request("tasks/get", json!({"taskId": "own-id"}))
            .await
            .code(),
        -32602
    );

    let _stream = modern.listen(json!({"taskIds": [new]})).await;
    modern
        .call("b__t", json!({"announce": "notifications/tasks"}))
        .await
        .seen();
    until("the task's update", async || {
        modern
            .heard("notifications/tasks")
            .iter()
            .any(|task| task["taskId"] == new)
    })
    .await;
}

#[tokio::test]
async fn a_scopes_own_list_comes_before_another_servers_template() {
    let rig = Rig::new();
    let (a, b) = (
        rig.puppet(json!({"name": "a"})).await,
        rig.puppet(json!({"name": "b"})).await,
    );
    let proxy = rig
        .serve(json!({"a": a.entry(), "b": b.entry()}), json!({}))
        .await;
    proxy.client().names().await;
    b.rescript(json!({"results": {"resources/list": {"resources": [{"uri": "note://day/5", "name": "mine"}]}}}));
    proxy.thread("t").pid("b__t").await;
    proxy
        .thread("t")
        .listed("resources/list", "resources", "uri")
        .await;
    assert_eq!(
        read(&proxy.thread("t"), "note://day/5").await,
        r#""b" "note://day/5""#
    );
    assert_eq!(
        read(&proxy.client(), "note://day/5").await,
        r#""a" "note://day/5""#
    );
}

#[tokio::test]
async fn a_subscription_waits_for_the_unsubscribe_before_it() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"gates": {"resources/unsubscribe": "go"}}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let (client, uri) = (
        proxy.client().in_era(Legacy).await,
        json!({"uri": "note://a"}),
    );
    for method in ["resources/subscribe", "resources/unsubscribe"] {
        client.request(method, uri.clone()).await.result();
        puppet.until(method, 1).await;
    }
    let again = tokio::spawn(async move { client.request("resources/subscribe", uri).await });
    until("the request", async || {
        proxy.metric("requests_in_flight", "").await == 1.0 || again.is_finished()
    })
    .await;
    proxy.client().pid("s__t").await;
    assert_eq!(puppet.count("resources/subscribe"), 1);
    puppet.open("go");
    again.await.unwrap().result();
}

#[tokio::test]
async fn a_list_that_the_default_scope_was_refused_is_still_read_for_another() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"errors": {"resources/list": -32603}}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    until("a second refusal, and so a long pause", async || {
        proxy.log().matches("can't list its resources").count() > 1
    })
    .await;
    puppet.rescript(json!({"errors": {}}));
    let client = proxy.thread("1");
    let pid = client.pid("s__t").await.to_string();
    assert_eq!(
        client.listed("resources/list", "resources", "name").await,
        [pid]
    );
}
