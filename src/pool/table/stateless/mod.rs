//! Serves a stateless server's calls from the fewest processes that keep up.
//!
//! A call that has been written can't be moved, so it goes only to a process that is known to be
//! able to take it. That is one with no call, or one whose calls are all of tools that have been
//! seen to overlap. Any other call waits in the pool, where users take turns and where the next
//! free process gets it.
//!
//! While calls wait, the busy processes are pinged to learn whether they could take more. If the
//! queue still doesn't drain, the group grows. The oldest process is always preferred, so that the
//! others fall idle when they are no longer needed.

mod choice;
mod growth;
mod pings;

use std::sync::Arc;
use std::time::Duration;

use self::choice::Choice;
pub use self::growth::Demand;
use super::room::Claimant;
use super::{Checkout, Group, Table};
use crate::pool::queue::Shortage;
use crate::pool::session::IdleTimeout;
use crate::pool::{Call, Dial, LeaseKind, Session, SessionRequest};

/// For each instance and key, if the server has no `maxSessions`.
const DEFAULT_MAX_PROCESSES: usize = 8;

/// A process beyond the first is closed when it has been unused for this long.
const SPARE_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// By default, the processes that wait for a person don't count. A few open forms would otherwise
/// keep all other users from the tool.
fn max_processes<D: Dial>(server: &D, members: &[Arc<Session<D>>]) -> usize {
    let limits = server.limits();
    limits.max_sessions.unwrap_or_else(|| {
        let asking = members.iter().filter(|it| it.workload.lock().has_asked());
        DEFAULT_MAX_PROCESSES.max(limits.warm) + asking.count()
    })
}

impl<D: Dial> Table<D> {
    /// The key must have a group.
    pub(super) fn choose_process(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Checkout<D> {
        let Group { members, demand } = &self.groups[&request.key];
        let is_stunted = demand.as_ref().is_some_and(|demand| demand.is_stunted);
        let choice = Choice {
            members,
            may_grow: members.len() < max_processes(&*request.server, members) && !is_stunted,
        };
        let chosen = choice
            .having_task(request.task_home)
            .or_else(|| match kind {
                LeaseKind::Call(call) => choice.for_call(call),
                _ => choice.for_upkeep(),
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
        session.workload.lock().add(call);
        let group = session.key().and_then(|key| self.groups.get_mut(key));
        if let Some(demand) = group.and_then(|group| group.demand.as_mut()) {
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
