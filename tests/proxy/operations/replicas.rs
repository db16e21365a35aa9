//! Replicas that share a PostgreSQL store, and act as one wherever a request lands.

use std::collections::HashSet;

use futures_util::future::join_all;
use http::Method;

use crate::rig::fleet::Fleet;
use crate::rig::*;

#[tokio::test]
async fn every_kind_of_caller_has_one_home_and_a_new_replica_moves_nobody() {
    let Some(fleet) = Fleet::new(json!({"isolation": "client"}), json!({})).await else {
        return;
    };
    let [a, b] = fleet.start().await;
    let callers = [
        (a.user("ann"), json!({})),
        (a.thread("one"), json!({})),
        (a.client(), json!({"mcp-sidecar/user": "bob"})),
        (a.client().in_era(Legacy).await, json!({})),
        (a.client(), json!({})),
    ];
    let pids_via = async |replica: &Proxy| {
        let mut pids = Vec::new();
        for (client, meta) in &callers {
            pids.push(
                client
                    .via(replica)
                    .call_with("s__t", json!({}), meta.clone())
                    .await
                    .seen()["pid"]
                    .clone(),
            );
        }
        pids
    };
    let pids = pids_via(&a).await;
    let hops_before = b.metric("hops_total", "ok").await;
    assert_eq!(pids_via(&b).await, pids);
    assert_eq!(b.metric("hops_total", "ok").await, hops_before + 5.0);
    let c = fleet.rig.start().await;
    assert_eq!(pids_via(&c).await, pids);

    // Asking for a home writes its row, so these calls have not asked.
    let row_versions = || {
        fleet
            .database
            .sql("SELECT xmin FROM mcp_sidecar_homes ORDER BY key")
    };
    let before = row_versions();
    for replica in [&a, &b, &c] {
        assert_eq!(pids_via(replica).await, pids);
    }
    assert_eq!(row_versions(), before);
}

#[tokio::test]
async fn a_passed_call_is_unchanged_and_its_rate_is_counted_once() {
    let sidecar = json!({"profiles": {"default": {"rateLimit": {"perSecond": 0.001, "burst": 4}}}});
    let Some(fleet) = Fleet::new(json!({}), sidecar).await else {
        return;
    };
    let [home, other] = fleet.start().await;
    for arguments in [
        json!({"bytes": 3_000_000}),
        json!({"bytes": 100_000, "progress": [null, null]}),
    ] {
        let mut replies = Vec::new();
        for replica in [&home, &other] {
            let ann = replica.user("ann");
            let reply = ann
                .call_with("s__t", arguments.clone(), json!({"progressToken": 7}))
                .await;
            replies.push((reply.raw, ann.heard("notifications/progress")));
        }
        assert!(replies[0] == replies[1] && replies[0].0.len() > 100_000);
    }
    assert_eq!(
        other.user("ann").call("s__t", json!({})).await.failure(),
        "MCP_RATE_LIMITED not_sent"
    );
    other.until_metric("requests_in_flight", 0.0).await;
    other.until_metric("bytes_in_flight", 0.0).await;
}

#[tokio::test]
async fn answers_and_cancellations_that_name_no_user_find_their_call() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [a, b, c] = fleet.start().await;
    let accept = json!({"action": "accept", "content": {}});
    for (round, era) in ERAS.into_iter().enumerate() {
        // The session is at home on `a`, the user on `b`, and every message lands on `c`.
        let client = a
            .client()
            .answering(accept.clone())
            .in_era(era)
            .await
            .via(&c);
        let user = format!("user-{round}");
        b.user(&user).names().await;
        let as_user = json!({"mcp-sidecar/user": user});
        let seen = client
            .call_with("s__t", json!({"ask": question()}), as_user.clone())
            .await
            .seen();
        assert_eq!(seen["answer"]["result"], accept, "{}", seen["answer"]);

        let calls_before = fleet.puppet.count("tools/call");
        let caller = client.clone();
        let call = tokio::spawn(async move {
            caller
                .call_with("s__t", json!({"gate": "never"}), as_user)
                .await
        });
        fleet.puppet.until("tools/call", calls_before + 1).await;
        match era {
            Legacy => {
                client
                    .via(&a)
                    .notify("notifications/cancelled", json!({"requestId": 1}))
                    .await
            }
            Modern => call.abort(),
        }
        fleet
            .puppet
            .until("notifications/cancelled", round + 1)
            .await;
    }
}

