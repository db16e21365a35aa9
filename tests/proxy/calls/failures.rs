//! At most once, and the truth about it.

use std::sync::Arc;

use tokio_rustls::rustls;

use crate::rig::*;

#[tokio::test]
async fn a_timeout_is_unknown_is_passed_on_as_cancellation_and_keeps_the_session() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({"callTimeout": "1s"})).await;
    let proxy = rig.serve(servers, json!({})).await;
    let calls: Vec<_> = puppets
        .iter()
        .map(|(name, _)| {
            proxy
                .client()
                .start_call(&format!("{name}__t"), json!({"gate": "never"}))
        })
        .collect();
    for (call, (name, puppet)) in calls.into_iter().zip(&puppets) {
        let reply = call.await.unwrap();
        assert_eq!(
            (reply.status, reply.failure().as_str()),
            (200, "MCP_TOOL_TIMEOUT unknown")
        );
        let phrases = [
            "remote outcome is unknown",
            "side effects may already have happened",
            "remote cancellation is not confirmed",
        ];
        assert!(
            phrases
                .iter()
                .chain(&["server-specific status/read", "before retrying"])
                .all(|phrase| reply.text().contains(phrase))
        );
        if *name != "http-modern" {
            puppet.until("notifications/cancelled", 1).await;
            assert_eq!(
                puppet.events("notifications/cancelled")[0]["message"]["params"]["requestId"],
                puppet.events("tools/call")[0]["message"]["id"]
            );
        }
        assert_eq!(puppet.count("tools/call"), 1);
    }
    assert_eq!(
        (
            proxy.metric("timeouts_total", "phase=\"call\"").await,
            proxy.metric("evictions_total", "").await
        ),
        (5.0, 0.0)
    );
}

#[tokio::test]
async fn progress_holds_the_timeout_off_but_not_the_absolute_limit() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "2s", "maxCallTime": "3s"}))}),
            json!({}),
        )
        .await;
    let (client, gates) = (
        proxy.client(),
        (0..1000).map(|step| step.to_string()).collect::<Vec<_>>(),
    );
    let keep_going = async {
        for gate in &gates {
            puppet.open(gate);
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        reply = client.call_with("s__t", json!({"progress": gates}), json!({"progressToken": "p"})) => assert!(reply.text().contains("maxCallTime")),
        () = keep_going => panic!("the call never ended"),
    }
    assert_eq!(
        client.heard("notifications/progress")[1],
        json!({"progressToken": "p", "progress": 1})
    );
}

#[tokio::test]
async fn a_crash_fails_the_calls_in_flight_and_the_next_one_reconnects() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    // The grandchild keeps the dead server's stdout open.
    let before = proxy
        .client()
        .call("s__t", json!({"fork": true}))
        .await
        .seen();
    let reply = proxy.client().call("s__t", json!({"exit": true})).await;
    assert_eq!(
        (
            reply.failure().as_str(),
            reply.text().contains("exit status: 9")
        ),
        ("MCP_CONNECTION_CLOSED unknown", true)
    );
    assert_ne!(proxy.client().pid("s__t").await, before["pid"]);
    assert_eq!(
        (
            puppet.count("tools/call"),
            proxy.metric("evictions_total", "disconnected").await
        ),
        (3, 1.0)
    );
    until_gone(&before["child"]).await;
}

#[tokio::test]
async fn a_servers_own_errors_are_relayed_and_evict_nothing() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let legacy = proxy.client().in_era(Legacy).await;
    for (code, in_the_modern_era) in [
        (408, 408),
        (-32000, -32000),
        (-32002, -32602),
        (-32042, -32603),
    ] {
        let error = json!({"code": code, "message": "m", "data": [1]});
        assert_eq!(
            legacy.call("s__t", json!({"error": error})).await.json["error"],
            error
        );
        assert_eq!(
            proxy
                .client()
                .call("s__t", json!({"error": error}))
                .await
                .code(),
            in_the_modern_era
        );
    }
    legacy
        .call("s__t", json!({"result": {"isError": true, "content": []}}))
        .await
        .result();
    assert_eq!(
        legacy.call("s__t", json!({"raw": "7"})).await.failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
    let counts = (
        proxy.metric("tool_calls_total", "rpc_error").await,
        proxy.metric("tool_calls_total", "tool_error").await,
    );
    assert_eq!(
        (counts, proxy.metric("evictions_total", "").await),
        ((8.0, 1.0), 0.0)
    );
}

