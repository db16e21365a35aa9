//! Ranks tools against a query with BM25, for profiles that would rather search than list.

use std::collections::HashMap;

use serde_json::json;

use super::offer::Item;
use crate::wire::Json;

pub const SEARCH_TOOL: &str = "search_tools";
pub const CALL_TOOL: &str = "call_tool";

/// A word in a tool's name says more than one in its description.
const NAME_WEIGHT: f32 = 3.0;
/// BM25's `k1`: the lower it is, the less a repeated word adds to the score.
const SATURATION: f32 = 1.2;
/// BM25's `b`: how much a long definition lowers the score.
const LENGTH_PENALTY: f32 = 0.5;
const MAX_QUERY_WORDS: usize = 64;

/// The two tools that a profile with search lists in place of its servers' tools.
pub(super) fn own_tools() -> Json {
    Json::of(&json!([
        {
            "name": SEARCH_TOOL,
            "description": "Finds tools by keywords and returns their full definitions. Run one with call_tool.",
            "inputSchema": {"type": "object", "required": ["query"], "properties": {
                "query": {"type": "string", "description": "What you want to do, in a few words."},
                "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 5},
            }},
            "annotations": {"readOnlyHint": true},
        },
        {
            "name": CALL_TOOL,
            "description": "Calls a tool that search_tools found.",
            "inputSchema": {"type": "object", "required": ["name"], "properties": {
                "name": {"type": "string", "description": "The tool's name, exactly as it was found."},
                "arguments": {"type": "object", "description": "As its inputSchema describes."},
            }},
        },
    ]))
}

/// The words of one server's tools. Scores depend on the other servers too, so they are computed
/// for each query, and a change in one server leaves the other indexes as they are.
pub(super) struct Index {
    /// For each word, the positions of the tools that have it, with its weighted count in each.
    postings: HashMap<String, Vec<(usize, f32)>>,
    /// Each tool's weighted number of words.
    lengths: Vec<f32>,
    total_length: f32,
}

impl Index {
    pub fn new<'a>(tools: impl Iterator<Item = &'a Item>) -> Self {
        let mut postings = HashMap::<String, Vec<(usize, f32)>>::new();
        let mut lengths: Vec<f32> = Vec::new();
        for (position, tool) in tools.enumerate() {
            let counts = weighted_word_counts(tool);
            lengths.push(counts.values().sum::<f32>());
            for (word, count) in counts {
                postings.entry(word).or_default().push((position, count));
            }
        }
        Self {
            postings,
            total_length: lengths.iter().sum(),
            lengths,
        }
    }

    fn matches(&self, word: &str) -> &[(usize, f32)] {
        self.postings.get(word).map_or(&[], Vec::as_slice)
    }
}

/// The tools that match `query`, best first, each as the number of its index and its position
/// there. Ties keep the order of the list.
pub(super) fn rank(indexes: &[&Index], query: &str) -> Vec<(usize, usize)> {
    let tool_count = indexes
        .iter()
        .map(|index| index.lengths.len())
        .sum::<usize>() as f32;
    let average_length = indexes.iter().map(|index| index.total_length).sum::<f32>() / tool_count;
    let mut scores = HashMap::<(usize, usize), f32>::new();
    for word in words(query).take(MAX_QUERY_WORDS) {
        let match_count = indexes
            .iter()
            .map(|index| index.matches(&word).len())
            .sum::<usize>() as f32;
        let rarity = (1.0 + (tool_count - match_count + 0.5) / (match_count + 0.5)).ln();
        for (number, index) in indexes.iter().enumerate() {
            for &(position, count) in index.matches(&word) {
                let relative_length = index.lengths[position] / average_length;
                let norm = 1.0 - LENGTH_PENALTY + LENGTH_PENALTY * relative_length;
                let score = rarity * count / (count + SATURATION * norm);
                *scores.entry((number, position)).or_default() += score;
            }
        }
    }
    let mut ranked: Vec<_> = scores.into_iter().collect();
    ranked.sort_by(|(tool, score), (other_tool, other_score)| {
        other_score.total_cmp(score).then(tool.cmp(other_tool))
    });
    ranked.into_iter().map(|(tool, _)| tool).collect()
}

/// Counts the words in a tool's name, title and description.
fn weighted_word_counts(tool: &Item) -> HashMap<String, f32> {
    let definition = tool.definition.object().unwrap_or_default();
    let field = |key| definition.str(key).unwrap_or_default();
    let mut counts = HashMap::<String, f32>::new();
    for (text, weight) in [
        (&*tool.uncut_name, NAME_WEIGHT),
        (&field("title"), 1.0),
        (&field("description"), 1.0),
    ] {
        for word in words(text) {
            *counts.entry(word).or_default() += weight;
        }
    }
    counts
}

/// Splits text into lowercase, singular words, at punctuation and at changes of case.
fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .flat_map(split_on_case)
        .map(|word| singular(&word))
}

/// Splits a run of letters and digits, such as `getHTTPStatus`, into lowercase words.
fn split_on_case(run: &str) -> Vec<String> {
    let letters: Vec<char> = run.chars().collect();
    let mut words: Vec<String> = Vec::new();
    for (index, letter) in letters.iter().enumerate() {
        // A capital that is followed by lowercase starts a word, except in a plural like `PRs`.
        let rest = &letters[index + 1..];
        let ends_acronym = rest.first().is_some_and(|next| next.is_lowercase()) && *rest != ['s'];
        let follows_capital = index > 0 && letters[index - 1].is_uppercase();
        let continues_word = !letter.is_uppercase() || (follows_capital && !ends_acronym);
        match words.last_mut() {
            Some(word) if continues_word => word.extend(letter.to_lowercase()),
            _ => words.push(letter.to_lowercase().collect()),
        }
    }
    words
}

/// Removes the ending of a regular English plural.
fn singular(word: &str) -> String {
    if let Some(stem) = word.strip_suffix("ies") {
        return format!("{stem}y");
    }
    match word.strip_suffix('s') {
        Some(stem) if stem.len() > 1 => stem.into(),
        _ => word.into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_split_on_case_and_underscores() {
        let words: Vec<String> = super::words("gh__listHTTPEntries of PRs, v2").collect();
        assert_eq!(words, ["gh", "list", "http", "entry", "of", "pr", "v2"]);
    }
}
