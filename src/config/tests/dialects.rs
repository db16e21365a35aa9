//! Files whose reading depends on which client they were written for.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::config::{Config, Endpoint, OAuth, Program, RemoteKind, ServerConfig, Sources};

const URL: &str = "https://example.com/mcp";

fn load(path: &str, content: impl ToString) -> Config {
    let config = Config::parse(
        path.as_ref(),
        content.to_string().as_bytes(),
        &mut Sources::default(),
    )
    .unwrap();
    assert_eq!(config.errors, [""; 0], "{path}");
    config
}

fn server(path: &str, content: impl ToString) -> Arc<ServerConfig> {
    let mut config = load(path, content);
    assert_eq!(config.warnings, [""; 0], "{path}");
    config.servers.remove(0)
}

fn program(server: &ServerConfig) -> &Program {
    match &server.connection().unwrap().endpoint {
        Endpoint::Program(program) => program,
        Endpoint::Remote(_) => panic!("it is remote"),
    }
}

fn oauth(server: &ServerConfig) -> OAuth {
    server
        .connection()
        .unwrap()
        .remote()
        .unwrap()
        .oauth
        .clone()
        .unwrap()
}

/// Which of `read` and `erase` the server `s` serves, with these keys at the top level.
fn served(path: &str, mut file: Value) -> String {
    file["mcpServers"] = json!({"s": {"command": "x"}});
    let server = server(path, file);
    let is_served = |tool: &&str| {
        let is_allowed = server
            .allow_tools
            .as_ref()
            .is_none_or(|globs| globs.matches(tool));
        is_allowed && !server.deny_tools.matches(tool)
    };
    let served: Vec<&str> = ["read", "erase"].into_iter().filter(is_served).collect();
    served.join(" ")
}

#[test]
fn geminis_exclusions_hold_in_every_form() {
    for (excluded, expected) in [
        ("erase", "read"),
        ("s__erase", "read"),
        ("mcp_s_erase", "read"),
        ("mcp_*_erase", "read"),
        ("mcp_s_er...e", "read"),
        ("mcp_s_*", ""),
        ("mcp_*", ""),
        ("*", ""),
        ("mcp_other_erase", "read erase"),
        ("mcp_other_*", "read erase"),
    ] {
        let file = json!({"tools": {"exclude": [excluded]}});
        assert_eq!(
            served(".gemini/settings.json", file),
            expected,
            "{excluded}"
        );
    }
}

#[test]
fn an_agents_tools_are_an_allow_list() {
    for (file, expected) in [
        (json!({"tools": ["@s/read", "erase"]}), "read"),
        (json!({"tools": ["@s"]}), "read erase"),
        (json!({"tools": ["*"], "excludedTools": ["@s/er*"]}), "read"),
        (json!({"tools": ["@builtin", "@other"]}), ""),
        (json!({"tools": []}), ""),
    ] {
        assert_eq!(
            served(".amazonq/cli-agents/a.json", file.clone()),
            expected,
            "{file}"
        );
    }
    assert_eq!(served("copied.json", json!({"tools": ["@s/read"]})), "read");
}

#[test]
fn a_restriction_holds_wherever_the_file_is_and_however_it_is_written() {
    for (path, file, expected) in [
        (
            "copy.json",
            json!({"tools": {"exclude": "mcp_s_erase"}}),
            "read",
        ),
        (
            "copy.json",
            json!({"tools": ["fs_read"], "allowedTools": []}),
            "",
        ),
        (
            "copy.json",
            json!({"permissions": {"deny": ["Bash(rm *)", "mcp__s__erase"]}}),
            "read",
        ),
        (
            "copy.json",
            json!({"permissions": {"deny": ["mcp__s"]}}),
            "",
        ),
        (
            "copy.json",
            json!({"permissions": {"deny": ["mcp__st"]}}),
            "read erase",
        ),
        (
            "opencode.json",
            json!({"tools": {"s_erase": false}}),
            "read",
        ),
        (
            "opencode.json",
            json!({"tools": {"*": false, "s_read": true}, "permission": {"*": "deny", "s_read": "allow", "s_erase": "allow"}}),
            "read",
        ),
    ] {
        assert_eq!(served(path, file.clone()), expected, "{file}");
    }

    for (mut file, is_enabled) in [
        (json!({"mcp": {"excluded": ["S"]}}), false),
        (json!({"deniedMcpServers": [{"serverName": "s"}]}), false),
        (json!({"mcp": {"allowed": []}}), true),
    ] {
        file["mcpServers"] = json!({"s": {"command": "x"}});
        assert_eq!(
            server("copy.json", &file).is_enabled(),
            is_enabled,
            "{file}"
        );
    }
}