#[tokio::test]
async fn streams_and_deletions_work_through_any_replica() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [home, b, c] = fleet.start().await;
    let legacy = home.user("ann").in_era(Legacy).await.via(&b);
    let modern = b.user("ann");
    let _streams = [
        legacy.listen(json!({})).await,
        modern.listen(json!({})).await,
    ];
    let remote = fleet.rig.puppet(json!({"transport": "http"})).await;
    assert_eq!(
        c.admin("POST", "/servers", remote.entry_with(json!({"name": "r"})))
            .await
            .0,
        201
    );
    assert_eq!(b.admin("GET", "/servers/r", Value::Null).await.0, 200);
    assert_eq!(c.admin("PUT", "/profiles/new", json!({})).await.0, 201);
    assert_eq!(
        b.user("ann")
            .profile("new")
            .request("tools/list", json!({}))
            .await
            .status,
        200
    );
    for client in [&legacy, &modern] {
        until("the change", async || {
            !client.heard("notifications/tools/list_changed").is_empty()
        })
        .await;
    }

    let (mut old_client, mut stream) = open_sse(&b, "ann").await;
    old_client.url = old_client
        .url
        .replace(b.url.trim_end_matches("mcp"), c.url.trim_end_matches("mcp"));
    assert_eq!(
        old_client
            .request("tools/call", json!({"name": "s__t"}))
            .await
            .status,
        202
    );
    let pid = home.user("ann").pid("s__t").await;
    assert!(
        next_event(&mut stream)
            .await
            .contains(&format!(r#"pid\":{pid}"#))
    );
    drop(stream);

    legacy
        .via(&c)
        .open(Method::DELETE, &Value::Null, String::new())
        .await;
    for replica in [&home, &b, &c] {
        assert_eq!(
            legacy.via(replica).request("ping", json!({})).await.status,
            404
        );
    }
    // The streams that it relays don't keep a replica from draining.
    assert_eq!(b.stop(Signal::TERM).await, Some(0));
}

#[tokio::test]
async fn sessions_pauses_secrets_and_pins_are_managed_from_any_replica() {
    let entry = json!({"env": {"TOKEN": "${secret:token}"}});
    let Some(fleet) = Fleet::new(entry, json!({"queueTimeout": "200ms"})).await else {
        return;
    };
    let [a, b] = fleet.start().await;
    for (replica, user) in [(&a, "ann"), (&b, "bob"), (&b, "eve")] {
        replica.put_secret(user, "token", "old").await;
        replica.user(user).pid("s__t").await;
    }
    a.put_secret("bob", "token", "new").await;
    assert_eq!(
        b.user("bob").call("s__t", json!({})).await.seen()["env"]["TOKEN"],
        "new"
    );

    let sessions = a.admin("GET", "/sessions", Value::Null).await.1;
    let sessions = sessions.as_array().unwrap();
    assert!(
        sessions
            .iter()
            .map(|session| &session["user"])
            .eq(["ann", "bob", "eve"])
    );
    assert_eq!(
        sessions
            .iter()
            .map(|session| &session["replica"])
            .collect::<HashSet<_>>()
            .len(),
        2
    );
    let eves = format!("/sessions/{}", sessions[2]["id"].as_str().unwrap());
    assert_eq!(
        [
            a.admin("DELETE", &eves, Value::Null).await.0,
            a.admin("DELETE", &eves, Value::Null).await.0
        ],
        [204, 404]
    );
    assert_eq!(
        a.admin("DELETE", "/sessions?server=s", Value::Null).await,
        (200, json!({"closed": 2}))
    );

    assert_eq!(
        a.admin("POST", "/servers/s/pause", Value::Null).await.0,
        200
    );
    let late = fleet.rig.start().await;
    for replica in [&b, &late] {
        assert_eq!(
            replica.admin("GET", "/servers/s", Value::Null).await.1["paused"],
            true
        );
    }
    assert_eq!(
        late.admin("POST", "/servers/s/resume", Value::Null).await.0,
        200
    );
    b.user("bob").pid("s__t").await;
}

#[tokio::test]
async fn a_call_that_waits_at_its_home_is_seen_and_approved_from_any_replica() {
    let Some(fleet) = Fleet::new(json!({"confirmTools": ["t"]}), json!({})).await else {
        return;
    };
    let replicas = fleet.start::<2>().await;
    for replica in &replicas {
        let call = replicas[0].user("u").start_call("s__t", json!({}));
        let mut waiting = Value::Null;
        until("the call to wait", async || {
            waiting = replica.admin("GET", "/confirmations", Value::Null).await.1;
            waiting[0].is_object()
        })
        .await;
        let id = waiting[0]["id"].as_str().unwrap();
        let approval = format!("/confirmations/{id}/approve");
        assert_eq!(replica.admin("POST", &approval, Value::Null).await.0, 204);
        call.await.unwrap().seen();
        let calls = replica.admin("GET", "/calls", Value::Null).await.1;
        assert_eq!(
            [&calls[0]["id"], &calls[0]["confirmedBy"]],
            [id, "operator"]
        );
    }
}

#[tokio::test]
async fn a_new_replica_holds_a_server_to_its_pins_and_follows_an_approval() {
    let Some(fleet) = Fleet::new(json!({"pin": true}), json!({})).await else {
        return;
    };
    let [first] = fleet.start().await;
    first.client().until_names(&["s__t"]).await;
    fleet.puppet.rescript(json!({"tools": ["t", "new"]}));
    let second = fleet.rig.start().await;
    for replica in [&first, &second] {
        replica
            .admin("POST", "/servers/s/refresh", Value::Null)
            .await;
    }
    assert_eq!(second.user("bob").names().await, ["s__t"]);
    assert_eq!(
        first
            .admin("POST", "/servers/s/approve", Value::Null)
            .await
            .0,
        200
    );
    until("the approval", async || {
        second.user("bob").names().await.len() == 2
    })
    .await;
}

#[tokio::test]
async fn each_step_of_a_sign_in_may_land_on_another_replica() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let provider = Provider::start().await;
    let servers = json!({"s": provider.entry(json!({"perUser": true})), "shared": provider.entry(json!(true))});
    fleet
        .rig
        .configure(servers, json!({"publicUrl": Browser::PUBLIC_URL}));
    let [a, b, c] = fleet.start().await;
    let link = a
        .user("ann")
        .call("s__t", json!({}))
        .await
        .sign_in_url()
        .to_owned();
    let code = Browser::new(&b).sign_in(&link, "ann").await;
    let confirmed = c
        .admin(
            "POST",
            "/servers/s/login/confirm",
            json!({"user": "ann", "code": code}),
        )
        .await;
    assert_eq!(
        (
            confirmed.0,
            b.user("ann").call("s__t", json!({})).await.text()
        ),
        (204, "ann-1")
    );

    let link = b
        .admin("POST", "/servers/shared/login", Value::Null)
        .await
        .1;
    let code = Browser::new(&c)
        .sign_in(link["signInUrl"].as_str().unwrap(), "all")
        .await;
    assert_eq!(
        a.admin(
            "POST",
            "/servers/shared/login/confirm",
            json!({"code": code})
        )
        .await
        .0,
        204
    );
    let users = [a.user("one"), b.user("two"), c.user("three")];
    for user in &users {
        until("the shared sign-in", async || {
            user.call("shared__t", json!({}))
                .await
                .raw
                .contains("all-1")
        })
        .await;
    }
    // All three find the token refused at once, and only one of them refreshes it.
    provider.expire("all");
    for reply in join_all(users.iter().map(|user| user.call("shared__t", json!({})))).await {
        assert_eq!(reply.text(), "all-3");
    }
}

