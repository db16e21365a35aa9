//! Ranks tools against a query, for profiles that would rather search than list.
//!
//! `words` splits and stems text, and `index` scores tools by those words. With `sidecar.embeddings`,
//! `embedder` gets vectors from `endpoint`, and `ranking` mixes their similarity into the score.

mod embedder;
mod endpoint;
mod index;
mod ranking;
mod words;

pub(super) use self::embedder::Embedder;
pub(super) use self::index::{Index, score};
pub(super) use self::ranking::{best_first, mix_in};

/// The most characters of a query, or of a tool's text, that are embedded or searched for.
const MAX_TEXT_CHARS: usize = 1000;

fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}
