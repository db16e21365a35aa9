//! Connections to a remote server between calls.

use crate::rig::*;

async fn call(proxy: &Proxy) {
    assert_eq!(proxy.client().call("s__t", json!({})).await.text(), "ok");
}

#[tokio::test]
async fn a_connection_that_its_server_is_about_to_close_is_not_used_again() {
    let server = OddServer::start(|seen| Some(seen.usual(&[("keep-alive", "timeout=1")]))).await;
    let rig = Rig::new();
    call(&rig.serve(json!({"s": server.entry()}), json!({})).await).await;
    assert!(server.seen("tools/call")[0].connection > server.seen("tools/list")[0].connection);
}

#[tokio::test]
async fn after_a_call_an_idle_connection_is_probed_harmlessly_and_spares_resume_tls() {
    let mut rig = Rig::new();
    let server = OddServer::start_with(rig.tls_acceptor().into(), |_| None).await;
    let url = format!("https://ann:pass@localhost:{}/secret/mcp", server.port);
    let entry = json!({"url": url, "headers": {"X-Key": "secret"}});
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    call(&proxy).await;
    until("two probes", async || server.seen_at("/").len() >= 2).await;

    let probes = server.seen_at("/");
    assert!(probes.iter().any(|probe| probe.is_resumed));
    for probe in probes {
        assert_eq!(probe.verb, "OPTIONS");
        assert_eq!(
            probe.header("x-key").to_owned() + probe.header("authorization"),
            ""
        );
    }
    call(&proxy).await;
}
