//! Profiles that are added at run time, each with servers of its own.

use crate::rig::*;

const NONE: Value = Value::Null;

async fn put(proxy: &Proxy, name: &str, keys: Value) -> u16 {
    proxy
        .admin("PUT", &format!("/profiles/{name}"), keys)
        .await
        .0
}

#[tokio::test]
async fn two_agents_each_have_a_jira_that_no_other_tenant_can_reach() {
    let rig = Rig::new();
    let [shared, one, two] = [
        rig.puppet(json!({"name": "shared"})).await,
        rig.puppet(json!({"name": "one"})).await,
        rig.puppet(json!({"name": "two"})).await,
    ];
    let servers = json!({"jira": shared.entry(), "docs": shared.entry()});
    let sidecar = json!({"auth": tenant_keys(), "adminMayRunCommands": true, "workspaces": {"root": "w"}, "defaults": {"sandbox": false}, "profiles": {"fixed": {"tenant": "acme"}}});
    let proxy = rig.serve(servers, sidecar).await;
    assert_eq!(
        put(
            &proxy,
            "one",
            json!({"tenant": "acme", "mcpServers": {"jira": one.entry()}})
        )
        .await,
        201
    );
    assert_eq!(
        put(
            &proxy,
            "two",
            json!({"servers": [], "mcpServers": {"jira": two.entry()}})
        )
        .await,
        201
    );
    assert_eq!(one.count("start"), 0);

    let agent = |tenant, profile| proxy.member(tenant, "u").profile(profile);
    assert_eq!(agent("acme", "one").names().await, ["jira__t", "docs__t"]);
    assert_eq!(agent("nobody", "two").names().await, ["jira__t"]);
    assert!(rig.folder.join("w/@acme/default/default").is_dir());
    for (tenant, profile, server) in [
        ("acme", "one", "one"),
        ("nobody", "two", "two"),
        ("acme", "fixed", "shared"),
    ] {
        assert_eq!(
            agent(tenant, profile)
                .call("jira__t", json!({}))
                .await
                .seen()["server"],
            server
        );
    }
    for (tenant, profile) in [
        ("globex", "one"),
        ("nobody", "one"),
        ("acme", "two"),
        ("globex", "fixed"),
    ] {
        assert_eq!(
            agent(tenant, profile)
                .call("jira__t", json!({}))
                .await
                .status,
            403
        );
    }
    assert_eq!(
        proxy
            .metric("tool_calls_total", r#"server="(profiles)""#)
            .await,
        2.0
    );
    assert_eq!(
        proxy.admin("GET", "/profiles?tenant=acme", NONE).await.1,
        json!([{"name": "one", "tenant": "acme"}])
    );
    assert_eq!(
        proxy.admin("GET", "/profiles/one", NONE).await.1["mcpServers"]["jira"]["toolCount"],
        1
    );

    let pid = agent("acme", "one").pid("jira__t").await;
    assert_eq!(
        put(
            &proxy,
            "one",
            json!({"tenant": "globex", "mcpServers": {"jira": one.entry()}})
        )
        .await,
        200
    );
    until_gone(&pid).await;
    assert_eq!(
        agent("acme", "one").call("jira__t", json!({})).await.status,
        403
    );
}

#[tokio::test]
async fn a_shorter_idle_timeout_reaches_a_session_that_is_open() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let sidecar = json!({"adminMayRunCommands": true});
    let proxy = rig.serve(json!({}), sidecar).await;
    let keys = |idle| json!({"mcpServers": {"s": puppet.entry_with(json!({"idleTimeout": idle}))}});
    put(&proxy, "p", keys("1h")).await;
    let pid = proxy.client().profile("p").pid("s__t").await;

    put(&proxy, "p", keys("200ms")).await;
    until_gone(&pid).await;
}

