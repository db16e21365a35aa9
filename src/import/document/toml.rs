//! Edits TOML.

use serde_json::Value;
use toml_edit::{Array, DocumentMut, Item, TableLike};
use toml_parser::lexer::TokenKind;

use super::{KeyChange, common_end, lost};

pub fn edit(text: &str, change: &KeyChange) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let (name, section) = change.location.split_last()?;
    let mut parent: &mut dyn TableLike = document.as_table_mut();
    for key in section {
        parent = parent.get_mut(key)?.as_table_like_mut()?;
    }
    let Some(set) = &change.set else {
        parent.remove(name)?;
        return Some(document.to_string());
    };
    let entry = parent.get_mut(name)?.as_table_like_mut()?;
    for key in &change.remove {
        entry.remove(key);
    }
    for (key, value) in set {
        match (entry.get_mut(key).and_then(Item::as_value_mut), value) {
            (Some(toml_edit::Value::Array(list)), Value::Array(items)) => edit_list(list, items)?,
            (Some(old), _) => {
                let decor = old.decor().clone();
                *old = convert(value)?;
                *old.decor_mut() = decor;
            }
            (None, _) => drop(entry.insert(key, Item::Value(convert(value)?))),
        }
    }

    let lost = lost(comments(text), comments(&document.to_string()));
    put_back(&mut document, &lost, &change.location);
    Some(document.to_string())
}

fn edit_list(list: &mut Array, items: &[Value]) -> Option<()> {
    let is_on_one_line = !list.iter().any(|item| item.to_string().contains('\n'));
    let old: Vec<_> = list.iter().map(|item| item.as_str()).collect();
    let kept = common_end(&old, items, |old, new| old.is_some_and(|old| new == old));
    for _ in kept..list.len() {
        list.remove(0);
    }
    for (index, item) in items[..items.len() - kept].iter().enumerate() {
        list.insert(index, convert(item)?);
    }
    if is_on_one_line {
        list.fmt();
    }
    Some(())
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
