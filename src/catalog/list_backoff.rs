//! A server's prompts and resources that could not be listed, and when to try each again.
//!
//! The pause grows fast and far, because with some servers the try itself ends the process, and its calls with it.

use std::time::Duration;

use tokio::time::Instant;

use super::listing::EXTRAS;
use crate::config::ServerConfig;
use crate::wire::ListKind;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// After a longer pause it takes a client's request, so that a lasting fault doesn't keep a session open.
const LONGEST_UNASKED: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct ListBackoffs(Vec<ListBackoff>);

struct ListBackoff {
    kind: ListKind,
    pause: Duration,
    until: Instant,
    /// The session ended during the try.
    was_fatal: bool,
}

impl ListBackoffs {
    /// The lists beside the tools that are worth asking for now.
    pub fn worth_trying(&self, config: &ServerConfig) -> Vec<ListKind> {
        self.exposed_unless_paused(config, |_| true)
    }

    /// The same for a caller's own session, which may well have what the default scope was refused.
    pub fn safe_to_try(&self, config: &ServerConfig) -> Vec<ListKind> {
        self.exposed_unless_paused(config, |setback| setback.was_fatal)
    }

    fn exposed_unless_paused(
        &self,
        config: &ServerConfig,
        counts: fn(&ListBackoff) -> bool,
    ) -> Vec<ListKind> {
        let is_paused = |kind| {
            self.0
                .iter()
                .any(|it| it.kind == kind && counts(it) && Instant::now() < it.until)
        };
        EXTRAS
            .into_iter()
            .filter(|&kind| config.exposes(kind) && !is_paused(kind))
            .collect()
    }

    /// Takes the outcome of a listing that `began` then.
    pub fn record(
        &mut self,
        began: Instant,
        failed: impl Iterator<Item = ListKind>,
        was_fatal: bool,
    ) {
        let over: Vec<ListBackoff> = self.0.extract_if(.., |it| it.until <= began).collect();
        for kind in failed {
            let earlier = over.iter().find(|it| it.kind == kind);
            let pause = earlier.map_or(FIRST_PAUSE, |it| (it.pause * 4).min(LONGEST_PAUSE));
            self.0.push(ListBackoff {
                kind,
                pause,
                until: Instant::now() + pause,
                was_fatal,
            });
        }
    }

    pub fn is_due(&self) -> bool {
        self.0.iter().any(|it| it.until <= Instant::now())
    }

    /// When to try again with no client asking.
    pub fn next_try(&self) -> Option<Instant> {
        self.0
            .iter()
            .filter(|it| !it.was_fatal && it.pause <= LONGEST_UNASKED)
            .map(|it| it.until)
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
            list_backoffs.record(Instant::now(), [ListKind::Prompts].into_iter(), was_fatal);
            assert_eq!(list_backoffs.next_try().is_none(), was_fatal);
        }
    }
}
