//! One server's OAuth tokens: kept in the store, renewed early, and by one task of one process at a time.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use rmcp::transport::auth::{AuthorizationManager, AuthorizationMetadata};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::Url;

use crate::config::{Grant, OAuth, Remote, Secret};
use crate::http::client::{Fetched, HttpClient, basic_auth};
use crate::store::{RecordKind, Store};
use crate::wire::{Failure, FailureCode};

/// On the time and the size of an answer from an authorization server.
pub(super) const LIMITS: (Duration, usize) = (Duration::from_secs(20), 1 << 20);
/// Callers that raced for one failed renewal share its error instead of each trying again.
const RETRY_SPACING: Duration = Duration::from_secs(1);

pub struct Tokens {
    pub(super) server: String,
    pub(super) remote: Remote,
    pub(super) oauth: OAuth,
    pub(super) store: Store,
    pub(super) http_client: Arc<HttpClient>,
    current: ArcSwapOption<Record>,
    last_failure: Mutex<Option<(Instant, Failure)>>,
}

/// The stored format. It holds no secret that came from the config.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Record {
    /// A digest of the URL and the OAuth settings that this record was made under.
    pub terms: String,
    /// Counts the tokens got, to tell whether memory or the store is ahead.
    pub serial: u64,
    pub access: Option<Access>,
    pub refresh_token: Option<String>,
    pub scope: Option<String>,
    pub issuer: Option<Issuer>,
    /// The server's last `WWW-Authenticate`, which tells `login` where to go and what to ask for.
    pub challenge: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Access {
    token: String,
    renew_at_ms: u64,
    expires_at_ms: u64,
}

/// Where tokens come from, and as whom the proxy asks.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Issuer {
    pub token_url: String,
    pub resource: String,
    pub client_id: Option<String>,
    pub registered_secret: Option<String>,
    pub basic_auth: bool,
}

enum RenewalError {
    /// Only a new sign-in can help.
    Revoked(String),
    Passing(String),
}

impl Tokens {
    pub fn new(
        server: &str,
        remote: &Remote,
        store: Store,
        http_client: Arc<HttpClient>,
    ) -> Option<Arc<Self>> {
        let (oauth, remote) = (remote.oauth.clone()?, remote.clone());
        let (current, last_failure) = Default::default();
        Some(Arc::new(Self {
            server: server.into(),
            remote,
            oauth,
            store,
            http_client,
            current,
            last_failure,
        }))
    }

    /// Equal for two entries exactly when one's tokens are good for the other.
    pub fn terms(&self) -> String {
        hex::encode(Sha256::digest(format!(
            "{} {}",
            self.remote.url,
            self.oauth.fingerprint()
        )))
    }

    /// The `Authorization` to send. `None` before a sign-in: some servers answer without one.
    pub async fn bearer(self: &Arc<Self>) -> Result<Option<HeaderValue>, Failure> {
        match self.current.load().as_deref() {
            Some(Record {
                access: Some(access),
                ..
            }) if now_ms() < access.renew_at_ms => return Ok(access.header()),
            Some(record) if record.access.is_none() && !self.can_renew(record) => return Ok(None),
            _ => {}
        }
        self.renew(None).await
    }

    /// Gets a token other than `refused`. It runs as a task, so a caller that gives up can't lose a rotated token.
    pub async fn renew(
        self: &Arc<Self>,
        refused: Option<HeaderValue>,
    ) -> Result<Option<HeaderValue>, Failure> {
        let this = self.clone();
        let renewal = tokio::spawn(async move { this.renew_alone(refused).await });
        renewal
            .await
            .unwrap_or_else(|_| Err(Failure::unavailable("the proxy is shutting down")))
    }

    async fn renew_alone(
        &self,
        refused: Option<HeaderValue>,
    ) -> Result<Option<HeaderValue>, Failure> {
        let mut last_failure = self.last_failure.lock().await;
        let _across_processes =
            tokio::time::timeout(LIMITS.0 * 2, self.store.lock(&self.server)).await;
        let record = self.load().await;
        // Another task or process may have renewed it meanwhile.
        let usable = record
            .access
            .clone()
            .filter(|access| access.header() != refused);
        if usable
            .as_ref()
            .is_some_and(|access| now_ms() < access.renew_at_ms)
            || !self.can_renew(&record)
        {
            return Ok(usable.and_then(|access| access.header()));
        }
        let failure = match last_failure
            .as_ref()
            .filter(|(time, _)| time.elapsed() < RETRY_SPACING)
        {
            Some((_, failure)) => failure.clone(),
            None => match self.obtain(record).await {
                Ok(access) => return Ok(access.header()),
                Err(failure) => last_failure.insert((Instant::now(), failure)).1.clone(),
            },
        };
        // An early renewal that fails leaves a token that is still good.
        usable
            .filter(|access| now_ms() < access.expires_at_ms)
            .map(|access| access.header())
            .ok_or(failure)
    }

