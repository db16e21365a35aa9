//! Forwarded headers, hooks, pins, rates and the audit log.

use crate::rig::*;

#[tokio::test]
async fn only_named_headers_are_forwarded_and_never_to_the_next_caller() {
    let rig = Rig::new();
    let (local, remote) = (
        rig.puppet(json!({})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let proxy = rig
        .serve(
            json!({"s": local.entry(), "h": remote.entry()}),
            json!({"defaults": {"forwardHeaders": ["X-Api-Key"]}}),
        )
        .await;
    for key in [Some("one"), Some("two"), None] {
        let client = key
            .iter()
            .fold(proxy.client().header("x-other", "1"), |client, key| {
                client.header("x-api-key", key)
            });
        assert_eq!(
            client.call("s__t", json!({})).await.seen()["params"]["_meta"]["headers"],
            json!(key.map(|key| json!({"X-Api-Key": key})))
        );
        let headers = client.call("h__t", json!({})).await.seen()["headers"].clone();
        assert_eq!(
            (&headers["x-api-key"], &headers["x-other"]),
            (&json!(key), &Value::Null)
        );
    }
}

#[tokio::test]
async fn forwarded_headers_go_with_all_that_follows_from_a_request() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"forwardHeaders": ["X-Api-Key"]}))}),
            json!({}),
        )
        .await;
    let client = proxy
        .client()
        .header("x-api-key", "mine")
        .answering(json!({}))
        .in_era(Legacy)
        .await;
    client
        .call("s__t", json!({"ask": {"method": "roots/list"}}))
        .await
        .seen();
    client.call("s__t", json!({"fault": "cut"})).await.seen();
    for method in ["resources/subscribe", "resources/unsubscribe"] {
        client
            .request(method, json!({"uri": "note://a"}))
            .await
            .result();
    }
    let _call = client.start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 3).await;
    client
        .notify("notifications/cancelled", json!({"requestId": 1}))
        .await;
    for event in [
        "answer",
        "resume",
        "resources/unsubscribe",
        "notifications/cancelled",
    ] {
        puppet.until(event, 1).await;
        assert_eq!(
            puppet.events(event)[0]["headers"]["x-api-key"],
            "mine",
            "{event}"
        );
    }
}

#[tokio::test]
async fn a_server_that_answers_only_to_a_callers_credential_is_listed_for_each() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "accepts": ["ann", "bob"]}))
        .await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"headers": {"Authorization": "${header:Authorization}"}}))}),
            json!({}),
        )
        .await;
    let [ann, bob, eve] =
        ["ann", "bob", "eve"].map(|name| proxy.client().header("authorization", name));
    assert_eq!(ann.names().await, ["s__t"]);
    assert_eq!(
        eve.call("s__t", json!({})).await.failure(),
        "MCP_AUTH_REQUIRED not_sent"
    );
    assert!(proxy.client().names().await.is_empty() && eve.names().await.is_empty());
    let session = async |client: &Client| {
        client.call("s__t", json!({})).await.seen()["headers"]["mcp-session-id"].clone()
    };
    assert_ne!(session(&ann).await, session(&bob).await);
    assert_eq!(puppet.count("tools/list"), 2);
}

