//! What operators do once a proxy has users: listing and forgetting them, and rotating keys.

use std::os::unix::fs::symlink;

use crate::rig::*;

const STATE_KEY: &str = "MCP_SIDECAR_STATE_KEY";
const PREVIOUS_KEY: &str = "MCP_SIDECAR_PREVIOUS_STATE_KEY";

async fn get(proxy: &Proxy, path: &str) -> Value {
    proxy.admin("GET", path, Value::Null).await.1
}

async fn delete(proxy: &Proxy, path: &str) -> u16 {
    proxy.admin("DELETE", path, Value::Null).await.0
}

#[tokio::test]
async fn a_tenants_users_are_listed_in_pages_and_forgotten_with_its_profiles() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry(), "crm": provider.entry(json!({"perUser": true}))});
    let sidecar = json!({"auth": tenant_keys(), "publicUrl": Browser::PUBLIC_URL});
    let proxy = rig.serve(servers, sidecar).await;
    let mut pids = Vec::new();
    for tenant in ["acme", "globex"] {
        let ann = proxy.member(tenant, "ann");
        let wanted = ann.call("crm__t", json!({})).await;
        let code = Browser::new(&proxy)
            .sign_in(wanted.sign_in_url(), tenant)
            .await;
        ann.call("crm__sign_in", json!({"code": code})).await;
        proxy
            .put_secret(&format!("bob?tenant={tenant}"), "token", "MARKER")
            .await;
        pids.push(proxy.member(tenant, "cy").pid("s__t").await);
        proxy
            .admin(
                "PUT",
                &format!("/profiles/of-{tenant}"),
                json!({"tenant": tenant}),
            )
            .await;
    }
    assert_eq!(
        get(&proxy, "/users?tenant=acme&limit=2").await,
        json!([
            {"tenant": "acme", "user": "ann", "secrets": [], "signIns": [{"server": "crm", "profile": null}]},
            {"tenant": "acme", "user": "bob", "secrets": ["token"], "signIns": []},
        ])
    );
    let rest = get(&proxy, "/users?tenant=acme&after=bob").await;
    assert_eq!(
        rest,
        json!([{"tenant": "acme", "user": "cy", "secrets": [], "signIns": []}])
    );
    assert_eq!(get(&proxy, "/users").await, json!([]));
    assert_eq!(
        proxy.admin("GET", "/users?limit=0", Value::Null).await.0,
        400
    );

    let others = get(&proxy, "/users?tenant=globex").await;
    assert_eq!(delete(&proxy, "/tenants/acme").await, 204);
    until_gone(&pids[0]).await;
    assert_eq!(get(&proxy, "/users?tenant=acme").await, json!([]));
    assert_eq!(get(&proxy, "/calls?tenant=acme").await, json!([]));
    assert_eq!(
        get(&proxy, "/profiles").await,
        json!([{"name": "of-globex", "tenant": "globex"}])
    );
    let call = async |tenant| proxy.member(tenant, "ann").call("crm__t", json!({})).await;
    assert_eq!(call("acme").await.failure(), "MCP_AUTH_REQUIRED not_sent");
    assert_eq!(call("globex").await.text(), "globex-1");
    assert_eq!(get(&proxy, "/users?tenant=globex").await, others);
    assert!(is_alive(&pids[1]));
}

#[tokio::test]
async fn workspaces_are_removed_only_on_request_and_only_those_of_the_forgotten() {
    for path in ["{user}/{thread}", "{thread}/users/{user}"] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        let servers = json!({"s": puppet.entry_with(json!({"sandbox": false}))});
        let sidecar = json!({"auth": tenant_keys(), "workspaces": {"root": "w", "path": path}});
        let proxy = rig.serve(servers, sidecar).await;
        rig.write("outside/file", "");
        let mut folders = Vec::new();
        for (tenant, user, thread) in [
            ("nobody", "ann", "a"),
            ("nobody", "ann", "b"),
            ("nobody", "bob", "ann"),
            ("acme", "ann", "a"),
            ("globex", "ann", "a"),
        ] {
            let client = proxy.member(tenant, user).header("x-mcp-thread", thread);
            let seen = client.call("s__t", json!({})).await.seen();
            let folder = std::path::PathBuf::from(seen["cwd"].as_str().unwrap());
            symlink(rig.folder.join("outside"), folder.join("link")).unwrap();
            folders.push(folder);
        }
        for (request, status, expected) in [
            ("/users/ann", 204, [true; 5]),
            ("/users/ann?workspaces=yes", 400, [true; 5]),
            (
                "/users/ann?workspaces=true",
                204,
                [false, false, true, true, true],
            ),
            (
                "/tenants/acme?workspaces=true",
                204,
                [false, false, true, false, true],
            ),
            (
                "/tenants/unknown?workspaces=true",
                204,
                [false, false, true, false, true],
            ),
        ] {
            assert_eq!(delete(&proxy, request).await, status);
            let left = Vec::from_iter(folders.iter().map(|it| it.exists()));
            assert_eq!(left, expected, "{path} {request}");
        }
        assert!(rig.folder.join("outside/file").exists());
        assert!(proxy.metric("workspace_free_bytes", "").await > 0.0);
        assert!(get(&proxy, "/status").await["workspaceUsedRatio"].as_f64() > Some(0.0));
    }
}

