//! One connection of the load, which checks every reply.

use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::subject::{Kind, Subject};
use crate::{http, server};

#[derive(Clone, Copy, PartialEq)]
pub enum Era {
    Legacy,
    Modern,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Small,
    /// A small call with an idempotency key of its own.
    Keyed,
    Text,
    Huge,
    Objects,
    List,
    Search,
}

impl Work {
    /// What follows `/mcp` in the path.
    pub fn profile(self) -> &'static str {
        if self == Self::Search { "/finder" } else { "" }
    }
}

const MODERN_TERMS: &str = concat!(
    r#","_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{},"#,
    r#""io.modelcontextprotocol/clientInfo":{"name":"bench","version":"1"}}"#
);

pub struct Client {
    stream: BufReader<TcpStream>,
    kind: Kind,
    era: Era,
    head: String,
    server: usize,
    last_id: u64,
}

impl Client {
    pub fn connect(subject: &Subject, era: Era) -> Result<Self, String> {
        Self::connect_to(subject, era, "")
    }

    pub fn connect_to(subject: &Subject, era: Era, profile: &str) -> Result<Self, String> {
        let stream =
            TcpStream::connect(("127.0.0.1", subject.port)).map_err(|error| error.to_string())?;
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_read_timeout(Some(Duration::from_secs(20))))
            .map_err(|error| error.to_string())?;
        let (path, port) = (
            if subject.kind == Kind::Peer {
                "/"
            } else {
                "/mcp"
            },
            subject.port,
        );
        let head = format!(
            "POST {path}{profile} HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\ncontent-type: application/json\r\naccept: application/json, text/event-stream\r\n"
        );
        let mut client = Self {
            stream: BufReader::new(stream),
            kind: subject.kind,
            era,
            head,
            server: 0,
            last_id: 0,
        };
        if era == Era::Modern {
            client.head += "mcp-protocol-version: 2026-07-28\r\n";
            return Ok(client);
        }
        let greeting = r#"{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}"#;
        let (head, _) = client.post(
            "",
            &format!(r#"{{"jsonrpc":"2.0","id":0,"method":"initialize","params":{greeting}}}"#),
        )?;
        let session = http::header(&head, "mcp-session-id").ok_or("no session id")?;
        client.head +=
            &format!("mcp-protocol-version: 2025-11-25\r\nmcp-session-id: {session}\r\n");
        client.post(
            "",
            r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#,
        )?;
        Ok(client)
    }

    pub fn of_server(self, server: usize) -> Self {
        Self { server, ..self }
    }

    fn post(&mut self, headers: &str, body: &str) -> Result<(String, String), String> {
        let request = format!(
            "{}{headers}content-length: {}\r\n\r\n{body}",
            self.head,
            body.len()
        );
        self.stream
            .get_mut()
            .write_all(request.as_bytes())
            .and_then(|()| http::read(&mut self.stream))
            .map_err(|error| error.to_string())
    }

    /// How long one request took, if its reply was the right one.
    pub fn exchange(&mut self, work: Work) -> Result<Duration, String> {
        self.last_id += 1;
        let (id, text) = (
            self.last_id,
            format!("\"{:p} says {:064}\"", &self.head, self.last_id),
        );
        let (tool, expected): (_, &str) = match work {
            Work::Small | Work::Keyed => ("echo", &text),
            Work::Text => ("text", &server::TEXT),
            Work::Huge => ("huge", &server::HUGE),
            Work::Objects => ("objects", &server::OBJECTS),
            Work::List => ("", "\"tools\":["),
            Work::Search => ("", "{\"tools\":[{\"name\":\"s0__tool_9999\""),
        };
        let name = self.kind.tool_name(self.server, tool);
        let (mut headers, terms) = match self.era {
            Era::Legacy => (String::new(), ""),
            Era::Modern => (
                format!("mcp-method: tools/call\r\nmcp-name: {name}\r\n"),
                MODERN_TERMS,
            ),
        };
        if work == Work::Keyed {
            static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
            headers += &format!(
                "idempotency-key: {}\r\n",
                NEXT_KEY.fetch_add(1, Ordering::Relaxed)
            );
        }
        let request = match work {
            Work::List => r#""method":"tools/list","params":{}"#.into(),
            Work::Search => {
                let query = "the tool 9999 that says how one thing went, for a text with a limit";
                format!(
                    r#""method":"tools/call","params":{{"name":"search_tools","arguments":{{"query":"{query}"}}}}"#
                )
            }
            _ => format!(
                r#""method":"tools/call","params":{{"name":"{name}","arguments":{{"text":{text}}}{terms}}}"#
            ),
        };
        let began = Instant::now();
        let (_, reply) = self.post(
            &headers,
            &format!(r#"{{"jsonrpc":"2.0","id":{id},{request}}}"#),
        )?;
        let took = began.elapsed();

        // Found by its start, since searching for all of a large one would take longer than the call.
        let has_payload = reply
            .find(&expected[..expected.len().min(32)])
            .is_some_and(|at| reply[at..].starts_with(expected));
        let has_id = [',', '}']
            .iter()
            .any(|end| reply.contains(&format!("\"id\":{id}{end}")));
        let is_whole = work != Work::List || reply.matches("tool_").count() == 1000;
        if has_payload && has_id && is_whole {
            Ok(took)
        } else {
            Err(reply.chars().take(120).collect())
        }
    }
}
