//! Other clients' OAuth settings, which they spread over several keys, as one native `oauth`.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::Dialect;
use crate::config::read::node::{Entry, Node, Value, normalize_key};

/// The settings that stand in the entry itself, with the names that they have inside `oauth`.
const LOOSE_KEYS: [(&str, &str); 6] = [
    ("scopes", "scopes"),
    ("oauthScopes", "scopes"),
    ("oauth_resource", "resource"),
    ("oauth_client_id", "clientId"),
    ("oauth_client_secret", "clientSecret"),
    ("oauth_callback_port", "callbackPort"),
];

/// Codex's settings for all servers, at the top level of its file.
const FILE_KEYS: [(&str, &str); 2] = [
    ("mcp_oauth_callback_port", "callbackPort"),
    ("mcp_oauth_callback_url", "callbackUrl"),
];

/// Cline keeps its own sign-in under `oauth`. That shows only that the server needs one.
const CLINE_STATE: [&str; 4] = [
    "tokens",
    "clientInformation",
    "codeVerifier",
    "discoveryState",
];

/// The address that Cursor has its users register.
const CURSOR_REDIRECT: &str = "http://localhost:8787/callback";

pub fn is_about_oauth(entry: &Entry) -> bool {
    entry.is("oauth") || is_oauth_auth(entry) || LOOSE_KEYS.iter().any(|(key, _)| entry.is(key))
}

/// `auth` is Codex's word `oauth`, or Cursor's table with a client's id.
fn is_oauth_auth(entry: &Entry) -> bool {
    entry.is("auth") && (entry.node.text() == Some("oauth") || entry.node.get("clientId").is_some())
}

/// Returns the `oauth` entry, if the server's keys ask for OAuth or rule it out.
pub fn translate(dialect: Dialect, server: &Node, root: &Node) -> Option<Entry> {
    let is_given = |entry: &&Entry| is_about_oauth(entry) && !entry.node.is_null();
    let given: Vec<&Entry> = server.entries().iter().filter(is_given).collect();
    let at = given.first()?.at;

    let mut settings: Vec<Entry> = Vec::new();
    for entry in &given {
        let is_switch = entry.is("oauth") && !entry.node.is_table();
        if is_switch && entry.node.flag() != Some(true) {
            return Some((*entry).clone());
        }
        match LOOSE_KEYS.iter().find(|(key, _)| entry.is(key)) {
            Some((_, inner)) => settings.push(Entry {
                key: (*inner).into(),
                ..(*entry).clone()
            }),
            None if CLINE_STATE.iter().any(|key| entry.node.get(key).is_some()) => {}
            None => settings.extend_from_slice(entry.node.entries()),
        }
    }
    if find(&settings, "enabled").and_then(Node::flag) == Some(false) {
        return Some(Entry::new("oauth", at, Value::Bool(false)));
    }
    for (key, inner) in FILE_KEYS {
        if let Some(node) = root.get(key)
            && find(&settings, inner).is_none()
        {
            settings.push(Entry::new(inner, node.at, node.value.clone()));
        }
    }

    let mut native: Vec<Entry> = settings.iter().filter_map(native_setting).collect();
    let mut add_default = |key: &str, value: Option<String>| {
        if let Some(value) = value
            && find(&native, key).is_none()
        {
            native.push(Entry::new(key, at, Value::Text(value)));
        }
    };
    add_default("redirectUri", own_redirect(dialect, server, &settings));
    // The spelling `token_url` identifies DeerFlow, whose default grant differs from the proxy's.
    let is_deerflow = settings.iter().any(|setting| setting.key == "token_url");
    add_default("grant", is_deerflow.then(|| "client_credentials".into()));
    Some(Entry::new("oauth", at, Value::Table(native)))
}

fn find<'a>(settings: &'a [Entry], key: &str) -> Option<&'a Node> {
    let setting = settings
        .iter()
        .find(|setting| setting.is(key) && !setting.node.is_null())?;
    Some(&setting.node)
}

fn native_setting(setting: &Entry) -> Option<Entry> {
    let renamed = |key: &str| Entry {
        key: key.into(),
        ..setting.clone()
    };
    // Such a value is either a list of words or a single string.
    let joined = |key: &str| {
        let node = &setting.node;
        let words: Vec<&str> = node
            .items()
            .iter()
            .chain([node])
            .filter_map(Node::text)
            .collect();
        Entry::new(key, node.at, Value::Text(words.join(" ")))
    };
    Some(match &*normalize_key(&setting.key) {
        "enabled" => return None,
        "granttype" => renamed("grant"),
        "callbackport" => renamed("redirectPort"),
        "callbackurl" => renamed("redirectUri"),
        "scopes" => joined("scope"),
        "audiences" => joined("audience"),
        _ => setting.clone(),
    })
}

/// The redirect that the entry's own client uses, and that is therefore registered for its id.
fn own_redirect(dialect: Dialect, server: &Node, settings: &[Entry]) -> Option<String> {
    if server.get("auth").is_some_and(Node::is_table) {
        return Some(CURSOR_REDIRECT.into());
    }
    // Without a port in it, `redirectPort` is filled in.
    find(settings, "callbackPort")?;
    Some(match dialect {
        Dialect::Opencode => "http://127.0.0.1/mcp/oauth/callback".into(),
        Dialect::Codex => {
            const ID_BYTES: usize = 9;
            let digest = Sha256::digest(server.get("url")?.text()?);
            format!(
                "http://127.0.0.1/callback/{}",
                BASE64_URL_SAFE_NO_PAD.encode(&digest[..ID_BYTES])
            )
        }
        _ => "http://localhost/callback".into(),
    })
}
