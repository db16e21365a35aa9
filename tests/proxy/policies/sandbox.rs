//! What a sandboxed server can reach, and what it can't.

use std::os::unix::fs::symlink;
use std::path::Path;

use landlock::{AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};

use crate::rig::*;

/// Says why, if the kernel can't run these tests.
fn has_landlock() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let probe = strict.handle_access(AccessFs::Truncate).and_then(|rules| {
        rules
            .handle_access(AccessNet::ConnectTcp)?
            .scope(Scope::Signal)
    });
    probe
        .inspect_err(|_| eprintln!("skipped: this needs Linux 6.12 or later, with Landlock"))
        .is_ok()
}

/// Has a server try each order, and checks which of them it could carry out.
async fn assert_reach(client: &Client, tool: &str, orders: &[(&str, String, bool)]) -> Value {
    let seen = client.call(tool, json!({"reach": orders})).await.seen();
    for (index, order) in orders.iter().enumerate() {
        assert_eq!(seen["reached"][index], order.2, "{order:?}");
    }
    seen
}

#[tokio::test]
async fn a_server_reaches_its_own_folders_and_nothing_of_the_proxys_or_anothers() {
    if !has_landlock() {
        return;
    }
    let mut rig = Rig::new();
    rig.write("temp/.keep", "");
    rig.env
        .push(("TMPDIR", rig.folder.join("temp").display().to_string()));
    for file in ["token", "users/bob", "notes", "w/@globex/ann/default/diary"] {
        rig.write(file, "private");
    }
    let puppet = rig.puppet(json!({})).await;
    let env = json!({"env": {"A": "${file:token}"}});
    let servers = json!({
        "s": with(puppet.sandboxed(json!({})), env),
        "here": with(puppet.sandboxed(json!({})), json!({"cwd": "."})),
        "own": puppet.entry_with(json!({"env": {"A": "${file:users/${caller:user}}"}})),
    });
    let proxy = rig
        .serve(
            servers,
            json!({"auth": tenant_keys(), "workspaces": {"root": "w"}}),
        )
        .await;
    let (ann, namesake) = (proxy.member("acme", "ann"), proxy.member("globex", "ann"));
    let other = assert_reach(
        &namesake,
        "s__t",
        &[("run", "touch $HOME/a $npm_config_cache/a".into(), true)],
    )
    .await;
    let path = |name: &str| rig.folder.join(name).display().to_string();
    let others = |name: &str| other["env"][name].as_str().unwrap().to_owned();

    let mut orders = vec![
        ("write", "mine".into(), true),
        (
            "run",
            "touch $HOME/a $TMPDIR/a $UV_CACHE_DIR/a && cat /etc/hosts >/dev/null".into(),
            true,
        ),
        ("read", path("notes"), false),
        ("write", path("new"), false),
        ("write", "/etc/new".into(), false),
        ("read", others("HOME") + "/a", false),
        ("write", others("npm_config_cache") + "/a", false),
        ("read", format!("/proc/{}/environ", other["pid"]), false),
        ("run", format!("kill -0 {}", other["pid"]), false),
        ("run", format!("kill -0 {}", proxy.pid()), false),
    ];
    let protected = [
        "proxy-config.json",
        "state/state.db",
        "token",
        "users/bob",
        "w/@globex/ann/default/diary",
    ];
    let protected = protected
        .into_iter()
        .flat_map(|name| ["read", "write"].map(|verb| (verb, path(name), false)));
    orders.extend(protected.clone());
    let seen = assert_reach(&ann, "s__t", &orders).await;

    // A working folder that holds protected paths is granted around them.
    let orders: Vec<_> = protected.chain([("write", path("notes"), true)]).collect();
    assert_reach(&ann, "here__t", &orders[..]).await;

    let next_thread = ann
        .clone()
        .header("x-mcp-thread", "next")
        .call("s__t", json!({}))
        .await
        .seen();
    assert_eq!(
        next_thread["env"]["UV_CACHE_DIR"],
        seen["env"]["UV_CACHE_DIR"]
    );
    assert_ne!(next_thread["env"]["HOME"], seen["env"]["HOME"]);
    proxy
        .admin("DELETE", "/users/ann?tenant=acme", Value::Null)
        .await;
    for name in ["HOME", "UV_CACHE_DIR"] {
        until("her folders to go", async || {
            !Path::new(seen["env"][name].as_str().unwrap()).exists()
        })
        .await;
    }

    // What a killed proxy has left is removed by the next.
    proxy.stop(Signal::KILL).await;
    let proxy = rig.start().await;
    proxy.member("acme", "ann").pid("s__t").await;
    let entries = || std::fs::read_dir(rig.folder.join("temp")).unwrap().count();
    until("the old folders to go", async || entries() == 2).await;
    proxy.stop(Signal::TERM).await;
    assert_eq!(entries(), 1);
}

