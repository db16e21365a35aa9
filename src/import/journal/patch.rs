//! What it takes to get a file back byte for byte. It holds only the few bytes that an import has
//! removed, and so none of the file's secrets.

use serde::{Deserialize, Serialize};
use similar::{Algorithm, DiffTag, capture_diff_slices};

/// This is the stored format.
#[derive(Serialize, Deserialize)]
pub struct Patch(Vec<Piece>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Piece {
    Copied { start: usize, end: usize },
    Literal(Vec<u8>),
}

impl Patch {
    pub fn between(source: &[u8], target: &[u8]) -> Self {
        let steps = capture_diff_slices(Algorithm::Myers, source, target);
        let pieces = steps.iter().filter_map(|step| match step.as_tag_tuple() {
            (DiffTag::Equal, range, _) => Some(Piece::Copied {
                start: range.start,
                end: range.end,
            }),
            (DiffTag::Delete, ..) => None,
            (DiffTag::Insert | DiffTag::Replace, _, range) => {
                Some(Piece::Literal(target[range].into()))
            }
        });
        Self(pieces.collect())
    }

    /// `None` if it was made for a longer source.
    pub fn apply(&self, source: &[u8]) -> Option<Vec<u8>> {
        let mut target = Vec::new();
        for piece in &self.0 {
            target.extend_from_slice(match piece {
                Piece::Copied { start, end } => source.get(*start..*end)?,
                Piece::Literal(bytes) => bytes,
            });
        }
        Some(target)
    }
}
