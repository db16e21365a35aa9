//! The `tls` sections of the listeners and of a server. Their files are watched like the config, so
//! a renewed certificate is picked up by a reload.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{WebPkiClientVerifier, danger::ClientCertVerifier};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use super::InvalidValue;
use super::read::node::Node;
use super::read::reader::{Context, Keys, Section, Setting};
use super::read::values::setting;

const PEM_START: &str = "-----BEGIN ";

pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// Says how to mend the faults of certificates that `openssl` makes by default. rustls has no
/// variants for them, so they are known by their text.
pub fn explain_tls_error(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    if text.contains("CaUsedAsEndEntity") {
        "the certificate is marked as an authority's; trust exactly that one, as with `tls.ca`, or issue one with basicConstraints CA:FALSE".into()
    } else if text.contains("UnsupportedCertVersion") {
        "the certificate is of X.509 version 1; issue one with a subjectAltName".into()
    } else if text.contains("not valid for any names") {
        "the certificate has no subjectAltName; issue one that has the host there".into()
    } else {
        text
    }
}

/// How the listeners speak TLS.
pub struct ListenerTls {
    /// Whether `clientCa` is set.
    pub checks_clients: bool,
    pub config: Arc<ServerConfig>,
    /// Like `config`, but lets a client in that shows no certificate, as a kubelet's probe doesn't.
    pub config_for_probes: Arc<ServerConfig>,
}

/// How the proxy speaks TLS to one server.
#[derive(Clone, PartialEq)]
pub struct ClientTls {
    /// Empty for the system's authorities.
    pub authorities: Vec<CertificateDer<'static>>,
    pub identity: Option<Identity>,
}

/// A certificate chain, and the private key that belongs to it.
#[derive(Clone)]
pub struct Identity(Arc<CertifiedKey>);

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.cert == other.0.cert
    }
}

impl Identity {
    pub fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.0.clone().into())
    }

    /// Reads `cert` and `key`, which come together or not at all.
    fn read(keys: &mut Keys) -> Option<Self> {
        let chain = keys.get::<Certificates>(
            "cert",
            "The proxy's certificate and its chain: a PEM file, or PEM text.",
        );
        let key = keys.get::<PrivateKey>(
            "key",
            "That certificate's private key: a PEM file, or PEM text.",
        );
        if keys.has("cert") != keys.has("key") {
            keys.error("key", "give both `cert` and `key`");
        }
        match CertifiedKey::from_der(chain?.0, key?.0, &crypto_provider()) {
            Ok(certified) => Some(Self(Arc::new(certified))),
            Err(error) => {
                // The two files may be read between the writes that renew them.
                keys.context.variables.sources.note_unusable();
                keys.error(
                    "key",
                    format!(
                        "`cert` and `key` can't be used: {}",
                        explain_tls_error(&error)
                    ),
                );
                None
            }
        }
    }
}

impl Section for ClientTls {
    fn read(keys: &mut Keys) -> Self {
        let authorities = keys.get::<Certificates>(
            "ca",
            "The only authorities to trust for it: a PEM file, or PEM text. Default: the system's.",
        );
        Self {
            authorities: authorities.map(|list| list.0).unwrap_or_default(),
            identity: Identity::read(keys),
        }
    }
}

impl Section for Option<ListenerTls> {
    fn read(keys: &mut Keys) -> Self {
        if !keys.has("cert") && !keys.has("key") {
            keys.error("cert", "`cert` and `key` are missing");
        }
        let identity = Identity::read(keys);
        let authorities = keys.get::<Certificates>(
            "clientCa",
            "Clients need a certificate from one of these authorities: a PEM file, or PEM text.",
        );
        let tls = ListenerTls::new(&identity?, authorities);
        tls.inspect_err(|error| {
            keys.error("clientCa", format!("`clientCa` can't be used: {error}"))
        })
        .ok()
    }
}

impl ListenerTls {
    fn new(
        identity: &Identity,
        client_authorities: Option<Certificates>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let configure = |verifier: Arc<dyn ClientCertVerifier>| {
            let builder = ServerConfig::builder_with_provider(crypto_provider())
                .with_safe_default_protocol_versions();
            builder.map(|builder| {
                Arc::new(
                    builder
                        .with_client_cert_verifier(verifier)
                        .with_cert_resolver(identity.resolver()),
                )
            })
        };
        let Some(Certificates(authorities)) = client_authorities else {
            let config = configure(WebPkiClientVerifier::no_client_auth())?;
            return Ok(Self {
                checks_clients: false,
                config_for_probes: config.clone(),
                config,
            });
        };
        let mut roots = RootCertStore::empty();
        for authority in authorities {
            roots.add(authority)?;
        }
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::new(roots), crypto_provider());
        Ok(Self {
            checks_clients: true,
            config: configure(verifier.clone().build()?)?,
            config_for_probes: configure(verifier.allow_unauthenticated().build()?)?,
        })
    }
}

struct Certificates(Vec<CertificateDer<'static>>);

setting!(Certificates, {"type": "string"}, |node, context| {
    let pem = read_pem(node, context, false)?;
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(Certificates(certificates)),
        _ => Err(unusable(context, "expected one or more certificates in PEM format")),
    }
});

struct PrivateKey(PrivateKeyDer<'static>);

setting!(PrivateKey, {"type": "string"}, |node, context| {
    let key = PrivateKeyDer::from_pem_slice(read_pem(node, context, true)?.as_bytes());
    key.map(PrivateKey).map_err(|_| unusable(context, "expected a private key in PEM format, with no passphrase"))
});

/// A file may be empty or cut short for a moment while it is renewed.
fn unusable(context: &mut Context, message: &str) -> InvalidValue {
    context.variables.sources.note_unusable();
    message.into()
}

/// Reads a value that is either PEM text or the path of a file with such text.
fn read_pem(node: &Node, context: &mut Context, is_secret: bool) -> Result<String, InvalidValue> {
    let value = String::read(node, context)?;
    if value.contains(PEM_START) {
        return Ok(value);
    }
    let variables = &mut context.variables;
    if !variables.may_read_files() {
        return Err("files are not allowed here; give the PEM text itself".into());
    }
    // A key that has lost its first line must not be repeated as if it were a path.
    let path = variables.locate(&value);
    match is_secret {
        true => variables
            .read_file(&path)
            .or(Err("can't read that file as text".into())),
        false => variables.read_public_file(&path),
    }
}
