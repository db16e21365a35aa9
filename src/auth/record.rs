//! The stored format of a server's OAuth tokens.

use std::time::SystemTime;

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::AuthMethod;

/// A token is renewed this long before it expires, or halfway through its life if that is later.
const RENEWAL_MARGIN_MS: u64 = 60_000;
/// The lifetime of a token that comes without `expires_in`. In effect, such a token never expires.
const UNLIMITED_LIFETIME_MS: u64 = u32::MAX as u64 * 1000;

/// The stored format of one server's tokens. A record holds no secret that came from the config.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// A digest of the URL and the OAuth settings that this record was made under.
    #[serde(rename = "terms")]
    pub settings_digest: String,
    /// Counts changes to the tokens, which shows whether the copy in memory or the stored one is
    /// newer.
    pub serial: u64,
    pub access: Option<Access>,
    pub refresh_token: Option<String>,
    pub scope: Option<String>,
    pub issuer: Option<Issuer>,
    /// The server's last `WWW-Authenticate` header, which tells `login` where to go and which
    /// scopes to ask for.
    pub challenge: Option<String>,
}

/// An access token, in the stored format. The times are milliseconds since the Unix epoch.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    token: String,
    renew_at_ms: u64,
    expires_at_ms: u64,
}

/// The token endpoint, and the client identity that the proxy uses there, in the stored format.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issuer {
    /// Empty when the config names the token endpoint.
    pub token_url: String,
    /// Empty if none is to be sent.
    pub resource: String,
    pub client_id: Option<String>,
    /// The client secret from dynamic registration, as opposed to one from the config.
    pub registered_secret: Option<String>,
    /// Whether the client's id and secret go in an `Authorization` header instead of the form.
    pub basic_auth: bool,
}

impl Issuer {
    pub fn auth_method(&self) -> AuthMethod {
        if self.basic_auth {
            AuthMethod::ClientSecretBasic
        } else {
            AuthMethod::ClientSecretPost
        }
    }
}

impl Record {
    /// Whether it has a token that is good, or one to get another with.
    pub fn is_signed_in(&self) -> bool {
        self.refresh_token.is_some() || self.access.as_ref().is_some_and(|it| !it.has_expired())
    }

    /// Updates the record from a token endpoint's response, and returns the access token if there
    /// is one. The old refresh token and scope are kept unless the response replaces them.
    pub fn apply_token_response(&mut self, response: &Value) -> Option<Access> {
        let text = |key: &str| {
            response[key]
                .as_str()
                .filter(|text| !text.is_empty())
                .map(String::from)
        };
        let expires_in = response["expires_in"]
            .as_f64()
            .or_else(|| text("expires_in")?.parse().ok())
            // Some providers say 0 of a token that never expires.
            .filter(|&seconds| seconds > 0.0);
        let lifetime_ms =
            expires_in.map_or(UNLIMITED_LIFETIME_MS, |seconds| (seconds * 1000.0) as u64);
        let expires_at_ms = now_ms().saturating_add(lifetime_ms);
        let access = Access {
            token: text("access_token")?,
            renew_at_ms: expires_at_ms - (lifetime_ms / 2).min(RENEWAL_MARGIN_MS),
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
    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn is_due_for_renewal(&self) -> bool {
        now_ms() >= self.renew_at_ms
    }

    pub fn has_expired(&self) -> bool {
        now_ms() >= self.expires_at_ms
    }

    /// The `Authorization` value, or `None` if the token has characters that a header can't hold.
    pub fn header(&self) -> Option<HeaderValue> {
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
