//! Settles the race between sending a message and giving up on it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use super::Outcome;

/// Holds an outgoing message, shared by its sender and the transport. A withdrawn message is never
/// written, and a message can't be withdrawn once any byte of it has been written.
#[derive(Clone)]
pub struct SendSlot(Arc<Mutex<SlotState>>);

/// How far the message in a [`SendSlot`] has got.
pub enum SlotState {
    Waiting(Bytes),
    Sent,
    Withdrawn,
}

impl SendSlot {
    pub fn new(message: Bytes) -> Self {
        Self(Arc::new(Mutex::new(SlotState::Waiting(message))))
    }

    /// The slot of a message that was given up before it was encoded.
    pub fn withdrawn() -> Self {
        Self(Arc::new(Mutex::new(SlotState::Withdrawn)))
    }

    pub fn lock(&self) -> MutexGuard<'_, SlotState> {
        self.0.lock()
    }

    /// Returns the message if it is still waiting, without marking it as sent.
    pub fn waiting(&self) -> Option<Bytes> {
        self.lock().waiting().cloned()
    }

    /// Hands the message to a transport that is about to write it.
    pub fn take(&self) -> Option<Bytes> {
        self.lock().take()
    }

    /// Marks the message as unsent again, after the server has proven that it didn't run the
    /// message.
    pub fn mark_unsent(&self, message: Bytes) {
        *self.lock() = SlotState::Waiting(message);
    }

    /// Prevents the message from being written, unless it has already been sent. The outcome says
    /// which of the two happened.
    pub fn withdraw(&self) -> Outcome {
        let mut state = self.lock();
        if let SlotState::Sent = *state {
            return Outcome::Unknown;
        }
        *state = SlotState::Withdrawn;
        Outcome::NotSent
    }
}

impl SlotState {
    pub fn waiting(&self) -> Option<&Bytes> {
        match self {
            Self::Waiting(message) => Some(message),
            Self::Sent | Self::Withdrawn => None,
        }
    }

    /// Returns a waiting message, and marks it as sent.
    pub fn take(&mut self) -> Option<Bytes> {
        let message = self.waiting()?.clone();
        *self = Self::Sent;
        Some(message)
    }
}
