//! A step of a call: refuse a client that is in another project than the server works on.
//!
//! Over HTTP one process serves the clients of every project. If its entry takes "the project" to be
//! the proxy's own folder, a relative path from any other would lead to the wrong file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use crate::catalog::Server;
use crate::platform::files::real_path;
use crate::relay::context::RequestContext;
use crate::wire::{Era, Failure, Json, Method, Object, Reply, era, meta};

const ROOTS_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ROOTS: usize = 256;

pub async fn check(
    request: &RequestContext,
    server: &Server,
    params: &Object,
) -> Result<(), Failure> {
    let caller = &request.caller;
    let Some(folder) = &server.config.project_folder else {
        return Ok(());
    };
    let is_checked = era::is_later_round(params)
        || caller
            .client
            .iter()
            .any(|client| client.is_known_in(folder));
    if is_checked || !caller.is_over_http() || !meta::has_roots(&caller.capabilities) {
        return Ok(());
    }
    Box::pin(compare_roots(request, folder)).await
}

async fn compare_roots(request: &RequestContext, folder: &Arc<Path>) -> Result<(), Failure> {
    let answer = request.ask_client(Method::ListRoots, Object::default());
    let answer = match request.caller.era() {
        Era::Legacy => tokio::time::timeout(ROOTS_TIMEOUT, answer).await.ok(),
        // This client's call is held, and ends if the client doesn't come back for it.
        Era::Modern => Some(answer.await),
    };
    let Some(roots) = answer.map(root_paths) else {
        return Err(refusal(folder, "the client didn't say where its roots are"));
    };
    let project = folder.clone();
    let is_here = move || roots.is_empty() || any_overlaps(&roots, &project);
    if !tokio::task::spawn_blocking(is_here).await.unwrap_or(false) {
        return Err(refusal(folder, "this client's roots lie elsewhere"));
    }
    if let Some(client) = &request.caller.client {
        client.mark_known_in(folder);
    }
    Ok(())
}

/// Empty if the client has no project.
fn root_paths(answer: Reply) -> Vec<PathBuf> {
    let path_of = |root: &Json| {
        let uri = Url::parse(&root.object()?.str("uri")?).ok()?;
        uri.to_file_path().ok()
    };
    let result = answer.into_result().ok();
    let roots = result.and_then(|result| result.get("roots")?.elements());
    roots
        .iter()
        .flatten()
        .take(MAX_ROOTS)
        .filter_map(path_of)
        .collect()
}

/// A root in a project is part of that project. The home folder is none, and holds many.
fn any_overlaps(roots: &[PathBuf], folder: &Path) -> bool {
    let holds_home = std::env::home_dir().is_some_and(|home| real_path(&home).starts_with(folder));
    let mut roots = roots.iter().map(|root| real_path(root));
    roots.any(|root| folder.starts_with(&root) || (root.starts_with(folder) && !holds_home))
}

fn refusal(folder: &Path, finding: &str) -> Failure {
    let cause = format!(
        "it works on the proxy's folder {folder:?}, and {finding}. To run it in each client's own \
         folder, connect with `mcp-sidecar attach`, or start a proxy in this project. If it is meant \
         for that folder, give its entry a `cwd`, and absolute paths in place of ${{workspaceFolder}}"
    );
    Failure::denied(cause)
}
