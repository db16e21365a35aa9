//! The memory that messages may take: each by itself, and all large ones together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// A message up to this size isn't counted, so that cancellations and errors always get through.
const SMALL: usize = 16 << 10;

pub struct MemoryBudget {
    per_message: AtomicUsize,
    total: AtomicUsize,
    used: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitExceeded {
    #[error("larger than maxMessageBytes ({0})")]
    Message(usize),
    #[error("more than is left of maxBytesInFlight")]
    Total,
}

/// A refused request can be sent again, but a dropped reply is lost. So replies may take twice the total.
#[derive(Clone, Copy)]
pub enum Priority {
    Request = 1,
    Reply = 2,
}

/// One message's part of the room, given back on drop.
pub struct Reservation {
    memory: Arc<MemoryBudget>,
    priority: Priority,
    share: Option<Arc<ServerShare>>,
    bytes: usize,
}

/// What one server's messages hold. It is never more than the total, so one that stalls midway shuts nobody out.
#[derive(Default)]
pub struct ServerShare(AtomicUsize);

impl MemoryBudget {
    /// Room for any number of messages of this size.
    pub fn for_each(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            per_message: limit.into(),
            total: usize::MAX.into(),
            used: 0.into(),
        })
    }

    pub fn resize(&self, per_message: usize, total: usize) {
        self.per_message.store(per_message, Relaxed);
        self.total.store(total, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.total.load(Relaxed)
    }

    pub fn reserve(self: &Arc<Self>, priority: Priority) -> Reservation {
        Reservation {
            memory: self.clone(),
            priority,
            share: None,
            bytes: 0,
        }
    }

    /// Counts a reply that the proxy has made, until it has been written.
    pub fn hold(self: &Arc<Self>, reply: Bytes) -> Result<Bytes, LimitExceeded> {
        if reply.len() <= SMALL {
            return Ok(reply);
        }
        let mut reservation = self.reserve(Priority::Reply);
        reservation
            .grow(reply.len())
            .map(|()| reservation.hand_to(reply))
    }
}

impl Reservation {
    pub fn within(mut self, share: &Arc<ServerShare>) -> Self {
        self.share = Some(share.clone());
        self
    }

    /// Makes room for a message that has reached this length.
    pub fn cover(&mut self, length: usize) -> Result<(), LimitExceeded> {
        match self.memory.per_message.load(Relaxed) {
            limit if length > limit => Err(LimitExceeded::Message(limit)),
            _ if length <= self.bytes.max(SMALL) => Ok(()),
            _ => self.grow(length - self.bytes),
        }
    }

    fn grow(&mut self, more: usize) -> Result<(), LimitExceeded> {
        let total = self.memory.total.load(Relaxed);
        let used = self.memory.used.fetch_add(more, Relaxed) + more;
        let shared = self
            .share
            .as_ref()
            .map_or(0, |share| share.0.fetch_add(more, Relaxed) + more);
        self.bytes += more;
        if used > total.saturating_mul(self.priority as usize) || shared > total {
            self.release();
            return Err(LimitExceeded::Total);
        }
        Ok(())
    }

    pub fn release(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        if bytes > 0 {
            self.memory.used.fetch_sub(bytes, Relaxed);
            if let Some(share) = &self.share {
                share.0.fetch_sub(bytes, Relaxed);
            }
        }
    }

    /// What has been claimed stays so until the last slice of `message` is dropped. This claim starts anew.
    pub fn hand_to(&mut self, message: Bytes) -> Bytes {
        struct Counted {
            message: Bytes,
            _reservation: Reservation,
        }
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.message
            }
        }
        match std::mem::take(&mut self.bytes) {
            0 => message,
            bytes => Bytes::from_owner(Counted {
                message,
                _reservation: Reservation {
                    memory: self.memory.clone(),
                    share: self.share.clone(),
                    bytes,
                    ..*self
                },
            }),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
