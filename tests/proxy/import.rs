//! Moving clients' servers behind the background proxy, and back.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::rig::*;

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&read(path)).unwrap()
}

async fn import(laptop: &Laptop, flags: &[&str]) -> String {
    let (status, output) = laptop.run(&[&["import", "--yes"], flags].concat()).await;
    assert_eq!(status, 0, "{output}");
    output
}

/// Starts an entry's command as its client would.
async fn open(laptop: &Laptop, entry: &Value, project: &str) -> Window {
    assert_eq!(entry["command"], env!("CARGO_BIN_EXE_mcp-sidecar"));
    let args: Vec<&str> = entry["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|arg| arg.as_str().unwrap())
        .collect();
    Window::open(
        laptop
            .command_in(project, &args)
            .env("SHELLS_OWN", "passed"),
        Legacy,
    )
    .await
}

#[tokio::test]
async fn installed_clients_are_found_equal_servers_merged_and_projects_kept_apart() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let with_token = |token: &str| puppet.entry_with(json!({"env": {"TOKEN": token}}));
    let [a, b] = ["a", "b"].map(|name| laptop.project(name).display().to_string());
    let claude = json!({
        "numStartups": 7,
        "mcpServers": {"all": with(with_token("MARKER-all"), json!({"type": "stdio", "args": puppet.entry()["args"]}))},
        "projects": {&a: {"mcpServers": {"db": with_token("MARKER-a")}}, &b: {"mcpServers": {"db": with_token("MARKER-b")}}},
    });
    let files = [
        (".claude.json", format!("{claude:#}")),
        (
            ".cursor/mcp.json",
            json!({"mcpServers": {"same": with_token("MARKER-all")}}).to_string(),
        ),
        (
            "a/.mcp.json",
            json!({"mcpServers": {"own": with_token("MARKER-own")}}).to_string(),
        ),
        (".gemini/settings.json", "{ broken".into()),
    ];
    files
        .iter()
        .for_each(|(name, content)| laptop.write(name, content));

    let (status, output) = laptop.run(&["import"]).await;
    assert!(
        status == 1 && output.contains("--yes") && !laptop.config().exists(),
        "{output}"
    );
    let output = import(&laptop, &[]).await;
    assert!(
        !output.contains("MARKER") && output.contains("not valid JSON"),
        "{output}"
    );
    let servers = read_json(laptop.config())["mcpServers"].clone();
    assert!(
        servers
            .as_object()
            .unwrap()
            .keys()
            .eq(["all", "db", "db-b", "own"]),
        "{servers}"
    );
    for file in walkdir::WalkDir::new(&laptop.folder)
        .into_iter()
        .flatten()
        .filter(|file| file.file_type().is_file())
    {
        let mode = file.metadata().unwrap().permissions().mode() & 0o777;
        assert!(
            mode == 0o600 || !read(file.path()).contains("MARKER"),
            "{file:?}"
        );
    }

    let claude = read_json(laptop.folder.join(".claude.json"));
    assert_eq!(claude["numStartups"], 7);
    let seen = open(&laptop, &claude["projects"][&b]["mcpServers"]["db"], "b")
        .await
        .seen("t")
        .await;
    assert_eq!(
        [
            &seen["env"]["TOKEN"],
            &seen["env"]["SHELLS_OWN"],
            &seen["cwd"]
        ],
        ["MARKER-b", "passed", &b]
    );
    assert_eq!(
        laptop.window("b", &[]).await.names().await,
        ["all__t", "db-b__t"]
    );

    assert!(import(&laptop, &[]).await.contains("nothing to move"));
    import(&laptop, &["--undo"]).await;
    assert!(
        files
            .iter()
            .all(|(name, content)| read(laptop.folder.join(name)) == *content)
    );
    assert!(
        !laptop.config().exists()
            && import(&laptop, &["--undo"])
                .await
                .contains("nothing to undo")
    );
}

