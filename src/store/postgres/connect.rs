//! Opens connections to PostgreSQL.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_postgres::config::Host;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::config::StoreUrl;
use crate::store::error::Cause;

type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type Connection = tokio_postgres::Connection<Socket, TlsStream>;

#[derive(Clone)]
pub struct Connector {
    url: Arc<StoreUrl>,
    /// As it was made for the control connection.
    tls: Arc<Mutex<Option<MakeRustlsConnect>>>,
}

impl Connector {
    pub fn new(url: &StoreUrl) -> Self {
        let mut url = url.clone();
        if url.connection.get_application_name().is_none() {
            url.connection.application_name(env!("CARGO_PKG_NAME"));
        }
        Self {
            url: Arc::new(url),
            tls: Arc::default(),
        }
    }

    /// How errors name the database.
    pub fn place(&self) -> String {
        match self.url.connection.get_hosts() {
            [Host::Tcp(host)] => format!("PostgreSQL at {host}"),
            _ => "PostgreSQL".into(),
        }
    }

    /// The URL's files are read each time, so that renewed certificates are picked up.
    pub async fn connect_control(&self) -> Result<(Client, Connection), Cause> {
        let tls =
            tls::client_config(&self.url).map_err(|error| Cause::Postgres(error.to_string()))?;
        let tls = MakeRustlsConnect::new(tls);
        *self.tls.lock() = Some(tls.clone());
        Ok(self.url.connection.connect(tls).await?)
    }
}

impl deadpool_postgres::Connect for Connector {
    fn connect(
        &self,
        _: &Config,
    ) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            let tls = self.tls.lock().clone();
            let tls = tls.expect("the pool is used only once the control connection is open");
            let (client, connection) = self.url.connection.connect(tls).await?;
            Ok((client, tokio::spawn(async { drop(connection.await) })))
        })
    }
}
