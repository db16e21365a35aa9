//! Which of a stateless server's processes gets a request.

use std::sync::Arc;

use crate::pool::{Call, Concurrency, Dial, Poolable, Session};

type Process<D> = Arc<Session<D>>;

pub struct Choice<'a, D: Dial> {
    /// Oldest first.
    pub members: &'a [Process<D>],
    /// Whether a call that waits could get a new process.
    pub may_grow: bool,
}

impl<'a, D: Dial> Choice<'a, D> {
    pub fn having_task(&self, home: Option<u64>) -> Option<&'a Process<D>> {
        let home = Some(home?);
        let has_it = |it: &&Process<D>| {
            it.live_connection()
                .is_some_and(|it| it.task_home() == home)
        };
        self.members.iter().find(has_it)
    }

    /// A listing or a subscription does better to wait in a pipe than to start a process.
    pub fn for_upkeep(&self) -> Option<&'a Process<D>> {
        let free = self.members.iter().find(|it| is_free(it));
        free.or(self.members.first())
    }

    /// `None` if the call is to wait.
    pub fn for_call(&self, call: &Call) -> Option<&'a Process<D>> {
        let awaits = |it: &&Process<D>| {
            call.continues
                .is_some_and(|round| it.workload.lock().awaits(round))
        };
        if let Some(process) = self.members.iter().find(awaits) {
            return Some(process);
        }
        let server = &self.members.first()?.server;
        let concurrency = server.concurrency()?;
        let max_calls = server.limits().max_calls;
        let with_room = self
            .members
            .iter()
            .filter(|it| it.usage.lock().calls < max_calls);
        let unconfused = with_room
            .clone()
            .filter(|it| !would_confuse(it, call, concurrency));
        match able_among(unconfused, call, concurrency) {
            None if !self.may_grow => second_best_among(with_room, call, concurrency),
            best => best,
        }
    }
}

fn able_among<'a, D: Dial>(
    mut processes: impl Iterator<Item = &'a Process<D>> + Clone,
    call: &Call,
    concurrency: &Concurrency,
) -> Option<&'a Process<D>> {
    // A tool that may block would hold up the calls beside it.
    let may_block = !concurrency.of(call.tool).overlaps();
    let free = processes.clone().find(|it| may_block && is_free(it));
    free.or_else(|| {
        processes.find(|process| {
            let workload = process.workload.lock();
            let overlaps = workload
                .unanswered()
                .all(|it| concurrency.of(it.tool).overlaps());
            overlaps && !workload.is_suspect && process.is_open()
        })
    })
}

/// For when there will be no more processes. Only a question that is known to come is waited for.
fn second_best_among<'a, D: Dial>(
    mut processes: impl Iterator<Item = &'a Process<D>> + Clone,
    call: &Call,
    concurrency: &Concurrency,
) -> Option<&'a Process<D>> {
    let tool = concurrency.of(call.tool);
    if call.may_be_asked && tool.asks {
        return processes.find(|it| is_free(it));
    }
    // Only two calls in one process can show that a tool was wrongly taken to hold a lock. The
    // newest process is given that trial.
    let is_trial = |process: &&Process<D>| {
        let workload = process.workload.lock();
        let tools = workload.unanswered().map(|work| work.tool);
        tool.answers_pings && !tool.overlaps() && tools.eq([call.tool]) && !workload.is_suspect
    };
    let able = able_among(processes.clone(), call, concurrency);
    able.or_else(|| processes.last().filter(is_trial))
}

/// A legacy server's question names no call, so it can be passed on only from a process that works
/// for one caller.
fn would_confuse<D: Dial>(process: &Session<D>, call: &Call, concurrency: &Concurrency) -> bool {
    let may_ask = |may_be_asked: bool, tool| may_be_asked && concurrency.of(tool).may_ask();
    let workload = process.workload.lock();
    let mut others = workload.unanswered().filter(|it| it.caller != call.caller);
    if !may_ask(call.may_be_asked, call.tool) {
        return others.any(|it| may_ask(it.may_be_asked, it.tool));
    }
    let connection = process.live_connection();
    others.next().is_some() || connection.is_some_and(|it| it.has_unfinished_work())
}

fn is_free<D: Dial>(process: &Session<D>) -> bool {
    process.is_open() && process.workload.lock().is_free()
}
