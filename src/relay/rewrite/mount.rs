//! `mountAs`: the agent knows its workspace by one path, and the server knows it by another.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use percent_encoding::percent_decode_str;
use url::Url;

use super::workspace_paths::{PathRewriter, stays_inside};
use crate::catalog::Server;
use crate::relay::context::RequestContext;
use crate::wire::{Json, Object};

/// File times come from a clock that ticks every 10 ms at worst.
const CLOCK_LAG: Duration = Duration::from_millis(12);

/// Translates the paths of one request.
pub struct Mount {
    /// The workspace as the server sees it.
    folder: PathBuf,
    /// The workspace as the agent sees it.
    mount_as: String,
    /// A file that has changed since then counts as the request's own work.
    began: SystemTime,
}

impl Mount {
    /// `None` without `mountAs`, and for a server that has no workspace.
    pub fn new(request: &RequestContext, server: &Server) -> Option<Self> {
        let settings = request.relay.settings();
        Some(Self {
            mount_as: settings.workspaces.as_ref()?.mount_as.clone()?,
            folder: server.upstream()?.workspace_of(&request.caller.id)?,
            began: SystemTime::now() - CLOCK_LAG,
        })
    }

    /// Turns the agent's paths in a call's arguments into the server's.
    pub fn rewrite_arguments(&self, params: &mut Object) {
        if let Some(arguments) = params.get("arguments")
            && let Some(rewritten) = arguments.splice_strings(|text| self.server_path(text))
        {
            params.set("arguments", rewritten);
        }
    }

    /// The server's form of a path or a `file:` URL, if it stays under `mountAs`. Only its start
    /// changes.
    pub fn server_path(&self, text: &str) -> Option<String> {
        if text.starts_with("file://") {
            let rest = text.strip_prefix(Url::from_file_path(&self.mount_as).ok()?.as_str())?;
            let folder = Url::from_file_path(&self.folder).ok()?;
            let decoded = percent_decode_str(rest).decode_utf8_lossy();
            return stays_inside(&decoded).then(|| format!("{folder}{rest}"));
        }
        let rest = text.strip_prefix(&self.mount_as)?;
        stays_inside(rest).then(|| format!("{}{rest}", self.folder.display()))
    }

    /// Turns the server's paths in a tool's result into the agent's.
    pub async fn rewrite_result(self, result: &mut Object) {
        let has_text = |content: &Json| {
            content.text().contains("\"text\"") || content.text().contains("\"resource_link\"")
        };
        let content = result.get("content").filter(has_text);
        let structured = result.get("structuredContent");
        if content.is_none() && structured.is_none() {
            return;
        }
        let rewritten = self.with_rewriter(move |paths| {
            let rewrite_block = |block: &Json| paths.rewrite_block(block.object()?);
            vec![
                (
                    "content",
                    content.and_then(|content| content.splice_elements(rewrite_block)),
                ),
                (
                    "structuredContent",
                    structured.and_then(|value| paths.rewrite_strings(&value)),
                ),
            ]
        });
        apply(result, rewritten.await);
    }

    /// Turns the server's paths in a JSON-RPC error into the agent's.
    pub async fn rewrite_error(self, error: &mut Object) {
        let members = ["message", "data"].map(|key| (key, error.get(key)));
        let rewritten = self.with_rewriter(move |paths| {
            let rewrite = |(key, value): (_, Option<Json>)| {
                (key, value.and_then(|value| paths.rewrite_strings(&value)))
            };
            members.map(rewrite).into()
        });
        apply(error, rewritten.await);
    }

    /// Runs `rewrite` on a thread that may block.
    async fn with_rewriter(
        self,
        rewrite: impl FnOnce(PathRewriter) -> Edits + Send + 'static,
    ) -> Edits {
        let work = move || PathRewriter::new(&self.folder, &self.mount_as, self.began).map(rewrite);
        let edits = tokio::task::spawn_blocking(work).await;
        edits.ok().flatten().unwrap_or_default()
    }
}

/// The members of an object, each with its new value if it has one.
type Edits = Vec<(&'static str, Option<Json>)>;

fn apply(object: &mut Object, edits: Edits) {
    for (key, value) in edits {
        if let Some(value) = value {
            object.set(key, value);
        }
    }
}
