//! Finds a caller's home replica, with a cache that keeps calls away from the database.
//!
//! Without the database, a replica asks the others who serves a caller, who would otherwise go
//! back and forth between two sessions.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout};

use super::membership::{Holder, Membership};
use super::peer::Peer;
use crate::caller::{CallerId, DEFAULT, Owner};
use crate::fairness::FairCache;
use crate::store::leases::{HOME_TIME, LeaseId, Leases};
use crate::wire::Json;

const MAX_CACHED: usize = 100_000;
/// A home that is in use is renewed this often, in the background.
const RENEW_INTERVAL: Duration = Duration::from_secs(HOME_TIME.as_secs() / 6);
/// A home that was last renewed longer ago may have expired.
const TRUST_LIMIT: Duration = HOME_TIME.saturating_sub(RENEW_INTERVAL);
/// If the database takes longer, it counts as down.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);
/// For this long after an outage, a replica may be the home of callers that the database lacks.
const AFTERMATH: Duration = Duration::from_secs(60);

/// A replica is asked at this path whether it serves the home that follows.
pub const SERVES_PATH: &str = "/.replica/serves/";
const SERVES: StatusCode = StatusCode::NO_CONTENT;
const COULD_SERVE: StatusCode = StatusCode::CONFLICT;

/// The callers who are served by one replica.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Home {
    pub owner: Owner,
    part: Part,
}

/// Which of an owner's requests share a home. Only the user with no name is split up.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

    fn to_path(&self) -> String {
        let parts = Json::of(&(&self.owner.tenant, &self.owner.user, &self.part));
        BASE64_URL_SAFE_NO_PAD.encode(parts.text())
    }

    pub fn from_path(path: &str) -> Option<Self> {
        let parts = BASE64_URL_SAFE_NO_PAD.decode(path).ok()?;
        let (tenant, user, part) = serde_json::from_slice(&parts).ok()?;
        let owner = Owner { tenant, user };
        Some(Self { owner, part })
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
    in_use: HomesInUse,
}

/// Returns the homes that have sessions here.
pub type HomesInUse = Box<dyn Fn() -> Vec<Home> + Send + Sync>;

#[derive(Clone, Copy)]
struct KnownHome {
    lease: LeaseId,
    /// `None` if the database was down, and has yet to confirm it.
    renewed_at: Option<Instant>,
}

impl KnownHome {
    fn is_newer_than(self, age: Duration) -> bool {
        self.renewed_at.is_some_and(|at| at.elapsed() < age)
    }
}

impl Homes {
    pub fn new(leases: Leases, membership: Arc<Membership>, in_use: HomesInUse) -> Self {
        Self {
            leases,
            membership,
            cache: Mutex::new(FairCache::new(MAX_CACHED)),
            in_use,
        }
    }

    /// The replica that serves a home. `None` for this one, which takes any home that is free.
    pub async fn find(self: &Arc<Self>, home: &Home) -> Option<Arc<Peer>> {
        let holder = match self.cached(home) {
            Some((holder, known)) if known.is_newer_than(RENEW_INTERVAL) => Some(holder),
            Some((holder, known)) if known.is_newer_than(TRUST_LIMIT) => {
                self.remember(home, known.lease, Some(Instant::now()));
                let (homes, home) = (self.clone(), home.clone());
                tokio::spawn(async move { homes.claim(&home, None).await });
                Some(holder)
            }
            // While the database is down, what was known stands.
            Some((holder, known)) => {
                let claimant = known.renewed_at.is_none().then_some(known.lease);
                Box::pin(self.claim(home, claimant)).await.or(Some(holder))
            }
            None => Box::pin(self.find_unknown(home)).await,
        };
        holder?.into_peer()
    }

    /// For a home whose replica doesn't answer, while the database can't say who follows it.
    pub async fn find_stand_in(&self, home: &Home) -> Option<Arc<Peer>> {
        let lease = self.settle_among_peers(home).await?;
        self.membership.holder_of(lease)?.into_peer()
    }

