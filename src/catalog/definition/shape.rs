//! The fields of tools, prompts, resources and templates, as MCP's schema has them.

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::schema::{self, Role};
use super::walk::{Gap, Walk};
use crate::wire::{Json, ListKind};

enum Shape {
    Text,
    Word(&'static [&'static str]),
    Flag,
    Integer,
    /// A number from 0 to 1.
    Fraction,
    Timestamp,
    AnyObject,
    List(&'static Shape),
    /// An object with these fields. It may have others too.
    Record(&'static [Field]),
    Schema(Role),
}
use Shape::*;

struct Field {
    key: &'static str,
    shape: Shape,
    is_required: bool,
}

const fn required(key: &'static str, shape: Shape) -> Field {
    Field {
        key,
        shape,
        is_required: true,
    }
}

const fn optional(key: &'static str, shape: Shape) -> Field {
    Field {
        key,
        shape,
        is_required: false,
    }
}

const EVERY_ITEM: &[Field] = &[
    required("name", Text),
    optional("title", Text),
    optional("description", Text),
    optional("icons", List(&Record(ICON))),
    optional("_meta", AnyObject),
];

const ICON: &[Field] = &[
    required("src", Text),
    optional("mimeType", Text),
    optional("sizes", List(&Text)),
    optional("theme", Word(&["light", "dark"])),
];

const TOOL: &[Field] = &[
    required("inputSchema", Schema(Role::Input)),
    optional("outputSchema", Schema(Role::Output)),
    optional("annotations", Record(TOOL_ANNOTATIONS)),
    optional("execution", Record(EXECUTION)),
];

const TOOL_ANNOTATIONS: &[Field] = &[
    optional("title", Text),
    optional("readOnlyHint", Flag),
    optional("destructiveHint", Flag),
    optional("idempotentHint", Flag),
    optional("openWorldHint", Flag),
];

const EXECUTION: &[Field] = &[optional(
    "taskSupport",
    Word(&["required", "optional", "forbidden"]),
)];

const PROMPT: &[Field] = &[optional("arguments", List(&Record(ARGUMENT)))];

const ARGUMENT: &[Field] = &[
    required("name", Text),
    optional("title", Text),
    optional("description", Text),
    optional("required", Flag),
];

const RESOURCE: &[Field] = &[
    required("uri", Text),
    optional("mimeType", Text),
    optional("size", Integer),
    optional("annotations", Record(RESOURCE_ANNOTATIONS)),
];

const TEMPLATE: &[Field] = &[
    required("uriTemplate", Text),
    optional("mimeType", Text),
    optional("annotations", Record(RESOURCE_ANNOTATIONS)),
];

const RESOURCE_ANNOTATIONS: &[Field] = &[
    optional("audience", List(&Word(&["user", "assistant"]))),
    optional("priority", Fraction),
    optional("lastModified", Timestamp),
];

/// The error is the key of a required field that is missing or invalid.
pub fn mend_item(walk: &mut Walk, kind: ListKind, item: &Json) -> Result<Json, &'static str> {
    let own_fields = match kind {
        ListKind::Tools => TOOL,
        ListKind::Prompts => PROMPT,
        ListKind::Resources => RESOURCE,
        ListKind::Templates => TEMPLATE,
    };
    mend_record(walk, EVERY_ITEM.iter().chain(own_fields), item)
}

fn mend_record(
    walk: &mut Walk,
    fields: impl Iterator<Item = &'static Field> + Clone,
    json: &Json,
) -> Result<Json, &'static str> {
    let required = fields.clone().filter(|field| field.is_required);
    let mut missing: Vec<&str> = required.map(|field| field.key).collect();
    let mended = walk.members(json, Gap::Nothing, |walk, key, value| {
        let Some(field) = fields.clone().find(|field| field.key == key) else {
            return Some(value.clone());
        };
        let mended = mend(walk, &field.shape, value)?;
        missing.retain(|&other| other != key);
        Some(mended)
    });
    match missing.first() {
        Some(key) => Err(key),
        None => mended.ok_or("object"),
    }
}

fn mend(walk: &mut Walk, shape: &Shape, json: &Json) -> Option<Json> {
    let is_valid = match shape {
        List(shape) => {
            return walk.elements(json, Gap::Nothing, |walk, element| {
                mend(walk, shape, element)
            });
        }
        Record(fields) => return mend_record(walk, fields.iter(), json).ok(),
        Schema(role) => return schema::mend(walk, *role, json),
        Text => json.is_string(),
        Word(words) => json.as_str().is_some_and(|word| words.contains(&&*word)),
        Flag => json.decode::<bool>().is_some(),
        Integer => json
            .decode::<f64>()
            .is_some_and(|number| number.fract() == 0.0),
        Fraction => json
            .decode::<f64>()
            .is_some_and(|number| (0.0..=1.0).contains(&number)),
        Timestamp => json.as_str().is_some_and(|text| is_timestamp(&text)),
        AnyObject => json.is_object(),
    };
    is_valid.then(|| json.clone())
}

/// The TypeScript SDK takes RFC 3339, but only with a capital `T` and `Z` and no leap second.
fn is_timestamp(text: &str) -> bool {
    let is_plain = text.contains('T') && !text.contains('z') && !text.contains(":60");
    is_plain && OffsetDateTime::parse(text, &Rfc3339).is_ok()
}
