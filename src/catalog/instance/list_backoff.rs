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
pub struct ListBackoffs(Vec<FailedList>);

struct FailedList {
    kind: ListKind,
    backoff: Backoff,
    paused_until: Instant,
    /// Whether the session ended while the list was being read.
    was_fatal: bool,
}

impl ListBackoffs {
    /// Whether to ask for a list now. A caller's own session may well have one that the session for
    /// listing was refused, so it is asked unless that has ended a session.
    pub fn allows(&self, kind: ListKind, is_for_listing: bool) -> bool {
        let now = Instant::now();
        let mut paused = self.0.iter().filter(|list| now < list.paused_until);
        !paused.any(|list| list.kind == kind && (is_for_listing || list.was_fatal))
    }

    /// Records which of the lists that were tried have failed.
    pub fn record(&mut self, tried: &[ListKind], failed: &[ListKind], was_fatal: bool) {
        let retried: Vec<FailedList> = self
            .0
            .extract_if(.., |list| tried.contains(&list.kind))
            .collect();
        for &kind in failed {
            let earlier = retried.iter().find(|list| list.kind == kind);
            let mut backoff = earlier.map_or(BACKOFF, |list| list.backoff);
            let paused_until = Instant::now() + backoff.increase();
            self.0.push(FailedList {
                kind,
                backoff,
                paused_until,
                was_fatal,
            });
        }
    }

    pub fn is_due(&self) -> bool {
        self.0
            .iter()
            .any(|list| list.paused_until <= Instant::now())
    }

    /// When to try again even if no client asks.
    pub fn next_try(&self) -> Option<Instant> {
        self.0
            .iter()
            .filter(|list| !list.was_fatal && list.backoff.delay() <= LONGEST_AUTOMATIC_RETRY)
            .map(|list| list.paused_until)
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_try_that_ended_the_session_is_not_repeated_unasked() {
        for was_fatal in [false, true] {
            let mut list_backoffs = ListBackoffs::default();
            list_backoffs.record(&ListKind::ALL, &[ListKind::Prompts], was_fatal);
            assert_eq!(list_backoffs.next_try().is_none(), was_fatal);
        }
    }
}