    /// If nobody serves the home, all who ask at the same time choose the same replica for it.
    async fn settle_among_peers(&self, home: &Home) -> Option<LeaseId> {
        let path = format!("{SERVES_PATH}{}", home.to_path());
        let peers = self.membership.serving_peers();
        let answers = join_all(peers.iter().map(|peer| peer.ask(Method::GET, &path))).await;
        let saying = |status| {
            let answered = peers.iter().zip(&answers);
            answered.filter_map(move |(peer, it)| (*it == Some(status)).then_some(peer.lease))
        };
        let rank = |lease: &LeaseId| Sha256::digest(format!("{lease}{path}"));
        let able = saying(COULD_SERVE).chain(self.membership.own_lease());
        let serving = saying(SERVES).chain(self.own_claim(home)).min_by_key(rank);
        // A replica that doesn't know this one tells it nothing, and may be the one that serves.
        let can_choose = !self.membership.is_outsider();
        let lease = serving.or_else(|| able.min_by_key(rank).filter(|_| can_choose))?;
        if let Some(peer) = peers
            .iter()
            .find(|it| serving.is_none() && it.lease == lease)
        {
            peer.ask(Method::PUT, &path).await;
        }
        self.remember(home, lease, None);
        Some(lease)
    }

    async fn find_unknown(&self, home: &Home) -> Option<Holder> {
        if !self.leases.was_down_within(AFTERMATH)
            && let Some(holder) = self.claim(home, None).await
        {
            return Some(holder);
        }
        let lease = self.settle_among_peers(home).await;
        let confirmed = self.claim(home, lease).await;
        confirmed.or_else(|| self.membership.holder_of(lease?))
    }

    /// The answer for a replica that has asked at [`SERVES_PATH`]. With `PUT`, it hands the home over.
    pub fn answer(&self, method: &Method, home: &Home) -> StatusCode {
        match self.membership.own_lease() {
            None => StatusCode::SERVICE_UNAVAILABLE,
            Some(_) if self.own_claim(home).is_some() => SERVES,
            Some(lease) if method == Method::PUT => {
                self.remember(home, lease, None);
                SERVES
            }
            Some(_) => COULD_SERVE,
        }
    }

    /// This replica's lease, if it serves the home.
    fn own_claim(&self, home: &Home) -> Option<LeaseId> {
        let (holder, known) = self.cached(home)?;
        matches!(holder, Holder::ThisReplica).then_some(known.lease)
    }

    fn cached(&self, home: &Home) -> Option<(Holder, KnownHome)> {
        let known = *self.cache.lock().get(&home.owner, &home.part)?;
        Some((self.membership.holder_of(known.lease)?, known))
    }

    /// A home that is free goes to the `claimant`, or else to this replica.
    async fn claim(&self, home: &Home, claimant: Option<LeaseId>) -> Option<Holder> {
        let claim = async {
            let name = home.name();
            // A lease may end between the two queries, and leave the home free.
            for _ in 0..2 {
                let claimant = claimant.filter(|&it| self.membership.holder_of(it).is_some());
                let claimant = claimant.or(self.membership.own_lease());
                let lease = self.leases.claim_home(&name, claimant).await.ok()?;
                if lease.is_none_or(|it| self.membership.holder_of(it).is_none()) {
                    self.membership.refresh().await.ok()?;
                }
                let Some(lease) = lease else { continue };
                if let Some(holder) = self.membership.holder_of(lease) {
                    self.remember(home, lease, Some(Instant::now()));
                    return Some(holder);
                }
            }
            None
        };
        timeout(CLAIM_TIMEOUT, claim).await.ok()?
    }

    fn remember(&self, home: &Home, lease: LeaseId, renewed_at: Option<Instant>) {
        let known = KnownHome { lease, renewed_at };
        self.cache
            .lock()
            .insert(&home.owner, home.part.clone(), known, 1);
    }

    /// Keeps the homes that have sessions here though they make no requests, and lets others expire.
    pub async fn maintain(&self) {
        loop {
            tokio::time::sleep(RENEW_INTERVAL).await;
            let Some(lease) = self.membership.own_lease() else {
                continue;
            };
            let names: Vec<String> = (self.in_use)().iter().map(Home::name).collect();
            if self.leases.maintain_homes(lease, &names).await.is_ok() {
                self.cache
                    .lock()
                    .retain(|_, known| known.is_newer_than(TRUST_LIMIT));
            }
        }
    }
}
