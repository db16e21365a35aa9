//! A command that `attach` stands in for runs as if its client had started it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use tokio::io::AsyncReadExt;

use crate::rig::*;

#[tokio::test]
async fn it_is_its_shims_child_and_gets_every_word_and_variable_as_it_is() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let words = ["$HOME", "${UNSET}", "~/x", "a b", "", "--", "{env:X}"];
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    command.args(words).env("PASSWORD", "pa$$${word}");
    let mut window = Window::open(&mut command, Legacy).await;
    let seen = window.seen("t").await;

    let start = &puppet.events("start")[0];
    assert_eq!(start["parent"], window.process.id().unwrap());
    assert_eq!(start["args"].as_array().unwrap()[2..], words);
    assert_eq!(seen["cwd"], json!(laptop.project("a")));
    let given = command.as_std().get_envs();
    let given = given.map(|(name, value)| (name.to_str().unwrap(), value.unwrap().to_str()));
    assert_eq!(seen["env"], given.collect::<Value>());
    assert!(!laptop.config().exists());
}

#[tokio::test]
async fn a_window_keeps_the_process_that_it_has_listed_and_the_next_starts_none() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut first = laptop.wrap(&puppet, &[]).await;
    first.names().await;
    let mut idle = Vec::new();
    for run in 0..10 {
        let mut command = laptop.wrapping(&puppet, "a", &[]);
        let path = format!("{}:/tmp/codex-arg0{run}", std::env::var("PATH").unwrap());
        command.env("CLAUDE_CODE_SESSION_ID", run.to_string());
        let mut window = Window::open(command.env("PATH", path), Legacy).await;
        assert_eq!(window.names().await, ["t"]);
        idle.push(window);
    }
    assert_eq!(
        first.seen("t").await["pid"],
        puppet.events("start")[0]["pid"]
    );
    assert_eq!(puppet.count("start"), 1);
    assert_eq!(
        idle[7].seen("t").await["env"]["CLAUDE_CODE_SESSION_ID"],
        "7"
    );
}

#[tokio::test]
async fn only_windows_of_one_instance_share() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let (mut windows, mut pids) = (Vec::new(), Vec::new());
    for (project, profile) in [
        ("a", "prod"),
        ("a", "prod"),
        ("a", "staging"),
        ("b", "prod"),
    ] {
        let mut command = laptop.wrapping(&puppet, project, &["--share"]);
        let mut window = Window::open(command.env("AWS_PROFILE", profile), Legacy).await;
        let seen = window.seen("t").await;
        assert_eq!(seen["env"]["AWS_PROFILE"], profile);
        pids.push(seen["pid"].clone());
        windows.push(window);
    }
    assert_eq!((&pids[0], puppet.count("start")), (&pids[1], 3));
    windows.remove(0);
    assert_eq!(windows[0].seen("t").await["pid"], pids[0]);
    windows.remove(0);
    until_gone(&pids[0]).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_window_that_is_more_restricted_than_the_proxy_starts_even_a_shared_server_itself() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut first = laptop.wrap(&puppet, &["--share"]).await;
    first.seen("t").await;
    // Only what this thread starts is affected.
    rustix::thread::set_no_new_privs(true).unwrap();
    let mut confined = laptop.wrap(&puppet, &["--share"]).await;
    confined.seen("t").await;
    let parents = Vec::from_iter(puppet.events("start").iter().map(|it| it["parent"].clone()));
    assert_eq!(
        parents,
        [
            laptop.status().await["pid"].take(),
            json!(confined.process.id())
        ]
    );
}

