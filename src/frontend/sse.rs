//! The HTTP+SSE transport of revision 2024-11-05. The client opens an event stream, and POSTs its
//! messages to the address that the stream's first event names.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::body::Body;
use super::duplex::Duplex;

use super::{Frontend, Refusal, Router};
use crate::http::server::{self, Response};
use crate::relay::TransportInfo;
use crate::wire::{Framing, Json};

/// The open streams.
pub type SseConnections = Mutex<HashMap<StreamKey, Arc<SseConnection>>>;

/// One client's open event stream.
pub struct SseConnection {
    duplex: Duplex,
    /// The headers of the GET that opened the stream, where some clients name their scope.
    headers: HeaderMap,
}

/// A stream's client id, with the profile, credential and tenant that opened it. A POST must match
/// each.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct StreamKey {
    client: u128,
    profile: Arc<str>,
    credential: Option<Arc<str>>,
    tenant: Option<Arc<str>>,
}

impl StreamKey {
    fn of(client: u128, transport: &TransportInfo) -> Self {
        Self {
            client,
            profile: transport.profile.clone(),
            credential: transport.credential.session_holder(),
            tenant: transport.credential.tenant.clone(),
        }
    }
}

/// Ends the client's session when its stream is dropped.
struct StreamGuard {
    frontend: Arc<Frontend>,
    key: StreamKey,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let Self { frontend, key } = self;
        let connection = frontend.sse_connections.lock().remove(key);
        if let Some(connection) = connection {
            frontend.relay.disconnect_client(&connection.duplex.client);
        }
    }
}

impl Frontend {
    /// Starts a session, and responds with its event stream.
    pub(super) async fn open_sse(
        self: &Arc<Self>,
        transport: TransportInfo,
        router: Option<&Router<'_>>,
    ) -> Result<Response, Refusal> {
        if let Some(router) = router
            && let Some(response) = router.route_stream(&transport).await?
        {
            return Ok(response);
        }
        let permit = self.admission.admit_stream(transport.sender())?;
        let client = self.relay.clients.connect();
        let key = StreamKey::of(client.id, &transport);
        let endpoint = format!(
            "event: endpoint\ndata: /messages/{}?sessionId={:x}{}\n\n",
            key.profile, key.client, self.services.replica_id
        );
        let (duplex, output) = Duplex::new(client, Framing::Event);
        let connection = Arc::new(SseConnection {
            duplex,
            headers: server::detached_headers(&transport.headers),
        });
        self.sse_connections.lock().insert(key.clone(), connection);

        let guard = StreamGuard {
            frontend: self.clone(),
            key,
        };
        // This future never completes. It keeps the guard and the permit for as long as the stream
        // lives, and closes the client's input when the proxy drains.
        let watch_for_drain = async move {
            let StreamGuard { frontend, key } = &guard;
            let _permit = permit;
            frontend.services.draining.cancelled().await;
            // Once the input is closed, the stream ends by itself after the last reply.
            let connection = frontend.sse_connections.lock().remove(key);
            if let Some(connection) = connection {
                connection.duplex.client.close_input();
            }
            std::future::pending::<()>().await;
        };
        let events = stream::iter([endpoint.into()]).chain(output.take_until(watch_for_drain));
        Ok(server::lasting(server::event_stream(events)))
    }

    /// Accepts a message for the session that the query names. Replies go to the session's stream.
    pub(super) async fn post_sse(
        &self,
        mut transport: TransportInfo,
        query: Option<&str>,
        body: Body,
        router: Option<&Router<'_>>,
    ) -> Result<Response, Refusal> {
        let frame = self.read_body(&transport, body).await?;
        let session_id = query
            .and_then(|query| query.strip_prefix("sessionId="))
            .unwrap_or_default();
        if let Some(router) = router
            && let Some(response) = router
                .route_sse_message(session_id, &transport, &frame)
                .await?
        {
            return Ok(response);
        }
        let client_id = session_id.strip_suffix(&self.services.replica_id);
        let client_id = client_id.and_then(|id| u128::from_str_radix(id, 16).ok());
        let connection = client_id.and_then(|client_id| {
            self.sse_connections
                .lock()
                .get(&StreamKey::of(client_id, &transport))
                .cloned()
        });
        let SseConnection { duplex, headers } = connection
            .as_deref()
            .ok_or_else(|| Refusal::unknown_session(&Json::NULL))?;
        transport.inherit_scope(headers, &self.relay.settings().thread_from);
        match duplex.receive(self, transport, frame).await {
            // A refusal with a success status is a JSON-RPC reply, and this transport's clients
            // read replies only from the stream.
            Err(refusal) if refusal.status.is_success() => {
                duplex.send(*self.record_refusal(refusal)).await
            }
            result => result?,
        }
        Ok(server::empty(StatusCode::ACCEPTED))
    }
}
