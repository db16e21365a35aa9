//! TLS on the listeners and to servers. One proxy is the other's server, so each tests the other.

use crate::rig::*;

#[tokio::test]
async fn both_ends_check_each_other_and_follow_renewed_files() {
    let (inner_rig, outer_rig) = (Rig::new(), Rig::new());
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    old.install(&inner_rig);
    old.install(&outer_rig);
    let servers = json!({"s": inner_rig.puppet(json!({})).await.entry()});
    let tls = json!({"cert": "cert.pem", "key": "key.pem", "clientCa": "ca.pem"});
    let inner = inner_rig.serve(servers, json!({"tls": tls})).await;
    let [cert, key] = new.issue();
    let servers = json!({
        "good": {"url": inner.url, "tls": {"ca": "ca.pem", "cert": "cert.pem", "key": "key.pem"}},
        "nameless": {"url": inner.url, "tls": {"ca": "ca.pem"}},
        "stranger": {"url": inner.url, "tls": {"ca": "ca.pem", "cert": cert, "key": key}},
        "distrustful": {"url": inner.url, "tls": {"ca": new.0.pem(), "cert": "cert.pem", "key": "key.pem"}},
    });
    let outer = outer_rig.serve(servers, json!({})).await;
    assert_eq!(outer.client().names().await, ["good__s__t"]);

    let ops = |path: &str| format!("{}{path}", inner.ops);
    assert_eq!(old.get(&ops("healthz")).await, Some(200));
    assert_eq!(old.get(&ops("metrics")).await, Some(403));
    assert_eq!(old.get(&inner.url).await, None);

    // Half of a renewed pair stops nothing.
    outer_rig.write("cert.pem", cert);
    outer.reload().await;
    outer.client().call("good__s__t", json!({})).await.seen();

    new.install(&inner_rig);
    new.install(&outer_rig);
    until("the new certificate", async || {
        new.get(&ops("healthz")).await == Some(200)
    })
    .await;
    // A server that was dialled while only one end had the new files cools off first.
    for tool in ["stranger__s__t", "good__s__t"] {
        until("a call under the new authority", async || {
            outer.reload().await;
            let reply = outer.client().call(tool, json!({})).await;
            reply.failure().is_empty()
        })
        .await;
    }
}

#[tokio::test]
async fn an_added_server_can_not_name_the_proxys_files() {
    let rig = Rig::new();
    Authority::new("ca").install(&rig);
    let proxy = rig.serve(json!({}), json!({})).await;
    let entry = json!({"name": "s", "url": "https://127.0.0.1:9", "tls": {"cert": "cert.pem", "key": "key.pem"}});
    let (status, answer) = proxy.admin("POST", "/servers", entry).await;
    assert!(
        status == 400 && answer.to_string().contains("PEM text"),
        "{answer}"
    );
}
