//! JSON-RPC messages. The envelope is parsed and rewritten; the payload keeps its original bytes.

use std::borrow::Cow;

use bytes::Bytes;
use rmcp::model::{ErrorCode, ErrorData};

use super::json::one_line;
use super::meta::META;
use super::object::{Output, Part};
use super::{Json, JsonError, Method, Object, PeerError, RpcError};

/// A JSON-RPC message in either direction.
#[derive(Clone, Debug)]
pub enum Message {
    Request(Request),
    Notification { method: Method, params: Object },
    Response { id: Json, reply: Reply },
}

/// A message that expects a response with the same id.
#[derive(Clone, Debug)]
pub struct Request {
    pub id: Json,
    pub method: Method,
    pub params: Object,
}

/// The payload of a response: its `result` or its `error`.
#[derive(Clone, Debug)]
pub enum Reply {
    Result(Object),
    Error(Object),
}

/// How a transport marks where a message ends.
#[derive(Clone, Copy)]
pub enum Framing {
    Bare,
    Line,
    Event,
}

impl Framing {
    /// The text that goes before and after a message.
    fn affixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Bare => ("", ""),
            Self::Line => ("", "\n"),
            Self::Event => ("event: message\ndata: ", "\n\n"),
        }
    }

    /// Joins messages encoded with [`Framing::Bare`] into one framed JSON array. Returns `None` if
    /// there are no messages.
    pub fn batch(self, members: Vec<Bytes>) -> Option<Bytes> {
        if members.is_empty() {
            return None;
        }
        let (prefix, suffix) = self.affixes();
        let joined = members.join(&b","[..]);
        // Free the members before the second copy is made.
        drop(members);
        let framed = [prefix.as_bytes(), b"[", &joined, b"]", suffix.as_bytes()].concat();
        Some(framed.into())
    }
}