    /// The server turned a request down for its credentials, and renewing didn't help.
    pub async fn refused(&self, challenge: Option<&HeaderValue>) -> Failure {
        if let Some(challenge) = challenge
            .and_then(|value| value.to_str().ok())
            .map(String::from)
        {
            let terms = self.terms();
            let note = move |record: Option<Record>| {
                let record = record
                    .filter(|record| record.terms == terms)
                    .unwrap_or_default();
                Ok::<_, ()>(Record {
                    terms,
                    challenge: Some(challenge),
                    ..record
                })
            };
            let _ = self
                .store
                .update(RecordKind::Tokens, &self.server, note)
                .await;
        }
        self.sign_in_needed("the server wants a sign-in")
    }

    /// Takes up a sign-in or sign-out made by another process. True if there was one.
    pub async fn reconsider(&self) -> bool {
        let _no_renewal = self.last_failure.lock().await;
        let serial = self.current.load().as_ref().map(|record| record.serial);
        if self
            .store
            .get::<Record>(RecordKind::Tokens, &self.server)
            .await
            .is_ok_and(|record| record.is_none())
        {
            self.current.store(None);
        }
        serial.is_some() && serial != Some(self.load().await.serial)
    }

    fn can_renew(&self, record: &Record) -> bool {
        self.oauth.grant != Grant::AuthorizationCode || record.refresh_token.is_some()
    }

    fn sign_in_needed(&self, cause: &str) -> Failure {
        let mend = match self.oauth.grant {
            Grant::AuthorizationCode => {
                format!(
                    "run `mcp-sidecar login {}` with the proxy's --config",
                    shell_words::quote(&self.server)
                )
            }
            Grant::ClientCredentials | Grant::RefreshToken => "check its `oauth` settings".into(),
        };
        Failure::not_sent(FailureCode::AuthRequired, format!("{cause}; {mend}"))
    }

    /// The newer of the stored record and the one in memory, which is ahead if saving failed.
    pub(super) async fn load(&self) -> Record {
        let terms = self.terms();
        let stored = self
            .store
            .get::<Record>(RecordKind::Tokens, &self.server)
            .await
            .ok()
            .flatten();
        let known = self
            .current
            .load()
            .as_deref()
            .cloned()
            .into_iter()
            .chain(stored.filter(|it| it.terms == terms));
        let record = known.max_by_key(|record| record.serial).unwrap_or(Record {
            terms,
            ..Record::default()
        });
        self.current.store(Some(Arc::new(record.clone())));
        record
    }

    async fn save(&self, record: Record) {
        if let Err(error) = self
            .store
            .put(RecordKind::Tokens, &self.server, &record)
            .await
        {
            tracing::warn!(
                server = self.server,
                "its tokens are kept only in memory: {error}"
            );
        }
        self.current.store(Some(Arc::new(record)));
    }

    async fn obtain(&self, mut record: Record) -> Result<Access, Failure> {
        match self.ask_issuer(&mut record).await {
            Ok(access) => {
                self.save(record).await;
                Ok(access)
            }
            Err(RenewalError::Revoked(cause)) => {
                if record.refresh_token.take().is_some() {
                    self.save(Record {
                        serial: record.serial + 1,
                        ..record
                    })
                    .await;
                }
                Err(self.sign_in_needed(&cause))
            }
            Err(RenewalError::Passing(cause)) => {
                Err(Failure::unavailable(format!("can't get a token: {cause}")))
            }
        }
    }

