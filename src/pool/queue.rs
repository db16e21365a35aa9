//! The requests that wait for room. Each limit that is reached has a queue of its own, so that
//! those who wait for one server cost the others nothing.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Call, Dial, LeaseKind, Pool, Session, SessionId, SessionRequest};
use crate::caller::{Owner, Tenant};
use crate::fairness::FairQueue;
use crate::scope::{Scope, SessionKey};
use crate::telemetry::metrics::Phase;
use crate::wire::{Failure, FailureCode};

/// How long a caller that found no room is told to wait before it tries again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The limit that a request has run into.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Shortage {
    /// Holds the call's own scope, if it has one.
    SessionCalls(SessionId, Option<Arc<Scope>>),
    UserCalls(Owner),
    TenantCalls(Tenant),
    /// None of a stateless server's processes is known to be free.
    Processes(Box<SessionKey>),
    UserSessions(Owner),
    TenantSessions(Tenant),
    /// Holds the server's id.
    ServerSessions(u64),
    Sessions,
    Memory,
}

impl Shortage {
    /// Whether it eases when a session gives way.
    pub fn is_of_sessions(&self) -> bool {
        !matches!(
            self,
            Self::SessionCalls(..) | Self::UserCalls(_) | Self::TenantCalls(_) | Self::Processes(_)
        )
    }

    pub fn failure(&self, waited: Option<Duration>) -> Failure {
        let setting = match self {
            Self::SessionCalls(..) => "maxConcurrentCalls",
            Self::UserCalls(_) => "perUser.maxCalls",
            Self::TenantCalls(_) => "perTenant.maxCalls",
            Self::Processes(_) => "maxSessions for one more process, and none became free",
            Self::UserSessions(_) => "perUser.maxSessions",
            Self::TenantSessions(_) => "perTenant.maxSessions",
            Self::ServerSessions(_) => "the server's maxSessions",
            Self::Sessions => "maxSessions",
            Self::Memory => "maxMemoryBytes",
        };
        let mut cause = format!("there was no room under {setting}");
        if let Some(waited) = waited {
            cause += &format!(" within {}", humantime::format_duration(waited));
        }
        Failure::not_sent(FailureCode::Overloaded, cause).retry_after(RETRY_AFTER)
    }
}

/// A request for a lease.
pub struct Request<D: Dial> {
    pub session: SessionRequest<D>,
    pub kind: LeaseKind,
    /// The queue that it was last put in.
    shortage: Mutex<Shortage>,
}

impl<D: Dial> Request<D> {
    fn owner(&self) -> Owner {
        match &self.kind {
            LeaseKind::Call(call) => call.owner.clone(),
            _ => self.session.key.scope.owner(),
        }
    }
}

/// A session on which the waiter's lease is already counted, or the reason why there is none.
type Answer<D> = Result<Arc<Session<D>>, Failure>;

struct Waiter<D: Dial> {
    request: Arc<Request<D>>,
    answer: oneshot::Sender<Answer<D>>,
}

pub struct Queues<D: Dial> {
    /// No queue is empty.
    queues: HashMap<Shortage, FairQueue<Waiter<D>>>,
    /// The shortages that may have eased since their queues were last served.
    to_recheck: VecDeque<Shortage>,
}

impl<D: Dial> Default for Queues<D> {
    fn default() -> Self {
        Self {
            queues: HashMap::new(),
            to_recheck: VecDeque::new(),
        }
    }
}

impl<D: Dial> Queues<D> {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn len(&self, shortage: &Shortage) -> usize {
        self.queues.get(shortage).map_or(0, FairQueue::len)
    }

    pub fn enter(
        &mut self,
        shortage: Shortage,
        session: &SessionRequest<D>,
        kind: &LeaseKind,
        timeout: Duration,
    ) -> Box<QueuedRequest<D>> {
        let request = Arc::new(Request {
            session: session.clone(),
            kind: kind.clone(),
            shortage: shortage.clone().into(),
        });
        let (sender, answer) = oneshot::channel();
        let waiter = Waiter {
            request: request.clone(),
            answer: sender,
        };
        self.push(shortage, waiter);
        Box::new(QueuedRequest {
            request,
            answer,
            timeout,
        })
    }

    fn push(&mut self, shortage: Shortage, waiter: Waiter<D>) {
        waiter.request.shortage.lock().clone_from(&shortage);
        let queue = self.queues.entry(shortage).or_default();
        queue.push(waiter.request.owner(), waiter);
    }

    /// Changes one queue, and drops it if that has emptied it.
    fn edit<T: Default>(
        &mut self,
        shortage: &Shortage,
        change: impl FnOnce(&mut FairQueue<Waiter<D>>) -> T,
    ) -> T {
        let Some(queue) = self.queues.get_mut(shortage) else {
            return T::default();
        };
        let output = change(queue);
        if queue.is_empty() {
            self.queues.remove(shortage);
        }
        output
    }

    /// The request whose turn it is, once the first `skipped` users have been passed over.
    pub fn peek(&self, shortage: &Shortage, skipped: usize) -> Option<Arc<Request<D>>> {
        Some(self.queues.get(shortage)?.peek(skipped)?.request.clone())
    }

    /// Moves the request that `peek` shows to the queue of the next limit that it has run into.
    pub fn move_on(&mut self, shortage: &Shortage, skipped: usize, next: Shortage) {
        if let Some(waiter) = self.edit(shortage, |queue| queue.pop_after(skipped)) {
            self.push(next, waiter);
        }
    }

