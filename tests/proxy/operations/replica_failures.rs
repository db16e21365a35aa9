//! What callers see when a replica stops, dies or hangs, or the database does.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::rig::fleet::{Fleet, key};
use crate::rig::*;

#[tokio::test]
async fn when_a_home_dies_or_hangs_each_failure_is_truthful_and_its_users_move() {
    for signal in [Signal::KILL, Signal::STOP] {
        let Some(fleet) = Fleet::plain().await else {
            return;
        };
        let [home, other] = fleet.start().await;
        assert_eq!(
            home.user("ann")
                .call_with("s__t", json!({"bytes": 3}), key("done"))
                .await
                .text(),
            "xxx"
        );
        let ann = other.user("ann");
        let silent = ann.start_call("s__t", json!({"gate": "never"}));
        let caller = ann.clone();
        let streaming = tokio::spawn(async move {
            let arguments = json!({"progress": [null], "gate": "never"});
            caller
                .call_with("s__t", arguments, json!({"progressToken": 1}))
                .await
        });
        let tried = json!({"tool": "s__t", "user": "ann", "arguments": {"gate": "never"}});
        let mut tried = Box::pin(other.admin("POST", "/calls", tried));
        tokio::select! {
            _ = &mut tried => panic!("the call ended"),
            () = fleet.puppet.until("tools/call", 4) => {}
        }
        until("progress", async || {
            !ann.heard("notifications/progress").is_empty()
        })
        .await;

        home.signal(signal);
        for call in [silent, streaming] {
            assert_eq!(
                call.await.unwrap().failure(),
                "MCP_CONNECTION_CLOSED unknown"
            );
        }
        let failure = &tried.await.1["result"]["_meta"]["mcp-sidecar/error"];
        assert_eq!(failure["outcome"], "unknown");
        until("the stored result", async || {
            let retry = ann
                .call_with("s__t", json!({"bytes": 3}), key("done"))
                .await;
            assert!(!retry.raw.contains("not_sent"));
            retry.text() == "xxx"
        })
        .await;
        assert_eq!(fleet.puppet.count("tools/call"), 4);

        if signal == Signal::STOP {
            let pid = ann.pid("s__t").await;
            home.signal(Signal::CONT);
            other.until_metric("replicas", 2.0).await;
            until("the old home to pass her on", async || {
                home.user("ann").pid("s__t").await == pid
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_draining_replica_finishes_its_passed_calls_and_fails_no_new_one() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [home, other] = fleet.start().await;
    let old_pid = home.user("ann").pid("s__t").await;
    let ann = other.user("ann");
    let slow = ann.start_call("s__t", json!({"gate": "go"}));
    fleet.puppet.until("tools/call", 2).await;

    home.signal(Signal::TERM);
    until("her new session", async || ann.pid("s__t").await != old_pid).await;
    fleet.puppet.open("go");
    assert_eq!(slow.await.unwrap().seen()["pid"], old_pid);
    until("its lease to end", async || {
        fleet
            .database
            .sql("SELECT count(*) FROM mcp_sidecar_replicas")
            == "1"
    })
    .await;
}

#[tokio::test]
async fn homes_stand_while_the_database_is_down_and_after() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [home, other] = fleet.start().await;
    let pid = home.user("ann").pid("s__t").await;
    let ann = other.user("ann");
    assert_eq!(ann.pid("s__t").await, pid);
    let leases = || {
        fleet
            .database
            .sql("SELECT lease FROM mcp_sidecar_replicas ORDER BY lease")
    };
    let leases_before = leases();

    let caller = ann.clone();
    let gated = async move || {
        caller
            .call_with("s__t", json!({"gate": "go", "bytes": 3}), key("gated"))
            .await
    };
    let under_way = tokio::spawn({
        let gated = gated.clone();
        async move { gated().await }
    });
    fleet.puppet.until("tools/call", 3).await;

    fleet.database.stop();
    fleet.puppet.open("go");
    assert_eq!(under_way.await.unwrap().text(), "xxx");
    assert_eq!(ann.pid("s__t").await, pid);
    other.user("newcomer").pid("s__t").await;
    let calls = fleet.puppet.count("tools/call");
    assert_eq!(
        ann.call_with("s__t", json!({}), key("k")).await.failure(),
        "MCP_SERVER_UNAVAILABLE unknown"
    );
    assert_eq!(fleet.puppet.count("tools/call"), calls);

    fleet.database.resume();
    until("the database", async || {
        ann.call_with("s__t", json!({}), key("k"))
            .await
            .failure()
            .is_empty()
    })
    .await;
    until("the late result", async || gated().await.text() == "xxx").await;
    assert_eq!((ann.pid("s__t").await, leases()), (pid, leases_before));
}

#[tokio::test]
async fn a_caller_whose_replica_has_gone_is_told_by_the_next() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [a] = fleet.start().await;
    a.user("ann").pid("s__t").await;
    let b = fleet.rig.start().await;
    a.stop(Signal::TERM).await;
    for expected in ["notice", ""] {
        assert_eq!(b.user("ann").reset("s__t").await, expected);
    }
}

#[tokio::test]
async fn without_the_database_a_caller_stays_in_one_session_wherever_she_lands() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [a, b, c] = fleet.start().await;
    let ann = a.user("ann").pid("s__t").await;
    fleet.database.stop();
    assert_eq!(b.user("ann").pid("s__t").await, ann);
    let newcomer = a.user("newcomer").pid("s__t").await;
    assert_eq!(b.user("newcomer").pid("s__t").await, newcomer);
    for user in 0..20 {
        let callers = [&a, &b, &c].map(|replica| replica.user(&format!("hasty{user}")));
        let pids = join_all(callers.iter().map(|caller| caller.pid("s__t"))).await;
        assert_eq!(HashSet::<_>::from_iter(pids).len(), 1);
    }
    fleet.database.resume();
    c.until_metric("store_up", 1.0).await;
    for replica in [&c, &b, &a] {
        assert_eq!(replica.user("newcomer").pid("s__t").await, newcomer);
    }
}

#[tokio::test]
async fn a_caller_whose_home_dies_without_the_database_gets_one_new_session() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [home, b, c] = fleet.start().await;
    for replica in [&home, &b, &c] {
        replica.user("ann").pid("s__t").await;
    }
    fleet.database.stop();
    home.stop(Signal::KILL).await;
    let mut pids = HashSet::new();
    for replica in [&b, &c, &b, &c] {
        let ann = replica.user("ann");
        // A hop on a connection that has just broken may fail.
        until("a session", async || {
            ann.call("s__t", json!({})).await.failure().is_empty()
        })
        .await;
        pids.insert(ann.pid("s__t").await);
    }
    assert_eq!(pids.len(), 1);
}

