//! A remote server's `oauth` section.

use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use crate::config::Secret;
use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Section, Setting};
use crate::config::read::values::{Pairs, keywords, setting};

/// How the proxy gets OAuth tokens for a remote server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OAuth {
    pub grant: Grant,
    /// Whether each user has tokens of her own, as she always has if her JWT is exchanged.
    pub per_user: bool,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub client_metadata_url: Option<Url>,
    pub auth_method: Option<AuthMethod>,
    /// As it is written, because a provider compares it letter by letter.
    pub redirect_uri: Option<String>,
    pub redirect_port: Option<u16>,
    pub authorization_url: Option<Url>,
    pub token_url: Option<Url>,
    pub refresh_token: Option<Secret>,
    pub scope: Option<String>,
    pub resource: Resource,
    pub audience: Option<String>,
    pub subject_token_type: Option<String>,
    pub extra_token_params: Vec<(String, Secret)>,
}

/// The OAuth grant type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    #[default]
    AuthorizationCode,
    ClientCredentials,
    RefreshToken,
    TokenExchange,
    /// Microsoft Entra's on-behalf-of flow.
    JwtBearer,
}

impl Grant {
    /// Whether tokens are got in exchange for each caller's JWT.
    pub fn exchanges_jwt(self) -> bool {
        matches!(self, Self::TokenExchange | Self::JwtBearer)
    }
}

keywords!(Grant {
    "authorization_code" => AuthorizationCode,
    "client_credentials" => ClientCredentials,
    "refresh_token" => RefreshToken,
    "token_exchange" => TokenExchange,
    "jwt_bearer" => JwtBearer
});

/// How the client proves itself to the token endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum AuthMethod {
    None,
    ClientSecretBasic,
    ClientSecretPost,
}

keywords!(AuthMethod {
    "none" => None,
    "client_secret_basic" => ClientSecretBasic,
    "client_secret_post" => ClientSecretPost
});

/// The `resource` parameter of RFC 8707, which says what a token is for.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub enum Resource {
    #[default]
    Discovered,
    Given(String),
    Omitted,
}

setting!(Resource, {"type": ["string", "boolean"]}, |node, context| match node.flag() {
    Some(true) => Ok(Resource::Discovered),
    Some(false) => Ok(Resource::Omitted),
    None => String::read(node, context).map(Resource::Given),
});

impl OAuth {
    /// Whether each user signs in with a browser.
    pub fn has_user_sign_in(&self) -> bool {
        self.per_user && self.grant == Grant::AuthorizationCode
    }

    /// A hash of the settings that decide whose tokens the proxy gets. It keeps tokens that were
    /// obtained under other settings from being used. It is part of the stored format.
    pub fn fingerprint(&self) -> String {
        let token_url = self.token_url.as_ref().map(Url::as_str);
        let refresh_token = self.refresh_token.as_ref().map(Secret::expose);
        let mut identity = json!([
            self.grant,
            self.client_id,
            token_url,
            refresh_token,
            self.scope,
            self.audience
        ]);
        if self.resource != Resource::Discovered {
            identity = json!([identity, self.resource]);
        }
        if self.per_user {
            identity = json!([identity, "per user"]);
        }
        hex::encode(Sha256::digest(identity.to_string()))
    }
}

impl Section for OAuth {
    fn read(keys: &mut Keys) -> Self {
        let port = keys.get::<usize>(
            "redirectPort",
            "A fixed loopback port for the sign-in's redirect.",
        );
        let extra = keys.get::<Pairs<Secret>>(
            "extraTokenParams",
            "More form fields for the token endpoint.",
        );
        let grant: Grant = keys
            .get("grant", "How tokens are got. Default: authorization_code.")
            .unwrap_or_default();
        let per_user = keys.get("perUser", "Each user signs in for themselves.");
        // Entra refuses a `resource` beside the scope.
        let default_resource = match grant {
            Grant::JwtBearer => Resource::Omitted,
            _ => Resource::Discovered,
        };
        let oauth = Self {
            grant,
            per_user: per_user.unwrap_or(false) || grant.exchanges_jwt(),
            client_id: keys.get("clientId", "A client registered beforehand. Default: the proxy registers itself."),
            client_secret: keys.get("clientSecret", "That client's secret."),
            client_metadata_url: keys.get("clientMetadataUrl", "A client ID metadata document, used where supported."),
            auth_method: keys.get("authMethod", "How the client's secret is sent. Default: as registered."),
            redirect_uri: keys.get("redirectUri", "Where the browser comes back to. Default: http://127.0.0.1/callback, on a free port."),
            redirect_port: port.and_then(|port| port.try_into().ok()),
            authorization_url: keys.get("authorizationUrl", "The authorization endpoint. Default: discovered."),
            token_url: keys.get("tokenUrl", "The token endpoint. Default: discovered."),
            refresh_token: keys.get("refreshToken", "The first refresh token, for the refresh_token grant."),
            scope: keys.get("scope", "Scopes, separated by spaces. Default: those the server asks for."),
            resource: keys.get("resource", "What tokens are asked for, or false to send none. Default: discovered, or none with jwt_bearer.").unwrap_or(default_resource),
            audience: keys.get("audience", "The `audience` that some providers need."),
            subject_token_type: keys.get("subjectTokenType", "What a caller's JWT is called in a token exchange. Default: an access token."),
            extra_token_params: extra.map(|pairs| pairs.0).unwrap_or_default(),
        };
        if port.is_some() && oauth.redirect_port.is_none() {
            keys.error("redirectPort", "`redirectPort` is at most 65535");
        }
        check_grant_keys(&oauth, keys);
        oauth
    }
}

/// Reports an error if a key that the grant needs is missing, or one is at odds with it.
fn check_grant_keys(oauth: &OAuth, keys: &mut Keys) {
    match oauth.grant {
        Grant::ClientCredentials | Grant::RefreshToken if oauth.per_user => {
            keys.error(
                "perUser",
                "with this grant, the tokens are the proxy's own; remove `perUser`",
            );
        }
        Grant::AuthorizationCode
            if oauth.per_user && (keys.has("redirectUri") || keys.has("redirectPort")) =>
        {
            keys.error("perUser", "users come back to <publicUrl>/oauth/callback; remove `redirectUri` and `redirectPort`");
        }
        Grant::ClientCredentials if !keys.has("clientId") || !keys.has("clientSecret") => {
            keys.error(
                "grant",
                "the client_credentials grant needs `clientId` and `clientSecret`",
            );
        }
        Grant::RefreshToken if !keys.has("refreshToken") => {
            keys.error("grant", "the refresh_token grant needs `refreshToken`");
        }
        _ => {}
    }
}

setting!(Option<OAuth>, {"anyOf": [{"type": "boolean"}, (OAuth::schema())]}, |node, context| match node.flag() {
    Some(enabled) => Ok(enabled.then(OAuth::default)),
    None => <OAuth as Setting>::read(node, context).map(Some),
});