#[tokio::test]
async fn each_http_fault_has_its_outcome_and_none_is_sent_again() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let faults = [
        (json!("drop"), "MCP_CONNECTION_CLOSED unknown"),
        (json!(503), "MCP_CONNECTION_CLOSED unknown"),
        (json!(200), "MCP_CONNECTION_CLOSED unknown"),
        (json!(400), "MCP_SERVER_UNAVAILABLE not_sent"),
        (json!(429), "MCP_RATE_LIMITED not_sent"),
        (json!(403), "MCP_AUTH_REQUIRED not_sent"),
        // A stream that is cut after an event id is resumed.
        (json!("cut"), ""),
    ];
    for (done, (fault, failure)) in faults.into_iter().enumerate() {
        assert_eq!(
            proxy
                .client()
                .call("s__t", json!({"fault": fault}))
                .await
                .failure(),
            failure,
            "{fault}"
        );
        assert_eq!(puppet.count("tools/call"), done + 1);
    }
}

#[tokio::test]
async fn a_session_that_the_server_has_lost_is_replaced_unnoticed() {
    for status in [404, 400] {
        let rig = Rig::new();
        let mut puppet = rig
            .puppet(json!({"transport": "http", "lostStatus": status, "noStream": true}))
            .await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        let before = proxy.client().pid("s__t").await;
        puppet.stop().await;
        puppet.start().await;
        assert_ne!(proxy.client().pid("s__t").await, before);
        assert_eq!(
            (puppet.count("tools/call"), puppet.count("initialize")),
            (2, 2)
        );
    }
}

#[tokio::test]
async fn redirects_are_followed_only_within_the_origin() {
    let rig = Rig::new();
    let near = rig
        .puppet(json!({"transport": "http", "redirect": "/mcp/"}))
        .await;
    let far = rig
        .puppet(json!({"transport": "http", "redirect": format!("{}/", near.entry()["url"].as_str().unwrap())}))
        .await;
    let proxy = rig
        .serve(json!({"near": near.entry(), "far": far.entry()}), json!({}))
        .await;
    proxy.client().call("near__t", json!({})).await.seen();
    assert!(
        proxy
            .client()
            .call("far__t", json!({}))
            .await
            .text()
            .contains("another origin")
    );
    assert_eq!((near.count("initialize"), near.count("tools/call")), (1, 1));
}

#[tokio::test]
async fn an_oversized_reply_fails_alone() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({})).await;
    let proxy = rig
        .serve(servers, json!({"maxMessageBytes": 1_000_000}))
        .await;
    for (name, puppet) in &puppets {
        let (client, tool) = (proxy.client(), format!("{name}__t"));
        let bystander = client.start_call(&tool, json!({"gate": "go", "bytes": 900_000}));
        puppet.until("tools/call", 1).await;
        assert_eq!(
            client
                .call(&tool, json!({"bytes": 1_100_000}))
                .await
                .failure(),
            "MCP_RESULT_TOO_LARGE unknown"
        );
        puppet.open("go");
        assert_eq!(bystander.await.unwrap().text().len(), 900_000);
    }
}

#[tokio::test]
async fn only_its_own_client_cancels_a_call_and_only_a_modern_one_by_hanging_up() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let (owner, stranger) = (
        proxy.client().in_era(Legacy).await,
        proxy.client().in_era(Legacy).await,
    );
    let call = owner.start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 1).await;
    call.abort();
    stranger
        .notify("notifications/cancelled", json!({"requestId": 1}))
        .await;
    stranger.call("s__t", json!({})).await.seen();
    assert_eq!(puppet.count("notifications/cancelled"), 0);
    owner
        .notify("notifications/cancelled", json!({"requestId": 1}))
        .await;
    puppet.until("notifications/cancelled", 1).await;

    let call = proxy.client().start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 3).await;
    call.abort();
    puppet.until("notifications/cancelled", 2).await;
    assert_eq!(proxy.metric("tool_calls_total", "cancelled").await, 2.0);
}

