//! Elicitation, sampling, roots and logs, in all four pairs of eras.

use crate::rig::*;

#[tokio::test]
async fn every_kind_of_question_crosses_every_pair_of_eras_and_a_legacy_tool_runs_once() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({})).await;
    let proxy = rig.serve(servers, json!({})).await;
    let url = json!({"method": "elicitation/create", "params": {"mode": "url", "url": "https://example.com"}});
    let questions = [
        question(),
        url,
        json!({"method": "sampling/createMessage", "params": {"maxTokens": 1}}),
        json!({"method": "roots/list"}),
    ];
    for (name, puppet) in &puppets {
        for (era, question) in ERAS
            .into_iter()
            .flat_map(|era| questions.iter().map(move |question| (era, question)))
        {
            let answer = json!({"for": question});
            let client = proxy.client().answering(answer.clone()).in_era(era).await;
            assert_eq!(
                client
                    .call(&format!("{name}__t"), json!({"ask": question}))
                    .await
                    .seen()["answer"]["result"],
                answer,
                "{name} {era:?}"
            );
            let [asked] = &client.heard(question["method"].as_str().unwrap())[..] else {
                panic!("not asked once")
            };
            assert_eq!(
                asked["elicitationId"].is_string(),
                era == Legacy && asked["mode"] == "url"
            );
        }
        assert_eq!(
            puppet.count("tools/call"),
            if name.ends_with("legacy") { 8 } else { 16 }
        );
    }
    assert!(
        puppets[0].1.events("initialize")[0]["message"]["params"]["capabilities"]["roots"]
            .is_null()
    );
}

#[tokio::test]
async fn a_client_that_cannot_answer_is_not_asked() {
    let rig = Rig::new();
    let servers = json!({"legacy": rig.puppet(json!({})).await.entry(), "modern": rig.puppet(json!({"era": "modern"})).await.entry()});
    let proxy = rig.serve(servers, json!({})).await;
    for era in ERAS {
        let client = proxy.client().in_era(era).await;
        assert_eq!(
            client
                .call("legacy__t", json!({"ask": question()}))
                .await
                .seen()["answer"]["error"]["code"],
            -32601
        );
        assert_eq!(client.heard("elicitation/create"), [] as [Value; 0]);
    }
    let unanswered = proxy
        .client()
        .in_era(Legacy)
        .await
        .call("modern__t", json!({"ask": question()}))
        .await;
    assert_eq!(unanswered.failure(), "MCP_CONNECTION_CLOSED unknown");
}

#[tokio::test]
async fn a_question_or_log_that_could_be_anothers_is_refused_even_after_they_gave_up() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let asker = proxy.client().answering(json!({})).in_era(Legacy).await;
    let is_answered = async || {
        asker
            .call("s__t", json!({"ask": question(), "log": ["info"]}))
            .await
            .seen()["answer"]["result"]
            .is_object()
    };
    let other = proxy
        .thread("other")
        .start_call("s__t", json!({"gate": "go"}));
    puppet.until("tools/call", 1).await;
    assert!(!is_answered().await);
    other.abort();
    puppet.until("notifications/cancelled", 1).await;
    assert!(!is_answered().await && asker.heard("notifications/message").is_empty());
    puppet.open("go");
    until("the abandoned call's reply", async || is_answered().await).await;
}

#[tokio::test]
async fn a_held_call_is_bound_to_its_caller_and_request_and_resumes_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let (owner, params) = (
        proxy.client().answering(json!({})),
        json!({"name": "s__t", "arguments": {"ask": question()}}),
    );
    let state = |reply: Reply| {
        with(
            params.clone(),
            json!({"requestState": reply.result()["requestState"]}),
        )
    };
    let held = state(owner.request("tools/call", params.clone()).await);
    // A retry without the answer is asked again.
    let retry = with(
        state(owner.request("tools/call", held.clone()).await),
        json!({"inputResponses": {"question": {"action": "decline"}}}),
    );

    assert_eq!(
        proxy
            .thread("thief")
            .request("tools/call", retry.clone())
            .await
            .code(),
        -32602
    );
    for wrong in [
        json!({"arguments": {}}),
        json!({"requestState": "made-up"}),
        held,
    ] {
        assert_eq!(
            owner
                .request("tools/call", with(retry.clone(), wrong))
                .await
                .code(),
            -32602
        );
    }
    assert_eq!(
        owner.request("tools/call", retry.clone()).await.seen()["answer"]["result"]["action"],
        "decline"
    );
    assert_eq!(
        (
            owner.request("tools/call", retry).await.code(),
            puppet.count("tools/call")
        ),
        (-32602, 1)
    );
}

