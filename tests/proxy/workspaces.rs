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

#[tokio::test]
async fn paths_are_translated_both_ways_and_only_within_the_workspace() {
    let rig = Rig::new();
    let (puppet, home) = (
        rig.puppet(json!({})).await,
        rig.folder.join("work/default/default"),
    );
    for name in ["old.txt", "sub/a b.txt"] {
        rig.write(home.join(name), "");
    }
    symlink(rig.folder.join("proxy-config.json"), home.join("link")).unwrap();
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"workspaces": {"root": "work", "mountAs": "/mnt/data/"}}),
        )
        .await;
    let real = home.display();
    let say = async |text: String| {
        let content = json!([{"type": "text", "text": text}, {"type": "resource_link", "uri": format!("file://{real}/sub/a%20b.txt")}]);
        let reply = proxy
            .client()
            .call(
                "s__t",
                json!({"write": "/mnt/data/sub/new.png", "result": {"content": content}}),
            )
            .await;
        assert_eq!(
            reply.result()["content"][1]["uri"],
            "file:///mnt/data/sub/a%20b.txt"
        );
        reply.text().to_owned()
    };
    let shown = say(format!(
        "Saved new.png, (./old.txt) and {real}/sub/a b.txt too."
    ))
    .await;
    assert_eq!(
        shown,
        "Saved /mnt/data/sub/new.png, (/mnt/data/old.txt) and /mnt/data/sub/a b.txt too."
    );
    let untouched = "See ./link sub/absent https://example.com/old.txt old.txt".to_owned();
    until("old.txt to count as unchanged", async || {
        say(untouched.clone()).await == untouched
    })
    .await;

    let outside = json!([
        "/mnt/data/../x",
        "/mnt/database",
        "see /mnt/data/x",
        "file:///mnt/data/%2e%2e/data/x"
    ]);
    let urls = |root: &str| {
        ["/", "/a.html?q=1#top", "/a b.py is broken\n"].map(|rest| format!("file://{root}{rest}"))
    };
    proxy
        .client()
        .call(
            "s__t",
            json!({"paths": outside, "deep": [{"path": "/mnt/data"}], "urls": urls("/mnt/data")}),
        )
        .await;
    let received =
        puppet.events("tools/call").pop().unwrap()["message"]["params"]["arguments"].clone();
    assert_eq!(
        received,
        json!({"paths": outside, "deep": [{"path": home}], "urls": urls(&real.to_string())})
    );
}

#[tokio::test]
async fn a_tasks_result_is_translated_and_its_link_can_be_read() {
    let rig = Rig::new();
    let file = rig.folder.join("work/default/default/out.txt");
    rig.write(&file, "");
    let real = format!("file://{}", file.display());
    let puppet =
        rig.puppet(json!({"results": {"tasks/result": {"content": [{"type": "resource_link", "uri": real}]}}})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"workspaces": {"root": "work", "mountAs": "/mnt"}}),
        )
        .await;
    let client = proxy.client().in_era(Legacy).await;
    let task = client
        .call("s__t", json!({"result": {"task": {"taskId": "own-id"}}}))
        .await
        .result()["task"]
        .clone();
    assert_eq!(
        client.request("tasks/result", task).await.result()["content"][0]["uri"],
        "file:///mnt/out.txt"
    );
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
    let workspaces = json!({"workspaces": {"root": "work", "mountAs": "/mnt"}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), workspaces).await;
    let client = proxy.client();
    let real = home.display().to_string();

    let found = |root: &str| json!({"file": format!("{root}/sub/a.txt"), "in": [root, format!("{root}/sub/")], "n": 1.5});
    let result = json!({"content": [], "structuredContent": found(&real)});
    let reply = client.call("s__t", json!({"result": result})).await;
    assert_eq!(reply.result()["structuredContent"], found("/mnt"));

    let complaint =
        |root: &str| format!("ENOENT: '{root}/absent.txt', nor {real}-2/x or {real}/../x.");
    let result = json!({"content": [{"type": "text", "text": complaint(&real)}]});
    assert_eq!(
        client.call("s__t", json!({"result": result})).await.text(),
        complaint("/mnt")
    );

    let error = |root: &str| json!({"code": 1, "message": complaint(root), "data": {"path": format!("{root}/absent.txt")}});
    let reply = client.call("s__t", json!({"error": error(&real)})).await;
    assert_eq!(reply.json["error"], error("/mnt"));
}
