//! Listed names: prefixed, and safe for every model provider.

use sha2::{Digest, Sha256};

use crate::config::ServerConfig;

const SEPARATOR: &str = "__";
const HASH_LENGTH: usize = 8;

fn is_safe(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

/// Whether MCP allows this as a tool's name.
pub fn is_allowed(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| is_safe(letter) || letter == '.')
}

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

/// Cuts a name and marks it with a hash of where it came from, which no other tool's coming or going changes.
pub fn hashed(name: &str, server: &str, own_name: &str, max_length: usize) -> String {
    let digest = Sha256::digest(format!("{server}\0{own_name}"));
    let kept = name.floor_char_boundary(max_length - HASH_LENGTH - 1);
    format!(
        "{}_{}",
        &name[..kept],
        hex::encode(&digest[..HASH_LENGTH / 2])
    )
}

/// Only for waiting and for explaining a failure: calls are routed by table.
pub fn could_own(config: &ServerConfig, name: &str) -> bool {
    let prefix = prefix(config);
    let is_cut_inside_prefix = || {
        let (kept, hash) = name.rsplit_once('_')?;
        Some(
            hash.len() == HASH_LENGTH
                && hash.bytes().all(|it| it.is_ascii_hexdigit())
                && prefix.starts_with(kept),
        )
    };
    name.starts_with(&prefix) || is_cut_inside_prefix() == Some(true)
}