#[tokio::test]
async fn a_server_that_stops_reading_gets_no_more_than_is_admitted_and_is_evicted() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "1s", "connectTimeout": "4s"}))}),
            json!({}),
        )
        .await;
    let deaf = proxy
        .client()
        .call("s__t", json!({"deafen": true}))
        .await
        .seen();
    let half_written = proxy
        .client()
        .call("s__t", json!({"padding": "x".repeat(3 << 20)}))
        .await;
    let queued_behind = proxy.client().call("s__t", json!({})).await;
    assert_eq!(
        [half_written.failure(), queued_behind.failure()],
        ["MCP_TOOL_TIMEOUT unknown", "MCP_TOOL_TIMEOUT not_sent"]
    );
    until_gone(&deaf["pid"]).await;
    assert_eq!(
        (
            proxy.metric("evictions_total", "unresponsive").await,
            puppet.count("tools/call")
        ),
        (1.0, 1)
    );
}

#[tokio::test]
async fn https_works_with_a_trusted_certificate_and_only_then() {
    let mut rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let [own, other] = ["localhost", "other"]
        .map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key.into());
    let (acceptor, listener) = (
        tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap())),
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    rig.configure(
        json!({"s": {"url": format!("https://localhost:{}/mcp", listener.local_addr().unwrap().port())}}),
        json!({}),
    );
    let port = puppet.events("start")[0]["port"].as_u64().unwrap() as u16;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(mut outer) = acceptor.accept(socket).await else {
                continue;
            };
            let mut inner = tokio::net::TcpStream::connect(("127.0.0.1", port))
                .await
                .unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await },
            );
        }
    });
    rig.env.push(("SSL_CERT_FILE", "roots.pem".into()));
    rig.write("roots.pem", other.cert.pem());
    assert!(
        matches!(rig.run(&["call", "s__t"]).await, (1, output) if output.contains("certificate"))
    );
    // Elsewhere the system's own verifier decides, and it reads no such file.
    if cfg!(target_os = "linux") {
        rig.write("roots.pem", own.cert.pem());
        assert_eq!(rig.run(&["call", "s__t"]).await.0, 0);
    }
}

#[tokio::test]
async fn a_modern_server_that_is_rolled_back_is_spoken_to_in_the_legacy_era() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "era": "modern", "lostStatus": 400}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().pid("s__t").await;
    puppet.rescript(json!({"era": "legacy"}));
    proxy.client().pid("s__t").await;
    assert_eq!(
        (puppet.count("tools/call"), puppet.count("initialize")),
        (2, 1)
    );
}

#[tokio::test]
async fn a_remote_server_is_reached_through_the_proxy_that_the_environment_names() {
    let mut rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    rig.env.push((
        "HTTP_PROXY",
        puppet.entry()["url"]
            .as_str()
            .unwrap()
            .replace("/mcp", "")
            .replace("//", "//u:p@"),
    ));
    rig.configure(
        json!({"s": {"url": "http://server.invalid/mcp"}}),
        json!({}),
    );
    assert_eq!(rig.run(&["call", "s__t"]).await.0, 0);
    let headers = &puppet.events("tools/call")[0]["headers"];
    assert_eq!(
        json!([headers["host"], headers["proxy-authorization"]]),
        json!(["server.invalid", "Basic dTpw"])
    );
}

#[tokio::test]
async fn a_modern_servers_400_that_names_no_session_is_no_reason_to_send_again() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "era": "modern"}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let reply = proxy
        .client()
        .call(
            "s__t",
            json!({"fault": {"code": -32000, "message": "step 2 failed"}}),
        )
        .await;
    assert_eq!(
        (reply.failure().as_str(), puppet.count("tools/call")),
        ("MCP_SERVER_UNAVAILABLE not_sent", 1)
    );
}
