//! Keeps the proxy with its servers under `maxMemoryBytes`.
//!
//! A measurement is always a little old. So the pool reckons with what it has done since: a session
//! that has been evicted counts as gone, and one that is starting counts as its server's smallest.

use std::sync::Arc;

use super::Claimant;
use crate::platform::process;
use crate::platform::usage::ProcessTree;
use crate::pool::queue::Shortage;
use crate::pool::table::Table;
use crate::pool::{Dial, Session};
use crate::telemetry::metrics::Eviction;

/// What a process counts as while none of its server's has been measured.
const UNKNOWN_SIZE: u64 = 32 << 20;

/// The memory of the proxy with its servers, as it was last measured.
#[derive(Clone, Copy)]
pub struct MemoryUse {
    pub used: u64,
    pub limit: Option<u64>,
    /// The part of `used` that was in no session.
    rest: u64,
}

/// One measurement.
pub struct Sample<D: Dial> {
    pub used: u64,
    /// The part of `used` that the kernel would take back before it kills.
    pub reclaimable: u64,
    pub limit: Option<u64>,
    pub sessions: Vec<(Arc<Session<D>>, ProcessTree)>,
}

/// From here on memory is short. The rest of the limit is for the running servers to grow into.
pub fn threshold(limit: u64) -> u64 {
    limit / 10 * 9
}

impl<D: Dial> Table<D> {
    /// With those that have left the table.
    pub(super) fn processes(&self) -> impl Iterator<Item = &Arc<Session<D>>> {
        self.counted_for(&Shortage::Memory).chain(&self.leaving)
    }

    fn size_of_new(&self, server: &D) -> u64 {
        let own = self
            .processes()
            .filter(|it| it.server.server_id() == server.server_id());
        let sizes = own.filter_map(|it| it.usage.lock().memory);
        sizes.min().unwrap_or(UNKNOWN_SIZE)
    }

    /// Whether `more` bytes would make memory short.
    fn would_be_short(&self, more: impl FnOnce() -> u64) -> bool {
        let Some((limit, rest)) = self.memory.and_then(|it| Some((it.limit?, it.rest))) else {
            return false;
        };
        let mut sizes_of_new = foldhash::HashMap::default();
        let mut expected = rest + more();
        for session in self.processes().filter(|it| !has_only_to_exit(it)) {
            let measured = session.usage.lock().memory;
            expected += measured.unwrap_or_else(|| {
                let size = sizes_of_new.entry(session.server.server_id());
                *size.or_insert_with(|| self.size_of_new(&session.server))
            });
        }
        expected > threshold(limit)
    }

    pub(super) fn is_short_of_memory(&self) -> bool {
        self.would_be_short(|| 0) || self.queues.len(&Shortage::Memory) > 0
    }

    /// One process may always run, since waiting would free nothing.
    pub(super) fn has_memory_for(&self, server: &D) -> bool {
        !server.starts_processes()
            || !self.would_be_short(|| self.size_of_new(server))
            || self.counted_for(&Shortage::Memory).next().is_none()
    }

    pub(super) fn make_room_in_memory(
        &mut self,
        server: &D,
        claimant: &Claimant,
    ) -> Result<(), Shortage> {
        while !self.has_memory_for(server) {
            self.evict_for_memory(claimant).ok_or(Shortage::Memory)?;
        }
        Ok(())
    }

    /// A session that holds no state goes first, since that costs only a start.
    fn evict_for_memory(&mut self, claimant: &Claimant) -> Option<()> {
        let processes = self.counted_for(&Shortage::Memory);
        let holds_nothing = |it: &&Arc<Session<D>>| it.is_stateless_process() || it.key().is_none();
        let claim_to_stateless = match claimant {
            Claimant::Growth | Claimant::Nobody => claimant,
            _ => &Claimant::Everyone,
        };
        let stateless =
            self.choose_victim(processes.clone().filter(holds_nothing), claim_to_stateless);
        let victim = stateless.or_else(|| self.choose_victim(processes, claimant))?;
        self.remove(&victim, Some(Eviction::Memory));
        Some(())
    }

    /// Acts on a measurement. Returns whether it has killed any process.
    pub(super) fn take_sample(&mut self, mut sample: Sample<D>) -> bool {
        let is_gone = |it: &Session<D>| {
            let is_in_table = it.usage.lock().is_in_table;
            !is_in_table && self.leaving.iter().all(|other| other.id != it.id)
        };
        let in_sessions = sample.sessions.iter().map(|(_, tree)| tree.bytes).sum();
        sample.sessions.retain(|(session, _)| !is_gone(session));
        self.memory = Some(MemoryUse {
            used: sample.used,
            limit: sample.limit,
            rest: sample.used.saturating_sub(in_sessions),
        });
        let exiting = sample
            .sessions
            .iter()
            .filter(|(it, _)| has_only_to_exit(it));
        let exiting: Vec<_> = exiting.map(|(_, tree)| tree).collect();

        for (session, tree) in &sample.sessions {
            session.set_memory(Some(tree.bytes));
            self.check_own_limit(session, tree.bytes);
        }
        while self.would_be_short(|| 0) && self.evict_for_memory(&Claimant::Everyone).is_some() {}
        self.queues.recheck(Shortage::Memory);

        let pinned = sample.used.saturating_sub(sample.reclaimable);
        let excess = sample.limit.map_or(0, |limit| pinned.saturating_sub(limit));
        if excess == 0 {
            return false;
        }
        exiting.iter().copied().for_each(kill);
        self.kill_largest(&sample.sessions, excess) || !exiting.is_empty()
    }

    /// A session that has never been called would only be replaced by one that is as large.
    fn check_own_limit(&mut self, session: &Session<D>, bytes: u64) {
        let limit = session.server.limits().max_memory;
        if limit.is_some_and(|limit| bytes > limit) && session.has_answered_a_call() {
            session.usage.lock().is_due = Some(Eviction::Memory);
        }
        if let Some(reason) = session.must_go() {
            self.remove(session, Some(reason));
        }
    }

    /// The last resort, for which the kernel's own would be to end the proxy with all its servers.
    /// It is not taken if those that are exiting free enough, or if all servers together wouldn't.
    fn kill_largest(&mut self, sessions: &[(Arc<Session<D>>, ProcessTree)], excess: u64) -> bool {
        let (exiting, running): (Vec<_>, Vec<_>) =
            sessions.iter().partition(|(it, _)| has_only_to_exit(it));
        let total =
            |part: &[&(_, ProcessTree)]| part.iter().map(|(_, tree)| tree.bytes).sum::<u64>();
        let missing = excess.saturating_sub(total(&exiting));
        let is_worth_it = (1..=total(&running)).contains(&missing);
        let largest = running.into_iter().max_by_key(|(_, tree)| tree.bytes);
        let Some((session, tree)) = largest.filter(|_| is_worth_it) else {
            return false;
        };
        let (server, bytes) = (&session.server.metrics().name, tree.bytes);
        tracing::warn!(
            server,
            pid = session.pid(),
            bytes,
            "killing the largest server, since maxMemoryBytes is exceeded"
        );
        self.remove(session, Some(Eviction::Memory));
        kill(tree);
        true
    }
}

fn has_only_to_exit<D: Dial>(session: &Session<D>) -> bool {
    let usage = session.usage.lock();
    !usage.is_in_table && usage.leases == 0
}

fn kill(tree: &ProcessTree) {
    tree.pids.iter().copied().for_each(process::kill);
}
