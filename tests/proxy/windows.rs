//! Many windows on one machine, and one background proxy.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::rig::*;

#[tokio::test]
async fn each_window_has_its_own_folder_variables_and_processes_which_end_with_it() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let env = json!({"PROJECT": "${workspaceFolder}", "TOKEN": "${TOKEN}"});
    laptop.configure(
        json!({"s": puppet.entry_with(json!({"env": env, "inheritEnv": ["EXTRA"]}))}),
        json!({}),
    );
    let mut windows = Vec::new();
    for (project, era) in [("a", Legacy), ("b", Modern)] {
        let mut command = laptop.command_in(project, &["attach"]);
        command.envs(["TOKEN", "EXTRA", "PRIVATE"].map(|name| (name, format!("MARKER-{project}"))));
        let mut window = Window::open(&mut command, era).await;
        let seen = window.seen("s__t").await;
        let (folder, marker) = (
            json!(laptop.project(project)),
            json!(format!("MARKER-{project}")),
        );
        assert_eq!([&seen["cwd"], &seen["env"]["PROJECT"]], [&folder; 2]);
        assert_eq!(
            ["TOKEN", "EXTRA", "PRIVATE"].map(|name| &seen["env"][name]),
            [&marker, &marker, &Value::Null]
        );
        windows.push((window, seen["pid"].clone()));
    }
    let lacking = laptop.window("c", &["--server", "s"]).await.greeting;
    assert!(
        lacking["error"]["message"]
            .as_str()
            .unwrap()
            .contains("TOKEN is not set"),
        "{lacking}"
    );

    let (mut first, first_pid) = windows.remove(0);
    first
        .send(
            "tools/call",
            json!({"name": "s__t", "arguments": {"gate": "never"}}),
        )
        .await;
    puppet.until("tools/call", 3).await;
    drop(first);
    until_gone(&first_pid).await;
    let (mut second, second_pid) = windows.remove(0);
    assert_eq!(second.seen("s__t").await["pid"], second_pid);
    for command in ["status", "logs"] {
        let (status, output) = laptop.run(&[command]).await;
        assert!(
            status == 0 && output.contains("/b") && !output.contains("MARKER"),
            "{output}"
        );
    }
}

#[tokio::test]
async fn a_saved_list_serves_every_folder_and_only_a_named_variable_splits_it() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"resources": ["note://a"]})).await;
    let env = json!({"PROJECT": "${workspaceFolder}", "MODE": "${MODE:-plain}"});
    laptop.configure(
        json!({"s": puppet.entry_with(json!({"env": env}))}),
        json!({"exitAfter": "1ms"}),
    );
    let first = laptop.window("a", &[]).await;
    let proxy = laptop.status().await["pid"].clone();
    drop(first);
    until_gone(&proxy).await;
    assert_eq!((puppet.count("start"), puppet.running()), (1, 0));

    let mut command = laptop.command_in("b", &["attach"]);
    let mut second = Window::open(command.env("UNNAMED", "other"), Modern).await;
    assert_eq!(second.names().await, ["s__t"]);
    assert!(
        second
            .request("resources/list", json!({}))
            .await
            .raw
            .contains("note://a")
    );
    assert_eq!(puppet.count("start"), 1);
    second.seen("s__t").await;
    puppet.until("tools/list", 2).await;
    assert_eq!(puppet.count("start"), 2);

    puppet.rescript(json!({"tools": ["t", "more"]}));
    let mut third = Window::open(command.env("MODE", "rich"), Modern).await;
    assert_eq!(third.names().await, ["s__t", "s__more"]);
    assert_eq!(second.names().await, ["s__t"]);
}