#[tokio::test]
async fn a_held_call_outlives_the_call_timeout_but_not_the_absolute_limit() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"callTimeout": "1s", "maxCallTime": "2500ms"}))}),
            json!({}),
        )
        .await;
    let (owner, params) = (
        proxy.client().answering(json!({})),
        json!({"name": "s__t", "arguments": {"ask": question()}}),
    );
    let held = owner.request("tools/call", params.clone()).await;
    puppet.until("answer", 1).await;
    assert!(puppet.events("answer")[0]["message"]["error"].is_object());
    let late = owner
        .request(
            "tools/call",
            with(
                params,
                json!({"requestState": held.result()["requestState"]}),
            ),
        )
        .await;
    assert_eq!(
        (late.failure().as_str(), late.text().contains("maxCallTime")),
        ("MCP_TOOL_TIMEOUT unknown", true)
    );
}

#[tokio::test]
async fn logs_follow_the_callers_level() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({"isolation": "thread"})).await;
    let proxy = rig.serve(servers, json!({})).await;
    for (name, _) in &puppets {
        let (tool, logs) = (format!("{name}__t"), json!({"log": ["debug", "error"]}));
        let (silent, modern, legacy) = (
            proxy.client(),
            proxy.client(),
            proxy.client().in_era(Legacy).await,
        );
        legacy
            .request("logging/setLevel", json!({"level": "warning"}))
            .await
            .result();
        legacy.call(&tool, logs.clone()).await;
        silent.call(&tool, logs.clone()).await;
        modern
            .call_with(
                &tool,
                logs,
                json!({"io.modelcontextprotocol/logLevel": "debug"}),
            )
            .await;
        assert_eq!(
            [silent, legacy, modern].map(|client| client.heard("notifications/message").len()),
            [0, 1, 2],
            "{name}"
        );
    }
    assert_eq!(puppets[0].1.count("logging/setLevel"), 2);
}

#[tokio::test]
async fn each_of_one_callers_calls_gets_its_own_question() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let client = proxy.client().answering(json!({"action": "accept"}));
    client
        .request(
            "tools/call",
            json!({"name": "s__t", "arguments": {"ask": question()}}),
        )
        .await
        .result();
    assert_eq!(
        client.call("s__t", json!({"ask": question()})).await.seen()["answer"]["result"]["action"],
        "accept"
    );
}

#[tokio::test]
async fn a_malformed_or_oversized_answer_ends_the_question_as_an_error() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"maxMessageBytes": 50_000}),
        )
        .await;
    for answer in [json!(7), json!({"content": "x".repeat(60_000)})] {
        let client = proxy.client().answering(answer).in_era(Legacy).await;
        assert_eq!(
            client.call("s__t", json!({"ask": question()})).await.seen()["answer"]["error"]["code"],
            -32600
        );
    }
}

#[tokio::test]
async fn a_drain_ends_an_open_question_whose_answer_could_not_get_in() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"drainTimeout": "1h"}),
        )
        .await;
    let client = proxy.client().answering(Value::Null).in_era(Legacy).await;
    let call = client.start_call("s__t", json!({"ask": question()}));
    until("the question", async || {
        !client.heard("elicitation/create").is_empty()
    })
    .await;
    assert_eq!(proxy.stop(Signal::TERM).await, Some(0));
    assert!(call.await.unwrap().seen()["answer"]["error"].is_object());
}