    /// The token request is our own because rmcp's has no room for `audience` and other extra fields.
    async fn ask_issuer(&self, record: &mut Record) -> Result<Access, RenewalError> {
        let issuer = match record.issuer.clone() {
            Some(issuer) => issuer,
            None => self.find_issuer().await.map_err(RenewalError::Passing)?,
        };
        let seed = self.oauth.refresh_token.as_ref().map(Secret::expose);
        let mut form = match record.refresh_token.as_deref().or(seed) {
            Some(token) if self.oauth.grant != Grant::ClientCredentials => {
                vec![("grant_type", "refresh_token"), ("refresh_token", token)]
            }
            _ => vec![("grant_type", "client_credentials")],
        };
        form.push(("resource", &issuer.resource));
        form.extend(
            self.oauth
                .scope
                .as_deref()
                .filter(|_| record.issuer.is_none())
                .map(|scope| ("scope", scope)),
        );
        form.extend(
            self.oauth
                .audience
                .as_deref()
                .map(|audience| ("audience", audience)),
        );
        form.extend(
            self.oauth
                .extra_token_params
                .iter()
                .map(|(key, value)| (key.as_str(), value.expose())),
        );

        let url = self
            .oauth
            .token_url
            .clone()
            .or_else(|| issuer.token_url.parse().ok());
        let url = url.ok_or(RenewalError::Passing(
            "the token endpoint is not a URL".into(),
        ))?;
        let standard = [
            (ACCEPT, "application/json"),
            (CONTENT_TYPE, "application/x-www-form-urlencoded"),
        ];
        let mut headers: HeaderMap = standard
            .into_iter()
            .map(|(name, it)| (name, HeaderValue::from_static(it)))
            .collect();
        let secret = issuer.registered_secret.as_deref().or(self
            .oauth
            .client_secret
            .as_ref()
            .map(Secret::expose));
        let escape =
            |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        match (issuer.client_id.as_deref(), secret) {
            (Some(id), Some(secret)) if issuer.basic_auth => {
                headers.insert(AUTHORIZATION, basic_auth(&escape(id), &escape(secret)));
            }
            (id, secret) => {
                form.extend(id.map(|id| ("client_id", id)));
                form.extend(secret.map(|secret| ("client_secret", secret)));
            }
        }

        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        let fetched = self
            .http_client
            .fetch(&url, headers, Some(form.into()), LIMITS)
            .await;
        let Fetched { status, body, .. } = fetched.map_err(RenewalError::Passing)?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(access) = status
            .is_success()
            .then(|| record.accept(&answer))
            .flatten()
        {
            record
                .refresh_token
                .take_if(|token| Some(token.as_str()) == seed);
            return Ok(access);
        }
        // Only the error's code is shown: its description may quote what was sent.
        Err(match answer["error"].as_str() {
            Some(code @ ("invalid_grant" | "invalid_client" | "unauthorized_client"))
                if !status.is_server_error() =>
            {
                RenewalError::Revoked(format!("the token endpoint answered {code}"))
            }
            _ => RenewalError::Passing(format!(
                "the token endpoint answered {status} with no token"
            )),
        })
    }

    async fn find_issuer(&self) -> Result<Issuer, String> {
        let client_id = self.oauth.client_id.clone();
        let resource = self.resource().to_string();
        if self.oauth.token_url.is_some() {
            return Ok(Issuer {
                token_url: String::new(),
                resource,
                client_id,
                registered_secret: None,
                basic_auth: false,
            });
        }
        let found = self
            .manager()
            .await?
            .resolve_metadata()
            .await
            .map_err(|error| error.to_string())?;
        Ok(Issuer::new(&found.metadata, resource, client_id))
    }

    /// The server's URL without the parts that may hold a secret.
    fn resource(&self) -> Url {
        let mut url = self.remote.url.clone();
        url.set_query(None);
        url.set_fragment(None);
        let _ = (url.set_username(""), url.set_password(None));
        url
    }

    pub(super) async fn manager(&self) -> Result<AuthorizationManager, String> {
        // In a cluster or behind a VPN, the identity provider has a private address.
        AuthorizationManager::new_allowing_private_addresses(self.resource())
            .await
            .map_err(|error| error.to_string())
    }
}

impl Issuer {
    pub fn new(
        metadata: &AuthorizationMetadata,
        resource: String,
        client_id: Option<String>,
    ) -> Self {
        let methods = metadata
            .additional_fields
            .get("token_endpoint_auth_methods_supported")
            .and_then(Value::as_array);
        let supports =
            |method: &str| methods.is_some_and(|methods| methods.iter().any(|it| it == method));
        let basic_auth = supports("client_secret_basic") || !supports("client_secret_post");
        Self {
            token_url: metadata.token_endpoint.clone(),
            resource,
            client_id,
            registered_secret: None,
            basic_auth,
        }
    }
}

impl Record {
    /// Takes in a token endpoint's answer. A refresh token that it doesn't replace stays good.
    pub fn accept(&mut self, answer: &Value) -> Option<Access> {
        let text = |key: &str| answer[key].as_str().map(String::from);
        let seconds = answer["expires_in"]
            .as_f64()
            .or_else(|| text("expires_in")?.parse().ok());
        let life_ms = seconds.map_or(u64::from(u32::MAX) * 1000, |seconds| {
            (seconds * 1000.0) as u64
        });
        let expires_at_ms = now_ms().saturating_add(life_ms);
        let access = Access {
            token: text("access_token")?,
            renew_at_ms: expires_at_ms - (life_ms / 2).min(60_000),
            expires_at_ms,
        };
        self.serial += 1;
        self.access = Some(access.clone());
        self.refresh_token = text("refresh_token").or(self.refresh_token.take());
        self.scope = text("scope").or(self.scope.take());
        Some(access)
    }
}

impl Access {
    fn header(&self) -> Option<HeaderValue> {
        let mut value = HeaderValue::try_from(format!("Bearer {}", self.token)).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as u64
}
