//! Access control: the site check, CORS, bearer tokens and profiles.

use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::{Frontend, Refusal};
use crate::auth::Unauthorized;
use crate::caller::DEFAULT;
use crate::catalog::ProfileRefusal;
use crate::config::Settings;
use crate::http::server::{self, Response, ResponseExt};
use crate::relay::TransportInfo;
use crate::telemetry::metrics::Rejection;
use crate::wire::{Object, headers};

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

impl Frontend {
    /// Checks `Host` and `Origin`, and returns the CORS headers for the response. A browser may
    /// read the response only from an origin that the config names.
    pub(super) fn check_site(&self, headers: &HeaderMap) -> Result<HeaderMap, Refusal> {
        let settings = self.relay.settings();
        let forbidden = |(reason, text)| Refusal::new(StatusCode::FORBIDDEN, reason, text);
        server::check_site(self.site, &settings, headers).map_err(forbidden)?;
        let mut cors = HeaderMap::new();
        if let Some(origin) = headers.get(header::ORIGIN)
            && origin
                .to_str()
                .is_ok_and(|origin| settings.allows_origin(origin))
        {
            if let Some(names) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                cors.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
            }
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

    /// Checks that the request's credential opens the profile. The error is the response to send.
    pub(super) async fn authenticate(
        &self,
        headers: HeaderMap,
        path: &str,
        profile: Option<&str>,
    ) -> Result<TransportInfo, Box<Response>> {
        let settings = self.relay.settings();
        let name = profile.unwrap_or(DEFAULT);
        let paths = || resource_paths(path, name);
        let credential = self
            .authenticator
            .identify(&settings.auth, &headers, paths)
            .await;
        let credential = credential.map_err(|why| self.challenge(&headers, path, &why))?;
        let refuse =
            |status, text| Box::new(self.refuse(Refusal::new(status, Rejection::Forbidden, text)));
        let tenant = credential.tenant.as_ref();
        let opened = match credential.allows_profile(name) {
            true => self.relay.catalog.open_profile(name, tenant),
            false => Err(ProfileRefusal::Forbidden),
        };
        let profile = opened.map_err(|refusal| match refusal {
            ProfileRefusal::Unknown => refuse(StatusCode::NOT_FOUND, "There is no such profile."),
            ProfileRefusal::Forbidden => refuse(
                StatusCode::FORBIDDEN,
                "The credential is not for this profile.",
            ),
        })?;
        Ok(TransportInfo {
            credential,
            profile,
            headers,
            client: None,
            only_server: None,
            window: None,
        })
    }

    /// Has a request be served just one of its profile's servers. `server` is a part of its path.
    pub(super) fn restrict_to(
        &self,
        server: &str,
        transport: &mut TransportInfo,
    ) -> Result<(), Refusal> {
        transport.only_server = Some(percent_decode_str(server).decode_utf8_lossy().into());
        let relay = &self.relay;
        let caller = relay.identifier.caller_id(transport, &Object::default());
        if caller.is_ok_and(|caller| relay.catalog.snapshot_for(&caller).entries.is_empty()) {
            let (status, text) = (StatusCode::NOT_FOUND, "This profile has no such server.");
            return Err(Refusal::new(status, Rejection::Forbidden, text));
        }
        Ok(())
    }

    /// Builds the response to a request whose credential is missing, invalid or can't be checked.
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
            // A 401 would make the client discard a token that may be valid.
            Unauthorized::NoKeys => {
                return refuse(StatusCode::SERVICE_UNAVAILABLE).with(header::RETRY_AFTER, "2");
            }
        };
        let mut response = refuse(StatusCode::UNAUTHORIZED);
        let location = public_url(
            &self.relay.settings(),
            headers,
            &format!("{METADATA_PATH}{path}"),
        )
        .replace(['"', '\\'], "");
        let challenge =
            HeaderValue::try_from(format!(r#"Bearer {error}resource_metadata="{location}""#));
        response.headers_mut().insert(
            header::WWW_AUTHENTICATE,
            challenge.unwrap_or(HeaderValue::from_static("Bearer")),
        );
        response
    }

    /// Serves the resource metadata of RFC 9728, which tells a client where to get a token.
    pub(super) fn resource_metadata(&self, headers: &HeaderMap, resource: &str) -> Response {
        let settings = self.relay.settings();
        if !settings.auth.is_on() {
            return server::empty(StatusCode::NOT_FOUND);
        }
        let mut metadata = json!({
            "resource": public_url(&settings, headers, resource),
            "bearer_methods_supported": ["header"]
        });
        if let Some(jwt) = &settings.auth.jwt {
            metadata["authorization_servers"] = json!([jwt.issuer]);
        }
        server::with_body(StatusCode::OK, headers::JSON, metadata.to_string())
    }
}

/// The paths that a client may have asked for a token for. A client of HTTP+SSE sends its messages
/// with the token for its stream.
fn resource_paths(path: &str, profile: &str) -> Vec<String> {
    match path.starts_with("/messages") {
        true if profile == DEFAULT => vec![format!("/sse/{DEFAULT}"), "/sse".into()],
        true => vec![format!("/sse/{profile}")],
        false => vec![path.into()],
    }
}

/// Returns a path's URL as the client sees it. A gateway in front may have terminated TLS.
fn public_url(settings: &Settings, headers: &HeaderMap, path: &str) -> String {
    let is_https = settings.tls.is_some()
        || headers
            .get("x-forwarded-proto")
            .is_some_and(|scheme| scheme == "https");
    let scheme = if is_https { "https" } else { "http" };
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok())
        .unwrap_or("localhost");
    format!("{scheme}://{host}{path}")
}
