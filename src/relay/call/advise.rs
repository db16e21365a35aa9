//! A step that changes nothing: it warns, once for each server, of an HTTP client that will not get
//! what it probably expects.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use url::Url;

use crate::backend::{ServerMessage, ServerRequest};
use crate::catalog::Server;
use crate::config::{Endpoint, Isolation};
use crate::pool::Upstream;
use crate::relay::client::Client;
use crate::relay::context::RequestContext;
use crate::services::Services;
use crate::wire::{Json, Method, Object, meta};

const ROOTS_TIMEOUT: Duration = Duration::from_secs(5);

pub fn advise(request: &RequestContext, server: &Server) {
    let caller = &request.caller;
    let is_sole_client = caller.client.is_some() && caller.id.client.is_none();
    let Some(upstream) = server
        .upstream()
        .filter(|_| caller.id.window.is_none() && !is_sole_client)
    else {
        return;
    };
    if upstream.connector.connection.isolation == Isolation::Client
        && caller.client.is_none()
        && !upstream.has_warned_of_isolation.swap(true, Relaxed)
    {
        tracing::warn!(
            server = server.name(),
            "`isolation: client` does nothing for a modern client over HTTP, which has no session; have it send X-Mcp-Thread, or use `mcp-sidecar attach`"
        );
    }
    if caller.capabilities == Json::EMPTY_OBJECT
        || upstream.has_warned_of_roots.load(Relaxed)
        || !runs_in_one_folder(upstream)
    {
        return;
    }
    match &caller.client {
        Some(client)
            if client.is_first_call_to(upstream.id) && meta::has_roots(&caller.capabilities) =>
        {
            tokio::spawn(compare_roots(
                client.clone(),
                upstream.clone(),
                request.relay.services.clone(),
            ));
        }
        // A modern client could only be asked by holding its call up.
        None if meta::has_roots(&caller.capabilities) => {
            warn_of_roots(upstream, "has roots, which may lie")
        }
        _ => {}
    }
}

fn runs_in_one_folder(upstream: &Upstream) -> bool {
    matches!(&upstream.connector.connection.endpoint, Endpoint::Program(program) if program.workspaces.is_none())
}

/// The client is asked on its standing stream, so that no call waits for the answer.
async fn compare_roots(client: Arc<Client>, upstream: Arc<Upstream>, services: Arc<Services>) {
    let (question, answer) =
        ServerRequest::open(Method::ListRoots, Object::default(), &services.draining);
    if let Some(question) = question {
        client.send_unsolicited(ServerMessage::Request(question));
    }
    let answer = tokio::time::timeout(ROOTS_TIMEOUT, answer).await;
    let roots = answer
        .ok()
        .and_then(|reply| reply.into_result().ok()?.get("roots")?.elements());
    let Some(roots) = roots else {
        return warn_of_roots(&upstream, "has roots, which may lie");
    };
    let folders = folders_of(&upstream);
    let path_of = |root: &Json| {
        Url::parse(&root.object()?.str("uri")?)
            .ok()?
            .to_file_path()
            .ok()
    };
    if roots
        .iter()
        .filter_map(path_of)
        .any(|root| !folders.iter().any(|folder| root.starts_with(folder)))
    {
        warn_of_roots(&upstream, "has a root");
    }
}

/// The server's working folder, followed by the paths among its arguments.
fn folders_of(upstream: &Upstream) -> Vec<PathBuf> {
    let Endpoint::Program(program) = &upstream.connector.connection.endpoint else {
        return Vec::new();
    };
    let cwd = program.cwd.as_ref().map(|cwd| cwd.to_string().into());
    let arguments = program
        .args
        .iter()
        .filter_map(|argument| argument.as_text())
        .map(Path::new);
    let paths = arguments
        .filter(|path| path.is_absolute())
        .map(PathBuf::from);
    cwd.or_else(|| std::env::current_dir().ok())
        .into_iter()
        .chain(paths)
        .collect()
}

fn warn_of_roots(upstream: &Upstream, finding: &str) {
    if !upstream.has_warned_of_roots.swap(true, Relaxed) {
        let folder = folders_of(upstream).into_iter().next().unwrap_or_default();
        tracing::warn!(
            server = upstream.name(),
            "a client {finding} outside {folder:?}, where this server runs for every project; its relative paths lead there. To run it in each client's own folder, use `mcp-sidecar attach`"
        );
    }
}
