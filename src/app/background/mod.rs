//! Runs the background proxy, which serves windows on a private socket until none has come for a while.

mod connections;
mod socket;
mod status;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connections::{SocketServer, SocketServerInputs};
use self::socket::OwnedSocket;
use self::status::Reporter;
use super::reloader::{ReloadTriggers, Reloader};
use super::serve::{RECONCILE_QUEUE, admin_token, drain, random_token};
use super::{AppError, Proxy, Setup, descriptors};
use crate::background::Place;
use crate::background::protocol::READY;
use crate::frontend::Frontend;
use crate::http::server;
use crate::ops::{Ops, OpsInputs};
use crate::platform::signals::{ReloadSignal, StopSignals};

pub async fn run_in_background(mut setup: Setup, place: Place) -> Result<(), AppError> {
    let lock = socket::occupy(&place).await?;
    descriptors::fit_limits(&mut setup.config);
    let mut stop_signals = StopSignals::new()?;
    let (reconcile, requests) = mpsc::channel(RECONCILE_QUEUE);
    let (arrivals, arrived) = mpsc::channel(RECONCILE_QUEUE);
    let triggers = ReloadTriggers {
        requests,
        arrivals: Some(arrived),
        signal: ReloadSignal::new()?,
    };
    let config = setup.path.clone();
    let proxy = Proxy::start(&setup, None).await?;
    let reloader = Reloader::start(setup, proxy.clone(), None, true).await;
    let reloader = proxy.services.spawn_vital("reload", reloader.run(triggers));

    let admin_token = admin_token().unwrap_or_else(random_token);
    let ops = Ops::new(OpsInputs {
        relay: proxy.relay.clone(),
        replicas: None,
        reconcile,
        admin_token: Some(admin_token.clone()),
        is_on_loopback: true,
        mcp_address: None,
    });
    let page = serve_page(ops)?;
    let token = random_token();
    let socket = OwnedSocket::open(place, lock, token.clone())?;
    let server = SocketServer::new(SocketServerInputs {
        frontend: Frontend::new(proxy.relay.clone(), None, true),
        proxy: proxy.clone(),
        arrivals,
        reporter: Reporter {
            proxy: proxy.clone(),
            config,
            page,
            admin_token,
            failed_starts: Default::default(),
        },
        token,
    });
    tracing::info!(
        pid = std::process::id(),
        "the background proxy is listening"
    );
    // Whoever has started the proxy may have gone already.
    let _ = io::stdout().write_all(READY.as_bytes());

    let connections = TaskTracker::new();
    tokio::select! {
        () = accept(socket, &server, &connections) => {}
        () = until_unwanted(&proxy, &server) => tracing::info!("no window is left"),
        () = proxy.services.draining.cancelled() => {}
        () = stop_signals.next() => {}
    }
    // The socket is closed by now, and a new proxy may start while this one drains.
    reloader.abort();
    drain(&proxy, &connections, &mut stop_signals).await;
    Ok(())
}

/// Any free port will do, since `status` tells which it is.
fn serve_page(ops: Arc<Ops>) -> io::Result<SocketAddr> {
    let listener = server::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr()?;
    tokio::spawn(server::serve(listener, ops, CancellationToken::new()));
    Ok(address)
}

async fn accept(mut socket: OwnedSocket, server: &Arc<SocketServer>, connections: &TaskTracker) {
    loop {
        connections.spawn(server.clone().serve(socket.accept().await));
    }
}

/// Completes when there has been no window for `exitAfter`, and the listings have ended. The next
/// window then finds their lists saved.
async fn until_unwanted(proxy: &Proxy, server: &SocketServer) {
    let mut windows = server.windows();
    loop {
        let _ = windows.wait_for(|windows| windows.is_empty()).await;
        let waiting = async {
            tokio::time::sleep(proxy.catalog.settings().exit_after).await;
            let instances = proxy.catalog.base_instances();
            join_all(instances.iter().map(|it| it.list(None))).await;
        };
        tokio::select! {
            biased;
            _ = windows.changed() => {}
            () = waiting => return,
        }
    }
}
