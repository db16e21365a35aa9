//! Calls that outlast their clients' patience.

use tokio::io::AsyncWriteExt;
use tokio::task::JoinHandle;

use crate::rig::*;

const STILL_RUNNING: &str = "MCP_STILL_RUNNING unknown";
const MAY_HAVE_RUN: &str = "MCP_TOOL_TIMEOUT unknown";

async fn serve(rig: &Rig, script: Value, settings: Value) -> (Puppet, Proxy) {
    let puppet = rig.puppet(script).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry_with(settings)}), json!({}))
        .await;
    proxy.client().names().await;
    (puppet, proxy)
}

fn gated() -> Value {
    json!({"gate": "go"})
}

fn is_earlier(reply: &Reply) -> bool {
    reply.result()["_meta"]["mcp-sidecar/notices"] == json!(["MCP_EARLIER_CALL"])
}

async fn collect(client: &Client, arguments: Value) -> Reply {
    loop {
        let reply = client.call("s__t", arguments.clone()).await;
        if reply.failure() != STILL_RUNNING {
            return reply;
        }
    }
}

async fn hang_up(proxy: &Proxy, call: JoinHandle<Reply>) {
    call.abort();
    proxy.until_metric("requests_in_flight", 0.0).await;
}

#[tokio::test]
async fn a_detached_call_outlasts_call_timeout_runs_once_and_is_new_once_collected() {
    for era in ERAS {
        let rig = Rig::new();
        let settings = json!({"detachAfter": "1200ms", "callTimeout": "1s"});
        let (puppet, proxy) = serve(&rig, json!({}), settings).await;
        let client = proxy.client().in_era(era).await;
        let arguments = json!({"progress": [null, null], "gate": "go"});
        let first = client.call("s__t", arguments.clone()).await;
        assert_eq!(first.failure(), STILL_RUNNING);
        assert!(first.text().contains("latest progress: 1."), "{first:?}");
        assert_eq!(
            client.call("s__t", arguments.clone()).await.failure(),
            STILL_RUNNING
        );

        puppet.open("go");
        collect(&client, arguments.clone()).await.seen();
        assert_eq!(puppet.count("tools/call"), 1);
        assert!(!is_earlier(&collect(&client, arguments).await));
        assert_eq!(
            [
                puppet.count("tools/call"),
                puppet.count("notifications/cancelled")
            ],
            [2, 0]
        );
        assert_eq!(proxy.metric("tool_calls_total", "unknown").await, 0.0);
        assert!(client.heard("notifications/progress").is_empty());
    }
}

#[tokio::test]
async fn a_named_caller_collects_from_a_new_session_and_no_other_caller_does() {
    let rig = Rig::new();
    let settings = json!({"isolation": "shared", "overrideTools": {"t": {"detachAfter": "100ms"}}});
    let (puppet, proxy) = serve(&rig, json!({}), settings).await;
    let first = proxy.thread("a").in_era(Legacy).await;
    let unnamed = proxy.client().in_era(Legacy).await;
    for client in [&first, &unnamed] {
        assert_eq!(client.call("s__t", gated()).await.failure(), STILL_RUNNING);
    }
    first
        .open(http::Method::DELETE, &Value::Null, String::new())
        .await;
    puppet.open("go");
    proxy.until_metric("calls_in_flight", 0.0).await;

    let strangers = [
        proxy.thread("b"),
        proxy.user("ann").header("x-mcp-thread", "a"),
        proxy.client(),
        proxy.client().in_era(Legacy).await,
    ];
    for (stranger, calls) in strangers.iter().zip(3..) {
        collect(stranger, gated()).await.seen();
        assert_eq!(puppet.count("tools/call"), calls);
    }
    for owner in [proxy.thread("a").in_era(Legacy).await, unnamed] {
        assert!(is_earlier(&owner.call("s__t", gated()).await));
    }
    assert_eq!(puppet.count("tools/call"), 6);
}

