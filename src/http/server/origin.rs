//! Keeps web pages from reaching the proxy through the user's browser.

use http::HeaderMap;
use http::header::{HOST, ORIGIN};
use url::Url;

use crate::config::Settings;
use crate::telemetry::metrics::Rejection;

/// The facts about a listener that the `Host` and `Origin` checks depend on.
#[derive(Clone, Copy)]
pub struct Site {
    pub is_on_loopback: bool,
    /// Whether the listener serves a page, whose requests have the listener's own origin.
    pub has_page: bool,
}

/// Checks `Host` and `Origin`. The error says which check failed, and how to allow the request.
pub fn check_site(
    site: Site,
    settings: &Settings,
    headers: &HeaderMap,
) -> Result<(), (Rejection, &'static str)> {
    let host = headers
        .get(HOST)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let public_url = settings.public_url.as_ref();
    let is_host_known = is_loopback(host)
        || public_url
            .and_then(Url::host_str)
            .is_some_and(|own| own.eq_ignore_ascii_case(without_port(host)))
        || match &settings.allowed_hosts {
            Some(allowed) => [host, without_port(host)]
                .iter()
                .any(|host| allowed.matches(&host.to_lowercase())),
            None => !site.is_on_loopback,
        };
    if !is_host_known {
        return Err((
            Rejection::Host,
            "This Host is not allowed; add it to sidecar.allowedHosts.",
        ));
    }
    let is_origin_known = |origin: &str| {
        let authority = origin
            .split_once("://")
            .map_or("", |(_, authority)| authority);
        is_loopback(authority)
            || (site.has_page && authority == host)
            || public_url.is_some_and(|own| own.origin().ascii_serialization() == origin)
            || settings.allows_origin(origin)
    };
    if let Some(origin) = headers.get(ORIGIN)
        && !origin.to_str().is_ok_and(is_origin_known)
    {
        return Err((
            Rejection::Origin,
            "This Origin is not allowed; add it to sidecar.allowedOrigins.",
        ));
    }
    Ok(())
}

fn without_port(authority: &str) -> &str {
    authority
        .rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(authority, |(host, _)| host)
}

fn is_loopback(authority: &str) -> bool {
    crate::wire::headers::is_loopback(without_port(authority))
}
