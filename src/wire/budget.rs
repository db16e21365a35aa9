//! Limits the memory that messages take: each message by itself, and all large ones together.
//!
//! Bytes that are on their way can't be taken back, so room is kept free instead: no holder may
//! have more than twice what is left. In a shortage, the largest holder is thus refused first.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

/// Anyone may hold this much at any time, so that small calls, cancellations and errors always get
/// through.
pub const SMALL_MESSAGE_BYTES: usize = 16 << 10;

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
    #[error("more than is left of perUser.maxBytesInFlight")]
    PerUser,
    #[error("more than is left of perTenant.maxBytesInFlight")]
    PerTenant,
}

/// How far a message may draw on the budget. A refused request can be sent again, but a dropped
/// reply is lost, so replies may go further.
#[derive(Clone, Copy)]
pub enum Priority {
    /// One holder gets up to the total, and all together one and a half times that.
    Request,
    /// One holder gets up to four thirds of the total, and all together twice the total.
    Reply,
}

/// The bytes that one holder has reserved. A holder is a user, or a peer that is still sending.
#[derive(Default)]
pub struct Share(AtomicUsize);

/// One message's part of the memory budget, which is released on drop.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    priority: Priority,
    share: Option<Arc<Share>>,
    bytes: usize,
}

/// A message whose reservation, if it needs one, lasts until its last slice is dropped.
#[derive(Clone)]
pub struct CountedBytes {
    bytes: Bytes,
    reservation: Option<Arc<Mutex<Reservation>>>,
}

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

    pub fn total(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// Whether one holder may have `held` of the bytes that are reserved now.
    pub fn allows(&self, held: usize, priority: Priority) -> bool {
        let total = self.total();
        let ceiling = match priority {
            Priority::Request => total.saturating_add(total.div_ceil(2)),
            Priority::Reply => total.saturating_mul(2),
        };
        let left = ceiling.saturating_sub(self.used());
        held <= left.saturating_mul(2).max(SMALL_MESSAGE_BYTES)
    }

    /// Starts an empty reservation.
    pub fn reserve(self: &Arc<Self>, priority: Priority) -> Reservation {
        Reservation {
            budget: self.clone(),
            priority,
            share: None,
            bytes: 0,
        }
    }
}

impl Share {
    pub fn held(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Reservation {
    /// Makes the reservation part of a holder's share.
    pub fn within(mut self, share: Arc<Share>) -> Self {
        self.move_to(share);
        self
    }

    fn move_to(&mut self, share: Arc<Share>) {
        share.0.fetch_add(self.bytes, Relaxed);
        if let Some(former) = self.share.replace(share) {
            former.0.fetch_sub(self.bytes, Relaxed);
        }
    }

    /// Grows the reservation to cover a message that has reached `length` bytes. If the budget has
    /// no room for that, the whole reservation is released.
    pub fn cover(&mut self, length: usize) -> Result<(), LimitExceeded> {
        let limit = self.budget.per_message.load(Relaxed);
        if length > limit {
            return Err(LimitExceeded::Message(limit));
        }
        if length <= self.bytes.max(SMALL_MESSAGE_BYTES) {
            return Ok(());
        }
        self.add(length - self.bytes);
        let held = self.share.as_deref().map_or(self.bytes, Share::held);
        if !self.budget.allows(held, self.priority) {
            self.release();
            return Err(LimitExceeded::Total);
        }
        Ok(())
    }

    /// Reserves `more` bytes, whether or not there is room.
    pub fn add(&mut self, more: usize) {
        self.bytes += more;
        self.budget.used.fetch_add(more, Relaxed);
        if let Some(share) = &self.share {
            share.0.fetch_add(more, Relaxed);
        }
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

    /// Moves the reserved bytes to `message`. This reservation is left empty, ready for the next
    /// message.
    pub fn attach_to(&mut self, message: Bytes) -> CountedBytes {
        struct Buffer {
            message: Bytes,
            _reservation: Arc<Mutex<Reservation>>,
        }
        impl AsRef<[u8]> for Buffer {
            fn as_ref(&self) -> &[u8] {
                &self.message
            }
        }

        if self.bytes == 0 {
            return message.into();
        }
        let reservation = Arc::new(Mutex::new(Reservation {
            budget: self.budget.clone(),
            priority: self.priority,
            share: self.share.clone(),
            bytes: std::mem::take(&mut self.bytes),
        }));
        CountedBytes {
            bytes: Bytes::from_owner(Buffer {
                message,
                _reservation: reservation.clone(),
            }),
            reservation: Some(reservation),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

impl CountedBytes {
    pub fn is_counted(&self) -> bool {
        self.reservation.is_some()
    }

    /// Counts the message, and every slice of it, as part of another holder's share.
    pub fn move_to(&self, share: Arc<Share>) {
        if let Some(reservation) = &self.reservation {
            reservation.lock().move_to(share);
        }
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

impl From<Bytes> for CountedBytes {
    fn from(bytes: Bytes) -> Self {
        Self {
            bytes,
            reservation: None,
        }
    }
}

impl Deref for CountedBytes {
    type Target = Bytes;

    fn deref(&self) -> &Bytes {
        &self.bytes
    }
}

impl PartialEq for CountedBytes {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl fmt::Debug for CountedBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes.fmt(formatter)
    }
}
