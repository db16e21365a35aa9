//! Which authorities the proxy trusts, and which certificate it shows.

use std::sync::{Arc, OnceLock};

use http::Uri;
use rustls_platform_verifier::{BuilderVerifierExt, Verifier};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::{ClientConfig, Error, RootCertStore};
use url::Url;

use crate::config::{ClientTls, crypto_provider};

/// A connector is built on first use, because the system's root certificates take megabytes.
type LazyConnector = OnceLock<Result<TlsConnector, Error>>;

/// By default, the operating system's authorities are trusted and no certificate is shown.
#[derive(Default)]
pub struct Trust {
    server: Option<ServerTrust>,
    for_others: LazyConnector,
    /// What to ask for in the handshake, in place of the host that is dialled.
    pub server_name: Option<&'static str>,
}

/// The `tls` of one server's entry.
struct ServerTrust {
    origin: url::Origin,
    tls: ClientTls,
    connector: LazyConnector,
}

impl Trust {
    pub fn of_server(url: &Url, tls: &ClientTls) -> Self {
        let server = ServerTrust {
            origin: url.origin(),
            tls: tls.clone(),
            connector: OnceLock::new(),
        };
        Self {
            server: Some(server),
            ..Self::default()
        }
    }

    pub fn fixed(config: Arc<ClientConfig>, server_name: &'static str) -> Self {
        Self {
            server: None,
            for_others: Ok(config.into()).into(),
            server_name: Some(server_name),
        }
    }

    /// Only the server itself is shown the certificate, and held to its `ca`. For any other peer,
    /// such as its identity provider, that authority counts beside the system's.
    pub fn connector_for(&self, peer: &Uri) -> Result<TlsConnector, Error> {
        let Some(server) = &self.server else {
            return self.for_others.get_or_init(|| for_others(&[])).clone();
        };
        let connector = match Url::parse(&peer.to_string()) {
            Ok(peer) if peer.origin() == server.origin => {
                server.connector.get_or_init(|| for_server(&server.tls))
            }
            _ => self
                .for_others
                .get_or_init(|| for_others(&server.tls.authorities)),
        };
        connector.clone()
    }
}

fn for_others(extra_authorities: &[CertificateDer<'static>]) -> Result<TlsConnector, Error> {
    let verifier = Verifier::new_with_extra_roots(extra_authorities.to_vec(), crypto_provider())?;
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?;
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(builder.with_no_client_auth()).into())
}

fn for_server(tls: &ClientTls) -> Result<TlsConnector, Error> {
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?;
    let builder = if tls.authorities.is_empty() {
        builder.with_platform_verifier()?
    } else {
        let mut roots = RootCertStore::empty();
        for authority in &tls.authorities {
            roots.add(authority.clone())?;
        }
        builder.with_root_certificates(roots)
    };
    let config = match &tls.identity {
        Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}
