//! Reads the file that `envFile` names. Unlike the usual parsers, this one substitutes no
//! variables, because a `$` in a password must be kept.

use std::path::PathBuf;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Setting};
use crate::config::read::template::Template;
use crate::config::read::values::setting;
use crate::config::read::variables::Mode;

/// The names and values of an env file, in the file's order.
pub struct EnvFile(pub Vec<(String, Template)>);

setting!(EnvFile, {"type": "string"}, |node, context| {
    let path = PathBuf::read(node, context)?;
    if context.variables.mode == Mode::Keep {
        return Ok(EnvFile(Vec::new()));
    }
    let text = context.variables.read_file(&path)?.replace("\r\n", "\n");
    parse(&text).map_err(|line| {
        let path = path.display();
        format!("line {line} of {path} is not NAME=value, or has an open quote").into()
    })
});

/// Parses `NAME=value` lines. The error is the number of the first invalid line.
fn parse(text: &str) -> Result<EnvFile, usize> {
    let mut pairs = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        if !rest.starts_with('#') {
            let line_number = || text[..text.len() - rest.len()].matches('\n').count() + 1;
            let (name, value, after) = assignment(rest).ok_or_else(line_number)?;
            pairs.push((name.into(), Template::literal(&value)));
            rest = after;
        }
        rest = rest
            .split_once('\n')
            .map_or("", |(_comment, next)| next.trim_start());
    }
    Ok(EnvFile(pairs))
}

/// Returns the name and value that `text` starts with, and the text that follows them. A quoted
/// value may span lines.
fn assignment(text: &str) -> Option<(&str, String, &str)> {
    let text = text.strip_prefix("export ").unwrap_or(text);
    let (name, rest) = text.split_once('=')?;
    let (value, after) = match rest.trim_start_matches([' ', '\t']).split_at_checked(1) {
        Some(("'", quoted)) => {
            let (value, after) = unquote(quoted, '\'')?;
            (value.to_owned(), after)
        }
        Some(("\"", quoted)) => {
            let (value, after) = unquote(quoted, '"')?;
            (value.replace("\\n", "\n").replace("\\\"", "\""), after)
        }
        _ => {
            let (line, after) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
            let before_comment = line.split(" #").next()?;
            (before_comment.trim().to_owned(), after)
        }
    };
    (!name.contains('\n')).then_some((name.trim(), value, after))
}

/// Splits `text` at its closing quote. Several candidates are tried in turn, because people leave
/// inner quotes unescaped and end Windows paths with a backslash.
fn unquote(text: &str, quote: char) -> Option<(&str, &str)> {
    let is_unescaped = |&at: &usize| {
        quote != '"' || (at - text[..at].trim_end_matches('\\').len()).is_multiple_of(2)
    };
    let ends_line = |&at: &usize| {
        let after = &text[at + 1..];
        match after.trim_start_matches([' ', '\t']).chars().next() {
            None | Some('\n') => true,
            next => next == Some('#') && !after.starts_with('#'),
        }
    };
    let quotes = || text.match_indices(quote).map(|(at, _)| at);
    let line_length = text.find('\n').unwrap_or(text.len());
    let on_first_line = || quotes().take_while(|&at| at < line_length);
    let closing = on_first_line()
        .filter(is_unescaped)
        .find(ends_line)
        .or_else(|| on_first_line().find(is_unescaped))
        .or_else(|| quotes().find(is_unescaped).filter(ends_line))
        .or_else(|| on_first_line().find(ends_line))?;
    Some((&text[..closing], &text[closing + 1..]))
}
