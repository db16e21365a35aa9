//! Scores tools by the words that they share with a query, with BM25.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use super::shortened;
use super::words::{Term, terms};
use crate::catalog::served::Item;
use crate::wire::Object;

/// A word in a tool's name says more than one in its description, and one in a parameter less.
/// The weights were chosen on other queries of MetaTool's than the manual reports on.
const NAME_WEIGHT: f32 = 3.0;
const PARAMETER_WEIGHT: f32 = 0.3;
/// A stop word can only tell apart tools that match anyway, such as `turn_on` and `turn_off`.
const STOP_WORD_WEIGHT: f32 = 0.1;
/// A word also counts for those that begin with it, and the other way round: `repo` and `repository`.
const RELATIVE_WEIGHT: f32 = 0.5;
const MIN_PREFIX_CHARS: usize = 4;
const MAX_RELATIVES: usize = 8;
/// BM25's `k1`: the lower it is, the less a repeated word adds to the score.
const SATURATION: f32 = 1.2;
/// BM25's `b`: how much a long definition lowers the score.
const LENGTH_PENALTY: f32 = 0.5;
const MAX_QUERY_TERMS: usize = 64;
const MAX_PARAMETER_DEPTH: usize = 4;

/// The words of one server's tools. Scores depend on the other servers too, so they are computed
/// for each query, and a change in one server leaves the other indexes as they are.
pub struct Index {
    /// For each stem, the positions of the tools that have it, with its weighted count in each.
    postings: BTreeMap<String, Vec<(u32, f32)>>,
    /// Each tool's weighted number of words.
    lengths: Vec<f32>,
    total_length: f32,
}

impl Index {
    pub fn new<'a>(tools: impl Iterator<Item = &'a Item>) -> Self {
        let mut postings = BTreeMap::<String, Vec<(u32, f32)>>::new();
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

    /// The other stems here that begin with `stem`, or with which it begins.
    fn relatives<'a>(&'a self, stem: &'a str) -> impl Iterator<Item = &'a str> {
        let prefixes = stem
            .char_indices()
            .skip(MIN_PREFIX_CHARS)
            .map(|(end, _)| &stem[..end]);
        let shorter = prefixes.filter(|prefix| self.postings.contains_key(*prefix));
        let later = self.postings.range::<str, _>((Excluded(stem), Unbounded));
        let longer = later
            .map(|(other, _)| other.as_str())
            .take_while(move |other| other.starts_with(stem));
        shorter.chain(longer).take(MAX_RELATIVES)
    }
}

/// Returns a score for each tool of each index, in their order. Zero means no match.
pub fn score(indexes: &[&Index], query: &str) -> Vec<f32> {
    let query_terms = terms(&shortened(query));
    let (mut stop_words, mut telling): (Vec<Term>, _) =
        query_terms.partition(|term| term.is_stop_word);
    if telling.is_empty() {
        std::mem::swap(&mut telling, &mut stop_words);
    }

    let mut scores = Scores::new(indexes);
    for Term { stem, .. } in telling.iter().take(MAX_QUERY_TERMS) {
        scores.add(stem, |_| 1.0);
        if stem.chars().count() >= MIN_PREFIX_CHARS {
            let relatives: BTreeSet<&str> = indexes
                .iter()
                .flat_map(|index| index.relatives(stem))
                .collect();
            for relative in relatives.into_iter().take(MAX_RELATIVES) {
                scores.add(relative, |_| RELATIVE_WEIGHT);
            }
        }
    }
    for Term { stem, .. } in stop_words.iter().take(MAX_QUERY_TERMS) {
        scores.add(
            stem,
            |so_far| if so_far > 0.0 { STOP_WORD_WEIGHT } else { 0.0 },
        );
    }
    scores.by_tool
}

struct Scores<'a> {
    indexes: &'a [&'a Index],
    average_length: f32,
    by_tool: Vec<f32>,
}

impl<'a> Scores<'a> {
    fn new(indexes: &'a [&'a Index]) -> Self {
        let tool_count: usize = indexes.iter().map(|index| index.lengths.len()).sum();
        let total_length: f32 = indexes.iter().map(|index| index.total_length).sum();
        Self {
            indexes,
            average_length: total_length / tool_count as f32,
            by_tool: vec![0.0; tool_count],
        }
    }

    /// Adds to the score of each tool that has `stem`. `weight` is given that tool's score so far.
    fn add(&mut self, stem: &str, weight: impl Fn(f32) -> f32) {
        let postings: Vec<_> = self
            .indexes
            .iter()
            .map(|index| index.matches(stem))
            .collect();
        let tool_count = self.by_tool.len() as f32;
        let match_count = postings.iter().map(|matches| matches.len()).sum::<usize>() as f32;
        let rarity = (1.0 + (tool_count - match_count + 0.5) / (match_count + 0.5)).ln();

        let mut first_tool = 0;
        for (index, matches) in self.indexes.iter().zip(postings) {
            for &(position, count) in matches {
                let relative_length = index.lengths[position as usize] / self.average_length;
                let norm = 1.0 - LENGTH_PENALTY + LENGTH_PENALTY * relative_length;
                let score = &mut self.by_tool[first_tool + position as usize];
                *score += weight(*score) * rarity * count / (count + SATURATION * norm);
            }
            first_tool += index.lengths.len();
        }
    }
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
