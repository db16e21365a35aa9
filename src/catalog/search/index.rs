//! Scores tools by the words that they share with a query, with BM25.

use std::collections::HashMap;

use super::shortened;
use super::words::{Term, terms};
use crate::catalog::offer::Item;
use crate::wire::Object;

/// A word in a tool's name says more than one in its description, and one in a parameter less.
const NAME_WEIGHT: f32 = 2.0;
const PARAMETER_WEIGHT: f32 = 0.3;
/// A stop word can only tell apart tools that match anyway, such as `turn_on` and `turn_off`.
const STOP_WORD_WEIGHT: f32 = 0.1;
/// BM25's `k1`: the lower it is, the less a repeated word adds to the score.
const SATURATION: f32 = 1.2;
/// BM25's `b`: how much a long definition lowers the score.
const LENGTH_PENALTY: f32 = 0.75;
const MAX_QUERY_TERMS: usize = 64;
const MAX_PARAMETER_DEPTH: usize = 4;

/// The words of one server's tools. Scores depend on the other servers too, so they are computed
/// for each query, and a change in one server leaves the other indexes as they are.
pub struct Index {
    /// For each stem, the positions of the tools that have it, with its weighted count in each.
    postings: HashMap<String, Vec<(u32, f32)>>,
    /// Each tool's weighted number of words.
    lengths: Vec<f32>,
    total_length: f32,
}

impl Index {
    pub fn new<'a>(tools: impl Iterator<Item = &'a Item>) -> Self {
        let mut postings = HashMap::<String, Vec<(u32, f32)>>::new();
        let mut lengths: Vec<f32> = Vec::new();
        for (position, tool) in (0..).zip(tools) {
            let WordCounts(counts) = WordCounts::of(tool);
            lengths.push(counts.values().sum::<f32>());
            for (stem, count) in counts {
                postings.entry(stem).or_default().push((position, count));
            }
        }
        Self {
            postings,
            total_length: lengths.iter().sum(),
            lengths,
        }
    }

    fn matches(&self, stem: &str) -> &[(u32, f32)] {
        self.postings.get(stem).map_or(&[], Vec::as_slice)
    }
}

/// Returns a score for each tool of each index, in their order. Zero means no match.
pub fn score(indexes: &[&Index], query: &str) -> Vec<f32> {
    let tool_count: usize = indexes.iter().map(|index| index.lengths.len()).sum();
    let total_length: f32 = indexes.iter().map(|index| index.total_length).sum();
    let average_length = total_length / tool_count as f32;
    let terms = query_terms(query);
    let has_telling_word = terms.iter().any(|term| !term.is_stop_word);

    let mut scores = vec![0.0; tool_count];
    for term in &terms {
        let postings: Vec<_> = indexes
            .iter()
            .map(|index| index.matches(&term.stem))
            .collect();
        let match_count = postings.iter().map(|matches| matches.len()).sum::<usize>() as f32;
        let rarity = (1.0 + (tool_count as f32 - match_count + 0.5) / (match_count + 0.5)).ln();
        let only_breaks_ties = term.is_stop_word && has_telling_word;
        let weight = if only_breaks_ties {
            STOP_WORD_WEIGHT
        } else {
            1.0
        };

        let mut first_tool = 0;
        for (index, matches) in indexes.iter().zip(postings) {
            for &(position, count) in matches {
                let score = &mut scores[first_tool + position as usize];
                if only_breaks_ties && *score == 0.0 {
                    continue;
                }
                let relative_length = index.lengths[position as usize] / average_length;
                let norm = 1.0 - LENGTH_PENALTY + LENGTH_PENALTY * relative_length;
                *score += weight * rarity * count / (count + SATURATION * norm);
            }
            first_tool += index.lengths.len();
        }
    }
    scores
}

/// The stop words come last.
fn query_terms(query: &str) -> Vec<Term> {
    let mut terms: Vec<Term> = terms(&shortened(query)).collect();
    terms.sort_by_key(|term| term.is_stop_word);
    terms.truncate(MAX_QUERY_TERMS);
    terms
}

#[derive(Default)]
struct WordCounts(HashMap<String, f32>);

impl WordCounts {
    fn of(tool: &Item) -> Self {
        let definition = tool.definition.object().unwrap_or_default();
        let mut counts = Self::default();
        for term in terms(&tool.uncut_name) {
            counts.add(term, NAME_WEIGHT);
        }
        counts.add_descriptions(&definition, 1.0);
        if let Some(schema) = definition.object("inputSchema") {
            counts.add_parameters(&schema, 0);
        }
        counts
    }

    fn add(&mut self, term: Term, weight: f32) {
        *self.0.entry(term.stem).or_default() += weight;
    }

    fn add_text(&mut self, text: &str, weight: f32) {
        for term in terms(text).filter(|term| !term.is_stop_word) {
            self.add(term, weight);
        }
    }

    fn add_descriptions(&mut self, described: &Object, weight: f32) {
        for key in ["title", "description"] {
            self.add_text(&described.str(key).unwrap_or_default(), weight);
        }
    }

    /// Counts the names, descriptions and allowed values of the parameters in a schema.
    fn add_parameters(&mut self, schema: &Object, depth: usize) {
        if depth > MAX_PARAMETER_DEPTH {
            return;
        }
        for choice in schema.decode::<Vec<String>>("enum").unwrap_or_default() {
            self.add_text(&choice, PARAMETER_WEIGHT);
        }
        if let Some(items) = schema.object("items") {
            self.add_parameters(&items, depth + 1);
        }
        for key in ["properties", "$defs"] {
            for (name, parameter) in schema.object(key).unwrap_or_default().entries() {
                let parameter = parameter.object().unwrap_or_default();
                self.add_text(name, PARAMETER_WEIGHT);
                self.add_descriptions(&parameter, PARAMETER_WEIGHT);
                self.add_parameters(&parameter, depth + 1);
            }
        }
    }
}
