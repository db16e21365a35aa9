//! The idempotency key of a request.

use sha2::{Digest, Sha256};

use crate::caller::CallerId;
use crate::relay::fingerprint::{self, Fingerprint};
use crate::wire::era::{INPUT_RESPONSES, REQUEST_STATE};
use crate::wire::{Object, RpcError, meta};

const MAX_KEY_BYTES: usize = 256;

/// A key's text is unique only among one caller's keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyId {
    pub caller: CallerId,
    pub text: String,
}

pub struct IdempotencyKey {
    pub id: KeyId,
    /// Tells a retry from another call that reuses the key by mistake.
    pub fingerprint: Fingerprint,
    /// Set if the request answers an `input_required`. It is that result's `requestState`, or empty
    /// if the result had none.
    pub continues: Option<String>,
}

impl IdempotencyKey {
    /// Makes a request with another `value` count as another call, and not as a retry.
    pub fn bind_to(&mut self, value: &[u8]) {
        self.fingerprint = Sha256::digest([&self.fingerprint, value].concat()).into();
    }

    /// `None` if the call has no key.
    pub fn read(caller: &CallerId, tool: &str, params: &Object) -> Result<Option<Self>, RpcError> {
        let Some(value) = meta::get(params, meta::IDEMPOTENCY_KEY) else {
            return Ok(None);
        };
        let text = value.decode::<String>().unwrap_or_default();
        if !(1..=MAX_KEY_BYTES).contains(&text.len()) {
            return Err(RpcError::invalid_params(format!(
                "An idempotency key is a string of 1 to {MAX_KEY_BYTES} bytes."
            )));
        }
        let continues = match params.str(REQUEST_STATE) {
            Some(state) => Some(state.into()),
            None => params.has(INPUT_RESPONSES).then(String::new),
        };
        Ok(Some(Self {
            id: KeyId {
                caller: caller.without_client(),
                text,
            },
            fingerprint: fingerprint::of_call(tool, params),
            continues,
        }))
    }
}
