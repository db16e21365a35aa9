//! Limits the memory that messages take: each message by itself, and all large ones together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// A message up to this size isn't counted, so that cancellations and errors always get through.
const MAX_UNCOUNTED_BYTES: usize = 16 << 10;

/// The limits on message memory, and the number of bytes that are reserved now.
pub struct MemoryBudget {
    per_message: AtomicUsize,
    total: AtomicUsize,
    used: AtomicUsize,
}

/// The limit that a message did not fit within.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitExceeded {
    #[error("larger than maxMessageBytes ({0})")]
    Message(usize),
    #[error("more than is left of maxBytesInFlight")]
    Total,
}

/// How far a message may draw on the budget; each value is a multiplier of the total. A refused
/// request can be sent again, but a dropped reply is lost, so replies may take twice the total.
#[derive(Clone, Copy)]
pub enum Priority {
    Request = 1,
    Reply = 2,
}

/// One message's part of the memory budget, which is released on drop.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    priority: Priority,
    share: Option<Arc<ServerShare>>,
    bytes: usize,
}

/// The bytes reserved by one server's messages. A share never exceeds the budget's total, so a
/// server that stalls in the middle of a message can't shut out the other servers' replies.
#[derive(Default)]
pub struct ServerShare(AtomicUsize);

impl MemoryBudget {
    /// Creates a budget that allows any number of messages of up to `limit` bytes each.
    pub fn with_message_limit(limit: usize) -> Arc<Self> {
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

    /// Whether more than the total is reserved, as replies are allowed to do.
    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.total.load(Relaxed)
    }

    /// Starts an empty reservation, which grows through [`Reservation::cover`].
    pub fn reserve(self: &Arc<Self>, priority: Priority) -> Reservation {
        Reservation {
            budget: self.clone(),
            priority,
            share: None,
            bytes: 0,
        }
    }

    /// Counts a reply that the proxy has made against the budget, until the reply has been written
    /// and its bytes are dropped.
    pub fn hold(self: &Arc<Self>, reply: Bytes) -> Result<Bytes, LimitExceeded> {
        if reply.len() <= MAX_UNCOUNTED_BYTES {
            return Ok(reply);
        }
        let mut reservation = self.reserve(Priority::Reply);
        reservation.grow(reply.len())?;
        Ok(reservation.attach_to(reply))
    }
}

impl Reservation {
    /// Counts the reservation against a server's share as well.
    pub fn within(mut self, share: &Arc<ServerShare>) -> Self {
        self.share = Some(share.clone());
        self
    }

    /// Grows the reservation to cover a message that has reached `length` bytes.
    pub fn cover(&mut self, length: usize) -> Result<(), LimitExceeded> {
        let limit = self.budget.per_message.load(Relaxed);
        if length > limit {
            return Err(LimitExceeded::Message(limit));
        }
        if length <= self.bytes.max(MAX_UNCOUNTED_BYTES) {
            return Ok(());
        }
        self.grow(length - self.bytes)
    }

    /// Reserves `more` bytes. If they don't fit, the whole reservation is released.
    fn grow(&mut self, more: usize) -> Result<(), LimitExceeded> {
        let total = self.budget.total.load(Relaxed);
        let used = self.budget.used.fetch_add(more, Relaxed) + more;
        let used_by_server = match &self.share {
            Some(share) => share.0.fetch_add(more, Relaxed) + more,
            None => 0,
        };
        self.bytes += more;
        if used > total.saturating_mul(self.priority as usize) || used_by_server > total {
            self.release();
            return Err(LimitExceeded::Total);
        }
        Ok(())
    }

    pub fn release(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        if bytes > 0 {
            self.budget.used.fetch_sub(bytes, Relaxed);
            if let Some(share) = &self.share {
                share.0.fetch_sub(bytes, Relaxed);
            }
        }
    }

    /// Moves the reserved bytes to `message`, where they stay reserved until its last slice is
    /// dropped. This reservation is left empty, ready for the next message.
    pub fn attach_to(&mut self, message: Bytes) -> Bytes {
        struct Counted {
            message: Bytes,
            _reservation: Reservation,
        }
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.message
            }
        }
        let bytes = std::mem::take(&mut self.bytes);
        if bytes == 0 {
            return message;
        }
        let reservation = Reservation {
            budget: self.budget.clone(),
            priority: self.priority,
            share: self.share.clone(),
            bytes,
        };
        Bytes::from_owner(Counted {
            message,
            _reservation: reservation,
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
