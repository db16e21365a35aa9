//! Profiles that search for tools instead of listing them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::rig::*;

async fn search(client: &Client, arguments: Value) -> Value {
    client.call("search_tools", arguments).await.seen()
}

async fn found(client: &Client, query: &str) -> Vec<String> {
    let answer = search(client, json!({"query": query})).await;
    let tools = answer["tools"].as_array().unwrap().iter();
    tools
        .map(|tool| tool["name"].as_str().unwrap().into())
        .collect()
}

fn described(name: &str, description: &str) -> Value {
    tool(name, json!({"description": description}))
}

fn searching(more: Value) -> Value {
    json!({"profiles": {"default": with(json!({"search": true}), more)}})
}

#[tokio::test]
async fn search_ranks_whole_definitions_and_calls_only_what_the_profile_allows() {
    let rig = Rig::new();
    let described = json!({"name": "review", "description": "Comments on a pull request.", "inputSchema": {"type": "object"}});
    let puppet = rig
        .puppet(
            json!({"tools": [described, "listPullRequests", "delete_pull_request", "unrelated"]}),
        )
        .await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            json!({"profiles": {"default": {"search": true, "denyTools": ["*delete*"]}}}),
        )
        .await;
    let client = proxy.client();
    assert_eq!(client.names().await, ["search_tools", "call_tool"]);
    let found = client
        .call("search_tools", json!({"query": "pull request"}))
        .await
        .seen();
    assert_eq!(
        found["tools"],
        json!([{"name": "s__listPullRequests", "inputSchema": {"type": "object"}}, with(described, json!({"name": "s__review"}))])
    );
    let called = client
        .call(
            "call_tool",
            json!({"name": "s__review", "arguments": {"a": 1}}),
        )
        .await
        .seen();
    assert_eq!(
        json!([called["params"]["name"], called["params"]["arguments"]]),
        json!(["review", {"a": 1}])
    );
    assert_eq!(
        client
            .call("call_tool", json!({"name": "s__delete_pull_request"}))
            .await
            .code(),
        -32602
    );
}

#[tokio::test]
async fn words_match_by_stem_prefix_parameter_and_script() {
    let rig = Rig::new();
    let schema = json!({"type": "object", "properties": {"timeZone": {"type": "string", "enum": ["Lisbon"]}}});
    let tools = json!([
        described("glob", "Great for finding things in a GitHub repository."),
        tool("now", json!({"inputSchema": schema})),
        described("weather", "查询城市的天气预报"),
        "turn_on",
        "turn_off",
    ]);
    let puppet = rig.puppet(json!({"tools": tools})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), searching(json!({})))
        .await;
    let client = proxy.client();
    for (query, expected) in [
        ("find", &["s__glob"][..]),
        ("repo", &["s__glob"]),
        ("github", &["s__glob"]),
        ("the zone", &["s__now"]),
        ("lisbon", &["s__now"]),
        ("明天天气怎么样", &["s__weather"]),
        ("turn off the lamp", &["s__turn_off", "s__turn_on"]),
        ("switch off", &[]),
    ] {
        assert_eq!(found(&client, query).await, expected, "{query}");
    }
}

