//! Finds one page of the lines of a text that match a pattern, in steps of bounded cost.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use regex_automata::Input;
use regex_automata::meta::Regex;

use super::paginate::{first_page, is_longer};

/// How much of a line one step looks at. Steps overlap by half, so a match of up to half of this is
/// always found. Otherwise a pattern such as `a.*b|c` would read the rest of the line for each match.
const WINDOW_BYTES: usize = 32 << 10;
/// Of a line that is longer than a page, only this much is shown on each side of a match.
const CONTEXT_BYTES: usize = 100;

pub struct MatchingLines {
    text: Arc<str>,
    pattern: Regex,
    page_chars: usize,
    /// The line that `offset` is in, without its line break, and whether it is longer than a page.
    line: (Range<usize>, bool),
    /// How many characters the page has room for.
    room: usize,
    is_full: bool,
    pub page: String,
    /// Where the search goes on.
    pub offset: usize,
    /// How many bytes of what it finds next are on earlier pages.
    pub skip: usize,
}

impl MatchingLines {
    pub fn new(
        text: Arc<str>,
        pattern: Regex,
        page_chars: usize,
        offset: usize,
        skip: usize,
    ) -> Self {
        let line_start = text[..offset].rfind('\n').map_or(0, |at| at + 1);
        Self {
            line: line_at(&text, line_start, page_chars),
            text,
            pattern,
            page_chars,
            room: page_chars,
            is_full: false,
            page: String::new(),
            offset,
            skip,
        }
    }

    pub fn is_done(&self) -> bool {
        self.is_full || self.offset == self.text.len()
    }

    pub fn search_until(&mut self, deadline: Instant) {
        while !self.is_done() && Instant::now() < deadline {
            let (found, next) = self.step();
            if found.is_none_or(|found| self.add(&found)) {
                self.advance_to(next);
            }
        }
    }

    /// Returns what is to be shown of a match in the next window, and where to go on.
    fn step(&self) -> (Option<String>, usize) {
        let (Range { start, end }, is_long) = self.line;
        let line = &self.text[start..end];
        let from = (self.offset - start).min(line.len());
        let to = line.ceil_char_boundary(from + WINDOW_BYTES);
        match self.pattern.search(&Input::new(line).span(from..to)) {
            None if to == line.len() => (None, end),
            None => (
                None,
                start + line.floor_char_boundary(from + WINDOW_BYTES / 2),
            ),
            Some(_) if !is_long => (Some(format!("{line}\n")), end),
            // Minified JSON is one line, so showing the whole line would show everything.
            Some(found) => {
                let first = line.floor_char_boundary(found.start().saturating_sub(CONTEXT_BYTES));
                let last = line.ceil_char_boundary(found.end() + CONTEXT_BYTES);
                let next = self.match_across(line, found.end(), last);
                let next = next.filter(|&next| next > found.start()).unwrap_or(last);
                (Some(format!("…{}…\n", &line[first..last])), start + next)
            }
        }
    }

    /// Where a match begins that an excerpt's `edge` cuts in two.
    fn match_across(&self, line: &str, from: usize, edge: usize) -> Option<usize> {
        let to = line.ceil_char_boundary(edge + 4 * CONTEXT_BYTES);
        let matches = self.pattern.find_iter(Input::new(line).span(from..to));
        let mut shown = matches.take_while(|it| it.start() < edge);
        Some(shown.find(|it| it.end() > edge)?.start())
    }

    /// Returns whether all of it fits. It is split only if it is too long for a page of its own.
    fn add(&mut self, found: &str) -> bool {
        let rest = found.get(self.skip..).unwrap_or_default();
        self.is_full = is_longer(rest, self.room);
        if !self.is_full {
            self.page += rest;
            self.room -= rest.chars().count();
            self.skip = 0;
        } else if self.page.is_empty() {
            self.page += first_page(rest, self.room);
            self.skip += self.page.len();
        }
        !self.is_full
    }

    fn advance_to(&mut self, offset: usize) {
        self.offset = offset;
        if offset >= self.line.0.end {
            let line_break = self.text[offset..].find('\n');
            self.offset = line_break.map_or(self.text.len(), |at| offset + at + 1);
            self.line = line_at(&self.text, self.offset, self.page_chars);
        }
    }
}

fn line_at(text: &str, start: usize, page_chars: usize) -> (Range<usize>, bool) {
    let line = text[start..].lines().next().unwrap_or_default();
    (start..start + line.len(), is_longer(line, page_chars))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn all_pages(text: &str, pattern: &str, page_chars: usize) -> String {
        let (text, pattern) = (Arc::<str>::from(text), Regex::new(pattern).unwrap());
        let (mut found, mut offset, mut skip) = (String::new(), 0, 0);
        while offset < text.len() {
            let mut search =
                MatchingLines::new(text.clone(), pattern.clone(), page_chars, offset, skip);
            search.search_until(Instant::now() + Duration::from_secs(600));
            assert!(!is_longer(&search.page, page_chars));
            found += &search.page;
            (offset, skip) = (search.offset, search.skip);
        }
        found
    }

    #[test]
    fn the_pages_add_up_to_the_matching_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        let lines = ["", "a", "éa", "b\r", "abé", "bbbb"];
        for _ in 0..200 {
            let text =
                Vec::from_iter((0..20).map(|_| lines[random.usize(..lines.len())])).join("\n");
            for pattern in ["a", "^$", "b$", "^é"] {
                let regex = Regex::new(pattern).unwrap();
                let matching = text.lines().filter(|line| regex.is_match(line));
                let expected: String = matching.flat_map(|line| [line, "\n"]).collect();
                assert_eq!(all_pages(&text, pattern, random.usize(4..12)), expected);
            }
        }
    }

    #[test]
    fn a_match_at_the_edge_of_an_excerpt_is_shown_whole() {
        for gap in CONTEXT_BYTES - 8..CONTEXT_BYTES + 2 {
            let line = format!("ID1111{}ID2222{}", "y".repeat(gap), "z".repeat(900));
            assert!(all_pages(&line, r"ID\d+", 500).contains("ID2222"), "{gap}");
        }
    }

    #[test]
    fn a_match_is_found_once_wherever_the_windows_end() {
        let around = |edge: usize| edge - 4..edge + 2;
        for before in around(WINDOW_BYTES / 4).chain(around(WINDOW_BYTES / 2)) {
            let line = format!("{}needle{}", "é".repeat(before), "é".repeat(WINDOW_BYTES));
            let excerpt = format!("…{0}needle{0}…\n", "é".repeat(50));
            assert_eq!(all_pages(&line, "needle", 40), excerpt);
            assert_eq!(all_pages(&line, "needle", 1 << 20), format!("{line}\n"));
            assert_eq!(all_pages(&line, "^n|e$", 40), "");
        }
    }
}
