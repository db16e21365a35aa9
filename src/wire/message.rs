//! JSON-RPC messages. The envelope is parsed and written anew; what it carries stays as it came.

use std::borrow::Cow;

use bytes::Bytes;
use rmcp::model::{ErrorCode, ErrorData};

use super::json::one_line;
use super::meta::META;
use super::object::Value;
use super::{Json, JsonError, Method, Object};

#[derive(Clone, Debug)]
pub enum Message {
    Request(Request),
    Notification { method: Method, params: Object },
    Response { id: Json, reply: Reply },
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: Json,
    pub method: Method,
    pub params: Object,
}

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
    fn affixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Bare => ("", ""),
            Self::Line => ("", "\n"),
            Self::Event => ("event: message\ndata: ", "\n\n"),
        }
    }

    /// The array of some bare messages. `None` if there are none.
    pub fn batch(self, members: Vec<Bytes>) -> Option<Bytes> {
        let (before, after) = self.affixes();
        let members = Some(members)
            .filter(|members| !members.is_empty())?
            .join(&b","[..]);
        Some(
            [before.as_bytes(), b"[", &members, b"]", after.as_bytes()]
                .concat()
                .into(),
        )
    }
}

/// Text that is no JSON-RPC message.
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
    /// The error response that tells the sender.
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
    pub fn parse(bytes: Bytes) -> Result<Self, Malformed> {
        let text = one_line(bytes)?;
        let descend = |depth, key: &str| {
            matches!((depth, key), (0, "params" | "result" | "error") | (1, META))
        };
        match Object::read(&text, descend) {
            Ok(envelope) => Self::from_envelope(envelope),
            Err(JsonError::Expected("an object", _)) => {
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
            let mut member = |key| envelope.remove(key).and_then(|value| value.into_object());
            return match member("error")
                .map(Reply::Error)
                .or_else(|| member("result").map(Reply::Result))
            {
                Some(reply) => Ok(Self::Response { id, reply }),
                None => Err(Malformed::Response {
                    id,
                    reason: r#""result" or "error" must be an object"#,
                }),
            };
        }
        let method = envelope.str("method").and_then(|name| name.parse().ok());
        let method = method.ok_or_else(|| invalid(r#""method" must be a string"#))?;
        let params = match envelope.remove("params") {
            // Go writes absent params as null.
            Some(Value::Text(params)) if params == Json::NULL => Object::default(),
            None => Object::default(),
            Some(params) => params
                .into_object()
                .ok_or_else(|| invalid(r#""params" must be an object"#))?,
        };
        match (id, &usable_id) {
            (None, _) => Ok(Self::Notification { method, params }),
            (Some(id), Some(_)) => Ok(Self::Request(Request { id, method, params })),
            (Some(_), None) => Err(invalid(r#""id" must be a string or a number"#)),
        }
    }

    /// The members of a batch, which only revision 2025-03-26 allows. `None` if `bytes` is no array with members.
    pub fn parse_batch(bytes: &Bytes) -> Option<Vec<Result<Self, Malformed>>> {
        const MAX_MEMBERS: usize = 256;
        if !bytes.trim_ascii_start().starts_with(b"[") {
            return None;
        }
        let batch = Json::parse(bytes.clone()).ok()?;
        // Counted first: splitting millions of tiny members would take many times the message's size.
        let count = batch.decode::<Vec<serde::de::IgnoredAny>>()?.len();
        let members = (1..=MAX_MEMBERS)
            .contains(&count)
            .then(|| batch.elements())??;
        Some(
            members
                .into_iter()
                .map(|member| Self::parse(member.into_bytes()))
                .collect(),
        )
    }

    pub fn encode(&self, framing: Framing) -> Bytes {
        const ENVELOPE: usize = 96;
        let (before, after) = framing.affixes();
        let (id, method, key, payload) = match self {
            Self::Request(Request { id, method, params }) => {
                (Some(id), Some(method), "params", params)
            }
            Self::Notification { method, params } => (None, Some(method), "params", params),
            Self::Response {
                id,
                reply: Reply::Result(result),
            } => (Some(id), None, "result", result),
            Self::Response {
                id,
                reply: Reply::Error(error),
            } => (Some(id), None, "error", error),
        };
        let size = before.len() + ENVELOPE + id.map_or(0, |id| id.text().len()) + payload.size();
        let mut out = String::with_capacity(size);
        out.extend([before, r#"{"jsonrpc":"2.0""#]);
        if let Some(id) = id {
            out.extend([r#","id":"#, id.text()]);
        }
        match method {
            Some(Method::Other(name)) => out.extend([r#","method":"#, Json::of(name).text()]),
            Some(known) => out.extend([r#","method":""#, known.as_ref(), "\""]),
            None => {}
        }
        out.extend([",\"", key, "\":"]);
        payload.write(&mut out);
        out.extend(["}", after]);
        out.into()
    }
}

impl Reply {
    pub fn empty() -> Self {
        Self::Result(Object::default())
    }

    pub fn error(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        ErrorData::new(code, message, None).into()
    }

    pub fn invalid_params(message: impl Into<Cow<'static, str>>) -> Self {
        Self::error(ErrorCode::INVALID_PARAMS, message)
    }

    pub fn header_mismatch(header: &str) -> Self {
        Self::error(
            ErrorCode::HEADER_MISMATCH,
            format!("Header mismatch: {header} is missing or differs from the body."),
        )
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

    /// The result, or the error as a phrase for people.
    pub fn into_result(self) -> Result<Object, String> {
        match self {
            Self::Result(result) => Ok(result),
            Self::Error(error) => {
                let message: String = error
                    .str("message")
                    .unwrap_or_default()
                    .chars()
                    .take(300)
                    .collect();
                Err(format!(
                    "{message} (error {})",
                    error.decode::<i64>("code").unwrap_or_default()
                ))
            }
        }
    }
}

impl From<ErrorData> for Reply {
    fn from(error: ErrorData) -> Self {
        Self::Error(Object::of(&error))
    }
}
