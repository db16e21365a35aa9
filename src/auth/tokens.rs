//! The OAuth tokens of one server and one holder. They are kept in the store and renewed before
//! they expire, by only one task of one process at a time.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::HeaderValue;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::endpoint::{FETCH_LIMITS, TokenError, exchange_grant};
use super::oauth_client::OAuthClient;
use super::record::{Access, Record};
use crate::caller::Owner;
use crate::config::{Grant, OAuth, Redactor, Secret, ServerConfig};
use crate::http::client::HttpClient;
use crate::store::{StoreError, Table};
use crate::wire::{Failure, FailureCode};

/// For this long after a renewal fails, callers share its error instead of each trying again.
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How often, and for how long, tokens that could not be stored are offered to the store again.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_OUTAGE: Duration = Duration::from_secs(24 * 3600);

/// Whose tokens they are.
pub(super) enum Holder {
    Everyone,
    User(Owner),
    /// Whoever has this JWT, for which the tokens are exchanged. They are never stored.
    Bearer(Secret),
}

/// Obtains, stores and renews one holder's OAuth tokens for one server.
pub struct Tokens {
    pub(super) client: Arc<OAuthClient>,
    pub(super) holder: Holder,
    pub(super) table: Table,
    /// The in-memory copy of the record, so that a request with a fresh token needn't read the
    /// store.
    current: ArcSwapOption<Record>,
    /// The last failed renewal. The lock is held during a renewal, so only one runs at a time.
    last_failure: Mutex<Option<(Instant, Failure)>>,
    was_refused: AtomicBool,
    /// Set while `current` has a refresh token that the store lacks.
    is_unsaved: AtomicBool,
}

impl Tokens {
    /// The tokens that all of a server's callers share. `None` if it has no `oauth` settings.
    pub fn new(
        config: &ServerConfig,
        table: Table,
        http_client: Arc<HttpClient>,
    ) -> Option<Arc<Self>> {
        let client = OAuthClient::new(config, http_client)?;
        Some(Self::of(Arc::new(client), Holder::Everyone, table))
    }

    /// Another holder's tokens for the same server.
    pub(super) fn for_holder(&self, holder: Holder) -> Arc<Self> {
        let table = match &holder {
            Holder::User(owner) => self.table.of(owner),
            Holder::Everyone | Holder::Bearer(_) => self.table.clone(),
        };
        Self::of(self.client.clone(), holder, table)
    }

    fn of(client: Arc<OAuthClient>, holder: Holder, table: Table) -> Arc<Self> {
        Arc::new(Self {
            client,
            holder,
            table,
            current: ArcSwapOption::empty(),
            last_failure: Mutex::default(),
            was_refused: AtomicBool::new(false),
            is_unsaved: AtomicBool::new(false),
        })
    }

    pub fn settings(&self) -> &OAuth {
        &self.client.oauth
    }

    /// The server's state name.
    pub fn server(&self) -> &str {
        &self.client.server
    }

    pub(super) fn settings_digest(&self) -> &str {
        &self.client.settings_digest
    }

    /// The JWT that these tokens are exchanged for, if they are.
    pub fn exchanged_jwt(&self) -> Option<&str> {
        match &self.holder {
            Holder::Bearer(jwt) => Some(jwt.expose()),
            Holder::Everyone | Holder::User(_) => None,
        }
    }

    /// Whether there is a token that is good, or that can be renewed.
    pub(super) async fn is_signed_in(&self) -> Result<bool, StoreError> {
        let is_usable = |record: &Record| self.can_renew(record) || record.is_signed_in();
        if let Some(record) = self.current.load().as_deref() {
            return Ok(is_usable(record));
        }
        let _renewal_lock = self.last_failure.lock().await;
        Ok(is_usable(&self.try_load().await?))
    }

    /// Whether the server has turned these tokens down, so that a new sign-in could help.
    pub fn was_refused(&self) -> bool {
        self.was_refused.load(Ordering::Relaxed)
    }

    /// Whether the store has all that is needed to make these tokens again.
    pub(super) fn can_be_reloaded(&self) -> bool {
        self.is_stored() && !self.is_unsaved.load(Ordering::Relaxed)
    }

    /// Puts the tokens of a sign-in in place of any others.
    pub async fn adopt(&self, mut record: Record) -> Result<(), StoreError> {
        let mut last_failure = self.last_failure.lock().await;
        let _cross_process_lock = self.table.lock(self.server()).await;
        record.serial = self.load().await.serial + 1;
        self.table.put(self.server(), &record).await?;
        self.current.store(Some(Arc::new(record)));
        self.was_refused.store(false, Ordering::Relaxed);
        *last_failure = None;
        Ok(())
    }

