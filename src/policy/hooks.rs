//! Hooks are HTTP services that may refuse a call, change its arguments or add headers to it, and
//! that may replace or withhold its result.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Serialize;

use crate::caller::CallerId;
use crate::config::{Hook, HookPoint, InvalidValue, NamedHeader, OnError};
use crate::http::client::{FetchError, FetchLimits, Fetched, HttpClient};
use crate::wire::{Failure, FailureCode, Json, Object, Outcome, headers};

/// The JSON body that describes a tool call to a hook.
#[derive(Serialize)]
pub struct HookRequest<'a> {
    pub server: &'a str,
    /// This and `arguments` are null for a task whose call is no longer known.
    pub tool: Option<&'a str>,
    #[serde(skip)]
    pub arguments: Json,
    #[serde(skip)]
    pub result: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<&'a str>,
    pub profile: &'a str,
    pub user: &'a str,
    pub thread: &'a str,
    /// Those of the hook's `showHeaders` and `showMeta` that the request has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headers: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta: Option<Json>,
}

impl<'a> HookRequest<'a> {
    pub fn new(
        caller: &'a CallerId,
        server: &'a str,
        tool: Option<&'a str>,
        arguments: Json,
    ) -> Self {
        Self {
            server,
            tool,
            arguments,
            result: None,
            tenant: caller.tenant.as_deref(),
            profile: &caller.profile,
            user: &caller.user,
            thread: &caller.thread,
            headers: None,
            meta: None,
        }
    }

    /// Adds what this hook may see of the request's headers and `_meta`.
    pub fn showing(mut self, hook: &Hook, headers: &HeaderMap, meta: Option<&Json>) -> Self {
        let mut shown = Object::default();
        for NamedHeader { name, spelling } in &hook.show_headers {
            let values = headers.get_all(name).iter();
            let values = Vec::from_iter(values.map(|it| String::from_utf8_lossy(it.as_bytes())));
            if !values.is_empty() {
                shown.push(spelling, values.join(", ").as_str());
            }
        }
        self.headers = (!hook.show_headers.is_empty()).then(|| shown.to_json());
        self.meta = (!hook.show_meta.is_empty()).then(|| {
            let mut shown = meta.and_then(Json::object).unwrap_or_default();
            shown.retain(|key| hook.show_meta.iter().any(|it| it == key));
            shown.to_json()
        });
        self
    }

    /// The large members are spliced in, since serde would parse them all over again.
    fn encode(&self) -> Bytes {
        let mut body = Object::of(self).with("arguments", self.arguments.clone());
        if let Some(result) = &self.result {
            body.set("result", result.clone());
        }
        body.to_json().into_bytes()
    }
}

/// The changes that a hook makes to a call that it allows.
#[derive(Default)]
pub struct HookResponse {
    pub arguments: Option<Json>,
    pub headers: Vec<(NamedHeader, HeaderValue)>,
    pub result: Option<Object>,
}

/// What a hook decided about a call.
enum Verdict {
    Allow(HookResponse),
    /// Holds the reason for the refusal.
    Deny(String),
}

/// Why a hook gave no verdict.
#[derive(Debug, thiserror::Error)]
enum HookError {
    #[error(transparent)]
    Fetch(FetchError),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("its answer is not a JSON object")]
    NotAnObject,
    #[error("its answer is not `{{}}`, and has none of {0:?}")]
    UnknownKeys(&'static [&'static str]),
    #[error("its `arguments` is not an object")]
    Arguments,
    #[error("its `result` is not an object with a list as its `content`")]
    Result,
    #[error(transparent)]
    HeaderName(#[from] InvalidValue),
    #[error("one of its headers has a control character")]
    HeaderValue,
}

