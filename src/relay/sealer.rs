//! Signs what clients hand back later: session ids, task ids and the state of held calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use rmcp::model::{RequestStateCodec, SealOptions};

use crate::platform;

pub struct Sealer {
    codec: ArcSwap<RequestStateCodec>,
    is_provisional: AtomicBool,
}

impl Sealer {
    /// Without a key, it signs with a provisional one of its own.
    pub fn new(key: Option<[u8; 32]>) -> Self {
        let codec = RequestStateCodec::new_unchecked(key.unwrap_or_else(platform::random));
        Self {
            codec: ArcSwap::from_pointee(codec),
            is_provisional: key.is_none().into(),
        }
    }

    /// What was sealed under another key no longer opens.
    pub fn set_key(&self, key: [u8; 32]) {
        self.codec
            .store(Arc::new(RequestStateCodec::new_unchecked(key)));
        self.is_provisional.store(false, Relaxed);
    }

    pub fn is_provisional(&self) -> bool {
        self.is_provisional.load(Relaxed)
    }

    pub fn seal(&self, payload: &[u8], options: &SealOptions) -> String {
        self.codec.load().seal_with(payload, options)
    }

    /// `None` if the text is forged or expired, or was sealed with other associated data.
    pub fn open(&self, sealed: &str, associated_data: &[u8]) -> Option<Vec<u8>> {
        self.codec.load().open_with(sealed, associated_data).ok()
    }
}
