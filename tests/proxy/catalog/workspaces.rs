//! A folder for each user and thread, and `mountAs`.

use std::os::unix::fs::{PermissionsExt, symlink};

use crate::rig::*;

#[tokio::test]
async fn each_scope_runs_in_its_own_folder_unless_the_entry_says_otherwise() {
    let rig = Rig::new();
    let (puppet, remote) = (
        rig.puppet(json!({})).await,
        rig.puppet(json!({"transport": "http"})).await,
    );
    let servers = json!({
        "s": puppet.entry_with(json!({"env": {"W": "${workspace}/in"}})),
        "own": puppet.entry_with(json!({"cwd": ".", "env": {"TMP": "/mine"}, "isolation": "user"})),
        "remote": remote.entry(),
    });
    let proxy = rig
        .serve(servers, json!({"workspaces": {"root": "work"}}))
        .await;
    let (client, home) = (
        proxy.thread("../t").header("x-mcp-user", "u"),
        rig.folder.join("work/u/%2E%2E%2Ft"),
    );
    let seen = client.call("s__t", json!({})).await.seen();
    assert_eq!(
        json!([seen["cwd"], seen["env"]["W"], seen["env"]["TMPDIR"]]),
        json!([home, home.join("in"), home.join(".mcp/tmp")])
    );
    assert_eq!(
        home.join(".mcp/tmp")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o700
    );

    let seen = client.call("own__t", json!({})).await.seen();
    let expected = json!([
        rig.folder,
        "/mine",
        rig.folder.join("work/u/default/.mcp/tmp")
    ]);
    assert_eq!(
        json!([seen["cwd"], seen["env"]["TMP"], seen["env"]["TEMP"]]),
        expected
    );
    proxy
        .client()
        .header("x-mcp-user", "far")
        .call("remote__t", json!({}))
        .await
        .seen();
    assert!(!rig.folder.join("work/far").exists());
}

fn mounted() -> Value {
    json!({"workspaces": {"root": "work", "mountAs": "/mnt/"}})
}

fn text_result(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

/// The text of a result's last block, if that is the notice of changed files.
fn files_notice(reply: &Reply) -> &str {
    let result = reply.result();
    if result["_meta"]["mcp-sidecar/notices"] != json!(["MCP_FILES_CHANGED"]) {
        return "";
    }
    let last = result["content"].as_array().unwrap().last().unwrap();
    last["text"].as_str().unwrap()
}

#[tokio::test]
async fn in_a_result_only_the_workspaces_absolute_path_is_replaced() {
    let rig = Rig::new();
    let home = rig.folder.join("elsewhere/default/default");
    rig.write(home.join("src/util.js"), "");
    symlink(rig.folder.join("elsewhere"), rig.folder.join("work")).unwrap();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), mounted()).await;

    let text = |root: &str| format!("import \"./src/util.js\"; src/util.js new.png {root}/a b.txt");
    for folder in [home, rig.folder.join("work/default/default")] {
        let result = text_result(&text(folder.to_str().unwrap()));
        let arguments = json!({"write": "new.png", "result": result});
        let reply = proxy.client().call("s__t", arguments).await;
        assert_eq!(reply.text(), text("/mnt"));
    }
}

#[tokio::test]
async fn a_result_that_may_quote_a_file_with_the_real_path_in_it_is_left_alone() {
    let rig = Rig::new();
    let home = rig.folder.join("work/default/default");
    let script = format!("VIRTUAL_ENV={}/venv", home.display());
    rig.write(home.join("activate"), &script);
    rig.write(home.join("other"), "");
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), mounted()).await;
    for (path, expected) in [
        ("/mnt/activate", script.as_str()),
        ("./activate", &script),
        ("/mnt/other", "VIRTUAL_ENV=/mnt/venv"),
    ] {
        let arguments = json!({"paths": [path], "result": text_result(&script)});
        assert_eq!(
            proxy.client().call("s__t", arguments).await.text(),
            expected
        );
    }
}