/// Asks one hook about a call. If the hook fails, its `onError` setting decides.
///
/// Messages identify the hook by `number`, because its URL may hold a secret.
pub async fn consult(
    http_client: &HttpClient,
    hook: &Hook,
    number: usize,
    request: &HookRequest<'_>,
    max_response_bytes: usize,
) -> Result<HookResponse, Failure> {
    let mut headers = hook.headers.clone();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(headers::JSON));
    let body = request.encode();
    let limits = FetchLimits {
        timeout: hook.timeout,
        max_bytes: max_response_bytes,
    };
    let response = http_client
        .fetch(&hook.url, headers, Some(body), limits)
        .await;
    let response = response.map_err(HookError::Fetch);
    let cause = match response.and_then(|response| parse_verdict(hook.on, number, response)) {
        Ok(Verdict::Allow(changes)) => return Ok(changes),
        Ok(Verdict::Deny(reason)) if hook.on == HookPoint::Call => {
            format!("a hook refused the call: {reason}")
        }
        Ok(Verdict::Deny(reason)) => format!("a hook refused it: {reason}"),
        Err(cause) => {
            tracing::warn!(hook = number, "the hook failed: {cause}");
            if hook.on_error == OnError::Allow {
                return Ok(HookResponse::default());
            }
            format!("hook {number} failed: {cause}")
        }
    };
    Err(match hook.on {
        HookPoint::Call => Failure::denied(cause),
        HookPoint::Result => {
            let cause = format!("the call ran, but its result is withheld, as {cause}");
            Failure::new(FailureCode::Denied, Outcome::Unknown, cause)
        }
    })
}

/// Reads a hook's response. An error means that the hook failed, not that it refused the call.
fn parse_verdict(point: HookPoint, number: usize, response: Fetched) -> Result<Verdict, HookError> {
    let Fetched { status, body, .. } = response;
    if !status.is_success() {
        return Err(HookError::Status(status));
    }
    let answer = Json::parse(body)
        .ok()
        .and_then(|json| json.object())
        .ok_or(HookError::NotAnObject)?;
    // An answer with only unknown keys, such as `{"allow": false}`, must not count as consent.
    let known_keys: &[&str] = match point {
        HookPoint::Call => &["deny", "arguments", "headers"],
        HookPoint::Result => &["deny", "result"],
    };
    if !answer.is_empty() && !known_keys.iter().any(|key| answer.has(key)) {
        return Err(HookError::UnknownKeys(known_keys));
    }

    let field = |key| answer.get(key).filter(|value| *value != Json::NULL);
    if let Some(deny) = field("deny").filter(|deny| deny.text() != "false") {
        let reason = deny
            .decode::<String>()
            .unwrap_or_else(|| "no reason was given".into());
        return Ok(Verdict::Deny(reason));
    }
    if point == HookPoint::Result {
        return Ok(Verdict::Allow(HookResponse {
            result: field("result").map(parse_result).transpose()?,
            ..HookResponse::default()
        }));
    }
    let arguments = field("arguments");
    if arguments
        .as_ref()
        .is_some_and(|arguments| !arguments.is_object())
    {
        return Err(HookError::Arguments);
    }
    let headers = parse_headers(number, field("headers").unwrap_or(Json::EMPTY_OBJECT))?;
    Ok(Verdict::Allow(HookResponse {
        arguments,
        headers,
        result: None,
    }))
}

fn parse_result(json: Json) -> Result<Object, HookError> {
    let has_content = |result: &Object| {
        result
            .get("content")
            .is_some_and(|content| content.is_array())
    };
    json.object().filter(has_content).ok_or(HookError::Result)
}

/// Reads the `headers` of a hook's answer. A null is skipped, and any other value that is not a
/// string is sent as its JSON text.
fn parse_headers(number: usize, json: Json) -> Result<Vec<(NamedHeader, HeaderValue)>, HookError> {
    let Some(object) = json.object() else {
        tracing::warn!(
            hook = number,
            "the hook's `headers` is not an object, and is ignored"
        );
        return Ok(Vec::new());
    };
    let mut headers = Vec::new();
    for (name, value) in object.entries() {
        if value == Json::NULL {
            continue;
        }
        let text = value.as_str().unwrap_or(value.text().into());
        let mut header_value =
            HeaderValue::from_bytes(text.as_bytes()).map_err(|_| HookError::HeaderValue)?;
        header_value.set_sensitive(true);
        headers.push((NamedHeader::parse(name)?, header_value));
    }
    Ok(headers)
}