#[tokio::test]
async fn equal_calls_that_are_awaited_together_both_run_and_each_is_collected() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({"detachAfter": "1s"})).await;
    let client = proxy.client();
    let both =
        || async { tokio::join!(client.call("s__t", gated()), client.call("s__t", gated())) };
    let (one, two) = both().await;
    assert_eq!([one.failure(), two.failure()], [STILL_RUNNING; 2]);
    puppet.open("go");
    proxy.until_metric("calls_in_flight", 0.0).await;
    let (one, two) = both().await;
    assert!(is_earlier(&one) && is_earlier(&two));
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn a_question_waits_for_the_callers_return_and_a_cancellation_still_cancels() {
    for era in ERAS {
        let rig = Rig::new();
        let (puppet, proxy) = serve(&rig, json!({}), json!({"detachAfter": "100ms"})).await;
        let client = proxy.client().answering(json!({"action": "accept"}));
        let client = client.in_era(era).await;
        let asking = json!({"gate": "go", "ask": question()});
        assert_eq!(
            client.call("s__t", asking.clone()).await.failure(),
            STILL_RUNNING
        );
        puppet.open("go");
        let answer = collect(&client, asking).await.seen()["answer"].take();
        assert_eq!(answer["result"]["action"], "accept");
        assert_eq!(puppet.count("tools/call"), 1);

        let endless = json!({"gate": "never"});
        assert_eq!(
            client.call("s__t", endless.clone()).await.failure(),
            STILL_RUNNING
        );
        puppet.until("tools/call", 2).await;
        client
            .notify("notifications/cancelled", json!({"requestId": 1}))
            .await;
        puppet.until("notifications/cancelled", 1).await;
        assert_eq!(client.call("s__t", endless).await.failure(), MAY_HAVE_RUN);
    }
}

#[tokio::test]
async fn a_legacy_client_is_asked_once_however_often_it_comes_back() {
    let rig = Rig::new();
    let (_puppet, proxy) = serve(&rig, json!({}), json!({"detachAfter": "100ms"})).await;
    let client = proxy.client().answering(Value::Null).in_era(Legacy).await;
    let come_back = async || {
        client
            .call("s__t", json!({"ask": question()}))
            .await
            .failure()
    };
    let questions = || client.heard("elicitation/create").len();
    until("the question", async || {
        come_back().await == STILL_RUNNING && questions() > 0
    })
    .await;
    assert_eq!(come_back().await, STILL_RUNNING);
    assert_eq!(questions(), 1);
}

#[tokio::test]
async fn a_retry_right_behind_its_cancellation_never_runs_with_several_workers() {
    let laptop = Laptop::new();
    laptop.configure(json!({}), json!({"workers": 4}));
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &[]).await;
    for round in 1..=30 {
        let params = json!({"name": "t", "arguments": {"gate": "never", "round": round}});
        let call =
            |id| json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params});
        window.write(call(json!("first"))).await;
        puppet.until("tools/call", round).await;
        let cancel = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "first"}});
        let lines = format!("{cancel}\n{}\n", call(json!(window.last_id)));
        window
            .process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(lines.as_bytes())
            .await
            .unwrap();
        assert_eq!(window.reply().await.failure(), MAY_HAVE_RUN);
    }
}

