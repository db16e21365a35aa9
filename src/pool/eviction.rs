//! Chooses the session that gives way to a new one.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Dial, LeaseKind, Session};
use crate::caller::{DEFAULT, Owner};
use crate::scope::SessionKey;

/// A session that has been idle this long may go to a user who has more sessions than its own user.
/// Otherwise a pool that is full of forgotten sessions would hold the active users back.
const LONG_IDLE: Duration = Duration::from_secs(300);

/// Who wants the room, which decides whose sessions may go.
pub enum Claimant {
    /// A session that all users share, or a limit that has been lowered.
    Everyone,
    User(Owner),
    /// Work that is worth no session at all.
    Nobody,
}

impl Claimant {
    pub fn new(server: &impl Dial, key: &SessionKey, kind: &LeaseKind) -> Self {
        match kind {
            LeaseKind::Optional => Self::Nobody,
            _ if server.is_shared() => Self::Everyone,
            _ => Self::User(key.scope.owner()),
        }
    }

    fn user(&self) -> Option<&Owner> {
        match self {
            Self::User(user) => Some(user),
            Self::Everyone | Self::Nobody => None,
        }
    }
}

/// A warm session goes first. After that it is the least recently used idle session of the user who
/// has the most of `sessions`. A user can't take from one who has no more than she has.
pub fn choose<'a, D: Dial>(
    sessions: impl Iterator<Item = &'a Arc<Session<D>>> + Clone,
    claimant: &Claimant,
) -> Option<Arc<Session<D>>> {
    if let Claimant::Nobody = claimant {
        return None;
    }
    if let Some(warm) = sessions.clone().find(|session| session.key().is_none()) {
        return Some(warm.clone());
    }
    // A burst of new threads runs this once for each, so nothing here is cloned.
    let mut counts = HashMap::<UserName, usize>::default();
    for session in sessions
        .clone()
        .filter(|session| !session.server.is_shared())
    {
        *counts.entry(user_of(session)).or_default() += 1;
    }
    let claiming_user = claimant
        .user()
        .map(|user| (user.tenant.as_deref(), &*user.user));
    let own_count = claiming_user.and_then(|user| counts.get(&user));
    let own_count = own_count.copied().unwrap_or(0);
    let now = Instant::now();
    let ranked = sessions.filter_map(|session| {
        let idle_since = session.idle_since()?;
        let user = user_of(session);
        let is_own = claiming_user == Some(user);
        // A shared session is no one user's, so it ranks as if it were a user's only one.
        let count = match session.server.is_shared() {
            true => 1,
            false => counts[&user] + usize::from(is_own),
        };
        let is_fair = count > own_count || now - idle_since >= LONG_IDLE;
        (is_own || is_fair).then_some(((count, Reverse(idle_since)), session))
    });
    let (_, victim) = ranked.max_by_key(|(rank, _)| *rank)?;
    Some(victim.clone())
}

/// A tenant and a user in it, as in [`Owner`].
type UserName<'a> = (Option<&'a str>, &'a str);

fn user_of<D: Dial>(session: &Session<D>) -> UserName<'_> {
    session.key().map_or((None, DEFAULT), |key| {
        (key.scope.tenant(), key.scope.user())
    })
}