#[tokio::test]
async fn only_a_replica_can_pass_a_request_and_with_tls_it_needs_no_certificate() {
    let Some(fleet) = Fleet::plain().await else {
        return;
    };
    let [plain] = fleet.start().await;
    let forged = plain.client().header("mcp-sidecar-hop", &"0".repeat(64));
    assert_eq!(forged.call("s__t", json!({})).await.status, 421);
    let passed_route = plain.url.replace("/mcp", "/.replica/sessions");
    assert_eq!(web().get(passed_route).send().await.unwrap().status(), 404);
    plain.stop(Signal::TERM).await;

    // An outer proxy is the client, since it can show a certificate.
    let (authority, outer_rig) = (Authority::new("ours"), Rig::new());
    authority.install(&fleet.rig);
    authority.install(&outer_rig);
    let tls = json!({"cert": "cert.pem", "key": "key.pem", "clientCa": "ca.pem"});
    fleet
        .rig
        .configure(json!({"s": fleet.puppet.entry()}), json!({"tls": tls}));
    let (a, b) = (fleet.rig.start().await, fleet.rig.start().await);
    let entry = |replica: &Proxy| json!({"url": replica.url, "tls": {"ca": "ca.pem", "cert": "cert.pem", "key": "key.pem"}, "headers": {"x-mcp-user": "ann"}});
    let outer = outer_rig
        .serve(json!({"a": entry(&a), "b": entry(&b)}), json!({}))
        .await;
    assert_eq!(
        outer.client().pid("a__s__t").await,
        outer.client().pid("b__s__t").await
    );
}
