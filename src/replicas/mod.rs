//! Makes the proxies that share a PostgreSQL store act as one.
//!
//! Each caller has a *home*: the replica with their sessions, calls and counts. A request that lands
//! on another replica is passed there, in one *hop*. The database's leases say who is whose home.
//! That a call runs at most once never depends on them.

mod address;
mod home;
mod membership;
mod peer;
mod secret;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::join_all;
use http::{HeaderValue, Method, StatusCode};
use tokio_rustls::rustls::ServerConfig;

pub use self::address::AdvertisedAddress;
pub use self::home::Home;
use self::home::{Homes, HomesInUse, SERVES_PATH};
use self::membership::{KNOWS_PATH, Membership};
pub use self::peer::{Answer, HOP_HEADER, HopError, PassedRequest, Peer};
use self::secret::HopSecret;
use crate::platform;
use crate::store::leases::{Leases, Member};
use crate::telemetry::metrics::Metrics;
use crate::wire::Outcome;

const ID_LENGTH: usize = 16;

/// A replica that is about to drain tells the others so at this path, followed by its id.
const RESIGNED_PATH: &str = "/.replica/resigned/";
const RESIGN_TIMEOUT: Duration = Duration::from_secs(3);
/// What the others sent before they were told gets this long to arrive.
const RESIGN_GRACE: Duration = Duration::from_millis(250);
/// Shutdown doesn't wait longer than this for the database. The lease then runs out by itself.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);

/// A name for this process. A link or an address that ends in it is served by this process.
pub fn new_id() -> String {
    hex::encode(platform::random::<{ ID_LENGTH / 2 }>())
}

pub struct ReplicasInputs {
    pub id: String,
    pub address: AdvertisedAddress,
    pub leases: Leases,
    pub metrics: Arc<Metrics>,
    /// Whether the listener speaks TLS just now.
    pub uses_tls: Box<dyn Fn() -> bool + Send + Sync>,
    pub homes_in_use: HomesInUse,
    /// Called when a lease has ended, so that callers may have other homes.
    pub on_lease_ended: Box<dyn Fn() + Send + Sync>,
    /// Is kept set while another replica may not know of this one.
    pub is_outsider: Arc<AtomicBool>,
}

pub struct Replicas {
    id: String,
    pub address: String,
    secret: HopSecret,
    membership: Arc<Membership>,
    homes: Arc<Homes>,
}

impl Replicas {
    /// This process is not among the replicas until it joins.
    pub fn new(inputs: ReplicasInputs) -> Arc<Self> {
        // The same loopback address is in every pod, and leads to none of the others.
        let leases = match inputs.address.is_loopback() {
            true => inputs.leases.within_network(platform::net::host_name()),
            false => inputs.leases,
        };
        let member = Member {
            id: inputs.id.clone(),
            address: inputs.address.to_string(),
            uses_tls: false,
            secret: hex::encode(platform::random::<32>()),
            is_draining: false,
        };
        let (address, secret) = (member.address.clone(), HopSecret::new(&member.secret));
        let membership = Arc::new(Membership::new(
            leases.clone(),
            member,
            inputs.uses_tls,
            inputs.on_lease_ended,
            inputs.metrics,
            inputs.is_outsider,
        ));
        Arc::new(Self {
            id: inputs.id,
            address,
            secret,
            homes: Arc::new(Homes::new(leases, membership.clone(), inputs.homes_in_use)),
            membership,
        })
    }

    /// If this fails, [`Self::run`] tries again.
    pub async fn join(&self) {
        let _ = self.membership.keep_place().await;
    }

    /// Keeps this replica's lease, and the homes that have sessions here, for ever.
    pub async fn run(&self) {
        tokio::join!(self.membership.run(), self.homes.maintain());
    }

    /// Gives up this replica's homes. It goes on with the requests that it has been passed.
    pub async fn resign(&self) {
        let _ = tokio::time::timeout(PARTING_TIMEOUT, self.membership.start_draining()).await;
        let peers = self.peers();
        if peers.is_empty() {
            return;
        }
        // They read the roster only every second, and a request that meets a closing listener is lost.
        let path = format!("{RESIGNED_PATH}{}", self.id);
        let telling = join_all(peers.iter().map(|peer| peer.signal(Method::POST, &path)));
        let _ = tokio::time::timeout(RESIGN_TIMEOUT, telling).await;
        tokio::time::sleep(RESIGN_GRACE).await;
    }

    /// Stop [`Self::run`] first.
    pub async fn leave(&self) {
        let _ = tokio::time::timeout(PARTING_TIMEOUT, self.membership.leave()).await;
    }

    /// Whether the value of [`HOP_HEADER`] proves that another replica has meant a request for this one.
    pub fn accepts(&self, token: &HeaderValue) -> bool {
        self.secret.is_token(token)
    }

    /// The TLS for a connection on which another replica has asked for this server name.
    pub fn tls_for(&self, server_name: &str) -> Option<Arc<ServerConfig>> {
        (server_name == secret::SERVER_NAME).then(|| self.secret.server_config())
    }

    /// The other replica whose id a text ends in.
    pub fn named_by(&self, reference: &str) -> Option<Arc<Peer>> {
        let id = reference.get(reference.len().checked_sub(ID_LENGTH)?..)?;
        self.membership
            .serving_peers()
            .into_iter()
            .find(|peer| peer.member.id == id)
    }

    /// The replica that serves a home. `None` for this one.
    pub async fn home_of(&self, home: &Home) -> Option<Arc<Peer>> {
        self.homes.find(home).await
    }

    /// The answer, if the path is that of a question or a message from another replica.
    pub async fn answer(&self, method: &Method, path: &str) -> Option<StatusCode> {
        if let Some(id) = path.strip_prefix(RESIGNED_PATH) {
            self.named_by(id).inspect(|peer| peer.note_resigned());
            return Some(StatusCode::NO_CONTENT);
        }
        if let Some(lease) = path.strip_prefix(KNOWS_PATH) {
            return Some(Box::pin(self.membership.knows(lease.parse().ok()?)).await);
        }
        let home = Home::from_path(path.strip_prefix(SERVES_PATH)?)?;
        Some(self.homes.answer(method, &home))
    }

    /// False while it drains, and while the others may not know of it.
    pub fn can_be_home(&self) -> bool {
        self.membership.own_lease().is_some()
    }

    /// Passes a request to `peer`, which serves `home`. Returns `None` if the request has not been
    /// sent and is to be served here after all.
    pub async fn pass_home(
        &self,
        peer: &Peer,
        home: &Home,
        request: &PassedRequest<'_>,
    ) -> Option<Result<Answer, HopError>> {
        let error = match peer.send(request).await {
            Err(error) if error.outcome == Outcome::NotSent => error,
            sent => return Some(sent),
        };
        // The replica may have left just now.
        let successor = match self.membership.refresh().await {
            Ok(()) => self.home_of(home).await?,
            Err(_) => self.homes.find_stand_in(home).await?,
        };
        Some(match successor.lease == peer.lease {
            true => Err(error),
            false => successor.send(request).await,
        })
    }

    /// The other replicas, but for those that drain and so take no more requests.
    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.membership.serving_peers()
    }
}
