//! The state in PostgreSQL: reaching it, doing without it, and moving to it.

use crate::rig::*;

const STORE: &str = "MCP_SIDECAR_STORE";

async fn keyed(proxy: &Proxy) -> Reply {
    let key = json!({"mcp-sidecar/idempotencyKey": "k"});
    proxy
        .user("ann")
        .call_with("s__t", json!({"bytes": 3}), key)
        .await
}

#[tokio::test]
async fn a_proxy_that_starts_without_its_database_sends_no_keyed_or_stateful_call_until_it_is_back()
{
    let Some(database) = TestPostgres::start() else {
        return;
    };
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let url = database.url().replace("test@", "test:MARKER@");
    let first = rig
        .serve(json!({"s": puppet.entry()}), json!({"store": url}))
        .await;
    let session = first.client().in_era(Legacy).await;
    first.stop(Signal::TERM).await;

    database.stop();
    let proxy = rig.start().await;
    assert_eq!(
        keyed(&proxy).await.failure(),
        "MCP_SERVER_UNAVAILABLE unknown"
    );
    assert_eq!(puppet.count("tools/call"), 0);
    let unkeyed = proxy.user("ann").call("s__t", json!({})).await;
    assert_eq!(unkeyed.failure(), "MCP_SERVER_UNAVAILABLE not_sent");
    assert_eq!(proxy.get("readyz").await.0, 503);
    assert_eq!(
        session.via(&proxy).request("ping", json!({})).await.status,
        503
    );
    assert_eq!(proxy.metric("store_up", "").await, 0.0);

    database.resume();
    until("readiness", async || proxy.get("readyz").await.0 == 200).await;
    assert_eq!(keyed(&proxy).await.text(), "xxx");
    until("the stored session key to be in use", async || {
        session.via(&proxy).request("ping", json!({})).await.status == 200
    })
    .await;
    assert!(proxy.log().contains("PostgreSQL at 127.0.0.1") && !proxy.log().contains("MARKER"));
}

#[tokio::test]
async fn the_database_is_checked_as_its_url_says() {
    let Some(database) = TestPostgres::start() else {
        return;
    };
    let mut rig = Rig::new();
    let authority = Authority::new("ours");
    authority.install(&rig);
    rig.write("other.pem", Authority::new("theirs").0.pem());
    let [cert, key] = authority.issue();
    database.stop();
    database.install("server.crt", &cert);
    database.install("server.key", &key);
    database.install("root.crt", &authority.0.pem());
    database.install(
        "pg_hba.conf",
        "hostssl postgres all all trust\nhostssl template1 all all trust clientcert=verify-ca\n",
    );
    database.configure("ssl = on\nssl_ca_file = 'root.crt'");
    database.resume();
    rig.configure(json!({"s": {"url": "http://127.0.0.1:9/mcp"}}), json!({}));

    let url = database.url();
    let by_name = url.replace("127.0.0.1", "localhost");
    let wants_certificate = url.replace("/postgres", "/template1");
    for (url, query, fault) in [
        (&url, "", None),
        (&url, "sslmode=require", None),
        (&url, "sslmode=verify-full&sslrootcert=ca.pem", None),
        (&by_name, "sslmode=verify-ca&sslrootcert=ca.pem", None),
        (&wants_certificate, "sslcert=cert.pem&sslkey=key.pem", None),
        (&wants_certificate, "", Some("client certificate")),
        (&url, "sslmode=disable", Some("no encryption")),
        (&url, "sslmode=verify-full", Some("TLS")),
        (
            &url,
            "sslmode=require&sslrootcert=other.pem",
            Some("UnknownIssuer"),
        ),
        (&url, "sslrootcert=missing.pem", Some("missing.pem")),
        (
            &by_name,
            "sslmode=verify-full&sslrootcert=ca.pem",
            Some("not valid for name"),
        ),
    ] {
        rig.env = vec![(STORE, format!("{url}?{query}"))];
        let (status, output) = rig.run(&["logout", "s"]).await;
        assert_eq!(status, i32::from(fault.is_some()), "{query}: {output}");
        assert!(
            output.contains(fault.unwrap_or_default()),
            "{query}: {output}"
        );
    }

    rig.env = vec![(STORE, "postgres://ann:MARKER@db/mcp?sslmode=maybe".into())];
    for command in ["check", "serve"] {
        let (status, output) = rig.run(&[command]).await;
        assert!(
            status == 2
                && output.contains("MCP_SIDECAR_STORE: sslmode")
                && !output.contains("MARKER"),
            "{output}"
        );
    }
}

