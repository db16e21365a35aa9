//! A server that costs next to nothing: its large results are made once. Over HTTP it speaks both eras.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;

use serde_json::{Value, json};

pub static TEXT: LazyLock<String> = LazyLock::new(|| prose(1 << 20));
pub static HUGE: LazyLock<String> = LazyLock::new(|| prose(10 << 20));
/// Its keys are in order and its numbers plain, so that a proxy which writes them anew gives the same bytes.
pub static OBJECTS: LazyLock<String> = LazyLock::new(|| {
    let row = |id: usize| json!({"active": id.is_multiple_of(2), "id": id, "name": format!("item-{id}"), "score": id * 7, "tags": ["a", "b"]});
    (0..10_000).map(row).collect::<Value>().to_string()
});

/// A JSON string with a line break now and then, as files and logs have.
fn prose(bytes: usize) -> String {
    let line = "The quick brown fox jumps over the lazy dog, and then does so all over again.\n";
    json!(line.repeat(bytes / line.len())).to_string()
}

fn answer(line: &str, extra_tools: usize, is_http: bool) -> Option<String> {
    let request: Value = serde_json::from_str(line).ok()?;
    let (id, params) = (request.get("id")?, &request["params"]);
    let is_modern = params["_meta"]
        .get("io.modelcontextprotocol/protocolVersion")
        .is_some()
        && is_http;
    let text = |text: &str| [r#""content":[{"type":"text","text":"#, text, "}]"].concat();
    let members = match (request["method"].as_str()?, params["name"].as_str()) {
        ("initialize", _) => {
            r#""protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"b","version":"1"}"#
                .into()
        }
        ("server/discover", _) if is_modern => {
            r#""supportedVersions":["2026-07-28"],"capabilities":{"tools":{}},"ttlMs":0,"cacheScope":"private""#.into()
        }
        ("tools/list", _) => format!(r#""tools":{}"#, tools(extra_tools)),
        ("tools/call", Some("text")) => text(&TEXT),
        ("tools/call", Some("huge")) => text(&HUGE),
        ("tools/call", Some("objects")) => format!(r#""content":[],"structuredContent":{{"rows":{}}}"#, *OBJECTS),
        ("tools/call", _) => text(&params["arguments"]["text"].to_string()),
        _ => {
            return Some(format!(
                r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":-32601,"message":"Method not found"}}}}"#
            ));
        }
    };
    let kind = if is_modern {
        r#","resultType":"complete""#
    } else {
        ""
    };
    Some(format!(
        r#"{{"jsonrpc":"2.0","id":{id},"result":{{{members}{kind}}}}}"#
    ))
}

fn tools(extra: usize) -> Value {
    let names = ["echo", "text", "huge", "objects"]
        .map(String::from)
        .into_iter()
        .chain((0..extra).map(|n| format!("tool_{n}")));
    let properties = json!({"text": {"type": "string", "description": "What to work on."}, "limit": {"type": "integer"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["text"]});
    names.map(|name| json!({"name": name, "description": "Does one thing, and says how that went.", "inputSchema": schema})).collect()
}

pub fn serve_stdio(extra_tools: usize) {
    let (mut input, mut line) = (
        BufReader::with_capacity(1 << 16, std::io::stdin()),
        String::new(),
    );
    let mut output = BufWriter::new(std::io::stdout().lock());
    while input.read_line(&mut line).is_ok_and(|length| length > 0) {
        let written = answer(&line, extra_tools, false)
            .map_or(Ok(()), |reply| output.write_all((reply + "\n").as_bytes()));
        if written
            .and_then(|()| {
                if input.buffer().is_empty() {
                    output.flush()
                } else {
                    Ok(())
                }
            })
            .is_err()
        {
            return;
        }
        line.clear();
    }
}

pub fn serve_http(port: u16) {
    for stream in TcpListener::bind(("127.0.0.1", port))
        .expect("the port is free")
        .incoming()
        .flatten()
    {
        std::thread::spawn(|| converse(stream));
    }
}

fn converse(stream: TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let (head, body) = crate::http::read(&mut stream)?;
        let (status, reply) = match answer(&body, 0, true) {
            Some(reply) => ("200 OK", reply),
            None if head.starts_with("POST") => ("202 Accepted", String::new()),
            None => ("405 Method Not Allowed", String::new()),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\ncontent-type: application/json\r\nmcp-session-id: 1\r\ncontent-length: {}\r\n\r\n",
            reply.len()
        );
        stream.get_mut().write_all((head + &reply).as_bytes())?;
    }
}
