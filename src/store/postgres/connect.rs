//! Opens connections to PostgreSQL.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, LoadBalanceHosts};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::control::SILENCE_LIMIT;
use super::{tls, within};
use crate::config::StoreUrl;
use crate::store::error::Cause;

/// Each host has this long to itself before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);

type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type Connection = tokio_postgres::Connection<Socket, TlsStream>;

#[derive(Clone)]
pub struct Connector {
    url: Arc<StoreUrl>,
    /// How the control connection was opened. The pool's connections go to the same host.
    chosen: Arc<Mutex<Option<(Config, MakeRustlsConnect)>>>,
}

impl Connector {
    pub fn new(url: &StoreUrl) -> Self {
        Self {
            url: Arc::new(url.clone()),
            chosen: Arc::default(),
        }
    }

    /// How errors name the database.
    pub fn place(&self) -> String {
        match &Vec::from_iter(self.url.hosts.iter().flat_map(Config::get_hosts))[..] {
            [Host::Tcp(host)] => format!("PostgreSQL at {host}"),
            _ => "PostgreSQL".into(),
        }
    }

    /// The URL's files are read each time, so that renewed certificates are picked up.
    pub async fn connect_control(&self) -> Result<(Client, Connection), Cause> {
        let tls =
            tls::client_config(&self.url).map_err(|error| Cause::Postgres(error.to_string()))?;
        let tls = MakeRustlsConnect::new(tls);
        let mut hosts = self.url.hosts.clone();
        if hosts[0].get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut hosts);
        }
        let attempts = (0..).zip(hosts).map(|(position, host)| {
            Box::pin(connect_after(HEAD_START * position, host, tls.clone()))
        });
        let ((host, connected), _) = select_ok(attempts).await?;
        *self.chosen.lock() = Some((host, tls));
        Ok(connected)
    }
}

/// The driver's own time limit covers only the TCP handshake, with each of the host's addresses.
async fn connect_after(
    delay: Duration,
    mut host: Config,
    tls: MakeRustlsConnect,
) -> Result<(Config, (Client, Connection)), Cause> {
    tokio::time::sleep(delay).await;
    let limit = host.get_connect_timeout().copied().unwrap_or(SILENCE_LIMIT);
    host.connect_timeout(limit / 2);
    if host.get_application_name().is_none() {
        host.application_name(env!("CARGO_PKG_NAME"));
    }
    let connected = within(limit, host.connect(tls)).await??;
    Ok((host, connected))
}

impl deadpool_postgres::Connect for Connector {
    fn connect(
        &self,
        _: &Config,
    ) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            let chosen = self.chosen.lock().clone();
            let (host, tls) =
                chosen.expect("the pool is used only once the control connection is open");
            let (client, connection) = host.connect(tls).await?;
            Ok((client, tokio::spawn(async { drop(connection.await) })))
        })
    }
}
