//! The admin API and the state store.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use crate::rig::*;

const NONE: Value = Value::Null;

#[tokio::test]
async fn servers_are_added_edited_kept_through_a_kill_and_deleted() {
    let rig = Rig::new();
    let (remote, elsewhere) = (
        rig.puppet(json!({"transport": "http"})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let proxy = rig
        .serve(
            json!({}),
            json!({"defaults": {"headers": {"X-Operator": "private"}}}),
        )
        .await;
    let entry = remote
        .entry_with(json!({"name": "r", "headers": {" X-Key ": "one", "": "dropped", "X-N": 42}}));
    assert_eq!(
        [
            proxy.admin("POST", "/servers", entry.clone()).await.0,
            proxy.admin("POST", "/servers", entry).await.0
        ],
        [201, 409]
    );
    let headers = async |proxy: &Proxy| {
        let seen = proxy.client().call("r__t", json!({})).await.seen();
        json!(["x-key", "x-n", "x-operator"].map(|name| &seen["headers"][name]))
    };
    assert_eq!(headers(&proxy).await, json!(["one", "42", null]));

    let edited = proxy
        .admin(
            "PATCH",
            "/servers/r",
            json!({"display_name": "R", "headers": {"x-key": "two", "X-N": null}}),
        )
        .await;
    assert_eq!(
        (edited.0, &edited.1["settings"]),
        (200, &json!({"displayName": "R"}))
    );
    proxy.stop(Signal::KILL).await;
    let proxy = rig.start().await;
    assert_eq!(headers(&proxy).await, json!(["two", null, null]));
    proxy.admin("PATCH", "/servers/r", elsewhere.entry()).await;
    assert_eq!(
        (headers(&proxy).await, elsewhere.count("tools/call")),
        (json!([null, null, null]), 1)
    );

    assert_eq!(
        [
            proxy.admin("DELETE", "/servers/r", NONE).await.0,
            proxy.admin("DELETE", "/servers/r", NONE).await.0
        ],
        [204, 404]
    );
    assert!(proxy.client().names().await.is_empty());
    assert_eq!(
        rig.folder
            .join("state/state.db")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
}

#[tokio::test]
async fn bad_and_dangerous_requests_are_refused_by_field_and_change_nothing() {
    let rig = Rig::new();
    let remote = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({"file": remote.entry()}), json!({})).await;
    proxy
        .admin("POST", "/servers", remote.entry_with(json!({"name": "r"})))
        .await;
    assert_eq!(proxy.get("api/v1/servers").await.0, 401);
    for (keys, status, field) in [
        (json!({"url": "ftp://x"}), 400, "url"),
        (json!({"url": null}), 400, "url"),
        (json!({"url": proxy.url}), 400, "own address"),
        (json!({"headers": {"K": "${HOME}"}}), 400, "headers.K"),
        (
            json!({"headers": {"K": "${file:proxy-config.json}"}, "enabled": false}),
            400,
            "headers.K",
        ),
        (json!({"envFile": "x"}), 400, "envFile"),
        (json!({"callTimeout": "soon"}), 400, "callTimeout"),
        (json!({"colour": 1}), 400, "colour"),
        (json!({"disabledTools": ["t"]}), 400, "`denyTools`"),
        (json!({"http_headers": {"K": "v"}}), 400, "`headers`"),
        (json!({"name": 7}), 400, "name"),
        (json!({"url": null, "command": "true"}), 403, "command"),
    ] {
        let whole = with(remote.entry_with(json!({"name": "new"})), keys.clone());
        for (verb, path, body) in [
            ("POST", "/servers", &whole),
            ("POST", "/test", &whole),
            ("PATCH", "/servers/r", &keys),
        ] {
            let (got, answer) = proxy.admin(verb, path, body.clone()).await;
            assert_eq!(
                (got, answer["error"].as_str().unwrap().contains(field)),
                (status, true),
                "{verb} {path} {answer}"
            );
        }
    }
    assert_eq!(
        proxy
            .admin("PATCH", "/servers/r", json!({"enabled": null}))
            .await
            .0,
        400
    );
    assert_eq!(
        [
            proxy.admin("PATCH", "/servers/file", json!({})).await.0,
            proxy.admin("DELETE", "/servers/file", NONE).await.0
        ],
        [409, 409]
    );
    assert_eq!(
        proxy.admin("DELETE", "/sessions?thraed=1", NONE).await.0,
        400
    );
    assert_eq!(proxy.client().names().await, ["file__t", "r__t"]);
}

#[tokio::test]
async fn refresh_lifts_a_cool_off_and_a_test_keeps_nothing() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"errors": {"tools/list": -32603}})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"adminMayRunCommands": true}),
        )
        .await;
    assert_eq!(
        proxy.admin("POST", "/servers/s/refresh", NONE).await.1["ok"],
        false
    );
    assert_eq!(
        proxy.admin("POST", "/test", puppet.entry()).await.1["ok"],
        false
    );
    puppet.rescript(json!({"errors": {}}));
    let good = json!({"ok": true, "checked": true, "toolCount": 1, "error": null, "stderr": [], "warnings": []});
    assert_eq!(
        proxy.admin("POST", "/servers/s/refresh", NONE).await.1,
        good
    );
    assert_eq!(proxy.admin("POST", "/test", puppet.entry()).await.1, good);
    until("the trials to end", async || puppet.running() == 1).await;
}