#[tokio::test]
async fn state_copy_moves_everything_and_replaces_nothing_unasked() {
    let Some(database) = TestPostgres::start() else {
        return;
    };
    let mut rig = Rig::new();
    rig.env.push((
        "MCP_SIDECAR_STATE_KEY",
        "0123456789abcdef0123456789abcdef".into(),
    ));
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry_with(json!({"env": {"TOKEN": "${secret:token}"}}))});
    let old = rig.serve(servers.clone(), json!({})).await;
    old.put_secret("ann", "token", "MARKER-old").await;
    assert_eq!(keyed(&old).await.text(), "xxx");
    let session = old.user("ann").in_era(Legacy).await;
    old.stop(Signal::TERM).await;
    assert_eq!(rig.run(&["state", "copy"]).await.0, 2);

    rig.configure(
        servers.clone(),
        json!({"store": database.url(), "stateName": "shop"}),
    );
    rig.env.push((
        "MCP_SIDECAR_STATE_KEY",
        "the wrong key, which must bind nothing".into(),
    ));
    assert_eq!(rig.run(&["state", "copy"]).await.0, 1);
    rig.env.pop();

    let new = rig
        .serve(
            servers,
            json!({"store": database.url(), "stateName": "shop"}),
        )
        .await;
    new.put_secret("ann", "token", "MARKER-new").await;
    new.stop(Signal::TERM).await;
    let (status, output) = rig.run(&["state", "copy"]).await;
    assert!(
        status == 1 && output.contains(r#"secrets "token""#),
        "{output}"
    );
    assert_eq!(rig.run(&["state", "copy", "--from=nothing"]).await.0, 2);
    for args in [&["state", "copy", "--replace"][..], &["state", "copy"]] {
        let (status, output) = rig.run(args).await;
        assert!(
            status == 0 && output.contains("Idempotency keys: 1."),
            "{output}"
        );
    }

    std::fs::remove_dir_all(rig.folder.join("state")).unwrap();
    let proxy = rig.start().await;
    assert_eq!(
        (keyed(&proxy).await.text(), puppet.count("tools/call")),
        ("xxx", 1)
    );
    let seen = session.via(&proxy).call("s__t", json!({})).await.seen();
    assert_eq!(seen["env"]["TOKEN"], "MARKER-old");
    assert!(
        !database
            .sql("SELECT encode(value, 'escape') FROM mcp_sidecar_records")
            .contains("MARKER")
    );
}

#[tokio::test]
async fn a_state_name_keeps_the_state_when_the_config_moves() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    let entry = json!({"name": "added", "url": "http://127.0.0.1:9/mcp"});
    assert_eq!(proxy.admin("POST", "/servers", entry).await.0, 201);
    proxy.stop(Signal::TERM).await;

    rig.configure(json!({}), json!({"stateName": "mine"}));
    assert_eq!(rig.run(&["state", "copy"]).await.0, 0);
    std::fs::rename(
        rig.folder.join("proxy-config.json"),
        rig.folder.join("moved.json"),
    )
    .unwrap();
    let (_, output) = rig.run(&["tools", "--config=moved.json"]).await;
    assert!(output.contains("added"), "{output}");
}

#[tokio::test]
async fn a_key_whose_call_was_not_sent_during_an_outage_is_free_after_it() {
    let Some(database) = TestPostgres::start() else {
        return;
    };
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let servers = json!({"s": puppet.entry_with(json!({"maxConcurrentCalls": 1}))});
    let proxy = rig.serve(servers, json!({"store": database.url()})).await;
    proxy.user("ann").start_call("s__t", json!({"gate": "go"}));
    puppet.until("tools/call", 1).await;

    let refuse_during_outage = async {
        until("the key to be taken", async || {
            database
                .sql("SELECT count(*) FROM mcp_sidecar_calls")
                .trim()
                == "1"
        })
        .await;
        database.stop();
        puppet.rescript(json!({"accepts": []}));
        puppet.open("go");
    };
    let (refused, ()) = tokio::join!(keyed(&proxy), refuse_during_outage);
    assert_eq!(refused.failure(), "MCP_AUTH_REQUIRED not_sent");

    puppet.rescript(json!({"accepts": null}));
    database.resume();
    until("the call", async || keyed(&proxy).await.text() == "xxx").await;
}

#[tokio::test]
async fn the_primary_is_found_behind_a_silent_host_and_one_that_only_reads() {
    let (Some(standby), Some(primary)) = (TestPostgres::start(), TestPostgres::start()) else {
        return;
    };
    standby.sql("ALTER DATABASE postgres SET default_transaction_read_only = on");
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host =
        |database: &TestPostgres| database.url().split(['@', '/']).nth(3).unwrap().to_owned();
    let hosts = [
        silent.local_addr().unwrap().to_string(),
        host(&standby),
        host(&primary),
    ];
    let query = "gssencmode=disable&keepalives_count=3&sslsni=0&client_encoding=UTF8";
    let url = format!("postgres://test@{}/postgres?{query}", hosts.join(","));
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({"store": url})).await;
    proxy.until_metric("store_up", 1.0).await;
    proxy.put_secret("ann", "token", "value").await;
    assert_eq!(
        primary.sql("SELECT name FROM mcp_sidecar_records WHERE kind = 'secrets'"),
        "token"
    );
}