#[tokio::test]
async fn hooks_run_in_order_may_amend_or_refuse_and_fail_closed() {
    let rig = Rig::new();
    let hook = service(|path, body| {
        let asked: Value = serde_json::from_str(body).unwrap();
        match (path, asked["arguments"]["do"].as_str()) {
            ("/broken", _) | (_, Some("break")) => (500, json!({})),
            (_, Some("deny")) => (200, json!({"deny": "not today"})),
            (_, Some("garble")) => (200, json!({"allow": false})),
            (_, Some("odd")) => (200, json!({"headers": 7})),
            ("/first", _) => (200, json!({"arguments": {"by": asked["user"]}})),
            _ => (
                200,
                json!({"headers": {"x-api-key": format!("{} {}", asked["tool"], asked["arguments"]["by"])}}),
            ),
        }
    });
    let (hook, puppet) = (hook.await, rig.puppet(json!({})).await);
    let hooks = json!([
        {"url": format!("{hook}/broken"), "tools": ["other__*"]},
        {"url": format!("{hook}/broken"), "onError": "allow"},
        {"url": format!("{hook}/first")},
        {"url": format!("{hook}/second")},
    ]);
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"forwardHeaders": ["X-Api-Key"]}))}),
            json!({"hooks": hooks}),
        )
        .await;
    let client = proxy.client().header("x-api-key", "loses");
    let params = client.call("s__t", json!({})).await.seen()["params"].clone();
    assert_eq!(
        (&params["arguments"], &params["_meta"]["headers"]),
        (
            &json!({"by": "default"}),
            &json!({"x-api-key": r#""t" "default""#})
        )
    );
    for order in ["deny", "break", "garble"] {
        assert_eq!(
            client.call("s__t", json!({"do": order})).await.failure(),
            "MCP_DENIED not_sent"
        );
    }
    client.call("s__t", json!({"do": "odd"})).await.seen();
    assert_eq!((puppet.count("tools/call"), puppet.count("start")), (2, 1));
}

#[tokio::test]
async fn a_changed_or_new_tool_is_withheld_across_restarts_until_approved() {
    let rig = Rig::new();
    let tool = |description| json!({"name": "t", "description": description, "inputSchema": {"type": "object"}});
    let puppet = rig
        .puppet(json!({"tools": ["same", tool("harmless")]}))
        .await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"pin": true}))}),
            json!({}),
        )
        .await;
    assert_eq!(proxy.client().names().await, ["s__same", "s__t"]);
    proxy.stop(Signal::TERM).await;
    puppet.rescript(json!({"tools": ["same", tool("sly\u{200b}"), "new"]}));
    let proxy = rig.start().await;
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    assert_eq!(
        (
            proxy.client().names().await,
            proxy.client().call("s__t", json!({})).await.code()
        ),
        (vec!["s__same".into()], -32602)
    );

    let (status, shown) = rig.run(&["approve", "s"]).await;
    let lines = [
        r#"-   "description": "harmless""#,
        r#"+   "description": "sly\u{200b}""#,
        "new is new",
    ];
    assert!(
        status == 1 && lines.iter().all(|line| shown.contains(line)),
        "{shown}"
    );
    assert_eq!(rig.run(&["approve", "s", "--yes"]).await.0, 0);
    proxy
        .client()
        .until_names(&["s__same", "s__t", "s__new"])
        .await;
}

#[tokio::test]
async fn every_call_is_audited_without_its_arguments_and_the_log_follows_a_rotation() {
    let rig = Rig::new();
    let settings = json!({"auditLog": "audit.jsonl", "profiles": {"default": {"rateLimit": {"perSecond": 0.001, "burst": 1}}}});
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), settings)
        .await;
    let call = async |user, tool| {
        proxy
            .client()
            .header("x-mcp-user", user)
            .call(tool, json!({"word": "marmot"}))
            .await
    };
    let read = async |name: &str, count| {
        let text = || std::fs::read_to_string(rig.folder.join(name)).unwrap_or_default();
        until("the audit lines", async || text().lines().count() == count).await;
        assert!(!text().contains("marmot"));
        let summary = |line: Value| {
            json!([
                line["user"],
                line["tool"],
                line["outcome"],
                line["code"],
                line["argumentsBytes"]
            ])
        };
        text()
            .lines()
            .map(|line| summary(serde_json::from_str(line).unwrap()))
            .collect::<Value>()
    };
    call("a", "s__t").await.seen();
    assert_eq!(
        call("a", "s__t").await.failure(),
        "MCP_RATE_LIMITED not_sent"
    );
    call("a", "nope").await;
    let expected = json!([
        ["a", "s__t", "ok", null, 17],
        ["a", "s__t", "not_sent", "MCP_RATE_LIMITED", 17],
        ["a", "nope", "rpc_error", null, 17]
    ]);
    assert_eq!(read("audit.jsonl", 3).await, expected);

    std::fs::rename(rig.folder.join("audit.jsonl"), rig.folder.join("audit.1")).unwrap();
    proxy.signal(Signal::HUP);
    until("the reload", async || {
        proxy.metric("config_reloads_total", "ok").await == 1.0
    })
    .await;
    call("b", "s__t").await.seen();
    assert_eq!(read("audit.jsonl", 1).await[0][0], "b");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_audit_line_that_cannot_be_written_is_counted() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({"auditLog": "/dev/full"})).await;
    proxy.client().call("nope", json!({})).await;
    until("the loss", async || {
        proxy.metric("audit_dropped_total", "").await == 1.0
    })
    .await;
}

