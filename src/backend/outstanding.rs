//! The callers for whom a server may still speak after their requests have ended.

use std::collections::{BTreeMap, VecDeque};

use tokio::time::Instant;

use super::{CallerContext, CallerId};
use crate::wire::{Json, Object, Reply, era, meta};

const MAX_KEPT: usize = 1024;

/// Something that outlives the request that began it, and that later messages name.
#[derive(PartialEq)]
pub enum Subject {
    Task(String),
    Elicitation(String),
}

#[derive(Default)]
pub struct OutstandingWork {
    /// Requests that were given up or became tasks: the server may still ask or log on their behalf.
    unfinished: BTreeMap<u64, (CallerId, Instant)>,
    /// Until then nothing can be attributed, because `unfinished` overflowed.
    muddled_until: Option<Instant>,
    /// With the request that began each, and its caller. Oldest first.
    subjects: VecDeque<(Subject, u64, CallerId)>,
}

impl Subject {
    pub fn elicitation(params: &Object) -> Option<Self> {
        params.decode("elicitationId").map(Self::Elicitation)
    }
}

impl OutstandingWork {
    pub fn abandon(&mut self, request: u64, caller_context: &CallerContext) {
        self.unfinished.insert(
            request,
            (
                caller_context.id.clone(),
                Instant::now() + caller_context.linger,
            ),
        );
        if self.unfinished.len() > MAX_KEPT {
            self.muddled_until = self
                .muddled_until
                .max(self.unfinished.pop_first().map(|(_, (_, until))| until));
        }
    }

    pub fn finish(&mut self, request: u64) {
        self.unfinished.remove(&request);
    }

    pub fn begin(&mut self, subject: Subject, request: u64, caller: &CallerId) {
        self.subjects.push_back((subject, request, caller.clone()));
        if self.subjects.len() > MAX_KEPT {
            self.subjects.pop_front();
        }
    }

    /// Notes what a reply begins or ends.
    pub fn follow_reply(&mut self, request: u64, caller_context: &CallerContext, reply: &Reply) {
        match reply {
            Reply::Result(result) => match meta::created_task(result) {
                Some(task) => {
                    self.begin(Subject::Task(task), request, &caller_context.id);
                    self.abandon(request, caller_context);
                }
                // A legacy task's own result has no status, but names its task.
                None if !result.has(meta::TASK_ID) => self.finish_task(result),
                None => self.follow_status(result),
            },
            Reply::Error(error) if reply.error_code() == Some(era::URL_ELICITATION_REQUIRED) => {
                let required = error
                    .object("data")
                    .and_then(|data| data.get("elicitations")?.elements());
                for subject in required.iter().flatten().filter_map(Json::object) {
                    Subject::elicitation(&subject)
                        .into_iter()
                        .for_each(|it| self.begin(it, request, &caller_context.id));
                }
            }
            Reply::Error(_) => {}
        }
    }

    /// A task that is only cancelled may run on, like any abandoned request.
    pub fn follow_status(&mut self, task: &Object) {
        if matches!(task.str("status").as_deref(), Some("completed" | "failed")) {
            self.finish_task(task);
        }
    }

    fn finish_task(&mut self, payload: &Object) {
        if !self.subjects.is_empty()
            && let Some(task) = meta::related_task(payload)
            && let Some((request, _)) = self.origin_of(&Subject::Task(task))
        {
            self.finish(request);
        }
    }

    pub fn origin_of(&self, subject: &Subject) -> Option<(u64, &CallerId)> {
        self.subjects
            .iter()
            .rev()
            .find(|(it, ..)| it == subject)
            .map(|(_, request, caller)| (*request, caller))
    }

    /// Whether the server may be working for more than one caller, counting those `in_flight`.
    pub fn has_several_callers<'a>(
        &'a mut self,
        in_flight: impl Iterator<Item = &'a CallerId>,
    ) -> bool {
        let now = Instant::now();
        self.unfinished.retain(|_, (_, until)| *until > now);
        let mut callers = in_flight.chain(self.unfinished.values().map(|(caller, _)| caller));
        let first = callers.next();
        self.muddled_until > Some(now) || callers.any(|other| Some(other) != first)
    }
}
