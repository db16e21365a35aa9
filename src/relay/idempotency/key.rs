//! The idempotency key of a request.

use http::header::AUTHORIZATION;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::caller::{CallerId, Owner};
use crate::config::{ConnectionConfig, ServerConfig};
use crate::relay::client::Caller;
use crate::relay::fingerprint::{self, Fingerprint};
use crate::store::CallKey;
use crate::wire::era::{INPUT_RESPONSES, REQUEST_STATE};
use crate::wire::{Json, Object, RpcError, headers, meta};

const MAX_KEY_BYTES: usize = 256;

pub struct IdempotencyKey {
    pub id: CallKey,
    /// Tells a retry from another call that reuses the key by mistake.
    pub fingerprint: Fingerprint,
    /// Set if the request answers an `input_required`. It is that result's `requestState`, or empty
    /// if the result had none.
    pub continues: Option<String>,
}

impl IdempotencyKey {
    /// `None` if the call has no key. `server` is the one that the tool's name leads to, if any.
    pub fn read(
        caller: &Caller,
        tool: &str,
        server: Option<&ServerConfig>,
        params: &Object,
    ) -> Result<Option<Self>, RpcError> {
        let text = match meta::get(params, meta::IDEMPOTENCY_KEY) {
            Some(value) => value.decode::<String>().unwrap_or_default(),
            None if caller.headers.contains_key(headers::IDEMPOTENCY_KEY)
                && !server.is_some_and(takes_the_header) =>
            {
                header_text(caller)
            }
            None => return Ok(None),
        };
        if !(1..=MAX_KEY_BYTES).contains(&text.len()) {
            return Err(RpcError::invalid_params(format!(
                "An idempotency key is one string of 1 to {MAX_KEY_BYTES} bytes."
            )));
        }

        let mut fingerprint = fingerprint::of_call(tool, params);
        if let Some(server) = server.filter(|_| !caller.id.owner().is_named()) {
            // Only these values tell such callers apart, and none may get another's result.
            for value in variable_headers(server).flat_map(|name| caller.headers.get_all(name)) {
                fingerprint = Sha256::digest([&fingerprint, value.as_bytes()].concat()).into();
            }
        }
        let continues = match params.str(REQUEST_STATE) {
            Some(state) => Some(state.into()),
            None => params.has(INPUT_RESPONSES).then(String::new),
        };
        Ok(Some(Self {
            id: identify(&caller.id, &text),
            fingerprint,
            continues,
        }))
    }
}

/// Stands in for a key where a call has none.
pub struct ImpliedKey {
    pub owner: Owner,
    /// See [`implied_id`].
    pub id: CallKey,
    /// See [`header_values`].
    pub values: Fingerprint,
}

impl ImpliedKey {
    pub fn new(caller: &Caller, tool: &str, arguments: &Json, server: &ServerConfig) -> Self {
        Self {
            owner: caller.id.owner(),
            id: implied_id(caller, tool, arguments),
            values: header_values(caller, server),
        }
    }

    /// Its name in the store. Unnamed callers with other values are other people.
    pub fn record_name(&self) -> String {
        let values: &[u8] = if self.owner.is_named() {
            &[]
        } else {
            &self.values
        };
        hex::encode(Sha256::digest([&self.id, values].concat()))
    }
}

/// Is equal for one caller's equal calls, in any process. `tool` is the listed name, so that a retry
/// is known even if that name no longer leads anywhere.
pub fn implied_id(caller: &Caller, tool: &str, arguments: &Json) -> CallKey {
    let call = hex::encode(fingerprint::of_arguments(tool, arguments));
    let window = caller.id.window.as_ref().map(|it| it.lasting_id.into());
    let client = window.or(caller.client.as_ref().map(|client| client.id));
    let client = client.filter(|_| !caller.id.is_named());
    identify(&caller.id, &format!("{call} {client:?}"))
}

/// Stands for those of a request's headers that may say whose account the call is for. A named
/// user's own token and forwarded headers, such as a request id, change from one attempt to the next.
pub fn header_values(caller: &Caller, server: &ServerConfig) -> Fingerprint {
    let is_named = caller.id.owner().is_named();
    let forwarded = server.forward_headers.iter().map(|header| &header.name);
    let variables = variable_headers(server).filter(|&name| !is_named || name != AUTHORIZATION);
    let mut digest = Sha256::new();
    for name in variables.chain(forwarded.filter(|_| !is_named)) {
        let values = caller.headers.get_all(name).iter();
        values.for_each(|value| digest.update([value.as_bytes(), b"\r"].concat()));
        digest.update("\n");
    }
    digest.finalize().into()
}

/// A named user's key outlives a change of the platform's credential. This is part of the stored
/// format.
fn identify(caller: &CallerId, text: &str) -> CallKey {
    let credential = caller
        .credential
        .as_ref()
        .filter(|_| !caller.owner().is_named());
    let mut parts = json!([
        caller.tenant,
        caller.profile,
        caller.user,
        caller.thread,
        credential,
        text
    ]);
    // Windows name no user, and one server's own names may be another's too.
    if caller.window.is_some() || caller.only_server.is_some() {
        let folder = caller
            .window
            .as_ref()
            .map(|window| window.folder.to_string_lossy());
        parts = json!([parts, folder, caller.only_server]);
    }
    Sha256::digest(parts.to_string()).into()
}

/// Empty unless the header is given once, as text.
fn header_text(caller: &Caller) -> String {
    let value = headers::single(&caller.headers, &headers::IDEMPOTENCY_KEY).unwrap_or(None);
    let text = value.and_then(|value| str::from_utf8(value.as_bytes()).ok());
    text.unwrap_or_default().into()
}

/// Whether the header is passed on to the server, which then keeps the keys itself.
fn takes_the_header(server: &ServerConfig) -> bool {
    let forwarded = server.forward_headers.iter().map(|header| &header.name);
    forwarded
        .chain(variable_headers(server))
        .any(|name| name == headers::IDEMPOTENCY_KEY)
}

fn variable_headers(server: &ServerConfig) -> impl Iterator<Item = &http::HeaderName> {
    server
        .connection()
        .into_iter()
        .flat_map(ConnectionConfig::variable_headers)
}
