//! What a call relies on in a tool's definition: its input schema and its hints.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use crate::wire::{Json, Object};

/// Each level is parsed anew, so a value that is nested deeper than this is hashed as text.
const MAX_DEPTH: usize = 24;

/// The keywords of a schema that only explain it.
const PROSE: [&str; 4] = ["description", "title", "examples", "$comment"];
/// The keywords whose values are data, in which a key means nothing special.
const DATA: [&str; 3] = ["const", "default", "enum"];
/// The keywords whose values are schemas by name.
const MAPS: [&str; 5] = [
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
];
/// The keywords whose values are sets, which some servers write in another order in each process.
const SETS: [&str; 3] = ["required", "enum", "type"];

#[derive(Clone, Copy, Default)]
pub struct Signature {
    /// Stands for the server's name and the tool's.
    pub tool: u64,
    /// Equal for definitions that differ only in their prose, or in the order of their keys.
    pub shape: u64,
}

/// What the keys of an object are.
#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Keywords,
    Names,
    Data,
}

impl Signature {
    pub fn new(server: &str, tool: &str, definition: &Object) -> Self {
        let schema = definition.get("inputSchema");
        let schema = schema.map(|schema| hash_value(&schema, Keys::Keywords, 0));
        let annotations = definition.object("annotations").unwrap_or_default();
        let hints = annotations
            .entries()
            .filter(|(key, _)| key.ends_with("Hint"));
        Self {
            tool: hash((server, tool)),
            shape: hash((schema, in_any_order(hints.map(hash)))),
        }
    }
}

fn hash_value(value: &Json, keys: Keys, depth: usize) -> u64 {
    if let Some(text) = value.as_str() {
        hash(('"', text))
    } else if depth < MAX_DEPTH
        && let Some(object) = value.object()
    {
        let members = object
            .entries()
            .filter(|(key, _)| keys != Keys::Keywords || !PROSE.contains(key));
        let members = members.map(|(key, member)| hash_member(key, &member, keys, depth + 1));
        hash(('{', in_any_order(members)))
    } else if depth < MAX_DEPTH
        && let Some(elements) = value.elements()
    {
        let add = |earlier, element| hash((earlier, hash_value(element, keys, depth + 1)));
        elements.iter().fold(hash('['), add)
    } else {
        hash(value.text())
    }
}

fn hash_member(key: &str, value: &Json, keys: Keys, depth: usize) -> u64 {
    let inner = match keys {
        Keys::Keywords if DATA.contains(&key) => Keys::Data,
        Keys::Keywords if MAPS.contains(&key) => Keys::Names,
        Keys::Keywords | Keys::Names => Keys::Keywords,
        Keys::Data => Keys::Data,
    };
    let is_set = keys == Keys::Keywords && SETS.contains(&key);
    let value = match is_set.then(|| value.elements()).flatten() {
        Some(set) => in_any_order(set.iter().map(|it| hash_value(it, inner, depth))),
        None => hash_value(value, inner, depth),
    };
    hash((key, value))
}

fn in_any_order(hashes: impl Iterator<Item = u64>) -> u64 {
    hashes.fold(0, u64::wrapping_add)
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(schema: &str, annotations: &str) -> u64 {
        let text = format!(r#"{{"inputSchema": {schema}, "annotations": {annotations}}}"#);
        let definition = Json::parse(text).unwrap().object().unwrap();
        Signature::new("s", "t", &definition).shape
    }

    #[test]
    fn prose_and_order_do_not_count() {
        assert_eq!(
            shape(
                r#"{"required":["a","b"],"properties":{"a":{"description":"x"},"b":{"enum":["é",1]}}}"#,
                r#"{"title":"One","readOnlyHint":true,"openWorldHint":false}"#
            ),
            shape(
                r#"{"properties": {"b": {"enum": [1, "\u00e9"]}, "a": {"title": "A"}}, "required": ["b", "a"]}"#,
                r#"{"openWorldHint": false, "readOnlyHint": true}"#
            )
        );
    }

    #[test]
    fn all_that_a_call_relies_on_counts() {
        let definitions = [
            (r#"{"properties":{}}"#, "{}"),
            (r#"{"properties":{}}"#, r#"{"readOnlyHint":true}"#),
            (r#"{"properties":{}}"#, r#"{"readOnlyHint":false}"#),
            (r#"{"properties":{"description":{}}}"#, "{}"),
            (r#"{"properties":{"a":{},"b":{"type":"string"}}}"#, "{}"),
            (r#"{"properties":{"a":{"type":"string"},"b":{}}}"#, "{}"),
            (r#"{"default":{"title":"a"}}"#, "{}"),
            (r#"{"default":{"title":"b"}}"#, "{}"),
            (r#"{"default":[1,2]}"#, "{}"),
            (r#"{"default":[2,1]}"#, "{}"),
        ];
        let shapes = definitions.map(|(schema, annotations)| shape(schema, annotations));
        let distinct: std::collections::HashSet<_> = shapes.into();
        assert_eq!(distinct.len(), shapes.len());
    }
}
