//! The queue of notifications and server requests that go to a client before a reply.

use tokio::sync::mpsc;

use crate::backend::ServerMessage;

#[derive(Clone)]
pub struct Outbox(mpsc::Sender<ServerMessage>);

impl Outbox {
    pub fn new() -> (Self, mpsc::Receiver<ServerMessage>) {
        let (sender, receiver) = mpsc::channel(ServerMessage::QUEUE_SIZE);
        (Self(sender), receiver)
    }

    /// Never waits: a client that reads slowly loses notifications, and doesn't hold up a session.
    pub fn post(&self, message: ServerMessage) {
        if let Some(message) = message.if_room(self.0.capacity()) {
            let _ = self.0.try_send(message);
        }
    }

    /// Waits for room.
    pub async fn send(&self, message: ServerMessage) {
        let _ = self.0.send(message).await;
    }
}