#[tokio::test]
async fn the_configs_defaults_hooks_and_profile_apply_but_the_clients_values_win() {
    let laptop = Laptop::new();
    let puppet = laptop
        .puppet(json!({"tools": ["t", "denied", "hidden", "hooked"]}))
        .await;
    let hook = service(|_, _| (200, json!({"allow": false}))).await;
    let defaults = json!({"denyTools": ["denied"], "env": {"OWN": "default", "MORE": "default"}});
    let sidecar = json!({
        "defaults": defaults,
        "profiles": {"default": {"denyTools": ["s__hidden"]}, "other": {"servers": ["x"]}},
        "hooks": [{"url": hook, "tools": ["s__hooked"]}],
    });
    laptop.write(laptop.config(), json!({"sidecar": sidecar}));
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    let mut window = Window::open(command.env("OWN", "client"), Legacy).await;
    assert_eq!(window.names().await, ["t", "hooked"]);
    let env = &window.seen("t").await["env"];
    assert_eq!([&env["OWN"], &env["MORE"]], ["client", "default"]);
    assert_eq!(
        window.call("hooked", json!({})).await.failure(),
        "MCP_DENIED not_sent"
    );

    let mut excluded = laptop.wrapping(&puppet, "a", &["--profile", "other"]);
    assert_eq!(excluded.output().await.unwrap().status.code(), Some(2));
}

#[tokio::test]
async fn its_family_ends_with_its_window_however_that_ends() {
    for is_killed in [false, true] {
        let laptop = Laptop::new();
        let puppet = laptop.puppet(json!({"stubborn": true})).await;
        let mut window = laptop.wrap(&puppet, &[]).await;
        let seen = window
            .call("t", json!({"fork": true, "browser": 1}))
            .await
            .seen();
        match is_killed {
            true => window.process.kill().await.unwrap(),
            false => {
                drop(window.process.stdin.take());
                assert!(window.process.wait().await.unwrap().success());
            }
        }
        until_gone(&seen["pid"]).await;
        until_gone(&seen["child"]).await;
        assert!(is_alive(&seen["browser"]));
        signal(&seen["browser"], Signal::KILL);
    }
}

#[tokio::test]
async fn a_signal_to_the_shim_is_the_servers_to_answer() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"notesInterrupt": true})).await;
    let mut running = laptop.wrap(&puppet, &[]).await;
    let pid = running.seen("t").await["pid"].clone();
    signal(&json!(running.process.id()), Signal::INT);
    puppet.until("interrupt", 1).await;
    assert_eq!(running.seen("t").await["pid"], pid);

    let mut leading = laptop.wrapping(&puppet, "a", &[]);
    let mut leader = Window::open(leading.process_group(0), Legacy).await;
    leader.seen("t").await;
    for mut window in [laptop.wrap(&puppet, &[]).await, running, leader] {
        signal(&json!(window.process.id()), Signal::TERM);
        let status = window.process.wait().await.unwrap();
        assert_eq!(status.signal(), Some(Signal::TERM.as_raw()));
    }
    assert!(!is_alive(&pid));
}

