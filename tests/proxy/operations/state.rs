//! The state in SQLite, through a config's renaming and a file's upgrade.

use std::os::unix::fs::PermissionsExt;

use crate::rig::*;

const STATE_KEY: &str = "MCP_SIDECAR_STATE_KEY";

fn rename(rig: &Rig, from: &str, to: &str) {
    std::fs::rename(rig.folder.join(from), rig.folder.join(to)).unwrap();
}

/// Pins the server's tools under a config of this name.
async fn pin_under(rig: &Rig, name: &str, entry: &Value) {
    rig.write(name, json!({"mcpServers": {"s": entry}}));
    assert_eq!(rig.run(&["call", "--config", name, "s__t"]).await.0, 0);
}

#[tokio::test]
async fn a_renamed_config_keeps_its_pins_keys_and_secrets_but_only_with_the_state_key() {
    let mut rig = Rig::new();
    rig.env.push((STATE_KEY, "the-right-key-0123456789".into()));
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry_with(json!({"pin": true}))});
    let key = json!({"mcp-sidecar/idempotencyKey": "k"});
    let proxy = rig.serve(servers, json!({})).await;
    let first = proxy
        .client()
        .call_with("s__t", json!({}), key.clone())
        .await;
    proxy.put_secret("ann", "token", "value").await;
    proxy.stop(Signal::TERM).await;

    puppet.rescript(json!({"tools": ["t", "unapproved"]}));
    rename(&rig, "proxy-config.json", "renamed.json");
    let call_unapproved = ["call", "--config=renamed.json", "s__unapproved"];
    rig.env.push((STATE_KEY, "a-wrong-key-0123456789".into()));
    let (status, output) = rig.run(&call_unapproved).await;
    assert!(status == 2 && output.contains("not the key"), "{output}");
    rig.env.pop();
    let (status, output) = rig.run(&call_unapproved).await;
    assert!(status != 0 && output.contains("taken over"), "{output}");

    rename(&rig, "renamed.json", "proxy-config.json");
    let proxy = rig.start().await;
    let retry = proxy.client().call_with("s__t", json!({}), key).await;
    assert_eq!(
        (retry.seen(), puppet.count("tools/call")),
        (first.seen(), 1)
    );
    let secrets = proxy.admin("GET", "/users/ann/secrets", Value::Null).await;
    assert_eq!(secrets.1, json!(["token"]));
}

#[tokio::test]
async fn a_project_that_is_moved_keeps_its_pins() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"pin": true, "cwd": "${workspaceFolder}"}));
    rig.write("old/.cursor/mcp.json", json!({"mcpServers": {"s": entry}}));
    let call_in = async |folder: &str, tool: &str| {
        let mut call = rig.command(&[
            "call",
            "--config=.cursor/mcp.json",
            "--state-dir=../state",
            tool,
        ]);
        let output = call.current_dir(rig.folder.join(folder)).output().await;
        output.unwrap().status.success()
    };
    assert!(call_in("old", "s__t").await);

    puppet.rescript(json!({"tools": ["t", "unapproved"]}));
    rename(&rig, "old", "new");
    assert!(call_in("new", "s__t").await && !call_in("new", "s__unapproved").await);
}

#[tokio::test]
async fn a_state_is_no_orphan_while_its_config_exists_or_if_its_server_is_another() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"pin": true}));
    pin_under(&rig, "present.json", &entry).await;
    pin_under(
        &rig,
        "gone.json",
        &with(entry.clone(), json!({"env": {"A": "b"}})),
    )
    .await;
    std::fs::remove_file(rig.folder.join("gone.json")).unwrap();

    puppet.rescript(json!({"tools": ["t", "new"]}));
    rig.configure(json!({"s": entry}), json!({}));
    assert_eq!(rig.run(&["call", "s__new"]).await.0, 0);
}

#[tokio::test]
async fn with_several_orphans_the_proxy_stops_and_says_what_to_run() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"pin": true}));
    for name in ["a.json", "b.json"] {
        pin_under(&rig, name, &entry).await;
    }
    rename(&rig, "a.json", "proxy-config.json");
    std::fs::remove_file(rig.folder.join("b.json")).unwrap();
    puppet.rescript(json!({"tools": ["t", "unapproved"]}));

    let (status, output) = rig.run(&["call", "s__t"]).await;
    let commands = output
        .lines()
        .filter_map(|line| line.strip_prefix("  mcp-sidecar "));
    let commands: Vec<_> = commands.collect();
    assert_eq!((status, commands.len()), (2, 2), "{output}");

    let words: Vec<_> = commands[0].split(' ').collect();
    assert_eq!(rig.run(&words).await.0, 0);
    assert_eq!(rig.run(&["call", "s__t"]).await.0, 0);
    assert_ne!(rig.run(&["call", "s__unapproved"]).await.0, 0);
}

#[tokio::test]
async fn a_file_of_format_1_is_copied_whole_and_kept_unless_it_is_encrypted() {
    for is_encrypted in [false, true] {
        let mut rig = Rig::new();
        rig.env
            .extend(is_encrypted.then(|| (STATE_KEY, "a-key-0123456789abcdef".into())));
        rig.configure(json!({}), json!({"stateName": "mine"}));
        let config = rig.folder.join("proxy-config.json");
        let dump = include_str!("../../state/v1.sql").replace("CONFIG", config.to_str().unwrap());
        std::fs::create_dir(rig.folder.join("state")).unwrap();
        let open = |name: &str| rusqlite::Connection::open(rig.folder.join(name)).unwrap();
        open("state/state.db").execute_batch(&dump).unwrap();

        let (status, output) = rig.run(&["state", "copy"]).await;
        assert!(status == 0 && output.contains("Records: 5."), "{output}");
        assert!(rig.run(&["tools"]).await.1.contains("added"));

        let copy = rig.folder.join("state/state.db.format-1");
        assert_eq!(copy.exists(), !is_encrypted);
        if !is_encrypted {
            assert!(output.contains("state.db.format-1"), "{output}");
            assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            let query = "SELECT user_version, count(shelf) FROM pragma_user_version, records";
            let kept = open("state/state.db.format-1").query_row(query, [], |row| row.try_into());
            assert_eq!(kept, Ok((1, 4)));
        }
    }
}
