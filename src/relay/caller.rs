//! Who a request is from, and on what terms.

use std::sync::Arc;

use hashlink::LruCache;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use rmcp::model::ErrorData;
use serde_json::json;

use super::{Client, Relay};
use crate::auth::Credential;
use crate::backend::CallerId;
use crate::catalog::ListRequester;
use crate::config::Globs;
use crate::pool::Scope;
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Era, ErrorCode, Json, Object, Reply, Revision, era, same_key};

const USER_HEADER: HeaderName = HeaderName::from_static("x-mcp-user");
const THREAD_HEADER: HeaderName = HeaderName::from_static("x-mcp-thread");
const TOOLS_HEADER: HeaderName = HeaderName::from_static("x-mcp-tools");

const JUDGED_KEYS: [&str; 4] = [
    "arguments",
    meta::META,
    era::REQUEST_STATE,
    era::INPUT_RESPONSES,
];

const MAX_NAME_BYTES: usize = 256;
const MAX_TOOL_FILTER_BYTES: usize = 4096;

/// What a front knows of a message before it looks inside.
#[derive(Clone)]
pub struct TransportInfo {
    pub credential: Credential,
    pub profile: Arc<str>,
    pub headers: HeaderMap,
    /// A legacy client's session, or any client's own connection.
    pub client: Option<Arc<Client>>,
}

pub struct Caller {
    pub id: CallerId,
    pub revision: Revision,
    pub(super) capabilities: Json,
    pub(super) log_level: Option<LogLevel>,
    pub(super) client: Option<Arc<Client>>,
    pub(super) tool_filter: Option<Arc<Globs>>,
    pub(super) headers: HeaderMap,
}

impl Caller {
    pub fn era(&self) -> Era {
        self.revision.era()
    }

    pub(super) fn requester(&self) -> ListRequester<'_> {
        ListRequester {
            id: &self.id,
            era: self.era(),
            headers: &self.headers,
        }
    }

    /// Who it is for state that outlives one client's session: the credential and the scope.
    pub(super) fn lasting_id(&self) -> CallerId {
        CallerId {
            client: None,
            ..self.id.clone()
        }
    }

    /// Whether a log message is wanted. A modern caller gets none unless it names a level.
    pub(super) fn wants_log(&self, params: &Object) -> bool {
        match self.log_level {
            Some(least) => params
                .decode("level")
                .is_none_or(|level: LogLevel| level >= least),
            None => self.era() == Era::Legacy,
        }
    }
}

/// A caller's credential and scope as text, to bind a sealed value to.
pub(super) fn binding(caller: &CallerId, purpose: &str) -> String {
    let CallerId {
        credential,
        profile,
        user,
        thread,
        ..
    } = caller;
    json!([purpose, credential, profile, user, thread]).to_string()
}

impl TransportInfo {
    /// Takes the user, thread and tools that it doesn't name itself from the request that opened its connection.
    pub fn inherit_scope(&mut self, opening: &HeaderMap) {
        for name in [USER_HEADER, THREAD_HEADER, TOOLS_HEADER] {
            if !self.headers.contains_key(&name) {
                self.headers.extend(
                    opening
                        .get_all(&name)
                        .iter()
                        .map(|value| (name.clone(), value.clone())),
                );
            }
        }
    }
}

impl Relay {
    /// A request that names its protocol version is modern. Any other is on the terms of the client's `initialize`.
    pub fn identify(&self, transport: TransportInfo, params: &Object) -> Result<Caller, Reply> {
        if let Some(key) = params
            .ambiguous_key()
            .or_else(|| params.split(meta::META)?.ambiguous_key())
        {
            return Err(Reply::invalid_params(format!(
                "The key {key:?} is given twice."
            )));
        }
        // The proxy would not see `Arguments`, and a parser that ignores letter case would run them.
        let is_disguised = |key: &&str| {
            JUDGED_KEYS
                .iter()
                .any(|judged| key != judged && same_key(key, judged))
        };
        if let Some(key) = params.keys().find(is_disguised) {
            return Err(Reply::invalid_params(format!(
                "The key {key:?} is in the wrong letter case."
            )));
        }
        let legacy = transport.client.as_ref().and_then(|client| client.terms());
        let declared = match (meta::get(params, meta::PROTOCOL_VERSION), legacy) {
            (None, Some(terms)) => terms,
            (version, _) => modern_terms(version, params)?,
        };
        self.caller(transport, params, declared)
    }

    /// For messages that carry no terms: notifications, `initialize`, and the opening of a standing stream.
    pub fn identify_without_terms(
        &self,
        transport: TransportInfo,
        params: &Object,
    ) -> Result<Caller, Reply> {
        let terms = transport.client.as_ref().and_then(|client| client.terms());
        self.caller(
            transport,
            params,
            terms.unwrap_or(ClientTerms {
                revision: Revision::LAST_LEGACY,
                capabilities: Json::EMPTY_OBJECT,
                log_level: None,
            }),
        )
    }

