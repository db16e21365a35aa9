//! How a replica knows another: by its secret, which only those who can read the store have.
//!
//! A passed request carries a token made from the receiver's secret. If the receiver's listener
//! speaks TLS, both ends also show a key made from it (RFC 7250). So the listener's certificate
//! needn't name each pod, and replicas need no client certificates.

use std::sync::Arc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use http::HeaderValue;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio_rustls::rustls::client::AlwaysResolvesClientRawPublicKeys;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::verify_tls13_signature_with_raw_key;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

use crate::config::crypto_provider;

/// What a replica asks for in the handshake, to get this TLS in place of the listener's own.
pub const SERVER_NAME: &str = "replica.mcp-sidecar.invalid";

pub struct HopSecret {
    token: HeaderValue,
    key: Arc<SharedKey>,
}

impl HopSecret {
    pub fn new(secret: &str) -> Self {
        let derive = |purpose: &str| Sha256::digest(format!("{purpose} {secret}"));
        let mut token = HeaderValue::try_from(hex::encode(derive("token")))
            .expect("hex is a valid header value");
        token.set_sensitive(true);
        let key = SharedKey::from_seed(&derive("tls")).expect("any 32 bytes are an Ed25519 key");
        Self {
            token,
            key: Arc::new(key),
        }
    }

    pub fn token(&self) -> HeaderValue {
        self.token.clone()
    }

    pub fn is_token(&self, given: &HeaderValue) -> bool {
        self.token.as_bytes().ct_eq(given.as_bytes()).into()
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        let config = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(self.key.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
                self.key.0.clone(),
            )));
        Arc::new(config)
    }

    pub fn client_config(&self) -> Arc<ClientConfig> {
        let config = ClientConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(self.key.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.key.0.clone(),
            )));
        Arc::new(config)
    }
}

/// A key pair that both ends have. Each accepts only a peer that shows the same.
#[derive(Debug)]
struct SharedKey(Arc<CertifiedKey>);

impl SharedKey {
    fn from_seed(seed: &[u8]) -> Option<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).ok()?;
        let private = PrivatePkcs8KeyDer::from(pair.to_pkcs8v1().ok()?.as_ref().to_vec());
        let private = crypto_provider()
            .key_provider
            .load_private_key(private.into())
            .ok()?;
        let public = pair.public_key().as_der().ok()?.as_ref().to_vec();
        Some(Self(Arc::new(CertifiedKey::new(
            vec![public.into()],
            private,
        ))))
    }

    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        match self.0.cert.contains(shown) {
            true => Ok(()),
            false => Err(CertificateError::UnknownIssuer.into()),
        }
    }
}

/// The parts that the two verifier traits have in common.
macro_rules! verify_signatures_with_raw_key {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = crypto_provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SharedKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures_with_raw_key!();
}

impl ClientCertVerifier for SharedKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures_with_raw_key!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    async fn shakes_hands(client: Arc<ClientConfig>, server: Arc<ServerConfig>) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connecting = TlsConnector::from(client).connect(SERVER_NAME.try_into().unwrap(), near);
        let (connected, accepted) = tokio::join!(connecting, TlsAcceptor::from(server).accept(far));
        connected.is_ok() && accepted.is_ok()
    }

    #[tokio::test]
    async fn each_end_needs_the_secret() {
        let [own, other] = ["own", "other"].map(HopSecret::new);
        assert!(shakes_hands(own.client_config(), own.server_config()).await);
        assert!(!shakes_hands(other.client_config(), own.server_config()).await);

        // This client trusts the server, but has only a key of its own to show.
        let mut stranger = ClientConfig::clone(&own.client_config());
        stranger.client_auth_cert_resolver =
            other.client_config().client_auth_cert_resolver.clone();
        assert!(!shakes_hands(Arc::new(stranger), own.server_config()).await);
        assert!(own.is_token(&own.token()) && !own.is_token(&other.token()));
    }
}
