//! Remembers the callers for whom a server may still send messages after their requests have ended.

use std::collections::{BTreeMap, VecDeque};

use tokio::sync::watch;
use tokio::time::Instant;

use crate::backend::CallerContext;
use crate::caller::CallerId;
use crate::wire::{Json, Object, Reply, era, meta};

/// The most unfinished requests, and the most subjects, that one connection remembers.
const MAX_KEPT: usize = 1024;

/// Something that outlives the request that began it, and that later messages name.
#[derive(PartialEq)]
pub enum Subject {
    Task(String),
    Elicitation(String),
}

/// The work that a server may be doing for requests that are no longer in flight.
#[derive(Default)]
pub struct OutstandingWork {
    /// Requests that were given up or became tasks, by id. The server may still send server
    /// requests or log messages on their behalf.
    unfinished: BTreeMap<u64, UnfinishedRequest>,
    /// When `unfinished` overflows, a request is forgotten. No message can be attributed to a
    /// caller until this time, when that request would have expired.
    ambiguous_until: Option<Instant>,
    /// Oldest first.
    subjects: VecDeque<Begun>,
    has_forgotten_subjects: bool,
}

/// A subject, with the request that began it and that request's caller.
struct Begun {
    subject: Subject,
    request: u64,
    caller: CallerId,
    /// Dropped when the subject is known to have ended.
    running: Option<watch::Sender<()>>,
}

struct UnfinishedRequest {
    caller: CallerId,
    /// When the server is assumed to have stopped working on the request.
    expires: Instant,
}

impl Subject {
    pub fn elicitation(params: &Object) -> Option<Self> {
        params.decode("elicitationId").map(Self::Elicitation)
    }
}

impl OutstandingWork {
    /// Records that the server may go on working on a request that is no longer in flight.
    pub fn abandon(&mut self, request: u64, caller_context: &CallerContext) {
        let unfinished = UnfinishedRequest {
            caller: caller_context.id.clone(),
            expires: Instant::now() + caller_context.linger,
        };
        self.unfinished.insert(request, unfinished);
        if self.unfinished.len() > MAX_KEPT
            && let Some((_, forgotten)) = self.unfinished.pop_first()
        {
            self.ambiguous_until = self.ambiguous_until.max(Some(forgotten.expires));
        }
    }

    /// Records that the server has stopped working on a request.
    pub fn finish(&mut self, request: u64) {
        self.unfinished.remove(&request);
    }

    /// Records which request and caller began a task or an elicitation.
    pub fn begin(&mut self, subject: Subject, request: u64, caller: &CallerId) {
        self.subjects.push_back(Begun {
            subject,
            request,
            caller: caller.clone(),
            running: Some(watch::Sender::new(())),
        });
        if self.subjects.len() > MAX_KEPT {
            self.subjects.pop_front();
            self.has_forgotten_subjects = true;
        }
    }

    /// Records the tasks and elicitations that a reply begins or ends.
    pub fn follow_reply(&mut self, request: u64, caller_context: &CallerContext, reply: &Reply) {
        match reply {
            Reply::Result(result) => match era::created_task(result) {
                Some(task) => {
                    self.begin(Subject::Task(task), request, &caller_context.id);
                    self.abandon(request, caller_context);
                    self.follow_status(result.object("task").as_deref().unwrap_or(result));
                }
                // A legacy task's own result has no status, but names its task.
                None if !result.has(meta::TASK_ID) => self.finish_task(result),
                None => self.follow_status(result),
            },
            Reply::Error(error) if reply.error_code() == Some(era::URL_ELICITATION_REQUIRED) => {
                let required = error
                    .object("data")
                    .and_then(|data| data.get("elicitations")?.elements());
                for params in required.iter().flatten().filter_map(Json::object) {
                    if let Some(subject) = Subject::elicitation(&params) {
                        self.begin(subject, request, &caller_context.id);
                    }
                }
            }
            Reply::Error(_) => {}
        }
    }

    /// Ends a task whose status says so. One that is only cancelled may run on, like any abandoned
    /// request.
    pub fn follow_status(&mut self, task: &Object) {
        match task.str("status").as_deref() {
            Some("completed" | "failed") => self.finish_task(task),
            Some("cancelled") => drop(self.end_task(task)),
            _ => {}
        }
    }

    fn finish_task(&mut self, payload: &Object) {
        if let Some(request) = self.end_task(payload) {
            self.finish(request);
        }
    }

    /// Returns the request that began the task that `payload` is about.
    fn end_task(&mut self, payload: &Object) -> Option<u64> {
        self.subjects.back()?;
        let task = Subject::Task(meta::related_task(payload)?);
        let begun = self.subjects.iter_mut().rfind(|it| it.subject == task)?;
        begun.running = None;
        Some(begun.request)
    }

    fn latest(&self, subject: &Subject) -> Option<&Begun> {
        self.subjects.iter().rfind(|it| it.subject == *subject)
    }

    /// The caller who has most recently begun `subject`.
    pub fn creator_of(&self, subject: &Subject) -> Option<&CallerId> {
        Some(&self.latest(subject)?.caller)
    }

    pub fn may_have_begun(&self, subject: &Subject) -> bool {
        self.has_forgotten_subjects || self.latest(subject).is_some()
    }

    pub fn has_any(&self) -> bool {
        let expiries = self.unfinished.values().map(|request| request.expires);
        expiries.max().max(self.ambiguous_until) > Some(Instant::now())
    }

    /// The receiver is closed when the subject ends. `None` if it has.
    pub fn watch(&self, subject: &Subject) -> Option<watch::Receiver<()>> {
        Some(self.latest(subject)?.running.as_ref()?.subscribe())
    }

    /// Whether the server may be working for more than one caller, counting those `in_flight`.
    pub fn has_several_callers<'a>(
        &'a mut self,
        in_flight: impl Iterator<Item = &'a CallerId>,
    ) -> bool {
        let now = Instant::now();
        self.unfinished.retain(|_, request| request.expires > now);
        let lingering = self.unfinished.values().map(|request| &request.caller);
        let mut callers = in_flight.chain(lingering);
        let first = callers.next();
        self.ambiguous_until > Some(now) || callers.any(|other| Some(other) != first)
    }
}