#[tokio::test]
async fn a_released_state_is_upgraded_and_moved_to_a_new_key_while_it_is_served() {
    let (old, new) = (
        "the-key-of-the-released-state",
        "a-new-key-0123456789abcdef",
    );
    let mut rig = Rig::new();
    let demo = json!({"command": env!("CARGO_BIN_EXE_mcp-sidecar"), "args": ["demo-server"]});
    rig.configure(json!({"demo": demo}), json!({"stateName": "shop"}));
    std::fs::create_dir(rig.folder.join("state")).unwrap();
    let file = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    file.execute_batch(include_str!("../../state/v2.sql"))
        .unwrap();
    let assert_whole = async |proxy: &Proxy| {
        assert_eq!(
            get(proxy, "/users/ann/secrets?tenant=acme").await,
            json!(["crm"])
        );
        assert_eq!(get(proxy, "/servers/added").await["name"], "added");
        assert_eq!(get(proxy, "/profiles/agent").await["tenant"], "acme");
        let key = json!({"mcp-sidecar/idempotencyKey": "k"});
        let retry = proxy
            .user("ann")
            .call_with("demo__echo", json!({"text": "kept"}), key)
            .await;
        assert_eq!(retry.text(), "kept");
        assert_eq!(get(proxy, "/calls").await[0]["replay"], true);
    };

    rig.env = vec![(STATE_KEY, new.into())];
    assert_eq!(rig.run(&["state", "rekey"]).await.0, 2);
    rig.env.push((PREVIOUS_KEY, old.into()));
    let (status, output) = rig.run(&["state", "rekey", "--state-dir=mistyped"]).await;
    assert!(
        status == 2 && output.contains("No proxy has used"),
        "{output}"
    );

    let proxy = rig.start().await;
    let session = proxy.client().in_era(Legacy).await;
    assert_whole(&proxy).await;
    let copy = rig.folder.join("state/state.db.format-2");
    assert!(copy.exists());
    let (status, output) = rig.run(&["state", "rekey"]).await;
    assert!(status == 0 && !copy.exists(), "{output}");
    assert_whole(&proxy).await;
    proxy.stop(Signal::TERM).await;

    rig.env = vec![(STATE_KEY, old.into())];
    assert_eq!(rig.run(&["tools"]).await.0, 2);
    rig.env = vec![(STATE_KEY, new.into())];
    let proxy = rig.start().await;
    assert_whole(&proxy).await;
    assert_eq!(
        session.via(&proxy).request("ping", json!({})).await.status,
        200
    );
}

#[tokio::test]
async fn a_session_outlives_its_tenants_key_but_opens_to_no_other_tenant_or_user() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry_with(json!({"isolation": "client"}))});
    let proxy = rig
        .serve(servers.clone(), json!({"auth": tenant_keys()}))
        .await;
    let session = proxy.member("acme", "ann").in_era(Legacy).await;
    let pid = session.pid("s__t").await;

    let keys = json!([
        {"key": "rotated", "tenant": "acme"},
        {"key": "of-a-user", "tenant": "acme", "user": "bob"},
        {"key": "of-another-tenant", "tenant": "globex"},
        {"key": "of-no-tenant"},
    ]);
    rig.configure(servers, json!({"auth": {"keys": keys}}));
    proxy.reload().await;
    let with_key = |key: &str| {
        session
            .clone()
            .header("authorization", &format!("Bearer {key}"))
    };
    assert_eq!(with_key("rotated").pid("s__t").await, pid);
    for (key, status) in [
        ("key-of-acme", 401),
        ("of-a-user", 404),
        ("of-another-tenant", 404),
        ("of-no-tenant", 404),
    ] {
        assert_eq!(
            with_key(key).request("ping", json!({})).await.status,
            status,
            "{key}"
        );
    }
}

#[tokio::test]
async fn a_refresh_right_after_adding_an_oauth_server_is_answered() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = rig.serve(json!({}), json!({})).await;
    for number in 0..20 {
        let entry = with(
            provider.entry(json!(true)),
            json!({"name": format!("s{number}")}),
        );
        assert_eq!(proxy.admin("POST", "/servers", entry).await.0, 201);
        let path = format!("/servers/s{number}/refresh");
        let refreshing = proxy.admin("POST", &path, Value::Null);
        // The cool-off that it must not wait out lasts five minutes.
        let answer = tokio::time::timeout(std::time::Duration::from_secs(60), refreshing).await;
        assert_eq!(answer.unwrap().1["ok"], false);
    }
}