#[tokio::test]
async fn each_client_gets_an_entry_of_its_own_form_that_keeps_its_settings_and_its_variables() {
    let laptop = Laptop::new();
    laptop.write(
        ".codex/config.toml",
        r#"model = "m" # mine

[mcp_servers.docs]
# where it is
url = "https://docs.test/mcp" # the live one
bearer_token_env_var = "DOCS_TOKEN"
tool_timeout_sec = 300

[mcp_servers.local]
command = "server"
args = ["--header", "Key: ${KEY}"]
disabled_tools = ["rm"]

[mcp_servers.local.env]
VERSION = "1.10" # pinned
"#,
    );
    let gemini = json!({"command": "g", "cwd": "sub", "env": {"URL": "http://$HOST/x"}, "timeout": 5000, "trust": true});
    laptop.write(
        ".gemini/settings.json",
        json!({"mcpServers": {"g": gemini}}),
    );
    let opencode =
        json!({"type": "remote", "url": "https://o.test/mcp", "headers": {"Key": "{env:KEY}"}});
    laptop.write(
        ".config/opencode/opencode.json",
        json!({"mcp": {"o": opencode}}),
    );
    laptop.write(
        ".cursor/mcp.json",
        json!({"mcpServers": {"c": {"command": "c", "args": ["${workspaceFolder}"]}}}),
    );
    import(&laptop, &[]).await;

    let servers = read_json(laptop.config())["mcpServers"].clone();
    assert_eq!(
        [
            &servers["docs"]["headers"]["Authorization"],
            &servers["docs"]["callTimeout"]
        ],
        [&json!("Bearer ${DOCS_TOKEN}"), &json!(300)]
    );
    assert_eq!(servers["local"]["args"][1], "Key: $${KEY}");
    assert_eq!(
        [&servers["g"]["env"]["URL"], &servers["g"]["cwd"]],
        ["http://${HOST}/x", "${workspaceFolder}/sub"]
    );
    assert_eq!(servers["g"]["callTimeout"], 5);

    let codex = read(laptop.folder.join(".codex/config.toml"));
    for kept in [
        "# mine",
        "# where it is",
        "# the live one",
        "# pinned",
        "tool_timeout_sec = 300",
        r#"env_vars = ["DOCS_TOKEN"]"#,
        r#"disabled_tools = ["rm"]"#,
    ] {
        assert!(codex.contains(kept), "{kept}: {codex}");
    }
    assert!(
        !codex.contains("docs.test") && !codex.contains("VERSION"),
        "{codex}"
    );
    let gemini = &read_json(laptop.folder.join(".gemini/settings.json"))["mcpServers"]["g"];
    assert_eq!(
        [&gemini["env"], &gemini["timeout"], &gemini["trust"]],
        [&json!({"HOST": "$HOST"}), &json!(5000), &json!(true)]
    );
    let opencode = &read_json(laptop.folder.join(".config/opencode/opencode.json"))["mcp"]["o"];
    assert_eq!(
        [
            &opencode["type"],
            &opencode["command"][1],
            &opencode["environment"]["KEY"]
        ],
        ["local", "attach", "{env:KEY}"]
    );
    assert!(
        read(laptop.folder.join(".cursor/mcp.json"))
            .contains(r#""--folder", "${workspaceFolder}""#)
    );
}

#[tokio::test]
async fn what_cannot_be_moved_safely_stays_with_its_reason() {
    let laptop = Laptop::new();
    let staying = [
        (
            json!({"command": "x", "env": {"KEY": "${input:key}"}}),
            "prompts",
        ),
        (
            json!({"command": "x", "args": ["${config:port}"]}),
            "only its client knows",
        ),
        (json!({"command": "x", "disabled": true}), "switched off"),
        (
            json!({"command": "x", "sandboxEnabled": true}),
            "sandboxEnabled",
        ),
        (json!({"url": "https://x.test/mcp"}), "sign-in"),
        (
            json!({"url": "http://localhost/mcp", "oauth": {"clientId": "x"}}),
            "oauth",
        ),
        (
            json!({"url": "http://localhost/mcp", "headersHelper": "x"}),
            "headersHelper",
        ),
        (
            json!({"type": "ws", "url": "ws://localhost/mcp"}),
            "transport",
        ),
    ];
    let servers: Value = staying
        .iter()
        .map(|(entry, reason)| (reason.replace(' ', "-"), entry.clone()))
        .collect();
    laptop.write("file.json", json!({"servers": servers}));
    let output = import(&laptop, &["file.json"]).await;
    for (_, reason) in staying {
        let has_reason = |line: &str| {
            line.split_once("stays, because")
                .is_some_and(|(_, why)| why.contains(reason))
        };
        assert!(output.lines().any(has_reason), "{reason}: {output}");
    }
    assert!(!laptop.config().exists());
}

#[tokio::test]
async fn a_file_keeps_its_comments_its_encoding_its_mode_and_its_link() {
    let text = "{\r\n\t// top\r\n\t\"mcpServers\": {\r\n\t\t\"s\": {\r\n\t\t\t\"command\": \"x\", // why\r\n\t\t\t/* before */\r\n\t\t\t\"env\": {\r\n\t\t\t\t// \"OLD\": \"1\",\r\n\t\t\t\t\"A\": \"é\",\r\n\t\t\t},\r\n\t\t},\r\n\t},\r\n}\r\n";
    let as_utf8 = |text: &str| format!("\u{feff}{text}").into_bytes();
    let as_utf16 = |text: &str| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect()
    };
    for encode in [&as_utf8 as &dyn Fn(&str) -> Vec<u8>, &as_utf16] {
        let laptop = Laptop::new();
        let [file, link] = ["real.json", "link.json"].map(|name| laptop.folder.join(name));
        std::fs::write(&file, encode(text)).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        import(&laptop, &["link.json"]).await;

        let bytes = std::fs::read(&file).unwrap();
        let mark = encode("");
        for kept in [
            "{\r\n\t// top\r\n",
            "// why",
            "/* before */",
            "// \"OLD\": \"1\",\r\n",
            "attach",
        ] {
            assert!(
                memchr::memmem::find(&bytes, &encode(kept)[mark.len()..]).is_some(),
                "{kept}"
            );
        }
        assert!(
            bytes.starts_with(&mark)
                && link.is_symlink()
                && file.metadata().unwrap().permissions().mode() & 0o777 == 0o640
        );
        import(&laptop, &["--undo"]).await;
        assert_eq!(std::fs::read(&file).unwrap(), encode(text));
    }
}

