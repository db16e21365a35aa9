//! Finds a server's authorization server, by the metadata of RFC 9728, RFC 8414 and OpenID.
//!
//! `rmcp` has its own discovery, but that doesn't tell which resource it has found, and it refuses
//! Microsoft Entra's issuer.

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::challenge;
use super::endpoint::{Endpoints, parse_json};
use crate::config::{AuthMethod, OAuth};
use crate::http::client::FetchError;
use crate::wire::headers;

const MAX_AUTHORIZATION_SERVERS: usize = 8;

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
const OAUTH_METADATA: &str = "/.well-known/oauth-authorization-server";
const OPENID_METADATA: &str = "/.well-known/openid-configuration";

/// Entra's metadata for more than one tenant has this in its issuer.
const ANY_TENANT: &str = "{tenantid}";

const OFFLINE_ACCESS: &str = "offline_access";

/// What is known of a server's authorization server.
#[derive(Default)]
pub struct Provider {
    pub metadata: Metadata,
    /// What the server calls itself in its own metadata.
    pub resource: Option<String>,
    /// The scopes that the server asks for.
    pub scopes: Vec<String>,
}

/// An authorization server's metadata.
#[derive(Default, Deserialize)]
pub struct Metadata {
    pub issuer: Option<String>,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: String,
    pub registration_endpoint: Option<String>,
    pub code_challenge_methods_supported: Option<Vec<String>>,
    pub client_id_metadata_document_supported: Option<bool>,
    pub authorization_response_iss_parameter_supported: Option<bool>,
    scopes_supported: Option<Vec<String>>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

/// A server's own metadata.
#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Option<Vec<String>>,
    /// Some servers name just one, in this way.
    authorization_server: Option<String>,
    scopes_supported: Option<Vec<String>>,
}

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    #[error("can't read the OAuth metadata: {0}")]
    Fetch(#[from] FetchError),
    #[error("the request for OAuth metadata was answered with {0}")]
    Status(StatusCode),
    #[error("resource mismatch: the server's metadata is that of {0:?}")]
    WrongResource(String),
    #[error(
        "issuer mismatch: the provider's metadata is that of {0:?}; if that is right, set `oauth.authorizationUrl` and `oauth.tokenUrl`"
    )]
    WrongIssuer(String),
    #[error(
        "no authorization server that the server names has metadata on its own origin; set `oauth.authorizationUrl` and `oauth.tokenUrl`"
    )]
    NoMetadata,
}

impl Provider {
    /// `challenge` is the server's `WWW-Authenticate` header, or empty.
    pub async fn discover(
        endpoints: &Endpoints,
        oauth: &OAuth,
        challenge: &str,
    ) -> Result<Self, DiscoveryError> {
        let server = &endpoints.server_url;
        let mut provider = Self::default();
        let mut issuers = Vec::new();
        let own = resource_metadata(endpoints, challenge).await;
        if let Ok(Some(own)) = &own {
            let named = own
                .authorization_server
                .iter()
                .chain(own.authorization_servers.iter().flatten());
            issuers.extend(named.filter_map(|issuer| server.join(issuer.trim()).ok()));
            provider.resource = Some(own.resource.clone());
            provider.scopes = own.scopes_supported.clone().unwrap_or_default();
        }
        if let Some(scope) =
            challenge::parameter(challenge, "scope").filter(|scope| !scope.is_empty())
        {
            provider.scopes = scope.split_whitespace().map(String::from).collect();
        }

        let metadata = match own {
            Ok(_) if issuers.is_empty() => {
                let found = metadata_on_own_origin(endpoints).await;
                found.map(|found| found.unwrap_or_else(|| Metadata::by_default(server)))
            }
            Ok(_) => first_metadata(endpoints, &issuers).await,
            // Some servers answer every path that they don't know with a 500.
            Err(outage @ DiscoveryError::Status(_)) => {
                let found = metadata_on_own_origin(endpoints).await;
                found.and_then(|found| found.ok_or(outage))
            }
            Err(error) => Err(error),
        };
        let has_endpoints = oauth.authorization_url.is_some() && oauth.token_url.is_some();
        provider.metadata = match metadata {
            Err(_) if has_endpoints => Metadata::default(),
            metadata => metadata?,
        };
        Ok(provider)
    }

    /// The server's scopes, and the one that gets a refresh token if the provider has it.
    pub fn scopes_for_sign_in(&self) -> Vec<&str> {
        let mut scopes: Vec<&str> = self.scopes.iter().map(String::as_str).collect();
        let is_offered = self
            .metadata
            .scopes_supported
            .iter()
            .flatten()
            .any(|scope| scope == OFFLINE_ACCESS);
        if is_offered && !scopes.is_empty() && !scopes.contains(&OFFLINE_ACCESS) {
            scopes.push(OFFLINE_ACCESS);
        }
        scopes
    }

    /// The first of `wanted` that the token endpoint supports, or else the very first.
    pub fn choose_auth_method(&self, wanted: &[AuthMethod]) -> AuthMethod {
        let supported = self
            .metadata
            .token_endpoint_auth_methods_supported
            .iter()
            .flatten();
        let is_supported =
            |&method: &AuthMethod| supported.clone().any(|name| name == <&str>::from(method));
        wanted
            .iter()
            .copied()
            .find(is_supported)
            .unwrap_or(wanted[0])
    }
}

impl Metadata {
    /// The endpoints that revision 2025-03-26 gives a server with no metadata.
    fn by_default(server: &Url) -> Self {
        Self {
            authorization_endpoint: Some(with_path(server, "/authorize").into()),
            token_endpoint: with_path(server, "/token").into(),
            registration_endpoint: Some(with_path(server, "/register").into()),
            ..Self::default()
        }
    }