#[tokio::test]
async fn the_model_is_told_what_there_is_but_not_what_is_hidden() {
    let rig = Rig::new();
    let files = rig
        .puppet(
            json!({"tools": [described("read", "Reads a file.\nAt length."), "write", "secret"]}),
        )
        .await;
    let git = rig.puppet(json!({"tools": ["log"]})).await;
    let servers = json!({"files": files.entry(), "git": git.entry()});
    let proxy = rig
        .serve(servers, searching(json!({"denyTools": ["*secret"]})))
        .await;
    let client = proxy.client();
    let description = client.tools().await[0]["description"].to_string();
    assert!(
        description.ends_with(r#"- files (2): files__read files__write\n- git (1): git__log""#),
        "{description}"
    );
    let narrowed = proxy.client().header("x-mcp-tools", "git__*");
    assert!(!narrowed.tools().await.to_string().contains("files"));

    let first = search(&client, json!({"server": "files", "limit": 1})).await;
    assert_eq!(
        first["tools"],
        json!([{"name": "files__read", "description": "Reads a file."}])
    );
    assert!(
        first["hint"]
            .as_str()
            .unwrap()
            .ends_with("1 more follow from offset 1.")
    );
    let second = search(&client, json!({"server": "files", "offset": 1})).await;
    assert_eq!(
        second["tools"],
        json!([{"name": "files__write", "description": ""}])
    );
    assert_eq!(found(&client, "files__write").await[0], "files__write");

    for (arguments, advice) in [
        (json!({"query": "log", "server": "files"}), "Try other"),
        (json!({"server": "gti"}), "no server \"gti\""),
    ] {
        let nothing = search(&client, arguments).await;
        let hint = nothing["hint"].as_str().unwrap();
        assert!(
            nothing["tools"] == json!([]) && hint.contains(advice) && hint.contains("git (1)"),
            "{hint}"
        );
    }

    let _stream = client.listen(json!({})).await;
    git.rescript(json!({"tools": ["log", "diff"]}));
    proxy
        .admin("POST", "/servers/git/refresh", Value::Null)
        .await;
    until("the change", async || {
        !client.heard("notifications/tools/list_changed").is_empty()
    })
    .await;
}

#[tokio::test]
async fn some_tools_are_listed_directly_and_harmless_ones_have_their_own_wrapper() {
    let rig = Rig::new();
    let reading = tool("read", json!({"annotations": {"readOnlyHint": true}}));
    let puppet = rig
        .puppet(json!({"tools": [reading, "write", "often"]}))
        .await;
    let profile = searching(json!({"alwaysList": ["s__often"], "readOnlyCalls": true}));
    let proxy = rig.serve(json!({"s": puppet.entry()}), profile).await;
    let client = proxy.client();
    assert_eq!(
        client.names().await,
        [
            "s__often",
            "search_tools",
            "call_tool",
            "call_read_only_tool"
        ]
    );
    let tools = client.tools().await;
    assert_eq!(
        json!([tools[2]["annotations"], tools[3]["annotations"]]),
        json!([null, {"readOnlyHint": true}])
    );

    client.call("s__often", json!({})).await.seen();
    assert_eq!(client.call("s__write", json!({})).await.code(), -32602);
    client
        .call("call_read_only_tool", json!({"name": "s__read"}))
        .await
        .seen();
    let refused = client
        .call("call_read_only_tool", json!({"name": "s__write"}))
        .await;
    assert_eq!(
        (refused.failure().as_str(), puppet.count("tools/call")),
        ("MCP_DENIED not_sent", 2)
    );
}

#[tokio::test]
async fn call_tool_takes_json_text_and_explains_what_it_can_not_take() {
    let rig = Rig::new();
    let schema = json!({"type": "object", "required": ["path"], "properties": {"depth": {"type": "integer"}}});
    let puppet = rig
        .puppet(json!({"tools": [tool("t", json!({"inputSchema": schema}))]}))
        .await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), searching(json!({})))
        .await;
    let client = proxy.client();
    let call = async |arguments: Value| {
        client
            .call("call_tool", json!({"name": "s__t", "arguments": arguments}))
            .await
    };

    for bad in [json!("{\"a\":"), json!("[1]"), json!([1]), json!(7)] {
        let reply = call(bad).await;
        assert!(reply.result()["isError"] == true && reply.text().contains("to be an object"));
    }
    let flattened = client
        .call("call_tool", json!({"name": "s__t", "path": "x"}))
        .await;
    assert!(flattened.text().contains("not beside `name`"));
    assert_eq!(client.call("call_tool", json!({})).await.code(), -32602);
    assert_eq!(puppet.count("tools/call"), 0);

    let seen = call(json!("{\n \"a\": 1.50\n}")).await.seen();
    assert_eq!(seen["params"]["arguments"], json!({"a": 1.5}));

    let failure = json!({"content": [{"type": "text", "text": "no"}], "isError": true});
    let explained = call(json!({"depth": "3", "result": failure})).await;
    let explanation = explained.result()["content"][1]["text"].as_str().unwrap();
    assert!(explanation.contains(r#""path" is missing; "depth" must be of type integer"#));
    let unexplained = call(json!({"path": "x", "result": failure})).await;
    assert_eq!(unexplained.result()["content"], failure["content"]);
}

/// What the proxy asks an endpoint that has failed.
const PROBE: &str = "hello";

/// Knows two meanings, takes one text at a time, and notes each. Like llama.cpp, it answers 500 to
/// some.
async fn embeddings_endpoint(status: Arc<AtomicU16>, texts: Arc<Mutex<Vec<String>>>) -> String {
    service(move |path, body| {
        let body: Value = serde_json::from_str(body).unwrap();
        assert_eq!((path, &body["model"]), ("/v1/embeddings", &json!("tiny")));
        let inputs: Vec<String> = serde_json::from_value(body["input"].clone()).unwrap();
        let embed = |(index, text): (usize, &String)| {
            let is_about_the_web = text.contains("URL") || text.contains("web page");
            json!({"index": index, "embedding": if is_about_the_web { [0.9, 0.1] } else { [-0.2, 0.7] }})
        };
        let data: Vec<Value> = inputs.iter().enumerate().map(embed).rev().collect();
        if inputs.len() > 1 {
            return (413, json!({}));
        }
        if inputs[0].contains("overlong") {
            return (500, json!({}));
        }
        texts.lock().extend(inputs.into_iter().filter(|it| it != PROBE));
        (status.load(Relaxed), json!({"data": data}))
    })
    .await
}

#[tokio::test]
async fn embeddings_find_by_meaning_are_stored_and_can_be_done_without() {
    let rig = Rig::new();
    let (status, texts) = (Arc::new(AtomicU16::new(200)), Arc::default());
    let endpoint = embeddings_endpoint(status.clone(), Arc::clone(&texts)).await;
    let fetch = described("fetch", "Gets a URL.");
    let puppet = rig
        .puppet(json!({"tools": ["overlong", "add", fetch]}))
        .await;
    let embeddings = json!({"url": format!("{endpoint}/v1"), "model": "tiny", "timeout": "60s"});
    let sidecar = with(searching(json!({})), json!({"embeddings": embeddings}));
    let proxy = rig.serve(json!({"s": puppet.entry()}), sidecar).await;
    assert_eq!(found(&proxy.client(), "web page").await[0], "s__fetch");
    assert_eq!(texts.lock().drain(..).count(), 3);

    proxy.stop(Signal::TERM).await;
    let proxy = rig.start().await;
    puppet.rescript(json!({"tools": ["add", fetch, "subtract"]}));
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    let client = proxy.client();
    assert_eq!(found(&client, "web page").await[0], "s__fetch");
    assert_eq!(*texts.lock(), ["web page", "subtract:  "]);

    // A query that is refused costs no other query its vectors.
    assert_eq!(found(&client, "add overlong").await, ["s__add"]);
    assert_eq!(found(&client, "web page").await[0], "s__fetch");
    status.store(500, Relaxed);
    assert_eq!(found(&client, "add").await, ["s__add"]);
    assert!(found(&client, "web page").await.is_empty());
}

#[tokio::test]
async fn under_a_limit_fewer_whole_definitions_are_returned_even_through_the_wrapper() {
    let rig = Rig::new();
    let tools = ["a", "b", "c"].map(|name| described(name, &"word ".repeat(20)));
    let puppet = rig.puppet(json!({"tools": tools})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry()}),
            searching(json!({"maxResultChars": 400})),
        )
        .await;
    let wrapped = json!({"name": "search_tools", "arguments": {"query": "word"}});
    let answer = proxy.client().call("call_tool", wrapped).await.seen();
    assert_eq!(answer["tools"].as_array().unwrap().len(), 2);
    assert_eq!(answer["hint"], "More follow from offset 2.");
}

