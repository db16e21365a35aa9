//! One server under its own names, at `/servers/NAME/mcp`.

use crate::rig::*;

fn client_of(proxy: &Proxy, path: &str) -> Client {
    Client::new(&proxy.url.replace("/mcp", &format!("/servers/{path}")))
}

#[tokio::test]
async fn nothing_is_renamed_but_filters_hooks_and_the_profile_still_apply() {
    let rig = Rig::new();
    let long = "l".repeat(70);
    let script = json!({"tools": ["a.b", long, "old", "denied", "hidden", "hooked"], "prompts": ["p"], "instructions": "Be kind."});
    let puppet = rig.puppet(script).await;
    let hook = service(|_, _| (200, json!({"allow": false}))).await;
    let servers = json!({
        "my s": puppet.entry_with(json!({"denyTools": ["denied"], "renameTools": {"old": "new"}})),
        "other": puppet.entry(),
    });
    let sidecar = json!({
        "profiles": {"strict": {"servers": ["my s"], "denyTools": ["my_s__hidden", "old"]}},
        "hooks": [{"url": hook, "tools": ["my_s__hooked"]}],
    });
    let proxy = rig.serve(servers, sidecar).await;
    for era in ERAS {
        let client = client_of(&proxy, "my%20s/mcp/strict").in_era(era).await;
        assert_eq!(client.names().await, ["a.b", &long, "old", "hooked"]);
        assert_eq!(
            client.listed("prompts/list", "prompts", "name").await,
            ["greet"]
        );
        assert_eq!(
            client.call("a.b", json!({})).await.seen()["params"]["name"],
            "a.b"
        );
        for name in ["denied", "hidden", "new", "my_s__a_b", "other__old"] {
            assert_eq!(client.call(name, json!({})).await.code(), -32602);
        }
        assert_eq!(
            client.call("hooked", json!({})).await.failure(),
            "MCP_DENIED not_sent"
        );
    }
    let described = client_of(&proxy, "other/mcp")
        .request("server/discover", json!({}))
        .await;
    assert_eq!(described.result()["instructions"], "Be kind.");
    for path in ["other/mcp/strict", "nothing/mcp", "other/sse"] {
        assert_eq!(
            client_of(&proxy, path)
                .request("tools/list", json!({}))
                .await
                .status,
            404
        );
    }

    let key = json!({"mcp-sidecar/idempotencyKey": "k"});
    let mut pids = Vec::new();
    for path in ["my%20s/mcp", "other/mcp"] {
        pids.push(
            client_of(&proxy, path)
                .call_with("a.b", json!({}), key.clone())
                .await
                .seen()["pid"]
                .clone(),
        );
    }
    assert_ne!(pids[0], pids[1]);
}
