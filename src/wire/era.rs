//! Protocol revisions, and the edits that take a payload from one to another.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantArray};

use super::meta::{self, LogLevel};
use super::{ErrorCode, Json, ListKind, Method, Object, Reply};

pub const RESULT_TYPE: &str = "resultType";
pub const REQUEST_STATE: &str = "requestState";
pub const INPUT_REQUESTS: &str = "inputRequests";
pub const INPUT_RESPONSES: &str = "inputResponses";
pub const STRUCTURED_CONTENT: &str = "structuredContent";
pub const INPUT_REQUIRED: &str = "input_required";

pub const URL_ELICITATION_REQUIRED: ErrorCode = ErrorCode(-32042);

/// A family of protocol revisions that share a connection model.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    IntoStaticStr,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Era {
    /// A connection begins with `initialize`.
    Legacy,
    /// There is no handshake: every request carries the identity and capabilities of its client.
    Modern,
}

/// A version of the MCP specification. Older revisions compare as less than newer ones.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr, VariantArray,
)]
pub enum Revision {
    #[strum(serialize = "2024-11-05")]
    Nov2024,
    #[strum(serialize = "2025-03-26")]
    Mar2025,
    #[strum(serialize = "2025-06-18")]
    Jun2025,
    #[strum(serialize = "2025-11-25")]
    Nov2025,
    #[strum(serialize = "2026-07-28")]
    Jul2026,
}

impl Revision {
    pub const LAST_LEGACY: Self = Self::Nov2025;
    pub const MODERN: Self = Self::Jul2026;

    pub fn era(self) -> Era {
        if self > Self::LAST_LEGACY {
            Era::Modern
        } else {
            Era::Legacy
        }
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Every revision that the proxy speaks, newest first.
    pub fn supported() -> Vec<&'static str> {
        Self::VARIANTS
            .iter()
            .rev()
            .map(|revision| revision.as_str())
            .collect()
    }
}

pub fn is_input_required(result: &Object) -> bool {
    result
        .str(RESULT_TYPE)
        .is_some_and(|kind| kind == INPUT_REQUIRED)
}

/// Whether a request answers an `input_required` result, so that its call has already begun.
pub fn is_later_round(params: &Object) -> bool {
    params.has(REQUEST_STATE) || params.has(INPUT_RESPONSES)
}

/// The id of the task that a result announces, in either era's form.
pub fn created_task(result: &Object) -> Option<String> {
    match result.str(RESULT_TYPE).as_deref() {
        Some("task") => result.decode(meta::TASK_ID),
        _ => result.object("task")?.decode(meta::TASK_ID),
    }
}

/// How long the server keeps the task that a result announces. `None` if it sets no limit.
pub fn task_ttl(result: &Object) -> Option<Duration> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let legacy = || result.object("task")?.decode("ttl");
    let milliseconds: f64 = result.decode("ttlMs").or_else(legacy)?;
    Some(Duration::from_millis(milliseconds as u64).min(LONGEST))
}

/// Whether a reply to `tools/call` holds what the tool has produced, and doesn't only ask for input
/// or announce a task.
pub fn has_tool_output(result: &Object) -> bool {
    result.has("content")
        || result.has(STRUCTURED_CONTENT)
        || !(is_input_required(result) || created_task(result).is_some())
}

/// Makes a request's params fit a server of the given era.
pub fn adapt_request(
    params: &mut Object,
    era: Era,
    capabilities: &Json,
    client_info: &Json,
    log_level: Option<LogLevel>,
) {
    const MODERN_VERSION: Json = Json::literal("\"2026-07-28\"");
    const MODERN_KEYS: [&str; 4] = [
        meta::PROTOCOL_VERSION,
        meta::CLIENT_CAPABILITIES,
        meta::CLIENT_INFO,
        meta::LOG_LEVEL,
    ];
    if era == Era::Legacy {
        params.remove(INPUT_RESPONSES);
        meta::remove(params, |key| MODERN_KEYS.contains(&key));
        return;
    }
    if meta::has(params, meta::PROTOCOL_VERSION) {
        return;
    }
    params.remove("task");
    let request_meta = params.object_or_insert(meta::META);
    request_meta.set(meta::PROTOCOL_VERSION, MODERN_VERSION);
    request_meta.set(meta::CLIENT_CAPABILITIES, capabilities.clone());
    request_meta.set(meta::CLIENT_INFO, client_info.clone());
    if let Some(level) = log_level {
        request_meta.set(meta::LOG_LEVEL, Json::of(&level));
    }
}

