//! Verifies JWTs against the issuer's public keys, which are cached and fetched again so that key
//! rotations take effect.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use hashlink::LruCache;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use url::Url;

use super::credential::JWT_ID_PREFIX;
use super::{Credential, Unauthorized};
use crate::caller::MAX_NAME_BYTES;
use crate::config::Jwt;
use crate::http::client::{FetchError, FetchLimits, Fetched, HttpClient};

/// How long fetched keys count as fresh. This bounds how long a withdrawn key is still accepted, as
/// long as the issuer can be reached.
const KEYS_TTL: Duration = Duration::from_secs(300);
/// The shortest time between two fetches, so that forged tokens can't cause a flood of requests to
/// the issuer.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);
/// A token that is crowded out is only checked again.
const MAX_VERIFIED: usize = 8192;
const FETCH_LIMITS: FetchLimits = FetchLimits {
    timeout: Duration::from_secs(5),
    max_bytes: 1 << 20,
};

/// The cached public keys of the JWT issuer.
pub struct KeyCache(Arc<Shared>);

/// The state that the cache shares with its fetch tasks.
struct Shared {
    http_client: Arc<HttpClient>,
    key_set: ArcSwapOption<KeySet>,
    /// When the last fetch ended. The lock is held during a fetch, so only one runs at a time.
    last_fetch: Mutex<Option<Instant>>,
}

/// The usable keys from one fetch of `url`.
struct KeySet {
    url: Url,
    fetched_at: Instant,
    keys: Vec<PublicKey>,
    /// Checking a signature costs more than all the rest of a call. The results go with the keys,
    /// so a withdrawn key's tokens are refused as soon as they would be otherwise.
    verified: parking_lot::Mutex<LruCache<Presented, Verified>>,
}

/// A token's SHA-256, and the paths of the request that it came with.
pub type Presented = ([u8; 32], Vec<String>);

struct Verified {
    /// The settings that the token was checked against.
    jwt: Arc<Jwt>,
    expires: SystemTime,
    credential: Credential,
}

/// One of the issuer's keys, with its `kid` if it has one.
struct PublicKey {
    id: Option<String>,
    decoding_key: DecodingKey,
}

#[derive(Debug, thiserror::Error)]
enum KeySetError {
    #[error(transparent)]
    Fetch(FetchError),
    #[error("the answer ({0}) is not a key set")]
    NotAKeySet(http::StatusCode),
}

impl KeySet {
    /// Returns the token's claims or what is wrong with them, or `None` if no key in the set signed
    /// the token. Without a `key_id`, every key is tried.
    fn decode(
        &self,
        token: &str,
        key_id: Option<&str>,
        validation: &Validation,
    ) -> Option<Result<Value, Unauthorized>> {
        for key in &self.keys {
            if key_id.is_some() && key.id.as_deref() != key_id {
                continue;
            }
            let error = match jsonwebtoken::decode::<Value>(token, &key.decoding_key, validation) {
                Ok(verified) => return Some(Ok(verified.claims)),
                Err(error) => error,
            };
            match error.into_kind() {
                ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature => {
                    return Some(Err(Unauthorized::Invalid("it is expired or not yet valid")));
                }
                ErrorKind::InvalidIssuer
                | ErrorKind::InvalidAudience
                | ErrorKind::MissingRequiredClaim(_) => {
                    return Some(Err(Unauthorized::Invalid(
                        "its iss, aud or exp is missing or not for this proxy",
                    )));
                }
                // Another key may have signed the token.
                _ => {}
            }
        }
        None
    }
}

impl KeyCache {
    pub fn new(http_client: Arc<HttpClient>) -> Self {
        Self(Arc::new(Shared {
            http_client,
            key_set: ArcSwapOption::empty(),
            last_fetch: Mutex::default(),
        }))
    }

    /// The credential of a token that [`Self::verify`] has accepted, and would accept again.
    pub fn recall(&self, jwt: &Arc<Jwt>, presented: &Presented) -> Option<Credential> {
        let key_set = self.cached(&jwt.jwks_url)?;
        let mut all = key_set.verified.lock();
        let verified = all.get(presented)?;
        let holds = Arc::ptr_eq(&verified.jwt, jwt) && SystemTime::now() < verified.expires;
        holds.then(|| verified.credential.clone())
    }

    /// Checks a token's signature and claims, and returns the credential that the token proves.
    pub async fn verify(
        &self,
        jwt: &Arc<Jwt>,
        token: &str,
        presented: Presented,
    ) -> Result<Credential, Unauthorized> {
        let (_, resource_paths) = &presented;
        let header = jsonwebtoken::decode_header(token).map_err(|_| {
            Unauthorized::Invalid("it is neither a known key nor a JWT of a supported algorithm")
        })?;
        if matches!(
            header.alg,
            Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512
        ) {
            return Err(Unauthorized::Invalid(
                "it is not signed with a public-key algorithm",
            ));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&jwt.issuer]);
        validation.set_audience(&accepted_audiences(jwt, resource_paths));
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;

