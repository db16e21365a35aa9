//! Serves a stateless server's calls from the fewest processes that keep up.
//!
//! A call that has been written can't be moved, so it goes only to a process that is known to be
//! able to take it. That is one with no call, or one whose calls are all of tools that have been
//! seen to overlap, or one that is racing through quick calls. Any other call waits in the pool,
//! where users take turns and where the next free process gets it.
//!
//! While calls wait, the busy processes are pinged to learn whether they could take more. If the
//! queue still doesn't drain, the group grows. The oldest process is always preferred, so that the
//! others fall idle when they are no longer needed.

mod growth;
mod pings;

use std::sync::Arc;
use std::time::Duration;

pub use self::growth::Demand;
use super::room::Claimant;
use super::{Checkout, Table};
use crate::pool::concurrency::Tool;
use crate::pool::queue::Shortage;
use crate::pool::session::IdleTimeout;
use crate::pool::{Call, Dial, LeaseKind, Session, SessionRequest};

/// For each instance and key, if the server has no `maxSessions`.
const DEFAULT_MAX_PROCESSES: usize = 8;

/// A process beyond the first is closed when it has been unused for this long.
const SPARE_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

fn max_processes(server: &impl Dial) -> usize {
    let limits = server.limits();
    limits
        .max_sessions
        .unwrap_or(DEFAULT_MAX_PROCESSES.max(limits.warm))
}

impl<D: Dial> Table<D> {
    /// The key must have a group.
    pub(super) fn choose_process(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Checkout<D> {
        let members = &self.groups[&request.key].members;
        let call = match kind {
            LeaseKind::Call(call) => Some(call),
            _ => None,
        };
        let chosen = find_named(members, request.pid, call).or_else(|| match call {
            Some(call) => find_able(members, call),
            // A listing or a subscription does better to wait in a pipe than to start a process.
            None => members.iter().find(|it| is_free(it)).or(members.first()),
        });
        if let Some(chosen) = chosen {
            return Checkout::Granted(chosen.clone());
        }
        if self.warm.has_one_for(request)
            && let Ok(warm @ Checkout::Granted(_)) = self.open(request, &Claimant::Growth)
        {
            return warm;
        }
        self.watch_demand(&request.key);
        Checkout::Blocked(Shortage::Processes(request.key.clone().into()))
    }

    pub(super) fn add_work(&mut self, session: &Arc<Session<D>>, call: &Call) {
        self.check_still_answers(session);
        let group = session.key().and_then(|key| self.groups.get_mut(key));
        let demand = group.and_then(|group| group.demand.as_mut());
        session.workload.lock().add(call, demand.is_some());
        if let Some(demand) = demand {
            demand.count_served();
        }
    }

    /// Whether its group could do without it, and no caller will come back to it.
    pub(super) fn is_spare(&self, session: &Session<D>) -> bool {
        let oldest = || self.session(session.key()?);
        session.is_stateless_process()
            && oldest().is_some_and(|oldest| oldest.id != session.id)
            && !session.workload.lock().may_be_needed()
    }

    pub(super) fn idle_timeout_of_process(
        &self,
        session: &Session<D>,
        configured: Duration,
    ) -> IdleTimeout {
        let for_spares = configured.min(SPARE_IDLE_TIMEOUT);
        let server = &session.server;
        let siblings = self
            .all_sessions()
            .filter(|it| it.server.id() == server.id());
        let is_minimum = siblings.count() <= server.limits().warm;
        if is_minimum || session.workload.lock().may_be_needed() {
            IdleTimeout::NotFor(for_spares)
        } else if self.is_spare(session) {
            IdleTimeout::After(for_spares)
        } else {
            IdleTimeout::After(configured)
        }
    }
}

fn is_free<D: Dial>(process: &Session<D>) -> bool {
    process.is_open() && process.workload.lock().is_free()
}

/// The process that has the task or the earlier round that a request is about, if that still runs.
fn find_named<'a, D: Dial>(
    members: &'a [Arc<Session<D>>],
    pid: Option<u32>,
    call: Option<&Call>,
) -> Option<&'a Arc<Session<D>>> {
    match (pid, call.and_then(|call| call.continues)) {
        (Some(_), _) => members.iter().find(|it| it.pid() == pid),
        (None, Some(round)) => members.iter().find(|it| it.workload.lock().awaits(round)),
        (None, None) => None,
    }
}

/// The process that can take a call now, if any can.
fn find_able<'a, D: Dial>(
    members: &'a [Arc<Session<D>>],
    call: &Call,
) -> Option<&'a Arc<Session<D>>> {
    let server = &*members.first()?.server;
    let concurrency = server.concurrency()?;
    let max_calls = server.limits().max_calls;
    let may_grow = members.len() < max_processes(server);
    let has_room = |process: &Session<D>| process.usage.lock().calls < max_calls;
    let can_take_more = |process: &Session<D>, allows: &dyn Fn(Tool) -> bool| {
        let workload = process.workload.lock();
        let mut tools = workload.tools().map(|tool| concurrency.of(tool));
        let is_allowed = tools.all(|tool| allows(tool) && !(tool.asks && may_grow));
        is_allowed && !workload.is_suspect && process.is_open()
    };
    let with_room = || members.iter().filter(|it| has_room(it));
    let free = || with_room().find(|it| is_free(it));
    let overlapping = || with_room().find(|it| can_take_more(it, &|tool| tool.overlaps()));
    let pipelined = || {
        let mut answering = with_room().filter(|it| it.workload.lock().has_room_in_pipe());
        answering.find(|it| can_take_more(it, &|tool| tool.is_quick() || tool.overlaps()))
    };
    match concurrency.of(call.tool) {
        tool if tool.asks => free(),
        tool if tool.overlaps() => overlapping().or_else(pipelined),
        tool if tool.is_quick() => free().or_else(overlapping).or_else(pipelined),
        // It may block, and would then hold up the calls beside it.
        _ => free().or_else(overlapping),
    }
}
