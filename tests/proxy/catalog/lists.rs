//! Names, filters, discovery and saved lists.

use futures_util::future::join_all;

use crate::rig::*;

#[tokio::test]
async fn every_client_reaches_every_kind_of_server() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({})).await;
    let proxy = rig.serve(servers, json!({})).await;
    for era in ERAS {
        let client = proxy.client().in_era(era).await;
        assert_eq!(
            client.names().await,
            puppets
                .iter()
                .map(|(name, _)| format!("{name}__t"))
                .collect::<Vec<_>>()
        );
        for (name, _) in &puppets {
            let reply = client
                .call(&format!("{name}__t"), json!({"word": "世界"}))
                .await;
            assert_eq!(
                (
                    &reply.seen()["server"],
                    &reply.seen()["params"]["arguments"]
                ),
                (&json!(name), &json!({"word": "世界"}))
            );
            assert_eq!(
                reply.result()["resultType"],
                json!((era == Modern).then_some("complete"))
            );
        }
    }
}

#[tokio::test]
async fn names_are_safe_stable_and_routed_by_table() {
    let (rig, long) = (Rig::new(), "x".repeat(70));
    let malformed = json!({"name": "bad", "inputSchema": null});
    let first = rig
        .puppet(
            json!({"name": "first", "tools": ["a.b", "a_b", "c.d", long, "b__c", "a_b", "a b", "x/y", malformed, 7]}),
        )
        .await;
    let second = rig.puppet(json!({"name": "second", "tools": ["c"]})).await;
    let servers = json!({"s é": first.entry_with(json!({"renameTools": {"x/y": "xy"}})), "s____b": second.entry()});
    let proxy = rig.serve(servers, json!({})).await;
    let mut routes = Vec::new();
    for name in proxy.client().names().await {
        let seen = proxy.client().call(&name, json!({})).await.seen();
        routes.push(format!(
            "{name} {}",
            seen["params"]["name"].as_str().unwrap()
        ));
    }
    let cut = format!("s____{}_ffb74500 {long}", "x".repeat(50));
    assert_eq!(
        routes,
        [
            "s____a_b_0ffc4726 a.b",
            "s____a_b a_b",
            "s____c_d c.d",
            &cut,
            "s____b__c b__c",
            "s____xy x/y",
            "s____b__c_9872889a c"
        ]
    );
}

#[tokio::test]
async fn filters_hold_for_calls_as_for_lists() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"tools": ["read", "read_secret", "write"]}))
        .await;
    let servers = json!({
        "s": puppet.entry_with(json!({"allowTools": ["read*"], "denyTools": ["*secret"]})),
        "none": puppet.entry_with(json!({"allowTools": []})),
        "off": puppet.entry_with(json!({"enabled": false})),
    });
    let proxy = rig.serve(servers, json!({})).await;
    assert_eq!(proxy.client().names().await, ["s__read"]);
    for name in [
        "s__write",
        "s__read_secret",
        "read",
        "none__read",
        "off__read",
    ] {
        let reply = proxy.client().call(name, json!({})).await;
        assert_eq!(
            (reply.code(), reply.raw.contains("disabled")),
            (-32602, name == "off__read")
        );
    }
    assert_eq!(
        (
            puppet.count("tools/call"),
            proxy
                .metric("rejected_requests_total", "unknown_tool")
                .await
        ),
        (0, 5.0)
    );
}

#[tokio::test]
async fn of_unprefixed_servers_the_first_in_the_file_wins_even_if_it_is_slower() {
    let rig = Rig::new();
    let (slow, quick) = (
        rig.puppet(json!({"name": "slow", "gates": {"tools/list": "go"}}))
            .await,
        rig.puppet(json!({})).await,
    );
    let proxy = rig
        .serve(
            json!({"a": slow.entry(), "b": quick.entry()}),
            json!({"defaults": {"prefix": false}, "discoveryWait": 60}),
        )
        .await;
    until("the quick one", async || {
        proxy.metric("tools", "\"b\"").await == 1.0
    })
    .await;
    let call = proxy.client().start_call("t", json!({}));
    until("the call", async || {
        proxy.metric("requests_in_flight", "").await == 1.0
    })
    .await;
    slow.open("go");
    assert_eq!(call.await.unwrap().seen()["server"], "slow");
    until("a warning", async || {
        proxy.log().contains("has the same name")
    })
    .await;
}