        let decode = |key_set: Arc<KeySet>| {
            let claims = key_set.decode(token, header.kid.as_deref(), &validation)?;
            Some((claims, key_set))
        };
        let (claims, key_set) = match self.cached(&jwt.jwks_url).and_then(decode) {
            Some(decoded) => decoded,
            None => {
                // No cached key signed the token, but the issuer may have rotated its keys.
                let _ = self.refresh(&jwt.jwks_url).await;
                let key_set = self.cached(&jwt.jwks_url).ok_or(Unauthorized::NoKeys)?;
                decode(key_set).ok_or(Unauthorized::Invalid(
                    "it is not signed with one of the issuer's keys",
                ))?
            }
        };
        let claims = claims?;
        let credential = credential_from_claims(jwt, &claims)?;
        if let Some(expires) = expiry(&claims) {
            let verified = Verified {
                jwt: jwt.clone(),
                expires,
                credential: credential.clone(),
            };
            key_set.verified.lock().insert(presented, verified);
        }
        Ok(credential)
    }

    /// The cached keys from `url`. Stale keys are still returned, while new ones are fetched in the
    /// background.
    fn cached(&self, url: &Url) -> Option<Arc<KeySet>> {
        let key_set = self
            .0
            .key_set
            .load_full()
            .filter(|key_set| key_set.url == *url)?;
        let is_stale = key_set.fetched_at.elapsed() > KEYS_TTL;
        // The lock can be taken only when no fetch is running.
        if is_stale && self.0.last_fetch.try_lock().is_ok() {
            self.refresh(url);
        }
        Some(key_set)
    }

    fn refresh(&self, url: &Url) -> JoinHandle<()> {
        tokio::spawn(self.0.clone().fetch(url.clone()))
    }
}

impl Shared {
    /// Replaces the cached keys with those at `url`. If the fetch fails, the old keys stay in use.
    async fn fetch(self: Arc<Self>, url: Url) {
        let mut last_fetch = self.last_fetch.lock().await;
        if last_fetch.is_some_and(|time| time.elapsed() < MIN_FETCH_INTERVAL) {
            return;
        }

        let response = self
            .http_client
            .fetch(&url, Default::default(), None, FETCH_LIMITS)
            .await;
        *last_fetch = Some(Instant::now());
        match response.map_err(KeySetError::Fetch).and_then(parse_key_set) {
            Ok(keys) => {
                let key_set = KeySet {
                    url,
                    fetched_at: Instant::now(),
                    keys,
                    verified: LruCache::new(MAX_VERIFIED).into(),
                };
                self.key_set.store(Some(Arc::new(key_set)));
            }
            Err(cause) => tracing::warn!("can't fetch the keys at auth.jwt.jwksUrl: {cause}"),
        }
    }
}

/// A client asks for a token for the URL that it connects to, such as a profile's. So where an
/// audience is the proxy's own URL, the URL of the requested path counts too. The request's `Host`
/// has no say in it, because the client chooses that.
fn accepted_audiences(jwt: &Jwt, resource_paths: &[String]) -> Vec<String> {
    let mut accepted = jwt.audiences.clone();
    for url in jwt
        .audiences
        .iter()
        .filter_map(|audience| Url::parse(audience).ok())
    {
        if url.origin().is_tuple() && matches!(url.path(), "/" | "/mcp" | "/mcp/") {
            let origin = url.origin().ascii_serialization();
            accepted.extend(resource_paths.iter().map(|path| format!("{origin}{path}")));
        }
    }
    accepted
}

fn expiry(claims: &Value) -> Option<SystemTime> {
    let seconds = Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(seconds)
}

/// Reads a JWK set. A key of an unsupported kind is skipped, so that the other keys stay usable.
fn parse_key_set(response: Fetched) -> Result<Vec<PublicKey>, KeySetError> {
    let Fetched { status, body, .. } = response;
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    match document["keys"].as_array() {
        Some(keys) if status.is_success() => Ok(keys.iter().filter_map(parse_key).collect()),
        _ => Err(KeySetError::NotAKeySet(status)),
    }
}

/// Returns `None` for a key that is malformed, unsupported or meant for encryption.
fn parse_key(key: &Value) -> Option<PublicKey> {
    if key["use"] == "enc" {
        return None;
    }
    let jwk: Jwk = serde_json::from_value(key.clone()).ok()?;
    let decoding_key = DecodingKey::from_jwk(&jwk).ok()?;
    Some(PublicKey {
        id: jwk.common.key_id.clone(),
        decoding_key,
    })
}

/// Reads the tenant, the user and the profiles from the claims of a verified token.
fn credential_from_claims(jwt: &Jwt, claims: &Value) -> Result<Credential, Unauthorized> {
    // A claim's name is first looked up whole, because many names are URLs with dots in them, and
    // then as a path such as `realm_access.roles`.
    let claim = |name: &str| {
        claims.get(name).or_else(|| {
            name.split('.')
                .try_fold(claims, |value, key| value.get(key))
        })
    };
    let user = claim(&jwt.user_claim)
        .and_then(Value::as_str)
        .filter(|user| !user.is_empty());
    let user = user.ok_or(Unauthorized::Invalid(
        "its user claim is missing, empty or not a string",
    ))?;
    let read_tenant = |name: &str| {
        tenant_name(claim(name)).ok_or(Unauthorized::Invalid(
            "its tenant claim is missing, or is not a name",
        ))
    };
    let tenant = jwt.tenant_claim.as_deref().map(read_tenant).transpose()?;
    let profiles = jwt.profiles_claim.as_deref().map(|name| match claim(name) {
        Some(Value::Array(names)) => names
            .iter()
            .filter_map(Value::as_str)
            .map(String::from)
            .collect(),
        Some(Value::String(names)) => names.split_whitespace().map(String::from).collect(),
        _ => Arc::default(),
    });
    Ok(Credential {
        id: Some(format!("{JWT_ID_PREFIX}{user}").into()),
        tenant,
        user: Some(user.into()),
        profiles,
    })
}

/// Many providers number their organizations.
fn tenant_name(claim: Option<&Value>) -> Option<Arc<str>> {
    let name = match claim? {
        Value::String(name) => name.clone(),
        Value::Number(number) => number.to_string(),
        _ => return None,
    };
    (1..=MAX_NAME_BYTES)
        .contains(&name.len())
        .then(|| name.into())
}
