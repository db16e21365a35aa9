//! One connection of the load, which checks every reply.

use std::io::{self, BufReader, Write};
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
    /// A small call that makes the server change its list of tools.
    ChangeList,
}

impl Work {
    /// What follows `/mcp` in the path.
    pub fn profile(self) -> &'static str {
        if self == Self::Search { "/finder" } else { "" }
    }

    /// The server's tool that does it, if any.
    fn tool(self) -> &'static str {
        match self {
            Self::Small | Self::Keyed => "echo",
            Self::Text => "text",
            Self::Huge => "huge",
            Self::Objects => "objects",
            Self::ChangeList => "change",
            Self::List | Self::Search => "",
        }
    }
}

const MODERN_TERMS: &str = concat!(
    r#","_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{},"#,
    r#""io.modelcontextprotocol/clientInfo":{"name":"bench","version":"1"}}"#
);

/// The tool that a search must name first.
const BEST_MATCH: &str = "s0__tool_9999";

pub struct Client {
    stream: http::Stream,
    kind: Kind,
    era: Era,
    path: String,
    /// The headers of every request.
    headers: String,
    /// The headers that name a user and a thread, if there are any.
    scope: String,
    server: usize,
    last_id: u64,
}

/// A request that has been sent, and whose reply has yet to be read.
pub struct Call {
    work: Work,
    id: u64,
    text: String,
    began: Instant,
}

/// A client's standing stream of notifications.
pub struct Listener(http::Stream);

impl Client {
    pub fn connect(subject: &Subject, era: Era) -> Result<Self, String> {
        Self::connect_to(subject, era, "")
    }

    pub fn connect_to(subject: &Subject, era: Era, profile: &str) -> Result<Self, String> {
        let port = subject.port;
        let mut client = Self {
            stream: open(port).map_err(describe)?,
            kind: subject.kind,
            era,
            path: format!("{}{profile}", subject.kind.path()),
            headers: format!(
                "host: 127.0.0.1:{port}\r\ncontent-type: application/json\r\naccept: application/json, text/event-stream\r\n"
            ),
            scope: String::new(),
            server: 0,
            last_id: 0,
        };
        match era {
            Era::Legacy => client.initialize()?,
            Era::Modern => client.headers += "mcp-protocol-version: 2026-07-28\r\n",
        }
        Ok(client)
    }

    fn initialize(&mut self) -> Result<(), String> {
        let greeting = r#"{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}"#;
        let request =
            format!(r#"{{"jsonrpc":"2.0","id":0,"method":"initialize","params":{greeting}}}"#);
        self.write("POST", "", &request)?;
        let (head, _) = self.read()?;
        let session = http::header(&head, "mcp-session-id").ok_or("no session id")?;
        self.headers +=
            &format!("mcp-protocol-version: 2025-11-25\r\nmcp-session-id: {session}\r\n");
        let note = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;
        self.write("POST", "", note)?;
        self.read()?;
        Ok(())
    }

    pub fn of_server(self, server: usize) -> Self {
        Self { server, ..self }
    }

    pub fn act_as(&mut self, user: &str, thread: &str) {
        self.scope = format!("x-mcp-user: {user}\r\nx-mcp-thread: {thread}\r\n");
    }

    /// How long one request took, if its reply was the right one.
    pub fn exchange(&mut self, work: Work) -> Result<Duration, String> {
        let call = self.send(work)?;
        self.receive(call)
    }

    pub fn send(&mut self, work: Work) -> Result<Call, String> {
        self.last_id += 1;
        let id = self.last_id;
        // The address tells clients apart, so that a reply to another one doesn't pass.
        let text = format!("\"{:p} says {id:064}\"", &self.headers);
        let name = self.kind.tool_name(self.server, work.tool());
        let mut headers = String::new();
        let mut terms = "";
        if self.era == Era::Modern {
            headers += &format!("mcp-method: tools/call\r\nmcp-name: {name}\r\n");
            terms = MODERN_TERMS;
        }
        if work == Work::Keyed {
            static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
            let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
            headers += &format!("idempotency-key: {key}\r\n");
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
        let body = format!(r#"{{"jsonrpc":"2.0","id":{id},{request}}}"#);
        let began = Instant::now();
        self.write("POST", &headers, &body)?;
        Ok(Call {
            work,
            id,
            text,
            began,
        })
    }

    pub fn receive(&mut self, call: Call) -> Result<Duration, String> {
        let (_, reply) = self.read()?;
        let took = call.began.elapsed();
        if call.is_answered_by(&reply) {
            Ok(took)
        } else {
            Err(reply.chars().take(120).collect())
        }
    }

    pub fn count_tools(&mut self) -> Result<usize, String> {
        self.send(Work::List)?;
        let (_, reply) = self.read()?;
        Ok(reply.matches("\"inputSchema\"").count())
    }

    /// Turns the connection into the standing stream of its era.
    pub fn listen(mut self) -> Result<Listener, String> {
        match self.era {
            Era::Legacy => self.write("GET", "", "")?,
            Era::Modern => {
                let request = format!(
                    r#"{{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen","params":{{"notifications":{{"toolsListChanged":true}}{MODERN_TERMS}}}}}"#
                );
                self.write("POST", "mcp-method: subscriptions/listen\r\n", &request)?;
            }
        }
        let head = http::read_head(&mut self.stream).map_err(describe)?;
        match http::header(&head, "content-type") {
            Some("text/event-stream") => Ok(Listener(self.stream)),
            _ => Err(head),
        }
    }

    fn write(&mut self, verb: &str, extra_headers: &str, body: &str) -> Result<(), String> {
        let request = format!(
            "{verb} {} HTTP/1.1\r\n{}{}{extra_headers}content-length: {}\r\n\r\n{body}",
            self.path,
            self.headers,
            self.scope,
            body.len()
        );
        let socket = self.stream.get_mut();
        socket.write_all(request.as_bytes()).map_err(describe)
    }

    fn read(&mut self) -> Result<(String, String), String> {
        http::read(&mut self.stream).map_err(describe)
    }
}

impl Call {
    fn is_answered_by(&self, reply: &str) -> bool {
        let expected: &str = match self.work {
            Work::Small | Work::Keyed | Work::ChangeList => &self.text,
            Work::Text => &server::TEXT,
            Work::Huge => &server::HUGE,
            Work::Objects => &server::OBJECTS,
            Work::List => "\"tools\":[",
            Work::Search => BEST_MATCH,
        };
        // The payload is found by its start, since searching for all of a large one would take longer than the call.
        let has_payload = reply
            .find(&expected[..expected.len().min(32)])
            .is_some_and(|at| reply[at..].starts_with(expected));
        let has_id = [',', '}']
            .iter()
            .any(|end| reply.contains(&format!("\"id\":{}{end}", self.id)));
        let has_right_tools = match self.work {
            Work::List => reply.matches("tool_").count() == 1000,
            Work::Search => reply.find("s0__") == reply.find(BEST_MATCH),
            _ => true,
        };
        has_payload && has_id && has_right_tools
    }
}

impl Listener {
    pub fn await_list_change(&mut self) -> io::Result<()> {
        let mut events = Vec::new();
        while !String::from_utf8_lossy(&events).contains("tools/list_changed") {
            if http::read_chunk(&mut self.0, &mut events)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

fn open(port: u16) -> io::Result<http::Stream> {
    let socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(BufReader::new(socket))
}

fn describe(error: io::Error) -> String {
    error.to_string()
}
