//! The JSON Schema keywords whose values hold no schemas.

use crate::wire::{Json, Object};

const TYPES: [&str; 7] = [
    "array", "boolean", "integer", "null", "number", "object", "string",
];

/// The keywords that say nothing of which values are allowed.
pub const ANNOTATIONS: [&str; 7] = [
    "title",
    "description",
    "$comment",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
];

/// Checks a keyword that holds no schema. `None` if the keyword is unknown.
pub fn is_valid_plain_keyword(keyword: &str, value: &Json) -> Option<bool> {
    let is_type = |name: &Json| name.as_str().is_some_and(|name| TYPES.contains(&&*name));
    let is_filled_list = |is_valid: &dyn Fn(&Json) -> bool| {
        value
            .elements()
            .is_some_and(|elements| !elements.is_empty() && elements.iter().all(is_valid))
    };
    Some(match keyword {
        "type" => is_type(value) || is_filled_list(&is_type),
        "enum" => is_filled_list(&|_| true),
        "examples" => value.is_array(),
        "const" | "default" => true,
        "title" | "description" | "format" | "$comment" | "$schema" | "$dynamicRef"
        | "contentEncoding" | "contentMediaType" => value.is_string(),
        "uniqueItems" | "deprecated" | "readOnly" | "writeOnly" | "nullable" => {
            value.decode::<bool>().is_some()
        }
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
        | "minLength" | "maxLength" | "minItems" | "maxItems" | "minContains" | "maxContains"
        | "minProperties" | "maxProperties" => value
            .text()
            .starts_with(|first: char| first == '-' || first.is_ascii_digit()),
        _ => return None,
    })
}

/// Whether Ajv throws on a keyword that JSON Schema itself would ignore.
pub fn is_refused_by_ajv(keywords: &Object, keyword: &str, value: &Json) -> bool {
    match keyword {
        "id" | "$async" => true,
        "nullable" => {
            let types = keywords
                .get("type")
                .filter(|types| is_valid_plain_keyword("type", types) == Some(true));
            types.is_none_or(|types| *value != Json::TRUE && types.text().contains("null"))
        }
        "formatMinimum" | "formatMaximum" | "formatExclusiveMinimum" | "formatExclusiveMaximum" => {
            let format = keywords.str("format").unwrap_or_default();
            !value.is_string() || !["date", "time", "date-time"].contains(&&*format)
        }
        _ => false,
    }
}
