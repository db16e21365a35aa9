//! Opens a connection: directly or through the proxy that the environment names, and with TLS if need be.

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::{self, ClientConfig};
use tokio_util::either::Either;
use tower_service::Service;

pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Both parts are made on first use: the system's root certificates take megabytes.
#[derive(Default)]
pub struct Dialer {
    tls: OnceLock<Result<TlsConnector, rustls::Error>>,
    proxies: OnceLock<Matcher>,
}

impl Dialer {
    /// Loopback is never reached through a proxy.
    pub fn proxy_for(&self, origin: &Uri) -> Option<Intercept> {
        let is_remote = !crate::wire::headers::is_loopback(origin.host()?);
        is_remote.then(|| {
            self.proxies
                .get_or_init(Matcher::from_env)
                .intercept(origin)
        })?
    }

    pub async fn dial(
        &self,
        origin: &Uri,
        proxy: Option<&Intercept>,
    ) -> Result<Stream, Box<dyn Error + Send + Sync>> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(Duration::from_secs(15)));
        if origin.scheme_str() != Some("https") {
            return Ok(Either::Left(
                tcp.call(proxy.map_or(origin, Intercept::uri).clone())
                    .await?
                    .into_inner(),
            ));
        }
        let socket = match proxy.map(|proxy| {
            (
                Tunnel::new(proxy.uri().clone(), tcp.clone()),
                proxy.basic_auth(),
            )
        }) {
            Some((tunnel, Some(auth))) => {
                tunnel.with_auth(auth.clone()).call(origin.clone()).await?
            }
            Some((mut tunnel, None)) => tunnel.call(origin.clone()).await?,
            None => tcp.call(origin.clone()).await?,
        };
        let name = origin
            .host()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned()
            .try_into()?;
        let tls = self.tls.get_or_init(trusting_the_system).clone()?;
        Ok(Either::Right(Box::new(
            tls.connect(name, socket.into_inner()).await?,
        )))
    }
}

fn trusting_the_system() -> Result<TlsConnector, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_platform_verifier()?
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