#[tokio::test]
async fn a_link_in_a_workspace_widens_no_grant() {
    if !has_landlock() {
        return;
    }
    let rig = Rig::new();
    rig.write("elsewhere/key", "private");
    rig.write("w/ann/default/.keep", "");
    symlink(
        rig.folder.join("elsewhere"),
        rig.folder.join("w/ann/default/repo"),
    )
    .unwrap();
    rig.write("w/default/default/repo/.keep", "");
    let entry = with(
        rig.puppet(json!({})).await.sandboxed(json!({})),
        json!({"cwd": "${workspace}/repo"}),
    );
    let proxy = rig
        .serve(json!({"s": entry}), json!({"workspaces": {"root": "w"}}))
        .await;
    assert_reach(&proxy.user("ann"), "s__t", &[("read", "key".into(), false)]).await;
}

#[tokio::test]
async fn the_network_and_the_memory_can_be_limited() {
    if !has_landlock() {
        return;
    }
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let (one, two) = (
        OddServer::start(|_| None).await,
        OddServer::start(|_| None).await,
    );
    let servers = json!({
        "open": puppet.sandboxed(json!({})),
        "closed": puppet.sandboxed(json!({"network": false, "maxMemoryBytes": 256 << 20})),
        "one": puppet.sandboxed(json!({"network": [one.port]})),
    });
    let proxy = rig.serve(servers, json!({})).await;
    for (server, [to_one, to_two, has_memory]) in [
        ("open", [true; 3]),
        ("closed", [false; 3]),
        ("one", [true, false, true]),
    ] {
        let orders = [
            ("connect", format!("127.0.0.1:{}", one.port), to_one),
            ("connect", format!("127.0.0.1:{}", two.port), to_two),
            ("allocate", (512 << 20).to_string(), has_memory),
            ("listen", String::new(), server != "closed"),
            ("listen-locally", "socket".into(), true),
        ];
        if !to_two {
            let indirect = ["multipath", "fast-open"];
            let orders = indirect.map(|verb| (verb, format!("127.0.0.1:{}", two.port), false));
            assert_reach(&proxy.client(), &format!("{server}__t"), &orders).await;
        }
        let seen = assert_reach(&proxy.client(), &format!("{server}__t"), &orders).await;
        assert_eq!(seen["cwd"], seen["env"]["HOME"]);
    }
    assert_eq!(
        proxy
            .log()
            .matches("can call the proxy as any user")
            .count(),
        2
    );
}

#[tokio::test]
async fn a_grant_that_would_expose_the_proxy_keeps_the_server_from_starting() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    rig.write("w/.keep", "");
    let grants = [
        ("folder", "."),
        ("state", "state/state.db"),
        ("workspaces", "w"),
        ("typo", "absent"),
    ];
    let servers = grants.map(|(name, path)| (name, puppet.sandboxed(json!({"read": [path]}))));
    let proxy = rig
        .serve(
            servers.into_iter().collect(),
            json!({"workspaces": {"root": "w"}}),
        )
        .await;
    for (name, _) in grants {
        let reply = proxy.client().call(&format!("{name}__t"), json!({})).await;
        let complaint = if name == "typo" {
            "does not exist"
        } else {
            "would expose"
        };
        assert!(reply.text().contains(complaint), "{reply:?}");
    }
    assert_eq!(puppet.count("start"), 0);
}

#[tokio::test]
async fn no_child_reads_the_proxys_environment_even_without_a_sandbox() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let search = |pid: &str, text: &str| format!("grep -q {text} /proc/{pid}/environ");
    let orders = [
        ("run", search("self", "HOME"), true),
        ("run", search(&proxy.pid().to_string(), ADMIN_TOKEN), false),
    ];
    assert_reach(&proxy.client(), "s__t", &orders).await;
}

#[tokio::test]
async fn with_tenants_and_workspaces_a_server_is_sandboxed_unless_it_opts_out() {
    if !has_landlock() {
        return;
    }
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let servers = json!({"s": puppet.entry(), "out": puppet.entry_with(json!({"sandbox": false}))});
    for (auth, is_default) in [
        (tenant_keys(), true),
        (json!({"keys": [{"key": "k"}]}), false),
    ] {
        let sidecar = json!({"auth": auth, "workspaces": {"root": "w"}});
        let proxy = rig.serve(servers.clone(), sidecar).await;
        for (name, expected) in [("s", is_default), ("out", false)] {
            let report = proxy
                .admin("GET", &format!("/servers/{name}"), Value::Null)
                .await
                .1;
            assert_eq!(report["sandboxed"] == true, expected, "{report}");
        }
    }
}
