//! A server that is served alone is itself.

use crate::rig::*;

const NOT_FOUND: i64 = -32601;

fn introducing(capabilities: Value) -> Value {
    let info = json!({"name": "peculiar", "version": "7", "title": "Peculiar"});
    let result = json!({"protocolVersion": "2025-11-25", "serverInfo": info, "capabilities": capabilities, "instructions": " Be kind. "});
    json!({"results": {"initialize": result}})
}

fn alone(proxy: &Proxy) -> Client {
    Client::new(&proxy.url.replace("/mcp", "/servers/s/mcp"))
}

#[tokio::test]
async fn each_side_is_told_who_the_other_is() {
    let laptop = Laptop::new();
    let offered = json!({"tools": {}, "experimental": {}, "tasks": {"list": {}}});
    let puppet = laptop.puppet(introducing(offered.clone())).await;
    let declared = json!({"experimental": {"vendor/x": {}}, "tasks": {}});
    for _ in ["started", "saved"] {
        let mut command = laptop.wrapping(&puppet, "a", &[]);
        let mut window = Window::declaring(declared.clone(), &mut command, Legacy).await;
        let mut expected = introducing(offered.clone())["results"]["initialize"].take();
        expected["capabilities"]["tools"]["listChanged"] = true.into();
        assert_eq!(window.greeting["result"], expected);
        window.names().await;
    }
    let [told] = &puppet.events("initialize")[..] else {
        panic!("not one handshake")
    };
    let told = &told["message"]["params"];
    assert_eq!(
        [&told["clientInfo"], &told["capabilities"]],
        [&json!({"name": "test"}), &declared]
    );
}

#[tokio::test]
async fn over_http_it_has_its_name_and_all_its_tools_and_an_owner_reaches_the_rest() {
    for (isolation, is_owned) in [("thread", false), ("client", true)] {
        let rig = Rig::new();
        let names = ["plain", "repo/list", "get weather"];
        let script = introducing(json!({"tools": {}, "experimental": {"vendor/x": {}}}));
        let puppet = rig.puppet(with(script, json!({"tools": names}))).await;
        let entry = puppet.entry_with(json!({"isolation": isolation}));
        let proxy = rig.serve(json!({"s": entry}), json!({})).await;

        let described = alone(&proxy).request("server/discover", json!({})).await;
        let described = described.result();
        assert_eq!(
            described["_meta"]["io.modelcontextprotocol/serverInfo"]["name"],
            "peculiar"
        );
        assert_eq!(
            described["capabilities"]["experimental"],
            json!({"vendor/x": {}})
        );
        let client = alone(&proxy).greet_as("editor", "2025-11-25").await;
        assert_eq!(client.names().await, names);
        client.pid("repo/list").await;
        assert_eq!(proxy.client().names().await, ["s__plain"]);

        let told = puppet.events("initialize").pop().unwrap();
        assert_eq!(
            told["message"]["params"]["clientInfo"]["name"] == "editor",
            is_owned
        );
        for reply in [
            client.request("vendor/list", json!({})).await,
            client.call("unlisted", json!({})).await,
        ] {
            assert_eq!(reply.json.get("result").is_some(), is_owned, "{reply:?}");
        }
    }
}

