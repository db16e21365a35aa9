//! TLS to PostgreSQL. Its `sslmode` has levels of checking that rustls has no verifiers for.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use rustls_platform_verifier::BuilderVerifierExt;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::config::{CertificateCheck, StoreUrl, crypto_provider};

pub fn client_config(url: &StoreUrl) -> Result<ClientConfig, Box<dyn Error>> {
    let versions = match url.needs_tls_1_3 {
        true => &[&rustls::version::TLS13][..],
        false => rustls::DEFAULT_VERSIONS,
    };
    let builder =
        ClientConfig::builder_with_provider(crypto_provider()).with_protocol_versions(versions)?;
    let builder = match (&url.authorities, url.check) {
        (None, CertificateCheck::IssuerAndName) => builder.with_platform_verifier()?,
        (file, check) => {
            let authorities = file.as_deref().map(read_certificates).transpose()?;
            let verifier = Verifier::new(authorities.unwrap_or_default(), check)?;
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
        }
    };
    let mut config = match &url.identity {
        Some((cert, key)) => {
            let unreadable =
                |_| format!("{}: can't read a private key in PEM format", key.display());
            let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable)?;
            builder.with_client_auth_cert(read_certificates(cert)?, key)?
        }
        None => builder.with_no_client_auth(),
    };
    // `sslnegotiation=direct` needs this.
    config.alpn_protocols = vec![b"postgresql".into()];
    config.enable_sni = url.sends_host_name;
    Ok(config)
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Box<dyn Error>> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    match certificates {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(format!("{}: can't read a certificate in PEM format", file.display()).into()),
    }
}

#[derive(Debug)]
struct Verifier {
    check: CertificateCheck,
    authorities: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(
        authorities: Vec<CertificateDer<'static>>,
        check: CertificateCheck,
    ) -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        for authority in &authorities {
            roots.add(authority.clone())?;
        }
        Ok(Self {
            check,
            authorities,
            roots,
            algorithms: crypto_provider().signature_verification_algorithms,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        // A self-signed certificate is commonly given as its own authority.
        if self.check != CertificateCheck::Nothing && !self.authorities.contains(certificate) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if self.check == CertificateCheck::IssuerAndName {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
