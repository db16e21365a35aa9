//! The pool's mutable state, all under one lock, and the rules for granting a lease.

use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use tokio::time::Instant;
use tracing::Instrument;

use super::eviction::{self, Claimant};
use super::queue::{QueuedRequest, Queues, Shortage};
use super::warm::WarmSessions;
use super::{Dial, Holder, LeaseKind, Pool, PoolLimits, Session, SessionRequest};
use crate::caller::Owner;
use crate::scope::SessionKey;
use crate::telemetry::metrics::Eviction;
use crate::wire::Failure;

pub struct Table<D: Dial> {
    pub limits: PoolLimits,
    pub warm: WarmSessions<D>,
    pub queues: Queues<D>,
    /// The sessions that belong to a scope.
    sessions: HashMap<SessionKey, Arc<Session<D>>>,
    /// How many of those have a lease, so that a pool with none to evict is known without a scan.
    busy: usize,
    calls_by_user: HashMap<Owner, usize>,
    pool: Weak<Pool<D>>,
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
            sessions: HashMap::default(),
            busy: 0,
            calls_by_user: HashMap::default(),
            pool,
        }
    }

    pub fn all_sessions(&self) -> impl Iterator<Item = &Arc<Session<D>>> + Clone {
        self.sessions.values().chain(&self.warm.sessions)
    }

    pub fn session(&self, key: &SessionKey) -> Option<&Arc<Session<D>>> {
        self.sessions.get(key)
    }

    fn is_full(&self) -> bool {
        self.sessions.len() + self.warm.sessions.len() >= self.limits.max_sessions
    }

    fn sessions_of(&self, server: &D) -> impl Iterator<Item = &Arc<Session<D>>> + Clone {
        let id = server.server_id();
        self.all_sessions()
            .filter(move |session| session.server.server_id() == id)
    }

    fn is_server_full(&self, server: &D) -> bool {
        let limit = server.limits().max_sessions;
        limit.is_some_and(|limit| self.sessions_of(server).count() >= limit)
    }

    /// Tries to count a new lease on the key's session, and starts that session if there is none.
    pub fn check_out(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
    ) -> Result<Checkout<D>, Failure> {
        if let (LeaseKind::Call(user), Some(limit)) = (kind, self.limits.calls_per_user)
            && self.calls_by_user.get(user) >= Some(&limit)
        {
            return Ok(Checkout::Blocked(Shortage::UserCalls(user.clone())));
        }
        let session = match self.sessions.get(&request.key).cloned() {
            Some(session) if !session.is_lost() => session,
            lost => {
                if let Some(session) = lost {
                    self.remove(&session, Some(Eviction::Disconnected));
                }
                match self.open(request, kind)? {
                    Checkout::Granted(session) => session,
                    blocked => return Ok(blocked),
                }
            }
        };
        let mut usage = session.usage.lock();
        if let LeaseKind::Call(user) = kind {
            if usage.calls >= request.server.limits().max_calls {
                return Ok(Checkout::Blocked(Shortage::SessionCalls(session.id)));
            }
            usage.calls += 1;
            *self.calls_by_user.entry(user.clone()).or_default() += 1;
        }
        self.busy += usize::from(usage.leases == 0);
        usage.leases += 1;
        drop(usage);
        Ok(Checkout::Granted(session))
    }

    /// Gives a key a session: a warm one, or else a new one, for which it may evict another.
    fn open(
        &mut self,
        request: &SessionRequest<D>,
        kind: &LeaseKind,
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
        let claimant = Claimant::new(&**server, key, kind);
        if let Err(shortage) = self.make_room_for_user(request, &claimant) {
            return Ok(Checkout::Blocked(shortage));
        }
        let session = match self.warm.take(request) {
            Some(session) => session,
            None => {
                if let Err(shortage) = self.make_room(server, &claimant) {
                    return Ok(Checkout::Blocked(shortage));
                }
                self.warm.count_miss(request);
                self.start(server, Some(request))?
            }
        };
        self.sessions.insert(key.clone(), session.clone());
        Ok(Checkout::Granted(session))
    }

    fn make_room_for_user(
        &mut self,
        request: &SessionRequest<D>,
        claimant: &Claimant,
    ) -> Result<(), Shortage> {
        let is_counted = !request.server.serves_everyone(&request.key);
        let Some(limit) = self.limits.sessions_per_user.filter(|_| is_counted) else {
            return Ok(());
        };
        let owner = request.key.scope.owner();
        loop {
            let own = self.sessions.iter().filter(|(key, session)| {
                key.scope.owner() == owner && !session.server.serves_everyone(key)
            });
            let own = own.map(|(_, session)| session);
            if own.clone().count() < limit {
                return Ok(());
            }
            let victim = eviction::choose(own, claimant);
            let victim = victim.ok_or_else(|| Shortage::UserSessions(owner.clone()))?;
            self.remove(&victim, Some(Eviction::Capacity));
        }
    }

    fn make_room(&mut self, server: &D, claimant: &Claimant) -> Result<(), Shortage> {
        while self.is_server_full(server) {
            let victim = eviction::choose(self.sessions_of(server), claimant);
            let victim = victim.ok_or(Shortage::ServerSessions(server.server_id()))?;
            self.remove(&victim, Some(Eviction::Capacity));
        }
        while self.is_full() {
            if !self.has_idle_session() {
                return Err(Shortage::Sessions);
            }
            let victim = eviction::choose(self.all_sessions(), claimant);
            let victim = victim.ok_or(Shortage::Sessions)?;
            self.remove(&victim, Some(Eviction::Capacity));
        }
        Ok(())
    }

    fn has_idle_session(&self) -> bool {
        self.busy < self.sessions.len() || !self.warm.sessions.is_empty()
    }

    /// Evicts idle sessions until lowered limits are met, or no idle session is left.
    pub fn shrink_to_limits(&mut self, servers: &[Arc<D>]) {
        for server in servers {
            while let Some(limit) = server.limits().max_sessions
                && self.sessions_of(server).count() > limit
                && let Some(victim) =
                    eviction::choose(self.sessions_of(server), &Claimant::Everyone)
            {
                self.remove(&victim, Some(Eviction::Capacity));
            }
        }
        while self.all_sessions().count() > self.limits.max_sessions
            && let Some(victim) = eviction::choose(self.all_sessions(), &Claimant::Everyone)
        {
            self.remove(&victim, Some(Eviction::Capacity));
        }
    }

    /// Starts a session's task. The caller puts the session in the table.
    fn start(
        &self,
        server: &Arc<D>,
        request: Option<&SessionRequest<D>>,
    ) -> Result<Arc<Session<D>>, Failure> {
        let pool = self.pool.upgrade().filter(|it| !it.shutdown.is_cancelled());
        let pool = pool.ok_or_else(|| Failure::unavailable("the proxy is shutting down"))?;
        let key = Arc::new(request.map_or_else(OnceLock::new, |it| it.key.clone().into()));
        let launch = request.map(|it| it.launch.clone());
        let session = Session::new(server.clone(), key, pool.shutdown.child_token());
        server.metrics().sessions.inc();
        server.session_added();
        let task = session.clone().run(pool.clone(), launch);
        pool.tasks.spawn(task.instrument(session.log_span()));
        Ok(session)
    }

    /// Brings each server's warm sessions to their number, as far as there is free room. Returns
    /// false if some are still missing.
    pub fn replenish_warm_sessions(&mut self) -> bool {
        for surplus in self.warm.surplus() {
            self.remove(&surplus, Some(Eviction::Config));
        }
        for server in self.warm.missing() {
            if !self.is_full()
                && !self.is_server_full(&server)
                && server.check(None).is_ok()
                && let Ok(session) = self.start(&server, None)
            {
                self.warm.sessions.push(session);
            }
        }
        self.warm.missing().is_empty()
    }

    /// Ends a lease.
    pub fn release(&mut self, session: &Session<D>, kind: &LeaseKind) {
        let mut usage = session.usage.lock();
        usage.leases -= 1;
        usage.last_used = Instant::now();
        if let LeaseKind::Call(user) = kind {
            usage.calls -= 1;
            match self.calls_by_user.get_mut(user) {
                Some(calls) if *calls > 1 => *calls -= 1,
                _ => drop(self.calls_by_user.remove(user)),
            }
            self.queues.call_ended(session.id, user);
        }
        if usage.has_expired && usage.calls == 0 {
            // The session's task retires it.
            session.wake();
        }
        if usage.leases > 0 {
            return;
        }
        if !usage.is_in_table {
            // The session was evicted, and its task is waiting for the last lease to end.
            return session.wake();
        }
        self.busy -= 1;
        let has_expired = usage.has_expired;
        drop(usage);
        if has_expired {
            self.remove(session, Some(Eviction::Lifetime));
        }
        self.queues.session_freed(session);
    }

    /// Takes a session out of the table, unless it is already out. The session's own task closes it
    /// when its calls have finished.
    pub fn remove(&mut self, session: &Session<D>, reason: Option<Eviction>) {
        let mut usage = session.usage.lock();
        if !std::mem::take(&mut usage.is_in_table) {
            return;
        }
        self.busy -= usize::from(usage.leases > 0);
        drop(usage);
        match session.key() {
            Some(key) => drop(self.sessions.remove(key)),
            None => self.warm.sessions.retain(|warm| warm.id != session.id),
        }
        session.report_removal(reason);
        session.evicted.cancel();
        self.queues.session_freed(session);
        self.warm.request_replenishing();

        // A remote server that has lost one session has probably restarted, and lost them all.
        if reason == Some(Eviction::Disconnected) && !session.server.starts_processes() {
            let stale: Vec<_> = self.warm.of(&session.server).cloned().collect();
            for warm in stale {
                self.remove(&warm, reason);
            }
        }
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
        self.busy == 0 && self.calls_by_user.is_empty() && self.queues.is_empty()
    }
}
