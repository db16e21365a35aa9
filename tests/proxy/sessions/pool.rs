//! Sessions and their processes, from start to shutdown.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::rig::*;

#[tokio::test]
async fn isolation_says_how_much_of_a_scope_keys_a_session() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let levels = [("shared", 1), ("user", 3), ("thread", 4), ("client", 8)];
    let proxy = rig
        .serve(
            levels
                .iter()
                .map(|(level, _)| (*level, puppet.entry_with(json!({"isolation": level}))))
                .collect(),
            json!({}),
        )
        .await;
    for (level, distinct) in levels {
        let mut pids = HashSet::new();
        for (user, thread) in
            [("a", "1"), ("a", "2"), ("a:1", "2"), ("default", "default")].repeat(2)
        {
            let client = proxy
                .thread(thread)
                .header("x-mcp-user", user)
                .in_era(Legacy)
                .await;
            pids.insert(client.pid(&format!("{level}__t")).await);
        }
        assert_eq!(pids.len(), distinct, "{level}");
    }
    let by_meta = |client: Client| async move {
        client
            .call_with("thread__t", json!({}), json!({"mcp-sidecar/thread": "m"}))
            .await
            .seen()["pid"]
            .clone()
    };
    assert_eq!(
        by_meta(proxy.client()).await,
        proxy.thread("m").pid("thread__t").await
    );
    assert_eq!(
        by_meta(proxy.thread("h")).await,
        proxy.thread("h").pid("thread__t").await
    );

    let client = proxy.client().in_era(Legacy).await;
    let own = client.pid("client__t").await;
    client
        .open(http::Method::DELETE, &Value::Null, String::new())
        .await;
    until_gone(&own).await;
}

#[tokio::test]
async fn racing_callers_share_one_start_and_one_that_gave_up_is_never_sent() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"gates": {"initialize": "go"}}));
    let opener = proxy.thread("t").start_call("s__t", json!({}));
    puppet.until("initialize", 2).await;
    let others: Vec<_> = (0..8)
        .map(|_| proxy.thread("t").start_call("s__t", json!({})))
        .collect();
    opener.abort();
    until("the hang-up", async || {
        proxy.metric("tool_calls_total", "cancelled").await == 1.0
    })
    .await;
    puppet.open("go");
    join_all(others)
        .await
        .into_iter()
        .for_each(|reply| drop(reply.unwrap().seen()));
    assert_eq!((puppet.count("start"), puppet.count("tools/call")), (2, 8));
}

#[tokio::test]
async fn a_full_pool_closes_an_idle_session_with_all_its_processes_but_never_a_busy_one() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"stubborn": true})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"maxSessions": 1, "queueTimeout": "200ms"}),
        )
        .await;
    let victim = proxy
        .client()
        .call("s__t", json!({"fork": true}))
        .await
        .seen();
    let busy = proxy.thread("a").start_call("s__t", json!({"gate": "go"}));
    puppet.until("tools/call", 2).await;
    assert_eq!(
        proxy.thread("b").call("s__t", json!({})).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    puppet.open("go");
    busy.await.unwrap().seen();
    until_gone(&victim["pid"]).await;
    until_gone(&victim["child"]).await;
    assert_eq!(
        (
            proxy.metric("evictions_total", "capacity").await,
            proxy.metric("timeouts_total", "queue").await
        ),
        (1.0, 1.0)
    );
    assert_eq!(
        (proxy.stop(Signal::TERM).await, puppet.running()),
        (Some(0), 0)
    );
}

#[tokio::test]
async fn an_idle_session_closes_and_its_list_stays() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"idleTimeout": "200ms"}))}),
            json!({}),
        )
        .await;
    until_gone(&proxy.client().pid("s__t").await).await;
    assert_eq!(
        (
            proxy.client().names().await,
            proxy.metric("sessions", "").await
        ),
        (vec!["s__t".into()], 0.0)
    );
}

#[tokio::test]
async fn a_child_gets_only_the_variables_that_it_should() {
    let mut rig = Rig::new();
    rig.env.extend(
        [
            ("STRAY", "1"),
            ("APP_X", "2"),
            ("LC_ALL", "C"),
            ("WANTED", "3"),
        ]
        .map(|(name, value)| (name, value.into())),
    );
    rig.write("vars.env", "FROM_FILE='a b'\nGIVEN=loses\n");
    let settings = json!({"env": {"GIVEN": "${WANTED}"}, "envFile": "vars.env", "inheritEnv": ["APP_*", "MCP_*"]});
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry_with(settings)}),
            json!({}),
        )
        .await;
    let env = proxy.client().call("s__t", json!({})).await.seen()["env"].clone();
    let names = [
        "STRAY",
        "MCP_SIDECAR_ADMIN_TOKEN",
        "APP_X",
        "LC_ALL",
        "GIVEN",
        "FROM_FILE",
    ];
    assert_eq!(
        json!(names.map(|name| &env[name])),
        json!([null, null, "2", "C", "3", "a b"])
    );
}

#[tokio::test]
async fn sigterm_drains_then_cuts_short_what_is_left_and_leaves_nothing() {
    let rig = Rig::new();
    let (local, remote) = (
        rig.puppet(json!({})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let proxy = rig
        .serve(
            json!({"s": local.entry(), "h": remote.entry()}),
            json!({"drainTimeout": 600}),
        )
        .await;
    let [finishing, hanging] =
        ["go", "never"].map(|gate| proxy.client().start_call("s__t", json!({"gate": gate})));
    let stream = proxy.client().listen(json!({})).await;
    local.until("tools/call", 2).await;
    remote.until("tools/list", 1).await;
    proxy.signal(Signal::TERM);
    until("the drain", async || {
        proxy.get("readyz").await == (503, "draining\n".into())
    })
    .await;
    local.open("go");
    finishing.await.unwrap().seen();
    assert_eq!(stream.await.unwrap().result()["resultType"], "complete");

    assert_eq!(proxy.stop(Signal::INT).await, Some(0));
    assert_eq!(
        hanging.await.unwrap().failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
    assert_eq!((local.running(), remote.count("delete")), (0, 1));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn children_die_with_a_killed_proxy() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({"stubborn": true})).await.entry()}),
            json!({"workers": 2}),
        )
        .await;
    let pid = proxy.client().pid("s__t").await;
    proxy.stop(Signal::KILL).await;
    until_gone(&pid).await;
}
