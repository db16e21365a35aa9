//! `import --undo` gives the clients their own commands back.

use futures_util::future::join_all;
use sha2::{Digest, Sha256};

use crate::rig::*;

#[tokio::test]
async fn later_edits_are_kept_and_an_import_that_was_cut_short_is_no_obstacle() {
    let laptop = Laptop::new();
    let original =
        json!({"mcpServers": {"s": {"command": "x", "env": {"A": "1"}}, "r": {"command": "y"}}});
    let files = ["edited.json", "unreached.json", "gone.json", "broken.json"];
    files.iter().for_each(|file| laptop.write(file, &original));
    laptop.import(&files).await;

    let mut entries = laptop.read_json("edited.json")["mcpServers"].take();
    entries["s"]["args"]
        .as_array_mut()
        .unwrap()
        .push("--more".into());
    laptop.write(
        "edited.json",
        json!({"mcpServers": {"renamed": entries["s"], "r": entries["r"]}}),
    );
    laptop.write("unreached.json", &original);
    std::fs::remove_file(laptop.folder.join("gone.json")).unwrap();
    laptop.write("broken.json", "{");

    let output = laptop.import(&["--undo"]).await;
    assert!(
        output.contains("gone.json") && output.contains("broken.json"),
        "{output}"
    );
    let renamed = json!({"command": "x", "env": {"A": "1"}, "args": ["--more"]});
    assert_eq!(
        laptop.read_json("edited.json"),
        json!({"mcpServers": {"renamed": renamed, "r": {"command": "y"}}})
    );
    assert_eq!(laptop.read_json("unreached.json"), original);
}

#[tokio::test]
async fn a_named_file_is_unwrapped_even_if_it_was_imported_elsewhere() {
    let laptop = Laptop::new();
    let entry = "[mcp_servers.s]\ncommand = \"mcp-sidecar\"\nargs = [\"attach\", \"--\", \"x\", \"--\", \"y\"]\n";
    laptop.write("config.toml", entry);
    laptop.import(&["--undo", "config.toml"]).await;
    assert_eq!(
        laptop.read("config.toml"),
        "[mcp_servers.s]\ncommand = \"x\"\nargs = [\"--\", \"y\"]\n"
    );
}

#[tokio::test]
async fn imports_that_run_at_once_can_all_be_undone() {
    let laptop = Laptop::new();
    let original = json!({"mcpServers": {"s": {"command": "x"}}}).to_string();
    let files = Vec::from_iter((0..8).map(|number| format!("{number}.json")));
    for file in files.iter().map(String::as_str).chain(["both.json"]) {
        laptop.write(file, &original);
    }
    join_all(
        files
            .iter()
            .map(async |file| laptop.import(&[file, "both.json"]).await),
    )
    .await;
    assert!(
        files
            .iter()
            .all(|file| laptop.read(file).contains("attach"))
    );
    laptop.import(&["--undo"]).await;
    assert!(files.iter().all(|file| laptop.read(file) == original));
    assert_eq!(laptop.read("both.json"), original);
}

/// Sets up what release 0.1.0 left when it had moved the server `s` of `client.json` to the proxy, and
/// returns that file as it was before.
fn moved_by_a_release(laptop: &Laptop, program: &str) -> String {
    use base64::Engine;

    let own = json!({"command": "x", "env": {"TOKEN": "t"}});
    let attaching = json!({"command": program, "args": ["attach", "--server", "s"]});
    let moved = with(
        own.clone(),
        json!({"inheritEnv": true, "callTimeout": "1day"}),
    );
    let file_with = |entry: &Value| json!({"mcpServers": {"s": entry}}).to_string();
    let digest = |text: &str| hex::encode(Sha256::digest(text));
    laptop.write(laptop.config(), file_with(&moved));
    laptop.write("client.json", file_with(&attaching));
    let journal = json!([
        {
            "path": laptop.config(), "isProxyConfig": true, "before": null,
            "digestAfter": digest(&file_with(&moved)),
            "edits": [{"location": ["mcpServers", "s"], "before": null, "after": moved}],
        },
        {
            "path": laptop.folder.join("client.json"), "isProxyConfig": false,
            "before": base64::prelude::BASE64_STANDARD.encode(file_with(&own)),
            "digestAfter": digest(&file_with(&attaching)),
            "edits": [{"location": ["mcpServers", "s"], "before": own, "after": attaching}],
        },
    ]);
    let name = &digest(laptop.config().to_str().unwrap())[..16];
    laptop.write(
        format!(".local/state/mcp-sidecar/imports/{name}.json"),
        journal,
    );
    file_with(&own)
}

#[tokio::test]
async fn servers_that_a_release_has_moved_come_back_byte_for_byte() {
    let laptop = Laptop::new();
    let original = moved_by_a_release(&laptop, env!("CARGO_BIN_EXE_mcp-sidecar"));
    assert!(
        laptop
            .import(&["client.json"])
            .await
            .contains("run `import --undo`")
    );
    laptop.import(&["--undo"]).await;
    assert_eq!(laptop.read("client.json"), original);
    assert!(!laptop.config().exists());
}

#[tokio::test]
async fn a_moved_server_comes_back_after_its_entry_was_mended_and_renamed() {
    let laptop = Laptop::new();
    let original: Value = moved_by_a_release(&laptop, "/gone/mcp-sidecar")
        .parse()
        .unwrap();
    assert!(laptop.import(&["client.json"]).await.contains("is mended"));
    let entry = laptop.read_json("client.json")["mcpServers"]["s"].take();
    laptop.write(
        "client.json",
        json!({"mcpServers": {"work": with(entry, json!({"trust": true}))}}),
    );
    laptop.import(&["--undo"]).await;
    let expected = with(original["mcpServers"]["s"].clone(), json!({"trust": true}));
    assert_eq!(
        laptop.read_json("client.json"),
        json!({"mcpServers": {"work": expected}})
    );
    assert!(!laptop.config().exists());
}

#[tokio::test]
async fn the_proxy_keeps_a_moved_server_whose_entry_cannot_be_put_back() {
    let laptop = Laptop::new();
    moved_by_a_release(&laptop, "mcp-sidecar");
    laptop.write("client.json", json!({"mcpServers": {}}));
    assert!(
        laptop
            .import(&["--undo"])
            .await
            .contains("keeps its servers")
    );
    assert!(laptop.read(laptop.config()).contains("TOKEN"));
}
