//! Keeps the text of results that were cut, so that their callers can read the rest.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::caller::{CallerId, Owner, UserData};
use crate::fairness::FairCache;

const MAX_BYTES: usize = 64 << 20;
const ENTRY_OVERHEAD: usize = 1024;
/// Counts from the last reading.
const TTL: Duration = Duration::from_secs(15 * 60);
const MAX_SEARCHES: usize = 2;
const PURPOSE: &str = "result";

/// A place in a kept text. Its id is random, so callers with no name can't find each other's.
#[derive(Clone, Copy)]
pub struct Cursor {
    id: u128,
    /// In bytes.
    pub offset: usize,
}

impl Cursor {
    pub fn parse(text: &str) -> Option<Self> {
        let (id, offset) = text.trim().split_once('-')?;
        Some(Self {
            id: u128::from_str_radix(id, 16).ok()?,
            offset: offset.parse().ok()?,
        })
    }

    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{}", self.id, self.offset)
    }
}

pub struct LongResults {
    texts: Mutex<FairCache<u128, Kept>>,
    searches: Arc<Semaphore>,
    /// Each user's searches wait here, so that she has only one at a time among `searches`.
    lines: Mutex<HashMap<Owner, Arc<Semaphore>>>,
}

/// The right to keep a thread busy with a search, until it is dropped.
pub struct Turn {
    _permits: [Result<OwnedSemaphorePermit, AcquireError>; 2],
}

struct Kept {
    text: Arc<str>,
    /// See [`CallerId::binding`].
    reader: String,
    last_read: Mutex<Instant>,
}

impl Default for LongResults {
    fn default() -> Self {
        Self {
            texts: Mutex::new(FairCache::new(MAX_BYTES)),
            searches: Arc::new(Semaphore::new(MAX_SEARCHES)),
            lines: Mutex::default(),
        }
    }
}

impl LongResults {
    /// Returns a cursor at the start of the text.
    pub fn keep(&self, caller: &CallerId, text: &str) -> Cursor {
        let id = u128::from_ne_bytes(crate::platform::random());
        let kept = Kept {
            text: text.into(),
            reader: caller.binding(PURPOSE),
            last_read: Mutex::new(Instant::now()),
        };
        let size = ENTRY_OVERHEAD + text.len();
        self.texts.lock().insert(&caller.owner(), id, kept, size);
        Cursor { id, offset: 0 }
    }

    /// Returns the whole text that the cursor points into, if it is kept for this caller.
    pub fn find(&self, caller: &CallerId, cursor: Cursor) -> Option<Arc<str>> {
        let mut cache = self.texts.lock();
        let kept = cache.get(&caller.owner(), &cursor.id)?;
        if kept.reader != caller.binding(PURPOSE) || !kept.text.is_char_boundary(cursor.offset) {
            return None;
        }
        *kept.last_read.lock() = Instant::now();
        Some(kept.text.clone())
    }

    pub async fn turn_to_search(&self, owner: &Owner) -> Turn {
        let new_line = || Arc::new(Semaphore::new(1));
        let line = self
            .lines
            .lock()
            .entry(owner.clone())
            .or_insert_with(new_line)
            .clone();
        let own = line.acquire_owned().await;
        let shared = self.searches.clone().acquire_owned().await;
        Turn {
            _permits: [own, shared],
        }
    }
}

impl UserData for LongResults {
    fn forget(&self, owner: &Owner) {
        self.texts.lock().forget(owner);
    }

    fn sweep(&self) {
        self.lines
            .lock()
            .retain(|_, line| Arc::strong_count(line) > 1);
        self.texts
            .lock()
            .retain(|_, kept| kept.last_read.lock().elapsed() < TTL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_text_is_kept_for_as_long_as_it_is_being_read() {
        let results = LongResults::default();
        let caller = CallerId::for_test("reader");
        let [read, unread] = ["one", "other"].map(|text| results.keep(&caller, text));
        tokio::time::advance(TTL / 2).await;
        results.find(&caller, read);
        tokio::time::advance(TTL / 2).await;
        results.sweep();
        assert_eq!(results.find(&caller, read).as_deref(), Some("one"));
        assert_eq!(results.find(&caller, unread), None);
    }
}
