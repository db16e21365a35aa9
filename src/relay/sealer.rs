//! Signs what clients hand back later: session ids, task ids and the state of held calls.

use std::sync::Arc;

use arc_swap::ArcSwap;
use rmcp::model::{RequestStateCodec, SealOptions};

pub struct Sealer(ArcSwap<RequestStateCodec>);

impl Sealer {
    pub fn new(key: [u8; 32]) -> Self {
        Self(ArcSwap::from_pointee(RequestStateCodec::new_unchecked(key)))
    }

    /// What was sealed under another key no longer opens.
    pub fn set_key(&self, key: [u8; 32]) {
        self.0
            .store(Arc::new(RequestStateCodec::new_unchecked(key)));
    }

    pub fn seal(&self, payload: &[u8], options: &SealOptions) -> String {
        self.0.load().seal_with(payload, options)
    }

    /// `None` if the text is forged or expired, or was sealed with other associated data.
    pub fn open(&self, sealed: &str, associated_data: &[u8]) -> Option<Vec<u8>> {
        self.0.load().open_with(sealed, associated_data).ok()
    }
}
