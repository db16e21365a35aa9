//! Puts scored tools in order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// How much of a tool's score comes from its meaning. The rest comes from its words.
const MEANING_SHARE: f32 = 0.75;

/// Mixes each tool's similarity to the query into its score by words. Both are first scaled to run
/// from 0 to 1, since each model has a range of its own. A tool with no vector goes by words alone.
pub fn mix_in(scores: &mut [f32], similarities: &[Option<f32>]) {
    let best_score = scores.iter().copied().fold(f32::EPSILON, f32::max);
    let known = similarities.iter().flatten().copied();
    let least = known.clone().fold(f32::MAX, f32::min);
    let range = known.fold(f32::MIN, f32::max) - least;
    for (score, similarity) in scores.iter_mut().zip(similarities) {
        *score /= best_score;
        if let Some(similarity) = similarity {
            let meaning = match range > 0.0 {
                true => (similarity - least) / range,
                false => 1.0,
            };
            *score = MEANING_SHARE * meaning + (1.0 - MEANING_SHARE) * *score;
        }
    }
}

/// The positions of the scores above zero, best first. Ties keep the order of the list.
///
/// Only the first few are ever wanted, so they come from a heap and not from a sort.
pub fn best_first(scores: &[f32]) -> impl Iterator<Item = usize> + use<> {
    let matches = scores.iter().enumerate().filter(|(_, score)| **score > 0.0);
    // Positive floats are in the same order as their bits.
    let mut heap: BinaryHeap<_> = matches
        .map(|(position, score)| (score.to_bits(), Reverse(position)))
        .collect();
    std::iter::from_fn(move || heap.pop().map(|(_, Reverse(position))| position))
}
