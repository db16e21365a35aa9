//! Encrypts stored values under the state key, with AES-256-GCM-SIV.
//!
//! An encrypted value is the byte 1, a random nonce, and the ciphertext with its tag. A plain value
//! is JSON, which never starts with that byte. The record's key is the associated data, so a value
//! that is copied to another user's record doesn't open.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use parking_lot::Mutex;

use super::error::Cause;
use super::key::RecordKey;
use crate::platform;

const ENCRYPTED: u8 = 1;

/// The keys that a process has been given.
#[derive(Clone)]
pub struct StateKeys {
    pub current: String,
    /// Set while the key is being rotated.
    pub previous: Option<String>,
}

/// Without a key, values stay as they are.
///
/// With two, it reads under either, and writes under the one that the state's check record is
/// under. So the replicas that have yet to be given the new key can read what it writes.
#[derive(Clone, Default)]
pub struct Cipher(Option<Arc<Keys>>);

struct Keys {
    /// The current one comes first.
    known: Vec<LessSafeKey>,
    /// Which of them values are written under. `None` if the state has moved on to another.
    in_force: Mutex<Option<usize>>,
}

impl Cipher {
    pub fn new(keys: Option<&StateKeys>) -> Self {
        Self(keys.map(|StateKeys { current, previous }| {
            let given = [current].into_iter().chain(previous);
            Arc::new(Keys {
                known: given.map(|key| derive(key)).collect(),
                in_force: Mutex::new(Some(0)),
            })
        }))
    }

    pub fn has_key(&self) -> bool {
        self.0.is_some()
    }

    pub fn has_previous_key(&self) -> bool {
        self.0.as_ref().is_some_and(|keys| keys.known.len() > 1)
    }

    /// Writes from now on under the key of this stored check record. Fails if it lacks that key.
    pub fn follow(&self, check: &[u8]) -> Result<(), Cause> {
        let keys = self.0.as_ref().ok_or(Cause::NoKey)?;
        let opened = keys.open(&RecordKey::state_key_check(), check);
        let mut in_force = keys.in_force.lock();
        *in_force = opened.map(|(index, _)| index);
        in_force.map(drop).ok_or(Cause::WrongKey)
    }

    /// Whether [`Self::encode`] would change this stored value.
    pub fn would_encrypt(&self, record: &RecordKey, stored: &[u8]) -> bool {
        self.has_key() && record.kind.is_sensitive() && stored.first() != Some(&ENCRYPTED)
    }

    /// The form in which a record's JSON is stored.
    pub fn encode(&self, record: &RecordKey, value: Vec<u8>) -> Result<Vec<u8>, Cause> {
        let Some(keys) = self.0.as_ref().filter(|_| record.kind.is_sensitive()) else {
            return Ok(value);
        };
        let in_force = keys.in_force.lock().ok_or(Cause::WrongKey)?;
        Ok(seal(&keys.known[in_force], record, value))
    }

    pub fn decode(&self, record: &RecordKey, stored: &[u8]) -> Result<Vec<u8>, Cause> {
        if stored.first() != Some(&ENCRYPTED) {
            return Ok(stored.into());
        }
        let keys = self.0.as_ref().ok_or(Cause::NoKey)?;
        let (_, value) = keys.open(record, stored).ok_or(Cause::WrongKey)?;
        Ok(value)
    }

    /// A stored value under the current key, if it is under the previous one.
    pub fn under_current_key(&self, record: &RecordKey, stored: &[u8]) -> Option<Vec<u8>> {
        let keys = self.0.as_ref()?;
        let (index, value) = keys.open(record, stored)?;
        (index > 0).then(|| seal(&keys.known[0], record, value))
    }

    pub fn is_locked_out(&self) -> bool {
        (self.0.as_ref()).is_some_and(|keys| keys.in_force.lock().is_none())
    }

    pub fn is_current_key_in_force(&self) -> bool {
        (self.0.as_ref()).is_some_and(|keys| *keys.in_force.lock() == Some(0))
    }
}

impl Keys {
    /// Returns which key has opened the value, and the value.
    fn open(&self, record: &RecordKey, stored: &[u8]) -> Option<(usize, Vec<u8>)> {
        let encrypted = stored.strip_prefix(&[ENCRYPTED])?;
        let (nonce, ciphertext) = encrypted.split_first_chunk::<NONCE_LEN>()?;
        self.known.iter().enumerate().find_map(|(index, key)| {
            let mut value = ciphertext.to_vec();
            let identity = Aad::from(record.identity());
            let opened = key.open_in_place(Nonce::from(nonce), identity, &mut value);
            let length = opened.ok()?.len();
            value.truncate(length);
            Some((index, value))
        })
    }
}

fn derive(state_key: &str) -> LessSafeKey {
    let secret = Salt::new(HKDF_SHA256, b"mcp-sidecar").extract(state_key.as_bytes());
    let key = secret.expand(&[b"state"], &AES_256_GCM_SIV);
    LessSafeKey::new(key.expect("HKDF can give 32 bytes").into())
}

fn seal(key: &LessSafeKey, record: &RecordKey, mut value: Vec<u8>) -> Vec<u8> {
    let nonce: [u8; NONCE_LEN] = platform::random();
    let identity = Aad::from(record.identity());
    key.seal_in_place_append_tag(Nonce::from(&nonce), identity, &mut value)
        .expect("a value is far below the cipher's limit");
    [&[ENCRYPTED], &nonce[..], &value].concat()
}
