//! The `sidecar.auth` section.

use std::collections::HashMap;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use url::Url;

use crate::caller::MAX_NAME_BYTES;
use crate::config::Secret;
use crate::config::read::node::{Node, Value};
use crate::config::read::reader::{Context, Keys, Section, Setting};
use crate::config::read::values::setting;

/// How many bytes of a hash go into a static key's id.
const KEY_ID_BYTES: usize = 8;

/// The credentials that the proxy accepts from clients.
#[derive(Default)]
pub struct Auth {
    /// By the SHA-256 of the bearer token.
    pub keys: HashMap<[u8; 32], Key>,
    pub jwt: Option<Arc<Jwt>>,
    pub anonymous: bool,
}

impl Auth {
    pub fn is_on(&self) -> bool {
        !self.keys.is_empty() || self.jwt.is_some()
    }

    pub fn has_tenants(&self) -> bool {
        let has_claim = self.jwt.iter().any(|jwt| jwt.tenant_claim.is_some());
        has_claim || self.keys.values().any(|key| key.tenant.is_some())
    }
}

impl Section for Auth {
    fn read(keys: &mut Keys) -> Self {
        let listed: Option<Vec<Key>> = keys.get("keys", "Static bearer tokens.");
        let has_empty_list = listed.as_ref().is_some_and(Vec::is_empty);
        let listed = listed.unwrap_or_default();
        let count = listed.len();
        let auth = Self {
            keys: listed.into_iter().map(|key| (key.digest, key)).collect(),
            jwt: keys
                .get("jwt", "Bearer tokens signed by an identity provider.")
                .and_then(|jwt: Option<Jwt>| jwt.map(Arc::new)),
            anonymous: keys
                .get(
                    "anonymous",
                    "Allows listening beyond loopback with no credentials.",
                )
                .unwrap_or(false),
        };
        if auth.anonymous && auth.is_on() {
            keys.error(
                "anonymous",
                "`anonymous` can't be combined with `keys` or `jwt`; remove one",
            );
        }
        // Revoking the last key must not open the proxy to everyone.
        if has_empty_list && !auth.is_on() && !auth.anonymous {
            keys.error(
                "keys",
                "`keys` is empty; add a key, or remove `keys` to turn authentication off",
            );
        }
        if auth.keys.len() < count {
            keys.error("keys", "two entries of `keys` have the same key");
        }
        auth
    }
}

/// A static bearer token that a client may present, and what the token grants.
pub struct Key {
    digest: [u8; 32],
    /// Names the key without revealing it. Session ids and stored results are tied to it.
    pub id: Arc<str>,
    pub tenant: Option<Arc<str>>,
    pub user: Option<Arc<str>>,
    pub profiles: Option<Arc<[String]>>,
}

impl Section for Key {
    fn read(keys: &mut Keys) -> Self {
        let key: Option<Secret> = keys.require("key", "The bearer token.");
        if key.as_ref().is_some_and(|key| key.expose().is_empty()) {
            keys.error("key", "`key` is empty");
        }
        let digest = key.map(|key| Sha256::digest(key.expose()).into());
        let digest: [u8; 32] = digest.unwrap_or_default();
        let id = hex::encode(&Sha256::digest(digest)[..KEY_ID_BYTES]);
        Self {
            digest,
            id: format!("key:{id}").into(),
            tenant: keys
                .get::<Name>("tenant", "The tenant whose users call with it.")
                .map(|tenant| tenant.0),
            user: keys
                .get::<Name>(
                    "user",
                    "Whose key it is. Without one, its holder may name users.",
                )
                .map(|user| user.0),
            profiles: keys
                .get::<Vec<String>>("profiles", "The profiles that it opens. Default: all.")
                .map(Arc::from),
        }
    }
}

/// The name of a tenant or a user.
pub struct Name(pub Arc<str>);

setting!(Name, {"type": "string", "minLength": 1}, |node, context| {
    let name = String::read(node, context)?;
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(format!("expected a name of 1 to {MAX_NAME_BYTES} bytes").into());
    }
    Ok(Name(name.into()))
});

/// How to verify bearer tokens that an identity provider has signed.
#[derive(Clone, PartialEq)]
pub struct Jwt {
    pub issuer: String,
    pub audiences: Vec<String>,
    pub jwks_url: Url,
    pub user_claim: String,
    pub tenant_claim: Option<String>,
    pub profiles_claim: Option<String>,
}

struct Audiences(Vec<String>);

setting!(Audiences, {"anyOf": [(String::schema()), (Vec::<String>::schema())]}, |node, context| match &node.value {
    Value::List(items) if items.is_empty() => Err("name at least one".into()),
    Value::List(_) => Vec::read(node, context).map(Audiences),
    _ => Ok(Audiences(vec![String::read(node, context)?])),
});

impl Section for Option<Jwt> {
    fn read(keys: &mut Keys) -> Self {
        let issuer = keys.require("issuer", "What `iss` must be.");
        let audience = keys.require::<Audiences>(
            "audience",
            "What `aud` must include, or a list of which it must include one.",
        );
        let jwks_url = keys.require("jwksUrl", "Where the issuer's keys are.");
        let user_claim = keys
            .get("userClaim", "The claim that names the user. Default: sub.")
            .unwrap_or("sub".into());
        let tenant_claim = keys.get(
            "tenantClaim",
            "The claim that names the tenant. A token without it is refused.",
        );
        let profiles_claim = keys.get(
            "profilesClaim",
            "The claim that lists the user's profiles. Default: all.",
        );
        Some(Jwt {
            issuer: issuer?,
            audiences: audience?.0,
            jwks_url: jwks_url?,
            user_claim,
            tenant_claim,
            profiles_claim,
        })
    }
}