fn with_git_and_another(mut file: Value) -> Config {
    let git = json!({"command": "x", "denyTools": ["reset"]});
    file["mcpServers"] = json!({"git": git, "other": {"command": "x"}});
    let content = file.to_string();
    let sources = &mut Sources::default();
    let config = Config::parse("copy.json".as_ref(), content.as_bytes(), sources).unwrap();
    let other = &config.servers[1];
    assert!(other.connection().is_some() && !other.deny_tools.matches("push"));
    config
}

#[test]
fn a_tool_that_one_agent_is_denied_is_denied_to_all() {
    let kiro_rules = json!([
        {"capability": "mcp", "match": ["git/push"], "effect": "deny"},
        {"capability": "mcp", "effect": "ask"},
        {"capability": "shell", "effect": "deny"},
    ]);
    for file in [
        json!({"agent": {"plan": {"tools": {"*": false, "git_push": false}}}}),
        json!({"agent": {"plan": {"permission": {"git_pu*": "deny", "git_log": "ask"}}}}),
        json!({"agent": {"profiles": {"ask": {"context_servers": {"git": {"tools": {"push": false, "log": true}}}}}}}),
        json!({"agent": {"tool_permissions": {"tools": {"mcp:git:push": {"default": "deny"}}}}}),
        json!({"tools": ["@git", "@other"], "permissions": {"rules": kiro_rules}}),
    ] {
        let config = with_git_and_another(file.clone());
        assert_eq!(config.errors, [""; 0]);
        let is_denied = ["push", "reset", "log"].map(|it| config.servers[0].deny_tools.matches(it));
        assert_eq!(is_denied, [true, true, false], "{file}");
    }
}

#[test]
fn a_server_that_one_agent_or_project_may_not_use_is_left_out_with_an_error() {
    for file in [
        json!({"agent": {"build": {"tools": {"git_*": false, "git_log": true}}}}),
        json!({"mode": {"plan": {"permission": {"git*": "deny"}}}}),
        json!({"projects": {"/project": {"disabledMcpServers": ["git"]}}}),
    ] {
        let config = with_git_and_another(file);
        assert!(
            config.servers[0]
                .error()
                .unwrap()
                .contains("one agent or project")
        );
    }
}

#[test]
fn what_a_client_adds_to_an_entry_does_not_spoil_it() {
    let signed_in =
        json!({"url": URL, "oauth": {"tokens": {"access_token": "a"}, "redirectUrl": URL}});
    let cline = server(
        "cline_mcp_settings.json",
        json!({"mcpServers": {"s": signed_in}}),
    );
    assert_eq!(oauth(&cline), OAuth::default());

    let entry = json!({"command": "x", "includeTools": ["echo(text)"]});
    let gemini = server(".gemini/settings.json", json!({"mcpServers": {"s": entry}}));
    assert_eq!(gemini.allow_tools.as_ref().unwrap().patterns(), ["echo"]);
}

#[test]
fn servers_in_a_section_that_is_not_read_are_warned_of() {
    let projects = json!({"/home/a": {"mcpServers": {"t": {"command": "x"}}}});
    let config = load(
        ".claude.json",
        json!({"mcpServers": {}, "projects": projects}),
    );
    assert!(config.warnings[0].contains("under `projects` are ignored"));
}

#[test]
fn transports_are_read_as_their_clients_mean_them() {
    let vs_code = server(
        "/project/.vscode/mcp.json",
        json!({"servers": {"s": {"command": "x"}}}),
    );
    assert_eq!(
        program(&vs_code).cwd.as_ref().unwrap().to_string(),
        "/project"
    );

    let entry = json!({"type": "http", "transport": "sse", "url": URL});
    let sse = server(".vscode/mcp.json", json!({"servers": {"s": entry}}));
    assert_eq!(
        sse.connection().unwrap().remote().unwrap().kind,
        Some(RemoteKind::Sse)
    );

    let entry = json!({"transport": {"type": "stdio", "command": "x", "args": ["y"]}});
    let cline = server(
        "cline_mcp_settings.json",
        json!({"mcpServers": {"s": entry}}),
    );
    assert_eq!(program(&cline).args[0].to_string(), "y");
}