#[tokio::test]
async fn undo_keeps_later_edits_and_mends_an_import_that_was_cut_short() {
    let laptop = Laptop::new();
    let original = json!({"mcpServers": {"s": {"command": "x", "env": {"A": "1"}}, "r": {"type": "http", "url": "http://localhost/mcp"}}});
    laptop.write("edited.json", &original);
    laptop.write("unreached.json", &original);
    laptop.configure(json!({"mine": {"command": "m"}}), json!({}));
    import(&laptop, &["edited.json", "unreached.json"]).await;
    laptop.write("unreached.json", &original);
    let mut edited = read_json(laptop.folder.join("edited.json"));
    (edited["theme"], edited["mcpServers"]["s"]["autoApprove"]) = ("dark".into(), json!(["t"]));
    laptop.write("edited.json", edited);
    let mut config = read_json(laptop.config());
    config["mcpServers"]["r"]["pin"] = true.into();
    laptop.write(laptop.config(), config);

    import(&laptop, &["--undo", "edited.json"]).await;
    let mut expected = with(original.clone(), json!({"theme": "dark"}));
    expected["mcpServers"]["s"]["autoApprove"] = json!(["t"]);
    assert_eq!(read_json(laptop.folder.join("edited.json")), expected);
    assert!(read_json(laptop.config())["mcpServers"]["s"].is_object());

    assert!(import(&laptop, &["--undo"]).await.contains("r stays"));
    assert_eq!(read_json(laptop.folder.join("unreached.json")), original);
    assert!(
        read_json(laptop.config())["mcpServers"]
            .as_object()
            .unwrap()
            .keys()
            .eq(["mine", "r"])
    );
}

