//! Edits JSON that may have comments and trailing commas.

use std::ops::Range;

use jsonc_parser::ast::{Array, Object};
use jsonc_parser::common::Ranged;
use jsonc_parser::cst::CstRootNode;
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, CommentCollectionStrategy, ParseOptions, parse_to_ast};
use serde_json::Value;

use super::{KeyChange, common_end, lost};

/// A part of the text, and what takes its place.
type Splice = (Range<usize>, String);

pub fn edit(text: &str, change: &KeyChange) -> Option<String> {
    let location = &change.location[..];
    let Some(set) = &change.set else {
        let (name, section) = location.split_last()?;
        return remove(text, section, std::slice::from_ref(name));
    };
    let mut edited = text.to_owned();
    for (key, value) in set {
        let (range, new) = setting(&edited, &object_at(&edited, location)?, key, value)?;
        edited.replace_range(range, &new);
    }
    let edited = remove(&edited, location, &change.remove)?;
    let lost = lost(comments(text)?, comments(&edited)?);
    put_back(edited, &lost, location)
}

fn object_at<'a>(text: &'a str, location: &[String]) -> Option<Object<'a>> {
    let parsed = parse_to_ast(text, &CollectOptions::default(), &ParseOptions::default());
    let root = parsed.ok()?.value?;
    let mut keys = location.iter();
    let object = keys.try_fold(root.as_object()?, |object, key| object.get_object(key));
    object.cloned()
}

fn remove(text: &str, location: &[String], keys: &[String]) -> Option<String> {
    let root = CstRootNode::parse(text, &ParseOptions::default()).ok()?;
    let mut object = root.object_value()?;
    for key in location {
        object = object.object_value(key)?;
    }
    for property in keys.iter().filter_map(|key| object.get(key)) {
        property.remove();
    }
    Some(root.to_string())
}

fn setting(text: &str, entry: &Object, key: &str, value: &Value) -> Option<Splice> {
    let Some(old) = entry.get(key).map(|property| &property.value) else {
        let last = entry.properties.last()?;
        let (separator, key) = (separator_at(text, last.start()), Value::from(key));
        let property = format!("{separator}{key}: {}", render(value));
        return Some((last.end()..last.end(), property));
    };
    let lists = old.as_array().zip(value.as_array());
    let start_of_list = lists.and_then(|(old, new)| new_start(text, old, new));
    start_of_list.or_else(|| Some((old.start()..old.end(), render(value))))
}

/// Replaces the items before those that stay. `None` if none stays.
fn new_start(text: &str, list: &Array, items: &[Value]) -> Option<Splice> {
    let old: Vec<_> = list
        .elements
        .iter()
        .map(|it| it.start()..it.end())
        .collect();
    let is_same = |old: &Range<usize>, new: &Value| {
        serde_json::from_str::<Value>(&text[old.clone()]).is_ok_and(|old| old == *new)
    };
    let kept = common_end(&old, items, is_same);
    let replaced = old.first()?.start..old.get(old.len() - kept)?.start;
    let separator = separator_at(text, replaced.start);
    let new = items[..items.len() - kept].iter();
    Some((replaced, new.map(|it| render(it) + &separator).collect()))
}

/// What goes between the item at `position` and a new neighbour, so that the layout stays.
fn separator_at(text: &str, position: usize) -> String {
    match text[..position].rsplit_once('\n') {
        Some((_, indent)) if indent.trim().is_empty() => format!(",\n{indent}"),
        _ => ", ".into(),
    }
}

fn render(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(render)).join(", ")),
        other => other.to_string(),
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
    let first_key = object_at(&text, location)?.properties.first()?.start();
    let line = text[..first_key].rsplit('\n').next()?;
    let indent = &line[..line.len() - line.trim_start().len()];
    let lines: String = comments
        .iter()
        .map(|comment| format!("{comment}\n{indent}"))
        .collect();
    text.insert_str(first_key, &lines);
    Some(text)
}