#[test]
fn a_timeout_covers_what_its_client_applies_it_to() {
    let seconds = |server: Arc<ServerConfig>| {
        [
            server.connect_timeout.as_secs(),
            server.call_timeout.as_secs(),
        ]
    };
    let crush = json!({"mcp": {"s": {"command": "x", "timeout": 120, "enabled_tools": []}}, "tools": {"ls": {}}});
    assert!(server("crush.json", &crush).allow_tools.is_none());
    assert_eq!(seconds(server("crush.json", crush)), [120, 60]);
    let opencode = json!({"mcp": {"s": {"command": ["x"], "timeout": 5000}}});
    assert_eq!(seconds(server("opencode.json", opencode)), [5, 5]);

    let codex =
        "[mcp_servers.s]\ncommand = 'x'\nstartup_timeout_ms = 7000\nenv_vars = ['A', {name = 'B'}]";
    assert_eq!(
        program(&server("config.toml", codex))
            .inherit_env
            .patterns(),
        ["A", "B"]
    );
    assert_eq!(seconds(server("config.toml", codex)), [7, 60]);
}

#[test]
fn the_redirect_is_the_one_that_the_client_has_registered() {
    let with_port = json!({"url": URL, "oauth": {"clientId": "app", "callbackPort": 8080}});
    let cursor = json!({"url": URL, "auth": {"CLIENT_ID": "app", "scopes": ["a", "b"]}});
    let crush = json!({"url": URL, "oauth_client_id": "app", "oauth_callback_port": 8080});
    for (path, file, uri, port) in [
        (
            ".mcp.json",
            json!({"mcpServers": {"s": with_port}}),
            "http://localhost/callback",
            Some(8080),
        ),
        (
            "opencode.json",
            json!({"mcp": {"s": with_port}}),
            "http://127.0.0.1/mcp/oauth/callback",
            Some(8080),
        ),
        (
            "crush.json",
            json!({"mcp": {"s": crush}}),
            "http://localhost/callback",
            Some(8080),
        ),
        (
            ".cursor/mcp.json",
            json!({"mcpServers": {"s": cursor}}),
            "http://localhost:8787/callback",
            None,
        ),
    ] {
        let oauth = oauth(&server(path, file));
        assert_eq!(oauth.client_id.unwrap(), "app");
        assert_eq!(
            (&*oauth.redirect_uri.unwrap(), oauth.redirect_port),
            (uri, port)
        );
    }

    let codex = format!(
        "mcp_oauth_callback_port = 8080\n[mcp_servers.s]\nurl = '{URL}'\nauth = 'oauth'\nscopes = ['a', 'b']"
    );
    let codex = oauth(&server("config.toml", codex));
    assert_eq!(
        (&*codex.scope.unwrap(), codex.redirect_port),
        ("a b", Some(8080))
    );
    assert!(
        codex
            .redirect_uri
            .unwrap()
            .starts_with("http://127.0.0.1/callback/")
    );

    let gemini = json!({"mcpServers": {"s": {"httpUrl": URL, "oauth": {"enabled": true, "audiences": ["x"]}}}});
    assert_eq!(
        oauth(&server(".gemini/settings.json", gemini))
            .audience
            .unwrap(),
        "x"
    );
}

#[test]
fn vs_code_reads_its_own_section_first() {
    let file = json!({"mcpServers": {"other": {"url": URL}}, "servers": {"own": {"url": URL}}});
    for (path, name) in [
        ("/p/.vscode/mcp.json", "own"),
        ("/h/Code/User/profiles/1/mcp.json", "own"),
        ("/p/.cursor/mcp.json", "other"),
    ] {
        assert_eq!(load(path, &file).servers[0].name, name);
    }
}

#[test]
fn what_is_ignored_is_named_and_costs_no_server() {
    let servers = json!({"s": {"url": URL}});
    for (file, named, served) in [
        (
            json!({"context_servers": {"ext": {"settings": {}}}}),
            "ext: skipped",
            0,
        ),
        (
            json!({"mcpServers": {"s": {"url": URL, "timeout_ms": 5}}}),
            "`timeout_ms`",
            1,
        ),
        (
            json!({"mcpServers": servers, "mcpInterceptors": ["a:b"]}),
            "`mcpInterceptors`",
            1,
        ),
    ] {
        let config = load("settings.json", file);
        assert!(
            config.warnings.concat().contains(named),
            "{:?}",
            config.warnings
        );
        assert_eq!(config.servers.len(), served);
    }
}
