//! What an operator is told of the proxy's condition, and what the status page needs to act on it.

use crate::rig::*;

async fn get(proxy: &Proxy, path: &str) -> Value {
    proxy.admin("GET", path, Value::Null).await.1
}

#[tokio::test]
async fn an_approval_covers_only_the_changes_that_were_looked_at() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "gone"]})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"pin": true}))}),
            json!({}),
        )
        .await;
    proxy.client().until_names(&["s__t", "s__gone"]).await;
    let change_to = async |tools| {
        puppet.rescript(json!({"tools": tools}));
        proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
        get(&proxy, "/servers/s/changes").await
    };
    let approve = async |seen: &Value| {
        proxy
            .admin(
                "POST",
                "/servers/s/approve",
                json!({"version": seen["version"]}),
            )
            .await
    };
    let seen = change_to(json!(["t", "new"])).await;
    let changes = seen["changes"].as_array().unwrap().iter();
    let names: Vec<_> = changes
        .map(|change| {
            json!([
                change["tool"],
                change["before"]["name"],
                change["after"]["name"]
            ])
        })
        .collect();
    assert_eq!(
        json!(names),
        json!([["new", null, "new"], ["gone", "gone", null]])
    );
    assert!(rig.run(&["approve", "s"]).await.1.contains("gone is gone"));

    let later = change_to(json!(["t", "new", "later"])).await;
    assert_eq!(approve(&seen).await.0, 409);
    assert_eq!(proxy.client().names().await, ["s__t"]);
    assert_eq!(approve(&later).await.1["approved"], json!(["later", "new"]));
    assert_eq!(
        get(&proxy, "/servers/s/changes").await["changes"],
        json!([])
    );
}

#[tokio::test]
async fn three_refusals_in_a_row_show_until_a_call_succeeds_and_leave_the_proxy_ready() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let entry =
        puppet.entry_with(json!({"required": true, "headers": {"Authorization": "Bearer old"}}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    proxy.client().pid("s__t").await;
    puppet.rescript(json!({"accepts": ["Bearer new"]}));
    for state in ["connected", "connected", "needs_auth"] {
        assert_eq!(
            proxy.client().call("s__t", json!({})).await.failure(),
            "MCP_AUTH_REQUIRED not_sent"
        );
        assert_eq!(get(&proxy, "/servers/s").await["state"], state);
    }
    assert_eq!(proxy.metric("server_up", "").await, 0.0);
    assert_eq!(proxy.get("readyz").await.0, 200);
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    puppet.rescript(json!({"accepts": ["Bearer old"]}));
    proxy.client().pid("s__t").await;
    until("the recovery", async || {
        get(&proxy, "/servers/s").await["state"] == "connected"
    })
    .await;
}

#[tokio::test]
async fn a_server_that_lists_but_fails_every_call_is_down_but_ready_until_it_replies() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    for thread in ["a", "b", "c"] {
        proxy
            .thread(thread)
            .call("s__t", json!({"exit": true}))
            .await;
    }
    let report = get(&proxy, "/servers/s").await;
    assert_eq!(
        json!([report["state"], report["lastError"]]),
        json!(["down", "its last 3 calls got no reply"])
    );
    assert_eq!(proxy.metric("server_up", "").await, 0.0);
    assert_eq!(proxy.get("readyz").await.0, 200);
    proxy.client().pid("s__t").await;
    assert_eq!(proxy.metric("server_up", "").await, 1.0);
}

#[tokio::test]
async fn a_secret_that_a_server_prints_as_json_is_masked() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({}), json!({"adminMayRunCommands": true}))
        .await;
    let printed = r#"MARKER\"\u00e4 MARKER\"ä MARKER"ä"#;
    rig.write("printed", format!("{printed}\n"));
    let args = json!(["-c", r#"cat "$0" >&2"#, rig.folder.join("printed")]);
    let entry = json!({"command": "sh", "args": args, "env": {"KEY": "MARKER\"ä"}});
    assert_eq!(
        proxy.admin("POST", "/test", entry).await.1["stderr"][0],
        "*** *** ***"
    );
}

#[tokio::test]
async fn the_status_has_a_rejected_config_and_an_unusable_store() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    assert!(get(&proxy, "/status").await["storeError"].is_null());
    rig.write("proxy-config.json", "{");
    until("the error", async || {
        get(&proxy, "/status").await["configError"].is_string()
    })
    .await;
    rig.configure(json!({}), json!({}));
    until("the mending", async || {
        get(&proxy, "/status").await["configError"].is_null()
    })
    .await;
    proxy.stop(Signal::TERM).await;

    rig.write(
        "state/state.db",
        "This is no database, however long its text may go on.".repeat(99),
    );
    assert!(get(&rig.start().await, "/status").await["storeError"].is_string());
}

