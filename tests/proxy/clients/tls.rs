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

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_if_ca_names_it_and_its_name_and_dates_fit() {
    let self_signed = |alt_names: &[&str], common_name: &str, last_year| {
        let alt_names = Vec::from_iter(alt_names.iter().map(ToString::to_string));
        let mut params = rcgen::CertificateParams::new(alt_names).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, common_name);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = rcgen::KeyPair::generate().unwrap();
        (params.self_signed(&key).unwrap(), key)
    };
    let other = self_signed(&["localhost"], "app", 3000).0;
    for ((certificate, key), is_named, expected) in [
        (self_signed(&["localhost"], "app", 3000), true, "ok"),
        (self_signed(&[], "localhost", 3000), true, "ok"),
        (
            self_signed(&[], "elsewhere", 3000),
            true,
            "no subjectAltName",
        ),
        (
            self_signed(&["elsewhere"], "localhost", 3000),
            true,
            "not valid for",
        ),
        (self_signed(&["localhost"], "app", 2020), true, "Expired"),
        (self_signed(&["localhost"], "app", 3000), false, "`tls.ca`"),
    ] {
        let server = OddServer::start_with(acceptor(&certificate, &key).into(), |_| None).await;
        let trusted = if is_named { &certificate } else { &other };
        let url = format!("https://localhost:{}/mcp", server.port);
        let rig = Rig::new();
        rig.configure(
            json!({"s": {"url": url, "tls": {"ca": trusted.pem()}}}),
            json!({}),
        );
        let (code, output) = rig.run(&["call", "s__t"]).await;
        assert!(
            (code == 0) == (expected == "ok") && output.contains(expected),
            "{output}"
        );
    }
}
