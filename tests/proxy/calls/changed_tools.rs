//! A call is never sent on the strength of a definition that its server no longer has.

use futures_util::future::join_all;

use crate::rig::*;

const CHANGED: &str = "MCP_TOOL_CHANGED not_sent";
const TOOLS_CHANGED: &str = "notifications/tools/list_changed";

fn with_flag(flag: &str) -> Value {
    let schema = json!({"type": "object", "properties": {flag: {"type": "boolean"}}});
    json!({"tools": [tool("t", json!({"inputSchema": schema})), "other"]})
}

async fn call(client: &Client) -> Reply {
    client.call("s__t", json!({})).await
}

#[tokio::test]
async fn each_scope_that_was_shown_the_old_schema_is_refused_once() {
    for era in ERAS {
        let rig = Rig::new();
        let puppet = rig.puppet(with_flag("dry_run")).await;
        let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
        let first = proxy.thread("1").in_era(era).await;
        let (second, third) = (proxy.thread("2"), proxy.thread("3"));
        join_all([&first, &second, &third].map(Client::names)).await;
        let _stream = first.listen(json!({})).await;

        puppet.rescript(with_flag("dryRun"));
        let refused = call(&first).await;
        assert!(refused.failure() == CHANGED && refused.text().contains("dryRun"));
        until("list_changed", async || {
            !first.heard(TOOLS_CHANGED).is_empty()
        })
        .await;
        // By now the proxy's list is the new one, but this thread hasn't asked for it.
        second.pid("s__other").await;
        assert_eq!(call(&second).await.failure(), CHANGED);
        assert_eq!(puppet.count("tools/call"), 1);

        third.names().await;
        for client in [&first, &second, &third] {
            call(client).await.seen();
        }
    }
}

#[tokio::test]
async fn calls_that_were_made_together_are_refused_together() {
    let rig = Rig::new();
    let puppet = rig.puppet(with_flag("dry_run")).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    // A framework may list once, with no thread, for all its threads.
    proxy.client().names().await;
    puppet.rescript(with(
        with_flag("dryRun"),
        json!({"gates": {"tools/list": "go"}}),
    ));
    let calls = [(); 2].map(|()| proxy.thread("1").start_call("s__t", json!({})));
    proxy.until_metric("calls_in_flight", 2.0).await;
    puppet.until("tools/list", 2).await;
    puppet.open("go");
    for reply in join_all(calls).await {
        assert_eq!(reply.unwrap().failure(), CHANGED);
    }
    assert_eq!(call(&proxy.thread("2")).await.failure(), CHANGED);
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn hints_count_but_descriptions_do_not_and_an_open_session_is_not_asked_again() {
    let rig = Rig::new();
    let script = |description, is_read_only| {
        let more =
            json!({"description": description, "annotations": {"readOnlyHint": is_read_only}});
        json!({"tools": [tool("t", more)]})
    };
    let puppet = rig.puppet(script("one", true)).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.thread("1");
    client.names().await;

    puppet.rescript(script("two", true));
    for _ in 0..3 {
        call(&client).await.seen();
    }
    let pid = client.pid("s__t").await;
    let listings = puppet.events("tools/list");
    assert_eq!(listings.iter().filter(|it| it["pid"] == pid).count(), 1);

    puppet.rescript(script("two", false));
    client
        .call("s__t", json!({"announce": TOOLS_CHANGED}))
        .await
        .seen();
    assert_eq!(call(&client).await.failure(), CHANGED);
    call(&client).await.seen();
}

#[tokio::test]
async fn a_refused_call_leaves_its_idempotency_key_free_and_is_confirmed_as_it_now_is() {
    let rig = Rig::new();
    let read_only = tool("t", json!({"annotations": {"readOnlyHint": true}}));
    let puppet = rig.puppet(json!({"tools": [read_only]})).await;
    let entry = puppet.entry_with(json!({"confirmTools": "destructive"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let client = proxy.thread("1").header("idempotency-key", "k");
    let client = client
        .answering(json!({"action": "decline"}))
        .in_era(Legacy)
        .await;
    client.names().await;

    puppet.rescript(json!({"tools": ["t"]}));
    assert_eq!(call(&client).await.failure(), CHANGED);
    assert!(call(&client).await.text().contains("declined"));
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn a_tool_that_a_search_has_found_counts_as_shown() {
    let rig = Rig::new();
    let puppet = rig.puppet(with_flag("dry_run")).await;
    let sidecar = json!({"profiles": {"default": {"search": true}}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    let client = proxy.thread("1");
    let search = async |query| {
        client
            .call("search_tools", json!({"query": query, "limit": 1}))
            .await
    };
    let run = async |name| client.call("call_tool", json!({"name": name})).await;
    search("s__t").await;

    puppet.rescript(with_flag("dryRun"));
    run("s__other").await.seen();
    search("s__other").await;
    assert_eq!(run("s__t").await.failure(), CHANGED);
    run("s__t").await.seen();
}

#[tokio::test]
async fn a_new_process_is_given_a_moment_to_announce_the_tool() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"tools": ["t", "late"]})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"tools": ["t"], "laterTools": ["t", "late"]}));
    proxy.thread("1").pid("s__late").await;
    assert_eq!(proxy.thread("2").names().await, ["s__t", "s__late"]);
}
