//! Keeps the text of results that were cut, so that their callers can read the rest.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::caller::{CallerId, Owner, UserData, Users};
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
    /// For a search, how many bytes have been given already of what it finds next.
    pub skip: usize,
}

impl Cursor {
    pub fn parse(text: &str) -> Option<Self> {
        let (id, place) = text.trim().split_once('-')?;
        let (offset, skip) = place.split_once('-').unwrap_or((place, "0"));
        Some(Self {
            id: u128::from_str_radix(id, 16).ok()?,
            offset: offset.parse().ok()?,
            skip: skip.parse().ok()?,
        })
    }

    pub fn at(self, offset: usize, skip: usize) -> Self {
        Self {
            offset,
            skip,
            ..self
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{}", self.id, self.offset)?;
        match self.skip {
            0 => Ok(()),
            skip => write!(formatter, "-{skip}"),
        }
    }
}

/// What a cursor leads to.
pub struct Found {
    id: u128,
    pub text: Arc<str>,
    /// Set if the cursor goes on with a search of the text.
    pub pattern: Option<Arc<str>>,
}

pub struct LongResults {
    texts: Mutex<FairCache<u128, Kept>>,
    searches: Arc<Semaphore>,
    /// Each user's searches wait here, so that she has only one at a time among `searches`.
    lines: Mutex<HashMap<Owner, Arc<Semaphore>>>,
}

/// The right to keep a thread busy with a search for a moment, until it is dropped.
pub struct SearchPermit {
    _permits: [Result<OwnedSemaphorePermit, AcquireError>; 2],
}

struct Kept {
    /// A result's text, or a search's pattern.
    text: Arc<str>,
    /// For a search, the id of the result. Its matches are found page by page, and never kept.
    searched: Option<u128>,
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
        self.insert(caller, text, None)
    }

    /// Returns a cursor at the start of a search.
    pub fn keep_search(&self, caller: &CallerId, result: &Found, pattern: &str) -> Cursor {
        self.insert(caller, pattern, Some(result.id))
    }

    fn insert(&self, caller: &CallerId, text: &str, searched: Option<u128>) -> Cursor {
        let id = u128::from_ne_bytes(crate::platform::random());
        let kept = Kept {
            text: text.into(),
            searched,
            reader: caller.binding(PURPOSE),
            last_read: Mutex::new(Instant::now()),
        };
        let size = ENTRY_OVERHEAD + text.len();
        self.texts.lock().insert(&caller.owner(), id, kept, size);
        Cursor {
            id,
            offset: 0,
            skip: 0,
        }
    }

    /// `None` unless the text that the cursor points into is kept for this caller.
    pub fn find(&self, caller: &CallerId, cursor: Cursor) -> Option<Found> {
        let (owner, reader) = (caller.owner(), caller.binding(PURPOSE));
        let mut cache = self.texts.lock();
        let mut read = |id| {
            let kept = cache.get(&owner, &id).filter(|it| it.reader == reader)?;
            *kept.last_read.lock() = Instant::now();
            Some((kept.text.clone(), kept.searched))
        };
        let (id, text, pattern) = match read(cursor.id)? {
            (text, None) => (cursor.id, text, None),
            (pattern, Some(id)) => (id, read(id)?.0, Some(pattern)),
        };
        (text.is_char_boundary(cursor.offset)).then_some(Found { id, text, pattern })
    }

    pub async fn permit_to_search(&self, owner: &Owner) -> SearchPermit {
        let new_line = || Arc::new(Semaphore::new(1));
        let line = self
            .lines
            .lock()
            .entry(owner.clone())
            .or_insert_with(new_line)
            .clone();
        let own = line.acquire_owned().await;
        let shared = self.searches.clone().acquire_owned().await;
        SearchPermit {
            _permits: [own, shared],
        }
    }
}

impl UserData for LongResults {
    fn forget(&self, users: &Users) {
        self.texts.lock().forget(users);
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
        assert_eq!(&*results.find(&caller, read).unwrap().text, "one");
        assert!(results.find(&caller, unread).is_none());
    }
}
