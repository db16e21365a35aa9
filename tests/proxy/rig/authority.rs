//! A certificate authority of a test's own.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::*;

pub struct Authority(pub CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate for 127.0.0.1 and its key.
    pub fn issue(&self) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        [
            params.signed_by(&key, &self.0).unwrap().pem(),
            key.serialize_pem(),
        ]
    }

    pub fn install(&self, rig: &Rig) {
        let [cert, key] = self.issue();
        rig.write("ca.pem", self.0.pem());
        rig.write("cert.pem", cert.replace('\n', "\r\n"));
        rig.write("key.pem", key);
    }

    /// The status of a GET by a client that trusts only this authority, and has no certificate.
    pub async fn get(&self, url: &str) -> Option<u16> {
        let trusted = reqwest::Certificate::from_pem(self.0.pem().as_bytes()).unwrap();
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([trusted])
            .build()
            .unwrap();
        Some(client.get(url).send().await.ok()?.status().as_u16())
    }
}
