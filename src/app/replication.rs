//! Makes a proxy one of the replicas that share its store.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::task::JoinHandle;

use super::Proxy;
use crate::catalog::Pool;
use crate::replicas::{AdvertisedAddress, Home, Replicas, ReplicasInputs};
use crate::scope::Scope;

/// `None` if the store is not one that replicas share, or if others couldn't reach this one.
pub fn prepare(
    proxy: &Proxy,
    advertise: Option<AdvertisedAddress>,
    listener: SocketAddr,
) -> Option<Arc<Replicas>> {
    let Some(leases) = proxy.services.store.leases.clone() else {
        if advertise.is_some() {
            tracing::warn!("--advertise does nothing without a PostgreSQL store");
        }
        return None;
    };
    let Some(address) = AdvertisedAddress::choose(advertise, listener) else {
        tracing::warn!(
            "{listener} is no address that other replicas can use, so every request is served here; give --advertise"
        );
        return None;
    };
    let Proxy {
        catalog,
        pool,
        relay,
        ..
    } = proxy.clone();
    Some(Replicas::new(ReplicasInputs {
        id: proxy.services.replica_id.clone(),
        address,
        leases,
        metrics: proxy.services.metrics.clone(),
        uses_tls: Box::new(move || catalog.settings().tls.is_some()),
        homes_in_use: Box::new(move || homes_with_sessions(&pool)),
        on_lease_ended: Box::new(move || relay.resets.distrust_memory()),
        is_outsider: proxy.services.is_outsider.clone(),
    }))
}

/// This proxy's place among the replicas.
pub struct Joined {
    pub replicas: Arc<Replicas>,
    renewing: JoinHandle<()>,
}

impl Joined {
    pub async fn join(replicas: Arc<Replicas>, proxy: &Proxy) -> Self {
        replicas.join().await;
        let renewed = replicas.clone();
        let renewing = async move { renewed.run().await };
        Self {
            replicas,
            renewing: proxy.services.spawn_vital("lease", renewing),
        }
    }

    pub async fn leave(self) {
        self.renewing.abort();
        self.replicas.leave().await;
    }
}

fn homes_with_sessions(pool: &Pool) -> Vec<Home> {
    let keys = pool.sessions().into_iter().filter_map(|it| it.key);
    keys.map(|key| key.scope)
        .filter(Scope::has_callers)
        .map(|scope| Home::new(scope.owner(), scope.thread(), scope.client))
        .collect()
}