    /// Forgets the tokens, and returns whether any were stored.
    pub async fn sign_out(&self) -> Result<bool, StoreError> {
        // Without the locks, a renewal that is under way could put the tokens back.
        let _renewal_lock = self.last_failure.lock().await;
        let _cross_process_lock = self.table.lock(self.server()).await;
        let was_stored = self.table.remove(self.server()).await?;
        self.current.store(None);
        Ok(was_stored)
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
        self: &Arc<Self>,
        refused: Option<HeaderValue>,
    ) -> Result<Option<HeaderValue>, Failure> {
        let mut last_failure = self.last_failure.lock().await;
        let locking =
            tokio::time::timeout(FETCH_LIMITS.timeout * 2, self.table.lock(self.server()));
        let _cross_process_lock = match self.is_stored() {
            true => Some(locking.await),
            false => None,
        };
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
            // The provider may replace the refresh token, and its successor would be lost.
            None if record.refresh_token.is_some() && self.table.is_locked_out().await => {
                Failure::unavailable(
                    "its token can't be renewed, as this proxy lacks the state's new key",
                )
            }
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
    /// The server's `challenge` is stored for the next sign-in.
    pub async fn record_refusal(&self, challenge: Option<String>) -> Failure {
        if let Some(challenge) = challenge.filter(|_| self.is_stored()) {
            let set_challenge = |record: Option<Record>| {
                let record = match record.filter(|record| self.is_own(record)) {
                    Some(record) => record,
                    // A user who has been forgotten stays so.
                    None if matches!(self.holder, Holder::User(_)) => return Err(()),
                    None => self.blank_record(),
                };
                Ok(Record {
                    challenge: Some(challenge.clone()),
                    ..record
                })
            };
            let _ = self.table.update(self.server(), set_challenge).await;
        }
        self.sign_in_needed("the server wants a sign-in")
    }

    /// Picks up a sign-in or sign-out made by another process, and returns whether there was one.
    pub async fn reload_from_store(&self) -> bool {
        let _renewal_lock = self.last_failure.lock().await;
        let old = self.current.load_full();
        let Some(old) = old.filter(|_| self.can_be_reloaded()) else {
            return false;
        };
        let stored = self.table.get::<Record>(self.server()).await;
        // If the store is down again, these must be read before they are used.
        let own = stored.map(|it| it.filter(|record| self.is_own(record)));
        let new = own.map(|it| Arc::new(it.unwrap_or_else(|| self.blank_record())));
        self.current.store(new.as_ref().ok().cloned());
        new.is_ok_and(|new| new.serial != old.serial)
    }

    fn is_stored(&self) -> bool {
        !matches!(self.holder, Holder::Bearer(_))
    }

    /// False for a record that was made under other settings.
    fn is_own(&self, record: &Record) -> bool {
        record.settings_digest == self.settings_digest()
    }

    pub(super) fn blank_record(&self) -> Record {
        Record {
            settings_digest: self.settings_digest().into(),
            ..Record::default()
        }
    }

    /// Whether a new token can be obtained without a person signing in.
    fn can_renew(&self, record: &Record) -> bool {
        self.settings().grant != Grant::AuthorizationCode || record.refresh_token.is_some()
    }

    /// Builds an `AuthRequired` failure that says who can mend it.
    fn sign_in_needed(&self, cause: &str) -> Failure {
        let remedy = match (&self.holder, self.settings().grant) {
            (Holder::User(_), _) => {
                self.was_refused.store(true, Ordering::Relaxed);
                return Failure::sign_in_wanted(cause);
            }
            (Holder::Bearer(_), _) => "this caller's JWT gives no access to it".into(),
            (Holder::Everyone, Grant::AuthorizationCode) if !self.client.has_login_command => {
                "sign in through the admin API".into()
            }
            (Holder::Everyone, Grant::AuthorizationCode) => {
                let server = shell_words::quote(self.server());
                format!("run `mcp-sidecar login {server}` with the proxy's --config")
            }
            (Holder::Everyone, _) => "check its `oauth` settings".into(),
        };
        Failure::not_sent(FailureCode::AuthRequired, format!("{cause}; {remedy}"))
    }

    /// Like `try_load`, but makes do with the record in memory if the store can't be read.
    pub(super) async fn load(&self) -> Record {
        if self.is_stored()
            && let Ok(record) = self.try_load().await
        {
            return record;
        }
        self.current
            .load()
            .as_deref()
            .cloned()
            .unwrap_or_else(|| self.blank_record())
    }

    /// Returns and caches the newer of the stored record and the one in memory, which is ahead if
    /// saving failed.
    async fn try_load(&self) -> Result<Record, StoreError> {
        let stored = self.table.get::<Record>(self.server()).await?;
        let in_memory = self.current.load().as_deref().cloned();
        let record = match (in_memory, stored.filter(|record| self.is_own(record))) {
            (Some(in_memory), Some(stored)) if in_memory.serial > stored.serial => in_memory,
            (_, Some(stored)) => stored,
            // A user's sign-in is always stored, so without its record she has been signed out.
            (Some(in_memory), None) if !matches!(self.holder, Holder::User(_)) => in_memory,
            (_, None) => self.blank_record(),
        };
        self.current.store(Some(Arc::new(record.clone())));
        Ok(record)
    }

    async fn save(self: &Arc<Self>, record: Record) {
        let kept = match self.is_stored() {
            true => self.write_unless_overtaken(&record).await,
            false => Ok(record.clone()),
        };
        if let Err(error) = &kept {
            let server = self.server();
            tracing::warn!(server, "its tokens are only in memory for now: {error}");
            // A provider that rotates refresh tokens no longer takes the stored one.
            if record.refresh_token.is_some() && !self.is_unsaved.swap(true, Ordering::Relaxed) {
                tokio::spawn(self.clone().save_after_outage());
            }
        }
        self.current.store(Some(Arc::new(kept.unwrap_or(record))));
    }

    /// Returns the record that stands. A process that hangs loses its lock, and meanwhile another
    /// may have renewed the tokens, or their user may have been forgotten.
    async fn write_unless_overtaken(&self, record: &Record) -> Result<Record, StoreError> {
        let choose = |stored: Option<Record>| match stored.filter(|it| self.is_own(it)) {
            Some(it) if it.serial >= record.serial && it.refresh_token.is_some() => {
                Err(Box::new(it))
            }
            None if matches!(self.holder, Holder::User(_)) => Err(Box::new(self.blank_record())),
            _ => Ok(record.clone()),
        };
        let written = self.table.update(self.server(), choose).await?;
        Ok(written.unwrap_or_else(|standing| *standing))
    }

    async fn save_after_outage(self: Arc<Self>) {
        let began = Instant::now();
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            let _renewal_lock = self.last_failure.lock().await;
            if self.save_newest().await.is_ok() || began.elapsed() > LONGEST_OUTAGE {
                return self.is_unsaved.store(false, Ordering::Relaxed);
            }
        }
    }

