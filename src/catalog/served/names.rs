//! Listed names: prefixed, and safe for every model provider.

use sha2::{Digest, Sha256};

use crate::config::ServerConfig;

const SEPARATOR: &str = "__";
const HASH_LENGTH: usize = 8;
pub const SIGN_IN: &str = "sign_in";

fn is_safe(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

/// Whether MCP allows `name` as a tool's name.
pub fn is_allowed(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| is_safe(letter) || letter == '.')
}

/// Replaces each character that some model provider rejects with an underscore.
pub fn safe(name: &str) -> String {
    name.replace(|letter| !is_safe(letter), "_")
}

/// What a server's names start with.
pub fn prefix(config: &ServerConfig) -> String {
    config
        .prefix
        .as_deref()
        .map(|prefix| safe(prefix) + SEPARATOR)
        .unwrap_or_default()
}

/// The listed name of the tool with which a user signs in to this server.
pub fn sign_in_tool(config: &ServerConfig) -> String {
    let name = prefix(config) + SIGN_IN;
    if name.len() <= config.max_name_length {
        return name;
    }
    hashed(&name, &config.name, SIGN_IN, config.max_name_length)
}

/// Shortens `name` to fit `max_length` and appends a hash. The hash depends only on the server and
/// the tool's own name, so it stays the same when other tools come and go.
pub fn hashed(name: &str, server: &str, own_name: &str, max_length: usize) -> String {
    let digest = Sha256::digest(format!("{server}\0{own_name}"));
    let kept = name.floor_char_boundary(max_length - HASH_LENGTH - 1);
    format!(
        "{}_{}",
        &name[..kept],
        hex::encode(&digest[..HASH_LENGTH / 2])
    )
}

/// Whether `name` could belong to the server whose names start with `prefix`. This only decides
/// which servers' lists to look in.
pub fn could_own(prefix: &str, name: &str) -> bool {
    if name.starts_with(prefix) {
        return true;
    }
    // A hashed name may have been cut in the middle of the prefix.
    let Some((kept, hash)) = name.rsplit_once('_') else {
        return false;
    };
    let is_hash = hash.len() == HASH_LENGTH && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash && prefix.starts_with(kept)
}
