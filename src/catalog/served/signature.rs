//! What a call relies on in a tool's definition: its input schema and its hints.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use serde_json::Value;

use crate::wire::Object;

#[derive(Clone, Copy, Default)]
pub struct Signature {
    /// Stands for the server's name and the tool's.
    pub tool: u64,
    /// Equal for definitions that differ only in their prose, or in the order of their keys.
    pub shape: u64,
}

impl Signature {
    pub fn new(server: &str, tool: &str, definition: &Object) -> Self {
        let text = definition.get("inputSchema");
        let mut schema: Option<Value> = text.as_ref().and_then(|text| text.decode());
        schema.iter_mut().for_each(normalize);
        // What is too odd for a `Value` counts byte for byte.
        let schema = schema.ok_or(text);
        let mut hints: serde_json::Map<_, _> = definition.decode("annotations").unwrap_or_default();
        hints.retain(|key, _| key.ends_with("Hint"));
        // A map's hash doesn't depend on the order of its keys.
        let hasher = FixedState::default();
        Self {
            tool: hasher.hash_one((server, tool)),
            shape: hasher.hash_one((schema, hints)),
        }
    }
}

/// Drops a schema's prose, and sorts its sets, which some servers order anew in each process.
fn normalize(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return schema
            .as_array_mut()
            .into_iter()
            .flatten()
            .for_each(normalize);
    };
    keywords.retain(|key, _| !matches!(&**key, "description" | "title" | "examples" | "$comment"));
    for (keyword, value) in keywords {
        match (&**keyword, value) {
            ("required" | "enum" | "type", Value::Array(set)) => {
                set.sort_by_cached_key(Value::to_string)
            }
            ("const" | "default", _) => {}
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(normalize);
            }
            (_, value) => normalize(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Json;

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