#[tokio::test]
async fn isolation_decides_which_windows_share_a_process_and_where_it_runs() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let entry = |isolation| puppet.entry_with(json!({"isolation": isolation}));
    let only_in_b = puppet.entry_with(json!({"projects": [laptop.project("b")]}));
    laptop.configure(
        json!({"project": entry("project"), "shared": entry("shared"), "local": only_in_b}),
        json!({}),
    );
    let mut windows = join_all(["a", "a", "b"].map(|project| laptop.window(project, &[]))).await;
    let [project, shared] = ["project__t", "shared__t"].map(String::from);
    let mut seen = Vec::new();
    for window in &mut windows {
        let roots = window
            .call(&project, json!({"ask": {"method": "roots/list"}}))
            .await
            .seen();
        seen.push((roots, window.seen(&shared).await));
    }
    assert!(seen[0].0["pid"] == seen[1].0["pid"] && seen[0].0["pid"] != seen[2].0["pid"]);
    assert_eq!(
        seen[2].0["answer"]["result"]["roots"][0]["uri"],
        format!("file://{}", laptop.project("b").display())
    );
    assert!(
        seen.iter()
            .all(|(_, shared)| shared["pid"] == seen[0].1["pid"])
    );
    assert_eq!(seen[0].1["cwd"], json!(laptop.config().parent()));
    assert_eq!(
        [
            windows[0].names().await.len(),
            windows[2].names().await.len()
        ],
        [2, 3]
    );

    windows.remove(0);
    until("the window to leave", async || {
        laptop.status().await["windows"].as_array().unwrap().len() == 2
    })
    .await;
    assert_eq!(windows[0].seen(&project).await["pid"], seen[0].0["pid"]);
    windows.remove(0);
    until_gone(&seen[0].0["pid"]).await;
    assert!(is_alive(&seen[0].1["pid"]));
}

#[tokio::test]
async fn a_list_that_one_windows_session_changes_is_that_windows_alone() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let (mut one, mut other) = (
        laptop.window("a", &["--server", "s"]).await,
        laptop.window("a", &["--server", "s"]).await,
    );
    one.seen("t").await;
    // A new process is listed for everyone, so the change must come after that.
    one.until_heard("notifications/resources/list_changed")
        .await;
    puppet.until("resources/list", 2).await;

    puppet.rescript(json!({"tools": ["t", "new"]}));
    one.call("t", json!({"announce": "notifications/tools/list_changed"}))
        .await;
    one.until_heard("notifications/tools/list_changed").await;
    assert_eq!((one.names().await.len(), other.names().await.len()), (2, 1));
    one.seen("new").await;
}

#[tokio::test]
async fn each_new_process_is_listed_and_a_running_one_keeps_its_tools() {
    let laptop = Laptop::new();
    let puppet = laptop
        .puppet(json!({"tools": ["t", "old"], "resources": ["note://a"]}))
        .await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let mut first = laptop.window("a", &["--server", "s"]).await;
    first.seen("t").await;
    first
        .until_heard("notifications/resources/list_changed")
        .await;
    puppet.until("resources/list", 2).await;

    puppet.rescript(json!({"tools": ["t", "new"]}));
    let mut second = laptop.window("b", &["--server", "s"]).await;
    assert_eq!(second.names().await, ["t", "old"]);
    second.seen("t").await;
    second.until_heard("notifications/tools/list_changed").await;
    assert_eq!(second.names().await, ["t", "new"]);

    // The first window's process is asked for its own list.
    puppet.rescript(json!({"tools": ["t", "old"]}));
    assert_eq!(first.names().await, ["t", "old"]);
    assert_eq!(second.names().await, ["t", "new"]);
}

#[tokio::test]
async fn status_says_that_the_config_is_rejected_until_it_is_mended() {
    let laptop = Laptop::new();
    laptop.configure(json!({}), json!({}));
    let _window = laptop.window("a", &[]).await;
    laptop.write(laptop.config(), "{");
    until("the error", async || {
        laptop.run(&["status"]).await.1.contains("config.json:1:")
    })
    .await;
    laptop.configure(json!({}), json!({}));
    until("the mending", async || {
        laptop.status().await["configError"].is_null()
    })
    .await;
}

