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
    /// When it last answered a call of each of the tools that it is running.
    last_answers: Vec<(u64, Instant)>,
    /// Set from when a call is given up until the process shows that it isn't stuck in it.
    pub is_suspect: bool,
    pub is_being_pinged: bool,
    pub last_pinged: Option<Instant>,
    awaited_rounds: VecDeque<u64>,
    /// Until then a caller may come back for a task or a round.
    needed_until: Option<Instant>,
}

pub struct Work {
    id: Id,
    pub tool: u64,
    pub caller: u64,
    pub may_be_asked: bool,
    has_asked: bool,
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
    pub fn add(&mut self, call: &Call) {
        self.awaited_rounds
            .retain(|&round| Some(round) != call.continues);
        self.calls.push(Work {
            id: call.id,
            tool: call.tool,
            caller: call.caller,
            may_be_asked: call.may_be_asked,
            has_asked: false,
            stage: Stage::Leased,
        });
    }

    /// Returns whether the call was given up, so that the process must be probed.
    pub fn remove(&mut self, call: &Call) -> bool {
        let work = self.calls.extract_if(.., |work| work.id == call.id).next();
        let is_abandoned = work.is_some_and(|work| work.sent_at().is_some());
        self.is_suspect |= is_abandoned;
        if self.calls.is_empty() {
            self.last_answers.clear();
        }
        is_abandoned
    }

    pub fn follow(&mut self, call: &Call, event: CallEvent, concurrency: &Concurrency) {
        match event {
            CallEvent::Sent => self.set_stage(call, Stage::Sent(Instant::now())),
            CallEvent::Asked => {
                concurrency.learn(call.tool, |tool| tool.asks = true);
                for work in &mut self.calls {
                    work.has_asked |= work.id == call.id;
                }
            }
            CallEvent::Answered => {
                if let Some(timing) = self.timing_of(call) {
                    concurrency.learn(call.tool, |tool| tool.add_timing(timing));
                }
                self.set_stage(call, Stage::Answered);
                self.last_answers.retain(|&(tool, _)| tool != call.tool);
                if self.running().any(|(_, tool)| tool == call.tool) {
                    self.last_answers.push((call.tool, Instant::now()));
                }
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

    /// Whether one of its calls has put a question, and so may take as long as a person does.
    pub fn has_asked(&self) -> bool {
        self.unanswered().any(|work| work.has_asked)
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
        let alike = self.calls.iter().filter(|work| work.tool == call.tool);
        let mut sendings = alike.filter_map(Work::sent_at);
        let leads_a_line = sendings.clone().count() > 2;
        let last_answer = self
            .last_answers
            .iter()
            .find(|&&(tool, at)| tool == call.tool && at > sent_at);
        Some(match last_answer {
            _ if sendings.any(|at| at < sent_at) => Timing::Overtook,
            None => Timing::Alone(sent_at.elapsed()),
            Some(&(_, answered_at)) => Timing::Behind {
                waited: answered_at - sent_at,
                ran: answered_at.elapsed(),
                leads_a_line,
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

    /// The calls that the process is working on, or is about to be sent.
    pub fn unanswered(&self) -> impl Iterator<Item = &Work> {
        self.calls.iter().filter(|it| it.stage != Stage::Answered)
    }

    pub fn is_free(&self) -> bool {
        !self.is_suspect && self.unanswered().next().is_none()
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
