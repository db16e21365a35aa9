//! `mcp-sidecar restart NAME`.

use crate::rig::*;

#[tokio::test]
async fn calls_finish_on_the_old_process_and_every_window_gets_the_new_tools() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut busy = laptop.wrap(&puppet, &[]).await;
    let old = busy.seen("t").await["pid"].clone();
    let mut idle = [
        laptop.wrap(&puppet, &[]).await,
        laptop.wrap(&puppet, &[]).await,
    ];
    for window in &mut idle {
        window.names().await;
    }
    busy.send(
        "tools/call",
        json!({"name": "t", "arguments": {"gate": "go"}}),
    )
    .await;
    puppet.until("tools/call", 2).await;

    puppet.rescript(json!({"tools": ["t", "new"]}));
    assert_eq!(laptop.run(&["restart", "s"]).await.0, 0);
    puppet.open("go");
    assert_eq!(busy.reply().await.seen()["pid"], old);
    until_gone(&old).await;
    for window in &mut idle {
        window.until_heard("notifications/tools/list_changed").await;
        assert_eq!(window.names().await, ["t", "new"]);
    }
    assert_eq!(laptop.wrap(&puppet, &[]).await.names().await, ["t", "new"]);
    assert_eq!(puppet.count("start"), 2);
    assert_eq!(busy.call("new", json!({})).await.reset(), "notice");
}

#[tokio::test]
async fn the_old_process_stays_if_a_new_one_cannot_be_listed() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    let old = window.seen("t").await["pid"].clone();
    puppet.rescript(json!({"dieShowing": "UNSET"}));
    let (status, output) = laptop.run(&["restart", "s"]).await;
    assert!(status == 1 && output.contains("fatal: UNSET"), "{output}");
    assert_eq!(window.seen("t").await["pid"], old);
    assert_eq!(laptop.status().await["servers"][0]["state"], "connected");
    assert_eq!(laptop.run(&["restart", "nothing"]).await.0, 2);
}

#[tokio::test]
async fn an_eager_server_is_started_again_unasked_and_also_after_a_crash() {
    let laptop = Laptop::new();
    let note = json!({"jsonrpc": "2.0", "method": "notifications/news"});
    let puppet = laptop.puppet(json!({"says": note})).await;
    let mut window = laptop.wrap(&puppet, &["--eager"]).await;
    window.until_heard("notifications/news").await;
    assert_eq!(laptop.run(&["restart", "s"]).await.0, 0);
    window.until_heard("notifications/news").await;
    signal(&window.seen("t").await["pid"], Signal::KILL);
    window.until_heard("notifications/news").await;
}

#[tokio::test]
async fn suspended_windows_hold_up_no_restart() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut awake = laptop.wrap(&puppet, &[]).await;
    let old = awake.seen("t").await["pid"].clone();
    let mut suspended = Vec::new();
    for project in ["a", "a", "a", "b"] {
        let mut window = Window::open(&mut laptop.wrapping(&puppet, project, &[]), Legacy).await;
        window.names().await;
        signal(&json!(window.process.id()), Signal::STOP);
        suspended.push(window);
    }
    let (status, output) = laptop.run(&["restart", "s"]).await;
    assert!(status == 1 && output.contains("suspended"), "{output}");
    assert_ne!(awake.seen("t").await["pid"], old);
}
