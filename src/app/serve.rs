//! Runs the proxy until it is told to stop, then drains it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::Setup;
use super::reloader::Reloader;
use crate::auth::Authenticator;
use crate::config::Secret;
use crate::frontend::{self, Frontend};
use crate::http::server;
use crate::ops::Ops;
use crate::platform;

/// How long the replies to calls that shutdown has cut short get to reach their clients.
const LAST_REPLIES: Duration = Duration::from_secs(1);

pub struct Serve {
    pub listen: Option<SocketAddr>,
    pub ops_listen: Option<SocketAddr>,
    /// The profile of the client on stdin and stdout, if there is one.
    pub stdio: Option<Arc<str>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("{0}")]
    Config(String),
    #[error(
        "can't listen on {address}: {error}; is another proxy running? Choose another address with {flag}"
    )]
    Bind {
        address: SocketAddr,
        flag: &'static str,
        error: io::Error,
    },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Serve {
    /// `on_listening` gets the addresses of the MCP and the operations listener.
    pub async fn run(
        self,
        setup: Setup,
        on_listening: impl FnOnce(Option<SocketAddr>, Option<SocketAddr>),
    ) -> Result<(), ServeError> {
        self.listen
            .map(|address| setup.config.settings.check_exposure(address))
            .transpose()
            .map_err(ServeError::Config)?;
        platform::raise_descriptor_limit();
        let (mut stop_signals, hangups) =
            (platform::StopSignals::new()?, signal(SignalKind::hangup())?);
        let (mcp, ops) = (
            bind(self.listen, "--listen")?,
            bind(self.ops_listen, "--ops-listen")?,
        );
        let [address, ops_address] =
            [&mcp, &ops].map(|listener| listener.as_ref().and_then(|it| it.local_addr().ok()));
        let is_loopback = |address: Option<SocketAddr>| {
            address.is_some_and(|it| it.ip().to_canonical().is_loopback())
        };

        let relay = setup
            .start(mcp.is_none())
            .await
            .map_err(ServeError::Config)?;
        let mut reloader = Reloader {
            setup,
            relay: relay.clone(),
            address,
            store_revision: None,
        };
        reloader.start().await;
        let (reconcile, requests) = mpsc::channel(16);
        let reloader = AbortOnDropHandle::new(tokio::spawn(reloader.run(requests, hangups)));

        let frontend = Frontend::new(
            relay.clone(),
            Authenticator::new(relay.catalog.http_client().clone()),
            is_loopback(address),
        );
        let (fronts, stop) = (TaskTracker::new(), relay.draining.clone());
        if let Some(profile) = self.stdio {
            let client = if mcp.is_none() {
                relay.clients.sole()
            } else {
                relay.clients.register(relay.clients.create())
            };
            fronts.spawn(frontend::stdio::serve(
                frontend.clone(),
                client,
                profile,
                stop.clone(),
            ));
        }
        if let Some(listener) = mcp {
            fronts.spawn(server::serve(listener, frontend, stop.clone()));
        }
        if let Some(listener) = ops {
            let token = std::env::var("MCP_SIDECAR_ADMIN_TOKEN")
                .ok()
                .filter(|token| !token.trim().is_empty());
            let ops = Ops::new(
                relay.clone(),
                reconcile,
                token.map(|it| Secret::new(it.trim())),
                is_loopback(ops_address),
                address,
            );
            // It outlives the drain, so that probes and a last scrape are answered.
            tokio::spawn(server::serve(listener, ops, CancellationToken::new()));
        }
        on_listening(address, ops_address);

        stop.run_until_cancelled(stop_signals.next()).await;
        stop.cancel();
        drop(reloader);
        tracing::info!("draining");
        relay.clients.close_input();
        fronts.close();
        relay.work.close();
        let drained = async {
            fronts.wait().await;
            relay.work.wait().await;
        };
        tokio::select! {
            _ = tokio::time::timeout(relay.catalog.settings().drain_timeout, drained) => {}
            () = stop_signals.next() => {}
        }
        let last_replies = tokio::time::timeout(LAST_REPLIES, fronts.wait());
        let _ = tokio::join!(last_replies, super::shut_down(&relay));
        Ok(())
    }
}

fn bind(
    address: Option<SocketAddr>,
    flag: &'static str,
) -> Result<Option<TcpListener>, ServeError> {
    /// The default of 128 drops connections when thousands of clients come back after a restart.
    const BACKLOG: u32 = 4096;
    let listen = |address: SocketAddr| {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    address
        .map(|address| {
            listen(address).map_err(|error| ServeError::Bind {
                address,
                flag,
                error,
            })
        })
        .transpose()
}