    /// Whether `given` names this authorization server, letter for letter.
    pub fn is_issuer(&self, given: &str) -> bool {
        let Some(issuer) = &self.issuer else {
            return false;
        };
        // Only a part of the path may be left open, so that the host is always checked.
        let template = issuer
            .split_once(ANY_TENANT)
            .filter(|(before, _)| before.matches('/').count() >= 3);
        let tenant =
            template.and_then(|(before, after)| given.strip_prefix(before)?.strip_suffix(after));
        issuer == given || tenant.is_some_and(|tenant| !tenant.contains('/'))
    }

    /// A server and its provider often disagree on a slash at the end.
    fn is_from(&self, issuer: &Url) -> bool {
        let written = self.issuer.as_deref().and_then(|own| Url::parse(own).ok());
        let is_same = |written: Url| {
            written.as_str().trim_end_matches('/') == issuer.as_str().trim_end_matches('/')
        };
        written.is_some_and(is_same) || self.is_issuer(issuer.as_str())
    }
}

/// Finds the server's own metadata, where its challenge says or else at the usual addresses.
async fn resource_metadata(
    endpoints: &Endpoints,
    challenge: &str,
) -> Result<Option<ResourceMetadata>, DiscoveryError> {
    let server = &endpoints.server_url;
    let is_about_server = |metadata: &ResourceMetadata| {
        Url::parse(&metadata.resource).is_ok_and(|resource| {
            let rest = server
                .path()
                .strip_prefix(resource.path().trim_end_matches('/'));
            resource.origin() == server.origin()
                && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };

    let named =
        challenge::parameter(challenge, "resource_metadata").and_then(|url| server.join(url).ok());
    if let Some(url) = named
        && let Some(metadata) = get(endpoints, url).await?
    {
        return match is_about_server(&metadata) {
            true => Ok(Some(metadata)),
            false => Err(DiscoveryError::WrongResource(metadata.resource)),
        };
    }

    let path = server.path().trim_end_matches('/');
    let mut guesses = vec![
        format!("{RESOURCE_METADATA}{path}"),
        format!("{path}{RESOURCE_METADATA}"),
        RESOURCE_METADATA.into(),
    ];
    guesses.dedup();
    for guess in guesses {
        // A guess may find the metadata of another server on the same host.
        if let Some(metadata) = get(endpoints, with_path(server, &guess))
            .await?
            .filter(is_about_server)
        {
            return Ok(Some(metadata));
        }
    }
    Ok(None)
}

/// The metadata of the first of the server's providers that has any.
async fn first_metadata(
    endpoints: &Endpoints,
    issuers: &[Url],
) -> Result<Metadata, DiscoveryError> {
    for issuer in issuers.iter().take(MAX_AUTHORIZATION_SERVERS) {
        if let Some(metadata) = provider_metadata(endpoints, issuer, false).await? {
            return Ok(metadata);
        }
    }
    Err(DiscoveryError::NoMetadata)
}

/// In revision 2025-03-26, a server is its own authorization server.
async fn metadata_on_own_origin(endpoints: &Endpoints) -> Result<Option<Metadata>, DiscoveryError> {
    let server = &endpoints.server_url;
    match provider_metadata(endpoints, server, true).await? {
        None => provider_metadata(endpoints, &with_path(server, ""), true).await,
        found => Ok(found),
    }
}

/// Finds an authorization server's metadata. With `is_guess`, nothing has named that issuer.
async fn provider_metadata(
    endpoints: &Endpoints,
    named: &Url,
    is_guess: bool,
) -> Result<Option<Metadata>, DiscoveryError> {
    // Some servers name the metadata's own address in place of the issuer.
    let mut issuer = named.clone();
    issuer.set_path(
        &named
            .path()
            .replace(OAUTH_METADATA, "")
            .replace(OPENID_METADATA, ""),
    );

    let path = issuer.path().trim_end_matches('/');
    let mut places = vec![
        format!("{OAUTH_METADATA}{path}"),
        format!("{OPENID_METADATA}{path}"),
        format!("{path}{OPENID_METADATA}"),
    ];
    if issuer != *named {
        places.insert(0, named.path().into());
    }
    if !is_guess && !path.is_empty() {
        places.push(OAUTH_METADATA.into());
    }
    places.dedup();

    for place in places {
        match get::<Metadata>(endpoints, with_path(&issuer, &place)).await? {
            Some(metadata) if metadata.is_from(&issuer) => return Ok(Some(metadata)),
            // A host may serve its one document under every path.
            Some(metadata) if is_guess && metadata.is_from(&with_path(&issuer, "")) => {
                return Ok(Some(metadata));
            }
            Some(metadata) => {
                return Err(DiscoveryError::WrongIssuer(
                    metadata.issuer.unwrap_or_default(),
                ));
            }
            None => {}
        }
    }
    Ok(None)
}

/// Returns `None` if there is no such document. An outage is an error, so that it doesn't pass for
/// a provider that has no metadata.
async fn get<T: DeserializeOwned>(
    endpoints: &Endpoints,
    url: Url,
) -> Result<Option<T>, DiscoveryError> {
    let request_headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(headers::JSON))]);
    let response = endpoints
        .fetch_discovered(&url, request_headers, None)
        .await?;
    match response.status {
        StatusCode::OK => Ok(parse_json(&response.body)),
        status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            Err(DiscoveryError::Status(status))
        }
        _ => Ok(None),
    }
}

fn with_path(url: &Url, path: &str) -> Url {
    let mut url = url.clone();
    url.set_query(None);
    url.set_path(path);
    url
}