#[tokio::test]
async fn a_tasks_question_never_reaches_another_caller_on_a_shared_session() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry_with(json!({"isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let (owner, other) = (
        proxy.thread("a").answering(json!({})),
        proxy.thread("b").answering(json!({})),
    );
    owner
        .call("s__t", json!({"result": {"task": {"taskId": "own-id"}}}))
        .await
        .result();
    let mut related = question();
    related["params"]["_meta"] =
        json!({"io.modelcontextprotocol/related-task": {"taskId": "own-id"}});
    for (client, question, is_asked) in [
        (&other, &related, false),
        (&other, &question(), false),
        (&owner, &related, true),
    ] {
        assert_eq!(
            client.call("s__t", json!({"ask": question})).await.seen()["answer"]["result"]
                .is_object(),
            is_asked
        );
    }
    assert!(
        !owner.heard("elicitation/create")[0]
            .to_string()
            .contains("own-id")
    );
}

#[tokio::test]
async fn a_question_travels_on_a_request_that_can_carry_it() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"gates": {"completion/complete": "never"}}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().answering(json!({}));
    let asking = client.start_call("s__t", json!({"gate": "go", "ask": question()}));
    puppet.until("tools/call", 1).await;
    let completion = json!({"ref": {"type": "ref/prompt", "name": "s__greet"}});
    let _newer =
        tokio::spawn(async move { client.request("completion/complete", completion).await });
    puppet.until("completion/complete", 1).await;
    puppet.open("go");
    assert!(asking.await.unwrap().seen()["answer"]["result"].is_object());
}

#[tokio::test]
async fn a_held_call_resumes_through_two_proxies() {
    let rigs = [Rig::new(), Rig::new()];
    let inner = rigs[0]
        .serve(
            json!({"s": rigs[0].puppet(json!({})).await.entry()}),
            json!({}),
        )
        .await;
    let outer = rigs[1]
        .serve(
            json!({"inner": {"url": inner.url, "prefix": false}}),
            json!({}),
        )
        .await;
    for era in ERAS {
        let client = outer
            .client()
            .answering(json!({"action": "accept"}))
            .in_era(era)
            .await;
        assert_eq!(
            client.call("s__t", json!({"ask": question()})).await.seen()["answer"]["result"]["action"],
            "accept"
        );
    }
}

#[tokio::test]
async fn a_finished_task_no_longer_keeps_others_from_being_asked() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"results": {"tasks/get": {"taskId": "own-id", "status": "completed"}}}))
        .await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let (owner, other) = (proxy.thread("a"), proxy.thread("b").answering(json!({})));
    let task = owner
        .call("s__t", json!({"result": {"task": {"taskId": "own-id"}}}))
        .await
        .result()["task"]
        .clone();
    owner.request("tasks/get", task).await.result();
    assert!(
        other.call("s__t", json!({"ask": question()})).await.seen()["answer"]["result"].is_object()
    );
}

#[tokio::test]
async fn news_of_a_task_or_an_elicitation_reaches_who_began_it_and_not_who_is_in_flight() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"isolation": "shared"}))}),
            json!({}),
        )
        .await;
    let (owner, other) = (
        proxy.thread("a").answering(json!({})).in_era(Legacy).await,
        proxy.client().in_era(Legacy).await,
    );
    let _stream = owner.listen(json!({})).await;
    let url = json!({"method": "elicitation/create", "params": {"mode": "url", "elicitationId": "asked"}});
    owner.call("s__t", json!({"ask": url})).await.seen();
    let required = json!({"code": -32042, "message": "", "data": {"elicitations": [{"elicitationId": "required"}]}});
    owner.call("s__t", json!({"error": required})).await.code();
    let task = owner
        .call("s__t", json!({"result": {"task": {"taskId": "own-id"}}}))
        .await
        .result()["task"]
        .clone();

    let [complete, status] = [
        "notifications/elicitation/complete",
        "notifications/tasks/status",
    ];
    let ids = ["unknown", "asked", "required"].map(|id| json!({"elicitationId": id}));
    for (method, params) in ids
        .iter()
        .map(|id| (complete, id.clone()))
        .chain([(status, json!({"taskId": "own-id"}))])
    {
        other
            .call(
                "s__t",
                json!({"tell": {"jsonrpc": "2.0", "method": method, "params": params}}),
            )
            .await
            .seen();
    }
    until("the task's status", async || {
        !owner.heard(status).is_empty()
    })
    .await;
    assert_eq!(
        (owner.heard(status), owner.heard(complete)),
        (vec![task], ids[1..].to_vec())
    );
    assert!(other.heard(complete).is_empty() && other.heard(status).is_empty());
}