#[tokio::test]
async fn a_wrapped_servers_definitions_are_left_as_they_are() {
    let laptop = Laptop::new();
    let tools =
        json!([{"name": "no schema"}, {"name": "t", "description": null, "inputSchema": {}}]);
    let puppet = laptop.puppet(json!({"tools": tools})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    assert_eq!(
        window.request("tools/list", json!({})).await.result()["tools"],
        tools
    );
}

#[tokio::test]
async fn what_the_proxy_does_not_know_passes_in_both_directions() {
    let laptop = Laptop::new();
    let tasks = json!({"tasks": [{"taskId": "own-id"}]});
    let puppet = laptop
        .puppet(json!({"results": {"tasks/list": tasks}}))
        .await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let echoed = window.request("vendor/list", json!({"n": 1})).await;
    assert_eq!(echoed.result()["params"], json!({"n": 1}));
    assert_eq!(
        window
            .request("Tools/Call", json!({"name": "t"}))
            .await
            .code(),
        NOT_FOUND
    );

    window
        .write(json!({"jsonrpc": "2.0", "method": "notifications/vendor"}))
        .await;
    puppet.until("notifications/vendor", 1).await;

    let ask = json!({"name": "t", "arguments": {"ask": {"method": "vendor/ask"}}});
    window.send("tools/call", ask).await;
    let id = window.until_heard("vendor/ask").await["id"].take();
    window
        .write(json!({"jsonrpc": "2.0", "id": id, "result": {"a": 1}}))
        .await;
    assert_eq!(
        window.reply().await.seen()["answer"]["result"],
        json!({"a": 1})
    );

    let listed = window.request("tasks/list", json!({})).await;
    let task = window
        .request("tasks/get", listed.result()["tasks"][0].clone())
        .await;
    assert_eq!(task.result()["seen"], "own-id");
}

#[tokio::test]
async fn nothing_unknown_passes_where_the_server_is_restricted_or_not_the_windows_own() {
    let profile = |keys: Value| json!({"profiles": {"default": keys}});
    let cases = [
        (json!({"denyTools": ["other"]}), json!({}), false),
        (json!({"allowTools": ["*"]}), json!({}), false),
        (json!({"pin": true}), json!({}), false),
        (json!({"expose": ["tools"]}), json!({}), false),
        (json!({"isolation": "project"}), json!({}), false),
        (json!({}), profile(json!({"readOnly": true})), false),
        (
            json!({}),
            profile(json!({"denyTools": ["*delete*"]})),
            false,
        ),
        (json!({}), profile(json!({"allowTools": ["s__t"]})), false),
        (
            json!({}),
            profile(json!({"denyTools": ["other__*"], "allowTools": ["s__*"]})),
            true,
        ),
    ];
    for (keys, sidecar, passes) in cases {
        let laptop = Laptop::new();
        let puppet = laptop.puppet(json!({})).await;
        laptop.configure(
            json!({"s": puppet.entry_with(keys.clone())}),
            sidecar.clone(),
        );
        let mut window = laptop.window("a", &["--server", "s"]).await;
        window.request("vendor/list", json!({})).await;
        window.call("unlisted", json!({})).await;
        let counts = ["vendor/list", "tools/call"].map(|method| puppet.count(method));
        assert_eq!(counts, [usize::from(passes); 2], "{keys} {sidecar}");
    }
}

#[tokio::test]
async fn an_unlisted_tool_counts_as_destructive_and_passes_every_check() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let hook = service(|_, _| (200, json!({"allow": false}))).await;
    let audit_log = laptop.folder.join("audit");
    let sidecar = json!({
        "defaults": {"confirmTools": "destructive"},
        "hooks": [{"url": hook, "tools": ["s__hooked"]}],
        "profiles": {"default": {"rateLimit": {"perSecond": 0.001, "burst": 2}}},
        "auditLog": audit_log,
    });
    laptop.configure(json!({}), sidecar);
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    let mut window = Window::declaring(json!({"elicitation": {}}), &mut command, Legacy).await;
    assert_eq!(
        window.call("hooked", json!({})).await.failure(),
        "MCP_DENIED not_sent"
    );

    window.send("tools/call", json!({"name": "secret"})).await;
    let id = window.until_heard("elicitation/create").await["id"].take();
    let yes = json!({"action": "accept", "content": {"allow": true}});
    window
        .write(json!({"jsonrpc": "2.0", "id": id, "result": yes}))
        .await;
    assert_eq!(window.reply().await.seen()["params"]["name"], "secret");

    assert_eq!(
        window.call("third", json!({})).await.failure(),
        "MCP_RATE_LIMITED not_sent"
    );
    until("the audit lines", async || {
        laptop.read(&audit_log).matches(r#""outcome""#).count() == 3
    })
    .await;
    assert!(laptop.read(&audit_log).contains("secret"));
}

#[tokio::test]
async fn a_probing_client_gets_the_servers_own_era_from_one_process() {
    for era in ["legacy", "modern"] {
        let laptop = Laptop::new();
        let puppet = laptop.puppet(json!({"era": era})).await;
        for _ in ["started", "saved"] {
            let mut window = Window::open(&mut laptop.wrapping(&puppet, "a", &[]), Modern).await;
            assert_eq!(
                window.greeting["error"]["code"] == NOT_FOUND,
                era == "legacy"
            );
            if era == "legacy" {
                window.initialize_in("2025-06-18", json!({})).await;
            }
            assert_eq!(window.names().await, ["t"]);
        }
        assert_eq!(
            (puppet.count("start"), puppet.count("server/discover")),
            (1, 1)
        );
        for initialize in puppet.events("initialize") {
            assert_eq!(
                initialize["message"]["params"]["protocolVersion"],
                "2025-06-18"
            );
        }
    }
}

#[tokio::test]
async fn the_era_that_one_window_has_found_is_not_forced_on_a_client_that_begins_in_the_other() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.wrap(&puppet, &[]).await.names().await;
    puppet.rescript(json!({"era": "modern"}));
    let probing = Window::open(&mut laptop.wrapping(&puppet, "a", &[]), Modern).await;
    assert!(
        probing.greeting["result"].is_object(),
        "{}",
        probing.greeting
    );
}

