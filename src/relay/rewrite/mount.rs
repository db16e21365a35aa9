//! `mountAs`: the agent knows its workspace by one path, and the server knows it by another.

use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use percent_encoding::percent_decode_str;
use url::Url;

use super::workspace_paths::PathRewriter;
use crate::catalog::Server;
use crate::relay::context::RequestContext;
use crate::wire::Object;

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
        let Some(content) = result.get("content") else {
            return;
        };
        if !content.text().contains("\"text\"") && !content.text().contains("\"resource_link\"") {
            return;
        }
        let rewrite = move || {
            let paths = PathRewriter::new(&self.folder, &self.mount_as, self.began)?;
            content.splice_elements(|block| paths.rewrite_block(block.object()?))
        };
        if let Ok(Some(content)) = tokio::task::spawn_blocking(rewrite).await {
            result.set("content", content);
        }
    }
}

/// Whether a folder's path with `rest` after it is still in that folder.
fn stays_inside(rest: &str) -> bool {
    if !rest.is_empty() && !rest.starts_with('/') {
        return false;
    }
    let mut depth = 0;
    for component in Path::new(rest).components() {
        match component {
            Component::ParentDir if depth == 0 => return false,
            Component::ParentDir => depth -= 1,
            Component::Normal(_) => depth += 1,
            _ => {}
        }
    }
    true
}
