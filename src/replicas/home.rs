//! Finds a caller's home replica, with a cache that keeps calls away from the database.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::membership::{Holder, Membership};
use super::peer::Peer;
use crate::caller::{CallerId, DEFAULT, Owner};
use crate::fairness::FairCache;
use crate::store::leases::{HOME_TIME, LeaseId, Leases};

const MAX_CACHED: usize = 100_000;
/// A home that is in use is renewed this often, in the background.
const RENEW_INTERVAL: Duration = Duration::from_secs(HOME_TIME.as_secs() / 6);
/// A home that was last renewed longer ago may have expired.
const TRUST_LIMIT: Duration = HOME_TIME.saturating_sub(RENEW_INTERVAL);
/// If the database takes longer, the request is served where it has landed.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// The callers who are served by one replica.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Home {
    pub owner: Owner,
    part: Part,
}

/// Which of an owner's requests share a home. Only the user with no name is split up.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Part {
    All,
    Thread(Arc<str>),
    Client(u128),
}

impl Home {
    pub fn new(owner: Owner, thread: &str, client: Option<u128>) -> Self {
        let part = match client {
            _ if owner.is_named() => Part::All,
            _ if thread != DEFAULT => Part::Thread(thread.into()),
            Some(client) => Part::Client(client),
            None => Part::All,
        };
        Self { owner, part }
    }

    pub fn of(caller: &CallerId) -> Self {
        Self::new(caller.owner(), &caller.thread, caller.client)
    }

    /// Whether this is the home of the callers who name neither a user nor a thread, and have no
    /// session.
    pub fn is_nameless(&self) -> bool {
        !self.owner.is_named() && self.part == Part::All
    }

    /// Replicas of different releases must agree on this.
    fn name(&self) -> String {
        let part = match &self.part {
            Part::All => json!(null),
            Part::Thread(thread) => json!({"thread": thread}),
            Part::Client(client) => json!({"client": format!("{client:x}")}),
        };
        json!([self.owner.tenant, self.owner.user, part]).to_string()
    }
}

pub struct Homes {
    leases: Leases,
    membership: Arc<Membership>,
    cache: Mutex<FairCache<Part, KnownHome>>,
}

#[derive(Clone, Copy)]
struct KnownHome {
    lease: LeaseId,
    renewed_at: Instant,
}

impl Homes {
    pub fn new(leases: Leases, membership: Arc<Membership>) -> Self {
        Self {
            leases,
            membership,
            cache: Mutex::new(FairCache::new(MAX_CACHED)),
        }
    }

    /// The replica that serves a home. `None` for this one, which takes any home that is free.
    pub async fn find(self: &Arc<Self>, home: &Home) -> Option<Arc<Peer>> {
        let holder = match self.cached(home) {
            Some((holder, known)) if known.renewed_at.elapsed() < RENEW_INTERVAL => Some(holder),
            Some((holder, known)) if known.renewed_at.elapsed() < TRUST_LIMIT => {
                self.remember(home, known.lease);
                let (homes, home) = (self.clone(), home.clone());
                tokio::spawn(async move { homes.claim(&home).await });
                Some(holder)
            }
            // While the database is down, what was known stands.
            doubtful => Box::pin(self.claim(home))
                .await
                .or(doubtful.map(|(holder, _)| holder)),
        };
        match holder? {
            Holder::ThisReplica => None,
            Holder::Peer(peer) => Some(peer),
        }
    }

    fn cached(&self, home: &Home) -> Option<(Holder, KnownHome)> {
        let known = *self.cache.lock().get(&home.owner, &home.part)?;
        Some((self.membership.holder_of(known.lease)?, known))
    }

    async fn claim(&self, home: &Home) -> Option<Holder> {
        let claim = async {
            let name = home.name();
            // A lease may end between the two queries, and leave the home free.
            for _ in 0..2 {
                let lease = self
                    .leases
                    .claim_home(&name, self.membership.own_lease())
                    .await
                    .ok()??;
                if self.membership.holder_of(lease).is_none() {
                    self.membership.refresh().await.ok()?;
                }
                if let Some(holder) = self.membership.holder_of(lease) {
                    self.remember(home, lease);
                    return Some(holder);
                }
            }
            None
        };
        tokio::time::timeout(CLAIM_TIMEOUT, claim).await.ok()?
    }

    fn remember(&self, home: &Home, lease: LeaseId) {
        let known = KnownHome {
            lease,
            renewed_at: Instant::now(),
        };
        self.cache
            .lock()
            .insert(&home.owner, home.part.clone(), known, 1);
    }

    /// Keeps the homes that have sessions here though they make no requests, and lets others expire.
    pub async fn maintain(&self, homes_in_use: impl Fn() -> Vec<Home>) {
        loop {
            tokio::time::sleep(RENEW_INTERVAL).await;
            let Some(lease) = self.membership.own_lease() else {
                continue;
            };
            let names: Vec<String> = homes_in_use().iter().map(Home::name).collect();
            if self.leases.maintain_homes(lease, &names).await.is_ok() {
                self.cache
                    .lock()
                    .retain(|_, known| known.renewed_at.elapsed() < TRUST_LIMIT);
            }
        }
    }
}