#[tokio::test]
async fn a_change_restarts_only_what_changed_and_a_removal_closes_everything() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"shared": puppet.entry()}),
            json!({"adminMayRunCommands": true}),
        )
        .await;
    let keys = |b: Value| json!({"mcpServers": {"a": puppet.entry(), "b": puppet.entry_with(b)}});
    put(&proxy, "p", keys(json!({}))).await;
    let agent = proxy.client().profile("p");
    let pids = async || {
        [
            agent.pid("a__t").await,
            agent.pid("b__t").await,
            agent.pid("shared__t").await,
        ]
    };
    let before = pids().await;
    let stream = agent.listen(json!({})).await;

    assert_eq!(put(&proxy, "p", keys(json!({}))).await, 200);
    proxy.reload().await;
    assert_eq!(pids().await, before);
    put(
        &proxy,
        "p",
        keys(json!({"env": {"X": "1"}, "renameTools": {"t": "u"}})),
    )
    .await;
    until_gone(&before[1]).await;
    agent.until_names(&["a__t", "b__u", "shared__t"]).await;
    until("the change to be announced", async || {
        !agent.heard("notifications/tools/list_changed").is_empty()
    })
    .await;
    assert_eq!(agent.pid("a__t").await, before[0]);

    assert_eq!(proxy.admin("DELETE", "/profiles/p", NONE).await.0, 204);
    stream.await.unwrap();
    until_gone(&before[0]).await;
    until_gone(&before[2]).await;
    assert_eq!(agent.call("a__t", json!({})).await.status, 404);
    let store = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    let left = store.query_row(
        "SELECT count(*) FROM records WHERE name LIKE 'p%'",
        [],
        |row| row.get::<_, u32>(0),
    );
    assert_eq!(left.unwrap(), 0);
}

#[tokio::test]
async fn a_profile_and_its_lists_outlast_a_restart_and_reach_another_process() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({}), json!({"adminMayRunCommands": true}))
        .await;
    let keys = json!({"rateLimit": {"perSecond": 0.001}, "mcpServers": {"s": puppet.entry()}});
    put(&proxy, "p", keys).await;
    assert_eq!(proxy.client().profile("p").names().await, ["s__t"]);
    proxy.stop(Signal::TERM).await;

    let (proxy, other) = (rig.start().await, rig.start().await);
    let agent = proxy.client().profile("p");
    assert_eq!(
        (agent.names().await, puppet.count("start")),
        (vec!["s__t".into()], 1)
    );
    let pid = agent.pid("s__t").await;
    assert_eq!(
        agent.call("s__t", json!({})).await.failure(),
        "MCP_RATE_LIMITED not_sent"
    );
    other.admin("DELETE", "/profiles/p", NONE).await;
    until_gone(&pid).await;
}

#[tokio::test]
async fn a_profiles_own_server_has_its_own_sign_ins() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = rig
        .serve(json!({}), json!({"publicUrl": Browser::PUBLIC_URL}))
        .await;
    for name in ["one", "two"] {
        put(
            &proxy,
            name,
            json!({"mcpServers": {"s": provider.entry(json!({"perUser": true}))}}),
        )
        .await;
    }
    let (_, answer) = proxy
        .admin(
            "POST",
            "/servers/s/login?profile=one",
            json!({"user": "ann"}),
        )
        .await;
    let code = Browser::new(&proxy)
        .sign_in(answer["signInUrl"].as_str().unwrap(), "ann")
        .await;
    let confirm = async |profile| {
        proxy
            .admin(
                "POST",
                &format!("/servers/s/login/confirm?profile={profile}"),
                json!({"user": "ann", "code": code}),
            )
            .await
            .0
    };
    assert_eq!([confirm("two").await, confirm("one").await], [400, 204]);
    assert_eq!(proxy.user("ann").profile("one").names().await, ["s__t"]);
    assert_eq!(
        proxy.user("ann").profile("two").names().await,
        ["s__sign_in"]
    );
}

#[tokio::test]
async fn a_profile_is_held_to_the_rules_for_added_servers() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    let with_server = |entry: Value| json!({"mcpServers": {"s": entry}});
    for (name, keys, status, complaint) in [
        (
            "p",
            with_server(json!({"command": "x"})),
            403,
            "adminMayRunCommands",
        ),
        (
            "p",
            with_server(json!({"url": "http://a.test/${HOME}"})),
            400,
            "mcpServers.s: url",
        ),
        (
            "p",
            with_server(json!({"url": proxy.url})),
            400,
            "own address",
        ),
        ("p", json!({"mcpServers": []}), 400, "mcpServers"),
        ("p", json!({"alowTools": []}), 400, "allowTools"),
        ("a.b", json!({}), 400, "name"),
        ("default", json!({}), 409, "config file"),
    ] {
        let answer = proxy.admin("PUT", &format!("/profiles/{name}"), keys).await;
        assert!(
            answer.0 == status && answer.1.to_string().contains(complaint),
            "{answer:?}"
        );
    }
    assert_eq!(proxy.admin("GET", "/profiles", NONE).await.1, json!([]));
}