#[tokio::test]
async fn twenty_windows_at_once_start_one_proxy_that_only_its_user_can_use() {
    let laptop = Laptop::new();
    laptop.configure(
        json!({"s": laptop.puppet(json!({})).await.entry()}),
        json!({}),
    );
    laptop.write(
        "a/proxy-config.json",
        json!({"mcpServers": {"planted": {"command": "true"}}}),
    );
    let mut windows = join_all((0..20).map(|_| laptop.window("a", &[]))).await;
    assert_eq!(windows[19].names().await, ["s__t"]);
    assert_eq!(
        laptop.status().await["windows"].as_array().unwrap().len(),
        20
    );
    assert_eq!(
        laptop
            .run(&["logs"])
            .await
            .1
            .matches("is listening")
            .count(),
        1
    );

    let place = std::fs::read_dir(laptop.folder.join("run"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    std::fs::write(place.join("token"), "a guess").unwrap();
    assert_eq!(laptop.run(&["status"]).await.0, 1);
    let log = std::fs::read_to_string(place.join("log")).unwrap();
    signal(
        &log.split("pid=")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .parse()
            .unwrap(),
        Signal::TERM,
    );

    std::process::Command::new("chmod")
        .arg("777")
        .arg(laptop.folder.join("run"))
        .status()
        .unwrap();
    let (status, output) = laptop.run(&["attach"]).await;
    assert!(status == 1 && output.contains("0700"), "{output}");
}

#[tokio::test]
async fn a_window_outlives_its_proxy_and_no_call_runs_twice() {
    for era in ERAS {
        let laptop = Laptop::new();
        let puppet = laptop.puppet(json!({})).await;
        laptop.configure(json!({"s": puppet.entry()}), json!({}));
        let mut window = Window::open(&mut laptop.command_in("a", &["attach"]), era).await;
        if era == Modern {
            window
                .send(
                    "subscriptions/listen",
                    json!({"notifications": {"toolsListChanged": true}}),
                )
                .await;
        }
        window
            .send(
                "tools/call",
                json!({"name": "s__t", "arguments": {"gate": "never"}}),
            )
            .await;
        puppet.until("tools/call", 1).await;
        signal(&laptop.status().await["pid"], Signal::KILL);
        assert_eq!(
            window.reply().await.failure(),
            "MCP_CONNECTION_CLOSED unknown"
        );

        std::fs::write(laptop.config(), "{").unwrap();
        let refused = window.call("s__t", json!({})).await;
        assert!(
            refused.failure() == "MCP_SERVER_UNAVAILABLE not_sent"
                && refused.text().contains("not valid JSON")
        );

        laptop.configure(json!({"s": puppet.entry()}), json!({}));
        assert_eq!(window.seen("s__t").await["cwd"], json!(laptop.project("a")));
        assert_eq!(puppet.count("tools/call"), 2);
        window.heard.clear();
        laptop.configure(
            json!({"s": puppet.entry(), "added": puppet.entry()}),
            json!({}),
        );
        window.until_heard("notifications/tools/list_changed").await;
    }
}

#[tokio::test]
async fn a_newer_binary_replaces_only_an_idle_proxy() {
    let laptop = Laptop::new();
    laptop.configure(json!({}), json!({}));
    let newer = laptop.folder.join("newer");
    // Another test's fork could hold a copy that this process writes open, and keep it from running.
    std::process::Command::new("cp")
        .arg(env!("CARGO_BIN_EXE_mcp-sidecar"))
        .arg(&newer)
        .status()
        .unwrap();
    let attach_newer = async || {
        let own = laptop.command(&[]);
        let variables = own
            .as_std()
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        let mut command = tokio::process::Command::new(&newer);
        Window::open(
            command
                .arg("attach")
                .env_clear()
                .envs(variables)
                .kill_on_drop(true),
            Legacy,
        )
        .await
    };
    let mut pids = HashSet::new();
    let windows = (laptop.window("a", &[]).await, attach_newer().await);
    pids.insert(laptop.status().await["pid"].clone());
    assert_eq!(
        laptop.status().await["windows"].as_array().unwrap().len(),
        2
    );

    drop(windows);
    until("the windows to leave", async || {
        laptop.status().await["windows"] == json!([])
    })
    .await;
    let _window = attach_newer().await;
    assert!(pids.insert(laptop.status().await["pid"].clone()));
}

#[tokio::test]
async fn commands_use_the_live_sessions_and_stop_ends_everything() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    assert!(
        laptop
            .run(&["attach"])
            .await
            .1
            .contains("mcp-sidecar import")
    );
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    assert_eq!(
        [
            laptop.run(&["status"]).await.0,
            laptop.run(&["tools", "--running"]).await.0
        ],
        [1, 1]
    );
    for flags in [
        ["attach", "--server=nothing"],
        ["attach", "--profile=nothing"],
    ] {
        let (status, output) = laptop.run(&flags).await;
        assert!(status == 2 && output.contains("\"nothing\""), "{output}");
    }

    let mut window = laptop.window("a", &["--server", "s"]).await;
    let pid = window.seen("t").await["pid"].clone();
    let run_in = async |project, args: &[&str]| {
        String::from_utf8(
            laptop
                .command_in(project, args)
                .output()
                .await
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    let own_pid = format!(r#""pid":{pid},"#);
    assert!(
        run_in("a", &["call", "--running", "s__t"])
            .await
            .contains(&own_pid)
    );
    assert!(
        !run_in("b", &["call", "--running", "s__t"])
            .await
            .contains(&own_pid)
    );
    assert!(run_in("a", &["tools", "--running"]).await.contains("s__t"));

    let status = laptop.status().await;
    let session = status["sessions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|session| session["pid"] == pid)
        .unwrap();
    assert_eq!(session["window"], window.process.id().unwrap());
    assert!(!cfg!(target_os = "linux") || session["residentBytes"].as_u64() > Some(0));
    let page = status["page"].as_str().unwrap();
    let listing = web()
        .get(format!("{page}api/v1/servers"))
        .bearer_auth(ADMIN_TOKEN)
        .send();
    assert!(
        listing
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
            .contains(r#""name":"s""#)
    );
    assert_eq!(
        web()
            .post(format!("{page}mcp"))
            .send()
            .await
            .unwrap()
            .status(),
        404
    );

    assert_eq!(laptop.run(&["stop"]).await.0, 0);
    assert!(!is_alive(&pid) && laptop.status().await.is_null());
    assert_ne!(window.seen("t").await["pid"], pid);
    drop(window.process.stdin.take());
    assert!(window.process.wait().await.unwrap().success());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_sandboxed_server_has_its_project_but_not_the_proxys_socket_or_the_home_folder() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let in_window = with(
        puppet.sandboxed(json!({})),
        json!({"cwd": "${workspaceFolder}"}),
    );
    laptop.configure(
        json!({"s": puppet.sandboxed(json!({})), "cwd": in_window}),
        json!({}),
    );
    laptop.write("private", "text");
    for (project, may_write) in [("a", true), (".", false)] {
        let mut window = laptop.window(project, &[]).await;
        let place = std::fs::read_dir(laptop.folder.join("run"))
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let reach = json!([
            ["write", laptop.project(project).join("new")],
            ["read", place.join("token")],
            ["read", laptop.folder.join("private")]
        ]);
        for tool in ["s__t", "cwd__t"] {
            let seen = window.call(tool, json!({"reach": reach})).await.seen();
            assert_eq!(seen["reached"], json!([may_write, false, false]), "{tool}");
        }
    }
}

#[tokio::test]
async fn without_a_window_the_folder_is_never_the_whole_home() {
    let rig = Rig::new();
    rig.write(
        ".cursor/mcp.json",
        json!({"mcpServers": {"s": {"command": "x", "args": ["${workspaceFolder}"]}}}),
    );
    rig.write("project/README", "");
    let mut check = rig.command(&["check", "--json", "--config=../.cursor/mcp.json"]);
    let report: Value = serde_json::from_slice(
        &check
            .current_dir(rig.folder.join("project"))
            .output()
            .await
            .unwrap()
            .stdout,
    )
    .unwrap();
    assert_eq!(
        report["servers"][0]["args"],
        json!([rig.folder.join("project")])
    );
}
