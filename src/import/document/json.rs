//! Edits JSON that may have comments and trailing commas.

use jsonc_parser::common::Ranged;
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstRootNode};
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, CommentCollectionStrategy, ParseOptions, parse_to_ast};
use serde_json::Value;

use super::{KeyChange, common_end, lost};

pub fn edit(text: &str, change: &KeyChange) -> Option<String> {
    let root = CstRootNode::parse(text, &ParseOptions::default()).ok()?;
    let (name, section) = change.location.split_last()?;
    let mut parent = root.object_value()?;
    for key in section {
        parent = parent.object_value(key)?;
    }
    let Some(set) = &change.set else {
        parent.get(name)?.remove();
        return Some(root.to_string());
    };
    let entry = parent.object_value(name)?;
    for (key, value) in set {
        match (entry.get(key), entry.array_value(key), value) {
            (_, Some(list), Value::Array(items)) => edit_list(&list, items),
            (Some(property), ..) => property.set_value(input(value)),
            (None, ..) => drop(entry.append(key, input(value))),
        }
    }
    for property in change.remove.iter().filter_map(|key| entry.get(key)) {
        property.remove();
    }
    let edited = root.to_string();
    let lost = lost(comments(text)?, comments(&edited)?);
    put_back(edited, &lost, &change.location)
}

fn edit_list(list: &CstArray, items: &[Value]) {
    let is_same = |old: &CstNode, new: &Value| {
        serde_json::from_str::<Value>(&old.to_string()).is_ok_and(|old| old == *new)
    };
    let mut old = list.elements();
    let kept = common_end(&old, items, is_same);
    old.truncate(old.len() - kept);
    for (index, item) in items[..items.len() - kept].iter().enumerate() {
        list.insert(index, input(item));
    }
    old.into_iter().for_each(CstNode::remove);
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(pairs) => CstInputValue::Object(
            pairs
                .iter()
                .map(|(key, value)| (key.clone(), input(value)))
                .collect(),
        ),
    }
}

fn comments(text: &str) -> Option<Vec<&str>> {
    let options = CollectOptions {
        comments: CommentCollectionStrategy::AsTokens,
        tokens: true,
    };
    let tokens = parse_to_ast(text, &options, &ParseOptions::default())
        .ok()?
        .tokens?;
    let comments = tokens
        .iter()
        .filter(|token| matches!(token.token, Token::CommentLine(_) | Token::CommentBlock(_)));
    Some(
        comments
            .map(|token| &text[token.range.start..token.range.end])
            .collect(),
    )
}

/// Puts comments before the entry's first key.
fn put_back(mut text: String, comments: &[&str], location: &[String]) -> Option<String> {
    if comments.is_empty() {
        return Some(text);
    }
    let root = parse_to_ast(&text, &CollectOptions::default(), &ParseOptions::default())
        .ok()?
        .value?;
    let entry = location
        .iter()
        .try_fold(root.as_object()?, |object, key| object.get_object(key))?;
    let first_key = entry.properties.first()?.start();
    let line = text[..first_key].rsplit('\n').next()?;
    let indent = &line[..line.len() - line.trim_start().len()];
    let lines: String = comments
        .iter()
        .map(|comment| format!("{comment}\n{indent}"))
        .collect();
    text.insert_str(first_key, &lines);
    Some(text)
}
