//! Legal inputs that could take far more memory than their size.

use crate::rig::fleet::{Fleet, key};
use crate::rig::*;

/// The most memory that the proxy has had at any time.
fn peak_mebibytes(proxy: &Proxy) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.unwrap().trim_end_matches("kB").trim();
    kibibytes.parse::<u64>().unwrap() >> 10
}

/// A proxy whose one server has a list of about a megabyte.
async fn serve_long_list(rig: &Rig) -> (Proxy, Puppet) {
    let description = json!({"description": "word ".repeat(180)});
    let tools = (0..1000).map(|n| tool(&format!("get_some_thing_by_id_{n}"), description.clone()));
    let puppet = rig
        .puppet(json!({"tools": Vec::from_iter(tools), "pageSize": 1000}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    until("the list", async || {
        proxy.client().names().await.len() == 1000
    })
    .await;
    (proxy, puppet)
}

#[tokio::test]
async fn profiles_over_one_list_share_it_whatever_each_hides() {
    let rig = Rig::new();
    let (proxy, _puppet) = serve_long_list(&rig).await;
    let before = peak_mebibytes(&proxy);
    for number in 0..100 {
        let keys = json!({"denyTools": [format!("*_{number}")]});
        proxy
            .admin("PUT", &format!("/profiles/p{number}"), keys)
            .await;
        let client = proxy.client().profile(&format!("p{number}"));
        assert_eq!(client.names().await.len(), 999);
    }
    assert!(peak_mebibytes(&proxy) < before + 50);
}

#[tokio::test]
async fn tool_filters_are_not_kept() {
    let rig = Rig::new();
    let (proxy, _puppet) = serve_long_list(&rig).await;
    let before = peak_mebibytes(&proxy);
    for round in 0..16 {
        let globs = Vec::from_iter((0..300).map(|n| format!("*e*{}*t*", n + round)));
        let client = proxy.client().header("x-mcp-tools", &globs.join(","));
        assert!(client.names().await.is_empty());
    }
    assert!(peak_mebibytes(&proxy) < before + 30);
}

#[tokio::test]
async fn stored_results_expire_and_are_forgotten_without_being_loaded() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({"stateName": "s"})).await;
    let before = peak_mebibytes(&proxy);
    let file = rusqlite::Connection::open(rig.folder.join("state/state.db")).unwrap();
    file.busy_timeout(std::time::Duration::from_secs(60))
        .unwrap();
    file.execute_batch(
        r#"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 120)
        INSERT INTO calls SELECT NULL, 's', randomblob(40), '[null,"ann"]', x'00',
            iif(i % 2, 1, 9999999999999), zeroblob(1000000) FROM n"#,
    )
    .unwrap();
    let results = || {
        file.query_row("SELECT total(length(result)) FROM calls", [], |row| {
            row.get::<_, f64>(0)
        })
    };
    until("the sweep", async || results() == Ok(60e6)).await;
    proxy.admin("DELETE", "/users/ann", Value::Null).await;
    assert_eq!(results(), Ok(0.0));
    assert!(peak_mebibytes(&proxy) < before + 30);
}

#[tokio::test]
async fn results_that_wait_for_the_store_leave_other_users_their_room() {
    let limits = json!({"maxMessageBytes": 2_000_000, "maxBytesInFlight": 6_000_000});
    let Some(fleet) = Fleet::new(json!({}), limits).await else {
        return;
    };
    let [proxy] = fleet.start().await;
    let call = |number: usize| {
        let (ann, gate) = (proxy.user("ann"), number.to_string());
        async move {
            ann.call_with(
                "s__t",
                json!({"gate": gate, "bytes": 1_000_000}),
                key(&gate),
            )
            .await
        }
    };
    let calls = Vec::from_iter((0..8).map(|number| tokio::spawn(call(number))));
    fleet.puppet.until("tools/call", 8).await;
    fleet.database.stop();
    for (number, call) in calls.into_iter().enumerate() {
        fleet.puppet.open(&number.to_string());
        assert_eq!(call.await.unwrap().text().len(), 1_000_000);
    }
    proxy.until_metric("bytes_in_flight", 0.0).await;

    // The newest wait in memory, and the oldest have given way. None runs again.
    for is_back in [false, true] {
        if is_back {
            fleet.database.resume();
            let stored = || {
                fleet
                    .database
                    .sql("SELECT count(result) FROM mcp_sidecar_calls")
            };
            until("the results to be stored", async || stored() == "8").await;
        }
        assert_eq!(call(7).await.text().len(), 1_000_000);
        assert!(call(0).await.failure().ends_with("unknown"));
    }
    assert_eq!(fleet.puppet.count("tools/call"), 8);
}
