//! HTTP services that may refuse a call, change its arguments or add headers.

use http::HeaderValue;
use http::header::CONTENT_TYPE;
use serde::Serialize;

use crate::config::{Hook, NamedHeader, OnError};
use crate::http::client::{Fetched, HttpClient};
use crate::wire::{Failure, FailureCode, Json, headers};

#[derive(Serialize)]
pub struct HookRequest<'a> {
    pub server: &'a str,
    pub tool: &'a str,
    pub arguments: Json,
    pub profile: &'a str,
    pub user: &'a str,
    pub thread: &'a str,
}

#[derive(Default)]
pub struct HookResponse {
    pub arguments: Option<Json>,
    pub headers: Vec<(NamedHeader, HeaderValue)>,
}

/// `number` says which hook it is in messages: its URL may hold a secret.
pub async fn consult(
    http_client: &HttpClient,
    hook: &Hook,
    number: usize,
    inquiry: &HookRequest<'_>,
    limit: usize,
) -> Result<HookResponse, Failure> {
    let headers = [(CONTENT_TYPE, HeaderValue::from_static(headers::JSON))]
        .into_iter()
        .collect();
    let answer = http_client
        .fetch(
            &hook.url,
            headers,
            Some(Json::of(inquiry).into_bytes()),
            (hook.timeout, limit),
        )
        .await;
    let verdict = answer.and_then(|Fetched { status, body, .. }| match status.is_success() {
        true => read(number, body),
        false => Err(format!("it answered {status}")),
    });
    match verdict {
        Ok(Ok(amendment)) => Ok(amendment),
        Ok(Err(reason)) => Err(Failure::not_sent(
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

/// The outer error is a broken answer; the inner one is a refusal.
fn read(number: usize, body: bytes::Bytes) -> Result<Result<HookResponse, String>, String> {
    let answer = Json::parse(body)
        .ok()
        .and_then(|json| json.object())
        .ok_or("its answer is not a JSON object")?;
    // Such as `{"allow": false}`, which must not pass for consent.
    if !answer.is_empty()
        && !["deny", "arguments", "headers"]
            .iter()
            .any(|key| answer.has(key))
    {
        return Err(
            "its answer is not `{}`, and has none of `deny`, `arguments` and `headers`".into(),
        );
    }
    let field = |key| answer.get(key).filter(|value| *value != Json::NULL);
    if let Some(deny) = field("deny").filter(|deny| deny.text() != "false") {
        return Ok(Err(deny
            .decode()
            .unwrap_or_else(|| "no reason was given".into())));
    }
    let arguments = field("arguments");
    if arguments
        .as_ref()
        .is_some_and(|arguments| !arguments.is_object())
    {
        return Err("its `arguments` is not an object".into());
    }
    let given = field("headers")
        .unwrap_or(Json::EMPTY_OBJECT)
        .object()
        .unwrap_or_else(|| {
            tracing::warn!(
                hook = number,
                "the hook's `headers` is not an object, and is ignored"
            );
            Default::default()
        });
    let header = |(name, value): (&str, Json)| {
        let text = value.as_str().unwrap_or(value.text().into());
        let mut value = HeaderValue::from_str(&text)
            .map_err(|_| "one of its headers has a control character")?;
        value.set_sensitive(true);
        Ok::<_, String>((NamedHeader::parse(name)?, value))
    };
    let headers = given
        .entries()
        .filter(|(_, value)| *value != Json::NULL)
        .map(header)
        .collect::<Result<_, _>>()?;
    Ok(Ok(HookResponse { arguments, headers }))
}