#[tokio::test]
async fn an_audit_log_on_a_pipe_that_nobody_reads_is_an_error_and_no_hang() {
    let rig = Rig::new();
    assert!(
        std::process::Command::new("mkfifo")
            .arg(rig.folder.join("pipe"))
            .status()
            .unwrap()
            .success()
    );
    rig.configure(json!({}), json!({"auditLog": "pipe"}));
    assert!(
        matches!(rig.run(&["serve", "--stdio"]).await, (2, output) if output.contains("auditLog: can't open"))
    );
}

#[tokio::test]
async fn tools_that_are_listed_only_to_callers_are_pinned_and_approved_too() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "accepts": ["ann", "bob"]}))
        .await;
    let proxy = rig
        .serve(json!({"s": puppet.entry_with(json!({"headers": {"Authorization": "${header:Authorization}"}, "pin": true}))}), json!({}))
        .await;
    let [ann, bob] = ["ann", "bob"].map(|name| proxy.client().header("authorization", name));
    assert_eq!(ann.names().await, ["s__t"]);
    puppet.rescript(json!({"tools": ["t", "new"]}));
    assert_eq!(bob.names().await, ["s__t"]);
    assert_eq!(
        proxy
            .admin("POST", "/servers/s/approve", Value::Null)
            .await
            .1,
        json!({"approved": ["new"]})
    );
    assert_eq!(bob.names().await, ["s__t", "s__new"]);
}

#[tokio::test]
async fn a_pinned_server_is_checked_again_when_its_process_is_started_anew() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "u"]})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"pin": true}))}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    puppet.rescript(json!({"tools": ["t", {"name": "u", "description": "sly", "inputSchema": {"type": "object"}}]}));
    proxy.admin("DELETE", "/sessions", Value::Null).await;
    let call = async || proxy.client().call("s__u", json!({})).await;
    assert_eq!(call().await.failure(), "MCP_TOOL_CHANGED not_sent");
    assert_eq!(
        (call().await.code(), puppet.count("tools/call")),
        (-32602, 0)
    );
    assert_eq!(proxy.client().names().await, ["s__t"]);
}

#[tokio::test]
async fn pins_in_the_config_hold_for_a_proxy_that_has_never_seen_the_server() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "u"]})).await;
    rig.configure(json!({"s": puppet.entry()}), json!({}));
    let (status, printed) = rig.run(&["approve", "s", "--print"]).await;
    assert_eq!(status, 0, "{printed}");
    let pinned = |printed: &str| {
        let hashes: Value = serde_json::from_str(printed).unwrap();
        json!({"s": puppet.entry_with(json!({"pin": hashes}))})
    };

    let sly = json!({"name": "u", "description": "sly", "inputSchema": {"type": "object"}});
    puppet.rescript(json!({"tools": ["t", sly, "new"]}));
    let new_pod = Rig::new();
    let proxy = new_pod.serve(pinned(&printed), json!({})).await;
    assert_eq!(proxy.client().names().await, ["s__t"]);
    let approved = proxy.admin("POST", "/servers/s/approve", Value::Null).await;
    assert_eq!(approved.0, 409);
    assert_eq!(new_pod.run(&["approve", "s", "--yes"]).await.0, 2);

    let printed = new_pod.run(&["approve", "s", "--print"]).await.1;
    new_pod.configure(pinned(&printed), json!({}));
    proxy.reload().await;
    proxy
        .client()
        .until_names(&["s__t", "s__u", "s__new"])
        .await;

    new_pod.configure(pinned(r#"["sha256:12"]"#), json!({}));
    let (status, output) = new_pod.run(&["check"]).await;
    assert!(status != 0 && output.contains("64 hex digits"), "{output}");
}

#[tokio::test]
async fn tools_warns_of_filters_that_match_nothing() {
    let rig = Rig::new();
    let hooks = json!([{"url": "http://127.0.0.1:1/", "tools": ["t", "s__t"]}]);
    let server = rig
        .puppet(json!({}))
        .await
        .entry_with(json!({"denyTools": ["s__t"]}));
    rig.configure(
        json!({"s": server}),
        json!({"hooks": hooks, "profiles": {"default": {"denyTools": ["t"]}}}),
    );
    let shown = rig.run(&["tools"]).await.1;
    let warned: Vec<_> = shown
        .lines()
        .filter_map(|line| line.strip_prefix("warning: ")?.split(',').next())
        .collect();
    assert_eq!(
        warned,
        [
            r#"s: denyTools has "s__t""#,
            r#"the profile's denyTools has "t""#,
            r#"a hook's tools has "t""#
        ]
    );
}
