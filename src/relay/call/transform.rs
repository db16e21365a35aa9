//! A step of a call: edit a tool's result before the client sees it.
//!
//! The result of a task passes through here too, when the client fetches it.

use crate::catalog::Server;
use crate::relay::context::RequestContext;
use crate::relay::rewrite::{LinkRewriter, Mount};
use crate::relay::task_origins::OriginatingCall;
use crate::wire::{Object, era};

/// Rewrites paths and resource links so that, when the client sends them back, they lead to the
/// same file or server.
pub async fn transform(
    request: &RequestContext,
    server: &Server,
    mount: Option<Mount>,
    origin: Option<&OriginatingCall>,
    result: &mut Object,
) {
    if let Some(mount) = mount.filter(|_| era::has_tool_output(result)) {
        Box::pin(mount.rewrite_result(result, origin.cloned())).await;
    }
    if server.has_resources() && LinkRewriter::may_have_links(result) {
        let view = Box::pin(request.view()).await;
        let links = LinkRewriter::new(request, server, &view);
        if links.has_several_servers() {
            links.rewrite_tool_result(result);
        }
    }
}
