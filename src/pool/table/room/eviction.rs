//! Chooses the session that gives way to a new one.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::caller::{DEFAULT, Owner, Tenant};
use crate::pool::table::Table;
use crate::pool::{Dial, LeaseKind, Session, SessionRequest};

/// A session that has been idle this long may go to anyone. Otherwise a pool that is full of
/// forgotten sessions would hold the active users back.
const LONG_IDLE: Duration = Duration::from_secs(300);

/// Who wants the room, which decides whose sessions may go.
pub enum Claimant {
    /// A limit that is exceeded.
    Everyone,
    /// A session that all of a tenant's users share.
    Tenant(Tenant),
    User(Owner),
    /// One more process for a stateless server, which is worth nobody's recent state.
    Growth,
    /// Work that is worth no session at all.
    Nobody,
}

impl Claimant {
    pub fn new(request: &SessionRequest<impl Dial>, kind: &LeaseKind) -> Self {
        let owner = request.key.scope.owner();
        match kind {
            LeaseKind::Optional => Self::Nobody,
            _ if request.server.is_shared() => Self::Tenant(owner.tenant),
            _ => Self::User(owner),
        }
    }
}

impl<D: Dial> Table<D> {
    /// A warm session goes first, and then one that nobody would miss. After that it is the
    /// least recently used idle session of the user who has the most of `sessions`, in the tenant
    /// that has the most. Nobody can take from one who has no more than they have.
    pub(super) fn choose_victim<'a>(
        &self,
        sessions: impl Iterator<Item = &'a Arc<Session<D>>> + Clone,
        claimant: &Claimant,
    ) -> Option<Arc<Session<D>>> {
        if let Claimant::Nobody = claimant {
            return None;
        }
        let idle = sessions
            .clone()
            .filter_map(|it| Some((it, it.idle_since()?)));
        let warm = idle.clone().find(|(session, _)| session.key().is_none());
        let spare = || {
            idle.clone()
                .find(|(session, _)| self.is_spare(session) || has_only_listed(session))
        };
        if let Some((session, _)) = warm.or_else(spare) {
            return Some(session.clone());
        }
        let holdings = Holdings::of(sessions);
        let now = Instant::now();
        let ranked = idle.filter_map(|(session, idle_since)| {
            let (rank, is_fair) = holdings.judge(session, claimant);
            let may_go = is_fair || now - idle_since >= LONG_IDLE;
            may_go.then_some(((rank, Reverse(idle_since)), session))
        });
        let (_, victim) = ranked.max_by_key(|(rank, _)| *rank)?;
        Some(victim.clone())
    }
}

fn has_only_listed<D: Dial>(session: &Session<D>) -> bool {
    let is_for_lists = session
        .key()
        .is_some_and(|key| session.server.serves_everyone(key));
    is_for_lists && !session.has_answered_a_call()
}

/// A tenant and a user in it, as in [`Owner`].
type UserName<'a> = (Option<&'a str>, &'a str);

/// How many sessions each has. A burst of new threads counts once for each, so nothing is cloned.
#[derive(Default)]
struct Holdings<'a> {
    tenants: HashMap<Option<&'a str>, usize>,
    users: HashMap<UserName<'a>, usize>,
}

impl<'a> Holdings<'a> {
    fn of<D: Dial>(sessions: impl Iterator<Item = &'a Arc<Session<D>>>) -> Self {
        let mut holdings = Self::default();
        for session in sessions {
            let user @ (tenant, _) = user_of(session);
            *holdings.tenants.entry(tenant).or_default() += 1;
            *holdings.users.entry(user).or_default() += usize::from(!session.server.is_shared());
        }
        holdings
    }

    /// Returns how much the session's tenant and user would have with the new session, and whether
    /// the claimant may take the session although it was used recently.
    fn judge<D: Dial>(&self, session: &Session<D>, claimant: &Claimant) -> ([usize; 2], bool) {
        let of_tenant = |tenant: Option<&str>| self.tenants.get(&tenant).copied().unwrap_or(0);
        let of_user = |user: UserName| self.users.get(&user).copied().unwrap_or(0);
        let user @ (tenant, _) = user_of(session);
        let is_shared = session.server.is_shared();
        // A shared session is no one user's, so it ranks as if it were a user's only one.
        let held = [of_tenant(tenant), if is_shared { 1 } else { of_user(user) }];
        let is_precious =
            session.server.limits().is_state_precious && session.has_answered_a_call();

        let (own_tenant, own_user) = match claimant {
            Claimant::Everyone => return (held, !is_precious),
            Claimant::Growth | Claimant::Nobody => return (held, false),
            Claimant::Tenant(tenant) => (tenant.as_deref(), None),
            Claimant::User(owner) => (owner.tenant.as_deref(), Some(&*owner.user)),
        };
        let own_user = own_user.map(|user| (own_tenant, user));
        if tenant != own_tenant {
            (held, held[0] > of_tenant(own_tenant) && !is_precious)
        } else if own_user == Some(user) && !is_shared {
            ([held[0] + 1, held[1] + 1], true)
        } else {
            let is_fair = held[1] > own_user.map_or(0, of_user) || own_user == Some(user);
            ([held[0] + 1, held[1]], is_fair && !is_precious)
        }
    }
}

fn user_of<D: Dial>(session: &Session<D>) -> UserName<'_> {
    session.key().map_or((None, DEFAULT), |key| {
        (key.scope.tenant(), key.scope.user())
    })
}
