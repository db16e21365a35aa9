//! A client with one connection for everything: stdio, or an HTTP+SSE stream.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::streamable::STREAM_QUEUE;
use super::{Frontend, Refusal, body};
use crate::relay::{Client, TransportInfo};
use crate::wire::{Frame, Framing, Message, Method, Object, Revision};

/// Small messages in the outbox are not counted against the memory budget, so it is short.
const OUTBOX_SIZE: usize = 32;

/// The state of a client whose messages from the proxy all share one output stream.
pub struct Duplex {
    pub client: Arc<Client>,
    framing: Framing,
    /// Takes the encoded messages that result from the client's requests.
    outbox: mpsc::Sender<Bytes>,
    /// The task that sends list-changed notifications, once the client has initialized.
    list_change_task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Duplex {
    /// Also returns the stream of bytes to write to the client. The stream ends once the `Duplex`
    /// is dropped, the client's input is closed, and all of its requests are answered.
    pub fn new(client: Arc<Client>, framing: Framing) -> (Self, impl Stream<Item = Bytes> + use<>) {
        let (outbox, mut replies) = mpsc::channel(OUTBOX_SIZE);
        let (standing_sender, mut standing_receiver) = mpsc::channel(STREAM_QUEUE);
        client.attach(standing_sender);
        client.await_handshake();
        let replies = stream::poll_fn(move |context| replies.poll_recv(context));
        let standing = stream::poll_fn(move |context| standing_receiver.poll_recv(context))
            .map(move |message: Box<Message>| message.encode(framing));
        let duplex = Self {
            client,
            framing,
            outbox,
            list_change_task: Mutex::default(),
        };
        (duplex, stream::select(replies, standing))
    }

    /// Handles one frame from the client. Requests are served on tasks of their own.
    pub(super) async fn receive(
        &self,
        frontend: &Frontend,
        mut transport: TransportInfo,
        frame: Frame,
    ) -> Result<(), Refusal> {
        let bytes = match frame {
            Frame::Whole(bytes) => bytes,
            Frame::Oversized(oversized) => {
                let revision = self.client.revision().unwrap_or(Revision::MODERN);
                return Err(body::oversized(oversized, Some(&self.client), revision));
            }
        };
        transport.client = Some(self.client.clone());
        let outbox = self.outbox.clone();
        let framing = self.framing;
        if let Some(members) = Message::parse_batch(&bytes) {
            let replies = frontend.accept_batch(&transport, members, &bytes, framing)?;
            tokio::spawn(async move {
                if let Some(batch) = replies.await {
                    let _ = outbox.send(batch).await;
                }
            });
            return Ok(());
        }
        let message = super::parse(&bytes).await?;
        if !is_part_of_handshake(&message) {
            self.client.begin();
        }
        if let Message::Notification {
            method: Method::Initialized,
            ..
        } = message
            && let Ok(caller) = frontend
                .relay
                .identifier
                .identify_without_terms(transport.clone(), &Object::default())
        {
            let task = tokio::spawn(frontend.relay.clone().send_list_changes(caller));
            *self.list_change_task.lock() = Some(AbortOnDropHandle::new(task));
        }
        if let Some(mut admitted) = frontend.accept(transport, message, &bytes)? {
            tokio::spawn(async move {
                while let Some(message) = admitted.response.next().await {
                    // The request's timeouts must keep running while the send waits for the client.
                    if outbox.capacity() == 0 {
                        admitted.response.detach();
                    }
                    let bytes = admitted.response.encode(message, framing);
                    let _ = outbox.send(bytes).await;
                }
            });
        }
        Ok(())
    }

    pub async fn send(&self, message: Message) {
        let _ = self.outbox.send(message.encode(self.framing)).await;
    }
}

fn is_part_of_handshake(message: &Message) -> bool {
    match message {
        Message::Request(request) => matches!(
            request.method,
            Method::Discover | Method::Initialize | Method::Ping
        ),
        Message::Notification { method, .. } => *method == Method::Cancelled,
        Message::Response { .. } => false,
    }
}
