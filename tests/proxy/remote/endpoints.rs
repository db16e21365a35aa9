//! A remote server with several replicas.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::net::TcpListener;

use crate::rig::*;

async fn three_replicas(rig: &Rig, era: &str) -> (Vec<Puppet>, Proxy) {
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(rig.puppet(json!({"transport": "http", "era": era})).await);
    }
    let proxy = serve(rig, replicas.iter().map(Puppet::entry)).await;
    (replicas, proxy)
}

async fn serve(rig: &Rig, entries: impl IntoIterator<Item = Value>) -> Proxy {
    let urls = Vec::from_iter(entries.into_iter().map(|entry| entry["url"].clone()));
    rig.serve(json!({"s": {"urls": urls}}), json!({})).await
}

fn calls(replicas: &[Puppet]) -> Vec<usize> {
    replicas.iter().map(|it| it.count("tools/call")).collect()
}

#[tokio::test]
async fn a_legacy_session_stays_with_its_replica_and_only_a_dead_ones_callers_are_told() {
    let rig = Rig::new();
    let (mut replicas, proxy) = three_replicas(&rig, "legacy").await;
    let threads = Vec::from_iter((0..9).map(|number| proxy.thread(&number.to_string())));
    let mut homes = Vec::new();
    for thread in &threads {
        homes.push(thread.pid("s__t").await);
    }
    assert!(calls(&replicas).iter().all(|calls| (2..=4).contains(calls)));

    let dead = replicas[0].events("start")[0]["pid"].clone();
    replicas[0].stop().await;
    until("the dead replica to be noticed", async || {
        proxy.metric("endpoint_up", "").await == 2.0
    })
    .await;
    for (thread, home) in threads.iter().zip(homes) {
        let reply = thread.call("s__t", json!({})).await;
        assert_eq!(reply.reset() == "notice", home == dead);
        assert_eq!(reply.seen()["pid"] == home, home != dead);
    }
}

