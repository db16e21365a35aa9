//! `envFile`. Nothing is substituted, as the usual parsers do: a `$` in a password must stay.

use std::path::PathBuf;

use super::node::Node;
use super::reader::{Context, Setting};
use super::values::setting;
use super::variables::{Mode, Template};

pub(super) struct EnvFile(pub Vec<(String, Template)>);

setting!(EnvFile, {"type": "string"}, |node, context| {
    let path = PathBuf::read(node, context)?;
    if context.variables.mode == Mode::Keep {
        return Ok(EnvFile(Vec::new()));
    }
    let text = context.variables.read_file(&path)?.replace("\r\n", "\n");
    parse(&text).map_err(|line| format!("line {line} of {} is not NAME=value, or has an open quote", path.display()))
});

/// The error is a line's number.
fn parse(text: &str) -> Result<EnvFile, usize> {
    let (mut pairs, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        if !rest.starts_with('#') {
            let line = || text[..text.len() - rest.len()].matches('\n').count() + 1;
            let (name, value, after) = assignment(rest).ok_or_else(line)?;
            pairs.push((name.into(), Template::literal(&value)));
            rest = after;
        }
        rest = rest
            .split_once('\n')
            .map_or("", |(_comment, next)| next.trim_start());
    }
    Ok(EnvFile(pairs))
}

/// The name and value that `text` starts with, and what follows them. A quoted value may span lines.
fn assignment(text: &str) -> Option<(&str, String, &str)> {
    let (name, rest) = text
        .strip_prefix("export ")
        .unwrap_or(text)
        .split_once('=')?;
    let (value, after) = match rest.trim_start_matches([' ', '\t']).split_at_checked(1) {
        Some(("'", quoted)) => unquote(quoted, '\'').map(|(value, after)| (value.into(), after))?,
        Some(("\"", quoted)) => unquote(quoted, '"')
            .map(|(value, after)| (value.replace("\\n", "\n").replace("\\\"", "\""), after))?,
        _ => {
            let (line, after) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
            (line.split(" #").next()?.trim().into(), after)
        }
    };
    (!name.contains('\n')).then_some((name.trim(), value, after))
}

/// Splits at the closing quote. People leave quotes inside unescaped, and end Windows paths in a backslash.
fn unquote(text: &str, quote: char) -> Option<(&str, &str)> {
    let is_bare = |&at: &usize| {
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
    let closing = (on_first_line().filter(is_bare).find(ends_line))
        .or_else(|| on_first_line().find(is_bare))
        .or_else(|| quotes().find(is_bare).filter(ends_line))
        .or_else(|| on_first_line().find(ends_line))?;
    Some((&text[..closing], &text[closing + 1..]))
}
