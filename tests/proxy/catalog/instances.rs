//! A list is shown only where it is true: to the callers of its instance, or of its one session.

use crate::rig::*;

const TOOLS_CHANGED: &str = "notifications/tools/list_changed";

#[tokio::test]
async fn a_projects_lists_and_instructions_are_its_own_and_are_saved() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    for project in ["a", "b"] {
        let script = json!({"tools": [project], "instructions": format!("notes of {project}")});
        laptop.write(format!("{project}/puppet.json"), script);
    }
    for _ in ["started", "saved"] {
        for project in ["a", "b"] {
            let mut window = laptop.window(project, &["--server", "s"]).await;
            let instructions = &window.greeting["result"]["instructions"];
            assert_eq!(*instructions, format!("notes of {project}"));
            assert_eq!(window.names().await, [project]);
            assert_eq!(window.heard, [] as [Value; 0]);
        }
        let proxy = laptop.status().await["pid"].clone();
        assert_eq!(laptop.run(&["stop"]).await.0, 0);
        until_gone(&proxy).await;
        assert_eq!((puppet.count("start"), puppet.running()), (2, 0));
    }
}

#[tokio::test]
async fn each_variable_that_a_process_gets_makes_an_instance_unless_it_is_transient() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"inheritEnv": ["AWS_*", "TMUX_PANE"]}));
    laptop.configure(json!({"s": entry}), json!({}));
    let mut windows = Vec::new();
    for (name, starts) in [
        ("NOT_INHERITED", 1),
        ("OTHER", 1),
        ("TMUX_PANE", 1),
        ("AWS_PROFILE", 2),
    ] {
        let mut command = laptop.command_in("a", &["attach"]);
        let mut window = Window::open(command.env(name, "set"), Legacy).await;
        assert_eq!(
            (window.names().await.len(), puppet.count("start")),
            (1, starts)
        );
        windows.push(window);
    }
    assert_eq!(windows[2].seen("s__t").await["env"]["TMUX_PANE"], "set");
    assert_eq!(
        windows[0].seen("s__t").await["env"]["TMUX_PANE"],
        Value::Null
    );
}

/// The puppet ignores its further arguments, so they can stand for a script and for data.
fn with_files(puppet: &Puppet, rig: &Rig) -> Value {
    let mut entry = puppet.entry();
    for file in ["server.py", "data.db"] {
        rig.write(file, "");
        entry["args"]
            .as_array_mut()
            .unwrap()
            .push(json!(rig.folder.join(file)));
    }
    entry
}

#[tokio::test]
async fn an_edited_script_is_listed_again_and_a_running_process_keeps_its_tools() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"tools": ["t", "old"]})).await;
    laptop.configure(json!({"s": with_files(&puppet, &laptop)}), json!({}));
    let window = async || laptop.window("a", &["--server", "s"]).await;
    let mut running = window().await;
    let pid = running.seen("t").await["pid"].clone();
    let mut idle = window().await;

    laptop.write("data.db", "a row");
    assert_eq!(
        (window().await.names().await.len(), puppet.count("start")),
        (2, 1)
    );

    puppet.rescript(json!({"tools": ["t", "new"]}));
    laptop.write("server.py", "edited");
    assert_eq!(window().await.names().await, ["t", "new"]);
    until("the idle window to list it too", async || {
        idle.names().await == ["t", "new"]
    })
    .await;

    // The first window's process is asked for its own list.
    puppet.rescript(json!({"tools": ["t", "old"]}));
    assert_eq!(running.names().await, ["t", "old"]);
    assert_eq!(running.seen("old").await["pid"], pid);
    assert_eq!(idle.names().await, ["t", "new"]);
}

#[tokio::test]
async fn a_saved_list_is_void_once_its_script_has_changed() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": with_files(&puppet, &rig)}), json!({}))
        .await;
    proxy.client().names().await;
    proxy.stop(Signal::TERM).await;

    puppet.rescript(json!({"tools": ["second"]}));
    rig.write("server.py", "edited");
    let proxy = rig.start().await;
    assert_eq!(proxy.client().names().await, ["s__second"]);

    puppet.rescript(json!({"tools": ["third"]}));
    rig.write("server.py", "edited again");
    proxy.client().until_names(&["s__third"]).await;
}

#[tokio::test]
async fn a_workspaces_lists_are_its_own_and_the_empty_ones_serve_until_it_has_run() {
    for env in [json!({}), json!({"WHO": "${caller:user}"})] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        rig.write("w/ann/1/puppet.json", json!({"tools": ["t", "falcon"]}));
        let servers = json!({"s": puppet.entry_with(json!({"env": env}))});
        let proxy = rig
            .serve(servers, json!({"workspaces": {"root": "w"}}))
            .await;
        let ann = |thread| proxy.user("ann").header("x-mcp-thread", thread);
        for thread in ["1", "2"] {
            assert_eq!(ann(thread).names().await, ["s__t"]);
        }
        assert_eq!(puppet.count("start"), 1);

        let pid = ann("1").pid("s__t").await;
        proxy
            .admin("DELETE", "/sessions?thread=1", Value::Null)
            .await;
        until_gone(&pid).await;
        assert_eq!(ann("1").names().await, ["s__t", "s__falcon"]);
        assert_eq!(ann("2").names().await, ["s__t"]);
        assert_eq!(puppet.count("start"), 2);

        proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
        assert_eq!(ann("1").names().await, ["s__t", "s__falcon"]);

        proxy.stop(Signal::TERM).await;
        let proxy = rig.start().await;
        let thread = proxy.user("ann").header("x-mcp-thread", "1");
        thread.pid("s__falcon").await;
    }
}

