//! What has been learned of each of a stateless server's tools: whether its calls leave their
//! process free for others.

use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A tool that is forgotten is only learned again.
const MAX_TOOLS: usize = 1024;

/// This many calls in a row must have waited their turn before a tool counts as serial.
const CONVINCING_STREAK: u32 = 8;

/// A tool counts as quick unless one of its calls has taken this long within `SLOW_FOR`.
const SLOW_CALL: Duration = Duration::from_millis(50);
const SLOW_FOR: Duration = Duration::from_secs(60);

pub struct Concurrency(Mutex<LruCache<u64, Tool>>);

#[derive(Clone, Copy, Default)]
pub struct Tool {
    /// Its process has answered pings during one of its calls.
    answers_pings: bool,
    /// How many of its calls in a row have run only after the call before them.
    serial_streak: u32,
    /// How long its last call took that had none before it.
    time_alone: Option<Duration>,
    /// When it will count as quick. `None` until one of its calls has ended.
    quick_from: Option<Instant>,
    /// It has put a question to its caller. Over stdio that names no call, so it can be passed on
    /// only from a process that works for nobody else.
    pub asks: bool,
}

/// How a call ended, beside the other calls of its process.
#[derive(Clone, Copy)]
pub enum Timing {
    /// It had no call before it, and took this long.
    Alone(Duration),
    /// The call before it ended `waited` after this one was sent, and this one `ran` later.
    Behind { waited: Duration, ran: Duration },
    /// It has ended before an earlier call.
    Overtook,
}

impl Tool {
    pub fn overlaps(&self) -> bool {
        self.answers_pings && !self.is_serial()
    }

    /// A quick tool's calls end too soon for pings to show whether they overlap.
    pub fn is_quick(&self) -> bool {
        self.quick_from.is_some_and(|from| from <= Instant::now())
    }

    pub fn is_worth_pinging(&self) -> bool {
        !self.answers_pings
    }

    /// Some servers answer pings at any time, and yet hold a lock for each call.
    fn is_serial(&self) -> bool {
        self.serial_streak >= CONVINCING_STREAK
    }

    pub fn set_answers_pings(&mut self, answers: bool) {
        self.answers_pings = answers;
    }

    pub fn add_timing(&mut self, timing: Timing) {
        match timing {
            Timing::Alone(ran) | Timing::Behind { ran, .. } if ran > SLOW_CALL => {
                self.quick_from = Some(Instant::now() + SLOW_FOR);
            }
            _ => self.quick_from = self.quick_from.or(Some(Instant::now())),
        }
        match (timing, self.time_alone) {
            (Timing::Alone(time), before) => {
                // The calls that seemed to wait may just have been longer ones.
                if before.is_some_and(|before| time > before * 3 / 2) {
                    self.serial_streak = 0;
                }
                self.time_alone = Some(time);
            }
            (Timing::Behind { waited, ran }, Some(alone))
                if waited > alone / 2 && ran > alone * 4 / 5 =>
            {
                self.serial_streak = self.serial_streak.saturating_add(1);
            }
            _ => self.serial_streak = 0,
        }
    }
}

impl Default for Concurrency {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_TOOLS)))
    }
}

impl Concurrency {
    pub(super) fn of(&self, tool: u64) -> Tool {
        self.0.lock().peek(&tool).copied().unwrap_or_default()
    }

    pub(super) fn learn(&self, tool: u64, change: impl FnOnce(&mut Tool)) {
        change(self.0.lock().entry(tool).or_insert_with(Tool::default));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: Duration = Duration::from_millis(200);

    /// A tool that answers pings, whose calls each end this long after the one before.
    fn after_calls_that_end(ran: Duration) -> Tool {
        let mut tool = Tool::default();
        tool.set_answers_pings(true);
        tool.add_timing(Timing::Alone(TIME));
        for _ in 0..CONVINCING_STREAK {
            tool.add_timing(Timing::Behind { waited: TIME, ran });
        }
        tool
    }

    #[test]
    fn a_tool_is_serial_if_each_call_takes_its_whole_time_after_the_one_before() {
        assert!(after_calls_that_end(TIME / 10).overlaps());
        let mut tool = after_calls_that_end(TIME);
        tool.add_timing(Timing::Alone(TIME));
        assert!(!tool.overlaps());
        tool.add_timing(Timing::Alone(TIME * 2));
        assert!(tool.overlaps());
    }
}