#[tokio::test]
async fn pages_are_read_once_and_an_endless_cursor_ends() {
    let rig = Rig::new();
    let paged = rig
        .puppet(json!({"tools": ["a", "b", "c"], "pageSize": 1}))
        .await;
    let (endless, empty) = (
        rig.puppet(json!({"endlessCursor": "again"})).await,
        rig.puppet(json!({"tools": []})).await,
    );
    let proxy = rig
        .serve(
            json!({"p": paged.entry(), "e": endless.entry(), "n": empty.entry()}),
            json!({}),
        )
        .await;
    for names in join_all((0..8).map(async |_| proxy.client().names().await)).await {
        assert_eq!(names, ["p__a", "p__b", "p__c", "e__t"]);
    }
    assert_eq!(
        [&paged, &endless, &empty].map(|puppet| puppet.count("tools/list")),
        [3, 2, 1]
    );
}

#[tokio::test]
async fn bad_servers_hurt_only_themselves_and_a_late_one_joins() {
    let rig = Rig::new();
    let good = rig
        .puppet(
            json!({"noisy": true, "errors": {"resources/list": -32603, "prompts/list": -32601}}),
        )
        .await;
    let (late, dead) = (
        rig.puppet(json!({"gates": {"initialize": "go"}})).await,
        rig.puppet(json!({"dieShowing": "X"})).await,
    );
    let servers = json!({"late": late.entry(), "dead": dead.entry(), "missing": {"command": "no-such-program"}, "bad": {"url": 7}, "good": good.entry()});
    let proxy = rig.serve(servers, json!({"discoveryWait": "100ms"})).await;
    let client = proxy.client();
    client.until_names(&["good__t"]).await;
    for name in ["dead__t", "missing__t", "bad__t"] {
        assert_eq!(
            client.call(name, json!({})).await.failure(),
            "MCP_SERVER_UNAVAILABLE not_sent"
        );
    }
    let _stream = client.listen(json!({})).await;
    late.open("go");
    until("list_changed", async || {
        client.heard("notifications/tools/list_changed").len() == 1
    })
    .await;
    assert_eq!(client.names().await, ["late__t", "good__t"]);
}

#[tokio::test]
async fn a_required_server_that_is_down_cools_off_is_retried_unasked_and_decides_readiness() {
    let rig = Rig::new();
    let mut puppet = rig.puppet(json!({"transport": "http"})).await;
    puppet.stop().await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"required": true}))}),
            json!({}),
        )
        .await;
    let reply = proxy.client().call("s__t", json!({})).await;
    assert!(
        reply.result()["_meta"]["mcp-sidecar/error"]["retryAfterMs"].is_u64()
            && reply.text().contains("retrying is safe")
    );
    assert_eq!(
        (
            proxy.get("healthz").await.0,
            proxy.get("readyz").await.0,
            proxy.metric("server_up", "").await
        ),
        (200, 503, 0.0)
    );
    puppet.start().await;
    until("readiness", async || proxy.get("readyz").await.0 == 200).await;
    puppet.stop().await;
    until("unreadiness", async || proxy.get("readyz").await.0 == 503).await;
}

#[tokio::test]
async fn clients_hear_of_a_change_only_if_their_list_changed() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({"denyTools": ["hidden"]})).await;
    let proxy = rig.serve(servers, json!({})).await;
    let clients = [proxy.client(), proxy.client().in_era(Legacy).await];
    clients[0].names().await;
    let _streams = join_all(clients.iter().map(|client| client.listen(json!({})))).await;
    for (done, (name, puppet)) in puppets.iter().enumerate() {
        for (listings, tools) in [(2, json!(["t", "hidden"])), (3, json!(["t", "fresh"]))] {
            puppet.rescript(json!({"tools": tools}));
            clients[0]
                .call(
                    &format!("{name}__t"),
                    json!({"announce": "notifications/tools/list_changed"}),
                )
                .await
                .seen();
            puppet.until("tools/list", listings).await;
        }
        for client in &clients {
            until(name, async || {
                client.heard("notifications/tools/list_changed").len() > done
            })
            .await;
            assert!(client.names().await.contains(&format!("{name}__fresh")));
            assert_eq!(
                client.heard("notifications/tools/list_changed").len(),
                done + 1
            );
        }
    }
}

#[tokio::test]
async fn after_a_restart_thirty_servers_are_listed_with_no_process_and_checked_at_first_use() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            (0..30).map(|n| (format!("s{n}"), puppet.entry())).collect(),
            json!({"discoveryWait": 60}),
        )
        .await;
    let names = proxy.client().names().await;
    assert_eq!((names.len(), proxy.stop(Signal::TERM).await), (30, Some(0)));

    puppet.rescript(json!({"tools": ["t", "new"]}));
    let proxy = rig.start().await;
    assert_eq!(
        (
            proxy.client().names().await,
            proxy.metric("sessions", "").await
        ),
        (names, 0.0)
    );
    proxy.client().call("s7__t", json!({})).await.seen();
    until("the new tool", async || {
        proxy.client().names().await.contains(&"s7__new".into())
    })
    .await;
    assert_eq!(puppet.count("start"), 31);
}

