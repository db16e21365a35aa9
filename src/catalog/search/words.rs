//! Turns names, descriptions and queries into the terms that they are matched by.

use std::collections::HashSet;
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;

static STOP_WORDS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| stop_words::get("en").iter().copied().collect());

pub struct Term {
    pub stem: String,
    /// Whether it is a word such as "the" or "off", which says little by itself.
    pub is_stop_word: bool,
}

pub fn terms(text: &str) -> impl Iterator<Item = Term> + use<> {
    let stemmer = Stemmer::create(Algorithm::English);
    words(text).into_iter().map(move |word| Term {
        is_stop_word: STOP_WORDS.contains(word.as_str()),
        stem: stemmer.stem(&word).into(),
    })
}

/// A name such as `getUser_by-id` as the words of a sentence.
pub fn spelled_out(name: &str) -> String {
    let letters: Vec<char> = name.chars().collect();
    let runs = letters.split(|letter| !letter.is_alphanumeric());
    runs.flat_map(split_on_case).collect::<Vec<_>>().join(" ")
}

fn words(text: &str) -> Vec<String> {
    let letters: Vec<char> = text.nfkc().collect();
    let mut words = Vec::new();
    for run in letters.chunk_by(|one, next| Script::of(*one) == Script::of(*next)) {
        match Script::of(run[0]) {
            Script::Separator => {}
            Script::Spaced => {
                let parts = split_on_case(run);
                // `GitHub` must also match `github`.
                if parts.len() > 1 {
                    words.push(parts.concat());
                }
                words.extend(parts);
            }
            // Finding these scripts' words takes a dictionary. Overlapping pairs match nearly as well.
            Script::Unspaced => {
                words.extend(run.windows(2).map(String::from_iter));
                let single = run
                    .iter()
                    .filter(|letter| run.len() == 1 || is_ideograph(**letter));
                words.extend(single.map(char::to_string));
            }
        }
    }
    words
}

#[derive(PartialEq, Eq)]
enum Script {
    Separator,
    Spaced,
    Unspaced,
}

impl Script {
    fn of(letter: char) -> Self {
        match letter {
            // Thai and Lao, Myanmar, and Khmer.
            '\u{0E00}'..='\u{0EFF}' | '\u{1000}'..='\u{109F}' | '\u{1780}'..='\u{17FF}' => {
                Self::Unspaced
            }
            // Kana, and Hangul, whose words carry their particles.
            '\u{3040}'..='\u{30FF}' | '\u{AC00}'..='\u{D7AF}' => Self::Unspaced,
            _ if is_ideograph(letter) => Self::Unspaced,
            _ if letter.is_alphanumeric() => Self::Spaced,
            _ => Self::Separator,
        }
    }
}

/// One ideograph can be a word by itself.
fn is_ideograph(letter: char) -> bool {
    matches!(letter, '\u{3400}'..='\u{9FFF}' | '\u{20000}'..='\u{3FFFF}')
}

/// Splits a run of letters and digits, such as `getHTTPStatus`, into lowercase words.
fn split_on_case(letters: &[char]) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for (index, letter) in letters.iter().enumerate() {
        // A capital that is followed by lowercase starts a word, except in a plural like `PRs`.
        let rest = &letters[index + 1..];
        let is_plural = *rest == ['s'];
        let ends_acronym = rest.first().is_some_and(|next| next.is_lowercase()) && !is_plural;
        let follows_capital = index > 0 && letters[index - 1].is_uppercase();
        let continues_word = !letter.is_uppercase() || (follows_capital && !ends_acronym);
        match words.last_mut() {
            Some(word) if continues_word => word.extend(letter.to_lowercase()),
            _ => words.push(letter.to_lowercase().collect()),
        }
        // The stemmer would keep the `s` of a word with no vowel.
        if follows_capital && letter.is_uppercase() && is_plural {
            break;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    fn stems(text: &str) -> String {
        let terms = super::terms(text).filter(|term| !term.is_stop_word);
        terms.map(|term| term.stem).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn names_are_split_and_stemmed() {
        assert_eq!(
            stems("gh__listHTTPEntries of the PRs, finding v2"),
            "gh listhttpentri list http entri pr find v2"
        );
    }

    #[test]
    fn scripts_without_spaces_become_pairs() {
        assert_eq!(stems("读文件PDF"), "读文 文件 读 文 件 pdf");
        assert_eq!(stems("ﾌｧｲﾙ"), "ファ ァイ イル");
    }
}
