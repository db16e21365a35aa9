//! Remote servers and gateways that use more of HTTP than MCP asks for.

use std::io::Write;
use std::sync::OnceLock;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::*;

async fn call_through(server: &OddServer) -> Reply {
    let rig = Rig::new();
    let proxy = rig
        .serve(
            json!({"s": server.entry()}),
            json!({"maxMessageBytes": 100_000}),
        )
        .await;
    proxy.client().call("s__t", json!({})).await
}

/// A server that gives every tool call this response.
async fn answering(response: impl Fn(&Seen) -> OddResponse + Send + Sync + 'static) -> OddServer {
    OddServer::start(move |seen| seen.is("tools/call").then(|| response(seen))).await
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_compressed_reply_is_decoded_within_the_size_limit() {
    let gzipped =
        answering(|seen| respond(200, &[("content-encoding", "gzip")], gzip(&seen.reply()))).await;
    let streamed = answering(|seen| {
        let headers = [
            ("content-encoding", "gzip"),
            ("content-type", "text/event-stream"),
        ];
        respond(200, &headers, gzip(&format!("data: {}\n\n", seen.reply())))
    })
    .await;
    let deflated = answering(|seen| {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(seen.reply().as_bytes()).unwrap();
        respond(
            200,
            &[("content-encoding", "deflate")],
            encoder.finish().unwrap(),
        )
    })
    .await;
    let brotli = answering(|seen| {
        let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 1, 22);
        encoder.write_all(seen.reply().as_bytes()).unwrap();
        respond(200, &[("content-encoding", "br")], encoder.into_inner())
    })
    .await;
    for server in [gzipped, streamed, deflated, brotli] {
        assert_eq!(call_through(&server).await.text(), "ok");
    }

    let expanding = answering(|_| {
        respond(
            200,
            &[("content-encoding", "gzip")],
            gzip(&" ".repeat(5 << 20)),
        )
    })
    .await;
    assert_eq!(
        call_through(&expanding).await.failure(),
        "MCP_RESULT_TOO_LARGE unknown"
    );
}

