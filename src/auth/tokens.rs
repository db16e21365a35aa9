//! One server's OAuth tokens. They are kept in the store and renewed before they expire, by only
//! one task of one process at a time.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::challenge;
use super::discovery::{DiscoveryError, Provider};
use super::endpoint::{Endpoints, FETCH_LIMITS, TokenError};
use super::record::{Access, Issuer, Record};
use crate::config::{AuthMethod, Grant, OAuth, Redactor, Remote, Resource, Secret};
use crate::http::client::HttpClient;
use crate::store::Store;
use crate::wire::{Failure, FailureCode};

/// For this long after a renewal fails, callers share its error instead of each trying again.
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Obtains, stores and renews the OAuth tokens for one server.
pub struct Tokens {
    pub(super) server: String,
    pub(super) remote: Remote,
    pub(super) oauth: OAuth,
    pub(super) store: Store,
    pub(super) endpoints: Endpoints,
    /// The in-memory copy of the record, so that a request with a fresh token needn't read the
    /// store.
    current: ArcSwapOption<Record>,
    /// The last failed renewal. The lock is held during a renewal, so only one runs at a time.
    last_failure: Mutex<Option<(Instant, Failure)>>,
}

impl Tokens {
    /// Returns `None` if the server has no `oauth` settings.
    pub fn new(
        server: &str,
        remote: &Remote,
        store: Store,
        http_client: Arc<HttpClient>,
    ) -> Option<Arc<Self>> {
        let oauth = remote.oauth.clone()?;
        Some(Arc::new(Self {
            server: server.into(),
            remote: remote.clone(),
            oauth,
            store,
            endpoints: Endpoints::new(&remote.url, http_client),
            current: ArcSwapOption::empty(),
            last_failure: Mutex::default(),
        }))
    }

    /// A digest of the server's URL and OAuth settings. Two config entries have equal digests
    /// exactly when the tokens of one are valid for the other.
    pub fn settings_digest(&self) -> String {
        let settings = format!("{} {}", self.remote.url, self.oauth.fingerprint());
        hex::encode(Sha256::digest(settings))
    }

    /// The `Authorization` header to send, with a token that is renewed first if it is due. Before
    /// a sign-in the result is `None`, not an error, because some servers answer without a token.
    pub async fn bearer(self: &Arc<Self>) -> Result<Option<HeaderValue>, Failure> {
        match self.current.load().as_deref() {
            Some(Record {
                access: Some(access),
                ..
            }) if !access.is_due_for_renewal() => return Ok(access.header()),
            Some(record) if record.access.is_none() && !self.can_renew(record) => return Ok(None),
            _ => {}
        }
        self.renew(None).await
    }

