//! Sessions that are started ahead of need. Each is given to one new scope, and then replaced.
//!
//! A stateless server's processes are as good as new, so those in use count as warm too.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::Table;
use crate::pool::{Dial, Pool, Session, SessionRequest};
use crate::telemetry::metrics::Eviction;

/// How soon to try again while a cool-off keeps a warm session from being started.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct WarmSessions<D: Dial> {
    /// Oldest first. Some may still be opening.
    pub sessions: Vec<Arc<Session<D>>>,
    /// The servers that have `warm`.
    servers: Vec<Arc<D>>,
    replenish: Arc<Notify>,
}

impl<D: Dial> Default for WarmSessions<D> {
    fn default() -> Self {
        Self {
            sessions: Vec::new(),
            servers: Vec::new(),
            replenish: Arc::default(),
        }
    }
}

impl<D: Dial> WarmSessions<D> {
    /// Takes note of servers that are new or have changed, and forgets those that are gone.
    pub fn update_servers(&mut self, servers: &[Arc<D>]) {
        self.servers.retain(|known| {
            !known.is_retired() && servers.iter().all(|server| server.id() != known.id())
        });
        let warm = servers.iter().filter(|server| server.limits().warm > 0);
        self.servers.extend(warm.cloned());
        self.replenish.notify_one();
    }

    pub fn forget_servers(&mut self) {
        self.servers.clear();
    }

    pub fn request_replenishing(&self) {
        if !self.servers.is_empty() {
            self.replenish.notify_one();
        }
    }

    pub fn of(&self, server: &D) -> impl Iterator<Item = &Arc<Session<D>>> {
        let id = server.id();
        self.sessions
            .iter()
            .filter(move |session| session.server.id() == id)
    }

    /// Whether `take` would return a session that is open.
    pub fn has_one_for(&self, request: &SessionRequest<D>) -> bool {
        request.can_use_warm_session() && self.of(&request.server).any(|session| session.is_open())
    }

    /// Gives the key a warm session. One that is still opening is better than none, but is a miss.
    pub fn take(&mut self, request: &SessionRequest<D>) -> Option<Arc<Session<D>>> {
        if !request.can_use_warm_session() {
            return None;
        }
        let SessionRequest { server, key, .. } = request;
        let usable = self.of(server).filter(|session| !session.is_lost());
        let session = usable.min_by_key(|session| !session.is_open())?.clone();
        self.sessions.retain(|other| other.id != session.id);
        session.assign(key);
        server.metrics().used_warm_session(session.is_open());
        self.request_replenishing();
        Some(session)
    }

    pub fn count_miss(&self, request: &SessionRequest<D>) {
        if request.server.limits().warm > 0 && request.can_use_warm_session() {
            request.server.metrics().used_warm_session(false);
        }
    }
}

impl<D: Dial> Table<D> {
    /// Brings each server's warm sessions to their number, as far as there is free room. Returns
    /// false if some are still missing.
    fn replenish_warm_sessions(&mut self) -> bool {
        for surplus in self.surplus_warm_sessions() {
            self.remove(&surplus, Some(Eviction::Config));
        }
        for server in self.missing_warm_sessions() {
            if self.has_free_room_for(&server)
                && server.check(None).is_ok()
                && let Ok(session) = self.start(&server, None)
            {
                self.warm.sessions.push(session);
            }
        }
        self.missing_warm_sessions().is_empty()
    }

    fn warm_sessions_wanted(&self, server: &D) -> usize {
        let members = self.groups.values().flat_map(|group| &group.members);
        let in_use = members.filter(|it| it.server.id() == server.id());
        let as_good_as_warm = server.concurrency().map_or(0, |_| in_use.count());
        server.limits().warm.saturating_sub(as_good_as_warm)
    }

    /// Each server, once for every warm session that it lacks.
    fn missing_warm_sessions(&self) -> Vec<Arc<D>> {
        let mut missing = Vec::new();
        for server in &self.warm.servers {
            let wanted = self.warm_sessions_wanted(server);
            let count = wanted.saturating_sub(self.warm.of(server).count());
            missing.extend(std::iter::repeat_n(server.clone(), count));
        }
        missing
    }

    /// The sessions that a reload has made too many.
    fn surplus_warm_sessions(&self) -> Vec<Arc<Session<D>>> {
        let is_surplus = |session: &&Arc<Session<D>>| {
            let count = self.warm_sessions_wanted(&session.server);
            let mut wanted = self.warm.of(&session.server).take(count);
            wanted.all(|other| other.id != session.id)
        };
        let sessions = self.warm.sessions.iter();
        sessions.filter(is_surplus).cloned().collect()
    }
}

impl<D: Dial> Pool<D> {
    /// Keeps the warm sessions at their number. A proxy that serves just one command doesn't run
    /// this, and so starts none.
    pub async fn keep_warm(self: Arc<Self>) {
        let replenish = self.table.lock().warm.replenish.clone();
        loop {
            if self.change(|table| table.replenish_warm_sessions()) {
                replenish.notified().await;
            } else {
                let _ = tokio::time::timeout(RETRY_INTERVAL, replenish.notified()).await;
            }
        }
    }
}
