//! What is wrong with a config file, and how that is shown without showing its secrets.

use std::fmt::Write;
use std::path::Path;

#[derive(Clone, Debug)]
pub struct Problem {
    pub at: usize,
    pub message: String,
    pub is_error: bool,
}

impl Problem {
    pub fn error(at: usize, message: impl Into<String>) -> Self {
        Self {
            at,
            message: message.into(),
            is_error: true,
        }
    }

    /// `FILE:LINE:COLUMN: message`, then the line with a caret.
    pub fn render(&self, file: &Path, text: &str) -> String {
        let (before, after) = text.split_at(text.floor_char_boundary(self.at));
        let line = before.matches('\n').count() + 1;
        let start = before.rfind('\n').map_or(0, |at| at + 1);
        let column = before[start..].chars().count() + 1;
        let mut shown = format!("{}:{line}:{column}: {}", file.display(), self.message);
        let source = &text[start..before.len() + after.find('\n').unwrap_or(after.len())];
        if !source.trim().is_empty() {
            let (left, right) = excerpt(source, before.len() - start);
            let (gutter, indent) = (line.to_string().len(), console::measure_text_width(&left));
            let _ = write!(
                shown,
                "\n  {line} | {left}{right}\n  {:gutter$} | {:indent$}^",
                "", ""
            );
        }
        shown
    }
}

/// The line's keys and punctuation on either side of the caret. Any value might be a secret, so each becomes `…`.
fn excerpt(line: &str, caret: usize) -> (String, String) {
    const REACH: usize = 60;
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-$".contains(letter);
    let is_mark = |letter: char| " \t{}[],:=".contains(letter);
    let (mut left, mut right, mut at) = (String::new(), String::new(), 0);
    while let Some(first) = line[at..].chars().next() {
        let rest = &line[at..];
        let length = match first {
            '"' | '\'' => closing_quote(rest, first).map_or(rest.len(), |end| end + 1),
            '#' | '/' => rest.len(),
            _ if is_mark(first) => 1,
            _ => rest.find(is_mark).unwrap_or(rest.len()),
        };
        let (token, next) = rest.split_at(length);
        let starts_line = line[..at].trim().is_empty();
        let is_key = next
            .trim_start()
            .starts_with(if first == '"' && !starts_line {
                &[':'][..]
            } else {
                &[':', '=']
            })
            && (first == '"' || starts_line)
            && token.trim_matches('"').chars().all(is_plain);
        let shown = match first {
            '\t' => " ",
            _ if is_mark(first) || is_key || ["true", "false", "null"].contains(&token) => token,
            '"' => "\"…\"",
            _ => "…",
        };
        if at + length <= caret {
            &mut left
        } else {
            &mut right
        }
        .push_str(shown);
        at += length;
    }
    let skipped = left.chars().count().saturating_sub(REACH);
    (
        left.chars().skip(skipped).collect(),
        right.chars().take(REACH).collect(),
    )
}

fn closing_quote(text: &str, quote: char) -> Option<usize> {
    let mut escaped = false;
    let closes = |&(_, letter): &(usize, char)| {
        let closes = letter == quote && !escaped;
        escaped = letter == '\\' && !escaped;
        closes
    };
    text.char_indices().skip(1).find(closes).map(|(at, _)| at)
}
