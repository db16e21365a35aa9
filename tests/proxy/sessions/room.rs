//! Who keeps a session when places or memory run short.

use crate::rig::*;

#[cfg(target_os = "linux")]
const MIB: u64 = 1 << 20;

#[tokio::test]
async fn an_unfinished_task_keeps_its_session_until_it_ends_or_its_ttl_does() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"maxSessions": 1}));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"queueTimeout": "50ms"}))
        .await;
    let (owner, other) = (proxy.thread("a"), proxy.thread("b"));
    let begin = async |ttl: u64| {
        let task = json!({"result": {"task": {"taskId": "1", "status": "working", "ttl": ttl}}});
        owner.call("s__t", task).await.result()["task"].clone()
    };
    let gets_room = async || other.call("s__t", json!({})).await.failure().is_empty();

    proxy.client().names().await;
    for status in ["completed", "cancelled"] {
        let task = begin(3_600_000).await;
        assert!(!gets_room().await);
        puppet.rescript(json!({"results": {"tasks/get": {"taskId": "1", "status": status}}}));
        owner.request("tasks/get", task).await.result();
        until("room", gets_room).await;
    }
    begin(100).await;
    until("room", gets_room).await;
}

#[tokio::test]
async fn a_session_that_has_only_listed_gives_way_before_one_with_state() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxSessions": 2}))
        .await;
    proxy.client().names().await;
    let in_thread = |name| proxy.user("ann").header("x-mcp-thread", name);
    let pid = in_thread("1").pid("s__t").await;
    in_thread("2").pid("s__t").await;
    assert_eq!(in_thread("1").pid("s__t").await, pid);
}

#[tokio::test]
async fn a_tenant_is_held_to_its_limits_and_takes_nothing_from_a_smaller_one() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    for limits in [
        json!({"maxSessions": 4}),
        json!({"perTenant": {"maxSessions": 2}}),
    ] {
        let sidecar = with(
            json!({"auth": tenant_keys(), "queueTimeout": "50ms"}),
            limits,
        );
        let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
        let small = proxy.member("globex", "ann");
        let pid = small.pid("s__t").await;
        for user in ["a", "b", "c", "d", "e"] {
            proxy.member("acme", user).pid("s__t").await;
        }
        assert_eq!(small.pid("s__t").await, pid);
        assert!(proxy.metric("sessions", "").await <= 4.0);
    }

    let sidecar =
        json!({"auth": tenant_keys(), "queueTimeout": "50ms", "perTenant": {"maxCalls": 1}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let calls = puppet.count("tools/call");
    let _busy = proxy
        .member("acme", "a")
        .start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", calls + 1).await;
    let refusal = proxy.member("acme", "b").call("s__t", json!({})).await;
    assert!(refusal.text().contains("perTenant.maxCalls"), "{refusal:?}");
    proxy.member("globex", "b").pid("s__t").await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_session_is_measured_with_its_browser_and_replaced_when_it_has_outgrown_its_limit() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"maxMemoryBytes": 100 * MIB}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.user("ann");
    let seen = client.call("s__t", json!({"browser": 60})).await.seen();
    let measures = async |mebibytes| {
        let sessions = proxy
            .admin("GET", "/sessions?user=ann", Value::Null)
            .await
            .1;
        sessions[0]["memoryBytes"].as_u64() > Some(mebibytes * MIB)
    };
    until("the browser to count", async || measures(60).await).await;
    let status = proxy.admin("GET", "/status", Value::Null).await.1;
    assert!(status["memoryBytes"].as_u64() > Some(60 * MIB));
    assert!(proxy.metric("server_memory_bytes", "").await > (60 * MIB) as f64);

    let growing = client.start_call("s__t", json!({"grow": 50, "gate": "go"}));
    until("the growth to count", async || measures(110).await).await;
    puppet.open("go");
    assert_eq!(growing.await.unwrap().seen()["pid"], seen["pid"]);
    until_gone(&seen["pid"]).await;
    signal(&seen["browser"], Signal::KILL);
    assert_eq!(proxy.metric("evictions_total", "memory").await, 1.0);
    assert_eq!(client.reset("s__t").await, "notice");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn as_memory_runs_short_idle_sessions_go_then_new_ones_wait_and_last_the_largest_is_killed() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers =
        json!({"s": puppet.entry(), "light": puppet.entry_with(json!({"stateless": true}))});
    let sidecar = json!({"maxMemoryBytes": 1000 * MIB, "queueTimeout": "100ms"});
    let proxy = rig.serve(servers, sidecar).await;
    let grow = async |user, tool, mebibytes: u64| {
        let reply = proxy
            .user(user)
            .call(tool, json!({"grow": mebibytes}))
            .await;
        reply.seen()["pid"].clone()
    };
    let idle = grow("ann", "s__t", 150).await;
    let stateless = grow("bob", "light__t", 300).await;
    let calls = puppet.count("tools/call");
    let largest = proxy
        .user("eve")
        .start_call("s__t", json!({"grow": 460, "gate": "never"}));
    puppet.until("tools/call", calls + 1).await;
    until_gone(&stateless).await;
    assert!(is_alive(&idle));

    let used = async || proxy.metric("memory_bytes", "").await as u64 / MIB;
    until("the next measurement", async || used().await < 900).await;
    let up_to_950 = 950 - used().await;
    let other = proxy
        .user("ann")
        .start_call("s__t", json!({"grow": up_to_950, "gate": "go"}));
    until("memory to be short", async || used().await > 900).await;
    let refusal = proxy.user("new").call("s__t", json!({})).await;
    assert!(
        refusal.text().contains("no room under maxMemoryBytes"),
        "{refusal:?}"
    );

    proxy.user("eve").call("s__t", json!({"grow": 150})).await;
    let failure = largest.await.unwrap();
    assert!(
        failure.text().contains("more memory than there was"),
        "{failure:?}"
    );
    puppet.open("go");
    assert_eq!(other.await.unwrap().seen()["pid"], idle);
}
