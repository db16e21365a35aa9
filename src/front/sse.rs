//! The HTTP+SSE transport of revision 2024-11-05: a stream from the proxy, and POSTs to the address it names.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::duplex::Duplex;
use super::streamable::unknown_session;
use super::{Front, Refusal};
use crate::httpd::{self, Response};
use crate::relay::Arrival;
use crate::wire::{Framing, Json};

/// The open streams, by their client's id and whoever opened them.
pub type Connections = Mutex<HashMap<Owner, Arc<Duplex>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    client: u128,
    profile: Arc<str>,
    credential: Option<Arc<str>>,
}

impl Owner {
    fn of(client: u128, arrival: &Arrival) -> Self {
        Self { client, profile: arrival.profile.clone(), credential: arrival.credential.id.clone() }
    }
}

/// The session ends with its stream.
struct Session(Arc<Front>, Owner);

impl Drop for Session {
    fn drop(&mut self) {
        let Self(front, owner) = self;
        let duplex = front.sse_clients.lock().remove(owner);
        if let Some(duplex) = duplex {
            front.relay.dismiss(&duplex.client);
        }
    }
}

impl Front {
    pub(super) fn open_sse(self: &Arc<Self>, arrival: Arrival) -> Result<Response, Refusal> {
        let (place, client) = (self.budget.admit_stream()?, self.relay.clients.register(self.relay.clients.create()));
        let owner = Owner::of(client.id, &arrival);
        let endpoint = format!("event: endpoint\ndata: /messages/{}?sessionId={:x}\n\n", owner.profile, owner.client);
        let (duplex, output) = Duplex::new(client, Framing::Event);
        self.sse_clients.lock().insert(owner.clone(), Arc::new(duplex));

        let session = Session(self.clone(), owner);
        let until_drained = async move {
            let (Session(front, owner), _place) = (&session, place);
            front.relay.draining.cancelled().await;
            // The stream then ends by itself, after the last reply.
            let duplex = front.sse_clients.lock().remove(owner);
            if let Some(duplex) = duplex {
                duplex.client.fall_silent();
            }
            std::future::pending::<()>().await;
        };
        Ok(httpd::events(stream::iter([endpoint.into()]).chain(output.take_until(until_drained))))
    }

    pub(super) async fn post_sse(
        &self,
        arrival: Arrival,
        query: Option<&str>,
        body: Incoming,
    ) -> Result<Response, Refusal> {
        let bytes = self.read_body(&arrival.headers, body).await?;
        let client = query.and_then(|query| u128::from_str_radix(query.strip_prefix("sessionId=")?, 16).ok());
        let duplex = client.and_then(|client| self.sse_clients.lock().get(&Owner::of(client, &arrival)).cloned());
        let duplex = duplex.ok_or_else(|| unknown_session(&Json::NULL))?;
        match duplex.take_in(self, arrival, bytes).await {
            // It is a reply, and this transport's clients read replies only from the stream.
            Err(refusal) if refusal.status.is_success() => duplex.send(self.refused(refusal)).await,
            taken => taken?,
        }
        Ok(httpd::empty(StatusCode::ACCEPTED))
    }
}