/// Makes the reply to `method` fit a client of the given revision.
pub fn adapt_reply(reply: &mut Reply, method: &Method, revision: Revision) {
    let cacheable = matches!(method, Method::ReadResource | Method::Discover)
        || ListKind::listed_by(method).is_some();
    match (reply, revision.era()) {
        (Reply::Result(result), Era::Modern) => {
            set_default(result, RESULT_TYPE, "\"complete\"");
            if cacheable && !is_input_required(result) {
                set_default(result, "ttlMs", "0");
                set_default(result, "cacheScope", "\"private\"");
            }
        }
        (Reply::Result(result), Era::Legacy) => {
            result.retain(|key| {
                key != RESULT_TYPE && !(cacheable && matches!(key, "ttlMs" | "cacheScope"))
            });
            match method {
                Method::CallTool => downgrade_tool_result(result, revision),
                Method::GetPrompt => result.edit_each("messages", |message| {
                    message
                        .object_mut("content")
                        .is_some_and(|block| downgrade_block(block, revision))
                }),
                _ => {}
            }
        }
        (Reply::Error(error), Era::Modern) => match error.decode("code") {
            Some(ErrorCode::RESOURCE_NOT_FOUND) => {
                error.set("code", Json::of(&ErrorCode::INVALID_PARAMS))
            }
            Some(URL_ELICITATION_REQUIRED) => {
                error.set("code", Json::of(&ErrorCode::INTERNAL_ERROR))
            }
            _ => {}
        },
        (Reply::Error(_), Era::Legacy) => {}
    }
}

/// Returns a tool's definition without the schemas that make legacy clients reject the whole list.
/// An `outputSchema` that isn't of type object is removed, and properties that are just `true` or
/// `false` become equivalent objects. Returns `None` if the definition needs no edit.
pub fn legacy_tool(definition: &Json) -> Option<Json> {
    let mut tool = definition.object()?;
    let outputs_object = tool
        .object("outputSchema")
        .is_some_and(|schema| schema.str("type").as_deref() == Some("object"));
    let mut is_edited = false;
    if !outputs_object {
        is_edited = tool.remove("outputSchema");
    }
    for key in ["inputSchema", "outputSchema"] {
        let properties = tool
            .object_mut(key)
            .and_then(|schema| schema.object_mut("properties"));
        if let Some(properties) = properties {
            is_edited |= properties.replace_values(|schema| match schema.text() {
                "true" => Some(Json::EMPTY_OBJECT),
                "false" => Some(Json::literal(r#"{"not":{}}"#)),
                _ => None,
            });
        }
    }
    is_edited.then(|| tool.to_json())
}

fn set_default(object: &mut Object, key: &'static str, literal: &'static str) {
    if !object.has(key) {
        object.set(key, Json::literal(literal));
    }
}

/// Rewrites the parts of a tool result that a legacy client of `revision` would not accept.
fn downgrade_tool_result(result: &mut Object, revision: Revision) {
    // Only the modern era allows structured content that is not an object.
    if let Some(value) = result
        .get(STRUCTURED_CONTENT)
        .filter(|value| !value.is_object() && *value != Json::NULL)
    {
        result.remove(STRUCTURED_CONTENT);
        let has_no_content = result
            .get("content")
            .and_then(|content| content.elements())
            .is_none_or(|blocks| blocks.is_empty());
        if has_no_content {
            let block = text_block(value.text()).to_json();
            result.set("content", Json::array([&block]));
        }
    }
    if revision < Revision::Jun2025 {
        result.edit_each("content", |block| downgrade_block(block, revision));
    }
}

/// Turns a content block that `revision` doesn't know into a text block. Returns whether the block
/// was changed.
fn downgrade_block(block: &mut Object, revision: Revision) -> bool {
    let field = |key| block.str(key).unwrap_or_default();
    let text = match &*field("type") {
        "resource_link" if revision < Revision::Jun2025 => {
            format!("Resource {}: {}", field("name"), field("uri"))
        }
        "audio" if revision < Revision::Mar2025 => {
            format!(
                "Audio ({}) was left out: protocol revision {} has none.",
                field("mimeType"),
                revision.as_str()
            )
        }
        _ => return false,
    };
    *block = text_block(&text);
    true
}

pub fn text_block(text: &str) -> Object {
    Object::default().with("type", "text").with("text", text)
}

/// A tool result that is one block of text.
pub fn text_result(text: &str) -> Object {
    Object::default().with("content", Json::array([&text_block(text).to_json()]))
}

/// A tool result that tells the model what went wrong.
pub fn error_result(text: &str) -> Object {
    text_result(text).with("isError", Json::TRUE)
}
