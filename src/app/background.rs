//! Runs the background proxy, which serves windows on a private socket until none has come for a while.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::reloader::{ReloadTriggers, Reloader};
use super::serve::{RECONCILE_QUEUE, admin_token, drain, random_token};
use super::visits::{Reception, ReceptionInputs};
use super::{AppError, Proxy, Setup, descriptors};
use crate::background::Place;
use crate::background::protocol::READY;
use crate::config::Secret;
use crate::frontend::Frontend;
use crate::http::server;
use crate::ops::{Ops, OpsInputs};
use crate::platform::signals::{ReloadSignal, StopSignals};
use crate::platform::{files, local_socket};

const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The pause after a failed `accept`, which keeps a lasting error from spinning the loop.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// A proxy that is stopping gives its place up within moments.
const PLACE_POLL_INTERVAL: Duration = Duration::from_millis(10);
const PLACE_POLLS: usize = 300;

pub async fn run_in_background(mut setup: Setup, place: Place) -> Result<(), AppError> {
    let occupied = occupy(&place).await?;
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
    let (listener, token) = listen(&place)?;
    let reception = Reception::new(ReceptionInputs {
        frontend: Frontend::new(proxy.relay.clone(), None, true),
        proxy: proxy.clone(),
        arrivals,
        config,
        page,
        admin_token,
        token,
    });
    tracing::info!(
        pid = std::process::id(),
        "the background proxy is listening"
    );
    // Whoever has started the proxy may have gone already.
    let _ = io::stdout().write_all(READY.as_bytes());

    let visits = TaskTracker::new();
    tokio::select! {
        () = accept(listener, &reception, &visits) => {}
        () = keep_log_small(&place) => {}
        () = until_unwanted(&proxy, &reception) => tracing::info!("no window is left"),
        () = proxy.services.draining.cancelled() => {}
        () = stop_signals.next() => {}
    }
    // The socket is closed by now, and a new proxy may start while this one drains.
    drop(occupied);
    reloader.abort();
    drain(&proxy, &visits, &mut stop_signals).await;
    Ok(())
}

async fn occupy(place: &Place) -> io::Result<std::fs::File> {
    for _ in 0..PLACE_POLLS {
        if let Some(occupied) = place.occupy()? {
            return Ok(occupied);
        }
        tokio::time::sleep(PLACE_POLL_INTERVAL).await;
    }
    Err(io::Error::other(
        "a background proxy for this config is running, but takes no connections",
    ))
}

/// Any free port will do, since `status` tells which it is.
fn serve_page(ops: Arc<Ops>) -> io::Result<SocketAddr> {
    let listener = server::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr()?;
    tokio::spawn(server::serve(listener, ops, CancellationToken::new()));
    Ok(address)
}

/// Returns the listener, and the token that its clients must give.
fn listen(place: &Place) -> io::Result<(local_socket::Listener, Secret)> {
    let token = random_token();
    files::replace_private(&place.token_file(), token.expose().as_bytes())?;
    // The last proxy has left its socket behind.
    let _ = std::fs::remove_file(place.socket());
    Ok((local_socket::Listener::bind(place.socket())?, token))
}

async fn accept(
    listener: local_socket::Listener,
    reception: &Arc<Reception>,
    visits: &TaskTracker,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(visits.spawn(reception.clone().serve(stream))),
            Err(error) => {
                tracing::warn!("can't accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn keep_log_small(place: &Place) {
    loop {
        let _ = place.rotate_log();
        tokio::time::sleep(LOG_CHECK_INTERVAL).await;
    }
}

/// Completes when there has been no window for `exitAfter`, and the listings have ended. The next
/// window then finds their lists saved.
async fn until_unwanted(proxy: &Proxy, reception: &Reception) {
    let mut windows = reception.windows();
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
