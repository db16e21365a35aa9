//! The HTTP+SSE transport of revision 2024-11-05: a stream from the proxy, and POSTs to the address it names.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::body::Body;
use super::duplex::Duplex;
use super::streamable::unknown_session;
use super::{Frontend, Refusal};
use crate::http::server::{self, Response};
use crate::relay::TransportInfo;
use crate::wire::{Framing, Json};

/// The open streams, by their client's id and whoever opened them.
pub type SseConnections = Mutex<HashMap<Owner, Arc<SseConnection>>>;

pub struct SseConnection {
    duplex: Duplex,
    /// Those of the GET, which is where some clients name their scope.
    headers: HeaderMap,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    client: u128,
    profile: Arc<str>,
    credential: Option<Arc<str>>,
}

impl Owner {
    fn of(client: u128, transport: &TransportInfo) -> Self {
        Self {
            client,
            profile: transport.profile.clone(),
            credential: transport.credential.id.clone(),
        }
    }
}

/// The session ends with its stream.
struct StreamGuard(Arc<Frontend>, Owner);

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let Self(frontend, owner) = self;
        let connection = frontend.sse_clients.lock().remove(owner);
        if let Some(connection) = connection {
            frontend.relay.disconnect_client(&connection.duplex.client);
        }
    }
}

impl Frontend {
    pub(super) fn open_sse(
        self: &Arc<Self>,
        transport: TransportInfo,
    ) -> Result<Response, Refusal> {
        let (permit, client) = (
            self.admission.admit_stream()?,
            self.relay.clients.register(self.relay.clients.create()),
        );
        let owner = Owner::of(client.id, &transport);
        let endpoint = format!(
            "event: endpoint\ndata: /messages/{}?sessionId={:x}\n\n",
            owner.profile, owner.client
        );
        let (duplex, output) = Duplex::new(client, Framing::Event);
        self.sse_clients.lock().insert(
            owner.clone(),
            Arc::new(SseConnection {
                duplex,
                headers: transport.headers,
            }),
        );

        let session = StreamGuard(self.clone(), owner);
        let until_drained = async move {
            let (StreamGuard(frontend, owner), _permit) = (&session, permit);
            frontend.relay.draining.cancelled().await;
            // The stream then ends by itself, after the last reply.
            let connection = frontend.sse_clients.lock().remove(owner);
            if let Some(connection) = connection {
                connection.duplex.client.close_input();
            }
            std::future::pending::<()>().await;
        };
        Ok(server::events(
            stream::iter([endpoint.into()]).chain(output.take_until(until_drained)),
        ))
    }

    pub(super) async fn post_sse(
        &self,
        mut transport: TransportInfo,
        query: Option<&str>,
        body: Body,
    ) -> Result<Response, Refusal> {
        let frame = self.read_body(&transport.headers, body).await?;
        let client = query
            .and_then(|query| u128::from_str_radix(query.strip_prefix("sessionId=")?, 16).ok());
        let connection = client.and_then(|client| {
            self.sse_clients
                .lock()
                .get(&Owner::of(client, &transport))
                .cloned()
        });
        let SseConnection { duplex, headers } = connection
            .as_deref()
            .ok_or_else(|| unknown_session(&Json::NULL))?;
        transport.inherit_scope(headers);
        match duplex.receive(self, transport, frame).await {
            // It is a reply, and this transport's clients read replies only from the stream.
            Err(refusal) if refusal.status.is_success() => duplex.send(self.refused(refusal)).await,
            taken => taken?,
        }
        Ok(server::empty(StatusCode::ACCEPTED))
    }
}
