//! Servers whose lists and replies bend the specification.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::rig::*;

#[tokio::test]
async fn a_mended_tool_is_served_reported_and_pinned_as_it_was_listed() {
    let rig = Rig::new();
    let tool = |execution| json!({"name": "t", "description": null, "execution": execution, "inputSchema": {"type": "object"}});
    let puppet = rig.puppet(json!({"tools": [tool(Value::Null)]})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"pin": true}))}),
            json!({}),
        )
        .await;
    let list = proxy.client().request("tools/list", json!({})).await;
    assert_eq!(
        list.result()["tools"],
        json!([{"name": "s__t", "inputSchema": {"type": "object"}}])
    );
    let (_, output) = rig.run(&["tools"]).await;
    assert!(
        output.contains("mended t: without its invalid /description, /execution"),
        "{output}"
    );

    puppet.rescript(json!({"tools": [tool(json!(7))]}));
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    proxy.client().until_names(&[]).await;
}

#[tokio::test]
async fn two_servers_output_schemas_do_not_share_an_id() {
    let rig = Rig::new();
    let mut servers = json!({});
    for (name, title) in [("a", "one"), ("b", "one"), ("c", "other")] {
        let schema = json!({"type": "object", "$id": "urn:x:result", "title": title});
        let tool = json!({"name": "t", "inputSchema": {"type": "object"}, "outputSchema": schema});
        servers[name] = rig.puppet(json!({"tools": [tool]})).await.entry();
    }
    let proxy = rig.serve(servers, json!({})).await;
    let list = proxy.client().request("tools/list", json!({})).await;
    let has_schema =
        [0, 1, 2].map(|index| list.result()["tools"][index]["outputSchema"].is_object());
    assert_eq!(has_schema, [true, true, false]);
}

#[tokio::test]
async fn an_empty_cursor_is_followed_unless_it_meant_the_end() {
    for (second_page, expected) in [
        ("more", &["s__t", "s__more"][..]),
        ("t", &["s__t"]),
        ("", &["s__t"]),
    ] {
        let server = OddServer::start(move |seen| {
            let reply = match seen.message["params"]["cursor"].as_str() {
                _ if !seen.is("tools/list") => return None,
                None => seen
                    .reply()
                    .replace(r#""tools""#, r#""nextCursor":"","tools""#),
                Some(_) if second_page.is_empty() => seen.error(-32602, "Invalid cursor"),
                Some(_) => seen.reply().replace(r#""t""#, &format!("{second_page:?}")),
            };
            Some(respond(200, &[], reply))
        })
        .await;
        let rig = Rig::new();
        let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
        assert_eq!(proxy.client().names().await, expected);
        assert_eq!(
            proxy.admin("GET", "/servers/s", Value::Null).await.1["leftOut"],
            json!([])
        );
    }
}

#[tokio::test]
async fn a_header_mismatch_has_the_server_listed_again() {
    let rig = Rig::new();
    let puppet = rig
        .puppet(json!({"transport": "http", "era": "modern"}))
        .await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    puppet.rescript(json!({"tools": ["t", "new"]}));
    let orders = json!({"error": {"code": -32020, "message": "Header mismatch"}});
    assert_eq!(proxy.client().call("s__t", orders).await.code(), -32020);
    proxy.client().until_names(&["s__t", "s__new"]).await;
}

#[tokio::test]
async fn an_unreadable_reply_fails_its_call_at_once() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let entry = puppet.entry_with(json!({"callTimeout": "1h"}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    for raw in [
        r#"{"mean":NaN}"#,
        r#"{"a":"\x"}"#,
        "7",
        r#"{},"method_":1,"jsonrpc":"2.0","error":{"a":+1}"#,
    ] {
        let reply = proxy.client().call("s__t", json!({"raw": raw})).await;
        assert_eq!(reply.failure(), "MCP_CONNECTION_CLOSED unknown");
        assert!(reply.text().contains("its reply is invalid: "), "{reply:?}");
    }
    assert_eq!(puppet.count("start"), 1);
}

#[tokio::test]
async fn a_body_that_is_declared_far_too_large_is_refused_before_it_is_sent() {
    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    let address = proxy
        .url
        .trim_start_matches("http://")
        .trim_end_matches("/mcp");
    let mut socket = BufReader::new(tokio::net::TcpStream::connect(address).await.unwrap());
    let head = "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 9000000000\r\n\r\n";
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut status = String::new();
    socket.read_line(&mut status).await.unwrap();
    assert!(status.starts_with("HTTP/1.1 413"), "{status}");
}

#[tokio::test]
async fn a_child_leads_a_session_of_its_own_and_knows_the_terminals_type() {
    let mut rig = Rig::new();
    rig.env.push(("TERM", "xterm".into()));
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    let seen = proxy.client().call("s__t", json!({})).await.seen();
    let pid = rustix::process::Pid::from_raw(seen["pid"].as_i64().unwrap() as i32);
    assert_eq!(rustix::process::getsid(pid).ok(), pid);
    assert_eq!(seen["env"]["TERM"], "xterm");
}

#[tokio::test]
async fn an_apps_page_leads_back_to_its_server_and_keeps_its_scheme() {
    let rig = Rig::new();
    let app = |uri| json!({"ui": {"resourceUri": uri}});
    let tool = json!({"name": "t", "inputSchema": {"type": "object"}, "_meta": app("ui://listed")});
    let mut servers = json!({});
    for name in ["a", "b"] {
        servers[name] = rig
            .puppet(json!({"name": name, "tools": [tool]}))
            .await
            .entry();
    }
    let proxy = rig.serve(servers, json!({})).await;
    let client = proxy.client();
    let read = async |uri: &Value| {
        assert!(uri.as_str().unwrap().starts_with("ui://"), "{uri}");
        client
            .request("resources/read", json!({"uri": uri}))
            .await
            .result()["contents"][0]["text"]
            .clone()
    };

    let list = client.request("tools/list", json!({})).await;
    let listed = &list.result()["tools"][1]["_meta"]["ui"]["resourceUri"];
    assert_eq!(read(listed).await, r#""b" "ui://listed""#);
    let in_result = json!({"result": {"content": [], "_meta": app("ui://in-both-results")}});
    client.call("a__t", in_result).await;
    for uri in [
        "ui://listed",
        "ui://only-in-a-result",
        "ui://in-both-results",
    ] {
        let reply = client
            .call(
                "b__t",
                json!({"result": {"content": [], "_meta": app(uri)}}),
            )
            .await;
        assert_eq!(
            read(&reply.result()["_meta"]["ui"]["resourceUri"]).await,
            format!(r#""b" "{uri}""#)
        );
    }
    assert_eq!(
        read(&json!("ui://in-both-results")).await,
        r#""a" "ui://in-both-results""#
    );
}
