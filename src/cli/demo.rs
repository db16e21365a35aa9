//! The `demo-server` command runs a small MCP server on stdin and stdout. The server is built on
//! rmcp, and its tools show off the proxy's features.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{Implementation, ProgressNotificationParam, ServerCapabilities, ServerConfig};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Exit;

/// The demo server. Its only state is what the `remember` tool was given in this session.
#[derive(Clone, Default)]
struct Demo {
    notes: Arc<Mutex<Vec<String>>>,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Text {
    text: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Wait {
    #[schemars(range(min = 0, max = 3600))]
    seconds: u16,
}

#[tool_router]
impl Demo {
    #[tool(
        description = "Returns the text that it is given.",
        annotations(read_only_hint = true)
    )]
    fn echo(&self, Parameters(Text { text }): Parameters<Text>) -> String {
        text
    }

    #[tool(
        description = "Returns the current time in UTC.",
        annotations(read_only_hint = true)
    )]
    fn now(&self) -> String {
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
    }

    #[tool(
        description = "Returns the SHA-256 of a text, in hex.",
        annotations(read_only_hint = true)
    )]
    fn sha256(&self, Parameters(Text { text }): Parameters<Text>) -> String {
        hex::encode(Sha256::digest(text))
    }

    #[tool(description = "Adds a note to this session's memory, and returns all of its notes.")]
    fn remember(&self, Parameters(Text { text }): Parameters<Text>) -> String {
        let mut notes = self.notes.lock();
        notes.push(text);
        notes.join("\n")
    }

    #[tool(
        description = "Waits for some seconds, and reports its progress.",
        annotations(read_only_hint = true)
    )]
    async fn wait(
        &self,
        Parameters(Wait { seconds }): Parameters<Wait>,
        context: RequestContext<RoleServer>,
    ) -> String {
        for second in 1..=seconds {
            let sleep = tokio::time::sleep(Duration::from_secs(1));
            let is_cancelled = context.ct.run_until_cancelled(sleep).await.is_none();
            if is_cancelled {
                break;
            }
            if let Some(token) = context.meta.get_progress_token() {
                let progress =
                    ProgressNotificationParam::new(token, second.into()).with_total(seconds.into());
                let _ = context.peer.notify_progress(progress).await;
            }
        }
        format!("Waited {seconds} s.")
    }
}

#[tool_handler]
impl ServerHandler for Demo {
    fn get_info(&self) -> ServerConfig {
        let identity = Implementation::new("mcp-sidecar-demo", env!("CARGO_PKG_VERSION"));
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(identity)
    }
}

pub async fn run() -> Result<(), Exit> {
    let service = Demo::default()
        .serve(rmcp::transport::stdio())
        .await
        .map_err(|error| Exit::Failed(error.to_string()))?;
    service
        .waiting()
        .await
        .map_err(|error| Exit::Failed(error.to_string()))?;
    Ok(())
}