#[tokio::test]
async fn searches_count_against_the_rate_limit_but_plain_pages_do_not() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let profile = json!({"maxResultChars": 500, "rateLimit": {"perSecond": 0.001, "burst": 2}});
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), searching(profile))
        .await;
    let client = proxy.client();
    assert_eq!(found(&client, "s__t").await, ["s__t"]);
    let long = client
        .call(
            "call_tool",
            json!({"name": "s__t", "arguments": {"bytes": 900}}),
        )
        .await;
    let cursor = &long.result()["_meta"]["mcp-sidecar/cursor"];
    for (tool, arguments, failure) in [
        (
            "search_tools",
            json!({"query": "t"}),
            "MCP_RATE_LIMITED not_sent",
        ),
        (
            "read_result",
            json!({"cursor": cursor, "pattern": "x"}),
            "MCP_RATE_LIMITED not_sent",
        ),
        ("read_result", json!({"cursor": cursor}), ""),
    ] {
        assert_eq!(client.call(tool, arguments).await.failure(), failure);
    }
}

#[tokio::test]
async fn profiles_that_share_an_index_each_find_only_their_own_tools() {
    let rig = Rig::new();
    let tools = ["a", "b"].map(|name| described(name, "word"));
    let puppet = rig.puppet(json!({"tools": tools})).await;
    let hiding = |tool: &str| json!({"search": true, "denyTools": [tool]});
    let profiles = json!({"profiles": {"default": hiding("s__a"), "other": hiding("s__b")}});
    let proxy = rig.serve(json!({"s": puppet.entry()}), profiles).await;
    assert_eq!(found(&proxy.client(), "word").await, ["s__b"]);
    assert_eq!(
        found(&proxy.client().profile("other"), "word").await,
        ["s__a"]
    );
}

#[tokio::test]
async fn an_app_works_under_search_and_keeps_its_own_tools_from_the_model() {
    let rig = Rig::new();
    let with_ui = |name, ui| tool(name, json!({"_meta": {"ui": ui}}));
    let tools = json!([
        with_ui("show_cart", json!({"resourceUri": "ui://cart"})),
        with_ui("pay_cart", json!({"visibility": ["app"]})),
        "count_cart",
    ]);
    let shop = rig.puppet(json!({"tools": tools})).await;
    let plain = rig.puppet(json!({})).await;
    let servers = json!({"s": shop.entry(), "plain": plain.entry()});
    let proxy = rig.serve(servers, searching(json!({}))).await;
    let client = proxy.client();
    let listed = ["s__show_cart", "s__pay_cart", "search_tools", "call_tool"];
    assert_eq!(client.names().await, listed);

    let told = [
        client.tools().await[2].clone(),
        search(&client, json!({"query": "s__pay_cart"})).await,
        search(&client, json!({"server": "s"})).await,
    ];
    for text in told.map(|it| it.to_string()) {
        assert!(
            text.contains("s__count_cart") && !text.contains("pay_cart"),
            "{text}"
        );
    }
    let wrapped = client
        .call("call_tool", json!({"name": "s__pay_cart"}))
        .await;
    assert_eq!((wrapped.code(), shop.count("tools/call")), (-32602, 0));

    for by_the_page in ["s__show_cart", "s__pay_cart", "s__count_cart"] {
        client.call(by_the_page, json!({})).await.seen();
    }
    assert_eq!(client.call("plain__t", json!({})).await.code(), -32602);
}
