//! The transports that clients use, and bad input on them.

use std::io::Write;
use std::process::Stdio;

use http::Method;
use rustix::fs::{OFlags, fcntl_getfl};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::rig::*;

fn demo() -> Value {
    json!({"d": {"command": "${self}", "args": ["demo-server"]}})
}

fn echo(id: u8) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "d__echo", "arguments": {"text": "hi"}}})
}

fn greeting(version: &str, capabilities: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": version, "capabilities": capabilities}})
}

#[tokio::test]
async fn bad_requests_get_errors_that_name_the_cause() {
    let rig = Rig::new();
    let proxy = rig.serve(demo(), json!({"maxMessageBytes": 50_000, "allowedOrigins": ["https://App.example/"], "allowedHosts": ["Box.local"]})).await;
    let (client, big) = (
        proxy.client(),
        json!({"name": "d__echo", "arguments": {"text": "x".repeat(60_000)}}),
    );
    let list = async |client: Client| client.request("tools/list", json!({})).await;
    for (reply, status, code, word) in [
        (
            client.post(&Value::Null, "{nope".into()).await,
            400,
            -32700,
            "Parse error",
        ),
        (
            client.post(&Value::Null, "[]".into()).await,
            400,
            -32600,
            "object",
        ),
        (
            client
                .post(
                    &Value::Null,
                    r#"{"jsonrpc":"2.0","id":null,"method":"ping"}"#.into(),
                )
                .await,
            400,
            -32600,
            "id",
        ),
        (
            client.post(&echo(1), echo(1).to_string()).await,
            400,
            -32602,
            "protocolVersion",
        ),
        (
            client.request("tools/call", big).await,
            413,
            -32600,
            "maxMessageBytes",
        ),
        (
            client.request("ping", json!({})).await,
            404,
            -32601,
            "not found",
        ),
        (
            list(client.clone().header("mcp-method", "tools/call")).await,
            400,
            -32020,
            "mcp-method",
        ),
        (
            list(client.clone().header("content-type", "text/plain")).await,
            415,
            -32600,
            "Content-Type",
        ),
        (
            list(client.clone().header("origin", "http://localhost.example")).await,
            403,
            -32600,
            "allowedOrigins",
        ),
        (
            list(client.clone().header("host", "rebound.example")).await,
            403,
            -32600,
            "allowedHosts",
        ),
        (
            list(client.clone().header("x-mcp-user", &"u".repeat(300))).await,
            400,
            -32602,
            "x-mcp-user",
        ),
        (
            list(client.clone().profile("nobody")).await,
            404,
            -32600,
            "profile",
        ),
    ] {
        assert_eq!(
            (reply.status, reply.code(), reply.raw.contains(word)),
            (status, code, true),
            "{reply:?}"
        );
    }
    for origin in ["https://app.example", "https://APP.example"] {
        let preflight = client
            .clone()
            .header("origin", origin)
            .open(Method::OPTIONS, &Value::Null, String::new())
            .await;
        assert_eq!(preflight.headers()["access-control-allow-origin"], origin);
    }
    assert_eq!(
        proxy
            .client()
            .profile("")
            .header("accept", "*/*")
            .header("host", "Box.local")
            .call("d__echo", json!({"text": "hi"}))
            .await
            .text(),
        "hi"
    );
}

#[tokio::test]
async fn a_legacy_session_outlives_a_restart_but_not_forgery_or_deletion() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"profiles": {"other": {}}}),
        )
        .await;
    let mut client = proxy
        .client()
        .answering(json!({"roots": []}))
        .in_era(Legacy)
        .await;
    proxy.stop(Signal::KILL).await;
    let proxy = rig.start().await;
    client.url = proxy.url.clone();
    // Its capabilities have survived too.
    assert_eq!(
        client
            .call("s__t", json!({"ask": {"method": "roots/list"}}))
            .await
            .seen()["answer"]["result"],
        json!({"roots": []})
    );

    let status = async |client: Client| client.request("ping", json!({})).await.status;
    assert_eq!(
        (
            status(client.clone().profile("other")).await,
            status(client.clone().header("mcp-session-id", "forged")).await
        ),
        (404, 404)
    );
    assert_eq!(
        client
            .open(Method::DELETE, &Value::Null, String::new())
            .await
            .status(),
        200
    );
    assert_eq!(status(client).await, 404);
}

