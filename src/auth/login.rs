//! A person's OAuth sign-in to a server. `rmcp` does the discovery, the client registration, PKCE
//! and the issuer checks.

use std::sync::Arc;

use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, AuthorizationRequest,
    AuthorizationSession, WWWAuthenticateParams,
};
use url::Url;

use super::Tokens;
use super::record::{Issuer, Record};
use super::tokens::FETCH_LIMITS;
use crate::config::{Grant, OAuth};
use crate::store::StoreError;
use crate::wire::{Era, Framing, Json, Message, Method, Object, Request, Revision, era, headers};

/// A sign-in that waits for the browser to come back.
pub struct SignIn {
    tokens: Arc<Tokens>,
    session: AuthorizationSession,
    issuer: Issuer,
    scope: Option<String>,
    /// The authorization URL that the person has to open.
    pub url: Url,
}

#[derive(Debug, thiserror::Error)]
pub enum SignInError {
    #[error("the tokens could not be kept: {0}")]
    NoStore(StoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    OAuth(#[from] AuthError),
    #[error("{0}; set `oauth.clientId` to a client of your own")]
    Registration(AuthError),
    #[error("the authorization endpoint is not a web address")]
    BadEndpoint,
    #[error("can't listen for the redirect: {0}")]
    Listen(#[from] std::io::Error),
    #[error("the browser did not come back")]
    NoRedirect,
    #[error("the sign-in was refused: {0}")]
    Refused(String),
    #[error("the answer has no access token")]
    NoToken,
}

impl Tokens {
    /// Whether the configured grant needs a person to sign in.
    pub fn needs_a_browser(&self) -> bool {
        self.oauth.grant == Grant::AuthorizationCode
    }

    /// The loopback port that the browser is redirected to. Zero means any free port.
    pub fn redirect_port(&self) -> u16 {
        self.oauth.redirect_port.unwrap_or(0)
    }

    /// Sends the server a request with no token, and returns the `WWW-Authenticate` header of the
    /// response.
    async fn fetch_challenge(&self) -> Option<String> {
        let mut params = Object::default();
        era::adapt_request(&mut params, Era::Modern, &Json::EMPTY_OBJECT, None);
        let probe = Message::Request(Request {
            id: Json::of(&0),
            method: Method::Discover,
            params,
        });
        let mut request_headers = self.remote.headers.clone();
        let standard = [
            (CONTENT_TYPE, headers::JSON),
            (ACCEPT, headers::ACCEPT_BOTH),
            (headers::PROTOCOL_VERSION, Revision::MODERN.as_str()),
            (headers::METHOD, Method::Discover.as_ref()),
        ];
        request_headers.extend(standard.map(|(name, value)| (name, headers::encode(value))));
        let body = probe.encode(Framing::Bare);
        let response = self
            .http_client
            .fetch(&self.remote.url, request_headers, Some(body), FETCH_LIMITS)
            .await
            .ok()?;
        let challenge = response.headers.get(WWW_AUTHENTICATE)?.to_str().ok()?;
        Some(challenge.into())
    }
}

impl SignIn {
    /// Discovers the authorization server, registers a client if necessary, and builds the URL for
    /// the browser. The browser comes back to `redirect`.
    pub async fn begin(tokens: Arc<Tokens>, redirect: &str) -> Result<Self, SignInError> {
        if let Some(error) = tokens.store.error() {
            return Err(SignInError::NoStore(error));
        }
        let oauth = &tokens.oauth;
        let record = tokens.load().await;
        let challenge = tokens.fetch_challenge().await.or(record.challenge.clone());
        let mut manager = tokens.authorization_manager().await?;
        let discovered = manager
            .resolve_metadata_from_challenge(challenge.as_deref())
            .await?;
        let mut metadata = discovered.metadata;
        if let Some(url) = &oauth.token_url {
            metadata.token_endpoint = url.to_string();
        }
        manager.set_metadata(metadata.clone());

        let scopes = select_scopes(&tokens, &manager, &record).await;
        let (client_id, registered_secret) = match configured_client_id(oauth, &metadata) {
            Some(id) => (id, None),
            None => register_client(&mut manager, redirect, &scopes).await?,
        };
        let scope = Some(scopes.join(" ")).filter(|scope| !scope.is_empty());
        let mut request = AuthorizationRequest::new(redirect)
            .with_initial_scope_selection()
            .with_scopes(scopes)
            .with_preregistered_client(&client_id);
        let configured_secret = oauth.client_secret.as_ref().map(|secret| secret.expose());
        if let Some(secret) = registered_secret.as_deref().or(configured_secret) {
            request = request.with_client_secret(secret);
        }
        let session = AuthorizationSession::new(manager, request)
            .await
            .map_err(|(_, error)| error)?;

        let url = authorization_url(&session, oauth)?;
        let resource = url
            .query_pairs()
            .find(|(key, _)| key == "resource")
            .map(|(_, value)| value.into_owned());
        let mut issuer = Issuer::new(&metadata, resource.unwrap_or_default(), Some(client_id));
        issuer.registered_secret = registered_secret;
        if oauth.token_url.is_some() {
            // A configured token URL may hold a secret, so it is not stored.
            issuer.token_url.clear();
        }
        Ok(Self {
            tokens,
            session,
            issuer,
            scope,
            url,
        })
    }

    /// Exchanges the code in `callback`, the URL that the browser came back to, for tokens, and
    /// stores them.
    pub async fn finish(self, callback: &Url) -> Result<(), SignInError> {
        if let Some((_, error)) = callback.query_pairs().find(|(key, _)| key == "error") {
            return Err(SignInError::Refused(error.into()));
        }
        let response = self.session.handle_callback_url(callback.as_str()).await?;
        let tokens = &self.tokens;
        let _cross_process_lock = tokens.store.coordinator.lock(&tokens.server).await;
        let Record {
            settings_digest,
            serial,
            ..
        } = tokens.load().await;
        let mut record = Record {
            settings_digest,
            serial,
            scope: self.scope,
            issuer: Some(self.issuer),
            ..Record::default()
        };
        let response = serde_json::to_value(response).unwrap_or_default();
        record
            .apply_token_response(&response)
            .ok_or(SignInError::NoToken)?;
        Ok(tokens.store.tokens.put(&tokens.server, &record).await?)
    }
}

/// The scopes to ask for: the configured ones, or else those that discovery suggests.
async fn select_scopes(
    tokens: &Tokens,
    manager: &AuthorizationManager,
    record: &Record,
) -> Vec<String> {
    let mut scopes = split_scopes(tokens.oauth.scope.as_deref());
    if scopes.is_empty() {
        scopes = manager.select_initial_scopes(&[]).await;
    }
    let Some(challenge) = &record.challenge else {
        return scopes;
    };
    // If the server has asked for more scopes since the last sign-in, those are requested together
    // with the scopes that were already granted.
    let challenge = WWWAuthenticateParams::parse(challenge, &tokens.remote.url);
    if challenge.is_insufficient_scope() {
        scopes.extend(split_scopes(record.scope.as_deref()));
        scopes.extend(split_scopes(challenge.scope.as_deref()));
        scopes.sort();
        scopes.dedup();
    }
    scopes
}

fn split_scopes(scope: Option<&str>) -> Vec<String> {
    scope
        .unwrap_or_default()
        .split_whitespace()
        .map(String::from)
        .collect()
}

/// The configured `clientId`, or else the URL of the client ID metadata document if the
/// authorization server supports such documents.
fn configured_client_id(oauth: &OAuth, metadata: &AuthorizationMetadata) -> Option<String> {
    let supports_documents = metadata
        .additional_fields
        .get("client_id_metadata_document_supported")
        == Some(&true.into());
    let document_url = oauth
        .client_metadata_url
        .as_ref()
        .filter(|_| supports_documents)
        .map(Url::to_string);
    oauth.client_id.clone().or(document_url)
}

/// Registers the proxy as a new client, and returns the client's id and secret.
async fn register_client(
    manager: &mut AuthorizationManager,
    redirect: &str,
    scopes: &[String],
) -> Result<(String, Option<String>), SignInError> {
    let scopes: Vec<&str> = scopes.iter().map(String::as_str).collect();
    let client = manager
        .register_client(env!("CARGO_PKG_NAME"), redirect, &scopes)
        .await
        .map_err(SignInError::Registration)?;
    Ok((client.client_id, client.client_secret))
}

/// The URL to open in the browser, with the configured audience. Only HTTP and HTTPS are allowed.
fn authorization_url(session: &AuthorizationSession, oauth: &OAuth) -> Result<Url, SignInError> {
    let mut url = match Url::parse(session.get_authorization_url()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        _ => return Err(SignInError::BadEndpoint),
    };
    if let Some(audience) = &oauth.audience {
        url.query_pairs_mut().append_pair("audience", audience);
    }
    Ok(url)
}
