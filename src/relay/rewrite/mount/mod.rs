//! `mountAs`: the agent knows its workspace by one path, and the server knows it by another.
//!
//! Arguments and results also carry the contents of files, which must pass unchanged. So only what
//! is certainly a path into the workspace is edited.

mod path_parameters;
mod prefix;
mod quoted_files;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::path_parameters::PathParameters;
use self::prefix::Prefix;
use crate::backend::Workspace;
use crate::catalog::{Binding, Effect, Route};
use crate::platform::files::real_path;
use crate::relay::Relay;
use crate::relay::changed_files::Baseline;
use crate::relay::context::RequestContext;
use crate::relay::task_origins::OriginatingCall;
use crate::wire::era::STRUCTURED_CONTENT;
use crate::wire::notice::{self, NoticeCode};
use crate::wire::{Json, Object};

const MAX_NAMED_FILES: usize = 512;

/// Translates the paths of one request.
pub struct Mount {
    relay: Arc<Relay>,
    /// The workspace as the server sees it.
    workspace: Workspace,
    /// The workspace as the agent sees it.
    mount_as: Arc<str>,
}

impl Mount {
    /// `None` without `mountAs`, and for a server that has no workspace.
    pub fn new(request: &RequestContext, binding: &Binding) -> Option<Self> {
        let settings = &request.snapshot.settings;
        Some(Self {
            mount_as: settings.workspaces.as_ref()?.mount_as.as_deref()?.into(),
            workspace: binding.workspace()?.clone(),
            relay: request.relay.clone(),
        })
    }

    /// `None` for a tool that only reads, whose calls aren't worth a walk of the workspace.
    pub fn baseline_for(&self, tool: &Route) -> Option<Baseline> {
        (tool.item.effect != Effect::ReadOnly).then(|| self.relay.recent_changes.baseline())
    }

    /// Turns the agent's paths into the server's, in the arguments that are for paths.
    pub fn rewrite_arguments(&self, tool: &Route, params: &mut Object) {
        let parameters = PathParameters::of(tool);
        let to_server = self.prefixes_to_server();
        let rewrite = |keys: &[Json], text: &str| {
            let path = prefix::replace_in_path(&to_server, text)?;
            parameters.contains(keys).then_some(path)
        };
        edit(params, "arguments", |value| value.splice_strings(rewrite));
    }

    /// The server's form of a path or a `file:` URL, if it is in the agent's workspace.
    pub fn server_path(&self, path: &str) -> Option<String> {
        prefix::replace_in_path(&self.prefixes_to_server(), path)
    }

    /// Turns the server's paths in a tool's result into the agent's, and adds a notice of the files
    /// that its call has changed.
    pub async fn rewrite_result(self, result: &mut Object, origin: Option<OriginatingCall>) {
        edit_while_blocking(result, move |result| {
            let folder = &self.workspace.folder;
            let real_folder = real_path(folder);
            let to_agent = self.prefixes_to_agent(&real_folder);
            let mut rewritten = result.clone();
            let may_quote_a_file = |origin: &OriginatingCall| {
                let named = self.named_files(&origin.arguments, &real_folder);
                quoted_files::any_mentions(named, &to_agent)
            };
            if rewrite_output(&mut rewritten, &to_agent) && !origin.iter().any(may_quote_a_file) {
                *result = rewritten;
            }

            let baseline = origin.and_then(|origin| origin.baseline);
            let changed = baseline.map(|it| self.relay.recent_changes.find(folder, &it));
            if let Some(text) = changed.and_then(|files| files.describe(&self.mount_as)) {
                notice::add(result, NoticeCode::FilesChanged, &text);
            }
        })
        .await;
    }

    /// Turns the server's paths in a JSON-RPC error into the agent's.
    pub async fn rewrite_error(self, error: &mut Object) {
        edit_while_blocking(error, move |error| {
            let to_agent = self.prefixes_to_agent(&real_path(&self.workspace.folder));
            for key in ["message", "data"] {
                edit(error, key, |value| rewrite_strings(&to_agent, value));
            }
        })
        .await;
    }

    /// The workspace's files that the strings in `arguments` would stand for, if they were paths.
    fn named_files(&self, arguments: &Json, real_folder: &Path) -> Vec<PathBuf> {
        let Workspace { folder, cwd, .. } = &self.workspace;
        let mut paths = Vec::new();
        arguments.splice_strings(|_, text| {
            if paths.len() < MAX_NAMED_FILES && text.len() <= prefix::MAX_PATH_BYTES {
                let in_workspace = Path::new(text).strip_prefix(&*self.mount_as);
                let in_workspace = folder.join(in_workspace.unwrap_or(text.as_ref()));
                for path in [in_workspace, cwd.join(text)] {
                    if paths.last() != Some(&path) {
                        paths.push(path);
                    }
                }
            }
            None
        });
        paths.retain(|path| real_path(path).starts_with(real_folder));
        paths
    }

    fn prefixes_to_server(&self) -> Vec<Prefix> {
        Prefix::as_url_and_path((*self.mount_as).as_ref(), &self.workspace.folder).collect()
    }

    /// A server may name the workspace with its symlinks resolved, as `real_folder` does.
    fn prefixes_to_agent(&self, real_folder: &Path) -> Vec<Prefix> {
        let mut folders = vec![real_folder, &self.workspace.folder];
        folders.dedup();
        folders
            .into_iter()
            .flat_map(|folder| Prefix::as_url_and_path(folder, (*self.mount_as).as_ref()))
            .collect()
    }
}

/// Returns whether the result has changed.
fn rewrite_output(result: &mut Object, prefixes: &[Prefix]) -> bool {
    let rewrite = |value: Json| rewrite_strings(prefixes, value);
    let in_content = edit(result, "content", |content| {
        content.splice_elements(|block| rewrite_block(block.object()?, rewrite))
    });
    let in_structured = edit(result, STRUCTURED_CONTENT, rewrite);
    in_content || in_structured
}

/// `None` if the content block stays as it is.
fn rewrite_block(mut block: Object, rewrite: impl Fn(Json) -> Option<Json>) -> Option<Json> {
    let is_edited = match block.str("type")?.as_ref() {
        "text" => edit(&mut block, "text", rewrite),
        "resource_link" => edit(&mut block, "uri", rewrite),
        "resource" => edit(block.object_mut("resource")?, "uri", rewrite),
        _ => false,
    };
    is_edited.then(|| block.to_json())
}

/// `None` if the value stays as it is.
fn rewrite_strings(prefixes: &[Prefix], value: Json) -> Option<Json> {
    value.splice_strings(|_, text| prefix::replace_in_text(prefixes, text))
}

/// Replaces a member's value if `rewrite` gives a new one, and returns whether it did.
fn edit(object: &mut Object, key: &'static str, rewrite: impl Fn(Json) -> Option<Json>) -> bool {
    let rewritten = object.get(key).and_then(rewrite);
    rewritten.map(|value| object.set(key, value)).is_some()
}

/// Runs `change` on a thread that may block.
async fn edit_while_blocking(
    object: &mut Object,
    change: impl FnOnce(&mut Object) + Send + 'static,
) {
    let mut copy = object.clone();
    let changing = tokio::task::spawn_blocking(move || {
        change(&mut copy);
        copy
    });
    if let Ok(changed) = changing.await {
        *object = changed;
    }
}