#[tokio::test]
async fn modern_calls_take_turns_and_pass_a_replica_by_while_it_is_down() {
    let rig = Rig::new();
    let (mut replicas, proxy) = three_replicas(&rig, "modern").await;
    let client = proxy.client();
    client.names().await;
    for _ in 0..9 {
        client.pid("s__t").await;
    }
    assert!(calls(&replicas).iter().all(|calls| (2..=4).contains(calls)));

    replicas[1].stop().await;
    for _ in 0..6 {
        client.pid("s__t").await;
    }
    assert_eq!(calls(&replicas).iter().sum::<usize>(), 15);
    assert_eq!(proxy.metric("endpoint_up", r#"url="1""#).await, 0.0);
    let server = proxy.admin("GET", "/servers/s", Value::Null).await.1;
    assert!(
        server["warnings"][0]
            .as_str()
            .unwrap()
            .contains("is failing")
    );

    replicas[1].start().await;
    let restarted = &replicas[1].events("start")[1]["pid"];
    until("its return", async || {
        client.pid("s__t").await == *restarted
    })
    .await;
    assert_eq!(proxy.metric("endpoint_up", "").await, 3.0);
    assert!(proxy.metric("endpoint_requests_total", "ok").await > 15.0);
}

#[tokio::test]
async fn a_call_that_a_replica_took_before_it_died_goes_to_no_other() {
    for era in ["legacy", "modern"] {
        let rig = Rig::new();
        let (mut replicas, proxy) = three_replicas(&rig, era).await;
        let call = proxy.client().start_call("s__t", json!({"gate": "never"}));
        until("the call", async || calls(&replicas).contains(&1)).await;
        let taker = replicas.iter_mut().find(|it| it.count("tools/call") == 1);
        taker.unwrap().stop().await;
        assert_eq!(
            call.await.unwrap().failure(),
            "MCP_CONNECTION_CLOSED unknown"
        );
        assert_eq!(calls(&replicas).iter().sum::<usize>(), 1);
    }
}

#[tokio::test]
async fn a_task_and_a_calls_next_round_go_back_to_the_replica_that_began_them() {
    let rig = Rig::new();
    let (replicas, proxy) = three_replicas(&rig, "modern").await;
    let client = proxy.client().answering(json!({"action": "accept"}));
    let client = client.in_era(Legacy).await;
    client
        .call("s__t", json!({"ask": question()}))
        .await
        .result();
    let mut rounds = calls(&replicas);
    rounds.sort();
    assert_eq!(rounds, [0, 0, 2]);

    let client = proxy.client();
    let task = json!({"resultType": "task", "taskId": "own-id", "status": "working"});
    let before = calls(&replicas);
    let created = client.call("s__t", json!({"result": task})).await;
    let id = json!({"taskId": created.result()["taskId"]});
    for _ in 0..3 {
        client.request("tasks/get", id.clone()).await.result();
    }
    for (replica, before) in replicas.iter().zip(before) {
        let tasks = replica.count("tools/call") - before;
        assert_eq!(replica.count("tasks/get"), 3 * tasks);
    }
}

#[tokio::test]
async fn a_frozen_or_sick_replica_fails_no_new_session() {
    let frozen = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let frozen = json!({"url": format!("http://{}/mcp", frozen.local_addr().unwrap())});
    let sick = OddServer::start(|_| Some(respond(500, &[], ""))).await;
    let healthy = OddServer::start(|_| None).await;
    let rig = Rig::new();
    let proxy = serve(&rig, [frozen, sick.entry(), healthy.entry()]).await;
    for thread in ["a", "b", "c", "d"] {
        assert_eq!(
            proxy.thread(thread).call("s__t", json!({})).await.text(),
            "ok"
        );
    }
}

#[tokio::test]
async fn a_replica_that_refuses_every_handshake_fails_no_call() {
    for status in [401, 404] {
        let refusing = OddServer::start(move |_| Some(respond(status, &[], ""))).await;
        let healthy = OddServer::start(|_| None).await;
        let rig = Rig::new();
        let proxy = serve(&rig, [refusing.entry(), healthy.entry()]).await;
        for thread in ["a", "b", "c"] {
            assert_eq!(
                proxy.thread(thread).call("s__t", json!({})).await.text(),
                "ok"
            );
        }
    }
}

#[tokio::test]
async fn a_replica_that_is_cooling_off_is_still_tried_when_the_rest_fail() {
    let is_first_down = Arc::new(AtomicBool::new(true));
    let replica = |is_first| {
        let is_first_down = is_first_down.clone();
        OddServer::start(move |_| {
            (is_first_down.load(SeqCst) == is_first).then(|| respond(503, &[], ""))
        })
    };
    let (first, second) = (replica(true).await, replica(false).await);
    let rig = Rig::new();
    let proxy = serve(&rig, [first.entry(), second.entry()]).await;
    for thread in ["a", "b"] {
        assert_eq!(
            proxy.thread(thread).call("s__t", json!({})).await.text(),
            "ok"
        );
        is_first_down.store(false, SeqCst);
    }
}

#[tokio::test]
async fn a_stream_that_ends_with_no_reply_counts_against_its_replica() {
    let cuts_calls = |seen: &Seen| seen.is("tools/call").then(|| event_stream().1);
    let replicas = [
        OddServer::start(cuts_calls).await,
        OddServer::start(cuts_calls).await,
    ];
    let rig = Rig::new();
    let proxy = serve(&rig, replicas.iter().map(OddServer::entry)).await;
    let reply = proxy.client().call("s__t", json!({})).await;
    assert_eq!(reply.failure(), "MCP_CONNECTION_CLOSED unknown");
    assert_eq!(proxy.metric("endpoint_requests_total", "error").await, 1.0);
}

#[tokio::test]
async fn a_server_that_keeps_forgetting_new_sessions_is_explained() {
    for refused in ["notifications/initialized", "tools/call"] {
        let is_balanced = Arc::new(AtomicBool::new(false));
        let forgets = is_balanced.clone();
        let server = OddServer::start(move |seen| {
            (forgets.load(SeqCst) && seen.is(refused)).then(|| respond(404, &[], ""))
        })
        .await;
        let rig = Rig::new();
        let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
        proxy.client().names().await;
        is_balanced.store(true, SeqCst);
        let thread = proxy.thread("a");
        until("the advice", async || {
            let reply = thread.call("s__t", json!({})).await;
            assert_eq!(reply.failure(), "MCP_SERVER_UNAVAILABLE not_sent");
            reply
                .text()
                .contains("list them in `urls`, name a headless Service")
        })
        .await;
    }
}

#[tokio::test]
async fn urls_must_stand_alone_and_not_be_empty() {
    let rig = Rig::new();
    for (entry, complaint) in [
        (json!({"urls": []}), "`urls` takes 1 to 64 URLs"),
        (json!({"url": "http://a", "urls": ["http://b"]}), "not both"),
        (
            json!({"urls": ["http://a", "b"]}),
            "expected an http or https URL",
        ),
    ] {
        rig.configure(json!({"s": entry}), json!({}));
        let (code, output) = rig.run(&["check"]).await;
        assert!(code != 0 && output.contains(complaint), "{output}");
    }
}
