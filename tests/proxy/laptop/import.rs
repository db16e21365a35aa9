//! `import` wraps the commands in clients' configs, and changes nothing else.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::rig::*;

const PROGRAM: &str = env!("CARGO_BIN_EXE_mcp-sidecar");

/// The arguments that wrap a command.
fn wrapped(laptop: &Laptop, name: &str, command: &[&str]) -> Value {
    let config = laptop.config().display().to_string();
    json!(
        [
            &["attach", "--server", name, "--config", &config, "--"],
            command
        ]
        .concat()
    )
}

fn git(folder: &Path, args: &[&str]) {
    let mut git = std::process::Command::new("git");
    assert!(
        git.args(args)
            .current_dir(folder)
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[tokio::test]
async fn installed_clients_are_found_and_no_secret_is_copied_or_shown() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"env": {"TOKEN": "MARKER-env"}, "timeout": 5}));
    let keyed = json!({"command": "x", "args": ["--api-key", "MARKER-arg"]});
    let project = laptop.project("a").display().to_string();
    let claude = json!({"numStartups": 7, "projects": {&project: {"mcpServers": {"db": entry}}}});
    let files = [
        (".claude.json", format!("{claude:#}")),
        (
            "a/.mcp.json",
            json!({"mcpServers": {"own": keyed}}).to_string(),
        ),
        (".gemini/settings.json", "{ broken".into()),
    ];
    files
        .iter()
        .for_each(|(name, text)| laptop.write(name, text));

    let (status, output) = laptop.run(&["import"]).await;
    assert!(status == 1 && output.contains("--yes"), "{output}");
    let output = laptop.import(&[]).await;
    assert!(
        !output.contains("MARKER") && output.contains("not valid JSON"),
        "{output}"
    );
    let journals = std::fs::read_dir(laptop.folder.join(".local/state/mcp-sidecar/imports"));
    let journal: String = journals
        .unwrap()
        .map(|it| laptop.read(it.unwrap().path()))
        .collect();
    assert!(
        journal.len() < 2000 && !journal.contains("MARKER"),
        "{journal}"
    );
    assert!(!laptop.config().exists());

    let words = [&entry["command"], &entry["args"][0]].map(|it| it.as_str().unwrap());
    let args = wrapped(&laptop, "db", &words);
    let mut expected = claude.clone();
    expected["projects"][&project]["mcpServers"]["db"] =
        with(entry.clone(), json!({"command": PROGRAM, "args": args}));
    assert_eq!(laptop.read(".claude.json"), format!("{expected:#}"));
    let args = Vec::from_iter(args.as_array().unwrap().iter().flat_map(Value::as_str));
    let mut window = Window::open(&mut laptop.command_in("worktree", &args), Legacy).await;
    assert_eq!(window.names().await, ["t"]);

    assert!(laptop.import(&[]).await.contains("nothing to change"));
    laptop.import(&["--undo"]).await;
    assert!(files.iter().all(|(name, text)| laptop.read(name) == *text));
    assert!(laptop.import(&["--undo"]).await.contains("nothing to undo"));
}