#[tokio::test]
async fn batches_are_served_to_the_revision_that_has_them() {
    let rig = Rig::new();
    let proxy = rig.serve(demo(), json!({})).await;
    let batch =
        json!([echo(1), {"jsonrpc": "2.0", "method": "notifications/initialized"}, 5, echo(2)])
            .to_string();
    let replies = proxy
        .client()
        .greet("2025-03-26")
        .await
        .post(&Value::Null, batch.clone())
        .await
        .json;
    assert_eq!(
        json!([
            replies[0]["id"],
            replies[1]["error"]["code"],
            replies[2]["result"]["content"][0]["text"]
        ]),
        json!([1, -32600, "hi"])
    );
    assert_eq!(
        proxy
            .client()
            .greet("2025-06-18")
            .await
            .post(&Value::Null, batch)
            .await
            .status,
        400
    );
}

#[tokio::test]
async fn the_sse_transport_answers_on_its_stream_and_ends_with_it() {
    let rig = Rig::new();
    let proxy = rig.serve(demo(), json!({})).await;
    let (client, mut stream) = open_sse(&proxy, "ann").await;
    for (message, expected) in [
        (greeting("2024-11-05", json!({})), "2024-11-05"),
        (echo(1), "\"hi\""),
    ] {
        assert_eq!(
            client.post(&Value::Null, message.to_string()).await.status,
            202
        );
        assert!(next_event(&mut stream).await.contains(expected));
    }
    assert_eq!(
        proxy
            .admin("GET", "/sessions?user=ann", Value::Null)
            .await
            .1[0]["server"],
        "d"
    );
    drop(stream);
    until("the session to end", async || {
        client.post(&Value::Null, echo(2).to_string()).await.status == 404
    })
    .await;
}

#[tokio::test]
async fn stdio_survives_bad_lines_offers_its_roots_and_answers_all_before_it_ends_at_eof() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({"noisy": true})).await;
    rig.configure(
        with(demo(), json!({"s": puppet.entry()})),
        json!({"maxMessageBytes": 20_000}),
    );
    let mut proxy = rig
        .command(&["serve", "--stdio"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut stdin, mut stdout) = (
        proxy.stdin.take().unwrap(),
        BufReader::new(proxy.stdout.take().unwrap()).lines(),
    );
    let mut replies = async |count| {
        let mut replies = Vec::<Value>::new();
        while replies.len() < count {
            replies.extend(
                serde_json::from_str(&stdout.next_line().await.unwrap().unwrap())
                    .ok()
                    .filter(|it: &Value| it["method"].is_null()),
            );
        }
        replies
    };
    let oversized = with(echo(7), json!({"params": {"padding": "x".repeat(30_000)}}));
    stdin
        .write_all(
            format!(
                "{{oops\n\r\n{oversized}\n{}\n",
                greeting("2025-06-18", json!({"roots": {}}))
            )
            .as_bytes(),
        )
        .await
        .unwrap();
    let summary = |reply: &Value| json!([reply["id"], reply["error"]["code"]]);
    assert_eq!(
        replies(3).await.iter().map(summary).collect::<Value>(),
        json!([[null, -32700], [7, -32600], [0, null]])
    );
    puppet.until("initialize", 1).await;
    assert!(
        puppet.events("initialize")[0]["message"]["params"]["capabilities"]["roots"].is_object()
    );

    stdin
        .write_all(echo(1).to_string().as_bytes())
        .await
        .unwrap();
    drop(stdin);
    assert_eq!(replies(1).await[0]["result"]["content"][0]["text"], "hi");
    assert_eq!(
        (proxy.wait().await.unwrap().code(), puppet.running()),
        (Some(0), 0)
    );
}

#[tokio::test]
async fn past_max_requests_a_call_is_refused_as_not_sent_and_cancellations_still_pass() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(json!({"s": puppet.entry()}), json!({"maxRequests": 1}))
        .await;
    let client = proxy.client().in_era(Legacy).await;
    let first = client.start_call("s__t", json!({"gate": "never"}));
    puppet.until("tools/call", 1).await;
    assert_eq!(
        client.call("s__t", json!({})).await.failure(),
        "MCP_OVERLOADED not_sent"
    );
    client
        .notify("notifications/cancelled", json!({"requestId": 1}))
        .await;
    assert_eq!(first.await.unwrap().code(), -32800);
    client.call("s__t", json!({})).await.seen();
}

