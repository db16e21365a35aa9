//! Keeps this replica's lease, and knows the other replicas by theirs.
//!
//! A replica can be a home only while the others know of it. Otherwise they would take its callers
//! too, in an outage of the database.
//!
//! The leases that it finds at its start may be in a restored copy of the database, and belong to
//! replicas that serve from the original. So it passes nothing to such a replica until that has
//! renewed its lease here, or has found this replica's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::peer::{KNOWN, Peer};
use crate::store::StoreError;
use crate::store::leases::{LEASE_TIME, Lease, LeaseId, Leases, Member};
use crate::telemetry::metrics::Metrics;

const RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// A replica that asks about its lease must have the answer before it gives up.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

/// A replica is asked at this path whether it knows the lease that follows.
pub const KNOWS_PATH: &str = "/.replica/knows/";
const NOT_IN_ROSTER: StatusCode = StatusCode::GONE;
const CANNOT_LOOK: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
/// A replica that has never read the roster takes no callers, so it need not know of the others.
const NOT_JOINED: StatusCode = StatusCode::TOO_EARLY;

pub struct Membership {
    leases: Leases,
    uses_tls: Box<dyn Fn() -> bool + Send + Sync>,
    on_lease_ended: Box<dyn Fn() + Send + Sync>,
    metrics: Arc<Metrics>,
    /// It is locked while the database is asked, so that answers are applied in order.
    own: Mutex<OwnLease>,
    roster: ArcSwap<Roster>,
    /// Set while another replica may not know of this one.
    is_outsider: Arc<AtomicBool>,
    has_resigned: AtomicBool,
}

struct OwnLease {
    member: Member,
    lease: Option<LeaseId>,
    /// When the roster was last asked for.
    read_at: Option<Instant>,
}

/// The replicas as the database last showed them.
#[derive(Default)]
struct Roster {
    own_lease: Option<LeaseId>,
    peers: Vec<Arc<Peer>>,
}

/// Who has a lease.
pub enum Holder {
    ThisReplica,
    Peer(Arc<Peer>),
}

impl Holder {
    pub fn into_peer(self) -> Option<Arc<Peer>> {
        match self {
            Self::ThisReplica => None,
            Self::Peer(peer) => Some(peer),
        }
    }
}

impl Membership {
    pub fn new(
        leases: Leases,
        member: Member,
        uses_tls: Box<dyn Fn() -> bool + Send + Sync>,
        on_lease_ended: Box<dyn Fn() + Send + Sync>,
        metrics: Arc<Metrics>,
        is_outsider: Arc<AtomicBool>,
    ) -> Self {
        is_outsider.store(true, Relaxed);
        let own = OwnLease {
            member,
            lease: None,
            read_at: None,
        };
        Self {
            leases,
            uses_tls,
            on_lease_ended,
            metrics,
            own: Mutex::new(own),
            roster: ArcSwap::default(),
            is_outsider,
            has_resigned: false.into(),
        }
    }

    /// Whether another replica may not know of this one.
    pub fn is_outsider(&self) -> bool {
        self.is_outsider.load(Relaxed)
    }

    /// `None` while this replica can be nobody's home.
    pub fn own_lease(&self) -> Option<LeaseId> {
        let can_be_home = !self.is_outsider() && !self.has_resigned.load(Relaxed);
        self.roster.load().own_lease.filter(|_| can_be_home)
    }

    /// `None` for a lease that has ended, or that is newer than the roster.
    pub fn holder_of(&self, lease: LeaseId) -> Option<Holder> {
        if self.own_lease() == Some(lease) {
            return Some(Holder::ThisReplica);
        }
        let roster = self.roster.load();
        let peer = roster
            .peers
            .iter()
            .find(|peer| peer.lease == lease && peer.is_serving());
        peer.cloned().map(Holder::Peer)
    }

    pub fn serving_peers(&self) -> Vec<Arc<Peer>> {
        let roster = self.roster.load();
        let serving = roster.peers.iter().filter(|peer| peer.is_serving());
        serving.cloned().collect()
    }

    /// Renews the lease every second, and ends the leases of dead replicas.
    pub async fn run(&self) {
        let mut in_touch_since = Instant::now();
        loop {
            let round_start = Instant::now();
            tokio::time::sleep(RENEW_INTERVAL).await;
            let renewed = self.keep_place().await;
            if renewed.is_err() || round_start.elapsed() > LEASE_TIME / 2 {
                // Whatever kept this replica from the database may have kept the others from it too.
                // They get a whole lease's time to come back.
                in_touch_since = Instant::now();
            } else if in_touch_since.elapsed() > LEASE_TIME
                && self.leases.end_expired().await.is_ok_and(|ended| ended > 0)
            {
                let _ = self.refresh().await;
            }
        }
    }