#[tokio::test]
async fn sessions_are_closed_by_any_part_of_their_key_even_while_they_open() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"a": puppet.entry(), "b": puppet.entry()}), json!({}))
        .await;
    let pids = [
        proxy.thread("1").pid("a__t").await,
        proxy.thread("1").pid("b__t").await,
        proxy.thread("2").pid("a__t").await,
    ];
    assert_eq!(
        proxy
            .admin("DELETE", "/sessions?server=a&thread=1&user=default", NONE)
            .await
            .1,
        json!({"closed": 1})
    );
    until_gone(&pids[0]).await;
    assert!(is_alive(&pids[1]) && is_alive(&pids[2]));

    puppet.rescript(json!({"gates": {"initialize": "never"}}));
    let waiter = proxy.thread("3").start_call("a__t", json!({}));
    puppet.until("initialize", 6).await;
    proxy.admin("DELETE", "/sessions?thread=3", NONE).await;
    assert_eq!(
        waiter.await.unwrap().failure(),
        "MCP_SERVER_UNAVAILABLE not_sent"
    );
    until_gone(&puppet.events("start")[5]["pid"]).await;
}

#[tokio::test]
async fn proxies_on_one_state_folder_share_servers_only_if_they_share_the_config() {
    let mut rig = Rig::new();
    let remote = rig.puppet(json!({"transport": "http"})).await;
    let (first, twin) = (rig.serve(json!({}), json!({})).await, rig.start().await);
    first
        .admin("POST", "/servers", remote.entry_with(json!({"name": "r"})))
        .await;
    twin.client().until_names(&["r__t"]).await;
    rig.write("other.json", json!({"mcpServers": {}}));
    rig.env.push(("MCP_SIDECAR_CONFIG", "other.json".into()));
    assert_eq!(
        rig.start().await.admin("GET", "/servers", NONE).await.1,
        json!([])
    );
}

#[tokio::test]
async fn a_corrupt_store_is_reported_and_left_alone_while_the_proxy_serves() {
    let rig = Rig::new();
    let (remote, garbage) = (
        rig.puppet(json!({"transport": "http"})).await,
        "not a database ".repeat(100),
    );
    rig.write("state/state.db", &garbage);
    let proxy = rig.serve(json!({"s": remote.entry()}), json!({})).await;
    proxy
        .client()
        .in_era(Legacy)
        .await
        .call("s__t", json!({}))
        .await
        .seen();
    assert_eq!(
        proxy
            .admin("POST", "/servers", remote.entry_with(json!({"name": "r"})))
            .await
            .0,
        503
    );
    assert!(proxy.log().contains("state.db"));
    assert_eq!(
        std::fs::read_to_string(rig.folder.join("state/state.db")).unwrap(),
        garbage
    );
}

