//! Works out the [`Caller`] of a message, from its transport and its params.

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderValue;
use rmcp::model::ErrorData;
use serde_json::json;

use super::caller::Caller;
use super::registry::ClientRegistry;
use super::state::ClientTerms;
use super::transport::{THREAD_HEADER, TOOLS_HEADER, TransportInfo, USER_HEADER};
use crate::caller::{CallerId, MAX_NAME_BYTES};
use crate::catalog::{Catalog, ToolFilter};
use crate::config::NameSource;
use crate::scope::Scope;
use crate::wire::{ErrorCode, Json, Object, Revision, RpcError, era, headers, meta, same_key};

/// The params on which the proxy bases a decision.
const INSPECTED_KEYS: [&str; 4] = [
    "arguments",
    meta::META,
    era::REQUEST_STATE,
    era::INPUT_RESPONSES,
];

static USER_SOURCES: [NameSource; 2] = [
    NameSource::Header(USER_HEADER),
    NameSource::Meta(Cow::Borrowed(meta::USER)),
];
static THREAD_SOURCES: [NameSource; 2] = [
    NameSource::Header(THREAD_HEADER),
    NameSource::Meta(Cow::Borrowed(meta::THREAD)),
];

pub struct Identifier {
    clients: Arc<ClientRegistry>,
    catalog: Arc<Catalog>,
}

impl Identifier {
    pub fn new(clients: Arc<ClientRegistry>, catalog: Arc<Catalog>) -> Self {
        Self { clients, catalog }
    }

    /// A request that names its protocol version is modern. Any other is on the terms of its
    /// client's `initialize`.
    pub fn identify(&self, transport: TransportInfo, params: &Object) -> Result<Caller, RpcError> {
        check_keys(params)?;
        let version = meta::get(params, meta::PROTOCOL_VERSION);
        let terms = match (version, initialized_terms(&transport)) {
            (None, Some(terms)) => terms,
            (version, _) => modern_terms(version, params)?,
        };
        let caller = self.caller(transport, params, terms)?;
        match (
            &caller.hello,
            &caller.id.window,
            &self.catalog.context.sole_client,
        ) {
            (Some(hello), Some(window), _) => self.catalog.introduce_window(window.id, hello),
            (Some(hello), _, Some(sole_client)) => sole_client.declare(hello),
            _ => {}
        }
        Ok(caller)
    }

    /// For what carries no version or capabilities: a notification, an early ping, or the opening
    /// of a standing stream.
    pub fn identify_without_terms(
        &self,
        transport: TransportInfo,
        params: &Object,
    ) -> Result<Caller, RpcError> {
        let terms = initialized_terms(&transport).unwrap_or(ClientTerms {
            revision: Revision::LAST_LEGACY,
            capabilities: Json::EMPTY_OBJECT,
            log_level: None,
        });
        self.caller(transport, params, terms)
    }

    pub fn caller_id(
        &self,
        transport: &TransportInfo,
        params: &Object,
    ) -> Result<CallerId, RpcError> {
        let named_user = scope_name(transport, params, &USER_SOURCES)?;
        let settings = self.catalog.settings();
        let thread_sources = THREAD_SOURCES.iter().chain(&settings.thread_from);
        let user = transport.credential.user.clone().unwrap_or(named_user);
        // The sole client shares the default scope's sessions, so no server is started twice for it.
        let client = transport.client.as_ref();
        let one_of_many = client.filter(|client| !self.clients.is_sole(client));
        Ok(CallerId {
            credential: transport.credential.id.clone(),
            tenant: transport.credential.tenant.clone(),
            profile: transport.profile.clone(),
            user,
            thread: scope_name(transport, params, thread_sources)?,
            client: one_of_many.map(|client| client.id),
            only_server: transport.only_server.clone(),
            window: transport.window.clone(),
        })
    }

    fn caller(
        &self,
        transport: TransportInfo,
        params: &Object,
        terms: ClientTerms,
    ) -> Result<Caller, RpcError> {
        let id = self.caller_id(&transport, params)?;
        let tool_filter = match transport.single_header(&TOOLS_HEADER)? {
            Some(value) => Some(Arc::new(ToolFilter::parse(value)?)),
            None => None,
        };
        let is_direct = id.only_server.is_some();
        Ok(Caller {
            is_trial: false,
            hello: transport
                .client
                .as_ref()
                .and_then(|it| it.hello(params, is_direct)),
            id,
            revision: terms.revision,
            capabilities: terms.capabilities,
            log_level: terms.log_level,
            client: transport.client,
            tool_filter,
            headers: transport.headers,
        })
    }
}

