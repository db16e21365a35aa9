//! The pool's mutable state, all under one lock, and the rules for granting a lease.

mod room;
mod stateless;
mod warm;

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use tokio::time::Instant;
use tracing::Instrument;

use self::room::Claimant;
pub use self::room::MemoryUse;
use self::stateless::Demand;
use self::warm::WarmSessions;
use super::queue::{QueuedRequest, Queues, Shortage};
use super::session::{IdleTimeout, Usage};
use super::{Call, Dial, Holder, LeaseKind, Pool, PoolLimits, Poolable, Session, SessionRequest};
use crate::fairness::Tally;
use crate::scope::{Scope, SessionKey};
use crate::telemetry::id::SessionId;
use crate::telemetry::metrics::Eviction;
use crate::wire::Failure;

pub struct Table<D: Dial> {
    pub limits: PoolLimits,
    pub warm: WarmSessions<D>,
    pub queues: Queues<D>,
    /// The sessions that have a key.
    groups: HashMap<SessionKey, Group<D>>,
    /// The processes that have left the table, and have yet to end.
    leaving: Vec<Arc<Session<D>>>,
    /// `None` until it has been measured.
    pub memory: Option<MemoryUse>,
    /// How many sessions take a place, and how many of those have a lease. So a pool with none to
    /// evict is known without a scan.
    pub places: usize,
    busy_places: usize,
    calls: Tally,
    /// For the calls that have a scope of their own.
    calls_by_scope: HashMap<(SessionId, Arc<Scope>), usize>,
    pool: Weak<Pool<D>>,
}

/// The sessions of one key. Only a stateless server has more than one.
struct Group<D: Dial> {
    /// Oldest first, and never empty.
    members: Vec<Arc<Session<D>>>,
    /// Set while calls wait for a member.
    demand: Option<Box<Demand>>,
}

/// The result of one attempt to lease a session without waiting.
pub enum Checkout<D: Dial> {
    Granted(Arc<Session<D>>),
    Blocked(Shortage),
}

impl<D: Dial> Table<D> {
    pub fn new(pool: Weak<Pool<D>>, limits: PoolLimits) -> Self {
        Self {
            limits,
            warm: WarmSessions::default(),
            queues: Queues::default(),
            groups: HashMap::default(),
            leaving: Vec::new(),
            memory: None,
            places: 0,
            busy_places: 0,
            calls: Tally::default(),
            calls_by_scope: HashMap::default(),
            pool,
        }
    }

    pub fn all_sessions(&self) -> impl Iterator<Item = &Arc<Session<D>>> + Clone {
        let members = self.groups.values().flat_map(|group| &group.members);
        members.chain(&self.warm.sessions)
    }

    pub fn is_closing_on_request(&self) -> bool {
        self.leaving.iter().any(|it| it.aborted.is_cancelled())
    }

    /// The oldest, if the key has several.
    pub fn session(&self, key: &SessionKey) -> Option<&Arc<Session<D>>> {
        self.groups.get(key)?.members.first()
    }