#[tokio::test]
async fn the_openapi_file_is_current_and_describes_the_answers() {
    let rig = Rig::new();
    let remote = rig.puppet(json!({"transport": "http"})).await;
    let entry = remote.entry_with(json!({"name": "r", "pin": true}));
    let proxy = rig.serve(json!({}), json!({})).await;
    let spec = proxy.admin("GET", "/openapi.json", NONE).await.1;
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");
    let current = format!("{spec:#}\n");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(file, &current).unwrap();
    }
    assert!(
        std::fs::read_to_string(file).unwrap() == current,
        "run this test with UPDATE_OPENAPI=1"
    );

    let paths = spec["paths"].as_object().unwrap().keys();
    for (path, verb) in
        paths.flat_map(|path| ["get", "post", "put", "patch", "delete"].map(|verb| (path, verb)))
    {
        proxy.admin("POST", "/servers", entry.clone()).await;
        let (status, answer) = proxy
            .admin(
                &verb.to_uppercase(),
                &path.replace("{name}", "r"),
                entry.clone(),
            )
            .await;
        let described = spec["paths"][path].get(verb);
        assert!(
            described.map_or(status == 405, |operation| operation["responses"]
                [status.to_string()]
            .is_object()),
            "{verb} {path}: {answer}"
        );
    }
    let trial = proxy.admin("POST", "/servers/r/refresh", NONE).await.1;
    proxy.client().call("nothing", json!({})).await;
    let first = async |path| proxy.admin("GET", path, NONE).await.1[0].clone();
    for (name, value) in [
        ("Trial", trial),
        ("Server", first("/servers").await),
        ("Tool", first("/tools").await),
        ("Session", first("/sessions").await),
        ("Call", first("/calls").await),
    ] {
        let keys = |object: &Value| {
            object
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .collect::<BTreeSet<_>>()
        };
        let mut described = keys(&spec["components"]["schemas"][name]["properties"]);
        // These come only from a proxy among replicas, or with a call that was confirmed.
        for optional in ["replica", "confirmMs", "confirmedBy", "confirmerName"] {
            described.remove(optional);
        }
        assert_eq!(described, keys(&value), "{name}");
    }
}

#[tokio::test]
async fn a_state_file_of_format_1_opens_whole() {
    let mut rig = Rig::new();
    let described = |name, description| tool(name, json!({"description": description}));
    let tools = [described("same", "a"), described("changed", "b")];
    let added = rig
        .puppet(json!({"transport": "http", "tools": tools}))
        .await;
    let dump = include_str!("../../state/v1.sql")
        .replace(
            "CONFIG",
            rig.folder.join("proxy-config.json").to_str().unwrap(),
        )
        .replace(
            "http://127.0.0.1:9/mcp",
            added.entry()["url"].as_str().unwrap(),
        )
        // The puppet writes these two keys in this order, and a pin goes by the bytes.
        .replace(
            r#""description":"a","inputSchema":{"type":"object"}"#,
            r#""inputSchema":{"type":"object"},"description":"a""#,
        );
    std::fs::create_dir(rig.folder.join("state")).unwrap();
    rusqlite::Connection::open(rig.folder.join("state/state.db"))
        .unwrap()
        .execute_batch(&dump)
        .unwrap();
    // Tokens are bound to their server's URL, so the puppet stands in for a fixed one as its HTTP proxy.
    let puppet = rig
        .puppet(json!({"transport": "http", "accepts": ["Bearer kept"]}))
        .await;
    rig.env.push((
        "HTTP_PROXY",
        puppet.entry()["url"].as_str().unwrap().replace("/mcp", ""),
    ));
    let proxy = rig
        .serve(
            json!({"signed-in": {"url": "http://server.invalid/mcp", "oauth": true}}),
            json!({}),
        )
        .await;
    assert_eq!(
        proxy.client().names().await,
        ["signed-in__t", "added__same"]
    );
}
