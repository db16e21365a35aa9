//! Identifies a client by its bearer token, which is a static key or a JWT.

use std::sync::Arc;

use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::jwt::KeyCache;
use super::{Credential, Unauthorized};
use crate::config::Auth;
use crate::http::client::HttpClient;

/// How many bytes of a hash go into a static key's credential id.
const KEY_ID_BYTES: usize = 8;

/// Checks bearer tokens against the `auth` settings.
pub struct Authenticator {
    jwt_keys: KeyCache,
}

impl Authenticator {
    pub fn new(http_client: Arc<HttpClient>) -> Self {
        Self {
            jwt_keys: KeyCache::new(http_client),
        }
    }

    /// Finds the credential for a request's bearer token. Static keys are tried before JWTs. When
    /// `auth` is off, every request gets an unrestricted credential.
    pub async fn identify(
        &self,
        auth: &Auth,
        headers: &HeaderMap,
        resource_paths: impl FnOnce() -> Vec<String>,
    ) -> Result<Credential, Unauthorized> {
        if !auth.is_on() {
            return Ok(Credential::default());
        }
        let token = bearer_token(headers).ok_or(Unauthorized::Missing)?;
        let digest = Sha256::digest(token);
        // Every key is compared, even after a match, so that the time taken doesn't reveal which
        // key came close.
        let mut matching_key = None;
        for key in &auth.keys {
            if bool::from(key.digest.ct_eq(&digest)) {
                matching_key = Some(key);
            }
        }
        match (matching_key, &auth.jwt) {
            (Some(key), _) => {
                let id = format!(
                    "key:{}",
                    hex::encode(&Sha256::digest(digest)[..KEY_ID_BYTES])
                );
                Ok(Credential {
                    id: Some(id.into()),
                    tenant: key.tenant.clone(),
                    user: key.user.clone(),
                    profiles: key.profiles.clone(),
                })
            }
            (None, Some(jwt)) => {
                Box::pin(self.jwt_keys.verify(jwt, token, &resource_paths())).await
            }
            (None, None) => Err(Unauthorized::Invalid("it is not a known key")),
        }
    }
}

/// The token of an `Authorization: Bearer` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Compares two secrets in constant time. Both are hashed first, which hides their lengths too.
pub fn is_same_secret(given: &str, secret: &str) -> bool {
    Sha256::digest(given).ct_eq(&Sha256::digest(secret)).into()
}
