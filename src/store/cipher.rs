//! Encrypts stored values under the state key, with AES-256-GCM-SIV.
//!
//! An encrypted value is the byte 1, a random nonce, and the ciphertext with its tag. A plain value
//! is JSON, which never starts with that byte. The record's key is the associated data, so a value
//! that is copied to another user's record doesn't open.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};

use super::error::Cause;
use super::key::RecordKey;
use crate::platform;

const ENCRYPTED: u8 = 1;

/// Without a key, values stay as they are.
#[derive(Clone, Default)]
pub struct Cipher(Option<Arc<LessSafeKey>>);

impl Cipher {
    pub fn new(state_key: Option<&str>) -> Self {
        let derive = |state_key: &str| {
            let secret = Salt::new(HKDF_SHA256, b"mcp-sidecar").extract(state_key.as_bytes());
            let key = secret.expand(&[b"state"], &AES_256_GCM_SIV);
            Arc::new(LessSafeKey::new(
                key.expect("HKDF can give 32 bytes").into(),
            ))
        };
        Self(state_key.map(derive))
    }

    pub fn has_key(&self) -> bool {
        self.0.is_some()
    }

    /// Whether [`Self::encode`] would change this stored value.
    pub fn would_encrypt(&self, record: &RecordKey, stored: &[u8]) -> bool {
        self.has_key() && record.kind.is_sensitive() && stored.first() != Some(&ENCRYPTED)
    }

    /// The form in which a record's JSON is stored.
    pub fn encode(&self, record: &RecordKey, mut value: Vec<u8>) -> Vec<u8> {
        let Some(key) = self.0.as_ref().filter(|_| record.kind.is_sensitive()) else {
            return value;
        };
        let nonce: [u8; NONCE_LEN] = platform::random();
        key.seal_in_place_append_tag(
            Nonce::from(&nonce),
            Aad::from(record.identity()),
            &mut value,
        )
        .expect("a value is far below the cipher's limit");
        [&[ENCRYPTED], &nonce[..], &value].concat()
    }

    pub fn decode(&self, record: &RecordKey, stored: &[u8]) -> Result<Vec<u8>, Cause> {
        let Some(encrypted) = stored.strip_prefix(&[ENCRYPTED]) else {
            return Ok(stored.into());
        };
        let key = self.0.as_ref().ok_or(Cause::NoKey)?;
        let (nonce, ciphertext) = encrypted
            .split_first_chunk::<NONCE_LEN>()
            .ok_or(Cause::WrongKey)?;
        let mut value = ciphertext.to_vec();
        let opened =
            key.open_in_place(Nonce::from(nonce), Aad::from(record.identity()), &mut value);
        let length = opened.or(Err(Cause::WrongKey))?.len();
        value.truncate(length);
        Ok(value)
    }
}