    fn caller(
        &self,
        transport: TransportInfo,
        params: &Object,
        declared: ClientTerms,
    ) -> Result<Caller, Reply> {
        let TransportInfo {
            credential,
            profile,
            headers,
            client,
        } = transport;
        let ClientTerms {
            revision,
            capabilities,
            log_level,
        } = declared;
        let user = credential.user.map_or_else(
            || scope_part(&headers, &USER_HEADER, params, meta::USER),
            Ok,
        )?;
        let thread = scope_part(&headers, &THREAD_HEADER, params, meta::THREAD)?;
        let own_id = client
            .as_ref()
            .filter(|client| !self.clients.is_sole(client))
            .map(|client| client.id);
        let id = CallerId {
            credential: credential.id,
            profile,
            user,
            thread,
            client: own_id,
        };
        let tool_filter = sole(&headers, &TOOLS_HEADER)?
            .map(|value| self.tool_filters.compile(value))
            .transpose()?;
        Ok(Caller {
            id,
            revision,
            capabilities,
            log_level,
            client,
            tool_filter,
            headers,
        })
    }
}

/// What a request says of itself in the modern era, and `initialize` and `logging/setLevel` in the legacy one.
#[derive(Clone)]
pub(super) struct ClientTerms {
    pub revision: Revision,
    pub capabilities: Json,
    pub log_level: Option<LogLevel>,
}

fn modern_terms(version: Option<Json>, params: &Object) -> Result<ClientTerms, Reply> {
    let missing = |key| {
        Reply::invalid_params(format!(
            "params._meta needs \"{key}\", or else send initialize first."
        ))
    };
    let version = version
        .as_ref()
        .and_then(Json::as_str)
        .ok_or_else(|| missing(meta::PROTOCOL_VERSION))?;
    if version != Revision::MODERN.as_str() {
        return Err(unsupported_version(&version));
    }
    let capabilities = meta::get(params, meta::CLIENT_CAPABILITIES).filter(Json::is_object);
    let level = meta::get(params, meta::LOG_LEVEL)
        .map(|level| level.decode().ok_or("The log level is not known."));
    let capabilities = capabilities.ok_or_else(|| missing(meta::CLIENT_CAPABILITIES))?;
    Ok(ClientTerms {
        revision: Revision::MODERN,
        capabilities,
        log_level: level.transpose().map_err(Reply::invalid_params)?,
    })
}

pub fn unsupported_version(requested: &str) -> Reply {
    let data = json!({"supported": Revision::supported(), "requested": requested});
    ErrorData::new(
        ErrorCode::UNSUPPORTED_PROTOCOL_VERSION,
        "Unsupported protocol version",
        Some(data),
    )
    .into()
}

/// If a gateway in front appends a header, the client's own copy must not be the one that counts.
fn sole<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a HeaderValue>, Reply> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (value, None) => Ok(value),
        _ => Err(Reply::invalid_params(format!(
            "The header {name} is given twice."
        ))),
    }
}

fn scope_part(
    headers: &HeaderMap,
    header: &HeaderName,
    params: &Object,
    key: &str,
) -> Result<Arc<str>, Reply> {
    let name = match sole(headers, header)?.filter(|value| !value.is_empty()) {
        Some(value) => str::from_utf8(value.as_bytes()).ok().map(Arc::from),
        None => {
            match meta::get(params, key).filter(|value| !matches!(value.text(), "null" | "\"\"")) {
                Some(value) => value.as_str().map(Arc::from),
                None => return Ok(Scope::default_name()),
            }
        }
    };
    let invalid = || {
        Reply::invalid_params(format!(
            "{header} and \"{key}\" take text of up to {MAX_NAME_BYTES} bytes."
        ))
    };
    name.filter(|name: &Arc<str>| name.len() <= MAX_NAME_BYTES)
        .ok_or_else(invalid)
}

/// Compiled `X-Mcp-Tools` headers: compiling one costs more than the rest of a call.
pub(super) struct ToolFilterCache(Mutex<LruCache<Box<[u8]>, Arc<Globs>>>);

impl Default for ToolFilterCache {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(128)))
    }
}

impl ToolFilterCache {
    fn compile(&self, value: &HeaderValue) -> Result<Arc<Globs>, Reply> {
        if let Some(globs) = self.0.lock().get(value.as_bytes()) {
            return Ok(globs.clone());
        }
        let invalid = |why: &str| Reply::invalid_params(format!("X-Mcp-Tools is invalid: {why}."));
        let text = value
            .to_str()
            .ok()
            .filter(|text| text.len() <= MAX_TOOL_FILTER_BYTES && !text.contains('{'));
        let text =
            text.ok_or_else(|| invalid("it takes up to 4096 bytes of ASCII, and no braces"))?;
        let patterns = text
            .split(',')
            .map(str::trim)
            .filter(|glob| !glob.is_empty())
            .map(String::from);
        let globs = Arc::new(Globs::new(patterns.collect()).map_err(|error| invalid(&error))?);
        self.0.lock().insert(value.as_bytes().into(), globs.clone());
        Ok(globs)
    }
}
