//! Who gets in: the site check, CORS, bearer tokens and profiles.

use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};
use serde_json::json;

use super::{Frontend, Refusal};
use crate::auth::Unauthorized;
use crate::config::DEFAULT;
use crate::http::server::{self, Response, ResponseExt};
use crate::relay::TransportInfo;
use crate::telemetry::metrics::Rejection;
use crate::wire::headers;

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

impl Frontend {
    /// Gives the CORS headers for the response. Only an origin that the config names may read one in a browser.
    pub(super) fn check_site(&self, given: &HeaderMap) -> Result<HeaderMap, Refusal> {
        let settings = self.relay.catalog.settings();
        let foreign = |(reason, text)| Refusal::new(StatusCode::FORBIDDEN, reason, text);
        server::check_site(self.site, &settings, given).map_err(foreign)?;
        let mut cors = HeaderMap::new();
        if let Some(origin) = given
            .get(header::ORIGIN)
            .filter(|it| it.to_str().is_ok_and(|it| settings.allows_origin(it)))
        {
            let asked_for = given.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
            cors.extend(
                asked_for.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())),
            );
            cors.extend([
                (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone()),
                (
                    header::ACCESS_CONTROL_ALLOW_METHODS,
                    HeaderValue::from_static("GET, POST, DELETE"),
                ),
                (
                    header::ACCESS_CONTROL_EXPOSE_HEADERS,
                    HeaderValue::from_static("Mcp-Session-Id, WWW-Authenticate"),
                ),
                (header::VARY, HeaderValue::from_static("Origin")),
            ]);
        }
        Ok(cors)
    }

    pub(super) async fn authenticate(
        &self,
        headers: HeaderMap,
        path: &str,
        profile: Option<&str>,
    ) -> Result<TransportInfo, Box<Response>> {
        let (settings, name) = (self.relay.catalog.settings(), profile.unwrap_or(DEFAULT));
        let credential = self.authenticator.identify(&settings.auth, &headers).await;
        let credential = credential.map_err(|why| self.challenge(&headers, path, &why))?;
        let refuse =
            |status, text| Box::new(self.refuse(Refusal::new(status, Rejection::Forbidden, text)));
        match settings.profiles.get_key_value(name) {
            _ if !credential.opens(name) => Err(refuse(
                StatusCode::FORBIDDEN,
                "The credential is not for this profile.",
            )),
            None => Err(refuse(StatusCode::NOT_FOUND, "There is no such profile.")),
            Some((profile, _)) => Ok(TransportInfo {
                credential,
                profile: profile.clone(),
                headers,
                client: None,
            }),
        }
    }

    fn challenge(&self, headers: &HeaderMap, path: &str, why: &Unauthorized) -> Response {
        let refuse = |status| {
            self.refuse(Refusal::new(
                status,
                Rejection::Unauthorized,
                format!("Unauthorized: {why}."),
            ))
        };
        let error = match why {
            Unauthorized::Missing => "",
            Unauthorized::Invalid(_) => r#"error="invalid_token", "#,
            // A 401 would have the client drop a token that may well be good.
            Unauthorized::NoKeys => {
                return refuse(StatusCode::SERVICE_UNAVAILABLE).with(header::RETRY_AFTER, "2");
            }
        };
        let mut response = refuse(StatusCode::UNAUTHORIZED);
        let location = own_url(headers, &format!("{METADATA_PATH}{path}")).replace(['"', '\\'], "");
        let challenge =
            HeaderValue::try_from(format!(r#"Bearer {error}resource_metadata="{location}""#));
        response.headers_mut().insert(
            header::WWW_AUTHENTICATE,
            challenge.unwrap_or(HeaderValue::from_static("Bearer")),
        );
        response
    }

    /// RFC 9728: tells a client where to get a token.
    pub(super) fn resource_metadata(&self, headers: &HeaderMap, resource: &str) -> Response {
        let settings = self.relay.catalog.settings();
        if !settings.auth.is_on() {
            return server::empty(StatusCode::NOT_FOUND);
        }
        let mut metadata =
            json!({"resource": own_url(headers, resource), "bearer_methods_supported": ["header"]});
        if let Some(jwt) = &settings.auth.jwt {
            metadata["authorization_servers"] = json!([jwt.issuer]);
        }
        server::full(StatusCode::OK, headers::JSON, metadata.to_string())
    }
}

/// A path's URL as the client sees it. TLS ends in front of the proxy, if anywhere.
fn own_url(headers: &HeaderMap, path: &str) -> String {
    let scheme = if headers
        .get("x-forwarded-proto")
        .is_some_and(|it| it == "https")
    {
        "https"
    } else {
        "http"
    };
    format!(
        "{scheme}://{}{path}",
        headers
            .get(header::HOST)
            .and_then(|it| it.to_str().ok())
            .unwrap_or("localhost")
    )
}
