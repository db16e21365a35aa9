//! The `X-Mcp-Tools` header, with which a caller narrows its own list of tools.

use std::sync::Arc;

use hashlink::LruCache;
use http::HeaderValue;
use parking_lot::Mutex;

use crate::config::Globs;
use crate::wire::RpcError;

const MAX_CACHED: usize = 128;
const MAX_HEADER_BYTES: usize = 4096;

/// Compiled headers are cached, because compiling one costs more than the rest of a call.
pub struct ToolFilterCache(Mutex<LruCache<Box<[u8]>, Arc<Globs>>>);

impl Default for ToolFilterCache {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CACHED)))
    }
}

impl ToolFilterCache {
    pub fn compile(&self, value: &HeaderValue) -> Result<Arc<Globs>, RpcError> {
        if let Some(globs) = self.0.lock().get(value.as_bytes()) {
            return Ok(globs.clone());
        }
        let globs = Arc::new(parse(value)?);
        self.0.lock().insert(value.as_bytes().into(), globs.clone());
        Ok(globs)
    }
}

fn parse(value: &HeaderValue) -> Result<Globs, RpcError> {
    let invalid = |why: &str| RpcError::invalid_params(format!("X-Mcp-Tools is invalid: {why}."));
    // Commas separate the globs here, so they can't also separate alternatives in braces.
    let text = match value.to_str() {
        Ok(text) if text.len() <= MAX_HEADER_BYTES && !text.contains('{') => text,
        _ => return Err(invalid("it takes up to 4096 bytes of ASCII, and no braces")),
    };
    let patterns = text
        .split(',')
        .map(str::trim)
        .filter(|pattern| !pattern.is_empty())
        .map(String::from);
    Globs::new(patterns.collect()).map_err(|error| invalid(&error.to_string()))
}
