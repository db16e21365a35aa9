//! Ranks tools against a query with BM25, for profiles that would rather search than list.

use std::collections::HashMap;

use serde_json::json;

use super::Route;
use crate::wire::Json;

pub const SEARCH_TOOL: &str = "search_tools";
pub const CALL_TOOL: &str = "call_tool";

/// A word in a tool's name says more than one in its description.
const NAME_WEIGHT: f32 = 3.0;
const SATURATION: f32 = 1.2;
const LENGTH_PENALTY: f32 = 0.5;
const MAX_QUERY_WORDS: usize = 64;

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

/// For each word, the tools that have it and what it adds to their score.
pub(super) struct Index(HashMap<String, Vec<(usize, f32)>>);

impl Index {
    pub fn new(tools: &[Route]) -> Self {
        let (mut postings, mut lengths) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (at, tool) in tools.iter().enumerate() {
            let definition = tool.item.definition.object().unwrap_or_default();
            let field = |key| definition.str(key).unwrap_or_default();
            let mut counts = HashMap::<String, f32>::new();
            for (text, weight) in [
                (&*tool.item.uncut_name, NAME_WEIGHT),
                (&field("title"), 1.0),
                (&field("description"), 1.0),
            ] {
                words(text).for_each(|word| *counts.entry(word).or_default() += weight);
            }
            lengths.push(counts.values().sum::<f32>());
            counts
                .into_iter()
                .for_each(|(word, count)| postings.entry(word).or_default().push((at, count)));
        }
        let (total, average) = (
            tools.len() as f32,
            lengths.iter().sum::<f32>() / tools.len() as f32,
        );
        for holders in postings.values_mut() {
            let rarity =
                (1.0 + (total - holders.len() as f32 + 0.5) / (holders.len() as f32 + 0.5)).ln();
            for (at, weight) in holders {
                let norm = 1.0 - LENGTH_PENALTY + LENGTH_PENALTY * lengths[*at] / average;
                *weight = rarity * *weight / (*weight + SATURATION * norm);
            }
        }
        Self(postings)
    }

    pub fn rank(&self, query: &str) -> Vec<usize> {
        let mut scores = HashMap::<usize, f32>::new();
        for &(at, weight) in words(query)
            .take(MAX_QUERY_WORDS)
            .filter_map(|word| self.0.get(&word))
            .flatten()
        {
            *scores.entry(at).or_default() += weight;
        }
        let mut ranked: Vec<_> = scores.into_iter().collect();
        ranked.sort_by(|(at, score), (other_at, other)| {
            other.total_cmp(score).then(at.cmp(other_at))
        });
        ranked.into_iter().map(|(at, _)| at).collect()
    }
}

/// Splits on punctuation and on changes of case, as in `getHTTPStatus`, and drops a plural's `s`.
fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .flat_map(|run| {
            let letters: Vec<char> = run.chars().collect();
            let mut words: Vec<String> = Vec::new();
            for (at, letter) in letters.iter().enumerate() {
                let ends_acronym = letters.get(at + 1).is_some_and(|next| next.is_lowercase())
                    && letters[at + 1..] != ['s'];
                match words.last_mut().filter(|_| {
                    !letter.is_uppercase() || (letters[at - 1].is_uppercase() && !ends_acronym)
                }) {
                    Some(word) => word.extend(letter.to_lowercase()),
                    None => words.push(letter.to_lowercase().collect()),
                }
            }
            words
                .into_iter()
                .map(|word| match word.strip_suffix("ies") {
                    Some(stem) => format!("{stem}y"),
                    None => word
                        .strip_suffix('s')
                        .filter(|stem| stem.len() > 1)
                        .unwrap_or(&word)
                        .into(),
                })
        })
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_split_on_case_and_underscores() {
        let words: Vec<String> = super::words("gh__listHTTPEntries of PRs, v2").collect();
        assert_eq!(words, ["gh", "list", "http", "entry", "of", "pr", "v2"]);
    }
}