#[tokio::test]
async fn a_client_that_stays_modern_is_served_a_legacy_server_all_the_same() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = Window::open(&mut laptop.wrapping(&puppet, "a", &[]), Modern).await;
    window.seen("t").await;
    assert_eq!(puppet.count("start"), 1);
}

#[tokio::test]
async fn the_handshake_does_not_wait_for_the_lists_or_fail_with_them() {
    let laptop = Laptop::new();
    let script = json!({"gates": {"tools/list": "go"}, "errors": {"tools/list": -32603}, "wantsRoots": true});
    let puppet = laptop.puppet(script).await;
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    let mut window = Window::declaring(json!({"roots": {}}), &mut command, Legacy).await;
    assert!(window.greeting["result"].is_object() && window.heard.is_empty());
    window.until_heard("roots/list").await;
    puppet.open("go");
    let listed = window.request("tools/list", json!({})).await;
    assert!(listed.raw.contains("tools/list failed"), "{listed:?}");
}

#[tokio::test]
async fn a_server_that_may_speak_unasked_starts_with_its_window() {
    let cases = [
        (json!({"experimental": {"claude/channel": {}}}), &[][..]),
        (json!({"extensions": {"vendor/x": {}}}), &[]),
        (json!({}), &["--eager"]),
    ];
    for (capabilities, flags) in cases {
        let laptop = Laptop::new();
        let note = json!({"jsonrpc": "2.0", "method": "notifications/news", "params": {"n": 1}});
        let puppet = laptop
            .puppet(with(introducing(capabilities), json!({"says": note})))
            .await;
        for _ in ["started", "saved"] {
            let mut window = laptop.wrap(&puppet, flags).await;
            assert!(window.heard.is_empty());
            window.names().await;
            assert_eq!(window.until_heard("notifications/news").await, note);
        }
        assert_eq!(puppet.count("start"), 2);
    }
}

#[tokio::test]
async fn a_legacy_servers_link_is_a_question_for_a_modern_client() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let link = json!({"mode": "url", "url": "http://127.0.0.1/connect", "message": "Connect"});
    let data = json!({"elicitations": [with(link.clone(), json!({"elicitationId": "e"}))]});
    let arguments = json!({"error": {"code": -32042, "message": "Connect first", "data": data}});
    let client = proxy.client();
    let call = async |more: Value| {
        let params = with(json!({"name": "s__t", "arguments": arguments}), more);
        let mut message = client.message("tools/call", params);
        message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
            json!({"elicitation": {"url": {}}});
        client.post(&message, message.to_string()).await
    };
    let asked = call(json!({})).await;
    let (key, question) = asked.result()["inputRequests"]
        .as_object()
        .unwrap()
        .iter()
        .next()
        .unwrap();
    assert_eq!(
        *question,
        json!({"method": "elicitation/create", "params": link})
    );

    let declined = call(json!({"inputResponses": {key: {"action": "decline"}}})).await;
    assert!(declined.failure().starts_with("MCP_DENIED"));
    assert_eq!(puppet.count("tools/call"), 1);
    let accepted = json!({"inputResponses": {key: {"action": "accept"}}, "arguments": {}});
    assert_eq!(
        call(accepted).await.seen()["params"].get("inputResponses"),
        None
    );
    assert_eq!(client.call("s__t", arguments.clone()).await.code(), -32603);
}

#[tokio::test]
async fn calls_that_wait_for_the_server_to_start_reach_it_in_their_order() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    for round in 1..=2 {
        let mut window = laptop.wrap(&puppet, &[]).await;
        for number in 0..100 {
            let arguments = json!({"n": number, "gate": "never"});
            window
                .send("tools/call", json!({"name": "t", "arguments": arguments}))
                .await;
        }
        puppet.until("tools/call", 100 * round).await;
    }
    let calls = puppet.events("tools/call");
    let numbers = calls
        .iter()
        .flat_map(|it| it["message"]["params"]["arguments"]["n"].as_u64());
    assert_eq!(
        Vec::from_iter(numbers),
        Vec::from_iter((0..100).chain(0..100))
    );
}

#[tokio::test]
async fn a_burst_of_notifications_arrives_whole() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    window
        .call("t", json!({"log": vec!["error"; 10_000]}))
        .await
        .seen();
    assert_eq!(window.heard.len(), 10_000);
}

#[tokio::test]
async fn a_question_outlasts_the_call_during_which_it_was_asked() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let question = json!({"jsonrpc": "2.0", "id": "own", "method": "vendor/ask"});
    window.call("t", json!({"tell": question})).await.seen();
    let id = window.until_heard("vendor/ask").await["id"].take();
    window
        .write(json!({"jsonrpc": "2.0", "id": id, "result": {"a": 1}}))
        .await;
    puppet.until("answer", 1).await;
    assert_eq!(
        puppet.events("answer")[0]["message"]["result"],
        json!({"a": 1})
    );
}