#[tokio::test]
async fn without_the_database_a_draining_home_hands_its_caller_over_and_she_is_told() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [home, other] = fleet.start().await;
    let old = home.user("ann").pid("s__t").await;
    fleet.database.stop();
    home.signal(Signal::TERM);
    let mut told = "";
    until("a new session", async || {
        let reply = other.user("ann").call("s__t", json!({})).await;
        told = reply.reset();
        reply.failure().is_empty() && reply.seen()["pid"] != old
    })
    .await;
    assert_eq!(told, "notice");
}

#[tokio::test]
async fn a_replica_that_the_others_have_given_up_is_unready_and_keeps_no_caller() {
    let Some(mut fleet) = Fleet::plain().await else {
        return;
    };
    let [other] = fleet.start().await;
    let cut_off = start_as_second_role(&mut fleet, "LOGIN SUPERUSER").await;
    cut_off.user("ann").pid("s__t").await;

    shut_out_second_role(&fleet);
    until("unreadiness", async || cut_off.get("readyz").await.0 == 503).await;
    let moved = other.user("ann").call("s__t", json!({})).await;
    assert_eq!(moved.reset(), "notice");
    assert_eq!(cut_off.user("ann").pid("s__t").await, moved.seen()["pid"]);

    fleet.database.sql("ALTER ROLE second LOGIN");
    until("readiness", async || cut_off.get("readyz").await.0 == 200).await;
}

#[tokio::test]
async fn a_replica_that_a_home_has_not_heard_of_gives_its_caller_to_no_other() {
    let Some(mut fleet) = Fleet::plain().await else {
        return;
    };
    let [other] = fleet.start().await;
    let home = start_as_second_role(&mut fleet, "LOGIN SUPERUSER").await;
    let pid = home.user("ann").pid("s__t").await;

    // The outage reaches the home first, and the newcomer joins in between.
    shut_out_second_role(&fleet);
    let keep_leases = "UPDATE mcp_sidecar_replicas SET expires_at = now() + interval '1 hour'";
    fleet.database.sql(keep_leases);
    let newcomer = fleet.rig.start().await;
    other.until_metric("replicas", 3.0).await;
    fleet.database.stop();

    let refused = newcomer.user("ann").call("s__t", json!({})).await;
    assert_eq!(refused.failure(), "MCP_SERVER_UNAVAILABLE not_sent");
    assert_eq!(other.user("ann").pid("s__t").await, pid);
}

#[tokio::test]
async fn a_replica_that_has_a_lease_but_has_never_read_the_others_keeps_none_of_them_unready() {
    let Some(mut fleet) = Fleet::plain().await else {
        return;
    };
    let [first] = fleet.start().await;
    let all_but_reading_leases = "LOGIN;
        GRANT ALL ON SCHEMA public TO second;
        GRANT ALL ON ALL TABLES IN SCHEMA public TO second;
        REVOKE SELECT ON mcp_sidecar_replicas FROM second;
        GRANT SELECT (state, network, id, address, is_draining, lease) ON mcp_sidecar_replicas TO second";
    let half_joined = start_as_second_role(&mut fleet, all_but_reading_leases).await;
    first.until_metric("replicas", 2.0).await;

    let next = fleet.rig.start().await;

    until("readiness", async || next.get("readyz").await.0 == 200).await;
    assert_eq!(half_joined.get("readyz").await.0, 503);
}

/// Starts a replica that can lose the database while the others keep it.
async fn start_as_second_role(fleet: &mut Fleet, rights: &str) -> Proxy {
    fleet.database.sql(&format!("CREATE ROLE second {rights}"));
    let url = fleet.database.url().replace("test@", "second@");
    fleet.rig.env.push(("MCP_SIDECAR_STORE", url));
    let replica = fleet.rig.start().await;
    fleet.rig.env.pop();
    replica
}

fn shut_out_second_role(fleet: &Fleet) {
    let sql = |statement| fleet.database.sql(statement);
    sql("ALTER ROLE second NOLOGIN");
    sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'second'");
}

#[tokio::test]
async fn a_caller_who_comes_back_to_an_old_session_after_using_another_is_told() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [first, second] = fleet.start().await;
    let old = first.user("ann").pid("s__t").await;
    first.signal(Signal::STOP);
    second.until_metric("replicas", 1.0).await;
    assert_eq!(second.user("ann").reset("s__t").await, "notice");
    first.signal(Signal::CONT);
    second.until_metric("replicas", 2.0).await;
    second.stop(Signal::TERM).await;
    first.until_metric("replicas", 1.0).await;
    let reply = first.user("ann").call("s__t", json!({})).await;
    assert_eq!((reply.reset(), &reply.seen()["pid"]), ("notice", &old));
}