fn initialized_terms(transport: &TransportInfo) -> Option<ClientTerms> {
    transport.client.as_ref()?.terms()
}

/// Refuses params that a server's parser could read differently from the proxy's.
fn check_keys(params: &Object) -> Result<(), RpcError> {
    let repeated_in_meta = || params.split(meta::META)?.ambiguous_key();
    if let Some(key) = params.ambiguous_key().or_else(repeated_in_meta) {
        let message = format!("The key {key:?} is given twice.");
        return Err(RpcError::invalid_params(message));
    }
    // The proxy would not see `Arguments`, but a parser that ignores letter case would run them.
    for key in params.keys() {
        let is_disguised = |inspected: &&str| key != *inspected && same_key(key, inspected);
        if INSPECTED_KEYS.iter().any(is_disguised) {
            let message = format!("The key {key:?} is in the wrong letter case.");
            return Err(RpcError::invalid_params(message));
        }
    }
    Ok(())
}

fn modern_terms(version: Option<Json>, params: &Object) -> Result<ClientTerms, RpcError> {
    let missing = |key| {
        let message = format!("params._meta needs \"{key}\", or else send initialize first.");
        RpcError::invalid_params(message)
    };
    let version = version
        .as_ref()
        .and_then(Json::as_str)
        .ok_or_else(|| missing(meta::PROTOCOL_VERSION))?;
    if version != Revision::MODERN.as_str() {
        return Err(unsupported_version(&version));
    }
    let capabilities = meta::get(params, meta::CLIENT_CAPABILITIES)
        .filter(Json::is_object)
        .ok_or_else(|| missing(meta::CLIENT_CAPABILITIES))?;
    let unknown_level = || RpcError::invalid_params("The log level is not known.");
    let log_level = match meta::get(params, meta::LOG_LEVEL) {
        Some(level) => Some(level.decode().ok_or_else(unknown_level)?),
        None => None,
    };
    Ok(ClientTerms {
        revision: Revision::MODERN,
        capabilities,
        log_level,
    })
}

pub fn unsupported_version(requested: &str) -> RpcError {
    let code = ErrorCode::UNSUPPORTED_PROTOCOL_VERSION;
    let data = json!({"supported": Revision::supported(), "requested": requested});
    ErrorData::new(code, "Unsupported protocol version", Some(data)).into()
}

/// Reads the user or the thread from the first source that the request has. An empty name is
/// refused, because it comes from a variable that wasn't set, and would put strangers in one scope.
fn scope_name<'a>(
    transport: &TransportInfo,
    params: &Object,
    sources: impl IntoIterator<Item = &'a NameSource>,
) -> Result<Arc<str>, RpcError> {
    for source in sources {
        let given: Option<Option<Arc<str>>> = match source {
            NameSource::Header(name) => {
                let value = transport.single_header(name)?;
                value
                    .map(|it| header_text(source, it))
                    .transpose()?
                    .map(Some)
            }
            NameSource::Meta(key) => meta::get(params, key)
                .filter(|value| *value != Json::NULL)
                .map(|value| value.as_str().map(Arc::from)),
        };
        if let Some(name) = given {
            let name = name.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
            let message = || format!("{source} takes text of 1 to {MAX_NAME_BYTES} bytes.");
            return name.ok_or_else(|| RpcError::invalid_params(message()));
        }
    }
    Ok(Scope::default_name())
}

/// Another encoding is never guessed at, since a wrong guess would make one user out of two.
fn header_text(source: &NameSource, value: &HeaderValue) -> Result<Arc<str>, RpcError> {
    headers::decode_utf8(value).map(Arc::from).ok_or_else(|| {
        RpcError::invalid_params(format!(
            "{source} is not UTF-8. If the client can't send that, as `fetch` can't, send the \
            name's UTF-8 in Base64, as =?base64?Sm9zw6k=?= for José."
        ))
    })
}