#[tokio::test]
async fn what_a_window_lists_for_its_capabilities_is_not_shown_to_another_kind_of_client() {
    let laptop = Laptop::new();
    let script = json!({"tools": ["t", "plain"], "samplingTools": ["t", "sample"]});
    let puppet = laptop.puppet(script).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let mut first = laptop.window("a", &[]).await;
    first.seen("s__t").await;

    let mut plain = laptop.window("a", &[]).await;
    assert_eq!(plain.names().await, ["s__t", "s__plain"]);
    let mut attach = laptop.command_in("a", &["attach"]);
    let mut capable = Window::declaring(json!({"sampling": {}}), &mut attach, Legacy).await;
    assert_eq!(capable.names().await, ["s__t", "s__sample"]);
    capable.seen("s__sample").await;
}

#[tokio::test]
async fn a_stream_that_was_opened_with_an_earlier_token_still_hears_of_new_tools() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"transport": "http"})).await;
    let entry = puppet.entry_with(json!({"headers": {"Authorization": "${header:X-Token}"}}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let [old, new] = ["old", "new"].map(|token| proxy.user("ann").header("x-token", token));
    old.pid("s__t").await;
    let _stream = old.listen(json!({})).await;
    new.pid("s__t").await;

    puppet.rescript(json!({"tools": ["t", "more"]}));
    new.call("s__t", json!({"announce": TOOLS_CHANGED})).await;
    until("list_changed", async || {
        !old.heard(TOOLS_CHANGED).is_empty()
    })
    .await;
    assert_eq!(puppet.count("initialize"), 1);
}

#[tokio::test]
async fn tools_that_a_session_switches_on_are_its_scopes_alone_and_end_with_it() {
    for thread in ["default", "mine"] {
        let rig = Rig::new();
        let puppet = rig.puppet(json!({})).await;
        let entry = puppet.entry_with(json!({"denyTools": ["denied"]}));
        let proxy = rig.serve(json!({"s": entry}), json!({})).await;
        let (own, other) = (proxy.thread(thread), proxy.thread("other"));
        own.pid("s__t").await;
        let _streams = [own.listen(json!({})).await, other.listen(json!({})).await];

        puppet.rescript(json!({"tools": ["t", "more", "denied"]}));
        own.call("s__t", json!({"announce": TOOLS_CHANGED})).await;
        own.pid("s__more").await;
        assert_eq!(own.call("s__denied", json!({})).await.code(), -32602);
        until("list_changed", async || own.heard(TOOLS_CHANGED).len() == 1).await;
        assert_eq!(own.names().await, ["s__t", "s__more"]);
        assert_eq!(other.names().await, ["s__t"]);
        assert_eq!(other.call("s__more", json!({})).await.code(), -32602);

        proxy.admin("DELETE", "/sessions", Value::Null).await;
        until("list_changed", async || own.heard(TOOLS_CHANGED).len() == 2).await;
        assert_eq!(own.names().await, ["s__t"]);
        assert!(other.heard(TOOLS_CHANGED).is_empty());
    }
}

#[tokio::test]
async fn a_sessions_own_tool_is_withheld_by_pins_until_it_is_approved() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"pin": true}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.thread("1");
    client.pid("s__t").await;
    puppet.rescript(json!({"tools": ["t", "more"]}));
    client
        .call("s__t", json!({"announce": TOOLS_CHANGED}))
        .await;
    assert_eq!(client.call("s__more", json!({})).await.code(), -32602);

    let approved = proxy.admin("POST", "/servers/s/approve", Value::Null).await;
    assert_eq!(approved.1, json!({"approved": ["more"]}));
    client.pid("s__more").await;
}

#[tokio::test]
async fn a_refresh_reaches_every_instance_and_session_of_a_server() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"env": {"WHO": "${caller:user}"}}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let users = ["ann", "bob"].map(|name| proxy.user(name));
    for user in &users {
        user.pid("s__t").await;
    }
    proxy
        .admin("DELETE", "/sessions?user=bob", Value::Null)
        .await;

    puppet.rescript(json!({"tools": ["new"]}));
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    for user in &users {
        assert_eq!(user.names().await, ["s__new"]);
    }
}

#[tokio::test]
async fn a_forwarded_header_makes_no_instance() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "accepts": ["ann"]}))
        .await;
    let entry = puppet.entry_with(json!({"forwardHeaders": ["Authorization"]}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let refused = proxy
        .client()
        .header("authorization", "ann")
        .call("s__t", json!({}))
        .await;
    assert_eq!(refused.failure(), "MCP_AUTH_REQUIRED not_sent");
    assert!(refused.text().contains("${header:NAME}"));
}