#[tokio::test]
async fn an_argument_is_mapped_only_if_it_is_one_path_in_a_parameter_for_paths() {
    let rig = Rig::new();
    let schema = json!({
        "type": "object",
        "properties": {
            "image": {"anyOf": [{"type": "string", "format": "file-path"}, {"type": "null"}]},
            "jobs": {"type": "array", "items": {"$ref": "#/$defs/job"}},
            "body": {"description": "What to write to the path"},
        },
        "$defs": {"job": {"properties": {"into": {"description": "The directory to build in"}}}},
    });
    let tools = json!({"tools": [tool("t", json!({"inputSchema": schema}))]});
    let puppet = rig.puppet(tools).await;
    let entry = puppet.entry_with(json!({"pathParameters": ["t.odd", "other.content"]}));
    let proxy = rig.serve(json!({"s": entry}), mounted()).await;

    let arguments = |root: &str| {
        let (path, url) = (format!("{root}/a b"), format!("file://{root}/a.html?q#top"));
        json!({
            "path": root, "outputDir": path, "urls": [url], "image": path, "odd": path,
            "jobs": [{"into": path, "file": path, "text": "/mnt/a"}],
            "content": "/mnt/a", "body": "/mnt/a", "edits": [{"oldText": "/mnt/a"}],
            "paths": ["/mnt/build\n*.log\n", "/mnt/../x", "/mnt2", "see /mnt/x"],
        })
    };
    proxy.client().call("s__t", arguments("/mnt")).await;
    let home = rig.folder.join("work/default/default");
    assert_eq!(
        puppet.events("tools/call")[0]["message"]["params"]["arguments"],
        arguments(home.to_str().unwrap())
    );
}

#[tokio::test]
async fn a_notice_names_the_files_that_a_call_has_changed_and_is_never_paged_away() {
    let rig = Rig::new();
    rig.write("work/default/default/sub/old.txt", "");
    let reader = tool("look", json!({"annotations": {"readOnlyHint": true}}));
    let puppet = rig.puppet(json!({"tools": ["t", reader]})).await;
    let paging = json!({"profiles": {"default": {"maxResultChars": 1000}}});
    let servers = json!({"s": puppet.entry()});
    let proxy = rig.serve(servers, with(mounted(), paging)).await;
    let client = proxy.client();
    until("the old file to count as unchanged", async || {
        files_notice(&client.call("s__t", json!({"bytes": 1})).await).is_empty()
    })
    .await;

    for (bytes, blocks) in [(1000, 2), (5000, 3)] {
        let arguments = json!({"write": format!("sub/a\n{bytes}.png"), "bytes": bytes});
        let reply = client.call("s__t", arguments).await;
        assert_eq!(reply.text(), "x".repeat(1000));
        assert_eq!(reply.result()["content"].as_array().unwrap().len(), blocks);
        assert_eq!(
            files_notice(&reply),
            format!(
                r#"[MCP_FILES_CHANGED: Files made or changed during this call: "/mnt/sub/a\n{bytes}.png".]"#
            )
        );
    }
    for number in 0..50 {
        let arguments = json!({"write": format!("{number}.png")});
        let reply = client.call("s__t", arguments).await;
        assert!(files_notice(&reply).ends_with(&format!("call: \"/mnt/{number}.png\".]")));
    }
    let looked = client.call("s__look", json!({"write": "c.png"})).await;
    assert_eq!(files_notice(&looked), "");
}

#[tokio::test]
async fn servers_can_run_in_a_subfolder_and_the_mount_covers_its_siblings() {
    let rig = Rig::new();
    let home = rig.folder.join("work/default/default");
    let puppet = rig.puppet(json!({})).await;
    let workspaces = json!({"workspaces": {"root": "work", "cwd": "scratch", "mountAs": "/mnt"}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), workspaces).await;

    let arguments = json!({"path": "/mnt/uploads/in.csv", "write": "out.csv"});
    let reply = proxy.client().call("s__t", arguments).await;
    assert_eq!(reply.seen()["cwd"], "/mnt/scratch");
    assert!(files_notice(&reply).contains("\"/mnt/scratch/out.csv\""));
    assert_eq!(
        puppet.events("tools/call")[0]["message"]["params"]["arguments"]["path"],
        json!(home.join("uploads/in.csv"))
    );

    std::fs::create_dir(rig.folder.join("work/default/linked")).unwrap();
    symlink(&home, rig.folder.join("work/default/linked/scratch")).unwrap();
    let reply = proxy.thread("linked").call("s__t", json!({})).await;
    assert_eq!(reply.failure(), "MCP_SERVER_UNAVAILABLE not_sent");
}

