//! Who a client is, from its bearer token.

use std::sync::Arc;

use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::jwt::KeyCache;
use crate::config::Auth;
use crate::http::client::HttpClient;

#[derive(Clone, Debug, Default)]
pub struct Credential {
    /// Tells credentials apart without giving them away, and outlives a JWT's renewal. `None` without `auth`.
    pub id: Option<Arc<str>>,
    /// `None` for an application, which may name its users.
    pub user: Option<Arc<str>>,
    pub(super) profiles: Option<Vec<String>>,
}

impl Credential {
    pub fn opens(&self, profile: &str) -> bool {
        self.profiles
            .as_ref()
            .is_none_or(|profiles| profiles.iter().any(|name| name == profile))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unauthorized {
    #[error("a bearer token is required")]
    Missing,
    #[error("the bearer token is not accepted: {0}")]
    Invalid(&'static str),
    #[error("the bearer token can't be checked, because the issuer's keys can't be fetched")]
    NoKeys,
}

pub struct Authenticator {
    keys: KeyCache,
}

impl Authenticator {
    pub fn new(http_client: Arc<HttpClient>) -> Self {
        Self {
            keys: KeyCache::new(http_client),
        }
    }

    pub async fn identify(
        &self,
        auth: &Auth,
        headers: &HeaderMap,
    ) -> Result<Credential, Unauthorized> {
        if !auth.is_on() {
            return Ok(Credential::default());
        }
        let token = bearer_token(headers).ok_or(Unauthorized::Missing)?;
        let digest = Sha256::digest(token);
        // Every key is compared, so the time taken doesn't say which one came close.
        let key = auth.keys.iter().fold(None, |found, key| {
            bool::from(key.digest.ct_eq(&digest))
                .then_some(key)
                .or(found)
        });
        match (key, &auth.jwt) {
            (Some(key), _) => {
                let id = format!("key:{}", hex::encode(&Sha256::digest(digest)[..8]));
                Ok(Credential {
                    id: Some(id.into()),
                    user: key.user.as_deref().map(Arc::from),
                    profiles: key.profiles.clone(),
                })
            }
            (None, Some(jwt)) => Box::pin(self.keys.verify(jwt, token)).await,
            (None, None) => Err(Unauthorized::Invalid("it is not a known key")),
        }
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(http::header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Compares in constant time. Hashing first hides the length too.
pub fn is_same_secret(given: &str, secret: &str) -> bool {
    Sha256::digest(given).ct_eq(&Sha256::digest(secret)).into()
}
