//! A server that works on the proxy's own folder, and HTTP clients in other projects.

use std::path::Path;

use crate::rig::*;

const REFUSED: &str = "MCP_DENIED not_sent";

async fn client_in(proxy: &Proxy, era: Era, folders: &[&Path]) -> Client {
    let root = |folder: &&Path| json!({"uri": url::Url::from_file_path(folder).unwrap().as_str()});
    let roots = json!({"roots": folders.iter().map(root).collect::<Value>()});
    proxy.client().answering(roots).in_era(era).await
}

#[tokio::test]
async fn a_client_whose_roots_lie_elsewhere_is_refused_by_such_servers_only() {
    let mut rig = Rig::new();
    rig.env.push(("HOME", "/nonexistent".into()));
    let puppet = rig.puppet(json!({})).await;
    let mut with_dot = puppet.entry();
    with_dot["args"].as_array_mut().unwrap().push(".".into());
    let servers = json!({
        "variable": puppet.entry_with(json!({"env": {"ROOT": "${workspaceFolder}"}})),
        "dot": with_dot,
        "fixed": with(with_dot.clone(), json!({"cwd": "."})),
        "plain": puppet.entry(),
    });
    let proxy = rig.serve(servers, json!({})).await;
    let (blog, inner) = (Path::new("/projects/my blog"), rig.folder.join("src"));

    for era in ERAS {
        let stranger = client_in(&proxy, era, &[blog]).await;
        for tool in ["fixed__t", "plain__t"] {
            stranger.pid(tool).await;
        }
        assert!(stranger.heard("roots/list").is_empty());

        for tool in ["variable__t", "dot__t"] {
            let calls_before = puppet.count("tools/call");
            let reply = stranger.call(tool, json!({})).await;
            assert_eq!(reply.failure(), REFUSED);
            assert!(reply.text().contains("mcp-sidecar attach"));
            assert_eq!(puppet.count("tools/call"), calls_before);

            for roots in [&[blog, &rig.folder][..], &[&inner], &[]] {
                client_in(&proxy, era, roots).await.pid(tool).await;
            }
            proxy.client().in_era(era).await.pid(tool).await;
        }
    }
}

#[tokio::test]
async fn the_home_folder_is_no_project_and_a_legacy_client_is_asked_again_only_after_a_change() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"cwd": "${workspaceFolder}"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let in_blog = client_in(&proxy, Modern, &[&rig.folder.join("blog")]).await;
    assert_eq!(in_blog.call("s__t", json!({})).await.failure(), REFUSED);

    let at_home = client_in(&proxy, Legacy, &[&rig.folder]).await;
    for asked in 1..=2 {
        at_home.pid("s__t").await;
        at_home.pid("s__t").await;
        assert_eq!(at_home.heard("roots/list").len(), asked);
        at_home
            .notify("notifications/roots/list_changed", json!({}))
            .await;
    }
}
