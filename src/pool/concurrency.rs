//! What has been learned of each of a stateless server's tools: whether its calls leave their
//! process free for others.

use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;

/// A tool that is forgotten is only learned again.
const MAX_TOOLS: usize = 1024;

/// A tool is taken to hold a lock when it has this much evidence against it, and until it has none.
const CONVINCING: i8 = 3;
/// The most evidence that is kept either way, so that a verdict can change.
const MAX_EVIDENCE: i8 = 8;

pub struct Concurrency(Mutex<LruCache<u64, Tool>>);

#[derive(Clone, Copy, Default)]
pub struct Tool {
    /// Its process has answered pings during one of its calls.
    pub answers_pings: bool,
    /// It has put a question to its caller.
    pub asks: bool,
    has_ended_a_call: bool,
    /// Some servers answer pings at any time, and yet run one call after another.
    holds_lock: bool,
    evidence_of_lock: i8,
    /// A moving average over its calls that had none before them.
    usual_time: Option<Duration>,
}

/// How a call ended, beside its process's other calls of the same tool.
#[derive(Clone, Copy)]
pub enum Timing {
    /// It had no call before it, and took this long.
    Alone(Duration),
    /// The call before it ended `waited` after this one was sent, and this one `ran` later.
    Behind {
        waited: Duration,
        ran: Duration,
        /// Whether several later calls are still to end. One alone ends later by chance too often.
        leads_a_line: bool,
    },
    /// It has ended before an earlier call.
    Overtook,
}

impl Tool {
    pub fn overlaps(&self) -> bool {
        self.answers_pings && !self.holds_lock
    }

    /// Until one of its calls has ended, nothing shows that it doesn't.
    pub fn may_ask(&self) -> bool {
        self.asks || !self.has_ended_a_call
    }

    pub fn add_timing(&mut self, timing: Timing) {
        self.has_ended_a_call = true;
        let evidence = &mut self.evidence_of_lock;
        match (timing, self.usual_time) {
            (Timing::Alone(time), usual) => {
                self.usual_time = Some(usual.map_or(time, |usual| (usual * 3 + time) / 4));
            }
            (Timing::Overtook, _) => *evidence = -MAX_EVIDENCE,
            (
                Timing::Behind {
                    waited,
                    ran,
                    leads_a_line,
                },
                Some(usual),
            ) if waited > usual / 4 => {
                let has_queued = ran > usual / 4 && waited + ran > usual * 7 / 5;
                if !has_queued {
                    *evidence -= i8::from(*evidence > 0);
                } else if leads_a_line || self.holds_lock {
                    *evidence = MAX_EVIDENCE.min(*evidence + 1);
                }
            }
            (Timing::Behind { .. }, _) => {}
        }
        self.holds_lock = *evidence >= CONVINCING || (self.holds_lock && *evidence > 0);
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

    /// A tool that answers pings, after a burst of calls that end at these times.
    fn after_burst(ends_ms: &[u64]) -> Tool {
        let mut tool = Tool {
            answers_pings: true,
            ..Tool::default()
        };
        let ends = Vec::from_iter(ends_ms.iter().copied().map(Duration::from_millis));
        tool.add_timing(Timing::Alone(ends[0]));
        for pair in ends.windows(2) {
            tool.add_timing(Timing::Behind {
                waited: pair[0],
                ran: pair[1] - pair[0],
                leads_a_line: true,
            });
        }
        tool
    }

    #[test]
    fn a_tool_holds_a_lock_if_its_calls_end_one_after_another_until_one_overtakes() {
        assert!(after_burst(&[200, 201, 203, 204, 230, 231]).overlaps());
        assert!(!after_burst(&[2000, 4000, 6000, 8000]).overlaps());
        let mut tool = after_burst(&[500, 560, 900, 1100, 1160, 1600, 1900]);
        tool.add_timing(Timing::Alone(Duration::from_secs(5)));
        assert!(!tool.overlaps());
        tool.add_timing(Timing::Overtook);
        assert!(tool.overlaps());
    }
}
