//! A server that costs next to nothing: its large results are made once. Over HTTP it speaks both eras.

use std::ffi::c_int;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

/// The tools that do something. Any others only fill the list.
pub const TOOLS: [&str; 5] = ["echo", "text", "huge", "objects", "change"];
const LIST_CHANGED: &str = r#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;

/// How often `change` has been called. Its description says so, since clients hear only of a list that differs.
static CHANGES: AtomicU64 = AtomicU64::new(0);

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
    let id = request.get("id")?;
    let params = &request["params"];
    let is_modern = params["_meta"]
        .get("io.modelcontextprotocol/protocolVersion")
        .is_some()
        && is_http;
    let text = |text: &str| [r#""content":[{"type":"text","text":"#, text, "}]"].concat();
    let mut announcement = String::new();
    let members = match (request["method"].as_str()?, params["name"].as_str()) {
        ("initialize", _) => {
            // Only a stdio server has a stream on which to announce a change.
            let tools = if is_http { "{}" } else { r#"{"listChanged":true}"# };
            format!(r#""protocolVersion":"2025-11-25","capabilities":{{"tools":{tools}}},"serverInfo":{{"name":"b","version":"1"}}"#)
        }
        ("server/discover", _) if is_modern => {
            r#""supportedVersions":["2026-07-28"],"capabilities":{"tools":{}},"ttlMs":0,"cacheScope":"private""#.into()
        }
        ("tools/list", _) => format!(r#""tools":{}"#, tools(extra_tools)),
        ("tools/call", Some("text")) => text(&TEXT),
        ("tools/call", Some("huge")) => text(&HUGE),
        ("tools/call", Some("objects")) => format!(r#""content":[],"structuredContent":{{"rows":{}}}"#, *OBJECTS),
        ("tools/call", Some("change")) if !is_http => {
            CHANGES.fetch_add(1, Ordering::Relaxed);
            announcement = format!("{LIST_CHANGED}\n");
            text(&params["arguments"]["text"].to_string())
        }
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
        r#"{announcement}{{"jsonrpc":"2.0","id":{id},"result":{{{members}{kind}}}}}"#
    ))
}

fn tools(extra: usize) -> Value {
    let names = TOOLS
        .map(String::from)
        .into_iter()
        .chain((0..extra).map(|n| format!("tool_{n}")));
    let properties = json!({"text": {"type": "string", "description": "What to work on."}, "limit": {"type": "integer"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["text"]});
    let tool = |name: String| {
        let description = match name.as_str() {
            "change" => format!("Has changed {} times.", CHANGES.load(Ordering::Relaxed)),
            _ => "Does one thing, and says how that went.".into(),
        };
        json!({"name": name, "description": description, "inputSchema": schema})
    };
    names.map(tool).collect()
}

pub fn serve_stdio(extra_tools: usize) {
    // An error only means that the proxy has gone.
    let _ = converse_on_stdio(extra_tools);
}

fn converse_on_stdio(extra_tools: usize) -> std::io::Result<()> {
    let mut input = BufReader::with_capacity(1 << 16, std::io::stdin());
    let mut output = BufWriter::new(std::io::stdout().lock());
    let mut line = String::new();
    while input.read_line(&mut line)? > 0 {
        if let Some(reply) = answer(&line, extra_tools, false) {
            output.write_all((reply + "\n").as_bytes())?;
        }
        // Requests that came together are answered in one write.
        if input.buffer().is_empty() {
            output.flush()?;
        }
        line.clear();
    }
    Ok(())
}

pub fn serve_http(port: u16) {
    let listener = TcpListener::bind(("127.0.0.1", port)).expect("the port is free");
    lengthen_backlog(&listener);
    for stream in listener.incoming().flatten() {
        std::thread::spawn(|| converse_on_http(stream));
    }
}

/// A burst overflows the standard library's backlog, and each connection that is dropped then waits for a second.
fn lengthen_backlog(listener: &TcpListener) {
    unsafe extern "C" {
        safe fn listen(socket: c_int, backlog: c_int) -> c_int;
    }
    assert_eq!(listen(listener.as_raw_fd(), 1024), 0);
}

fn converse_on_http(stream: TcpStream) -> std::io::Result<()> {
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
