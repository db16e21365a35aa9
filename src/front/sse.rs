//! The HTTP+SSE transport of revision 2024-11-05: a stream from the proxy, and POSTs to the address it names.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::body::Body;
use super::duplex::Duplex;
use super::streamable::unknown_session;
use super::{Front, Refusal};
use crate::httpd::{self, Response};
use crate::relay::Arrival;
use crate::wire::{Framing, Json};

/// The open streams, by their client's id and whoever opened them.
pub type Connections = Mutex<HashMap<Owner, Arc<Connection>>>;

pub struct Connection {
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
    fn of(client: u128, arrival: &Arrival) -> Self {
        Self {
            client,
            profile: arrival.profile.clone(),
            credential: arrival.credential.id.clone(),
        }
    }
}

/// The session ends with its stream.
struct Session(Arc<Front>, Owner);

impl Drop for Session {
    fn drop(&mut self) {
        let Self(front, owner) = self;
        let connection = front.sse_clients.lock().remove(owner);
        if let Some(connection) = connection {
            front.relay.dismiss(&connection.duplex.client);
        }
    }
}

impl Front {
    pub(super) fn open_sse(self: &Arc<Self>, arrival: Arrival) -> Result<Response, Refusal> {
        let (place, client) = (
            self.budget.admit_stream()?,
            self.relay.clients.register(self.relay.clients.create()),
        );
        let owner = Owner::of(client.id, &arrival);
        let endpoint = format!(
            "event: endpoint\ndata: /messages/{}?sessionId={:x}\n\n",
            owner.profile, owner.client
        );
        let (duplex, output) = Duplex::new(client, Framing::Event);
        self.sse_clients.lock().insert(
            owner.clone(),
            Arc::new(Connection {
                duplex,
                headers: arrival.headers,
            }),
        );

        let session = Session(self.clone(), owner);
        let until_drained = async move {
            let (Session(front, owner), _place) = (&session, place);
            front.relay.draining.cancelled().await;
            // The stream then ends by itself, after the last reply.
            let connection = front.sse_clients.lock().remove(owner);
            if let Some(connection) = connection {
                connection.duplex.client.fall_silent();
            }
            std::future::pending::<()>().await;
        };
        Ok(httpd::events(
            stream::iter([endpoint.into()]).chain(output.take_until(until_drained)),
        ))
    }

    pub(super) async fn post_sse(
        &self,
        mut arrival: Arrival,
        query: Option<&str>,
        body: Body,
    ) -> Result<Response, Refusal> {
        let frame = self.read_body(&arrival.headers, body).await?;
        let client = query
            .and_then(|query| u128::from_str_radix(query.strip_prefix("sessionId=")?, 16).ok());
        let connection = client.and_then(|client| {
            self.sse_clients
                .lock()
                .get(&Owner::of(client, &arrival))
                .cloned()
        });
        let Connection { duplex, headers } = connection
            .as_deref()
            .ok_or_else(|| unknown_session(&Json::NULL))?;
        arrival.inherit_scope(headers);
        match duplex.take_in(self, arrival, frame).await {
            // It is a reply, and this transport's clients read replies only from the stream.
            Err(refusal) if refusal.status.is_success() => duplex.send(self.refused(refusal)).await,
            taken => taken?,
        }
        Ok(httpd::empty(StatusCode::ACCEPTED))
    }
}
