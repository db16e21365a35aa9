//! Decodes a file's bytes, however an editor saved them, and parses the text into located nodes.

use std::path::Path;

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::node::{Entry, Node, Value};
use super::problem::{ConfigError, Problem};

const MAX_DEPTH: usize = 64;

/// Returns the text of the file at `path` and its tree, or else an error that names the place.
pub fn read(path: &Path, bytes: &[u8]) -> Result<(String, Node), ConfigError> {
    let locate = |problem: Problem, text: &str| ConfigError(problem.render(path, text));
    let text = decode(bytes).map_err(|(text, problem)| locate(problem, &text))?;
    let root = parse(&text, is_toml(path)).map_err(|problem| locate(problem, &text))?;
    Ok((text, root))
}

pub fn is_toml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

/// Decodes UTF-8 or UTF-16, with or without a byte order mark, and normalizes line endings. An
/// error comes with the valid text that precedes it, so that the problem can be located.
pub fn decode(bytes: &[u8]) -> Result<String, (String, Problem)> {
    // Without a byte order mark, UTF-16 is recognized by the zero byte in its first character.
    let text = match bytes {
        [0xFF, 0xFE, ..] | [1..=255, 0, ..] => decode_utf16(bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=255, ..] => decode_utf16(bytes, u16::from_be_bytes)?,
        _ => decode_utf8(bytes)?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

fn decode_utf16(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> Result<String, (String, Problem)> {
    let (pairs, _odd_byte) = bytes.as_chunks::<2>();
    let units: Vec<u16> = pairs.iter().map(|&pair| to_unit(pair)).collect();
    String::from_utf16(&units).map_err(|_| {
        let problem = Problem::error(0, "the file is not valid UTF-16");
        (String::new(), problem)
    })
}

fn decode_utf8(bytes: &[u8]) -> Result<String, (String, Problem)> {
    String::from_utf8(bytes.to_vec()).map_err(|error| {
        let valid_length = error.utf8_error().valid_up_to();
        let valid = String::from_utf8_lossy(&bytes[..valid_length]).into_owned();
        let problem = Problem::error(
            valid.len(),
            "this is not UTF-8 or UTF-16; save the file as UTF-8",
        );
        (valid, problem)
    })
}

/// Parses TOML, or JSON that may have comments and trailing commas.
pub fn parse(text: &str, is_toml: bool) -> Result<Node, Problem> {
    if text.trim().is_empty() {
        return Err(Problem::error(0, "the file is empty"));
    }
    if is_toml {
        parse_toml(text)
    } else {
        parse_json(text)
    }
}

fn parse_toml(text: &str) -> Result<Node, Problem> {
    let table = DeTable::parse(text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        syntax_error(text, at, "TOML", error.message())
    })?;
    from_toml_table(table.get_ref(), 0, 0)
}

fn parse_json(text: &str) -> Result<Node, Problem> {
    let options = ParseOptions {
        allow_missing_commas: false,
        ..ParseOptions::default()
    };
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options).map_err(
        |error| syntax_error(text, error.range().start, "JSON", &error.kind().to_string()),
    )?;
    let Some(root) = parsed.value else {
        return Err(Problem::error(0, "the file has only comments"));
    };
    from_json(&root, 0)
}

/// Describes a syntax error, with a hint if it looks like a common copy-and-paste mistake.
fn syntax_error(text: &str, at: usize, syntax: &str, error: &str) -> Problem {
    let (before, rest) = text.split_at(text.floor_char_boundary(at));
    let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let line_end = before.len() + rest.find('\n').unwrap_or(rest.len());
    let line = &text[line_start..line_end];
    let hint = if text.trim_start().starts_with("```") {
        "; remove the ``` lines"
    } else if text.trim_start().starts_with('"') && syntax == "JSON" {
        "; put { and } around it all"
    } else if line.contains(['“', '”', '‘', '’']) {
        "; replace each typographic quote with a straight one"
    } else if line.contains('\u{a0}') {
        "; replace each no-break space with a plain one"
    } else if line.contains(":\\") {
        "; write each backslash in a string twice"
    } else {
        ""
    };
    Problem::error(at, format!("not valid {syntax}: {error}{hint}"))
}

/// Returns the depth of the next level, or a problem if the file is nested too deeply.
fn next_depth(depth: usize, at: usize) -> Result<usize, Problem> {
    if depth < MAX_DEPTH {
        Ok(depth + 1)
    } else {
        Err(Problem::error(
            at,
            format!("the file is nested more than {MAX_DEPTH} levels deep"),
        ))
    }
}

fn from_json(json: &ast::Value, depth: usize) -> Result<Node, Problem> {
    let at = json.start();
    let depth = next_depth(depth, at)?;
    let entry = |member: &ast::ObjectProp| {
        Ok(Entry {
            key: member.name.as_str().into(),
            at: member.start(),
            node: from_json(&member.value, depth)?,
        })
    };
    let value = match json {
        ast::Value::NullKeyword(_) => Value::Null,
        ast::Value::BooleanLit(flag) => Value::Bool(flag.value),
        ast::Value::NumberLit(number) => Value::Number(number.value.into()),
        ast::Value::StringLit(text) => Value::Text(text.value.to_string()),
        ast::Value::Array(list) => Value::List(
            list.elements
                .iter()
                .map(|item| from_json(item, depth))
                .collect::<Result<_, _>>()?,
        ),
        ast::Value::Object(table) => Value::Table(
            table
                .properties
                .iter()
                .map(entry)
                .collect::<Result<_, _>>()?,
        ),
    };
    Ok(Node { at, value })
}

fn from_toml(toml: &Spanned<DeValue>, depth: usize) -> Result<Node, Problem> {
    let at = toml.span().start;
    let depth = next_depth(depth, at)?;
    let value = match toml.get_ref() {
        DeValue::Boolean(flag) => Value::Bool(*flag),
        DeValue::Integer(number) => Value::Number(number.to_string()),
        DeValue::Float(number) => Value::Number(number.to_string()),
        DeValue::Datetime(time) => Value::Text(time.to_string()),
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Array(list) => Value::List(
            list.iter()
                .map(|item| from_toml(item, depth))
                .collect::<Result<_, _>>()?,
        ),
        DeValue::Table(table) => return from_toml_table(table, at, depth),
    };
    Ok(Node { at, value })
}

fn from_toml_table(table: &DeTable, at: usize, depth: usize) -> Result<Node, Problem> {
    let entries = table.iter().map(|(key, value)| {
        Ok(Entry {
            key: key.get_ref().to_string(),
            at: key.span().start,
            node: from_toml(value, depth)?,
        })
    });
    Ok(Node {
        at,
        value: Value::Table(entries.collect::<Result<_, _>>()?),
    })
}
