//! What one process of a stateless server is working on.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::Call;
use super::concurrency::{Concurrency, Timing};
use crate::telemetry::id::Id;

/// A round that is forgotten goes to any process.
const MAX_AWAITED_ROUNDS: usize = 1024;
/// How long a process is kept for the next round of a call, while a person thinks.
const ROUND_WAIT: Duration = Duration::from_secs(600);

/// A process that has answered this recently is taken to be answering still.
const IN_FULL_SWING: Duration = Duration::from_millis(20);
/// The most quick calls that are in one process's pipe together.
const MAX_PIPELINED: usize = 64;

/// What a lease's holder reports of its call.
pub enum CallEvent {
    Sent,
    /// The server has sent a request for the caller.
    Asked,
    Answered,
    /// The answer was `input_required`, with the `requestState` that this stands for.
    ToBeContinued(u64),
}

#[derive(Default)]
pub struct Workload {
    /// Oldest first.
    calls: Vec<Work>,
    last_answer: Option<Instant>,
    /// How many calls in a row it has been given in full swing, while others wanted it too.
    run: usize,
    /// Set from when a call is given up until the process shows that it isn't stuck in it.
    pub is_suspect: bool,
    pub is_being_pinged: bool,
    pub last_pinged: Option<Instant>,
    awaited_rounds: VecDeque<u64>,
    /// Until then a caller may come back for a task or a round.
    needed_until: Option<Instant>,
}

struct Work {
    id: Id,
    tool: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Leased,
    Sent(Instant),
    /// The lease goes on if the proxy is getting the answers for the call's next round.
    Answered,
}

impl Workload {
    /// `has_queue` says whether other calls are waiting for a process.
    pub fn add(&mut self, call: &Call, has_queue: bool) {
        let is_wanted = has_queue || !self.calls.is_empty();
        self.run = match self.is_in_full_swing() {
            true => self.run + usize::from(is_wanted),
            false => 0,
        };
        self.awaited_rounds
            .retain(|&round| Some(round) != call.continues);
        self.calls.push(Work {
            id: call.id,
            tool: call.tool,
            stage: Stage::Leased,
        });
    }

    fn is_in_full_swing(&self) -> bool {
        self.last_answer
            .is_some_and(|at| at.elapsed() < IN_FULL_SWING)
    }

    /// Whether a call may be written behind quick ones, which saves the process from waiting for
    /// each. Any of them may yet block, so the room grows only while it keeps answering.
    pub fn has_room_in_pipe(&self) -> bool {
        self.is_in_full_swing() && self.calls.len() < (self.run / 2).min(MAX_PIPELINED)
    }

    /// Returns whether the call was given up, so that the process must be probed.
    pub fn remove(&mut self, call: &Call) -> bool {
        let work = self.calls.extract_if(.., |work| work.id == call.id).next();
        let is_abandoned = work.is_some_and(|work| work.sent_at().is_some());
        self.is_suspect |= is_abandoned;
        is_abandoned
    }

    pub fn follow(&mut self, call: &Call, event: CallEvent, concurrency: &Concurrency) {
        match event {
            CallEvent::Sent => self.set_stage(call, Stage::Sent(Instant::now())),
            CallEvent::Asked => concurrency.learn(call.tool, |tool| tool.asks = true),
            CallEvent::Answered => {
                if let Some(timing) = self.timing_of(call) {
                    concurrency.learn(call.tool, |tool| tool.add_timing(timing));
                }
                self.last_answer = Some(Instant::now());
                self.set_stage(call, Stage::Answered);
            }
            CallEvent::ToBeContinued(round) => {
                if self.awaited_rounds.len() == MAX_AWAITED_ROUNDS {
                    self.awaited_rounds.pop_front();
                }
                self.awaited_rounds.push_back(round);
                self.keep_for(ROUND_WAIT);
            }
        }
    }

    fn set_stage(&mut self, call: &Call, stage: Stage) {
        if let Some(work) = self.calls.iter_mut().find(|work| work.id == call.id) {
            work.stage = stage;
        }
    }

    fn timing_of(&self, call: &Call) -> Option<Timing> {
        let sent_at = self
            .calls
            .iter()
            .find(|work| work.id == call.id)?
            .sent_at()?;
        let mut others = self.calls.iter().filter_map(Work::sent_at);
        Some(match self.last_answer.filter(|&at| at > sent_at) {
            _ if others.any(|at| at < sent_at) => Timing::Overtook,
            None => Timing::Alone(sent_at.elapsed()),
            Some(answered_at) => Timing::Behind {
                waited: answered_at - sent_at,
                ran: answered_at.elapsed(),
            },
        })
    }

    pub fn keep_for(&mut self, time: Duration) {
        self.needed_until = self.needed_until.max(Some(Instant::now() + time));
    }

    pub fn may_be_needed(&self) -> bool {
        self.needed_until > Some(Instant::now())
    }

    pub fn awaits(&self, round: u64) -> bool {
        self.awaited_rounds.contains(&round)
    }

    /// The tool of each call that the process is working on, or is about to be sent.
    pub fn tools(&self) -> impl Iterator<Item = u64> {
        let unanswered = self.calls.iter().filter(|it| it.stage != Stage::Answered);
        unanswered.map(|work| work.tool)
    }

    pub fn is_free(&self) -> bool {
        !self.is_suspect && self.tools().next().is_none()
    }

    /// The calls that the process has been sent and has not answered, with their tools.
    pub fn running(&self) -> impl Iterator<Item = (Id, u64)> {
        let sent = self.calls.iter().filter(|work| work.sent_at().is_some());
        sent.map(|work| (work.id, work.tool))
    }
}

impl Work {
    fn sent_at(&self) -> Option<Instant> {
        match self.stage {
            Stage::Sent(at) => Some(at),
            Stage::Leased | Stage::Answered => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::caller::Owner;

    fn after_quick_calls(has_queue: bool) -> Workload {
        let (mut workload, concurrency) = (Workload::default(), Concurrency::default());
        for _ in 0..20 {
            let call = Call::new(Owner::user("ann"), 0);
            workload.add(&call, has_queue);
            workload.follow(&call, CallEvent::Sent, &concurrency);
            workload.follow(&call, CallEvent::Answered, &concurrency);
            workload.remove(&call);
        }
        workload
    }

    #[tokio::test(start_paused = true)]
    async fn calls_wait_in_a_pipe_only_while_its_process_races_through_a_queue() {
        assert!(!after_quick_calls(false).has_room_in_pipe());
        let workload = after_quick_calls(true);
        assert!(workload.has_room_in_pipe());
        tokio::time::sleep(IN_FULL_SWING).await;
        assert!(!workload.has_room_in_pipe());
    }
}
