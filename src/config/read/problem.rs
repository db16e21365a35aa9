//! What is wrong with a config file, and how that is shown without showing its secrets.

use std::fmt::Write;
use std::path::Path;

/// The reason that a whole file is unusable. The message also lists the file's other errors.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(in crate::config) String);

/// An error or a warning about one place in a config file.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The byte offset in the file.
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

    /// Formats the problem as `FILE:LINE:COLUMN: message`, followed by the line with its values
    /// masked and a caret under the column.
    pub fn render(&self, file: &Path, text: &str) -> String {
        let (before, after) = text.split_at(text.floor_char_boundary(self.at));
        let line = before.matches('\n').count() + 1;
        let line_start = before.rfind('\n').map_or(0, |at| at + 1);
        let line_end = before.len() + after.find('\n').unwrap_or(after.len());
        let column = before[line_start..].chars().count() + 1;
        let mut report = format!("{}:{line}:{column}: {}", file.display(), self.message);
        let source = &text[line_start..line_end];
        if !source.trim().is_empty() {
            let (left, right) = excerpt(source, before.len() - line_start);
            let gutter = line.to_string().len();
            let indent = console::measure_text_width(&left);
            let _ = write!(
                report,
                "\n  {line} | {left}{right}\n  {:gutter$} | {:indent$}^",
                "", ""
            );
        }
        report
    }
}

/// The line's keys and punctuation to the left and to the right of the caret. Any value might be a
/// secret, so each value becomes `…`.
fn excerpt(line: &str, caret: usize) -> (String, String) {
    const MAX_CHARS_PER_SIDE: usize = 60;
    let mut left = String::new();
    let mut right = String::new();
    let mut at = 0;
    while let Some(first) = line[at..].chars().next() {
        let rest = &line[at..];
        let length = match first {
            '"' | '\'' => closing_quote(rest, first).map_or(rest.len(), |end| end + 1),
            '#' | '/' => rest.len(),
            _ if is_separator(first) => 1,
            _ => rest.find(is_separator).unwrap_or(rest.len()),
        };
        let (token, following) = rest.split_at(length);
        let starts_line = line[..at].trim().is_empty();
        let is_public = is_separator(first)
            || is_key(token, following, starts_line)
            || ["true", "false", "null"].contains(&token);
        let shown = match first {
            '\t' => " ",
            _ if is_public => token,
            '"' => "\"…\"",
            _ => "…",
        };
        if at + length <= caret {
            left.push_str(shown);
        } else {
            right.push_str(shown);
        }
        at += length;
    }
    let skipped = left.chars().count().saturating_sub(MAX_CHARS_PER_SIDE);
    (
        left.chars().skip(skipped).collect(),
        right.chars().take(MAX_CHARS_PER_SIDE).collect(),
    )
}

fn is_separator(letter: char) -> bool {
    " \t{}[],:=".contains(letter)
}

/// Whether a token is a key, judged by the text that follows it. At the start of a line, a plain
/// word before `:` or `=` is a key. Elsewhere, the word must be in double quotes and before `:`.
fn is_key(token: &str, following: &str, starts_line: bool) -> bool {
    let following = following.trim_start();
    let is_in_key_position = if starts_line {
        following.starts_with([':', '='])
    } else {
        token.starts_with('"') && following.starts_with(':')
    };
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-$".contains(letter);
    is_in_key_position && token.trim_matches('"').chars().all(is_plain)
}

/// The offset of the unescaped quote that closes the string at the start of `text`.
fn closing_quote(text: &str, quote: char) -> Option<usize> {
    let mut escaped = false;
    for (at, letter) in text.char_indices().skip(1) {
        if letter == quote && !escaped {
            return Some(at);
        }
        escaped = letter == '\\' && !escaped;
    }
    None
}
