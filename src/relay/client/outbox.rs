//! The queue of notifications and server requests that go to a client before a reply.

use tokio::sync::mpsc;

use crate::backend::ServerMessage;

/// Each request has one, and most never use it. A channel starts with room for 32 of its messages,
/// so they are boxed.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<Box<ServerMessage>>);

pub type OutboxReceiver = mpsc::Receiver<Box<ServerMessage>>;

impl Outbox {
    pub fn new() -> (Self, OutboxReceiver) {
        let (sender, receiver) = mpsc::channel(ServerMessage::QUEUE_SIZE);
        (Self(sender), receiver)
    }

    /// Never waits: a client that reads slowly loses notifications, and doesn't hold up a session.
    pub fn post(&self, message: ServerMessage) {
        if let Some(message) = message.if_room(self.0.capacity()) {
            let _ = self.0.try_send(Box::new(message));
        }
    }

    /// Waits until a message that is posted is not dropped.
    pub async fn room(&self) {
        ServerMessage::room_in(&self.0).await;
    }

    /// Waits for room.
    pub async fn send(&self, message: ServerMessage) {
        let _ = self.0.send(Box::new(message)).await;
    }
}
