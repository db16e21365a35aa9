//! Runs the proxy until it is told to stop, and then drains it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listener::McpListener;
use super::reloader::{ReloadTriggers, Reloader};
use super::replication::{self, Joined};
use super::setup::from_environment;
use super::waking::Waking;
use super::{AppError, Proxy, Setup, descriptors};
use crate::config::Secret;
use crate::frontend::{self, Frontend};
use crate::http::server;
use crate::ops::{Ops, OpsInputs};
use crate::platform::signals::{ReloadSignal, StopSignals};
use crate::platform::{self, stdio};
use crate::relay::TransportInfo;
use crate::replicas::AdvertisedAddress;

/// How long the replies to calls that shutdown has cut short get to reach their clients.
const LAST_REPLIES_WAIT: Duration = Duration::from_secs(1);
pub(super) const RECONCILE_QUEUE: usize = 16;

/// Where to serve.
pub struct Serve {
    pub listen: Option<SocketAddr>,
    pub ops_listen: Option<SocketAddr>,
    pub advertise: Option<AdvertisedAddress>,
    /// Without a token, the admin API is off.
    pub admin_token: Option<Secret>,
    /// The profile of the client on stdin and stdout, if there is one.
    pub stdio: Option<Arc<str>>,
}

impl Serve {
    /// `on_listening` gets the addresses of the MCP listener and of the operations listener.
    pub async fn run(
        self,
        mut setup: Setup,
        on_listening: impl FnOnce(Option<SocketAddr>, Option<SocketAddr>),
    ) -> Result<(), AppError> {
        if let Some(address) = self.listen {
            setup.config.settings.check_exposure(address)?;
        }
        descriptors::fit_limits(&mut setup.config);
        let mut stop_signals = StopSignals::new()?;
        let reload_signal = ReloadSignal::new()?;
        let (mcp_listener, mcp_address) = bind(self.listen, "--listen")?.unzip();
        let (ops_listener, ops_address) = bind(self.ops_listen, "--ops-listen")?.unzip();

        let has_sole_client = mcp_listener.is_none();
        let proxy = Proxy::start(&setup, has_sole_client.then(Arc::default)).await?;
        let reloader = Reloader::start(setup, proxy.clone(), mcp_address, false).await;
        let (reconcile, requests) = mpsc::channel(RECONCILE_QUEUE);
        let triggers = ReloadTriggers {
            requests,
            arrivals: None,
            signal: reload_signal,
        };
        let reloader = proxy.services.spawn_vital("reload", reloader.run(triggers));
        let warming = proxy.pool.clone().keep_warm();
        let warmer = proxy.services.spawn_vital("warm", warming);

        let replicas =
            mcp_address.and_then(|address| replication::prepare(&proxy, self.advertise, address));
        let frontend = Frontend::new(
            proxy.relay.clone(),
            replicas.clone(),
            is_loopback(mcp_address),
        );
        let ops = Ops::new(OpsInputs {
            relay: proxy.relay.clone(),
            replicas: replicas.clone(),
            reconcile,
            admin_token: self.admin_token,
            is_on_loopback: is_loopback(ops_address),
            mcp_address,
        });
        let joined = match replicas.clone() {
            Some(replicas) => Some(Joined::join(replicas, &proxy).await),
            None => None,
        };

        let draining = &proxy.services.draining;
        let frontends = TaskTracker::new();
        if let Some(profile) = self.stdio {
            let serving = serve_stdio(proxy.clone(), frontend.clone(), profile, has_sole_client);
            frontends.spawn(serving);
        }
        if let Some(listener) = mcp_listener {
            let is_shared = proxy.services.store.is_shared();
            let handler = Arc::new(McpListener {
                waking: is_shared.then(|| Waking::start(ops.clone(), replicas.clone())),
                frontend,
                ops: ops.clone(),
                replicas,
            });
            frontends.spawn(server::serve(listener, handler, draining.clone()));
        }
        if let Some(listener) = ops_listener {
            // This listener outlives the drain, so that probes and a last scrape are answered.
            tokio::spawn(server::serve(listener, ops, CancellationToken::new()));
        }
        on_listening(mcp_address, ops_address);

        draining.run_until_cancelled(stop_signals.next()).await;
        reloader.abort();
        warmer.abort();
        if let Some(joined) = &joined {
            // Its callers' next homes must be able to tell them what they have lost.
            proxy.relay.resets.save().await;
            joined.replicas.resign().await;
        }
        drain(&proxy, &frontends, &mut stop_signals).await;
        if let Some(joined) = joined {
            joined.leave().await;
        }
        Ok(())
    }
}

/// When the client on stdin and stdout leaves, the proxy drains.
async fn serve_stdio(
    proxy: Proxy,
    frontend: Arc<Frontend>,
    profile: Arc<str>,
    is_sole_client: bool,
) {
    let clients = &proxy.relay.clients;
    let client = if is_sole_client {
        clients.sole()
    } else {
        clients.connect()
    };
    let _modes = stdio::SavedModes::save();
    let streams = tokio::io::join(stdio::stdin(), stdio::stdout());
    let transport = TransportInfo::local(profile, client.clone());
    let draining = &proxy.services.draining;
    frontend::stdio::serve(frontend, client, transport, streams, draining).await;
}

/// Lets the calls in flight finish, until `drainTimeout` or a second signal, and then shuts down.
pub(super) async fn drain(proxy: &Proxy, frontends: &TaskTracker, stop_signals: &mut StopSignals) {
    proxy.services.draining.cancel();
    tracing::info!("draining");
    frontends.close();
    proxy.relay.work.close();
    let drained = async {
        frontends.wait().await;
        proxy.relay.work.wait().await;
    };
    tokio::select! {
        _ = tokio::time::timeout(proxy.catalog.settings().drain_timeout, drained) => {}
        () = stop_signals.next() => {}
    }
    let last_replies = tokio::time::timeout(LAST_REPLIES_WAIT, frontends.wait());
    let _ = tokio::join!(last_replies, proxy.shut_down());
}

/// Returns the listener with its real address, which differs from `address` for port 0.
fn bind(
    address: Option<SocketAddr>,
    flag: &'static str,
) -> Result<Option<(TcpListener, SocketAddr)>, AppError> {
    let Some(address) = address else {
        return Ok(None);
    };
    let listener = server::bind(address).map_err(|error| AppError::Bind {
        address,
        flag,
        error,
    })?;
    let bound = listener.local_addr()?;
    Ok(Some((listener, bound)))
}

fn is_loopback(address: Option<SocketAddr>) -> bool {
    address.is_some_and(|address| address.ip().to_canonical().is_loopback())
}

pub fn random_token() -> Secret {
    Secret::new(hex::encode(platform::random::<16>()))
}

pub fn admin_token() -> Option<Secret> {
    from_environment("MCP_SIDECAR_ADMIN_TOKEN").map(Secret::new)
}
