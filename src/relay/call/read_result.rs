//! `read_result`, which the proxy answers by itself in a profile with `maxResultChars`.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};

use super::paginate::{Page, is_longer};
use crate::relay::context::RequestContext;
use crate::relay::error::clipped;
use crate::relay::long_results::Cursor;
use crate::wire::{Object, era};

/// Matching takes time in proportion to this and to the text, whatever the pattern.
const MAX_COMPILED_BYTES: usize = 128 << 10;
const MAX_PATTERN_BYTES: usize = 1024;
/// Of a line that is longer than a page, only this much is shown on each side of a match.
const CONTEXT_BYTES: usize = 100;

const LOST: &str = "The rest of this result is not available: the cursor has expired, is mistyped, or is another \
    caller's. The call that it came from did run, so repeat that call only if it has no side effects.";

pub async fn answer(request: &RequestContext, arguments: Object, limit: usize) -> Object {
    let Some(cursor) = arguments.str("cursor") else {
        return era::error_result(
            "read_result needs the cursor that came with the page before, as a string.",
        );
    };
    let caller = &request.caller.id;
    let long_results = &request.relay.long_results;
    let find = |cursor| Some((cursor, long_results.find(caller, cursor)?));
    let Some((cursor, whole)) = Cursor::parse(&cursor).and_then(find) else {
        return era::error_result(LOST);
    };

    let mut result = Object::default();
    let Some(pattern) = arguments
        .str("pattern")
        .filter(|pattern| !pattern.is_empty())
    else {
        Page::new(&whole, cursor.offset, limit, || cursor).write_into(&mut result, Vec::new());
        return result;
    };
    match search(request, whole, pattern.into(), limit).await {
        Ok(lines) if lines.is_empty() => {
            era::text_result("No line of the result matches this pattern.")
        }
        Ok(lines) => {
            let keep = || long_results.keep(caller, &lines);
            Page::new(&lines, 0, limit, keep).write_into(&mut result, Vec::new());
            result
        }
        Err(error) => era::error_result(&error.to_string()),
    }
}

#[derive(Debug, thiserror::Error)]
enum PatternError {
    #[error("The pattern is longer than {MAX_PATTERN_BYTES} bytes.")]
    TooLong,
    #[error("The pattern is not a valid regular expression: {}", clipped(&.0.to_string()))]
    Invalid(#[from] regex::Error),
    #[error("The search was not finished.")]
    Unfinished(#[from] tokio::task::JoinError),
}

/// Megabytes of text take too long for the thread that serves everyone's calls.
async fn search(
    request: &RequestContext,
    text: Arc<str>,
    pattern: String,
    limit: usize,
) -> Result<String, PatternError> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(PatternError::TooLong);
    }
    // The thread keeps the turn, because it goes on if the caller hangs up.
    let turn = request
        .relay
        .long_results
        .turn_to_search(&request.owner())
        .await;
    let searching = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        let pattern = RegexBuilder::new(&pattern)
            .size_limit(MAX_COMPILED_BYTES)
            .build()?;
        Ok(matching_lines(&text, &pattern, limit))
    });
    searching.await?
}

fn matching_lines(text: &str, pattern: &Regex, limit: usize) -> String {
    let mut found = String::new();
    for line in text.lines().filter(|line| pattern.is_match(line)) {
        match is_longer(line, limit) {
            true => add_excerpts(&mut found, line, pattern),
            false => found.extend([line, "\n"]),
        }
    }
    found
}

/// Minified JSON is one line, so showing the whole line would show everything.
fn add_excerpts(found: &mut String, line: &str, pattern: &Regex) {
    let mut shown_up_to = 0;
    while shown_up_to < line.len()
        && let Some(next) = pattern.find_at(line, shown_up_to)
    {
        let start = line.floor_char_boundary(next.start().saturating_sub(CONTEXT_BYTES));
        shown_up_to = line.ceil_char_boundary(next.end() + CONTEXT_BYTES);
        found.extend(["…", &line[start..shown_up_to], "…\n"]);
    }
}