    /// Tries to count a new lease on one of the key's sessions, and starts one if there is none.
    pub fn check_out(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Result<Checkout<D>, Failure> {
        if let LeaseKind::Call(call) = kind
            && let Some(shortage) = self.shortage_for_caller(call)
        {
            return Ok(Checkout::Blocked(shortage));
        }
        let session = match self.find_or_open(request, kind)? {
            Checkout::Granted(session) => session,
            blocked => return Ok(blocked),
        };
        if let LeaseKind::Call(call) = kind
            && self.calls_beside(call, &session) >= request.server.limits().max_calls
        {
            let shortage = Shortage::SessionCalls(session.id, call.scope.clone());
            return Ok(Checkout::Blocked(shortage));
        }
        self.count_lease(&session, kind);
        Ok(Checkout::Granted(session))
    }

    fn shortage_for_caller(&self, Call { owner, .. }: &Call) -> Option<Shortage> {
        let is_reached = |limit: Option<usize>, held| limit.is_some_and(|limit| held >= limit);
        let per_tenant = owner.tenant.as_ref().and(self.limits.per_tenant.max_calls);
        if is_reached(self.limits.per_user.max_calls, self.calls.of_user(owner)) {
            Some(Shortage::UserCalls(owner.clone()))
        } else if is_reached(per_tenant, self.calls.of_tenant(&owner.tenant)) {
            Some(Shortage::TenantCalls(owner.tenant.clone()))
        } else {
            None
        }
    }

    /// The calls that count with this one under `maxConcurrentCalls`.
    fn calls_beside(&self, call: &Call, session: &Session<D>) -> usize {
        match call.scope.clone() {
            Some(scope) => *self.calls_by_scope.get(&(session.id, scope)).unwrap_or(&0),
            None => session.usage.lock().calls,
        }
    }

    fn find_or_open(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Result<Checkout<D>, Failure> {
        while let Some(Group { members, .. }) = self.groups.get(&request.key) {
            if let Some(lost) = members.iter().find(|it| it.is_lost()).cloned() {
                self.remove(&lost, Some(Eviction::Disconnected));
            } else if members[0].is_stateless_process() {
                return Ok(self.choose_process(request, kind));
            } else {
                return Ok(Checkout::Granted(members[0].clone()));
            }
        }
        self.open(request, &Claimant::new(request, kind))
    }

    /// Gives a key a session: a warm one, or else a new one, for which it may evict another.
    fn open(
        &mut self,
        request: &SessionRequest<D>,
        claimant: &Claimant,
    ) -> Result<Checkout<D>, Failure> {
        let SessionRequest { server, key, .. } = request;
        if request.holders.iter().any(Holder::has_left) {
            return Err(Failure::unavailable("its client or profile is gone"));
        }
        // A warm session is already running, so no cool-off of the server's bears on it.
        let checked = server.check(Some(key));
        if !self.warm.has_one_for(request) {
            checked?;
        }
        if let Err(shortage) = self.make_room_for_owner(request, claimant) {
            return Ok(Checkout::Blocked(shortage));
        }
        let session = match self.warm.take(request) {
            Some(session) => session,
            None => {
                if let Err(shortage) = self.make_room(request, claimant) {
                    return Ok(Checkout::Blocked(shortage));
                }
                self.warm.count_miss(request);
                self.start(server, Some(request))?
            }
        };
        let group = self.groups.entry(key.clone()).or_insert_with(|| Group {
            members: Vec::with_capacity(1),
            demand: None,
        });
        group.members.push(session.clone());
        Ok(Checkout::Granted(session))
    }

    /// Starts a session's task. The caller puts the session in the table.
    fn start(
        &mut self,
        server: &Arc<D>,
        request: Option<&SessionRequest<D>>,
    ) -> Result<Arc<Session<D>>, Failure> {
        let pool = self.pool.upgrade().filter(|it| !it.shutdown.is_cancelled());
        let pool = pool.ok_or_else(|| Failure::unavailable("the proxy is shutting down"))?;
        let key = Arc::new(request.map_or_else(OnceLock::new, |it| it.key.clone().into()));
        let launch = request.map(|it| it.launch.clone());
        let session = Session::new(server.clone(), key, pool.shutdown.child_token());
        self.change_usage(&session, |usage| usage.is_in_table = true);
        server.session_added();
        let task = session.clone().run(pool.clone(), launch);
        pool.tasks.spawn(task.instrument(session.log_span()));
        Ok(session)
    }

    /// Changes how a session is used, and keeps the counts of places in line with it.
    fn change_usage<T>(&mut self, session: &Session<D>, change: impl FnOnce(&mut Usage) -> T) -> T {
        let counts = |usage: &Usage| {
            let has_place = usage.is_in_table && usage.takes_place;
            [has_place, has_place && usage.leases > 0].map(usize::from)
        };
        let usage = &mut *session.usage.lock();
        let [had_place, was_busy] = counts(usage);
        let output = change(usage);
        let [has_place, is_busy] = counts(usage);
        self.busy_places = self.busy_places + is_busy - was_busy;
        if has_place != had_place {
            self.places = self.places + has_place - had_place;
            let sessions = &session.server.metrics().sessions;
            sessions.add(has_place as i64 - had_place as i64);
        }
        output
    }

    /// Only the handshake shows for certain whether a remote server holds a session.
    pub fn opened(&mut self, session: &Session<D>, connection: &D::Connection) {
        self.change_usage(session, |it| it.takes_place = !connection.is_sessionless());
        self.queues.session_freed(session);
    }

    pub fn closed(&mut self, session: &Session<D>) {
        self.leaving.retain(|other| other.id != session.id);
        session.set_memory(None);
    }

    pub fn idle_timeout(&self, session: &Session<D>) -> IdleTimeout {
        let connection = session.live_connection().map(Arc::as_ref);
        let configured = session.server.idle_timeout(session.key(), connection);
        match session.key() {
            None => IdleTimeout::NotFor(configured),
            Some(_) if session.is_stateless_process() => {
                self.idle_timeout_of_process(session, configured)
            }
            Some(_) => IdleTimeout::After(configured),
        }
    }

    pub fn count_lease(&mut self, session: &Arc<Session<D>>, kind: &LeaseKind) {
        self.change_usage(session, |usage| {
            usage.leases += 1;
            usage.calls += usize::from(matches!(kind, LeaseKind::Call(_)));
            usage.tasks += usize::from(matches!(kind, LeaseKind::Task));
        });
        let LeaseKind::Call(call) = kind else { return };
        self.calls.add(&call.owner);
        if let Some(scope) = call.scope.clone() {
            *self.calls_by_scope.entry((session.id, scope)).or_default() += 1;
        }
        if session.is_stateless_process() {
            self.add_work(session, call);
        }
    }

    /// Ends a lease.
    pub fn release(&mut self, session: &Session<D>, kind: &LeaseKind) {
        let (is_idle, is_in_table) = self.change_usage(session, |usage| {
            usage.leases -= 1;
            usage.calls -= usize::from(matches!(kind, LeaseKind::Call(_)));
            usage.tasks -= usize::from(matches!(kind, LeaseKind::Task));
            usage.last_used = Instant::now();
            (usage.leases == 0, usage.is_in_table)
        });
        if let Some(reason) = session.must_go() {
            self.remove(session, Some(reason));
        }
        // First, so that a busy stateless server's next call doesn't keep a newcomer from its room.
        if is_idle {
            self.queues.session_freed(session);
        }
        if let LeaseKind::Call(call) = kind {
            self.end_call(session, call);
        }
        if is_idle && !is_in_table {
            // The session was evicted, and its task is waiting for the last lease to end.
            session.wake();
        }
    }

    fn end_call(&mut self, session: &Session<D>, call: &Call) {
        self.calls.remove(&call.owner);
        if let Some(scope) = call.scope.clone()
            && let Entry::Occupied(mut calls) = self.calls_by_scope.entry((session.id, scope))
        {
            *calls.get_mut() -= 1;
            if *calls.get() == 0 {
                calls.remove();
            }
        }
        if session.is_stateless_process() && session.workload.lock().remove(call) {
            session.request_probe();
        }
        self.queues.call_ended(session, call);
    }

    /// Takes a session out of the table, unless it is already out. The session's own task closes it
    /// when its calls have finished.
    pub fn remove(&mut self, session: &Session<D>, reason: Option<Eviction>) {
        if !self.change_usage(session, |usage| std::mem::take(&mut usage.is_in_table)) {
            return;
        }
        let removed = self.take_out(session);
        self.leaving.extend(removed.filter(|it| it.pid().is_some()));
        session.report_removal(reason);
        session.evicted.cancel();
        self.queues.session_removed(session);
        self.warm.request_replenishing();

        // A remote server that has lost one session has probably restarted, and lost them all.
        if reason == Some(Eviction::Disconnected) && !session.server.starts_processes() {
            let stale: Vec<_> = self.warm.of(&session.server).cloned().collect();
            for warm in stale {
                self.remove(&warm, reason);
            }
        }
    }

    fn take_out(&mut self, session: &Session<D>) -> Option<Arc<Session<D>>> {
        let is_it = |other: &mut Arc<Session<D>>| other.id == session.id;
        let Some(key) = session.key() else {
            return self.warm.sessions.extract_if(.., is_it).next();
        };
        let members = &mut self.groups.get_mut(key)?.members;
        let removed = members.extract_if(.., is_it).next();
        if members.is_empty() {
            self.groups.remove(key);
        }
        removed
    }

    pub fn enqueue(
        &mut self,
        shortage: Shortage,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Box<QueuedRequest<D>> {
        let timeout = self.limits.queue_timeout;
        self.queues.enter(shortage, request, kind, timeout)
    }

    /// Hands what has been freed to those who wait for it, one user after another.
    pub fn serve_waiters(&mut self) {
        while let Some(shortage) = self.queues.next_to_recheck() {
            self.serve_queue(&shortage);
        }
    }

    fn serve_queue(&mut self, shortage: &Shortage) {
        let mut skipped = 0;
        while let Some(request) = self.queues.peek(shortage, skipped) {
            let result = match self.check_out(&request.session, &request.kind) {
                Ok(Checkout::Granted(session)) => Ok(session),
                Err(failure) => Err(failure),
                Ok(Checkout::Blocked(other)) if other != *shortage => {
                    self.queues.move_on(shortage, skipped, other);
                    continue;
                }
                // The next user may have a claim to an idle session that this one hasn't.
                Ok(Checkout::Blocked(_))
                    if shortage.is_of_sessions() && self.has_idle_session() =>
                {
                    skipped += 1;
                    continue;
                }
                Ok(Checkout::Blocked(_)) => return,
            };
            self.queues.answer(shortage, skipped, result);
        }
    }

    #[cfg(test)]
    pub fn is_unused(&self) -> bool {
        self.busy_places == 0 && self.calls.total() == 0 && self.queues.is_empty()
    }
}