/// Why some text is not a JSON-RPC message.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("Parse error: {0}")]
    Syntax(#[from] JsonError),
    #[error("Invalid request: {reason}")]
    Request { id: Json, reason: &'static str },
    #[error("Invalid response: {reason}")]
    Response { id: Json, reason: &'static str },
}

impl Malformed {
    pub fn reason(&self) -> String {
        match self {
            Self::Syntax(error) => error.to_string(),
            Self::Request { reason, .. } | Self::Response { reason, .. } => (*reason).into(),
        }
    }

    /// Builds the error response that tells the sender what was wrong.
    pub fn response(&self) -> Message {
        let (id, code) = match self {
            Self::Syntax(_) => (Json::NULL, ErrorCode::PARSE_ERROR),
            Self::Request { id, .. } => (id.clone(), ErrorCode::INVALID_REQUEST),
            Self::Response { .. } => (Json::NULL, ErrorCode::INVALID_REQUEST),
        };
        Message::Response {
            id,
            reply: Reply::error(code, self.to_string()),
        }
    }
}

impl Message {
    /// A notification with no params.
    pub fn signal(method: Method) -> Self {
        let params = Object::default();
        Self::Notification { method, params }
    }

    pub fn cancellation(request_id: Json) -> Self {
        Self::Notification {
            method: Method::Cancelled,
            params: Object::default().with("requestId", request_id),
        }
    }

    pub fn parse(bytes: Bytes) -> Result<Self, Malformed> {
        let text = one_line(bytes)?;
        // The payload and its `_meta` are split in the same pass as the envelope.
        let descend = |depth, key: &str| {
            matches!((depth, key), (0, "params" | "result" | "error") | (1, META))
        };
        match Object::read(&text, descend) {
            Ok(envelope) => Self::from_envelope(envelope),
            Err(JsonError::Expected("an object", _)) => {
                // Text that isn't JSON at all is a parse error rather than an invalid request.
                Json::parse(text.into_bytes())?;
                Err(Malformed::Request {
                    id: Json::NULL,
                    reason: "a message is a JSON object",
                })
            }
            Err(error) => Err(error.into()),
        }
    }

    fn from_envelope(mut envelope: Object) -> Result<Self, Malformed> {
        let id = envelope.get("id");
        let usable_id = id
            .clone()
            .filter(|id| matches!(id.text().as_bytes(), [b'"' | b'-' | b'0'..=b'9', ..]));
        let invalid = |reason| Malformed::Request {
            id: usable_id.clone().unwrap_or(Json::NULL),
            reason,
        };
        if envelope.str("jsonrpc").as_deref() != Some("2.0") {
            return Err(invalid(r#""jsonrpc" must be "2.0""#));
        }
        if !envelope.has("method") && (envelope.has("result") || envelope.has("error")) {
            let id = id.unwrap_or(Json::NULL);
            let reply = if let Some(error) = envelope.take_object("error") {
                Reply::Error(error)
            } else if let Some(result) = envelope.take_object("result") {
                Reply::Result(result)
            } else {
                return Err(Malformed::Response {
                    id,
                    reason: r#""result" or "error" must be an object"#,
                });
            };
            return Ok(Self::Response { id, reply });
        }
        let method = envelope.str("method").and_then(|name| name.parse().ok());
        let method = method.ok_or_else(|| invalid(r#""method" must be a string"#))?;
        let params = match envelope.take_object("params") {
            Some(params) => params,
            // Go writes absent params as null.
            None if envelope
                .get("params")
                .is_none_or(|params| params == Json::NULL) =>
            {
                Object::default()
            }
            None => return Err(invalid(r#""params" must be an object"#)),
        };
        match (id, &usable_id) {
            (None, _) => Ok(Self::Notification { method, params }),
            (Some(id), Some(_)) => Ok(Self::Request(Request { id, method, params })),
            (Some(_), None) => Err(invalid(r#""id" must be a string or a number"#)),
        }
    }

    /// Parses the members of a batch, which only revision 2025-03-26 allows. Returns `None` if
    /// `bytes` is not an array, or if the array is empty or has too many members.
    pub fn parse_batch(bytes: &Bytes) -> Option<Vec<Result<Self, Malformed>>> {
        const MAX_MEMBERS: usize = 256;
        if !bytes.trim_ascii_start().starts_with(b"[") {
            return None;
        }
        let batch = Json::parse(bytes.clone()).ok()?;
        // The members are counted first, because splitting millions of tiny members would take many
        // times the message's size in memory.
        let count = batch.decode::<Vec<serde::de::IgnoredAny>>()?.len();
        if !(1..=MAX_MEMBERS).contains(&count) {
            return None;
        }
        let members = batch.elements()?;
        let messages = members
            .into_iter()
            .map(|member| Self::parse(member.into_bytes()))
            .collect();
        Some(messages)
    }

    pub fn encode(&self, framing: Framing) -> Bytes {
        self.write(framing, None).text.into()
    }

    /// Encodes the message without copying the large values that it is only passing on.
    pub fn encode_in_parts(&self, framing: Framing) -> Vec<Part> {
        let Output { text, parts } = self.write(framing, Some(Vec::new()));
        let mut parts = parts.unwrap_or_default();
        parts.push(Part::Uncounted(text.into()));
        parts
    }

    fn write(&self, framing: Framing, parts: Option<Vec<Part>>) -> Output {
        const ENVELOPE_BYTES: usize = 96;
        let (prefix, suffix) = framing.affixes();
        let (id, method, head, payload) = match self {
            Self::Request(Request { id, method, params }) => {
                (Some(id), Some(method), r#","params":"#, params)
            }
            Self::Notification { method, params } => (None, Some(method), r#","params":"#, params),
            Self::Response {
                id,
                reply: Reply::Result(result),
            } => (Some(id), None, r#","result":"#, result),
            Self::Response {
                id,
                reply: Reply::Error(error),
            } => (Some(id), None, r#","error":"#, error),
        };
        let payload_size = if parts.is_some() { 0 } else { payload.size() };
        let size =
            prefix.len() + ENVELOPE_BYTES + id.map_or(0, |id| id.text().len()) + payload_size;
        let mut out = String::with_capacity(size);
        out += prefix;
        out += r#"{"jsonrpc":"2.0""#;
        if let Some(id) = id {
            out += r#","id":"#;
            out += id.text();
        }
        match method {
            Some(Method::Other(name)) => out.extend([r#","method":"#, Json::of(name).text()]),
            Some(known) => {
                out += r#","method":""#;
                out += known.as_ref();
                out += "\"";
            }
            None => {}
        }
        out += head;
        let mut output = Output { text: out, parts };
        payload.write(&mut output);
        output.text += "}";
        output.text += suffix;
        output
    }
}

impl Reply {
    pub fn empty() -> Self {
        Self::Result(Object::default())
    }

    pub fn error(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        ErrorData::new(code, message, None).into()
    }

    pub fn error_code(&self) -> Option<ErrorCode> {
        match self {
            Self::Error(error) => error.decode("code"),
            Self::Result(_) => None,
        }
    }

    pub fn payload(&self) -> &Object {
        let (Self::Result(payload) | Self::Error(payload)) = self;
        payload
    }

    pub fn into_result(self) -> Result<Object, PeerError> {
        const MAX_MESSAGE_CHARS: usize = 300;
        match self {
            Self::Result(result) => Ok(result),
            Self::Error(error) => {
                let message: String = error
                    .str("message")
                    .unwrap_or_default()
                    .chars()
                    .take(MAX_MESSAGE_CHARS)
                    .collect();
                let code = error.decode::<i64>("code").unwrap_or_default();
                Err(PeerError { code, message })
            }
        }
    }
}

impl From<ErrorData> for Reply {
    fn from(error: ErrorData) -> Self {
        Self::Error(Object::of(&error))
    }
}

impl From<RpcError> for Reply {
    fn from(error: RpcError) -> Self {
        (*error.0).into()
    }
}
