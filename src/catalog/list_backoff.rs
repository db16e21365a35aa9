//! When to ask a server again for prompts or resources that it failed to list.
//!
//! The pause grows fast and far, because with some servers the request itself ends the process,
//! and with it every call in flight.

use std::time::Duration;

use tokio::time::Instant;

use super::listing::EXTRAS;
use crate::backoff::Backoff;
use crate::config::ServerConfig;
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
    /// The lists beside the tools that are worth asking for now.
    pub fn worth_trying(&self, config: &ServerConfig) -> Vec<ListKind> {
        exposed_extras(config)
            .filter(|&kind| self.paused(kind).is_none())
            .collect()
    }

    /// A caller's own session may well have a list that the default scope was refused. So it is
    /// asked for any list that has not ended a session.
    pub fn safe_to_try(&self, config: &ServerConfig) -> Vec<ListKind> {
        exposed_extras(config)
            .filter(|&kind| self.paused(kind).is_none_or(|list| !list.was_fatal))
            .collect()
    }

    fn paused(&self, kind: ListKind) -> Option<&FailedList> {
        let now = Instant::now();
        self.0
            .iter()
            .find(|list| list.kind == kind && now < list.paused_until)
    }

    /// Records which lists failed in the listing that started at `began`.
    pub fn record(&mut self, began: Instant, failed: &[ListKind], was_fatal: bool) {
        let retried: Vec<FailedList> = self
            .0
            .extract_if(.., |list| list.paused_until <= began)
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

fn exposed_extras(config: &ServerConfig) -> impl Iterator<Item = ListKind> {
    EXTRAS.into_iter().filter(|&kind| config.exposes(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_try_that_ended_the_session_is_not_repeated_unasked() {
        for was_fatal in [false, true] {
            let mut list_backoffs = ListBackoffs::default();
            list_backoffs.record(Instant::now(), &[ListKind::Prompts], was_fatal);
            assert_eq!(list_backoffs.next_try().is_none(), was_fatal);
        }
    }
}