    /// A sign-in or a sign-out that has been stored meanwhile stands.
    async fn save_newest(&self) -> Result<(), StoreError> {
        let _cross_process_lock = self.table.lock(self.server()).await?;
        let newest = self.try_load().await?;
        match newest.refresh_token {
            Some(_) => self.write_unless_overtaken(&newest).await.map(drop),
            None => Ok(()),
        }
    }

    /// Requests a new token and saves it. A revoked refresh token is removed from the record.
    async fn obtain_and_save(self: &Arc<Self>, mut record: Record) -> Result<Access, Failure> {
        let unavailable =
            |cause: &dyn Display| Failure::unavailable(format!("can't get a token: {cause}"));
        // A record has an issuer only after a sign-in, which has already settled the scope.
        let (issuer, scope) = match record.issuer.clone() {
            Some(issuer) => (issuer, None),
            None => self
                .client
                .discover_issuer()
                .await
                .map_err(|error| unavailable(&error))?,
        };

        let oauth = self.settings();
        let configured_refresh_token = oauth.refresh_token.as_ref().map(Secret::expose);
        let refresh_token = record.refresh_token.as_deref().or(configured_refresh_token);
        let mut grant = match (&self.holder, refresh_token) {
            (Holder::Bearer(jwt), _) => exchange_grant(oauth, jwt.expose()),
            (_, Some(token)) if oauth.grant != Grant::ClientCredentials => {
                vec![("grant_type", "refresh_token"), ("refresh_token", token)]
            }
            _ => vec![("grant_type", "client_credentials")],
        };
        grant.extend(scope.as_deref().map(|scope| ("scope", scope)));

        let error = match self.client.request_token(&issuer, &grant).await {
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
}
