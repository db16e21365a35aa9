//! A person's OAuth sign-in to a server: the client's registration, the address for the browser,
//! and the checks on what the browser brings back.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::Url;

use super::discovery::{DiscoveryError, Provider};
use super::endpoint::{self, TokenError};
use super::record::{Issuer, Record};
use super::redirect::RedirectError;
use super::{Tokens, challenge};
use crate::config::{AuthMethod, Grant, OAuth};
use crate::store::StoreError;
use crate::wire::headers;

/// A sign-in that waits for the browser to come back.
pub struct SignIn {
    tokens: Arc<Tokens>,
    provider: Provider,
    issuer: Issuer,
    scope: Option<String>,
    redirect_uri: String,
    /// The secret of PKCE, which proves that the code is redeemed by whoever asked for it.
    verifier: String,
    /// Ties the redirect to this sign-in.
    pub state: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SignInError {
    #[error("the tokens could not be kept: {0}")]
    NoStore(StoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    #[error("the provider does not support PKCE with S256, without which a code can be stolen")]
    NoPkce,
    #[error("the proxy can't register itself: {0}; set `oauth.clientId` to a client of your own")]
    Registration(String),
    #[error("the authorization endpoint is not a web address")]
    BadEndpoint,
    #[error(transparent)]
    Redirect(#[from] RedirectError),
    #[error("the browser did not come back")]
    NoRedirect,
    #[error("issuer mismatch: the browser came back from another provider than it was sent to")]
    WrongIssuer,
    #[error("missing required issuer: the provider says that it sends `iss`, but none came")]
    NoIssuer,
    #[error("the sign-in was refused: {0}")]
    Refused(String),
    #[error("the browser came back with no code")]
    NoCode,
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("the answer has no access token")]
    NoToken,
}

impl Tokens {
    /// The settings, if their grant needs a person to sign in.
    pub fn browser_settings(&self) -> Option<&OAuth> {
        (self.oauth.grant == Grant::AuthorizationCode).then_some(&self.oauth)
    }
}

impl SignIn {
    /// Discovers the authorization server, and registers a client if necessary.
    pub async fn begin(tokens: Arc<Tokens>, redirect_uri: String) -> Result<Self, SignInError> {
        if let Some(error) = tokens.store.error() {
            return Err(SignInError::NoStore(error));
        }
        let record = tokens.load().await;
        let provider = find_provider(&tokens, &record).await?;
        // Entra and Cognito support PKCE, but give no list.
        if let Some(methods) = &provider.metadata.code_challenge_methods_supported
            && !methods.iter().any(|method| method == "S256")
        {
            return Err(SignInError::NoPkce);
        }

        let scope = select_scope(&tokens, &provider, &record);
        let issuer = match configured_client_id(&tokens.oauth, &provider) {
            Some(id) => tokens.issuer(&provider, Some(id)),
            None => register_client(&tokens, &provider, &redirect_uri, scope.as_deref())
                .await
                .map_err(SignInError::Registration)?,
        };
        let random = || BASE64_URL_SAFE_NO_PAD.encode(crate::platform::random::<32>());
        Ok(Self {
            tokens,
            provider,
            issuer,
            scope,
            redirect_uri,
            verifier: random(),
            state: random(),
        })
    }

    /// The address that the person has to open.
    pub fn url(&self) -> Result<Url, SignInError> {
        let oauth = &self.tokens.oauth;
        let discovered = self
            .provider
            .metadata
            .authorization_endpoint
            .as_ref()
            .and_then(|url| Url::parse(url).ok());
        let url = oauth.authorization_url.clone().or(discovered);
        let mut url = url
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(SignInError::BadEndpoint)?;

        let challenge = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&self.verifier));
        let wants_refresh_token = split_scopes(self.scope.as_deref()).contains(&"offline_access");
        let has_prompt = url.query_pairs().any(|(key, _)| key == "prompt");
        let parameters = [
            ("response_type", Some("code")),
            ("client_id", self.issuer.client_id.as_deref()),
            ("redirect_uri", Some(&self.redirect_uri)),
            ("state", Some(&self.state)),
            ("code_challenge", Some(&challenge)),
            ("code_challenge_method", Some("S256")),
            ("scope", self.scope.as_deref()),
            ("resource", Some(&self.issuer.resource)),
            ("audience", oauth.audience.as_deref()),
            // An OpenID provider ignores `offline_access` without this.
            (
                "prompt",
                (wants_refresh_token && !has_prompt).then_some("consent"),
            ),
        ];
        for (key, value) in parameters {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                url.query_pairs_mut().append_pair(key, value);
            }
        }
        Ok(url)
    }

    /// Exchanges the code in `query`, which the browser came back with, for tokens, and stores them.
    pub async fn finish(self, query: &str) -> Result<(), SignInError> {
        let parameter = |name: &str| {
            let mut pairs = url::form_urlencoded::parse(query.as_bytes());
            pairs.find(|(key, _)| key == name).map(|(_, value)| value)
        };
        // The issuer comes first, because another provider's words must not pass for this one's.
        self.check_issuer(parameter("iss").as_deref())?;
        if let Some(error) = parameter("error") {
            return Err(SignInError::Refused(error.into()));
        }
        let code = parameter("code").ok_or(SignInError::NoCode)?;

        let tokens = &self.tokens;
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", &code),
            ("redirect_uri", &self.redirect_uri),
            ("code_verifier", &self.verifier),
        ];
        let response = tokens
            .endpoints
            .request_token(&tokens.oauth, &self.issuer, &grant)
            .await?;

        let _cross_process_lock = tokens.store.tokens.lock(&tokens.server).await;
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
        record
            .apply_token_response(&response)
            .ok_or(SignInError::NoToken)?;
        Ok(tokens.store.tokens.put(&tokens.server, &record).await?)
    }

    /// The check of RFC 9207.
    fn check_issuer(&self, given: Option<&str>) -> Result<(), SignInError> {
        let metadata = &self.provider.metadata;
        let is_configured_only =
            metadata.issuer.is_none() && self.tokens.oauth.authorization_url.is_some();
        match given {
            Some(given) if !is_configured_only && !metadata.is_issuer(given) => {
                Err(SignInError::WrongIssuer)
            }
            None if metadata.authorization_response_iss_parameter_supported == Some(true) => {
                Err(SignInError::NoIssuer)
            }
            _ => Ok(()),
        }
    }
}

