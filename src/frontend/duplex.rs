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

pub struct Duplex {
    pub client: Arc<Client>,
    framing: Framing,
    outbox: mpsc::Sender<Bytes>,
    announcer: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Duplex {
    /// Also gives what is to be written to the client. That ends once this is dropped, the client has fallen
    /// silent, and its requests are answered.
    pub fn new(client: Arc<Client>, framing: Framing) -> (Self, impl Stream<Item = Bytes> + use<>) {
        let ((outbox, mut replies), (standing, mut told)) =
            (mpsc::channel(STREAM_QUEUE), mpsc::channel(STREAM_QUEUE));
        client.attach(standing);
        let told = stream::poll_fn(move |context| told.poll_recv(context))
            .map(move |message: Message| message.encode(framing));
        let output = stream::select(
            stream::poll_fn(move |context| replies.poll_recv(context)),
            told,
        );
        (
            Self {
                client,
                framing,
                outbox,
                announcer: Mutex::default(),
            },
            output,
        )
    }

    pub(super) async fn receive(
        &self,
        frontend: &Frontend,
        mut transport: TransportInfo,
        frame: Frame,
    ) -> Result<(), Refusal> {
        let bytes = match frame {
            Frame::Whole(bytes) => bytes,
            Frame::Oversized(outline, excess) => {
                let revision = self.client.revision().unwrap_or(Revision::MODERN);
                return Err(body::oversized(
                    outline,
                    excess,
                    Some(&self.client),
                    revision,
                ));
            }
        };
        transport.client = Some(self.client.clone());
        let (outbox, framing) = (self.outbox.clone(), self.framing);
        if let Some(members) = Message::parse_batch(&bytes) {
            let replies = frontend.accept_batch(&transport, members, framing)?;
            tokio::spawn(async move { outbox.send(replies.await?).await.ok() });
            return Ok(());
        }
        let message = super::parse(bytes).await?;
        if let Message::Notification {
            method: Method::Initialized,
            ..
        } = message
            && let Ok(caller) = frontend
                .relay
                .identify_without_terms(transport.clone(), &Object::default())
        {
            *self.announcer.lock() = Some(AbortOnDropHandle::new(tokio::spawn(
                frontend.relay.clone().send_list_changes(caller),
            )));
        }
        if let Some(mut admitted) = frontend.accept(transport, message)? {
            let admission = frontend.admission.clone();
            tokio::spawn(async move {
                while let Some(message) = admitted.response.next().await {
                    if outbox.capacity() == 0 {
                        admitted.response.detach();
                    }
                    let _ = outbox
                        .send(admission.encode(message, &admitted.response, framing))
                        .await;
                }
            });
        }
        Ok(())
    }

    pub async fn send(&self, message: Message) {
        let _ = self.outbox.send(message.encode(self.framing)).await;
    }
}
