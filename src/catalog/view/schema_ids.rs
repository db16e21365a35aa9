//! Keeps two servers' output schemas from sharing an `$id`.
//!
//! The TypeScript SDK has one registry of ids for all the tools that it sees. With one id for two
//! schemas, it either rejects the whole list or checks one tool's results against the other's schema.

use serde_json::Value;

use super::View;
use super::section::Section;
use crate::wire::{Json, ListKind};

const OUTPUT_SCHEMA: &str = "outputSchema";

impl View {
    /// Records the ids in a tool's output schema. If an earlier server has one of them for another
    /// schema, it returns the definition without its own.
    pub(super) fn add_schema_ids(&self, section: &mut Section, definition: &Json) -> Option<Json> {
        if !definition.text().contains(r#""$id""#) {
            return None;
        }
        let mut tool = definition.object()?;
        let schema = tool.get(OUTPUT_SCHEMA)?;
        let mut ids = Vec::new();
        collect_ids(&schema.decode()?, &mut ids);
        section.depends_on_others = true;

        let is_taken = |id: &String| {
            let mut earlier = self.sections(ListKind::Tools);
            earlier.any(|section| {
                section
                    .schema_ids
                    .get(id)
                    .is_some_and(|other| *other != schema)
            })
        };
        if ids.iter().any(is_taken) {
            tool.remove(OUTPUT_SCHEMA);
            return Some(tool.to_json());
        }
        section
            .schema_ids
            .extend(ids.into_iter().map(|id| (id, schema.clone())));
        None
    }
}

/// An id that is only a fragment is a name within its own schema.
fn collect_ids(value: &Value, ids: &mut Vec<String>) {
    if let Some(id) = value["$id"].as_str().filter(|id| !id.starts_with('#')) {
        ids.push(id.trim_end_matches('#').into());
    }
    let members = value
        .as_object()
        .into_iter()
        .flat_map(|object| object.values());
    for part in members.chain(value.as_array().into_iter().flatten()) {
        collect_ids(part, ids);
    }
}