async fn find_provider(tokens: &Tokens, record: &Record) -> Result<Provider, DiscoveryError> {
    let challenge = challenge::fetch(&tokens.endpoints, &tokens.remote).await;
    let challenge = challenge
        .as_deref()
        .or(record.challenge.as_deref())
        .unwrap_or_default();
    Provider::discover(&tokens.endpoints, &tokens.oauth, challenge).await
}

/// The configured scopes, or else those that discovery suggests.
fn select_scope(tokens: &Tokens, provider: &Provider, record: &Record) -> Option<String> {
    let mut scopes = split_scopes(tokens.oauth.scope.as_deref());
    if scopes.is_empty() {
        scopes = provider.scopes_for_sign_in();
    }

    // If the server has asked for more scopes since the last sign-in, those are requested together
    // with the scopes that were already granted.
    let challenge = record.challenge.as_deref().unwrap_or_default();
    if challenge::parameter(challenge, "error") == Some("insufficient_scope") {
        scopes.extend(split_scopes(record.scope.as_deref()));
        scopes.extend(split_scopes(challenge::parameter(challenge, "scope")));
        scopes.sort();
        scopes.dedup();
    }
    (!scopes.is_empty()).then(|| scopes.join(" "))
}

fn split_scopes(scope: Option<&str>) -> Vec<&str> {
    scope.unwrap_or_default().split_whitespace().collect()
}

/// The configured `clientId`, or else the URL of the client ID metadata document if the
/// authorization server supports such documents.
fn configured_client_id(oauth: &OAuth, provider: &Provider) -> Option<String> {
    let supports_documents = provider.metadata.client_id_metadata_document_supported == Some(true);
    let document_url = oauth
        .client_metadata_url
        .as_ref()
        .filter(|_| supports_documents);
    oauth.client_id.clone().or(document_url.map(Url::to_string))
}

/// Registers the proxy as a new client (RFC 7591). The error says why that failed.
async fn register_client(
    tokens: &Tokens,
    provider: &Provider,
    redirect_uri: &str,
    scope: Option<&str>,
) -> Result<Issuer, String> {
    use AuthMethod::{ClientSecretBasic, ClientSecretPost};

    let url = provider.metadata.registration_endpoint.as_ref();
    let url = url
        .and_then(|url| Url::parse(url).ok())
        .ok_or("the provider offers no registration")?;
    let supported =
        provider.choose_auth_method(&[AuthMethod::None, ClientSecretBasic, ClientSecretPost]);
    let mut client = json!({
        "client_name": env!("CARGO_PKG_NAME"),
        "application_type": "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": <&str>::from(tokens.oauth.auth_method.unwrap_or(supported)),
    });
    if let Some(scope) = scope {
        client["scope"] = scope.into();
    }

    let request_headers = endpoint::post_headers(headers::JSON);
    let fetched =
        tokens
            .endpoints
            .fetch_discovered(&url, request_headers, Some(client.to_string().into()));
    let fetched = fetched.await.map_err(|error| error.to_string())?;
    let registered: Value = endpoint::parse_json(&fetched.body).unwrap_or_default();
    let text = |key: &str| registered[key].as_str().filter(|text| !text.is_empty());
    let Some(client_id) = text("client_id").filter(|_| fetched.status.is_success()) else {
        let code = endpoint::error_code(&registered).unwrap_or("no client");
        return Err(format!(
            "the provider answered {} with {code}",
            fetched.status
        ));
    };

    // The provider may have registered another method than the one that was asked for.
    let mut issuer = tokens.issuer(provider, Some(client_id.into()));
    let method = text("token_endpoint_auth_method").and_then(|name| name.parse().ok());
    if let Some(method @ (ClientSecretBasic | ClientSecretPost)) = method {
        issuer.basic_auth = method == ClientSecretBasic;
    }
    if method != Some(AuthMethod::None) || supported != AuthMethod::None {
        issuer.registered_secret = text("client_secret").map(String::from);
    }
    Ok(issuer)
}