#[tokio::test]
async fn an_old_list_is_served_and_refreshed_behind_the_reply() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"catalogTtl": "50ms"}))}),
            json!({}),
        )
        .await;
    proxy.client().until_names(&["s__t"]).await;
    puppet.rescript(json!({"tools": ["new"], "gates": {"tools/list": "go"}}));
    until("a second listing", async || {
        proxy.client().names().await == ["s__t"] && puppet.count("tools/list") > 1
    })
    .await;
    puppet.open("go");
    proxy.client().until_names(&["s__new"]).await;
}

#[tokio::test]
async fn a_failed_listing_keeps_the_old_list_and_is_retried() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"forwardHeaders": ["X-Id"]}))}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    puppet.rescript(json!({"errors": {"tools/list": -32603}}));
    assert_eq!(
        proxy
            .admin("POST", "/servers/s/refresh", Value::Null)
            .await
            .1["ok"],
        false
    );
    assert_eq!(proxy.client().names().await, ["s__t"]);
    puppet.rescript(json!({"errors": {}}));
    until("the server to count as up", async || {
        proxy.metric("server_up", "").await == 1.0
    })
    .await;
}

#[tokio::test]
async fn a_list_that_is_not_exposed_is_not_read_until_it_is() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"expose": ["tools"]}))}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    assert_eq!(
        puppet.count("prompts/list") + puppet.count("resources/list"),
        0
    );
    rig.configure(json!({"s": puppet.entry()}), json!({}));
    until("the prompts", async || {
        proxy
            .client()
            .listed("prompts/list", "prompts", "name")
            .await
            == ["s__greet"]
    })
    .await;
}

#[tokio::test]
async fn a_failed_list_beside_the_tools_costs_only_itself_and_is_tried_again_unasked() {
    for fault in [
        json!({"errors": {"prompts/list": -32603}}),
        json!({"gates": {"prompts/list": "never"}}),
    ] {
        let rig = Rig::new();
        let puppet = rig.puppet(fault).await;
        let proxy = rig
            .serve(json!({"s": puppet.entry()}), json!({"discoveryWait": 30}))
            .await;
        let client = proxy.client();
        assert_eq!(client.names().await, ["s__t"]);
        let _stream = client.listen(json!({"promptsListChanged": true})).await;
        puppet.rescript(json!({"errors": {}, "gates": {}}));
        until("list_changed", async || {
            client.heard("notifications/prompts/list_changed").len() == 1
        })
        .await;
        assert!(proxy.log().contains("can't list its prompts"));
    }
}

#[tokio::test]
async fn an_old_list_is_refreshed_even_when_the_pool_is_full() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"catalogTtl": "50ms"}))}),
            json!({"maxSessions": 1}),
        )
        .await;
    proxy.thread("t").pid("s__t").await;
    puppet.rescript(json!({"tools": ["new"]}));
    proxy.client().until_names(&["s__new"]).await;
}

#[tokio::test]
async fn a_change_announced_with_null_params_counts() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"tools": ["new"]}));
    let note =
        json!({"jsonrpc": "2.0", "method": "notifications/tools/list_changed", "params": null});
    proxy
        .client()
        .call("s__t", json!({"tell": note}))
        .await
        .seen();
    proxy.client().until_names(&["s__new"]).await;
}

#[tokio::test]
async fn a_list_that_ends_its_server_costs_no_tool_and_is_tried_again_on_request() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"diesOf": "prompts/list"})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client();
    assert_eq!(client.names().await, ["s__t"]);
    puppet.rescript(json!({"diesOf": null}));
    until("the prompts", async || {
        client.listed("prompts/list", "prompts", "name").await == ["s__greet"]
    })
    .await;
}

#[tokio::test]
async fn half_an_emoji_costs_no_instructions_and_only_a_tool_with_it_in_its_name() {
    let server = OddServer::start(|seen| {
        let whole = seen.message["method"].is_string().then(|| seen.reply())?;
        let odd = whole
            .replace(
                r#""capabilities""#,
                r#""instructions":"Ask first \ud83d","capabilities""#,
            )
            .replace(
                r#"[{"name""#,
                r#"[{"name":"cut\ud83d","inputSchema":{"type":"object"}},{"name""#,
            );
        (odd != whole).then(|| respond(200, &[], odd))
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    assert_eq!(proxy.client().names().await, ["s__t"]);
    let discovered = proxy.client().request("server/discover", json!({})).await;
    let instructions = discovered.result()["instructions"].as_str().unwrap();
    assert!(instructions.contains("Ask first \u{fffd}"));
    let report = proxy.admin("GET", "/servers/s", Value::Null).await.1;
    assert!(
        report["leftOut"][0]["name"]
            .as_str()
            .unwrap()
            .starts_with("cut")
    );
}
