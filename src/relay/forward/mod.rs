//! The server's edge of a request: lease a session, send at most once, and wait for the reply.

mod deadline;
mod forwarder;
mod rounds;

pub use self::deadline::Stop;
use self::forwarder::Forwarder;
pub use self::forwarder::Outbound;
use super::context::RequestContext;
use super::error::RequestError;
use crate::catalog::Server;
use crate::wire::{Era, Failure, Object, Reply, era};

/// Sends a request to a server, and returns a reply that the client's era can take.
pub async fn send(request: &RequestContext, mut outbound: Outbound<'_>) -> Result<Reply, Failure> {
    request.prepare_meta(&mut outbound.params);
    let mut forwarder = Forwarder::new(request, outbound);
    match forwarder.send_once().await? {
        Reply::Result(result)
            if request.caller.era() == Era::Legacy && era::is_input_required(&result) =>
        {
            Box::pin(rounds::run_for_legacy_client(&mut forwarder, result)).await
        }
        reply => Ok(reply),
    }
}

/// Sends a request other than a tool call.
pub async fn send_plain(
    request: &RequestContext,
    server: &Server,
    params: Object,
) -> Result<Reply, RequestError> {
    let outbound = Outbound {
        server,
        params,
        headers: &server.forwarded_headers(&request.caller.headers),
        header_params: &[],
        idempotent_call: None,
    };
    let reply = send(request, outbound).await;
    reply.map_err(|failure| RequestError::failed(server, failure))
}
