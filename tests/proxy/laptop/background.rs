//! The background proxy's life, and the commands that reach it.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::rig::*;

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
        if era == Legacy {
            window.until_heard("notifications/tools/list_changed").await;
        }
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
    assert!(!cfg!(target_os = "linux") || session["memoryBytes"].as_u64() > Some(0));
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

#[tokio::test]
async fn the_proxy_survives_a_cleaner_of_its_folder() {
    let laptop = Laptop::new();
    laptop.configure(json!({}), json!({}));
    let _window = laptop.window("a", &[]).await;
    let pid = laptop.status().await["pid"].clone();
    std::fs::rename(laptop.folder.join("run"), laptop.folder.join("old")).unwrap();
    std::fs::remove_dir_all(laptop.folder.join("old")).unwrap();
    until("its files", async || laptop.status().await["pid"] == pid).await;
    let _second = laptop.window("b", &[]).await;
    until("its log", async || {
        laptop.run(&["logs"]).await.1.contains("/b")
    })
    .await;
}

#[tokio::test]
async fn stop_ends_a_frozen_proxy_and_its_servers() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"stubborn": true})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let server = window.seen("t").await["pid"].clone();
    let proxy = laptop.status().await["pid"].clone();
    signal(&proxy, Signal::STOP);
    assert_eq!(laptop.run(&["stop"]).await.0, 0);
    until_gone(&proxy).await;
    until_gone(&server).await;
}
