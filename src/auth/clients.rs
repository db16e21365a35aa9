//! Identifies a client by its bearer token, which is a static key or a JWT.

use std::sync::Arc;

use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::jwt::KeyCache;
use super::{Credential, Unauthorized};
use crate::config::Auth;
use crate::http::client::HttpClient;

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
        // The time that a look-up takes can tell only of the digest, which says nothing of the key.
        let digest: [u8; 32] = Sha256::digest(token).into();
        match (auth.keys.get(&digest), &auth.jwt) {
            (Some(key), _) => Ok(Credential {
                id: Some(key.id.clone()),
                tenant: key.tenant.clone(),
                user: key.user.clone(),
                profiles: key.profiles.clone(),
            }),
            (None, Some(jwt)) => {
                let presented = (digest, resource_paths());
                match self.jwt_keys.recall(jwt, &presented) {
                    Some(credential) => Ok(credential),
                    None => Box::pin(self.jwt_keys.verify(jwt, token, presented)).await,
                }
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