#[tokio::test]
async fn a_teams_file_is_changed_only_when_it_is_named_and_browsers_are_not_shared() {
    let laptop = Laptop::new();
    let servers = json!({"mcpServers": {"git": {"command": "mcp-server-git"}, "web": {"command": "npx", "args": ["@playwright/mcp"]}}});
    laptop.write("team/.mcp.json", &servers);
    for args in [&["init", "--quiet"][..], &["add", ".mcp.json"]] {
        let git = std::process::Command::new("git")
            .args(args)
            .current_dir(laptop.project("team"))
            .status();
        assert!(git.unwrap().success());
    }
    let output = laptop
        .command_in("team", &["import", "--yes"])
        .output()
        .await
        .unwrap();
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("shared in git")
    );
    assert_eq!(read_json(laptop.folder.join("team/.mcp.json")), servers);

    assert!(
        import(&laptop, &["team/.mcp.json", "--share"])
            .await
            .contains("web is not shared")
    );
    let servers = &read_json(laptop.config())["mcpServers"];
    assert_eq!(
        [&servers["git"]["isolation"], &servers["web"]["isolation"]],
        [&json!("project"), &Value::Null]
    );
}

#[tokio::test]
async fn from_a_cache_it_installs_a_lasting_copy() {
    let laptop = Laptop::new();
    let cached = laptop.project(".cache/uv/bin").join("mcp-sidecar");
    std::process::Command::new("cp")
        .arg(env!("CARGO_BIN_EXE_mcp-sidecar"))
        .arg(&cached)
        .status()
        .unwrap();
    laptop.write(
        ".cursor/mcp.json",
        json!({"mcpServers": {"s": {"command": "x"}}}),
    );
    let mut command = std::process::Command::new(&cached);
    command
        .args(["import", "--yes"])
        .env_clear()
        .env("HOME", &laptop.folder)
        .current_dir(&laptop.folder);
    assert!(command.output().unwrap().status.success());
    std::fs::remove_file(cached).unwrap();

    let entry = &read_json(laptop.folder.join(".cursor/mcp.json"))["mcpServers"]["s"];
    let lasting = std::process::Command::new(entry["command"].as_str().unwrap())
        .arg("--version")
        .output();
    assert!(lasting.unwrap().status.success());
}

#[tokio::test]
async fn undo_finds_a_renamed_entry_and_never_loses_a_definition() {
    let laptop = Laptop::new();
    let entry = |token| json!({"command": "x", "args": ["-e", format!("GH={token}")]});
    let files = ["renamed.json", "moved.json", "emptied.json", "broken.json"];
    for file in files {
        laptop.write(
            file,
            json!({"mcpServers": {"s": entry(format!("MARKER-{file}"))}}),
        );
    }
    assert!(!import(&laptop, &files).await.contains("MARKER"));
    let attaching = read_json(laptop.folder.join("renamed.json"))["mcpServers"]["s"].clone();
    laptop.write("renamed.json", json!({"mcpServers": {"work": attaching}}));
    std::fs::remove_file(laptop.folder.join("moved.json")).unwrap();
    laptop.write("emptied.json", json!({"mcpServers": {}}));
    laptop.write("broken.json", "{");

    let output = import(&laptop, &["--undo"]).await;
    assert_eq!(
        read_json(laptop.folder.join("renamed.json")),
        json!({"mcpServers": {"work": entry("MARKER-renamed.json".into())}})
    );
    for file in &files[1..] {
        assert!(output.contains(file), "{output}");
        assert!(read(laptop.config()).contains(&format!("MARKER-{file}")));
    }
}

#[tokio::test]
async fn a_server_is_not_moved_into_another_folder_or_given_another_home() {
    let laptop = Laptop::new();
    let shared = json!({"command": "x", "inheritEnv": true, "isolation": "shared"});
    laptop.configure(json!({"s": shared}), json!({}));
    let servers = json!({"s": {"command": "x"}, "home": {"command": "y", "args": ["$HOME"]}});
    laptop.write("client.json", json!({"mcpServers": servers}));
    let output = import(&laptop, &["client.json"]).await;
    assert!(
        output.contains("s: moves, as s-") && output.contains("home: stays"),
        "{output}"
    );
}
