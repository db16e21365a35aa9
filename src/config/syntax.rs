//! From a file's bytes, as any editor saves them, to located nodes.

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::node::{Entry, Node, Value};
use super::problem::Problem;

const MAX_DEPTH: usize = 64;

/// Decodes UTF-8 or UTF-16, with or without a byte order mark. An error comes with the text before it.
pub fn decode(bytes: &[u8]) -> Result<String, (String, Problem)> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units).map_err(|_| {
            (
                String::new(),
                Problem::error(0, "the file is not valid UTF-16"),
            )
        })
    };
    let text = match bytes {
        [0xFF, 0xFE, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let valid =
                String::from_utf8_lossy(&bytes[..error.utf8_error().valid_up_to()]).into_owned();
            let problem = Problem::error(
                valid.len(),
                "this is not UTF-8 or UTF-16; save the file as UTF-8",
            );
            (valid, problem)
        })?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

pub fn parse(text: &str, is_toml: bool) -> Result<Node, Problem> {
    if text.trim().is_empty() {
        return Err(Problem::error(0, "the file is empty"));
    }
    if is_toml {
        let invalid = |error: toml::de::Error| {
            explain(
                text,
                error.span().map_or(0, |at| at.start),
                "TOML",
                error.message(),
            )
        };
        return from_toml_table(DeTable::parse(text).map_err(invalid)?.get_ref(), 0, 0);
    }
    let options = ParseOptions {
        allow_missing_commas: false,
        ..ParseOptions::default()
    };
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options);
    let parsed = parsed
        .map_err(|error| explain(text, error.range().start, "JSON", &error.kind().to_string()))?;
    from_json(
        &parsed
            .value
            .ok_or_else(|| Problem::error(0, "the file has only comments"))?,
        0,
    )
}

/// Adds the mend for the slips that come from copying and pasting.
fn explain(text: &str, at: usize, syntax: &str, error: &str) -> Problem {
    let (before, rest) = text.split_at(text.floor_char_boundary(at));
    let line = &text[before.rfind('\n').map_or(0, |end| end + 1)
        ..before.len() + rest.find('\n').unwrap_or(rest.len())];
    let mend = match () {
        () if text.trim_start().starts_with("```") => "; remove the ``` lines",
        () if text.trim_start().starts_with('"') && syntax == "JSON" => {
            "; put { and } around it all"
        }
        () if line.contains(['“', '”', '‘', '’']) => {
            "; replace each typographic quote with a straight one"
        }
        () if line.contains('\u{a0}') => "; replace each no-break space with a plain one",
        () if line.contains(":\\") => "; write each backslash in a string twice",
        () => "",
    };
    Problem::error(at, format!("not valid {syntax}: {error}{mend}"))
}

fn deeper(depth: usize, at: usize) -> Result<usize, Problem> {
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
    let depth = deeper(depth, at)?;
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
    let depth = deeper(depth, at)?;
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