#[tokio::test]
async fn it_ends_with_its_proxy_and_the_next_call_is_told_so() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"stubborn": true})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let pid = window.seen("t").await["pid"].clone();
    signal(&laptop.status().await["pid"], Signal::KILL);
    until_gone(&pid).await;
    puppet.rescript(json!({"stubborn": false}));
    assert_eq!(window.call("t", json!({})).await.reset(), "notice");
    assert_eq!(
        puppet.events("start")[1]["parent"],
        window.process.id().unwrap()
    );
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why_to_its_client_and_in_the_status() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({"dieShowing": "DSN"})).await;
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    command.env("DSN", "MARKER-secret").stderr(Stdio::piped());
    let mut window = Window::open(&mut command, Legacy).await;
    let error = window.greeting["error"]["message"].as_str().unwrap();
    assert!(error.contains(r#"fatal: DSN is Ok("***")"#), "{error}");

    drop(window.process.stdin.take());
    let (mut stderr, mut text) = (window.process.stderr.take().unwrap(), String::new());
    stderr.read_to_string(&mut text).await.unwrap();
    assert!(
        text.contains(r#"fatal: DSN is Ok("MARKER-secret")"#),
        "{text}"
    );

    until("the window to leave", async || {
        laptop.status().await["windows"] == json!([])
    })
    .await;
    let (_, status) = laptop.run(&["status"]).await;
    let heading = format!("test in {}", laptop.project("a").display());
    for part in [&heading, "failing", "fatal: DSN"] {
        assert!(status.contains(part), "{status}");
    }
    let all = [
        status,
        laptop.status().await.to_string(),
        laptop.run(&["logs"]).await.1,
    ]
    .concat();
    assert!(
        !all.contains("MARKER") && !all.contains(ADMIN_TOKEN),
        "{all}"
    );

    puppet.rescript(json!({"dieShowing": null}));
    let mut window = Window::open(&mut command, Legacy).await;
    window.seen("t").await;
    assert!(!laptop.run(&["status"]).await.1.contains("failing"));
}

#[tokio::test]
async fn a_crash_between_calls_shows_in_the_status() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    signal(&window.seen("t").await["pid"], Signal::KILL);
    let server = async || laptop.status().await["servers"][0].take();
    until("the crash", async || server().await["state"] == "failing").await;
    window.seen("t").await;
    let server = server().await;
    assert_eq!(
        [&server["state"], &server["crashes"]],
        [&json!("connected"), &json!(1)]
    );
    assert!(server["lastError"].as_str().unwrap().contains("SIGKILL"));
}

#[tokio::test]
async fn the_status_says_when_pins_withhold_tools() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    laptop.configure(json!({}), json!({"defaults": {"pin": true}}));
    laptop.wrap(&puppet, &[]).await.names().await;
    puppet.rescript(json!({"tools": ["t", "new"]}));
    let mut window = Window::open(&mut laptop.wrapping(&puppet, "b", &[]), Legacy).await;
    assert_eq!(window.names().await, ["t"]);
    assert!(
        laptop
            .run(&["status"])
            .await
            .1
            .contains("1 of its tools wait")
    );
}

#[tokio::test]
async fn commands_reach_what_the_windows_in_their_folder_have_wrapped() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let own_pid = format!(r#""pid":{},"#, window.seen("t").await["pid"]);
    for (project, is_served) in [("a", true), ("b", false)] {
        for (args, sign) in [(&["tools"][..], "s__t"), (&["call", "s__t"], &own_pid)] {
            let output = laptop
                .command_in(project, args)
                .arg("--running")
                .output()
                .await;
            let output = String::from_utf8(output.unwrap().stdout).unwrap();
            assert_eq!(output.contains(sign), is_served, "{output}");
        }
    }
}

#[tokio::test]
async fn where_the_proxy_cannot_run_the_server_does_unless_there_is_a_config() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut command = laptop.wrapping(&puppet, "a", &[]);
    command
        .env("MCP_SIDECAR_RUNTIME_DIR", "/dev/null/run")
        .stderr(Stdio::null());
    let mut window = Window::open(&mut command, Legacy).await;
    assert_eq!(window.seen("t").await["pid"], window.process.id().unwrap());

    laptop.configure(json!({}), json!({}));
    let refused = command.stdin(Stdio::null()).output().await.unwrap();
    assert_eq!((refused.status.code(), puppet.count("start")), (Some(1), 1));
}

#[tokio::test]
async fn a_script_with_no_first_line_runs_and_inherits_a_variable_that_is_not_text() {
    let laptop = Laptop::new();
    // Another test's fork could hold a file that this process writes open, and keep it from running.
    let make = r#"echo 'printf %s "$ODD" > odd' > script; chmod +x script"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", make]).current_dir(laptop.project("a"));
    assert!(shell.status().unwrap().success());
    let mut command = laptop.command_in("a", &["attach", "--", "./script"]);
    Window::open(command.env("ODD", OsStr::from_bytes(b"caf\xe9")), Legacy).await;
    assert_eq!(
        std::fs::read(laptop.project("a").join("odd")).unwrap(),
        b"caf\xe9"
    );
}
