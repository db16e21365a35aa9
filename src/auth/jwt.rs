//! Verifies JWTs against an issuer's keys, which are cached and follow its rotations.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use url::Url;

use super::{Credential, Unauthorized};
use crate::config::Jwt;
use crate::http::client::{Fetched, HttpClient};

/// How long a withdrawn key may still be accepted, while the issuer can be reached.
const KEYS_TTL: Duration = Duration::from_secs(300);
/// Made-up tokens must not turn into a flood of requests to the issuer.
const FETCH_SPACING: Duration = Duration::from_secs(2);

pub struct KeyCache(Arc<Shared>);

struct Shared {
    http_client: Arc<HttpClient>,
    keys: ArcSwapOption<Keys>,
    last_fetch: Mutex<Option<Instant>>,
}

struct Keys {
    url: Url,
    fetched: Instant,
    by_id: Vec<(Option<String>, DecodingKey)>,
}

impl Keys {
    /// The token's claims, or what is wrong with them. `None` if none of these keys signed it.
    fn open(
        &self,
        token: &str,
        id: Option<&str>,
        validation: &Validation,
    ) -> Option<Result<Value, &'static str>> {
        let mut named = self
            .by_id
            .iter()
            .filter(|(known, _)| id.is_none() || known.as_deref() == id);
        named.find_map(|(_, key)| {
            match jsonwebtoken::decode(token, key, validation).map_err(|it| it.into_kind()) {
                Ok(verified) => Some(Ok(verified.claims)),
                Err(ErrorKind::ExpiredSignature | ErrorKind::ImmatureSignature) => {
                    Some(Err("it is expired or not yet valid"))
                }
                Err(
                    ErrorKind::InvalidIssuer
                    | ErrorKind::InvalidAudience
                    | ErrorKind::MissingRequiredClaim(_),
                ) => Some(Err("its iss, aud or exp is missing or not for this proxy")),
                Err(_) => None,
            }
        })
    }
}

impl KeyCache {
    pub fn new(http_client: Arc<HttpClient>) -> Self {
        Self(Arc::new(Shared {
            http_client,
            keys: ArcSwapOption::empty(),
            last_fetch: Mutex::default(),
        }))
    }

    pub async fn verify(&self, jwt: &Jwt, token: &str) -> Result<Credential, Unauthorized> {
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
        validation.set_audience(&[&jwt.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;

        let open = |keys: Arc<Keys>| keys.open(token, header.kid.as_deref(), &validation);
        let claims = match self.cached(&jwt.jwks_url).and_then(open) {
            Some(claims) => claims,
            None => {
                let _ = self.refresh(&jwt.jwks_url).await;
                let keys = self.cached(&jwt.jwks_url).ok_or(Unauthorized::NoKeys)?;
                open(keys).unwrap_or(Err("it is not signed with one of the issuer's keys"))
            }
        };
        claims
            .and_then(|claims| credential(jwt, &claims))
            .map_err(Unauthorized::Invalid)
    }

    /// Old keys are still given, while new ones are fetched.
    fn cached(&self, url: &Url) -> Option<Arc<Keys>> {
        let keys = self.0.keys.load_full().filter(|keys| keys.url == *url)?;
        if keys.fetched.elapsed() > KEYS_TTL && self.0.last_fetch.try_lock().is_ok() {
            self.refresh(url);
        }
        Some(keys)
    }

    fn refresh(&self, url: &Url) -> JoinHandle<()> {
        tokio::spawn(self.0.clone().fetch(url.clone()))
    }
}

impl Shared {
    /// On failure the old keys stand.
    async fn fetch(self: Arc<Self>, url: Url) {
        let mut last_fetch = self.last_fetch.lock().await;
        if last_fetch.is_some_and(|time| time.elapsed() < FETCH_SPACING) {
            return;
        }
        let answer = self
            .http_client
            .fetch(
                &url,
                Default::default(),
                None,
                (Duration::from_secs(5), 1 << 20),
            )
            .await;
        *last_fetch = Some(Instant::now());
        let keys = answer.and_then(|Fetched { status, body, .. }| {
            let set = serde_json::from_slice::<Value>(&body)
                .ok()
                .filter(|set| status.is_success() && set["keys"].is_array());
            set.ok_or(format!("the answer ({status}) is not a key set"))
        });
        // One key of a kind that isn't supported must not cost the others.
        let usable = |key: &Value| {
            let key: Jwk = serde_json::from_value(key.clone())
                .ok()
                .filter(|_| key["use"] != "enc")?;
            Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
        };
        match keys {
            Ok(set) => {
                let by_id = set["keys"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(usable)
                    .collect();
                self.keys.store(Some(Arc::new(Keys {
                    url,
                    fetched: Instant::now(),
                    by_id,
                })));
            }
            Err(cause) => tracing::warn!("can't fetch the keys at auth.jwt.jwksUrl: {cause}"),
        }
    }
}

fn credential(jwt: &Jwt, claims: &Value) -> Result<Credential, &'static str> {
    // A name is first taken whole, since many are URLs, and then as a path such as `realm_access.roles`.
    let claim = |name: &str| {
        claims.get(name).or_else(|| {
            name.split('.')
                .try_fold(claims, |value, key| value.get(key))
        })
    };
    let user = claim(&jwt.user_claim)
        .and_then(Value::as_str)
        .filter(|user| !user.is_empty());
    let user = user.ok_or("its user claim is missing, empty or not a string")?;
    let profiles = jwt.profiles_claim.as_deref().map(|name| match claim(name) {
        Some(Value::Array(names)) => names
            .iter()
            .filter_map(Value::as_str)
            .map(String::from)
            .collect(),
        Some(Value::String(names)) => names.split_whitespace().map(String::from).collect(),
        _ => Vec::new(),
    });
    Ok(Credential {
        id: Some(format!("jwt:{user}").into()),
        user: Some(user.into()),
        profiles,
    })
}