#[tokio::test]
async fn cookies_are_kept_apart_for_each_session_and_each_callers_headers() {
    let server = OddServer::start(|seen| {
        let cookie = match seen.header("x-key") {
            _ if seen.is("initialize") => format!("replica={}", fastrand::u64(..)),
            key if seen.is("tools/call") => format!("signed_in=as_{key}"),
            _ => return None,
        };
        Some(seen.usual(&[("set-cookie", &cookie)]))
    })
    .await;
    let rig = Rig::new();
    let entry = with(server.entry(), json!({"forwardHeaders": ["x-key"]}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let cookies = async |thread, key| {
        proxy
            .thread(thread)
            .header("x-key", key)
            .call("s__t", json!({}))
            .await;
        let seen = server.seen("tools/call").pop().unwrap();
        let mut cookies: Vec<String> = seen
            .header("cookie")
            .split("; ")
            .map(String::from)
            .collect();
        cookies.sort();
        cookies
    };

    let replica = cookies("one", "ann").await;
    assert!(
        replica.len() == 1 && replica[0].starts_with("replica="),
        "{replica:?}"
    );
    assert_eq!(cookies("one", "bob").await, replica);
    assert_eq!(
        cookies("one", "ann").await,
        [&replica[0], "signed_in=as_ann"]
    );
    let elsewhere = cookies("two", "ann").await;
    assert!(
        elsewhere.len() == 1 && elsewhere != replica,
        "{elsewhere:?}"
    );
}

#[tokio::test]
async fn a_redirect_of_one_call_does_not_move_the_session() {
    let server = OddServer::start(|seen| {
        let is_moved =
            seen.uri.path() == "/mcp" && seen.message["params"]["arguments"]["move"] == true;
        is_moved.then(|| respond(308, &[("location", "/shard")], ""))
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    for arguments in [json!({"move": true}), json!({})] {
        assert_eq!(proxy.client().call("s__t", arguments).await.text(), "ok");
    }
    let calls = server.seen("tools/call");
    let paths: Vec<&str> = calls.iter().map(|seen| seen.uri.path()).collect();
    assert_eq!(paths, ["/mcp", "/shard", "/mcp"]);
}

#[tokio::test]
async fn a_call_is_not_sent_again_after_a_302() {
    let server = answering(|_| respond(302, &[("location", "/done")], "")).await;
    assert_eq!(
        call_through(&server).await.failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
    assert_eq!(server.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn a_reply_may_come_on_a_standing_stream_that_has_moved() {
    let standing = OnceLock::new();
    let server = OddServer::start(move |seen| match (seen.verb.as_str(), seen.uri.path()) {
        ("GET", "/mcp") => Some(respond(301, &[("location", "/events")], "")),
        ("GET", _) => {
            let (sender, response) = event_stream();
            standing.set(sender).unwrap();
            Some(response)
        }
        _ if seen.is("tools/call") => {
            standing
                .get()?
                .send(format!(
                    "data: {}\n\n",
                    seen.reply().replace("ok", "streamed")
                ))
                .unwrap();
            Some(respond(202, &[], ""))
        }
        _ => None,
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    until("a reply on the stream", async || {
        proxy.client().call("s__t", json!({})).await.text() == "streamed"
    })
    .await;

    let without_stream = answering(|_| respond(202, &[], "")).await;
    assert_eq!(
        call_through(&without_stream).await.failure(),
        "MCP_CONNECTION_CLOSED unknown"
    );
}

#[tokio::test]
async fn retry_after_may_be_a_date() {
    let headers = [
        ("date", "Sun, 06 Nov 1994 08:49:37 GMT"),
        ("retry-after", "Sun, 06 Nov 1994 08:50:07 GMT"),
    ];
    let server = answering(move |_| respond(429, &headers, "")).await;
    let reply = call_through(&server).await;
    assert_eq!(
        reply.result()["_meta"]["mcp-sidecar/error"]["retryAfterMs"],
        30_000
    );
}

#[tokio::test]
async fn a_gateway_may_refuse_only_the_probe_for_the_modern_era() {
    for status in [401, 403] {
        let server = OddServer::start(move |seen| {
            seen.is("server/discover").then(|| respond(status, &[], ""))
        })
        .await;
        assert_eq!(call_through(&server).await.text(), "ok");
    }
}

#[tokio::test]
async fn a_session_is_dropped_if_a_ping_is_refused_as_the_call_was() {
    for (status, words) in [
        (200, "Server not initialized"),
        (404, "Not found"),
        (500, "Oops"),
        (410, "Gone"),
    ] {
        let forgotten = OnceLock::new();
        let server = OddServer::start(move |seen| {
            let session = seen.header("mcp-session-id");
            if seen.is("tools/call") {
                forgotten.get_or_init(|| session.to_owned());
            }
            (forgotten.get()? == session).then(|| respond(status, &[], seen.error(-32002, words)))
        })
        .await;
        let rig = Rig::new();
        let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
        assert!(
            proxy
                .client()
                .call("s__t", json!({}))
                .await
                .raw
                .contains(words)
        );
        proxy.until_metric("sessions", 0.0).await;
        assert_eq!(server.seen("tools/call").len(), 1);
        assert_eq!(proxy.client().call("s__t", json!({})).await.text(), "ok");
    }
}

#[tokio::test]
async fn a_forgotten_session_is_dropped_whatever_form_its_refusal_has() {
    let refusals: [fn(&Seen) -> OddResponse; 6] = [
        |_| respond(401, &[], "Unauthorized: Session not found"),
        |_| respond(503, &[], "Session not found"),
        |_| respond(500, &[], ""),
        |_| respond(200, &[], "<h1>Sorry</h1>"),
        |seen| respond(404, &[], seen.error(-32601, "Session not found")),
        |seen| {
            respond(
                500,
                &[],
                seen.error(-32603, &format!("See {}", fastrand::u64(..))),
            )
        },
    ];
    for refuse in refusals {
        let forgotten = OnceLock::new();
        let server = OddServer::start(move |seen| {
            let session = seen.header("mcp-session-id");
            if seen.is("tools/call") {
                forgotten.get_or_init(|| session.to_owned());
            }
            (forgotten.get()? == session).then(|| refuse(seen))
        })
        .await;
        let rig = Rig::new();
        let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
        proxy.client().call("s__t", json!({})).await;
        proxy.until_metric("sessions", 0.0).await;
        assert_eq!(server.seen("tools/call").len(), 1);
        assert_eq!(proxy.client().call("s__t", json!({})).await.text(), "ok");
    }
}

#[tokio::test]
async fn an_error_of_the_tools_own_keeps_the_session() {
    let server = answering(|seen| {
        respond(
            200,
            &[],
            seen.error(-32000, "no such session in the timetable"),
        )
    })
    .await;
    let rig = Rig::new();
    let proxy = rig.serve(json!({"s": server.entry()}), json!({})).await;
    until("a second probe", async || {
        assert_eq!(proxy.client().call("s__t", json!({})).await.code(), -32000);
        server.seen("ping").len() >= 2
    })
    .await;
    assert_eq!(server.seen("initialize").len(), 1);
}

#[tokio::test]
async fn an_error_with_a_null_id_belongs_to_the_call_that_it_answers() {
    let error = r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32603,"message":"locked"}}"#;
    let server = answering(move |_| respond(200, &[], error)).await;
    assert_eq!(
        call_through(&server).await.json["error"]["message"],
        "locked"
    );
}

#[tokio::test]
async fn a_reply_that_an_sdk_would_read_is_read() {
    type Edit = fn(String) -> Vec<u8>;
    let edits: [(Edit, &str); 4] = [
        (
            |reply| {
                reply
                    .replace("ok", "caf@")
                    .bytes()
                    .map(|byte| if byte == b'@' { 0xe9 } else { byte })
                    .collect()
            },
            "caf\u{fffd}",
        ),
        (|reply| format!("\u{feff}{reply}").into(), "ok"),
        (|reply| format!("[{reply}]").into(), "ok"),
        (
            |reply| reply.replace(",\"result\"", ".0,\"result\"").into(),
            "ok",
        ),
    ];
    for (edit, expected) in edits {
        let server = answering(move |seen| respond(200, &[], edit(seen.reply()))).await;
        assert_eq!(call_through(&server).await.text(), expected);
    }
}

#[tokio::test]
async fn http2_is_spoken_where_tls_offers_it() {
    let mut rig = Rig::new();
    let server = OddServer::start_with(rig.tls_acceptor().into(), |_| None).await;
    let url = format!("https://localhost:{}/mcp", server.port);
    let proxy = rig.serve(json!({"s": {"url": url}}), json!({})).await;
    let calls: Vec<_> = (0..40)
        .map(|_| proxy.client().start_call("s__t", json!({})))
        .collect();
    for call in calls {
        assert_eq!(call.await.unwrap().text(), "ok");
    }
    let calls = server.seen("tools/call");
    assert_eq!(calls.len(), 40);
    assert!(
        calls
            .iter()
            .all(|seen| seen.version == http::Version::HTTP_2 && seen.uri == *url)
    );
}

#[tokio::test]
async fn a_standing_stream_does_not_block_calls_to_a_server_that_allows_one_stream() {
    let mut rig = Rig::new();
    let streams = Mutex::new(Vec::new());
    let transport = OddTransport {
        tls: Some(rig.tls_acceptor()),
        max_streams: Some(1),
        ..OddTransport::default()
    };
    let server = OddServer::start_with(transport, move |seen| {
        (seen.verb == http::Method::GET).then(|| {
            let (sender, response) = event_stream();
            streams.lock().push(sender);
            response
        })
    })
    .await;
    let url = format!("https://localhost:{}/mcp", server.port);
    rig.configure(json!({"s": {"url": url}}), json!({}));
    assert_eq!(rig.run(&["call", "s__t"]).await, (0, "ok\n".into()));
}

#[tokio::test]
async fn a_server_that_offers_http2_may_require_http1() {
    let mut rig = Rig::new();
    let transport = OddTransport {
        tls: Some(rig.tls_acceptor()),
        requires_http1: true,
        ..OddTransport::default()
    };
    let server = OddServer::start_with(transport, |_| None).await;
    let url = format!("https://localhost:{}/mcp", server.port);
    rig.configure(json!({"s": {"url": url}}), json!({}));
    assert_eq!(rig.run(&["call", "s__t"]).await, (0, "ok\n".into()));
}

#[tokio::test]
async fn an_https_proxy_is_reached_over_tls() {
    let mut rig = Rig::new();
    let tls = rig.tls_acceptor();
    let server = OddServer::start_with(tls.clone().into(), |_| None).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!(
        "https://ann:pass@localhost:{}",
        listener.local_addr().unwrap().port()
    );
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let mut client = BufReader::new(tls.accept(socket).await.unwrap());
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                client.read_line(&mut head).await.unwrap();
            }
            assert!(
                head.starts_with("CONNECT mcp.test:443 ") && head.contains("Basic YW5uOnBhc3M="),
                "{head}"
            );
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut origin = TcpStream::connect(("127.0.0.1", server.port))
                .await
                .unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut origin).await },
            );
        }
    });
    rig.env.push(("HTTPS_PROXY", address));
    rig.configure(json!({"s": {"url": "https://mcp.test/mcp"}}), json!({}));
    assert_eq!(rig.run(&["call", "s__t"]).await, (0, "ok\n".into()));

    rig.env.push(("HTTPS_PROXY", "socks5://127.0.0.1:9".into()));
    let (_, output) = rig.run(&["call", "s__t"]).await;
    assert!(
        output.contains("SOCKS proxies are not supported"),
        "{output}"
    );
}

#[tokio::test]
async fn headers_and_callers_names_may_have_accents_in_utf8_or_base64() {
    let server = OddServer::start(|_| None).await;
    let headers = json!({"X-Firm": "Łódź", "X-User": "${caller:user}"});
    let rig = Rig::new();
    let entry = with(server.entry(), json!({"headers": headers}));
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let call_as = async |name: &[u8]| {
        let mut client = proxy.client();
        client
            .headers
            .insert("x-mcp-user", http::HeaderValue::from_bytes(name).unwrap());
        client.call("s__t", json!({})).await
    };
    for name in ["José", "=?base64?Sm9zw6k=?="] {
        assert_eq!(call_as(name.as_bytes()).await.text(), "ok");
    }
    let calls = server.seen("tools/call");
    assert_eq!(
        calls[0].header("mcp-session-id"),
        calls[1].header("mcp-session-id")
    );
    assert_eq!(
        [calls[1].header("x-firm"), calls[1].header("x-user")],
        ["Łódź", "José"]
    );

    for unreadable in [&b"Jos\xe9"[..], b"=?base64?Sm9z6Q==?="] {
        let complaint = call_as(unreadable).await.raw;
        assert!(complaint.contains("is not UTF-8"), "{complaint}");
    }
}
