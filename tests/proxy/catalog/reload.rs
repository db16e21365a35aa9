//! Changing the config while the proxy runs.

use std::fs::File;
use std::os::unix::fs::symlink;

use crate::rig::*;

#[tokio::test]
async fn content_decides_through_symlinks_and_whatever_the_times_say() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let write = |folder: &str, name: &str| {
        rig.write(
            format!("{folder}/c.json"),
            json!({"mcpServers": {name: puppet.entry()}}),
        );
        File::open(rig.folder.join(folder).join("c.json"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
    };
    write("one", "a");
    symlink("one", rig.folder.join("..data")).unwrap();
    symlink("..data/c.json", rig.folder.join("proxy-config.json")).unwrap();
    let proxy = rig.start().await;
    write("one", "b");
    proxy.client().until_names(&["b__t"]).await;
    write("two", "c");
    symlink("two", rig.folder.join("..next")).unwrap();
    std::fs::rename(rig.folder.join("..next"), rig.folder.join("..data")).unwrap();
    proxy.client().until_names(&["c__t"]).await;
    assert!(!proxy.get("metrics").await.1.contains("server=\"a\""));
}

#[tokio::test]
async fn a_broken_or_deleted_file_changes_nothing() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let pid = proxy.client().pid("s__t").await;
    rig.configure(json!({}), json!({"maxSesions": 1}));
    until("a failed reload", async || {
        proxy.metric("config_reloads_total", "error").await == 1.0
    })
    .await;
    std::fs::remove_file(rig.folder.join("proxy-config.json")).unwrap();
    assert_eq!(proxy.admin("POST", "/reload", Value::Null).await.0, 400);
    assert_eq!(proxy.client().pid("s__t").await, pid);
}

#[tokio::test]
async fn only_a_changed_connection_restarts_and_its_calls_finish_first() {
    let rig = Rig::new();
    let (kept, changed) = (
        rig.puppet(json!({"tools": ["t", "u"]})).await,
        rig.puppet(json!({})).await,
    );
    let proxy = rig
        .serve(
            json!({"kept": kept.entry(), "changed": changed.entry()}),
            json!({}),
        )
        .await;
    let (pid, running) = (
        proxy.client().pid("kept__t").await,
        proxy
            .client()
            .start_call("changed__t", json!({"gate": "go"})),
    );
    changed.until("tools/call", 1).await;

    let cosmetic = json!({"prefix": "k", "denyTools": ["u"], "callTimeout": 9, "displayName": "K"});
    rig.configure(
        json!({"kept": kept.entry_with(cosmetic), "changed": changed.entry_with(json!({"env": {"V": 2}}))}),
        json!({}),
    );
    proxy.signal(Signal::HUP);
    proxy.client().until_names(&["k__t", "changed__t"]).await;
    assert_eq!(
        proxy.client().call("changed__t", json!({})).await.seen()["env"]["V"],
        "2"
    );
    changed.open("go");
    until_gone(&running.await.unwrap().seen()["pid"]).await;
    assert_eq!(
        (proxy.client().pid("k__t").await, kept.count("tools/list")),
        (pid, 1)
    );
}

#[tokio::test]
async fn after_a_secret_rotates_the_old_list_stands_until_the_new_one_is_in() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    rig.write("token", "one\n");
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"headers": {"X-Key": "${file:token}"}}))}),
            json!({}),
        )
        .await;
    proxy.client().names().await;
    puppet.rescript(json!({"tools": ["t", "new"], "gates": {"tools/list": "go"}}));
    std::fs::remove_file(rig.folder.join("token")).unwrap();
    proxy.reload().await;
    assert_eq!(
        proxy.client().call("s__t", json!({})).await.seen()["headers"]["x-key"],
        "one"
    );
    rig.write("token", "two\n");
    puppet.until("tools/list", 2).await;
    assert_eq!(proxy.client().names().await, ["s__t"]);
    let call = proxy.client().start_call("s__t", json!({}));
    puppet.open("go");
    assert_eq!(call.await.unwrap().seen()["headers"]["x-key"], "two");
    proxy.client().until_names(&["s__t", "s__new"]).await;
}

#[tokio::test]
async fn work_begun_under_an_old_entry_leaves_no_tool_session_or_cool_off() {
    for (step, would_fail) in [
        ("initialize", false),
        ("initialize", true),
        ("tools/list", false),
        ("tools/list", true),
    ] {
        let rig = Rig::new();
        let errors = if would_fail {
            json!({step: -32603})
        } else {
            json!({})
        };
        let old = rig
            .puppet(json!({"tools": ["old"], "gates": {step: "go"}, "errors": errors}))
            .await;
        let new = rig.puppet(json!({"tools": ["new"]})).await;
        let proxy = rig
            .serve(
                json!({"edited": old.entry(), "disabled": old.entry(), "deleted": old.entry()}),
                json!({}),
            )
            .await;
        old.until(step, 3).await;
        rig.configure(
            json!({"edited": new.entry(), "disabled": old.entry_with(json!({"enabled": false}))}),
            json!({}),
        );
        proxy.reload().await;
        old.open("go");
        until("the old processes to end", async || old.running() == 0).await;

        assert_eq!(proxy.client().names().await, ["edited__new"]);
        let servers = proxy.admin("GET", "/servers", Value::Null).await.1;
        let summary =
            |server: &Value| json!([server["state"], server["lastError"], server["sessions"]]);
        assert_eq!(
            servers
                .as_array()
                .unwrap()
                .iter()
                .map(summary)
                .collect::<Value>(),
            json!([["connected", null, 1], ["disabled", null, 0]])
        );
        assert_eq!(old.count("start"), 3);
    }
}

#[tokio::test]
async fn a_hundred_rewrites_fail_no_call_to_an_untouched_server_and_leave_no_process() {
    let rig = Rig::new();
    let (steady, churned) = (rig.puppet(json!({})).await, rig.puppet(json!({})).await);
    let proxy = rig
        .serve(json!({"steady": steady.entry()}), json!({}))
        .await;
    let (client, pid) = (proxy.client(), proxy.client().pid("steady__t").await);
    let calls = async {
        loop {
            let (untouched, _) = tokio::join!(
                client.pid("steady__t"),
                client.call("churned__t", json!({}))
            );
            assert_eq!(untouched, pid);
        }
    };
    let rewrites = async {
        for round in 0..100 {
            let settings = json!({"env": {"ROUND": round}, "enabled": round % 3 != 0});
            rig.configure(
                json!({"churned": churned.entry_with(settings), "steady": steady.entry()}),
                json!({"maxSessions": 10 + round}),
            );
            proxy.reload().await;
        }
    };
    tokio::select! {
        () = calls => {}
        () = rewrites => {}
    }
    until("the processes to end", async || churned.running() == 0).await;
    assert!(churned.count("start") > 0 && steady.count("tools/call") > 1);
    assert_eq!(
        (steady.count("start"), proxy.metric("sessions", "").await),
        (1, 1.0)
    );
}

#[tokio::test]
async fn a_call_that_outlives_its_server_leaves_no_series() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let call = proxy.client().start_call("s__t", json!({"gate": "go"}));
    puppet.until("tools/call", 1).await;
    rig.configure(json!({}), json!({}));
    proxy.reload().await;
    puppet.open("go");
    call.await.unwrap().seen();
    assert!(!proxy.get("metrics").await.1.contains(r#"server="s""#));
}
