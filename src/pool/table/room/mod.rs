//! Makes room for a new session under each limit that it counts toward.

mod eviction;
mod memory;
mod sampler;

use std::sync::Arc;

pub use self::eviction::Claimant;
pub use self::memory::MemoryUse;
use super::Table;
use crate::pool::queue::Shortage;
use crate::pool::{Dial, Session, SessionRequest};
use crate::scope::SessionKey;
use crate::telemetry::metrics::Eviction;

/// Sessionless connections take no place, but may each hold a socket. This many are kept, or
/// `maxSessions` if that is more, beside those in use.
const SESSIONLESS_KEPT: usize = 256;

impl<D: Dial> Table<D> {
    /// The sessions that count toward the limit that a shortage is about.
    fn counted_for<'a>(
        &'a self,
        shortage: &'a Shortage,
    ) -> impl Iterator<Item = &'a Arc<Session<D>>> + Clone {
        let counts = move |session: &Session<D>| {
            let (server, key) = (&session.server, session.key());
            match shortage {
                Shortage::UserSessions(owner) => {
                    key.is_some_and(|key| key.scope.owner() == *owner && is_a_users(&**server, key))
                }
                Shortage::TenantSessions(tenant) => {
                    key.is_some_and(|key| key.scope.tenant() == tenant.as_deref())
                }
                Shortage::ServerSessions(id) => server.server_id() == *id,
                Shortage::Memory => server.starts_processes(),
                _ => true,
            }
        };
        self.all_sessions()
            .filter(move |it| counts(it) && it.takes_place())
    }

    fn is_at_limit(&self, shortage: &Shortage, limit: Option<usize>) -> bool {
        limit.is_some_and(|limit| match shortage {
            Shortage::Sessions => self.places >= limit,
            _ => self.counted_for(shortage).count() >= limit,
        })
    }

    pub fn has_idle_session(&self) -> bool {
        self.busy_places < self.places
    }

    /// Evicts sessions until there are fewer than `limit`.
    fn make_room_under(
        &mut self,
        shortage: Shortage,
        limit: Option<usize>,
        claimant: &Claimant,
    ) -> Result<(), Shortage> {
        while self.is_at_limit(&shortage, limit) {
            let choose = || self.choose_victim(self.counted_for(&shortage), claimant);
            match self.has_idle_session().then(choose).flatten() {
                Some(victim) => self.remove(&victim, Some(Eviction::Capacity)),
                None => return Err(shortage),
            }
        }
        Ok(())
    }

    /// For the limits of the user and the tenant, which a warm session must fit under too.
    pub fn make_room_for_owner(
        &mut self,
        SessionRequest { server, key, .. }: &SessionRequest<D>,
        claimant: &Claimant,
    ) -> Result<(), Shortage> {
        if server.is_sessionless(key) {
            return Ok(());
        }
        let owner = key.scope.owner();
        let per_user = self
            .limits
            .per_user
            .max_sessions
            .filter(|_| is_a_users(&**server, key));
        let per_tenant = owner
            .tenant
            .as_ref()
            .and(self.limits.per_tenant.max_sessions);
        self.make_room_under(Shortage::UserSessions(owner.clone()), per_user, claimant)?;
        self.make_room_under(Shortage::TenantSessions(owner.tenant), per_tenant, claimant)
    }

    /// For the limits of the server and of the pool.
    pub fn make_room(
        &mut self,
        SessionRequest { server, key, .. }: &SessionRequest<D>,
        claimant: &Claimant,
    ) -> Result<(), Shortage> {
        if server.is_sessionless(key) {
            self.trim_sessionless();
            return Ok(());
        }
        for (shortage, limit) in self.limits_of(server) {
            self.make_room_under(shortage, limit, claimant)?;
        }
        self.make_room_in_memory(server, claimant)
    }

    fn limits_of(&self, server: &D) -> [(Shortage, Option<usize>); 2] {
        [
            (
                Shortage::ServerSessions(server.server_id()),
                server.limits().max_sessions,
            ),
            (Shortage::Sessions, Some(self.limits.max_sessions)),
        ]
    }

    pub fn has_free_room_for(&self, server: &D) -> bool {
        let limits = self.limits_of(server);
        !limits
            .iter()
            .any(|(shortage, limit)| self.is_at_limit(shortage, *limit))
            && self.has_memory_for(server)
    }

    fn sessionless(&self) -> impl Iterator<Item = &Arc<Session<D>>> + Clone {
        self.all_sessions().filter(|it| !it.takes_place())
    }

    fn trim_sessionless(&mut self) {
        let kept = self.limits.max_sessions.max(SESSIONLESS_KEPT);
        while self.sessionless().count() >= kept
            && let Some(victim) = self.choose_victim(self.sessionless(), &Claimant::Everyone)
        {
            self.remove(&victim, Some(Eviction::Capacity));
        }
    }

    /// Evicts idle sessions until lowered limits are met, or none is left that may go.
    pub fn shrink_to_limits(&mut self, servers: &[Arc<D>]) {
        let own_limits = servers.iter().map(|it| {
            (
                Shortage::ServerSessions(it.server_id()),
                it.limits().max_sessions,
            )
        });
        for (shortage, limit) in
            own_limits.chain([(Shortage::Sessions, Some(self.limits.max_sessions))])
        {
            let one_more = limit.map(|limit| limit + 1);
            let _ = self.make_room_under(shortage, one_more, &Claimant::Everyone);
        }
    }
}

fn is_a_users(server: &impl Dial, key: &SessionKey) -> bool {
    !server.is_shared() && !server.serves_everyone(key)
}