#[tokio::test]
async fn a_call_that_found_no_room_while_nobody_waited_is_tried_anew() {
    let rig = Rig::new();
    let settings = json!({"detachAfter": "100ms", "callTimeout": "2s"});
    let (puppet, proxy) = serve(&rig, json!({}), settings).await;
    proxy.admin("POST", "/servers/s/pause", json!({})).await;
    let client = proxy.client();
    let waiting = client.call("s__t", json!({})).await;
    assert!(
        waiting.text().contains("waiting for its turn"),
        "{waiting:?}"
    );
    proxy.until_metric("calls_in_flight", 0.0).await;
    proxy.admin("POST", "/servers/s/resume", json!({})).await;
    collect(&client, json!({})).await.seen();
    assert_eq!(puppet.count("tools/call"), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn cancelled_calls_hold_only_so_many_connections() {
    let server = OddServer::start(|seen| {
        seen.is("tools/call").then(|| {
            let (never_ends, response) = event_stream();
            std::mem::forget(never_ends);
            response
        })
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    for round in 0..10 {
        let start = |number| {
            proxy
                .client()
                .start_call("s__t", json!({"n": [round, number]}))
        };
        let calls = Vec::from_iter((0..25).map(start));
        until("the calls", async || {
            server.seen("tools/call").len() == 25 * (round + 1)
        })
        .await;
        calls.iter().for_each(JoinHandle::abort);
        proxy.until_metric("calls_in_flight", 0.0).await;
    }
    until("few descriptors", async || {
        proxy.get("metrics").await.1.lines().any(|line| {
            line.strip_prefix("process_open_fds ")
                .is_some_and(|it| it.parse::<u32>().unwrap() < 200)
        })
    })
    .await;
}

#[tokio::test]
async fn a_window_detaches_by_its_flag_and_a_command_just_waits() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &["--detach-after", "100ms"]).await;
    assert_eq!(window.call("t", gated()).await.failure(), STILL_RUNNING);
    puppet.open("go");
    until("the result", async || {
        window.call("t", gated()).await.failure().is_empty()
    })
    .await;
    assert_eq!(puppet.count("tools/call"), 1);

    let rig = Rig::new();
    rig.configure(
        json!({"s": puppet.entry_with(json!({"detachAfter": "1ms"}))}),
        json!({}),
    );
    assert_eq!(rig.run(&["call", "s__t"]).await.0, 0);
}

#[tokio::test]
async fn a_client_that_would_hide_the_notice_is_told_before_it_gets_an_old_result() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({"detachAfter": "100ms"})).await;
    let client = proxy.client().greet_as("claude-code", "2025-11-25").await;
    let arguments = json!({"gate": "go", "result": {"content": [], "structuredContent": {"n": 1}}});
    assert_eq!(
        client.call("s__t", arguments.clone()).await.failure(),
        STILL_RUNNING
    );
    puppet.open("go");
    proxy.until_metric("calls_in_flight", 0.0).await;
    let told = client.call("s__t", arguments.clone()).await;
    assert_eq!(told.failure(), "MCP_EARLIER_CALL unknown");
    assert!(is_earlier(&client.call("s__t", arguments).await));
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn after_a_legacy_hang_up_the_retry_joins_the_call() {
    let rig = Rig::new();
    let (puppet, proxy) = serve(&rig, json!({}), json!({})).await;
    let client = proxy.client().in_era(Legacy).await;
    let call = client.start_call("s__t", gated());
    puppet.until("tools/call", 1).await;
    hang_up(&proxy, call).await;
    let retry = client.start_call("s__t", gated());
    proxy.until_metric("calls_in_flight", 2.0).await;
    hang_up(&proxy, retry).await;

    let retry = client.start_call("s__t", gated());
    proxy.until_metric("calls_in_flight", 2.0).await;
    puppet.open("go");
    assert!(!is_earlier(&retry.await.unwrap()));
    assert_eq!(
        [
            puppet.count("tools/call"),
            puppet.count("notifications/cancelled")
        ],
        [1, 0]
    );
}

#[tokio::test]
async fn after_a_cancellation_the_retry_is_told_once_unless_the_tool_is_safe_to_repeat() {
    let hinted = |name, hint: &str| tool(name, json!({"annotations": {hint: true}}));
    let tools = json!([
        "t",
        hinted("read", "readOnlyHint"),
        hinted("put", "idempotentHint")
    ]);
    for (name, is_told) in [("s__t", true), ("s__read", false), ("s__put", false)] {
        let rig = Rig::new();
        let settings = json!({"maxConcurrentCalls": 1});
        let (puppet, proxy) = serve(&rig, json!({"tools": tools}), settings).await;
        let client = proxy.client();
        let call = client.start_call(name, gated());
        puppet.until("tools/call", 1).await;
        hang_up(&proxy, call).await;
        puppet.until("notifications/cancelled", 1).await;
        assert_eq!(proxy.metric("tool_calls_total", "cancelled").await, 1.0);
        if is_told {
            assert_eq!(client.call(name, gated()).await.failure(), MAY_HAVE_RUN);
        }
        let _again = client.start_call(name, gated());
        puppet.until("tools/call", 2).await;
    }
}

#[tokio::test]
async fn a_success_that_comes_despite_a_cancellation_goes_to_the_retry_and_an_error_does_not() {
    for (transport, fails) in [(None, false), (Some("http"), false), (None, true)] {
        let rig = Rig::new();
        let (puppet, proxy) = serve(&rig, json!({"transport": transport}), json!({})).await;
        let client = proxy.client();
        let arguments = json!({"gate": "go", "result": {"content": [], "isError": fails}});
        let call = client.start_call("s__t", arguments.clone());
        puppet.until("tools/call", 1).await;
        hang_up(&proxy, call).await;
        puppet.until("notifications/cancelled", 1).await;
        puppet.open("go");
        puppet.until("replied", 1).await;
        // By the end of another call, the proxy has read that reply.
        client.pid("s__t").await;

        let retry = client.call("s__t", arguments).await;
        assert_eq!(is_earlier(&retry), !fails);
        assert_eq!(retry.failure() == MAY_HAVE_RUN, fails);
        assert_eq!(puppet.count("tools/call"), 2);
    }
}

#[tokio::test]
async fn a_client_that_asked_hears_rising_progress_while_its_call_is_held_up() {
    let rig = Rig::new();
    let (_puppet, proxy) = serve(&rig, json!({}), json!({})).await;
    proxy.admin("POST", "/servers/s/pause", json!({})).await;
    let client = proxy.client();
    let arguments = json!({"progress": [null, null]});
    let calling = client.call_with("s__t", arguments, json!({"progressToken": "p"}));
    let resuming = async {
        until("a report", async || {
            !client.heard("notifications/progress").is_empty()
        })
        .await;
        proxy.admin("POST", "/servers/s/resume", json!({})).await;
    };
    tokio::join!(calling, resuming).0.seen();

    let heard = client.heard("notifications/progress");
    assert_eq!(heard[0]["message"], "The call is waiting for its turn.");
    assert!(heard.iter().all(|it| it["progressToken"] == "p"));
    let values = Vec::from_iter(heard.iter().map(|it| it["progress"].as_f64().unwrap()));
    assert!(
        values.len() >= 3 && values.is_sorted_by(|a, b| a < b),
        "{values:?}"
    );
    assert_eq!(values.last(), Some(&1.0));
}

#[tokio::test]
async fn a_server_that_answers_nothing_after_its_caller_gave_up_is_replaced() {
    let rig = Rig::new();
    let settings = json!({"connectTimeout": "2s", "callTimeout": "1h"});
    let (puppet, proxy) = serve(&rig, json!({}), settings).await;
    let client = proxy.client();
    let pid = client.pid("s__t").await;
    let call = client.start_call("s__t", json!({"gate": "never", "block": true}));
    puppet.until("tools/call", 2).await;
    hang_up(&proxy, call).await;
    until_gone(&pid).await;
    assert_eq!(proxy.metric("evictions_total", "unresponsive").await, 1.0);
    assert_eq!(client.reset("s__t").await, "notice");
}

#[tokio::test]
async fn a_detached_call_is_not_run_again_unawares_by_the_next_process() {
    let rig = Rig::new();
    let (puppet, first) = serve(&rig, json!({}), json!({"detachAfter": "100ms"})).await;
    let collected = json!({"gate": "early"});
    for arguments in [gated(), collected.clone()] {
        let reply = first.user("ann").call("s__t", arguments).await;
        assert_eq!(reply.failure(), STILL_RUNNING);
    }
    puppet.open("early");
    collect(&first.user("ann"), collected.clone()).await.seen();
    puppet.until("tools/call", 2).await;
    first.stop(Signal::KILL).await;
    puppet.open("go");

    let next = rig.start().await;
    let ann = next.user("ann");
    assert_eq!(collect(&ann, gated()).await.failure(), MAY_HAVE_RUN);
    assert_eq!(puppet.count("tools/call"), 2);
    collect(&ann, gated()).await.seen();
    collect(&ann, collected).await.seen();
}

#[tokio::test]
async fn stop_lets_a_windows_detached_call_finish_and_the_next_proxy_knows_of_it() {
    let laptop = Laptop::new();
    let puppet = laptop.puppet(json!({})).await;
    let mut window = laptop.wrap(&puppet, &["--detach-after", "100ms"]).await;
    let written = laptop.folder.join("written");
    let arguments = json!({"gate": "go", "write": written});
    assert_eq!(
        window.call("t", arguments.clone()).await.failure(),
        STILL_RUNNING
    );
    puppet.until("tools/call", 1).await;

    let first = laptop.status().await["pid"].take();
    signal(&first, Signal::TERM);
    until("the next proxy", async || {
        window.call("t", arguments.clone()).await.failure() == MAY_HAVE_RUN
    })
    .await;
    puppet.open("go");
    until_gone(&first).await;
    assert!(written.exists());
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn a_detached_call_is_collected_even_if_its_server_has_been_withdrawn() {
    for edit in [
        json!({"enabled": false}),
        json!({"command": "no-such-program"}),
        json!({"denyTools": ["t"]}),
    ] {
        let rig = Rig::new();
        let (puppet, proxy) = serve(&rig, json!({}), json!({"detachAfter": "100ms"})).await;
        let client = proxy.user("ann");
        assert_eq!(client.call("s__t", gated()).await.failure(), STILL_RUNNING);
        puppet.until("tools/call", 1).await;
        rig.configure(json!({"s": puppet.entry_with(edit)}), json!({}));
        proxy.reload().await;
        puppet.open("go");
        collect(&client, gated()).await.seen();
        assert_eq!(puppet.count("tools/call"), 1);
    }
}

#[tokio::test]
async fn a_call_for_another_account_never_gets_a_detached_calls_result() {
    let rig = Rig::new();
    let settings = json!({"detachAfter": "100ms", "env": {"ACCOUNT": "${header:X-Account}"}});
    let (puppet, proxy) = serve(&rig, json!({}), settings).await;
    let [live, test] = ["live", "test"].map(|it| proxy.user("ann").header("x-account", it));
    assert_eq!(live.call("s__t", gated()).await.failure(), STILL_RUNNING);
    puppet.open("go");
    assert_eq!(test.call("s__t", gated()).await.failure(), MAY_HAVE_RUN);
    assert_eq!(
        collect(&test, gated()).await.seen()["env"]["ACCOUNT"],
        "test"
    );
    assert_eq!(
        collect(&live, gated()).await.seen()["env"]["ACCOUNT"],
        "live"
    );
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn a_servers_progress_does_not_reach_the_model_past_a_hook_on_results() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let hook = json!({"on": "result", "url": service(|_, _| (200, json!({}))).await});
    let entry = puppet.entry_with(json!({"detachAfter": "100ms"}));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"hooks": [hook]}))
        .await;
    let (client, arguments) = (proxy.client(), json!({"progress": ["one"], "gate": "go"}));
    let call = || client.call_with("s__t", arguments.clone(), json!({"progressToken": 1}));
    let opening = async {
        puppet.until("tools/call", 1).await;
        puppet.open("one");
    };
    tokio::join!(call(), opening);
    let reply = call().await;
    assert_eq!(reply.failure(), STILL_RUNNING);
    assert!(!reply.text().contains("progress"), "{reply:?}");
}
