use serde_json::{Value, json};

use super::*;

fn mended(kind: ListKind, definition: &Value) -> (Value, Vec<String>) {
    let checked = check(kind, &Json::of(definition)).unwrap();
    let again = check(kind, &checked.definition).unwrap();
    assert!(again.removed.is_empty(), "{:?}", again.removed);
    (checked.definition.decode().unwrap(), checked.removed)
}

/// What is removed when `property` stands in the schema under `key`.
fn removed_from(key: &str, property: &Value) -> Vec<String> {
    let mut tool = json!({"name": "t", "inputSchema": {"type": "object"}});
    tool[key] =
        json!({"type": "object", "properties": {"a": property}, "$defs": {"d": {"$anchor": "k"}}});
    let prefix = format!("/{key}/properties/a");
    let removed = mended(ListKind::Tools, &tool).1;
    removed
        .iter()
        .map(|place| place.replace(&prefix, ""))
        .collect()
}

#[test]
fn a_valid_definition_keeps_its_bytes() {
    let text = r##"{ "name":"t", "x":null, "description":"\ud83d\ude00 \\ud800", "inputSchema": {"type":"object",
        "properties":{"n":{"maximum":1e999, "default":null}, "t":true, "s":{"$ref":"#"}}} }"##;
    let definition = Json::parse(text).unwrap();
    assert_eq!(
        check(ListKind::Tools, &definition).unwrap().definition,
        definition
    );
}

#[test]
fn half_of_a_surrogate_pair_is_replaced_wherever_it_is() {
    let with = |text: &str| {
        let schema = format!(r#"{{"type":"object","properties":{{"a":{{"enum":["{text}"]}}}}}}"#);
        Json::parse(format!(
            r#"{{"name":"t","title":"{text}","inputSchema":{schema}}}"#
        ))
        .unwrap()
    };
    for (given, mended) in [
        (r"cut \ud83d", r"cut \ufffd"),
        (r"\uDE00\uD83D\n", r"\ufffd\ufffd\n"),
        (r"\ud83d\ud83d\ude00", r"\ufffd\ud83d\ude00"),
        (r"\\\ud83d\\ude00", r"\\\ufffd\\ude00"),
    ] {
        let checked = check(ListKind::Tools, &with(given)).unwrap();
        assert_eq!(checked.definition, with(mended));
    }
}

#[test]
fn only_the_offending_part_is_removed() {
    let resource = json!({
        "name": "r", "uri": "x://r", "size": null,
        "icons": [{"src": "a", "sizes": "48x48"}, {"sizes": []}],
        "annotations": {"audience": ["user", "robot"], "priority": 2, "lastModified": "2026-02-30T00:00:00Z"},
    });
    let (kept, removed) = mended(ListKind::Resources, &resource);
    let expected = json!({"name": "r", "uri": "x://r", "icons": [{"src": "a"}], "annotations": {"audience": ["user"]}});
    assert_eq!(kept, expected);
    assert_eq!(removed[..3], ["/size", "/icons/0/sizes", "/icons/1"]);
}

#[test]
fn an_item_without_a_required_part_cannot_be_mended() {
    for (tool, key) in [
        (json!({"inputSchema": {"type": "object"}}), "name"),
        (json!({"name": "t"}), "inputSchema"),
        (
            json!({"name": "t", "inputSchema": {"type": "string"}}),
            "inputSchema",
        ),
    ] {
        assert_eq!(
            check(ListKind::Tools, &Json::of(&tool)).err(),
            Some(Malformed::Required(key))
        );
    }
}

#[test]
fn what_json_schema_forbids_is_removed_from_both_schemas() {
    for (property, expected) in [
        (json!("string"), ""),
        (json!({"type": "datetime"}), "/type"),
        (json!({"required": true}), "/required"),
        (json!({"enum": []}), "/enum"),
        (
            json!({"minimum": 0, "exclusiveMinimum": true}),
            "/exclusiveMinimum",
        ),
        (json!({"pattern": "(?P<a>b)"}), "/pattern"),
        (json!({"items": [{"maxLength": "3"}]}), "/items/0/maxLength"),
        (json!({"$ref": "#/$defs/gone"}), "/$ref"),
        (json!({"$ref": "#/properties/a"}), "/$ref"),
        (
            json!({"$ref": "#/properties/a/x", "x": {"type": 1}}),
            "/x/type",
        ),
        (json!({"oneOf": [{"title": null}]}), "/oneOf/0/title"),
        (
            json!({"oneOf": [{"type": "text"}, {"type": "null"}]}),
            "/oneOf",
        ),
    ] {
        for key in ["inputSchema", "outputSchema"] {
            assert_eq!(
                removed_from(key, &property),
                [expected],
                "{property} in {key}"
            );
        }
    }
}

#[test]
fn what_only_ajv_refuses_stays_in_an_input_schema() {
    for (property, expected) in [
        (json!({"pattern": r"^[\w-.]+\_$"}), "/pattern"),
        (json!({"pattern": "(?i:a)"}), "/pattern"),
        (json!({"$ref": "https://example.com/schema"}), "/$ref"),
        (json!({"pattern": r"\b+"}), "/pattern"),
        (json!({"nullable": true}), "/nullable"),
        (json!({"id": "a"}), "/id"),
        (json!({"$defs": {"$id": {}}}), "/$defs/$id"),
    ] {
        assert!(
            removed_from("inputSchema", &property).is_empty(),
            "{property}"
        );
        assert_eq!(removed_from("outputSchema", &property), [expected]);
    }
}

#[test]
fn sound_references_stay() {
    for property in [
        json!({"$ref": "#/$defs/d"}),
        json!({"$ref": "#k"}),
        json!({"items": {"$ref": "#/properties/a"}}),
        json!({"$id": "urn:x:a", "$defs": {"a b/c": {}}, "items": {"$ref": "#/$defs/a%20b~1c"}}),
    ] {
        assert!(
            removed_from("outputSchema", &property).is_empty(),
            "{property}"
        );
    }
}

#[test]
fn dropping_a_pattern_does_not_forbid_the_names_that_it_allowed() {
    let property = json!({"patternProperties": {"(": {}}, "additionalProperties": false});
    assert_eq!(
        removed_from("outputSchema", &property),
        ["/patternProperties/(", "/additionalProperties"]
    );
}

#[test]
fn deep_nesting_is_cut_off() {
    let nested = r#"{"type":"object","items":"#.repeat(5000) + "{}" + &"}".repeat(5000);
    let pattern = "(".repeat(5000) + &")".repeat(5000);
    let text = format!(
        r#"{{"name":"t","inputSchema":{nested},"outputSchema":{{"pattern":"{pattern}"}}}}"#
    );
    let checked = check(ListKind::Tools, &Json::parse(text).unwrap()).unwrap();
    assert!(checked.definition.text().len() < 5000);
    assert_eq!(checked.removed.last().unwrap(), "/outputSchema/pattern");
}
