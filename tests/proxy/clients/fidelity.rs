//! What is relayed arrives as it was sent, but for the listed edits.

use futures_util::future::join_all;

use crate::rig::*;

const ODD: &str =
    r#"{"z":1, "a" :123456789012345678901234567890,"f":1.10,"e":1e400,"s":"\ud83d\u00e9","z":[ ]}"#;

#[tokio::test]
async fn results_and_arguments_arrive_byte_for_byte() {
    let rig = Rig::new();
    let (puppets, servers) = rig.every_kind(json!({})).await;
    let proxy = rig.serve(servers, json!({})).await;
    let members =
        format!(r#""x-new" : 2.50,"content":[{{"type":"hologram"}}], "structuredContent":{ODD}"#);
    for (era, (name, puppet)) in ERAS
        .into_iter()
        .flat_map(|era| puppets.iter().map(move |puppet| (era, puppet)))
    {
        let (client, tool) = (proxy.client().in_era(era).await, format!("{name}__t"));
        assert!(
            client
                .call(&tool, json!({"raw": format!("{{{members}}}")}))
                .await
                .raw
                .contains(&members)
        );

        let message = client.message(
            "tools/call",
            json!({"name": tool, "arguments": "HERE", "x-param": 7}),
        );
        client
            .post(&message, format!("{message:#}").replace("\"HERE\"", ODD))
            .await
            .result();
        let received = puppet.events("tools/call").pop().unwrap()["text"]
            .as_str()
            .unwrap()
            .to_owned();
        assert!(
            received.contains(ODD) && received.contains(r#""x-param": 7"#),
            "{received}"
        );
    }
}

#[tokio::test]
async fn definitions_keep_every_field_but_those_that_break_legacy_clients() {
    let rig = Rig::new();
    let tool = |name, anything| json!({"x-cost": 3, "name": name, "inputSchema": {"type": "object", "properties": {"z": anything, "a": {}}}});
    let output = json!({"outputSchema": {"type": "array"}});
    let puppet = rig
        .puppet(json!({"era": "modern", "tools": [with(tool("t", json!(true)), output.clone())]}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;

    let modern = proxy.client().request("tools/list", json!({})).await;
    let tools = [with(tool("s__t", json!(true)), output)];
    assert_eq!(
        modern.result().to_string(),
        json!({"tools": tools, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"})
            .to_string()
    );
    let legacy = proxy
        .client()
        .in_era(Legacy)
        .await
        .request("tools/list", json!({}))
        .await;
    assert_eq!(
        legacy.result().to_string(),
        json!({"tools": [tool("s__t", json!({}))]}).to_string()
    );
}

#[tokio::test]
async fn older_revisions_get_text_for_content_that_they_do_not_know() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let content = json!([{"type": "audio", "data": "", "mimeType": "audio/wav"}, {"type": "resource_link", "name": "n", "uri": "a://b"}]);
    for (version, kinds) in [
        ("2024-11-05", ["text", "text"]),
        ("2025-03-26", ["audio", "text"]),
        ("2025-06-18", ["audio", "resource_link"]),
    ] {
        let reply = proxy
            .client()
            .greet(version)
            .await
            .call("s__t", json!({"result": {"content": content}}))
            .await;
        assert_eq!(
            [0, 1].map(|at| reply.result()["content"][at]["type"].clone()),
            kinds
        );
    }
}

#[tokio::test]
async fn equal_ids_in_one_session_never_cross() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().in_era(Legacy).await;
    let calls: Vec<_> = (0..16)
        .map(|n| client.start_call("s__t", json!({"gate": "go", "n": n})))
        .collect();
    puppet.until("tools/call", 16).await;
    puppet.open("go");
    for (n, reply) in join_all(calls).await.into_iter().enumerate() {
        assert_eq!(reply.unwrap().seen()["params"]["arguments"]["n"], n);
    }
}

#[tokio::test]
async fn a_second_name_cannot_slip_past_the_filter() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"tools": ["t", "secret"], "denyTools": ["secret"]}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let client = proxy.client().in_era(Legacy).await;
    for key in ["name", r"n\u0061me", "Name"] {
        let body = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"{key}":"secret","name":"s__t"}}}}"#
        );
        assert_eq!(client.post(&Value::Null, body).await.code(), -32602);
    }
    assert_eq!(
        client
            .request("tools/call", json!({"name": "s__t", "Arguments": {}}))
            .await
            .code(),
        -32602
    );
    assert_eq!(puppet.count("tools/call"), 0);
}

#[tokio::test]
async fn trace_context_passes_and_the_proxys_own_keys_do_not() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({"s": rig.puppet(json!({})).await.entry()}), json!({}))
        .await;
    let kept = json!({"traceparent": "00-1-2-01", "a.b/c": 1});
    let meta = with(
        kept.clone(),
        json!({"mcp-sidecar/user": "u", "Headers": {"X-User": "forged"}}),
    );
    let seen = proxy
        .client()
        .call_with("s__t", json!({}), meta)
        .await
        .seen();
    let sent = &seen["params"]["_meta"];
    assert_eq!(
        *sent,
        with(kept, json!({"progressToken": sent["progressToken"]}))
    );
}

#[tokio::test]
async fn marked_parameters_are_checked_in_front_and_mirrored_behind() {
    let rig = Rig::new();
    let tool = |name, kind| json!({"name": name, "inputSchema": {"type": "object", "properties": {"r": {"type": kind, "x-mcp-header": "R"}}}});
    let puppet = rig
        .puppet(json!({"transport": "http", "era": "modern", "tools": [tool("t", "string"), tool("bad", "array")]}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    assert_eq!(proxy.client().names().await, ["s__t"]);
    let seen = proxy
        .client()
        .in_era(Legacy)
        .await
        .call("s__t", json!({"r": "é"}))
        .await
        .seen();
    assert_eq!(
        ["mcp-param-r", "mcp-name"].map(|name| seen["headers"][name].clone()),
        ["=?base64?w6k=?=", "t"]
    );

    let honest = proxy.client().header("mcp-param-r", "eu");
    honest.call("s__t", json!({"r": "eu"})).await.seen();
    for liar in [honest, proxy.client()] {
        let reply = liar.call("s__t", json!({"r": "us"})).await;
        assert_eq!((reply.status, reply.code()), (400, -32020));
    }
}

#[tokio::test]
async fn a_large_result_arrives_byte_for_byte_around_the_parts_that_are_not_copied() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    for length in [64 << 10, 256 << 10, (3 << 20) + 1] {
        let long = "é".repeat(length / 2);
        let members = format!(
            r#" "content" : [{{"type":"text","text":"{long}"}}] ,"n":1.50, "more":"{long}" "#
        );
        let reply = proxy
            .client()
            .call("s__t", json!({"raw": format!("{{{members}}}")}))
            .await;
        let expected =
            format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{{members},"resultType":"complete"}}}}"#);
        assert!(reply.raw == expected);
    }
    proxy.until_metric("bytes_in_flight", 0.0).await;
}
