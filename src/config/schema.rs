//! What can be told of the config's keys without a file.

use serde_json::json;

use super::Settings;
use super::read::node::normalize_key;
use super::read::reader::Setting;
use super::server::Draft;

/// The spelling that the docs use for a server's key.
pub fn native_key(key: &str) -> Option<String> {
    Draft::schema()["properties"]
        .as_object()?
        .keys()
        .find(|native| normalize_key(native) == normalize_key(key))
        .cloned()
}

/// The JSON Schema of the native shape.
pub fn schema() -> serde_json::Value {
    let mut sidecar = Settings::schema();
    sidecar["properties"]["defaults"] =
        json!({"$ref": "#/$defs/server", "description": "Server keys for every server."});
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "mcp-sidecar configuration",
        "type": "object",
        "allowTrailingCommas": true,
        "allowComments": true,
        "properties": {
            "mcpServers": {"type": "object", "additionalProperties": {"$ref": "#/$defs/server"}},
            "sidecar": sidecar,
        },
        "$defs": {"server": Draft::schema()},
    })
}
