//! Proxies agree through the store: each takes up what has changed, and nothing else.

use crate::rig::fleet::Fleet;
use crate::rig::*;

async fn status(proxy: &Proxy, method: &str, path: &str) -> u16 {
    proxy.admin(method, path, Value::Null).await.0
}

async fn is_paused(proxy: &Proxy) -> bool {
    proxy.admin("GET", "/servers/s", Value::Null).await.1["paused"] == true
}

async fn freeze_past_its_lease(frozen: &Proxy, other: &Proxy) {
    frozen.signal(Signal::STOP);
    other.until_metric("replicas", 1.0).await;
}

#[tokio::test]
async fn a_frozen_replica_catches_up_before_it_serves_what_has_queued() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [frozen, other] = fleet.start().await;
    let forgotten = frozen.user("ann").pid("s__t").await;
    frozen.user("bob").pid("s__t").await;
    freeze_past_its_lease(&frozen, &other).await;
    let queued = frozen.user("bob").start_call("s__t", json!({}));
    assert_eq!(status(&other, "POST", "/servers/s/pause").await, 200);
    assert_eq!(status(&other, "DELETE", "/users/ann").await, 204);

    frozen.signal(Signal::CONT);
    until_gone(&forgotten).await;
    until("the call to be held", async || {
        frozen.metric("queue_length", "").await + other.metric("queue_length", "").await == 1.0
    })
    .await;
    assert!(is_paused(&frozen).await);
    assert_eq!(fleet.puppet.count("tools/call"), 2);
    assert_eq!(status(&other, "POST", "/servers/s/resume").await, 200);
    assert_eq!(queued.await.unwrap().failure(), "");
}

#[tokio::test]
async fn a_pause_is_refused_while_the_store_is_down() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [proxy] = fleet.start().await;
    fleet.database.stop();
    assert_eq!(status(&proxy, "POST", "/servers/s/pause").await, 503);
    assert!(!is_paused(&proxy).await);
}

#[tokio::test]
async fn a_pause_outlasts_a_restart_and_reaches_every_proxy_of_the_state() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let first = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let profile = json!({"mcpServers": {"own": puppet.entry()}});
    first.admin("PUT", "/profiles/p", profile).await;
    for server in ["s/pause", "own/pause?profile=p"] {
        assert_eq!(
            status(&first, "POST", &format!("/servers/{server}")).await,
            200
        );
    }
    first.stop(Signal::KILL).await;

    let (proxy, other) = (rig.start().await, rig.start().await);
    let calls =
        ["s__t", "own__t"].map(|tool| proxy.client().profile("p").start_call(tool, json!({})));
    proxy.until_metric("queue_length", 2.0).await;
    assert_eq!(puppet.count("tools/call"), 0);
    for server in ["s/resume", "own/resume?profile=p"] {
        assert_eq!(
            status(&other, "POST", &format!("/servers/{server}")).await,
            200
        );
    }
    for call in calls {
        assert_eq!(call.await.unwrap().failure(), "");
    }
}

#[tokio::test]
async fn a_proxy_with_no_state_folder_can_still_pause() {
    let mut rig = Rig::new();
    rig.write("file", "");
    rig.env.push(("MCP_SIDECAR_STATE_DIR", "file/state".into()));
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    for (action, expected) in [("pause", true), ("resume", false)] {
        assert_eq!(
            status(&proxy, "POST", &format!("/servers/s/{action}")).await,
            200
        );
        assert_eq!(is_paused(&proxy).await, expected);
    }
    assert_eq!(proxy.metric("store_up", "").await, 0.0);
}

#[tokio::test]
async fn a_change_drops_only_the_secret_that_it_is_about() {
    let entry = json!({"env": {"TOKEN": "${secret:token}"}});
    let Some(fleet) = Fleet::new(entry, json!({})).await else {
        return;
    };
    let [home, other] = fleet.start().await;
    let mut pids = Vec::new();
    for user in ["ann", "bob"] {
        other.put_secret(user, "token", "first-value").await;
        pids.push(home.user(user).pid("s__t").await);
    }
    other.put_secret("ann", "unused", "any-value").await;
    other.put_secret("bob", "token", "second-value").await;
    until_gone(&pids[1]).await;
    fleet.database.stop();
    assert_eq!(home.user("ann").pid("s__t").await, pids[0]);
}

#[tokio::test]
async fn a_proxy_on_a_copy_of_the_database_passes_nothing_to_the_live_replicas() {
    let Some(mut fleet) = Fleet::plain().await else {
        return;
    };
    let [live] = fleet.start().await;
    let live_pid = live.user("ann").pid("s__t").await;
    fleet.database.copy_to("copy");
    let url = fleet.database.url().replace("/postgres", "/copy");
    fleet.rig.env.push(("MCP_SIDECAR_STORE", url));

    let restored = fleet.rig.start().await;
    until("her call to run", async || {
        let reply = restored.user("ann").call("s__t", json!({})).await;
        let has_run = reply.failure().is_empty();
        assert!(!has_run || reply.seen()["pid"] != live_pid);
        has_run
    })
    .await;
    assert_eq!(status(&restored, "DELETE", "/sessions").await, 200);
    assert_eq!(live.user("ann").pid("s__t").await, live_pid);
}

#[tokio::test]
async fn a_frozen_replica_loses_its_lock_on_a_token() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let server = fleet.rig.puppet(json!({"transport": "http"})).await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let token_url = format!("http://{}/token", silent.local_addr().unwrap());
    let oauth = json!({"grant": "client_credentials", "clientId": "id", "clientSecret": "secret-value", "tokenUrl": token_url});
    let servers = json!({"s": server.entry_with(json!({"oauth": oauth}))});
    let frozen = fleet.rig.serve(servers, json!({})).await;
    let _first_request = silent.accept().await.unwrap();
    frozen.signal(Signal::STOP);
    let locks = || fleet.database.sql("SELECT holder FROM mcp_sidecar_locks");
    let first_holder = locks();

    let _other = fleet.rig.start().await;
    let _second_request = silent.accept().await.unwrap();
    assert!(![String::new(), first_holder].contains(&locks()));
}
