//! Opens a connection, directly or through the proxy that the environment names, with TLS if the
//! URL asks for it.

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

const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

/// A plain or TLS connection.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Opens connections. The TLS and proxy settings are loaded on first use, because the system's root
/// certificates take megabytes.
#[derive(Default)]
pub struct Dialer {
    tls: OnceLock<Result<TlsConnector, rustls::Error>>,
    proxies: OnceLock<Matcher>,
}

impl Dialer {
    /// Returns the proxy to use for an origin, if any. Loopback is never reached through a proxy.
    pub fn proxy_for(&self, origin: &Uri) -> Option<Intercept> {
        if crate::wire::headers::is_loopback(origin.host()?) {
            return None;
        }
        self.proxies
            .get_or_init(Matcher::from_env)
            .intercept(origin)
    }

    /// Connects to an origin. With a proxy, HTTPS is tunnelled and plain HTTP goes to the proxy.
    pub async fn dial(
        &self,
        origin: &Uri,
        proxy: Option<&Intercept>,
    ) -> Result<Stream, Box<dyn Error + Send + Sync>> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(TCP_KEEPALIVE));
        if origin.scheme_str() != Some("https") {
            let address = proxy.map_or(origin, Intercept::uri);
            let socket = tcp.call(address.clone()).await?;
            return Ok(Either::Left(socket.into_inner()));
        }
        let socket = match proxy {
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp.clone());
                if let Some(auth) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(auth.clone());
                }
                tunnel.call(origin.clone()).await?
            }
            None => tcp.call(origin.clone()).await?,
        };
        let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
        let server_name = host.to_owned().try_into()?;
        let tls = self.tls.get_or_init(system_tls_connector).clone()?;
        let stream = tls.connect(server_name, socket.into_inner()).await?;
        Ok(Either::Right(Box::new(stream)))
    }
}

/// Builds a TLS connector that trusts the operating system's root certificates.
fn system_tls_connector() -> Result<TlsConnector, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_platform_verifier()?
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