#[tokio::test]
async fn on_the_sse_transport_a_call_past_max_bytes_in_flight_is_refused_on_the_stream() {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            demo(),
            json!({"maxMessageBytes": 100_000, "maxBytesInFlight": 100_000}),
        )
        .await;
    let (client, mut stream) = open_sse(&proxy, "ann").await;
    client
        .post(&Value::Null, greeting("2024-11-05", json!({})).to_string())
        .await;
    next_event(&mut stream).await;

    let mut unfinished = Vec::new();
    let large = with(
        echo(1),
        json!({"params": {"name": "d__echo", "arguments": {"text": "x".repeat(45_000)}}}),
    );
    until("a refusal", async || {
        unfinished.push(start_post(&proxy, 90_000, 80_000).await);
        assert_eq!(
            client.post(&Value::Null, large.to_string()).await.status,
            202
        );
        next_event(&mut stream).await.contains("MCP_OVERLOADED")
    })
    .await;
}

/// Writes a POST up to `sent` bytes of its body, without looking for a response meanwhile.
async fn start_post(proxy: &Proxy, length: usize, sent: usize) -> TcpStream {
    let host = proxy.url.split('/').nth(2).unwrap();
    let mut socket = TcpStream::connect(host).await.unwrap();
    let head = format!("POST /mcp HTTP/1.1\r\nhost: {host}\r\ncontent-length: {length}\r\n\r\n");
    socket
        .write_all((head + &" ".repeat(sent)).as_bytes())
        .await
        .unwrap();
    socket
}

#[tokio::test]
async fn a_client_that_is_refused_while_it_still_sends_gets_the_refusal() {
    let rig = Rig::new();
    let proxy = rig
        .serve(json!({}), json!({"auth": {"keys": [{"key": "not-shown"}]}}))
        .await;
    let response = BufReader::new(start_post(&proxy, 20 << 20, 20 << 20).await);
    assert_eq!(
        response.lines().next_line().await.unwrap().unwrap(),
        "HTTP/1.1 401 Unauthorized"
    );
}

#[tokio::test]
async fn stdio_refuses_a_question_after_eof_and_leaves_its_pipes_blocking() {
    let rig = Rig::new();
    rig.configure(
        json!({"s": rig.puppet(json!({})).await.entry()}),
        json!({"drainTimeout": "1h"}),
    );
    let call = with(
        echo(1),
        json!({"params": {"name": "s__t", "arguments": {"ask": {"method": "roots/list"}}}}),
    );
    let (stdin, mut script) = std::io::pipe().unwrap();
    writeln!(
        script,
        "{}\n{call}",
        greeting("2025-06-18", json!({"roots": {}}))
    )
    .unwrap();
    drop(script);
    let output = rig
        .command(&["serve", "--stdio"])
        .stdin(stdin.try_clone().unwrap())
        .output()
        .await
        .unwrap();
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("The proxy is shutting down.")
    );
    assert!(!fcntl_getfl(&stdin).unwrap().contains(OFlags::NONBLOCK));
}

#[tokio::test]
async fn a_lasting_stream_is_valid_in_both_versions_of_http_and_ends_with_its_client() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let rig = Rig::new();
    let proxy = rig.serve(json!({}), json!({})).await;
    let address = proxy
        .url
        .trim_start_matches("http://")
        .trim_end_matches("/mcp");
    let client = proxy.client().in_era(Legacy).await;
    let session = client.headers["mcp-session-id"].to_str().unwrap();
    for (version, start_of_body) in [("1.1", "\r\n\r\n3\r\n:\n\n\r\n"), ("1.0", "\r\n\r\n:\n\n")] {
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        let request = format!(
            "GET /mcp HTTP/{version}\r\nhost: {address}\r\nmcp-session-id: {session}\r\n\r\n"
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = Vec::new();
        while !response.ends_with(start_of_body.as_bytes()) {
            response.push(socket.read_u8().await.unwrap());
        }
        assert!(response.starts_with(format!("HTTP/{version} 200 OK\r\n").as_bytes()));
        assert_eq!(proxy.metric("requests_in_flight", "").await, 1.0);
        drop(socket);
        proxy.until_metric("requests_in_flight", 0.0).await;
    }
}

#[tokio::test]
async fn every_one_of_many_streams_hears_of_each_change() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig.serve(json!({"s": puppet.entry()}), json!({})).await;
    proxy.client().names().await;
    let mut clients = Vec::new();
    for era in ERAS.into_iter().cycle().take(30) {
        let client = proxy.client().in_era(era).await;
        let stream = client.listen(json!({})).await;
        clients.push((client, stream));
    }
    for count in 1..=3 {
        puppet.rescript(json!({"tools": [format!("t{count}")]}));
        proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
        let has_heard =
            |client: &Client| client.heard("notifications/tools/list_changed").len() == count;
        until("all to hear", async || {
            clients.iter().all(|(client, _)| has_heard(client))
        })
        .await;
    }
}