    /// Renews the lease, and asks the others about it if there is any doubt that they know it.
    pub async fn keep_place(&self) -> Result<(), StoreError> {
        let renewed = self.renew().await;
        let is_in_doubt = renewed.is_err() || self.is_outsider();
        let lease = self.roster.load().own_lease;
        if let Some(lease) = lease.filter(|_| is_in_doubt) {
            let path = format!("{KNOWS_PATH}{lease}");
            let peers = self.serving_peers();
            let answers = join_all(peers.iter().map(|peer| peer.ask_if_known(&path))).await;
            // A lease that has just been renewed is missing only for a replica that lacks the state
            // key. That one is about to be replaced, and must not hold up its successors.
            let has_ended = renewed.is_err() && answers.contains(&Some(NOT_IN_ROSTER));
            let is_outsider = has_ended || answers.contains(&Some(CANNOT_LOOK));
            if !self.has_resigned.load(Relaxed) {
                self.is_outsider.store(is_outsider, Relaxed);
            }
        }
        renewed
    }

    /// The answer for a replica that has asked at [`KNOWS_PATH`].
    pub async fn knows(&self, lease: LeaseId) -> StatusCode {
        if self.holder_of(lease).is_some() {
            return KNOWN;
        }
        match timeout(LOOKUP_TIMEOUT, self.refresh()).await {
            Ok(Ok(())) => self.holder_of(lease).map_or(NOT_IN_ROSTER, |_| KNOWN),
            _ if self.roster.load().own_lease.is_none() => NOT_JOINED,
            _ => CANNOT_LOOK,
        }
    }

    /// Takes a new lease if the last one has ended, and reads the roster.
    async fn renew(&self) -> Result<(), StoreError> {
        let mut own = self.own.lock().await;
        own.member.uses_tls = (self.uses_tls)();
        if let Some(lease) = own.lease
            && !self.leases.renew(lease, &own.member).await?
        {
            tracing::warn!(
                "this replica has lost its lease, and its users get new homes; it was out of touch with the store, or another advertises its address"
            );
            own.lease = None;
            self.is_outsider.store(!own.member.is_draining, Relaxed);
        }
        if own.lease.is_none() {
            own.lease = Some(self.leases.take(&own.member).await?);
        }
        self.read_roster(&mut own).await
    }

    /// Brings the roster up to now. Those who ask at the same time share one query.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        let asked_at = Instant::now();
        let mut own = self.own.lock().await;
        if own.read_at.is_some_and(|read_at| read_at > asked_at) {
            return Ok(());
        }
        self.read_roster(&mut own).await
    }

    /// Swaps the lease for one that holds no homes, and only shows that this replica is alive.
    pub async fn start_draining(&self) -> Result<(), StoreError> {
        self.has_resigned.store(true, Relaxed);
        {
            let mut own = self.own.lock().await;
            own.member.is_draining = true;
            own.lease = None;
        }
        self.renew().await
    }

    pub async fn leave(&self) -> Result<(), StoreError> {
        match self.own.lock().await.lease.take() {
            Some(lease) => self.leases.end(lease).await,
            None => Ok(()),
        }
    }

    async fn read_roster(&self, own: &mut OwnLease) -> Result<(), StoreError> {
        let read_at = Instant::now();
        let mut leases = self.leases.all().await?;
        let is_first_reading = own.read_at.replace(read_at).is_none();
        let before = self.roster.load_full();
        let mut known_leases = before
            .peers
            .iter()
            .map(|peer| peer.lease)
            .chain(before.own_lease);
        if known_leases.any(|known| leases.iter().all(|lease| lease.id != known)) {
            (self.on_lease_ended)();
        }
        let serving = leases.iter().filter(|it| !it.member.is_draining);
        self.metrics.replicas.set(serving.count() as i64);
        // Any other with this replica's address has died, and asking it would be asking oneself.
        leases.retain(|it| it.member.address != own.member.address);

        for peer in &before.peers {
            if leases.iter().all(|it| it.member.id != peer.member.id) {
                tracing::info!(address = peer.member.address, "a replica has gone");
                peer.gone.cancel();
            }
        }
        let peers = leases.into_iter().filter_map(|lease| {
            let expires_at = lease.expires_at;
            let peer = self.peer_for(lease, &before)?;
            if is_first_reading {
                let own_lease = own.lease.unwrap_or_default();
                peer.set_doubt(Some(format!("{KNOWS_PATH}{own_lease}")));
            } else if expires_at != peer.first_expiry {
                peer.set_doubt(None);
            }
            Some(peer)
        });
        self.roster.store(Arc::new(Roster {
            own_lease: own.lease,
            peers: peers.collect(),
        }));
        Ok(())
    }

    /// A replica that is unchanged keeps its connections.
    fn peer_for(&self, lease: Lease, before: &Roster) -> Option<Arc<Peer>> {
        let member = &lease.member;
        let gone = match before.peers.iter().find(|peer| peer.member.id == member.id) {
            Some(peer) if peer.lease == lease.id && peer.member == *member => {
                return Some(peer.clone());
            }
            Some(peer) => peer.gone.clone(),
            None => {
                tracing::info!(address = member.address, "a replica has joined");
                Default::default()
            }
        };
        Peer::new(lease, gone, self.metrics.clone()).map(Arc::new)
    }
}
