//! Users of one name in two tenants share nothing.

use crate::rig::*;

#[tokio::test]
async fn tenants_share_no_session_or_workspace_even_with_shared_isolation() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers =
        json!({"s": puppet.entry(), "shared": puppet.entry_with(json!({"isolation": "shared"}))});
    let workspaces = json!({"root": "w", "path": "{user}/threads/{thread}/workspace"});
    let proxy = rig
        .serve(
            servers,
            json!({"auth": tenant_keys(), "workspaces": workspaces, "defaults": {"sandbox": false}}),
        )
        .await;

    for (tenant, user, folder) in [
        ("acme", "1", "@acme/1"),
        ("globex", "1", "@globex/1"),
        ("nobody", "@acme", "%40acme"),
    ] {
        let seen = proxy
            .member(tenant, user)
            .call("s__t", json!({}))
            .await
            .seen();
        assert_eq!(
            seen["cwd"],
            json!(
                rig.folder
                    .join(format!("w/{folder}/threads/default/workspace"))
            )
        );
    }
    let shared_pid = async |tenant, user| proxy.member(tenant, user).pid("shared__t").await;
    assert_eq!(shared_pid("acme", "1").await, shared_pid("acme", "2").await);
    assert_ne!(
        shared_pid("acme", "1").await,
        shared_pid("globex", "1").await
    );

    let closed = proxy
        .admin("DELETE", "/sessions?tenant=acme&user=1", Value::Null)
        .await;
    assert_eq!(closed.1, json!({"closed": 1}));
}

#[tokio::test]
async fn a_rate_and_a_record_belong_to_one_tenant() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let hook = OddServer::start(|_| Some(respond(200, &[], "{}"))).await;
    let sidecar = json!({
        "auth": tenant_keys(),
        "profiles": {"default": {"rateLimit": {"perSecond": 0.001}}},
        "hooks": [{"url": hook.entry()["url"], "headers": {"X-Hook-Key": "open-sesame"}}],
        "auditLog": "stderr",
    });
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let mut failures = Vec::new();
    for tenant in ["acme", "acme", "globex"] {
        failures.push(
            proxy
                .member(tenant, "1")
                .call("s__t", json!({}))
                .await
                .failure(),
        );
    }
    assert_eq!(failures, ["", "MCP_RATE_LIMITED not_sent", ""]);

    let asked = hook.seen_at("/mcp").pop().unwrap();
    assert_eq!(
        (asked.message["tenant"].as_str(), asked.header("x-hook-key")),
        (Some("globex"), "open-sesame")
    );
    until("an audit line", async || {
        proxy
            .log()
            .contains(r#""tenant":"globex","profile":"default""#)
    })
    .await;
}

#[tokio::test]
async fn a_layout_that_could_mix_scopes_up_is_refused() {
    let rig = Rig::new();
    for path in [
        "{thread}",
        "{user}-{thread}",
        "../{user}",
        "/{user}",
        "@x/{user}",
        "{tenant}/{user}",
    ] {
        rig.configure(
            json!({}),
            json!({"workspaces": {"root": "w", "path": path}}),
        );
        let (status, output) = rig.run(&["check"]).await;
        assert!(
            status == 2 && output.contains("sidecar.workspaces.path"),
            "{path}: {output}"
        );
    }
}
