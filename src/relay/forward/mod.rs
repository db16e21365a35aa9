//! The server's edge of a request: lease a session, send at most once, and wait for the reply.

mod deadline;
mod forwarder;
mod roots;
mod rounds;

pub use self::deadline::Stop;
use self::forwarder::Forwarder;
pub use self::forwarder::Outbound;
use super::context::RequestContext;
use super::error::{CallError, RequestError};
use crate::catalog::Server;
use crate::wire::{Era, Object, Reply, era};

/// Sends a request to a server, and returns a reply that the client's era can take.
pub async fn send(
    request: &RequestContext,
    mut outbound: Outbound<'_>,
) -> Result<Reply, CallError> {
    request.prepare_meta(&mut outbound.params);
    let pass = outbound.server.pause.try_pass();
    let mut forwarder = Forwarder::new(request, outbound);
    let _pass = match pass {
        Some(pass) => pass,
        None => Box::pin(forwarder.wait_out_pause()).await?,
    };
    match forwarder.send_once().await? {
        Reply::Result(result)
            if request.caller.era() == Era::Legacy && era::is_input_required(&result) =>
        {
            Ok(Box::pin(rounds::run_for_legacy_client(&mut forwarder, result)).await?)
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
        tool: None,
        idempotent_call: None,
    };
    send(request, outbound).await.map_err(|error| match error {
        CallError::Invalid(error) => error.into(),
        CallError::Failed(failure) => RequestError::failed(server, failure),
    })
}
