//! Edits TOML.

use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};
use toml_parser::lexer::TokenKind;

use super::{KeyChange, lost};

pub fn edit(text: &str, change: &KeyChange) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let (name, section) = change.location.split_last()?;
    let mut parent: &mut dyn TableLike = document.as_table_mut();
    for key in section {
        parent = table_in(parent, key)?;
    }
    let Some(set) = change.set else {
        parent.remove(name)?;
        return Some(document.to_string());
    };
    let entry = table_in(parent, name)?;
    for key in &change.remove {
        entry.remove(key)?;
    }
    for (key, value) in set {
        let mut value = convert(value)?;
        match entry.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(entry.insert(key, Item::Value(value))),
        }
    }

    let lost = lost(comments(text), comments(&document.to_string()));
    put_back(&mut document, &lost, change.location);
    Some(document.to_string())
}

fn table_in<'a>(parent: &'a mut dyn TableLike, key: &str) -> Option<&'a mut dyn TableLike> {
    let mut table = Table::new();
    table.set_implicit(true);
    parent
        .entry(key)
        .or_insert(Item::Table(table))
        .as_table_like_mut()
}

/// `None` for a null, which TOML doesn't have.
fn convert(value: &Value) -> Option<toml_edit::Value> {
    Some(match value {
        Value::Null => return None,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_i64().map_or(number.as_f64()?.into(), Into::into),
        Value::String(text) => text.into(),
        Value::Array(items) => {
            toml_edit::Value::Array(items.iter().map(convert).collect::<Option<_>>()?)
        }
        Value::Object(pairs) => {
            let pairs = pairs
                .iter()
                .map(|(key, value)| Some((key, convert(value)?)));
            toml_edit::Value::InlineTable(pairs.collect::<Option<_>>()?)
        }
    })
}

fn comments(text: &str) -> Vec<&str> {
    let tokens = toml_parser::Source::new(text)
        .lex()
        .filter(|token| token.kind() == TokenKind::Comment);
    tokens
        .map(|token| &text[token.span().start()..token.span().end()])
        .collect()
}

/// Puts comments before the entry's header. If it has none, they go to the end of the file.
fn put_back(document: &mut DocumentMut, comments: &[&str], location: &[String]) {
    if comments.is_empty() {
        return;
    }
    let lines: String = comments
        .iter()
        .map(|comment| format!("{comment}\n"))
        .collect();
    let entry = location
        .iter()
        .try_fold(document.as_table_mut(), |table, key| {
            table.get_mut(key)?.as_table_mut()
        });
    match entry.filter(|table| !table.is_dotted()) {
        Some(table) => {
            let prefix = table
                .decor()
                .prefix()
                .and_then(|prefix| prefix.as_str())
                .unwrap_or_default();
            let prefix = format!("{prefix}{lines}");
            table.decor_mut().set_prefix(prefix);
        }
        None => {
            let trailing = format!(
                "{}{lines}",
                document.trailing().as_str().unwrap_or_default()
            );
            document.set_trailing(trailing);
        }
    }
}
