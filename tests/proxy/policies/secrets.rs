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

#[tokio::test]
async fn a_marker_in_every_kind_of_users_secret_shows_up_nowhere_and_is_stored_encrypted() {
    let mut rig = Rig::new();
    let env = [
        ("RUST_LOG", "trace"),
        ("MCP_SIDECAR_STATE_KEY", "MARKER-state-key-0123456789"),
    ];
    rig.env
        .extend(env.map(|(name, value)| (name, value.into())));
    rig.write("users/ann", "MARKER-users-file");
    let provider = Provider::start().await;
    let dying = rig.puppet(json!({"dieShowing": "X"})).await;
    // It quotes each request in its error: at once under /early, and otherwise when asked for its tools.
    let echoing = OddServer::start(|seen| {
        let quote = format!(
            "{} {} {}",
            seen.uri,
            seen.header("x-key"),
            seen.header("authorization")
        );
        (seen.is("tools/list") || seen.uri.path() == "/early")
            .then(|| respond(400, &[], seen.error(1, &quote)))
    })
    .await;
    let hook = OddServer::start(|_| Some(respond(200, &[], "{}"))).await;
    let url = |path: &str| format!("http://127.0.0.1:{}{path}", echoing.port);
    let key = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key_text = key.signing_key.serialize_pem();
    let exchange =
        json!({"grant": "token_exchange", "tokenUrl": format!("{}/token", provider.origin)});
    let servers = json!({
        "secret": dying.entry_with(json!({"env": {"X": "${secret:token}"}})),
        "header": dying.entry_with(json!({"env": {"X": "is ${header:X-Token}"}})),
        "file": dying.entry_with(json!({"env": {"X": "${file:users/${caller:user}}"}})),
        "unfit": dying.entry_with(json!({"cwd": "/${secret:token}"})),
        "early": {"url": url("/early?key=${secret:token}"), "headers": {"X-Key": "${header:X-Token}"}},
        "late": {"url": url("/${secret:token}"), "headers": {"Authorization": "Bearer ${header:X-Token}"}},
        "exchanged": {"url": url("/mcp"), "oauth": exchange},
        "tls": {"url": "https://127.0.0.1:9", "tls": {"cert": key.cert.pem(), "key": key_text}},
        "headless": {"url": "https://127.0.0.1:9", "tls": {"cert": key.cert.pem(), "key": "MARKER-key-with-no-first-line"}},
        "user": provider.entry(json!({"perUser": true})),
    });
    let sidecar = json!({
        "auth": {"jwt": provider.jwt_settings()},
        "publicUrl": Browser::PUBLIC_URL,
        "hooks": [{"url": hook.entry()["url"], "headers": {"X-Key": "MARKER-hook-key"}}],
        "auditLog": "stderr",
    });
    let proxy = rig.serve(servers.clone(), sidecar).await;
    proxy
        .put_secret("ann?tenant=acme", "token", "MARKER-stored/secret")
        .await;
    let jwt = provider.jwt(json!({"sub": "ann", "org": "acme"}));
    let ann = proxy
        .client()
        .header("authorization", &format!("Bearer {jwt}"))
        .header("x-token", "MARKER-header");

    let mut shown = Vec::new();
    for name in servers.as_object().unwrap().keys() {
        let reply = ann.call(&format!("{name}__t"), json!({})).await;
        assert!(!reply.failure().is_empty(), "{reply:?}");
        shown.push(reply.raw);
    }
    let link = ann
        .call("user__t", json!({}))
        .await
        .sign_in_url()
        .to_owned();
    let code = Browser::new(&proxy).sign_in(&link, "ann").await;
    shown.push(ann.call("user__sign_in", json!({"code": code})).await.raw);
    provider.expire("ann");
    assert_eq!(ann.call("user__t", json!({})).await.text(), "ann-3");

    let own = json!({"url": url("/mcp?key=MARKER-profile-url"), "headers": {"X-Key": "MARKER-profile-header"}});
    let profile = json!({"tenant": "acme", "mcpServers": {"own": own}});
    shown.push(
        proxy
            .admin("PUT", "/profiles/p", profile)
            .await
            .1
            .to_string(),
    );
    shown.push(ann.clone().profile("p").call("own__t", json!({})).await.raw);
    for path in [
        "/servers",
        "/sessions",
        "/profiles",
        "/profiles/p",
        "/users/ann/secrets?tenant=acme",
    ] {
        shown.push(proxy.admin("GET", path, Value::Null).await.1.to_string());
    }
    for command in ["check", "tools"] {
        shown.push(rig.run(&[command]).await.1);
    }
    shown.extend([proxy.get("metrics").await.1, proxy.log()]);
    for quoted in ["fatal: X is", "/early?key=*** ***", "Bearer ***"] {
        assert!(shown.iter().any(|text| text.contains(quoted)), "{quoted}");
    }

    let store = std::fs::read(rig.folder.join("state/state.db")).unwrap();
    shown.push(String::from_utf8_lossy(&store).into());
    let secrets = ["MARKER", &jwt, &code, key_text.lines().nth(1).unwrap()];
    for line in shown.iter().flat_map(|text| text.lines()) {
        assert!(
            secrets.iter().all(|secret| !line.contains(secret)),
            "{line}"
        );
    }
    assert!(!proxy.log().contains(link.rsplit('/').next().unwrap()));
}