    /// Ends the wait of the request that `peek` shows.
    pub fn answer(&mut self, shortage: &Shortage, skipped: usize, answer: Answer<D>) {
        let Some(waiter) = self.edit(shortage, |queue| queue.pop_after(skipped)) else {
            return;
        };
        // Those who waited for the same session to be opened now wait only for a turn on it.
        if let (Ok(session), true) = (&answer, shortage.is_of_sessions()) {
            let is_alike =
                |other: &Waiter<D>| other.request.session.key == waiter.request.session.key;
            for other in self.edit(shortage, |queue| queue.extract(is_alike)) {
                self.push(Shortage::SessionCalls(session.id, None), other);
            }
            self.recheck(Shortage::SessionCalls(session.id, None));
        }
        // A waiter leaves its queue before it drops its receiver, so this can't fail.
        let _ = waiter.answer.send(answer);
    }

    /// Takes a request out of its queue. Returns what it was waiting for, if it still was.
    fn leave(&mut self, request: &Arc<Request<D>>) -> Option<Shortage> {
        let is_own = |waiter: &Waiter<D>| Arc::ptr_eq(&waiter.request, request);
        let shortage = request.shortage.lock().clone();
        self.edit(&shortage, |queue| queue.remove(&request.owner(), is_own))?;
        Some(shortage)
    }

    pub fn call_ended(&mut self, session: &Session<D>, call: &Call) {
        if !self.is_empty() {
            self.recheck(Shortage::SessionCalls(session.id, call.scope.clone()));
            self.recheck_processes(session);
            self.recheck(Shortage::UserCalls(call.owner.clone()));
            self.recheck(Shortage::TenantCalls(call.owner.tenant.clone()));
        }
    }

    /// Notes that a session has become idle, has opened, or has left the table.
    pub fn session_freed(&mut self, session: &Session<D>) {
        if !self.is_empty() {
            let owner = session.owner();
            self.recheck(Shortage::SessionCalls(session.id, None));
            self.recheck(Shortage::Sessions);
            self.recheck(Shortage::Memory);
            self.recheck(Shortage::ServerSessions(session.server.server_id()));
            self.recheck(Shortage::TenantSessions(owner.tenant.clone()));
            self.recheck(Shortage::UserSessions(owner));
            self.recheck_processes(session);
        }
    }

    pub fn session_removed(&mut self, session: &Session<D>) {
        let is_of_a_scope =
            |it: &&Shortage| matches!(it, Shortage::SessionCalls(id, Some(_)) if *id == session.id);
        self.to_recheck
            .extend(self.queues.keys().filter(is_of_a_scope).cloned());
        self.session_freed(session);
    }

    pub fn recheck_processes(&mut self, session: &Session<D>) {
        if let Some(key) = session.key().filter(|_| session.is_stateless_process()) {
            self.recheck(Shortage::Processes(key.clone().into()));
        }
    }

    pub fn recheck(&mut self, shortage: Shortage) {
        if self.queues.contains_key(&shortage) && !self.to_recheck.contains(&shortage) {
            self.to_recheck.push_back(shortage);
        }
    }

    pub fn recheck_all(&mut self) {
        self.to_recheck = self.queues.keys().cloned().collect();
    }

    pub fn next_to_recheck(&mut self) -> Option<Shortage> {
        self.to_recheck.pop_front()
    }
}

/// A request's place in a queue.
pub struct QueuedRequest<D: Dial> {
    request: Arc<Request<D>>,
    answer: oneshot::Receiver<Answer<D>>,
    timeout: Duration,
}

/// Gives a place up if its caller is cancelled, along with any lease that it has just been handed.
struct PlaceGuard<'a, D: Dial> {
    place: Box<QueuedRequest<D>>,
    pool: &'a Pool<D>,
}

impl<D: Dial> QueuedRequest<D> {
    /// Waits for the request's turn, for at most `queueTimeout`. The wait for a stateless process
    /// goes on while its queue moves, as a call would wait in the pipe of one shared process.
    pub fn wait(self: Box<Self>, pool: &Pool<D>, server: &D) -> impl Future<Output = Answer<D>> {
        let mut guard = PlaceGuard { place: self, pool };
        async move {
            let _waiting = server.metrics().enter_queue();
            let place = &mut guard.place;
            loop {
                let answering = tokio::time::timeout(place.timeout, &mut place.answer);
                if let Ok(Ok(answer)) = answering.await {
                    return answer;
                }
                let table = guard.pool.table.lock();
                if !table.has_moved(&place.request.shortage.lock(), place.timeout) {
                    break;
                }
            }
            let Some(shortage) = guard.pool.table.lock().queues.leave(&place.request) else {
                return place
                    .answer
                    .try_recv()
                    .expect("whoever has left the queue has an answer");
            };
            server.metrics().timed_out(Phase::Queue);
            Err(shortage.failure(Some(place.timeout)))
        }
    }
}

impl<D: Dial> Drop for PlaceGuard<'_, D> {
    fn drop(&mut self) {
        let place = &mut self.place;
        if place.answer.is_terminated() {
            return;
        }
        self.pool.change(|table| {
            table.queues.leave(&place.request);
            if let Ok(Ok(session)) = place.answer.try_recv() {
                table.release(&session, &place.request.kind);
            }
        });
    }
}