#[tokio::test]
async fn a_filter_that_matches_nothing_gets_a_warning_everywhere() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["crash", "t"]})).await;
    let filters = json!({"denyTools": ["docs__crash", "t"], "allowTools": ["*", "typo"]});
    let proxy = rig
        .serve(json!({"docs": puppet.entry_with(filters)}), json!({}))
        .await;
    let refreshed = proxy
        .admin("POST", "/servers/docs/refresh", Value::Null)
        .await
        .1;
    assert_eq!(refreshed["warnings"].as_array().unwrap().len(), 2);
    assert_eq!(
        get(&proxy, "/servers/docs").await["warnings"],
        refreshed["warnings"]
    );
    for command in ["check", "tools"] {
        let (status, output) = rig.run(&[command]).await;
        assert!(
            status == 0 && output.contains(r#"did you mean "crash"?"#),
            "{output}"
        );
    }
}

#[tokio::test]
async fn an_entry_can_be_edited_without_knowing_or_losing_its_secrets() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({}), json!({"adminMayRunCommands": true}))
        .await;
    let url = "http://127.0.0.1:1/a%2Fb/mcp";
    let remote = json!({"name": "r", "url": url, "headers": {"X-Key": "MARKER"}, "enabled": false});
    let shown = proxy.admin("POST", "/servers", remote).await.1;
    assert_eq!([&shown["url"], &shown["headerNames"][0]], [url, "X-Key"]);

    proxy
        .admin("POST", "/servers", puppet.entry_with(json!({"name": "s"})))
        .await;
    let edit = async |args| {
        proxy
            .admin("PATCH", "/servers/s", json!({"args": args}))
            .await
    };
    assert_eq!(edit(json!([{"keep": 7}])).await.0, 400);
    assert_eq!(
        edit(json!([{"keep": 0}, "more"])).await.1["args"],
        json!([puppet.entry()["args"][0], "more"])
    );

    let one_line = json!({"name": "l", "command": "echo --token MARKER"});
    proxy.admin("POST", "/servers", one_line).await;
    let changes = json!({"command": "echo", "args": ["-n", {"keep": 0}, {"keep": 1}]});
    let edited = proxy.admin("PATCH", "/servers/l", changes).await.1;
    assert_eq!(edited["args"], json!(["-n", "--token", "***"]));

    let failing = json!({"command": "sh", "args": ["-c", "echo the reason >&2; exit 1"]});
    assert_eq!(
        proxy.admin("POST", "/test", failing).await.1["stderr"][0],
        "the reason"
    );
}

#[tokio::test]
async fn tools_can_be_searched_and_paged() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"tools": ["read_a", "write_a", "read_b"]}))
        .await;
    let proxy = rig
        .serve(
            json!({"one": puppet.entry(), "two": puppet.entry()}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    let page = get(&proxy, "/tools?server=two&search=READ&offset=1&limit=5").await;
    assert_eq!(
        (page.as_array().unwrap().len(), &page[0]["name"]),
        (1, &json!("two__read_b"))
    );
}

/// Runs a command with a browser that only writes down its address. Returns the page and the token.
async fn opened_by(
    rig: &Rig,
    mut command: tokio::process::Command,
) -> (tokio::process::Child, String, String) {
    let file = rig.folder.join("opened");
    let browser = format!(r#"sh -c 'echo "$0" > "$1"' %s {}"#, file.display());
    let child = command
        .env("BROWSER", browser)
        .env_remove("MCP_SIDECAR_ADMIN_TOKEN")
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let address = || std::fs::read_to_string(&file).unwrap_or_default();
    until("the browser", async || address().ends_with('\n')).await;
    let address = address();
    let (page, token) = address.trim().split_once("#token=").unwrap();
    let token = percent_encoding::percent_decode_str(token).decode_utf8_lossy();
    (child, page.into(), token.into())
}

#[tokio::test]
async fn open_gives_the_browser_a_token_that_works() {
    let (rig, laptop) = (Rig::new(), Laptop::new());
    rig.configure(json!({}), json!({}));
    laptop.configure(json!({}), json!({}));
    let _window = laptop.window("a", &[]).await;
    let serve = rig.command(&[
        "serve",
        "--open",
        "--listen=127.0.0.1:0",
        "--ops-listen=127.0.0.1:0",
    ]);
    let status = laptop.command_in("a", &["status", "--open"]);
    for (rig, command) in [(&rig, serve), (&laptop.0, status)] {
        let (mut process, page, token) = opened_by(rig, command).await;
        assert!(
            process
                .try_wait()
                .unwrap()
                .is_none_or(|status| status.success())
        );
        for (token, expected) in [(&*token, 200), ("wrong", 401)] {
            let request = web().get(format!("{page}api/v1/status")).bearer_auth(token);
            assert_eq!(request.send().await.unwrap().status(), expected);
        }
    }
}
