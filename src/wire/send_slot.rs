//! Settles the race between sending a message and giving up on it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use super::Outcome;

/// Shared by a message's sender and the transport. A withdrawn message is never written, and one that
/// has had a byte written can't be withdrawn.
#[derive(Clone)]
pub struct SendSlot(Arc<Mutex<SlotState>>);

pub enum SlotState {
    Waiting(Bytes),
    Sent,
    Withdrawn,
}

impl SendSlot {
    pub fn new(message: Bytes) -> Self {
        Self(Arc::new(Mutex::new(SlotState::Waiting(message))))
    }

    pub fn lock(&self) -> MutexGuard<'_, SlotState> {
        self.0.lock()
    }

    pub fn waiting(&self) -> Option<Bytes> {
        self.lock().waiting().cloned()
    }

    /// Hands the message to a transport that is about to write it.
    pub fn take(&self) -> Option<Bytes> {
        self.lock().take()
    }

    /// The server has proven that it didn't run the message, so it counts as unsent again.
    pub fn hand_back(&self, message: Bytes) {
        *self.lock() = SlotState::Waiting(message);
    }

    pub fn withdraw(&self) -> Outcome {
        let mut stage = self.lock();
        if let SlotState::Sent = *stage {
            return Outcome::Unknown;
        }
        *stage = SlotState::Withdrawn;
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

    pub fn take(&mut self) -> Option<Bytes> {
        let message = self.waiting()?.clone();
        *self = Self::Sent;
        Some(message)
    }
}
