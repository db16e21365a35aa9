//! Many windows on one machine, and one background proxy.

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

#[tokio::test]
async fn a_keyed_call_opens_no_session_for_a_window_that_has_closed() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({"s": puppet.entry()}), json!({}));
    let mut window = laptop.window("a", &[]).await;
    window.names().await;
    let page = laptop.status().await["page"].as_str().unwrap().to_owned();
    let admin = async |method: reqwest::Method, path: &str| -> Value {
        let request = web().request(method, format!("{page}api/v1/{path}"));
        let response = request.bearer_auth(ADMIN_TOKEN).send().await.unwrap();
        serde_json::from_str(&response.text().await.unwrap()).unwrap()
    };
    let the_call = async || admin(reqwest::Method::GET, "calls").await[0].take();

    admin(reqwest::Method::POST, "servers/s/pause").await;
    let meta = json!({"mcp-sidecar/idempotencyKey": "k"});
    window
        .send("tools/call", json!({"name": "s__t", "_meta": meta}))
        .await;
    until("the call to wait", async || {
        admin(reqwest::Method::GET, "servers/s").await["queued"] == 1
    })
    .await;
    drop(window);
    until("the window to leave", async || {
        laptop.status().await["windows"] == json!([])
    })
    .await;
    admin(reqwest::Method::POST, "servers/s/resume").await;
    until("the call to end", async || {
        the_call().await["outcome"] == "not_sent"
    })
    .await;
    until("no process", async || puppet.running() == 0).await;
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn a_window_that_reads_nothing_stops_no_other() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let limits = json!({"maxBytesInFlight": 4 << 20, "maxMessageBytes": 2 << 20});
    laptop.configure(json!({"s": puppet.entry()}), limits);
    let mut stalled = laptop.window("a", &[]).await;
    for count in 1..=8 {
        let params = json!({"name": "s__t", "arguments": {"bytes": 1 << 20, "gate": "go"}});
        stalled.send("tools/call", params).await;
        puppet.until("tools/call", count).await;
    }
    puppet.open("go");
    until("a reply to be dropped", async || {
        laptop.status().await["failures"] != json!([])
    })
    .await;
    let mut other = laptop.window("b", &[]).await;
    assert_eq!(
        other
            .call("s__t", json!({"bytes": 100_000}))
            .await
            .text()
            .len(),
        100_000
    );
}

#[tokio::test]
async fn an_env_file_that_is_an_unanswered_pipe_holds_up_only_its_own_window() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let pipe = laptop.folder.join("secrets");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let piped = puppet.entry_with(json!({"envFile": pipe}));
    laptop.configure(json!({"piped": piped, "s": puppet.entry()}), json!({}));
    let others = async {
        until("the first window", async || {
            laptop.status().await["windows"][0].is_object()
        })
        .await;
        laptop.window("b", &["--server", "s"]).await.seen("t").await;
        laptop.configure(json!({"piped": piped, "added": puppet.entry()}), json!({}));
        laptop
            .window("b", &["--server", "added"])
            .await
            .seen("t")
            .await;
        std::fs::write(&pipe, "TOKEN=given").unwrap();
    };
    let (mut waiting, ()) = tokio::join!(laptop.window("a", &["--server", "piped"]), others);
    assert_eq!(waiting.seen("t").await["env"]["TOKEN"], "given");
    until("each window to have attached once", async || {
        laptop
            .run(&["logs"])
            .await
            .1
            .matches("has attached")
            .count()
            == 3
    })
    .await;
}
