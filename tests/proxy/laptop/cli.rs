//! The commands, as a person or a script uses them.

use std::process::Stdio;

use crate::rig::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/proxy-config.example.json");

#[tokio::test]
async fn the_example_config_has_working_tools() {
    let rig = Rig::new();
    assert_eq!(
        rig.run(&[
            "call",
            "--config",
            EXAMPLE,
            "demo__echo",
            r#"{"text": "hello"}"#
        ])
        .await,
        (0, "hello\n".into())
    );
    let (status, output) = rig.run(&["tools", "--config", EXAMPLE]).await;
    assert!(
        status == 0
            && output.contains("demo__sha256")
            && output.contains("disabled")
            && !output.contains('\u{1b}'),
        "{output}"
    );
    assert!(
        matches!(rig.run(&["call", "--config", EXAMPLE, "demo__ecko"]).await, (1, output) if output.contains("Did you mean demo__echo?"))
    );
    assert_eq!(
        rig.run(&["call", "--config", EXAMPLE, "demo__echo", "{"])
            .await
            .0,
        2
    );
}

#[tokio::test]
async fn call_starts_only_its_own_server_and_fails_with_the_tool() {
    let rig = Rig::new();
    let (own, other) = (rig.puppet(json!({})).await, rig.puppet(json!({})).await);
    rig.configure(
        json!({"own": own.entry(), "other": other.entry()}),
        json!({}),
    );
    let failed = json!({"isError": true, "content": [], "x": 1});
    assert_eq!(
        rig.run(&[
            "call",
            "--json",
            "own__t",
            &json!({"result": failed}).to_string()
        ])
        .await,
        (1, format!("{failed}\n"))
    );
    assert_eq!((other.count("start"), own.running()), (0, 0));
}

#[tokio::test]
async fn the_commands_know_the_tools_of_a_search_profile() {
    let rig = Rig::new();
    rig.configure(
        json!({"demo": {"command": "${self}", "args": ["demo-server"]}}),
        json!({"profiles": {"default": {"search": true}}}),
    );
    let echo = r#"{"text": "hello"}"#;
    let wrapped = format!(r#"{{"name": "demo__echo", "arguments": {echo}}}"#);
    for (args, expected) in [
        (
            &["call", "search_tools", r#"{"query": "time"}"#][..],
            "demo__now",
        ),
        (&["call", "call_tool", &wrapped], "hello"),
        (&["call", "demo__echo", echo], "hello"),
        (
            &["tools"],
            "own tools on this profile: search_tools, call_tool",
        ),
    ] {
        let (status, output) = rig.run(args).await;
        assert!(
            status == 0 && output.contains(expected),
            "{args:?}: {output}"
        );
    }
}

#[tokio::test]
async fn no_default_is_suggested_for_a_credential() {
    let rig = Rig::new();
    rig.configure(
        json!({}),
        json!({"auth": {"keys": [{"key": "${UNSET_KEY}"}]}}),
    );
    let (status, output) = rig.run(&["check"]).await;
    assert_eq!(status, 2);
    assert!(
        output.contains("UNSET_KEY is not set") && !output.contains(":-"),
        "{output}"
    );
}

#[tokio::test]
async fn tools_says_what_is_wrong_and_how_to_mend_it() {
    let rig = Rig::new();
    let (dying, odd) = (
        rig.puppet(json!({"dieShowing": "API_KEY"})).await,
        rig.puppet(json!({"tools": ["t", "a\u{1b}b"]})).await,
    );
    rig.configure(
        json!({"dying": dying.entry(), "missing": {"command": "no-such-program"}, "odd": odd.entry()}),
        json!({}),
    );
    let (status, output) = rig.run(&["tools"]).await;
    for expected in [
        "exit status: 3",
        "stderr: fatal: API_KEY",
        "try: give it the variable",
        "not on PATH",
        "odd__t",
        r"left out a\u{1b}b",
    ] {
        assert!(
            status == 1 && output.contains(expected),
            "{expected} in {output}"
        );
    }
}

#[tokio::test]
async fn a_missing_or_broken_config_is_explained() {
    let rig = Rig::new();
    assert!(
        matches!(rig.run(&["check"]).await, (2, output) if output.contains("proxy-config.json") && output.contains("To begin"))
    );
    assert!(
        matches!(rig.run(&["serve", "--config", "absent.json"]).await, (2, output) if output.starts_with("absent.json: "))
    );
    let proxy = rig.start().await;
    rig.configure(
        json!({"s": rig.puppet(json!({})).await.entry(), "own": {"url": proxy.url}}),
        json!({}),
    );
    proxy.client().until_names(&["s__t"]).await;
    rig.write("proxy-config.json", "{\n  \"mcpServers\": {\"a\": }\n}");
    assert!(
        matches!(rig.run(&["serve", "--stdio"]).await, (2, output) if output.starts_with("proxy-config.json:2:23: "))
    );
}

#[tokio::test]
async fn the_checked_in_schema_is_current() {
    let expected = include_str!("../../../proxy-config.schema.json");
    assert!(
        Rig::new().run(&["schema"]).await.1 == expected,
        "run `cargo run -- schema > proxy-config.schema.json`"
    );
}

#[tokio::test]
async fn every_command_has_an_example_and_a_closed_pipe_is_no_panic() {
    let rig = Rig::new();
    for command in [
        "serve",
        "check",
        "tools",
        "call",
        "install",
        "login",
        "logout",
        "approve",
        "schema",
        "completions",
        "demo-server",
    ] {
        assert!(
            rig.run(&[command, "--help"]).await.1.contains("Example"),
            "{command}"
        );
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = rig
        .command(&["completions", "bash"])
        .stdout(Stdio::from(writer))
        .status()
        .await
        .unwrap();
    assert!(status.success());
}

#[tokio::test]
async fn an_empty_variable_counts_as_unset() {
    let mut rig = Rig::new();
    rig.configure(json!({}), json!({}));
    rig.env = [
        "MCP_SIDECAR_CONFIG",
        "MCP_SIDECAR_LOG_FORMAT",
        "MCP_SIDECAR_STATE_DIR",
    ]
    .map(|name| (name, String::new()))
    .into();
    assert_eq!(rig.run(&["tools"]).await.0, 0);
}

#[tokio::test]
async fn a_log_filter_that_is_empty_or_for_another_program_hides_no_error() {
    let mut rig = Rig::new();
    for (filter, is_debug) in [
        ("", false),
        ("warning", false),
        ("other=debug", false),
        ("debug", true),
    ] {
        rig.env = vec![("RUST_LOG", filter.into())];
        let proxy = rig
            .serve(
                json!({"bad": {}, "d": {"command": "${self}", "args": ["demo-server"]}}),
                json!({}),
            )
            .await;
        proxy.client().call("d__echo", json!({"text": "hi"})).await;
        proxy.reload().await;
        until("the reload's line", async || {
            proxy.log().contains("reloaded the config")
        })
        .await;
        assert_eq!(
            (
                proxy.log().contains("is invalid"),
                proxy.log().contains("call ended")
            ),
            (true, is_debug),
            "{filter}"
        );
    }
}
