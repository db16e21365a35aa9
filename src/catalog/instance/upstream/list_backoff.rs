//! When to ask a server again for prompts or resources that it failed to list.
//!
//! The pause grows fast and far, because with some servers the request itself ends the process,
//! and with it every call in flight.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::wire::ListKind;

const BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(3600)).with_factor(4);
/// After a longer pause than this, only a client's request leads to another try. Otherwise a
/// lasting fault would keep a session open for good.
const LONGEST_AUTOMATIC_RETRY: Duration = Duration::from_secs(16);

/// The lists that failed the last time they were asked for.
#[derive(Default)]
pub struct ListBackoffs([Option<FailedList>; 4]);

struct FailedList {
    backoff: Backoff,
    paused_until: Instant,
    /// Whether the session ended while the list was being read.
    was_fatal: bool,
}

impl ListBackoffs {
    /// Whether to ask for a list now. A caller's own session may well have one that the session for
    /// listing was refused, so it is asked unless that has ended a session.
    pub fn allows(&self, kind: ListKind, is_for_listing: bool) -> bool {
        let failed = self.0[kind].as_ref();
        let paused = failed.filter(|list| Instant::now() < list.paused_until);
        paused.is_none_or(|list| !is_for_listing && !list.was_fatal)
    }

    /// Records how a try has ended.
    pub fn record(&mut self, kind: ListKind, has_failed: bool, was_fatal: bool) {
        let mut backoff = self.0[kind].take().map_or(BACKOFF, |list| list.backoff);
        self.0[kind] = has_failed.then(|| FailedList {
            paused_until: Instant::now() + backoff.increase(),
            backoff,
            was_fatal,
        });
    }

    pub fn is_due(&self) -> bool {
        let mut failed = self.0.iter().flatten();
        failed.any(|list| list.paused_until <= Instant::now())
    }

    /// When to try again even if no client asks.
    pub fn next_try(&self) -> Option<Instant> {
        let harmless = self.0.iter().flatten().filter(|list| !list.was_fatal);
        let recent = harmless.filter(|list| list.backoff.delay() <= LONGEST_AUTOMATIC_RETRY);
        recent.map(|list| list.paused_until).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_try_that_ended_the_session_is_not_repeated_unasked() {
        for was_fatal in [false, true] {
            let mut list_backoffs = ListBackoffs::default();
            list_backoffs.record(ListKind::Prompts, true, was_fatal);
            assert_eq!(list_backoffs.next_try().is_none(), was_fatal);
        }
    }
}