    /// Masks the access token, which a server's error may quote.
    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        if let Some(record) = self.current.load().as_deref()
            && let Some(access) = &record.access
        {
            redactor.add(access.token());
        }
        redactor
    }

    /// Gets a token other than `refused`, which the server has turned down. The renewal runs as a
    /// task of its own, so that a caller that gives up can't lose a rotated refresh token.
    pub async fn renew(
        self: &Arc<Self>,
        refused: Option<HeaderValue>,
    ) -> Result<Option<HeaderValue>, Failure> {
        let this = self.clone();
        let renewal = tokio::spawn(async move { this.renew_exclusively(refused).await });
        renewal
            .await
            .unwrap_or_else(|_| Err(Failure::unavailable("the proxy is shutting down")))
    }

    /// Renews the token while holding the locks that keep other tasks and processes from doing so.
    async fn renew_exclusively(
        &self,
        refused: Option<HeaderValue>,
    ) -> Result<Option<HeaderValue>, Failure> {
        let mut last_failure = self.last_failure.lock().await;
        let _cross_process_lock = tokio::time::timeout(
            FETCH_LIMITS.timeout * 2,
            self.store.tokens.lock(&self.server),
        )
        .await;
        let record = self.load().await;

        // Another task or process may have renewed the token while this task waited for the locks.
        let usable = record
            .access
            .clone()
            .filter(|access| access.header() != refused);
        let is_fresh = usable
            .as_ref()
            .is_some_and(|access| !access.is_due_for_renewal());
        if is_fresh || !self.can_renew(&record) {
            return Ok(usable.and_then(|access| access.header()));
        }

        let recent_failure = last_failure
            .as_ref()
            .filter(|(failed_at, _)| failed_at.elapsed() < MIN_RETRY_INTERVAL);
        let failure = match recent_failure {
            Some((_, failure)) => failure.clone(),
            None => match self.obtain_and_save(record).await {
                Ok(access) => return Ok(access.header()),
                Err(failure) => {
                    *last_failure = Some((Instant::now(), failure.clone()));
                    failure
                }
            },
        };
        // Renewal starts early, so the old token may still be valid after a failure.
        match usable {
            Some(access) if !access.has_expired() => Ok(access.header()),
            _ => Err(failure),
        }
    }

    /// Returns the failure for a request whose credentials the server refused even after a renewal.
    /// The server's `challenge` is stored for the next `login`.
    pub async fn record_refusal(&self, challenge: Option<String>) -> Failure {
        if let Some(challenge) = challenge {
            let settings_digest = self.settings_digest();
            let set_challenge = move |record: Option<Record>| {
                let record = record
                    .filter(|record| record.settings_digest == settings_digest)
                    .unwrap_or_default();
                Ok::<_, ()>(Record {
                    settings_digest: settings_digest.clone(),
                    challenge: Some(challenge.clone()),
                    ..record
                })
            };
            let _ = self.store.tokens.update(&self.server, set_challenge).await;
        }
        self.sign_in_needed("the server wants a sign-in")
    }

    /// Picks up a sign-in or sign-out made by another process, and returns whether there was one.
    pub async fn reload_from_store(&self) -> bool {
        let _renewal_lock = self.last_failure.lock().await;
        let old_serial = self.current.load().as_ref().map(|record| record.serial);
        let is_signed_out = self
            .store
            .tokens
            .get::<Record>(&self.server)
            .await
            .is_ok_and(|record| record.is_none());
        if is_signed_out {
            self.current.store(None);
        }
        let Some(old_serial) = old_serial else {
            return false;
        };
        self.load().await.serial != old_serial
    }

    /// Whether a new token can be obtained without a person signing in.
    fn can_renew(&self, record: &Record) -> bool {
        self.oauth.grant != Grant::AuthorizationCode || record.refresh_token.is_some()
    }

    /// Builds an `AuthRequired` failure that tells the operator what to do.
    fn sign_in_needed(&self, cause: &str) -> Failure {
        let remedy = match self.oauth.grant {
            Grant::AuthorizationCode => {
                format!(
                    "run `mcp-sidecar login {}` with the proxy's --config",
                    shell_words::quote(&self.server)
                )
            }
            Grant::ClientCredentials | Grant::RefreshToken => "check its `oauth` settings".into(),
        };
        Failure::not_sent(FailureCode::AuthRequired, format!("{cause}; {remedy}"))
    }

    /// Returns and caches the newer of the stored record and the one in memory, which is ahead if
    /// saving failed. A record that was stored under other settings is ignored.
    pub(super) async fn load(&self) -> Record {
        let settings_digest = self.settings_digest();
        let stored = self
            .store
            .tokens
            .get::<Record>(&self.server)
            .await
            .ok()
            .flatten();
        let stored = stored.filter(|record| record.settings_digest == settings_digest);
        let in_memory = self.current.load().as_deref().cloned();
        let record = match (in_memory, stored) {
            (Some(in_memory), Some(stored)) if in_memory.serial > stored.serial => in_memory,
            (_, Some(stored)) => stored,
            (Some(in_memory), None) => in_memory,
            (None, None) => Record {
                settings_digest,
                ..Record::default()
            },
        };
        self.current.store(Some(Arc::new(record.clone())));
        record
    }

    async fn save(&self, record: Record) {
        if let Err(error) = self.store.tokens.put(&self.server, &record).await {
            tracing::warn!(
                server = self.server,
                "its tokens are kept only in memory: {error}"
            );
        }
        self.current.store(Some(Arc::new(record)));
    }

    /// Requests a new token and saves it. A revoked refresh token is removed from the record.
    async fn obtain_and_save(&self, mut record: Record) -> Result<Access, Failure> {
        let unavailable =
            |cause: &dyn Display| Failure::unavailable(format!("can't get a token: {cause}"));
        // A record has an issuer only after a sign-in, which has already settled the scope.
        let (issuer, scope) = match record.issuer.clone() {
            Some(issuer) => (issuer, None),
            None => self
                .discover_issuer()
                .await
                .map_err(|error| unavailable(&error))?,
        };

        let configured_refresh_token = self.oauth.refresh_token.as_ref().map(Secret::expose);
        let mut grant = match record.refresh_token.as_deref().or(configured_refresh_token) {
            Some(token) if self.oauth.grant != Grant::ClientCredentials => {
                vec![("grant_type", "refresh_token"), ("refresh_token", token)]
            }
            _ => vec![("grant_type", "client_credentials")],
        };
        grant.extend(scope.as_deref().map(|scope| ("scope", scope)));

        let error = match self
            .endpoints
            .request_token(&self.oauth, &issuer, &grant)
            .await
        {
            Ok(response) => {
                let access = record.apply_token_response(&response);
                // A refresh token that came from the config must not be stored.
                if record.refresh_token.as_deref() == configured_refresh_token {
                    record.refresh_token = None;
                }
                self.save(record).await;
                return access.ok_or_else(|| unavailable(&"the token is empty"));
            }
            Err(error) => error,
        };
        if matches!(error, TokenError::Revoked(_)) && record.refresh_token.take().is_some() {
            record.serial += 1;
            self.save(record).await;
        }
        Err(match error {
            TokenError::Revoked(_) | TokenError::Refused(_) => {
                self.sign_in_needed(&error.to_string())
            }
            _ => unavailable(&error),
        })
    }

    /// Finds the issuer and the scope for a grant that needs no sign-in. A configured `tokenUrl`
    /// skips discovery.
    async fn discover_issuer(&self) -> Result<(Issuer, Option<String>), DiscoveryError> {
        let client_id = self.oauth.client_id.clone();
        if self.oauth.token_url.is_some() {
            let issuer = Issuer {
                basic_auth: false,
                ..self.issuer(&Provider::default(), client_id)
            };
            return Ok((issuer, self.oauth.scope.clone()));
        }

        let challenge = challenge::fetch(&self.endpoints, &self.remote).await;
        let provider =
            Provider::discover(&self.endpoints, &self.oauth, &challenge.unwrap_or_default())
                .await?;

        let needs_scope =
            self.oauth.grant == Grant::ClientCredentials && !provider.scopes.is_empty();
        let discovered_scope = needs_scope.then(|| provider.scopes.join(" "));
        Ok((
            self.issuer(&provider, client_id),
            self.oauth.scope.clone().or(discovered_scope),
        ))
    }

    /// How a client that was registered beforehand asks this provider for tokens.
    pub(super) fn issuer(&self, provider: &Provider, client_id: Option<String>) -> Issuer {
        let resource = match (&self.oauth.resource, &provider.resource) {
            (Resource::Omitted, _) => "",
            (Resource::Given(resource), _) | (Resource::Discovered, Some(resource)) => resource,
            (Resource::Discovered, None) => self.endpoints.server_url.as_str(),
        };
        let method = provider
            .choose_auth_method(&[AuthMethod::ClientSecretBasic, AuthMethod::ClientSecretPost]);
        Issuer {
            // A configured token URL may hold a secret, so it is not stored.
            token_url: match self.oauth.token_url {
                Some(_) => String::new(),
                None => provider.metadata.token_endpoint.clone(),
            },
            resource: resource.into(),
            client_id,
            registered_secret: None,
            basic_auth: method == AuthMethod::ClientSecretBasic,
        }
    }
}