#[tokio::test]
async fn each_clients_form_is_kept_with_its_variables_comments_and_numbers() {
    let laptop = Laptop::new();
    let config = laptop.config().display().to_string();
    let attach = |name| {
        let detach = match name {
            ".vscode/mcp.json" => "",
            ".codex/config.toml" => r#""--detach-after", "290s", "#,
            _ => r#""--detach-after", "55s", "#,
        };
        format!(r#""attach", "--server", "s", {detach}"--config", "{config}", "--", "x""#)
    };
    // `PROGRAM` and `ATTACH` stand for what the import is to add.
    let cases = [
        (
            ".codex/config.toml",
            "[mcp_servers.s] # mine\ncommand = \"x\" # why\nargs = ['${A}']\n\n[mcp_servers.s.env]\nV = \"1\"\n",
            "[mcp_servers.s] # mine\ncommand = PROGRAM # why\nargs = [ATTACH, '${A}']\n\n[mcp_servers.s.env]\nV = \"1\"\n",
        ),
        (
            ".config/opencode/opencode.json",
            r#"{"mcp": {"s": {"type": "local", "command": ["x", "{env:KEY}"]}}}"#,
            r#"{"mcp": {"s": {"type": "local", "command": [PROGRAM, ATTACH, "{env:KEY}"]}}}"#,
        ),
        (
            ".config/zed/settings.json",
            r#"{"context_servers": {"s": {"command": {"path": "x", "env": {}}}}}"#,
            r#"{"context_servers": {"s": {"command": {"path": PROGRAM, "env": {}, "args": [ATTACH]}}}}"#,
        ),
        (
            ".cline/data/settings/cline_mcp_settings.json",
            r#"{"mcpServers": {"s": {"transport": {"command": "x", "args": []}, "disabled": true}}}"#,
            r#"{"mcpServers": {"s": {"transport": {"command": PROGRAM, "args": [ATTACH]}, "disabled": true}}}"#,
        ),
        (
            ".vscode/mcp.json",
            r#"{"servers": {"s": {"command": "x", "args": ["${input:key}", /* port */ 1.10]}}}"#,
            r#"{"servers": {"s": {"command": PROGRAM, "args": [ATTACH, "${input:key}", /* port */ 1.10]}}}"#,
        ),
    ];
    cases
        .iter()
        .for_each(|(name, before, _)| laptop.write(name, before));
    laptop.import(&[]).await;
    for (name, _, after) in cases {
        let after = after
            .replace("PROGRAM", &format!("{PROGRAM:?}"))
            .replace("ATTACH", &attach(name));
        assert_eq!(laptop.read(name), after);
    }
}

#[tokio::test]
async fn what_would_mean_something_else_if_it_were_wrapped_stays_with_its_reason() {
    let laptop = Laptop::new();
    let project = laptop.project("a").display().to_string();
    let rules = json!([{"serverCommand": ["npx", "bad"]}, {"serverCommand": ["/opt/x"]}]);
    laptop.write(
        "a/.claude/settings.local.json",
        json!({"deniedMcpServers": rules}),
    );
    let staying = json!({"projects": {&project: {}}, "mcpServers": {
        "remote": {"type": "http", "url": "http://localhost/mcp", "headers": {"Key": "k"}},
        "settings.local.json": {"command": "npx", "args": ["bad"]},
        "by its command": {"command": "${TOOLS}/x"},
        "sandboxEnabled": {"command": "x", "sandboxEnabled": true},
        "split": {"command": "npx -y server"},
    }});
    laptop.write(".claude.json", &staying);
    let codex = format!("[projects.{project:?}]\n[mcp_servers.overrides]\ncommand = 'x'\n");
    laptop.write(".codex/config.toml", &codex);
    laptop.write(
        "a/.codex/config.toml",
        "[mcp_servers.overrides]\nargs = ['own']\n",
    );

    let output = laptop.import(&[]).await;
    let names = staying["mcpServers"].as_object().unwrap().keys();
    for name in names.map(String::as_str).chain(["overrides"]) {
        let start = format!("  {name}: stays, because");
        let mut reasons = output.lines().filter_map(|line| line.strip_prefix(&start));
        assert!(
            reasons.any(|reason| reason.contains(name)),
            "{name}: {output}"
        );
    }
    assert_eq!(
        (
            laptop.read_json(".claude.json"),
            laptop.read(".codex/config.toml")
        ),
        (staying, codex)
    );
}

#[tokio::test]
async fn a_later_import_unwraps_what_a_policy_has_come_to_name() {
    let laptop = Laptop::new();
    let original = json!({"mcpServers": {"s": {"command": "x"}}});
    laptop.write(".claude.json", &original);
    laptop.import(&[]).await;
    laptop.write(
        ".claude/settings.json",
        json!({"deniedMcpServers": [{"serverCommand": ["x"]}]}),
    );
    assert!(laptop.import(&[]).await.contains("is unwrapped"));
    assert_eq!(laptop.read_json(".claude.json"), original);
}

#[tokio::test]
async fn a_file_in_git_is_changed_only_when_it_is_named_and_gets_no_path() {
    let laptop = Laptop::new();
    let servers = json!({"mcpServers": {"git": {"command": "g"}, "web": {"command": "npx", "args": ["@playwright/mcp"]}}});
    laptop.write("dotfiles/cursor.json", &servers);
    git(&laptop.project("dotfiles"), &["init"]);
    git(&laptop.project("dotfiles"), &["add", "."]);
    std::os::unix::fs::symlink(
        "../dotfiles/cursor.json",
        laptop.project(".cursor").join("mcp.json"),
    )
    .unwrap();
    assert!(laptop.import(&[]).await.contains("tracked in git"));
    assert_eq!(laptop.read_json(".cursor/mcp.json"), servers);

    assert!(
        laptop
            .import(&[".cursor/mcp.json", "--share"])
            .await
            .contains("not shared")
    );
    let expected = json!({
        "git": {"command": "mcp-sidecar", "args": ["attach", "--server", "git", "--share", "--detach-after", "55s", "--", "g"]},
        "web": {"command": "mcp-sidecar", "args": ["attach", "--server", "web", "--detach-after", "55s", "--", "npx", "@playwright/mcp"]},
    });
    assert_eq!(
        laptop.read_json("dotfiles/cursor.json")["mcpServers"],
        expected
    );
}

#[tokio::test]
async fn entries_name_the_link_that_an_upgrade_keeps_and_are_mended_if_it_goes() {
    let laptop = Laptop::new();
    let original = json!({"mcpServers": {"s": {"command": "x"}}});
    laptop.write(".claude.json", &original);
    let link = laptop.project("bin").join("mcp-sidecar");
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    let mut command = std::process::Command::new("mcp-sidecar");
    command
        .args(["import", "--yes"])
        .env_clear()
        .current_dir(&laptop.folder);
    command
        .env("HOME", &laptop.folder)
        .env("PATH", laptop.project("bin"));
    assert!(command.output().unwrap().status.success());
    let entry = || laptop.read_json(".claude.json")["mcpServers"]["s"].take();
    assert_eq!(entry()["command"], json!(link));

    std::fs::remove_file(link).unwrap();
    assert!(laptop.import(&[]).await.contains("is mended"));
    assert_eq!(
        entry(),
        json!({"command": PROGRAM, "args": wrapped(&laptop, "s", &["x"])})
    );
    laptop.import(&["--undo"]).await;
    assert_eq!(laptop.read(".claude.json"), original.to_string());
}

#[tokio::test]
async fn long_calls_are_detached_a_little_under_each_clients_own_limit() {
    let laptop = Laptop::new();
    let servers = |more| json!({"s": with(json!({"command": "x"}), more)});
    let cases = [
        (".claude.json", "mcpServers", json!({}), None),
        (
            ".mcp.json",
            "mcpServers",
            json!({"timeout": 30_000}),
            Some("27s"),
        ),
        (
            ".gemini/settings.json",
            "mcpServers",
            json!({}),
            Some("590s"),
        ),
        (
            ".roo/mcp.json",
            "mcpServers",
            json!({"timeout": 5}),
            Some("4000ms"),
        ),
        (".vscode/mcp.json", "servers", json!({"timeout": 5}), None),
    ];
    let detach_after = |file: &str, section: &str| {
        let args = laptop.read_json(file)[section]["s"]["args"].take();
        let mut args = args.as_array().unwrap().iter();
        args.find(|it| *it == "--detach-after")
            .and(args.next())
            .cloned()
    };
    for (file, section, more, _) in &cases {
        laptop.write(file, json!({*section: servers(more.clone())}));
    }
    laptop.import(&[]).await;
    for (file, section, _, expected) in cases {
        assert_eq!(
            detach_after(file, section),
            expected.map(Value::from),
            "{file}"
        );
    }

    for (timeout, expected) in [(60, "4000ms"), (3, "2000ms")] {
        let mut file = laptop.read_json(".roo/mcp.json");
        file["mcpServers"]["s"]["timeout"] = timeout.into();
        laptop.write(".roo/mcp.json", file);
        laptop.import(&[]).await;
        assert_eq!(
            detach_after(".roo/mcp.json", "mcpServers").unwrap(),
            expected
        );
    }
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
        laptop.import(&["link.json"]).await;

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
        laptop.import(&["--undo"]).await;
        assert_eq!(std::fs::read(&file).unwrap(), encode(text));
    }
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

    let entry = &laptop.read_json(".cursor/mcp.json")["mcpServers"]["s"];
    let lasting = std::process::Command::new(entry["command"].as_str().unwrap())
        .arg("--version")
        .output();
    assert!(lasting.unwrap().status.success());
}
