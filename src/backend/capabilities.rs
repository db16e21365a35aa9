//! The client capabilities that the proxy declares in a handshake and in its own requests.

use super::{ConnectOptions, Connector};
use crate::wire::Json;

/// For a session that callers share, unless `clientCapabilities` says otherwise. Some servers list
/// more tools to a client that has these.
const SHARED_DEFAULT: Json = Json::literal(concat!(
    r#"{"elicitation":{"form":{},"url":{}},"sampling":{},"#,
    r#""extensions":{"io.modelcontextprotocol/ui":{"mimeTypes":["text/html;profile=mcp-app"]}}}"#
));

pub fn to_declare(connector: &Connector, options: &ConnectOptions) -> Json {
    if let Some(owner) = &options.owner {
        return owner.capabilities.clone();
    }
    let configured = connector.connection.client_capabilities.clone();
    let shared = configured.unwrap_or(SHARED_DEFAULT);
    match shared.object().filter(|_| options.launch.project.is_some()) {
        Some(shared) => shared.with("roots", Json::EMPTY_OBJECT).to_json(),
        None => shared,
    }
}

/// The proxy has a legacy server ask for roots again by saying that they have changed, so it
/// declares that it may say so.
pub fn for_legacy_server(declared: &Json) -> Json {
    let mut capabilities = declared.object().unwrap_or_default();
    if let Some(roots) = capabilities.object_mut("roots") {
        roots.set("listChanged", Json::TRUE);
    }
    capabilities.to_json()
}
