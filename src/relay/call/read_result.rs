//! `read_result`, which the proxy answers by itself in a profile with `maxResultChars`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use regex_automata::meta::{BuildError, Regex};
use tokio::task::JoinError;

use super::authorize::check_rate;
use super::matching_lines::MatchingLines;
use super::paginate::Page;
use crate::relay::context::RequestContext;
use crate::relay::error::clipped;
use crate::relay::long_results::Cursor;
use crate::wire::{Failure, Object, era};

/// Matching takes time in proportion to this and to the text, whatever the pattern.
const MAX_COMPILED_BYTES: usize = 128 << 10;
const MAX_PATTERN_BYTES: usize = 1024;
/// A search gives up its thread this often. So others get their turns, and it ends with its caller.
const TIME_SLICE: Duration = Duration::from_millis(20);
/// After this long, the page has what has been found so far, and a cursor to go on from.
const LONGEST_SEARCH: Duration = Duration::from_secs(10);

const LOST: &str = "The rest of this result is not available: the cursor has expired, is mistyped, or is another \
    caller's. The call that it came from did run, so repeat that call only if it has no side effects.";

pub async fn answer(
    request: &RequestContext,
    arguments: Object,
    limit: usize,
) -> Result<Object, Failure> {
    let Some(cursor) = arguments.str("cursor") else {
        return Ok(era::error_result(
            "read_result needs the cursor that came with the page before, as a string.",
        ));
    };
    let caller = &request.caller.id;
    let long_results = &request.relay.long_results;
    let find = |cursor| Some((cursor, long_results.find(caller, cursor)?));
    let Some((cursor, found)) = Cursor::parse(&cursor).and_then(find) else {
        return Ok(era::error_result(LOST));
    };

    let mut result = Object::default();
    // A model may repeat the pattern with the cursor of its next page.
    let given = arguments.str("pattern");
    let new_pattern = given.filter(|it| !it.is_empty() && found.pattern.as_deref() != Some(it));
    let (pattern, start) = match (&new_pattern, &found.pattern) {
        (Some(pattern), _) => (&**pattern, cursor.at(0, 0)),
        (None, Some(pattern)) => (&**pattern, cursor),
        (None, None) => {
            let page = Page::new(&found.text, cursor.offset, limit, || cursor);
            page.write_into(&mut result, Vec::new());
            return Ok(result);
        }
    };
    check_rate(request)?;
    let lines = match search(request, found.text.clone(), pattern.into(), start, limit).await {
        Ok(lines) => lines,
        Err(error) => return Ok(era::error_result(&error.to_string())),
    };
    let bytes_left = found.text.len() - lines.offset;
    if lines.page.is_empty() && bytes_left == 0 {
        return Ok(era::text_result(match start.offset {
            0 => "No line of the result matches this pattern.",
            _ => "No further line of the result matches this pattern.",
        }));
    }
    let next = (bytes_left > 0).then(|| {
        let search = match new_pattern {
            Some(_) => long_results.keep_search(caller, &found, pattern),
            None => cursor,
        };
        (search.at(lines.offset, lines.skip), bytes_left)
    });
    Page::of_matches(&lines.page, next).write_into(&mut result, Vec::new());
    Ok(result)
}

#[derive(Debug, thiserror::Error)]
enum PatternError {
    #[error("The pattern is longer than {MAX_PATTERN_BYTES} bytes.")]
    TooLong,
    #[error("The pattern is not a valid regular expression: {}", clipped(.0))]
    Invalid(String),
    #[error("The search was not finished.")]
    Unfinished(#[from] JoinError),
}

impl From<BuildError> for PatternError {
    fn from(error: BuildError) -> Self {
        let syntax = error.syntax_error().map(ToString::to_string);
        Self::Invalid(syntax.unwrap_or("it is too large".into()))
    }
}

async fn search(
    request: &RequestContext,
    text: Arc<str>,
    pattern: String,
    start: Cursor,
    limit: usize,
) -> Result<MatchingLines, PatternError> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(PatternError::TooLong);
    }
    let prepare = move || {
        let bounded = Regex::config().nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let pattern = Regex::builder().configure(bounded).build(&pattern)?;
        Ok::<_, PatternError>(MatchingLines::new(
            text,
            pattern,
            limit,
            start.offset,
            start.skip,
        ))
    };
    let mut lines = take_turn(request, prepare).await??;
    let began = Instant::now();
    while !lines.is_done() && began.elapsed() < LONGEST_SEARCH {
        let go_on = move || {
            lines.search_until(Instant::now() + TIME_SLICE);
            lines
        };
        lines = take_turn(request, go_on).await?;
    }
    Ok(lines)
}

/// Megabytes of text take too long for the thread that serves everyone's calls.
async fn take_turn<T: Send + 'static>(
    request: &RequestContext,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let long_results = &request.relay.long_results;
    let permit = long_results.permit_to_search(&request.owner()).await;
    tokio::task::spawn_blocking(move || {
        // The thread keeps the turn, because it goes on if the caller hangs up.
        let _permit = permit;
        work()
    })
    .await
}