#[tokio::test]
async fn a_tasks_result_is_translated_and_its_link_can_be_read() {
    let rig = Rig::new();
    let file = rig.folder.join("work/default/default/out.txt");
    rig.write(&file, "");
    let real = format!("file://{}", file.display());
    let puppet =
        rig.puppet(json!({"results": {"tasks/result": {"content": [{"type": "resource_link", "uri": real}]}}})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), mounted()).await;
    let client = proxy.client().in_era(Legacy).await;
    let task = client
        .call(
            "s__t",
            json!({"write": "out.txt", "result": {"task": {"taskId": "own-id"}}}),
        )
        .await
        .result()["task"]
        .clone();
    let reply = client.request("tasks/result", task).await;
    assert_eq!(reply.result()["content"][0]["uri"], "file:///mnt/out.txt");
    assert!(files_notice(&reply).contains("/mnt/out.txt"));
    let read = client
        .request("resources/read", json!({"uri": "file:///mnt/out.txt"}))
        .await;
    assert_eq!(
        read.result()["contents"][0],
        json!({"uri": "file:///mnt/out.txt", "text": format!("null {real:?}")})
    );
}

#[tokio::test]
async fn structured_content_folders_and_the_paths_in_errors_are_translated() {
    let rig = Rig::new();
    let home = rig.folder.join("work/default/default");
    rig.write(home.join("sub/a.txt"), "");
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), mounted()).await;
    let client = proxy.client();
    let real = home.display().to_string();

    let found = |root: &str| json!({"file": format!("{root}/sub/a.txt"), "in": [root, format!("{root}/sub/")], "n": 1.5});
    let result = json!({"content": [], "structuredContent": found(&real)});
    let reply = client.call("s__t", json!({"result": result})).await;
    assert_eq!(reply.result()["structuredContent"], found("/mnt"));

    let complaint =
        |root: &str| format!("ENOENT: '{root}/absent.txt', nor {real}-2/x or {real}/../x.");
    let result = text_result(&complaint(&real));
    assert_eq!(
        client.call("s__t", json!({"result": result})).await.text(),
        complaint("/mnt")
    );

    let error = |root: &str| json!({"code": 1, "message": complaint(root), "data": {"path": format!("{root}/absent.txt")}});
    let reply = client.call("s__t", json!({"error": error(&real)})).await;
    assert_eq!(reply.json["error"], error("/mnt"));
}

#[tokio::test]
async fn with_auth_a_call_in_a_workspace_needs_a_user_and_no_name_may_be_empty() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let remote = rig.puppet(json!({"transport": "http"})).await;
    let servers =
        json!({"s": puppet.entry_with(json!({"sandbox": false})), "remote": remote.entry()});
    let sidecar = json!({"auth": tenant_keys(), "workspaces": {"root": "work"}});
    let proxy = rig.serve(servers, sidecar).await;

    for key in ["acme", "nobody"] {
        let nameless = proxy
            .client()
            .header("authorization", &format!("Bearer key-of-{key}"));
        assert_eq!(nameless.names().await, ["s__t", "remote__t"]);
        let refused = nameless.call("s__t", json!({})).await;
        assert_eq!(refused.failure(), "MCP_DENIED not_sent");
        nameless.pid("remote__t").await;

        for (header, meta) in [
            ("x-mcp-user", "mcp-sidecar/user"),
            ("x-mcp-thread", "mcp-sidecar/thread"),
        ] {
            let empty = nameless.clone().header(header, "");
            assert_eq!(empty.call("remote__t", json!({})).await.code(), -32602);
            let in_meta = nameless.call_with("remote__t", json!({}), json!({meta: ""}));
            assert_eq!(in_meta.await.code(), -32602);
        }
    }
    assert_eq!(puppet.count("tools/call"), 0);
    proxy.member("acme", "ann").pid("s__t").await;
}

/// Only a volume that ignores case, such as macOS's usual one, can refuse.
#[tokio::test]
async fn users_whose_names_differ_in_letter_case_never_share_a_folder() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry()});
    let proxy = rig
        .serve(servers, json!({"workspaces": {"root": "work"}}))
        .await;
    proxy.user("ann").pid("s__t").await;
    let ignores_case = rig.folder.join("work/ANN").exists();

    let reply = proxy.user("Ann").call("s__t", json!({})).await;
    match ignores_case {
        true => assert_eq!(reply.failure(), "MCP_SERVER_UNAVAILABLE not_sent"),
        false => assert_eq!(
            reply.seen()["cwd"],
            json!(rig.folder.join("work/Ann/default"))
        ),
    }
}
