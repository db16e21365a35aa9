//! No secret reaches anything that an operator or a client reads.

use crate::rig::*;

#[tokio::test]
async fn a_marker_in_every_kind_of_secret_shows_up_nowhere() {
    let mut rig = Rig::new();
    rig.env.extend(
        [
            ("RUST_LOG", "trace"),
            ("FROM_ENV", "MARKER-env"),
            ("MCP_SIDECAR_SESSION_KEY", "MARKER-session-key"),
        ]
        .map(|(k, v)| (k, v.into())),
    );
    rig.write("secret", "MARKER-file\n");
    rig.write("vars.env", "X=MARKER-env-file\n");
    let echoing = service(|path, body| match path {
        "/token" => (
            200,
            json!({"access_token": "MARKER-access", "refresh_token": "MARKER-refresh"}),
        ),
        "/hook?key=MARKER-hook" => (200, json!({"headers": {"X-Hook": "MARKER-hook-header"}})),
        _ => (
            400,
            json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32000, "message": format!("{path} {body}")}}),
        ),
    });
    let (echoing, dying, remote) = (
        echoing.await,
        rig.puppet(json!({"dieShowing": "X"})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let oauth = |path| json!({"grant": "refresh_token", "refreshToken": "MARKER-seed", "clientId": "id", "clientSecret": "MARKER-client", "tokenUrl": format!("{echoing}{path}")});
    let servers = json!({
        "env": dying.entry_with(json!({"env": {"X": "MARKER-literal"}})),
        "file": dying.entry_with(json!({"envFile": "vars.env"})),
        "args": {"command": "no-such-program", "args": ["--api-key", "MARKER-flag", "--token=MARKER-joined", "pg://u:MARKER-password@db", "${FROM_ENV}"]},
        "url": {"url": format!("{}/${{file:secret}}?key=MARKER-query", echoing.replace("//", "//user:MARKER-user-info@"))},
        "good": remote.entry_with(json!({"oauth": oauth("/token"), "headers": {"X-Key": "MARKER-header"}, "forwardHeaders": ["X-Own"]})),
        "refused": remote.entry_with(json!({"oauth": oauth("/refuse")})),
        "invalid": {"url": "ftp://MARKER-bad-url", "headers": {"K": "MARKER-bad\nheader"}, "callTimeout": "MARKER-misplaced"},
    });
    let sidecar = json!({"auth": {"keys": [{"key": "MARKER-key"}]}, "hooks": [{"url": format!("{echoing}/hook?key=MARKER-hook")}], "auditLog": "stderr"});
    let proxy = rig.serve(servers.clone(), sidecar).await;
    let client = proxy
        .client()
        .header("authorization", "Bearer MARKER-key")
        .header("x-own", "MARKER-forwarded");

    let mut shown = vec![
        proxy
            .client()
            .header("authorization", "Bearer MARKER-wrong")
            .call("good__t", json!({}))
            .await
            .raw,
    ];
    for name in servers.as_object().unwrap().keys() {
        let reply = client
            .call(&format!("{name}__t"), json!({"bytes": 1}))
            .await;
        assert_eq!(reply.failure().is_empty(), name == "good", "{reply:?}");
        shown.push(reply.raw);
    }
    let added = json!({"name": "added", "url": format!("{echoing}?key=MARKER-api"), "headers": {"K": "MARKER-api-header"}});
    for (verb, path) in [
        ("POST", "/test"),
        ("POST", "/servers"),
        ("GET", "/servers"),
        ("GET", "/sessions"),
        ("GET", "/tools"),
    ] {
        shown.push(proxy.admin(verb, path, added.clone()).await.1.to_string());
    }
    for command in [
        &["check"][..],
        &["check", "--json"],
        &["tools"],
        &["tools", "--json"],
    ] {
        shown.push(rig.run(command).await.1);
    }
    shown.extend([proxy.get("metrics").await.1, proxy.log()]);
    assert!(shown.iter().any(|text| text.contains("fatal: X is")));
    for line in shown.iter().flat_map(|text| text.lines()) {
        assert!(
            !line.contains("MARKER") && !line.contains(ADMIN_TOKEN),
            "{line}"
        );
    }

    let store = String::from_utf8_lossy(&std::fs::read(rig.folder.join("state/state.db")).unwrap())
        .into_owned();
    let own = ["MARKER-access", "MARKER-refresh", "MARKER-api"];
    assert!(
        !own.iter()
            .fold(store, |store, kept| store.replace(kept, ""))
            .contains("MARKER")
    );
}
