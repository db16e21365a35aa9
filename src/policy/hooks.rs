//! Hooks are HTTP services that may refuse a call, change its arguments or add headers to it.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use serde::Serialize;

use crate::config::{Hook, InvalidValue, NamedHeader, OnError};
use crate::http::client::{FetchError, FetchLimits, Fetched, HttpClient};
use crate::wire::{Failure, FailureCode, Json, headers};

/// The JSON body that describes a tool call to a hook.
#[derive(Serialize)]
pub struct HookRequest<'a> {
    pub server: &'a str,
    pub tool: &'a str,
    pub arguments: Json,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<&'a str>,
    pub profile: &'a str,
    pub user: &'a str,
    pub thread: &'a str,
}

/// The changes that a hook makes to a call that it allows.
#[derive(Default)]
pub struct HookResponse {
    pub arguments: Option<Json>,
    pub headers: Vec<(NamedHeader, HeaderValue)>,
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
    #[error("its answer is not `{{}}`, and has none of `deny`, `arguments` and `headers`")]
    UnknownKeys,
    #[error("its `arguments` is not an object")]
    Arguments,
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
    let body = Json::of(request).into_bytes();
    let limits = FetchLimits {
        timeout: hook.timeout,
        max_bytes: max_response_bytes,
    };
    let response = http_client
        .fetch(&hook.url, headers, Some(body), limits)
        .await;
    let response = response.map_err(HookError::Fetch);
    match response.and_then(|response| parse_verdict(number, response)) {
        Ok(Verdict::Allow(changes)) => Ok(changes),
        Ok(Verdict::Deny(reason)) => Err(Failure::not_sent(
            FailureCode::Denied,
            format!("a hook refused the call: {reason}"),
        )),
        Err(cause) => {
            tracing::warn!(hook = number, "the hook failed: {cause}");
            match hook.on_error {
                OnError::Allow => Ok(HookResponse::default()),
                OnError::Deny => Err(Failure::not_sent(
                    FailureCode::Denied,
                    format!("hook {number} failed: {cause}"),
                )),
            }
        }
    }
}

/// Reads a hook's response. An error means that the hook failed, not that it refused the call.
fn parse_verdict(number: usize, response: Fetched) -> Result<Verdict, HookError> {
    let Fetched { status, body, .. } = response;
    if !status.is_success() {
        return Err(HookError::Status(status));
    }
    let answer = Json::parse(body)
        .ok()
        .and_then(|json| json.object())
        .ok_or(HookError::NotAnObject)?;
    // An answer with only unknown keys, such as `{"allow": false}`, must not count as consent.
    let has_known_key = ["deny", "arguments", "headers"]
        .iter()
        .any(|key| answer.has(key));
    if !answer.is_empty() && !has_known_key {
        return Err(HookError::UnknownKeys);
    }

    let field = |key| answer.get(key).filter(|value| *value != Json::NULL);
    if let Some(deny) = field("deny").filter(|deny| deny.text() != "false") {
        let reason = deny
            .decode::<String>()
            .unwrap_or_else(|| "no reason was given".into());
        return Ok(Verdict::Deny(reason));
    }
    let arguments = field("arguments");
    if arguments
        .as_ref()
        .is_some_and(|arguments| !arguments.is_object())
    {
        return Err(HookError::Arguments);
    }
    let headers = parse_headers(number, field("headers").unwrap_or(Json::EMPTY_OBJECT))?;
    Ok(Verdict::Allow(HookResponse { arguments, headers }))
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
        let mut header_value = HeaderValue::from_str(&text).map_err(|_| HookError::HeaderValue)?;
        header_value.set_sensitive(true);
        headers.push((NamedHeader::parse(name)?, header_value));
    }
    Ok(headers)
}
